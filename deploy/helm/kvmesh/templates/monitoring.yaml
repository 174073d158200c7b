{{- $monitoring := .Values.monitoring }}
{{- $name := include "kvmesh.name" . }}
# Lets a Prometheus without the operator find the stores in DNS, as it can the masters.
apiVersion: v1
kind: Service
metadata: {{- include "kvmesh.metadata" (list . "-store") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "kvmesh.selector" . | nindent 4 }}
    app.kubernetes.io/component: store
  ports:
    - { name: http, port: {{ .Values.stores.httpPort }} }
{{- if and $monitoring.scrape (include "kvmesh.hasOperator" .) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "kvmesh.metadata" (list . "" $monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "kvmesh.selector" . | nindent 6 }}
    matchExpressions:
      - { key: app.kubernetes.io/component, operator: In, values: [master, store] }
  podMetricsEndpoints:
    - port: http
      interval: {{ $monitoring.interval }}
      {{- if .Values.http.tls }}
      scheme: https
      tlsConfig:
        serverName: {{ quote .Values.tls.name }}
        ca:
          secret: { name: {{ quote .Values.tls.secret }}, key: ca.crt }
      {{- end }}
      {{- if .Values.http.auth }}
      authorization:
        credentials:
          name: {{ $monitoring.authSecret | default (include "kvmesh.tokenSecret" .) | quote }}
          key: {{ quote .Values.token.key }}
      {{- end }}
{{- end }}
{{- if and $monitoring.alerts (include "kvmesh.hasOperator" .) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "kvmesh.metadata" (list . "" $monitoring.labels) | nindent 2 }}
spec:
  {{- /* The operator calls a PodMonitor's job NAMESPACE/NAME. */}}
  {{- $job := printf "job=\"%s/%s\"" .Release.Namespace $name }}
  {{- .Files.Get "files/alerts.yaml" | replace "job=\"kvmesh\"" $job | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "kvmesh.metadata" (list . "-dashboard" $monitoring.dashboardLabels) | nindent 2 }}
data:
  kvmesh.json: {{ .Files.Get "files/grafana.json" | toJson }}
{{- end }}
