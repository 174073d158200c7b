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

{{/* A container's rights. Takes whether it pins memory for RDMA. */}}
{{- define "kvmesh.securityContext" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- if . }}
    add: [IPC_LOCK]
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

{{- define "kvmesh.serverEnv" -}}
- { name: KVMESH_TOKEN_FILE, value: /etc/kvmesh/token }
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
- { name: KVMESH_TOKEN_FILE, value: /etc/kvmesh/token }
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

{{- define "kvmesh.tokenVolume" -}}
- name: token
  secret:
    secretName: {{ include "kvmesh.tokenSecret" . | quote }}
    items: [{ key: {{ quote .Values.token.key }}, path: token }]
{{- end }}

{{- define "kvmesh.nodeVolumes" -}}
{{ include "kvmesh.tokenVolume" . }}
- name: host-tmpfs
  hostPath: { path: {{ quote .Values.hostTmpfs }}, type: Directory }
{{- end }}
