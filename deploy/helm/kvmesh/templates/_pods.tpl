{{/* The settings of every pod. Takes the root and the id of its user. */}}
{{- define "kvmesh.pod" -}}
automountServiceAccountToken: false
# A Service called kvmesh-master would otherwise set variables that start with KVMESH_.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ last . }}
  runAsGroup: {{ last . }}
  fsGroup: {{ last . }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The metadata of a server's pod. Takes the root, the component and its values. */}}
{{- define "kvmesh.podMetadata" -}}
labels:
  {{- include "kvmesh.selector" (first .) | nindent 2 }}
  app.kubernetes.io/component: {{ index . 1 }}
  {{- with (last .).podLabels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with (last .).podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes a component's values. */}}
{{- define "kvmesh.scheduling" -}}
nodeSelector: {{ toJson .nodeSelector }}
tolerations: {{ toJson .tolerations }}
{{- with .priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{- define "kvmesh.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* A container's rights. Takes the capabilities to add, if any. */}}
{{- define "kvmesh.securityContext" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- with . }}
    add: {{ toJson . }}
    {{- end }}
{{- end }}

{{- define "kvmesh.probes" -}}
# Ten minutes, to replay a long log or to fault in a terabyte.
startupProbe:
  httpGet: { path: /healthz, port: http }
  periodSeconds: 2
  failureThreshold: 300
livenessProbe:
  httpGet: { path: /healthz, port: http }
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: { path: /readyz, port: http }
  periodSeconds: 2
  timeoutSeconds: 2
{{- end }}

{{/* Where a process finds its token and its certificates. */}}
{{- define "kvmesh.secretEnv" -}}
- { name: KVMESH_TOKEN_FILE, value: /etc/kvmesh/token }
{{- if .Values.tls.secret }}
- { name: KVMESH_TLS_CERT, value: /etc/kvmesh/tls.crt }
- { name: KVMESH_TLS_KEY, value: /etc/kvmesh/tls.key }
- { name: KVMESH_TLS_CA, value: /etc/kvmesh/ca.crt }
- { name: KVMESH_TLS_NAME, value: {{ quote .Values.tls.name }} }
- { name: KVMESH_TLS_OPTIONAL, value: {{ quote .Values.tls.optional }} }
{{- else if or .Values.http.tls .Values.tls.clientSecret }}
{{- fail "http.tls and tls.clientSecret need tls.secret: a Secret with tls.crt, tls.key and ca.crt" }}
{{- end }}
{{- end }}

{{- define "kvmesh.serverEnv" -}}
{{ include "kvmesh.secretEnv" . }}
{{- range $demand, $isOn := .Values.http }}
{{- if $isOn }}
- { name: KVMESH_HTTP_{{ upper $demand }}, value: "true" }
{{- end }}
{{- end }}
- { name: KVMESH_LOG, value: {{ quote .Values.log.level }} }
- { name: KVMESH_LOG_FORMAT, value: {{ .Values.log.format }} }
{{- end }}

{{/* A server's `settings` as flags, so that a misspelt one stops it with the right spelling. */}}
{{- define "kvmesh.settings" -}}
{{- range $flag, $value := . }}
- {{ printf "--%s=%s" (replace "_" "-" $flag) (ternary $value (toJson $value) (kindIs "string" $value)) | quote }}
{{- end }}
{{- end }}

{{/* What a store and a client need to find the masters and each other. */}}
{{- define "kvmesh.nodeEnv" -}}
- { name: KVMESH_MASTER, value: {{ include "kvmesh.masters" . | quote }} }
- { name: KVMESH_SOCKET_DIR, value: /run/kvmesh }
- name: KVMESH_HOST
  valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
{{- end }}

{{- define "kvmesh.clientEnv" -}}
{{ include "kvmesh.nodeEnv" . }}
{{ include "kvmesh.secretEnv" . }}
{{- end }}

{{/*
The kubelet gives a subPath that it creates the mode of its parent, here 1777. So the store can write
there with no container run as root to prepare it, and no pod sees the rest of the node's tmpfs.
*/}}
{{- define "kvmesh.socketMount" -}}
name: host-tmpfs
subPath: {{ include "kvmesh.hostFolder" . }}.sockets
mountPath: /run/kvmesh
{{- end }}

{{- define "kvmesh.clientMounts" -}}
- { name: token, mountPath: /etc/kvmesh, readOnly: true }
- {{ include "kvmesh.socketMount" . | indent 2 | trim }}
  readOnly: true
{{- end }}

{{/*
The token and the certificates, which the kubelet replaces in place when their Secrets change. Takes
the root, the name of the token's Secret, and that of the certificates'.
*/}}
{{- define "kvmesh.secretVolume" -}}
- name: token
  projected:
    sources:
      - secret:
          name: {{ index . 1 | quote }}
          items: [{ key: {{ quote (first .).Values.token.key }}, path: token }]
      {{- with last . }}
      - secret:
          name: {{ quote . }}
          items:
            - { key: tls.crt, path: tls.crt }
            - { key: tls.key, path: tls.key }
            - { key: ca.crt, path: ca.crt }
      {{- end }}
{{- end }}

{{- define "kvmesh.serverVolume" -}}
{{ include "kvmesh.secretVolume" (list . (include "kvmesh.tokenSecret" .) .Values.tls.secret) }}
{{- end }}

{{- define "kvmesh.hostVolume" -}}
- name: host-tmpfs
  hostPath: { path: {{ quote .Values.hostTmpfs }}, type: Directory }
{{- end }}

{{/* Takes the root, and a team or "" for the token. */}}
{{- define "kvmesh.clientVolumes" -}}
{{- $root := first . -}}
{{- $secret := ternary (include "kvmesh.teamSecret" .) (include "kvmesh.tokenSecret" $root) (ne (last .) "") -}}
{{ include "kvmesh.secretVolume" (list $root $secret ($root.Values.tls.clientSecret | default $root.Values.tls.secret)) }}
{{ include "kvmesh.hostVolume" $root }}
{{- end }}
