{{- if not .Values.token.existingSecret }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "kvmesh.tokenSecret" .) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvmesh.metadata" (list . "-token") | nindent 2 }}
  annotations:
    # Like the masters' volumes, it outlives an uninstall, as engines may have copies.
    helm.sh/resource-policy: keep
data:
  {{- if $installed }}
  {{ quote .Values.token.key }}: {{ get $installed.data .Values.token.key | required "the installed Secret has no such token.key, and a new token would split the cluster: put the old key back" }}
  {{- else }}
  {{ quote .Values.token.key }}: {{ randAlphaNum 43 | b64enc }}
  {{- end }}
{{- end }}
