{{- /* The teams' credentials and quotas, in the format of `kvmesh backup export`. */}}
{{- $quotas := dict }}
{{- $dedicated := list }}
{{- $credentials := list }}
{{- range $team, $values := .Values.teams }}
{{- with $values.quota }}
{{- $_ := set $quotas $team (include "kvmesh.bytes" . | int64) }}
{{- end }}
{{- if hasKey $values "stores" }}
{{- $dedicated = append $dedicated $team }}
{{- end }}
{{- if dig "credential" true $values }}
{{- $secret := printf "kvmesh-credential-%s-%s" (randAlphaNum 43 | sha256sum | trunc 16) (randAlphaNum 43 | sha256sum) }}
{{- with lookup "v1" "Secret" $.Release.Namespace (include "kvmesh.teamSecret" (list $ $team)) }}
{{- $secret = get .data $.Values.token.key | b64dec }}
{{- end }}
{{- $offered := $secret | trim | splitList "\n" | first | trim }}
{{- if not (regexMatch "^kvmesh-credential-[0-9a-f]{16}-[0-9a-f]{64}$" $offered) }}
{{- fail (printf "the Secret of team %s does not begin with a credential: delete it, and the chart makes another" $team) }}
{{- end }}
{{- $id := index (splitList "-" $offered) 2 }}
{{- $credentials = append $credentials (dict "id" $id "name" "" "prefix" $team "read_only" false "expires" nil "revoked" false "secret" $offered) }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "kvmesh.metadata" (list $ (printf "-team-%s" $team)) | nindent 2 }}
data:
  {{ quote $.Values.token.key }}: {{ b64enc $secret }}
{{- end }}
{{- end }}
{{- $backups := dict }}
{{- with .Values.backupSecret }}
{{- $_ := set $backups "backup" . }}
{{- end }}
{{- if .Values.teams }}
{{- $_ := set $backups "teams" (printf "%s-teams" (include "kvmesh.name" .)) }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "kvmesh.metadata" (list . "-teams") | nindent 2 }}
data:
  backup.json: {{ dict "version" 1 "namespace_quotas" dict "prefix_quotas" $quotas "dedicated_prefixes" $dedicated "credentials" $credentials | toJson | b64enc }}
{{- end }}
{{- /* Hooks run in the order of their names, so the chart's own values come last. */}}
{{- range $name, $secret := $backups }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "kvmesh.metadata" (list $ (printf "-apply-%s" $name)) | nindent 2 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  # It fails until the masters have a leader.
  backoffLimit: 10
  template:
    spec:
      restartPolicy: OnFailure
      {{- include "kvmesh.pod" (list $ 7460) | nindent 6 }}
      {{- include "kvmesh.scheduling" $.Values.masters | nindent 6 }}
      containers:
        - name: apply
          {{- include "kvmesh.image" $ | nindent 10 }}
          args: [backup, apply, /backup/backup.json]
          env:
            - { name: KVMESH_MASTER, value: {{ include "kvmesh.masters" $ | quote }} }
            {{- include "kvmesh.secretEnv" $ | nindent 12 }}
          {{- include "kvmesh.securityContext" false | nindent 10 }}
          resources:
            requests: { cpu: 10m }
            limits: { memory: 128Mi }
          volumeMounts:
            - { name: token, mountPath: /etc/kvmesh, readOnly: true }
            - { name: backup, mountPath: /backup, readOnly: true }
      volumes:
        {{- include "kvmesh.serverVolume" $ | nindent 8 }}
        - name: backup
          secret: { secretName: {{ quote $secret }} }
{{- end }}
