{{/* The prefix of every name. 45 characters leave room for the suffixes that Kubernetes adds. */}}
{{- define "kvmesh.name" -}}
{{- $name := ternary .Release.Name (printf "%s-kvmesh" .Release.Name) (contains "kvmesh" .Release.Name) -}}
{{- if or (gt (len $name) 45) (not (regexMatch "^[a-z][-a-z0-9]*$" $name)) -}}
{{- fail (printf "%q cannot start the name of a Service: choose a release name of at most 38 letters, digits and hyphens that starts with a letter" $name) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "kvmesh.selector" -}}
app.kubernetes.io/name: kvmesh
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvmesh.labels" -}}
{{ include "kvmesh.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The metadata of an object. Takes the root, the suffix of its name, and optionally more labels. */}}
{{- define "kvmesh.metadata" -}}
{{- $root := first . -}}
name: {{ include "kvmesh.name" $root }}{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "kvmesh.labels" $root | nindent 2 }}
  {{- with and (eq (len .) 3) (last .) }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* A size in bytes. */}}
{{- define "kvmesh.bytes" -}}
{{- $text := lower (trim .) -}}
{{- $units := dict "m" 1e6 "g" 1e9 "t" 1e12 "mi" 1048576 "gi" 1073741824 "ti" 1099511627776 -}}
{{- mulf (regexFind "^[0-9.]+" $text) (get $units (regexFind "[mgt]i?" $text)) | int64 -}}
{{- end }}

{{/* The masters' addresses, with commas between them. */}}
{{- define "kvmesh.masters" -}}
{{- range $index := until (int .Values.masters.replicas) -}}
{{ if $index }},{{ end }}{{ include "kvmesh.name" $ }}-master-{{ $index }}.{{ include "kvmesh.masterDomain" $ }}:7460
{{- end -}}
{{- end }}

{{- define "kvmesh.masterDomain" -}}
{{ include "kvmesh.name" . }}-master.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "kvmesh.anyAddress" -}}
{{ ternary "[::]" "0.0.0.0" .Values.ipv6 }}
{{- end }}

{{- define "kvmesh.tokenSecret" -}}
{{ .Values.token.existingSecret | default (printf "%s-token" (include "kvmesh.name" .)) }}
{{- end }}

{{/* Takes the root and a team. */}}
{{- define "kvmesh.teamSecret" -}}
{{ include "kvmesh.name" (first .) }}-team-{{ last . }}
{{- end }}

{{/* As JSON, `stores` with each value that a team's own override. Takes the root, and a team or "". */}}
{{- define "kvmesh.storeValues" -}}
{{- $values := deepCopy (first .).Values.stores -}}
{{- if dig (last .) "stores" false (first .).Values.teams -}}
{{- /* A folder serves one store alone. */ -}}
{{- $_ := set $values "disks" list -}}
{{- end -}}
{{- range $key, $value := dig (last .) "stores" dict (first .).Values.teams -}}
{{- $_ := set $values $key $value -}}
{{- end -}}
{{ toJson $values }}
{{- end }}

{{/* The start of the names of this release's folders in hostTmpfs. */}}
{{- define "kvmesh.hostFolder" -}}
kvmesh.{{ .Release.Namespace }}.{{ .Release.Name }}
{{- end }}

{{- define "kvmesh.hasOperator" -}}
{{ if .Capabilities.APIVersions.Has "monitoring.coreos.com/v1" }}true{{ end }}
{{- end }}

{{/* Bytes as a quantity, rounded up to mebibytes. */}}
{{- define "kvmesh.quantity" -}}
{{ div (add . 1048575) 1048576 }}Mi
{{- end }}
