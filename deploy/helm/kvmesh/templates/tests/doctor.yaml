# `helm test` runs `kvmesh doctor` as an engine would: under another user, in an ordinary pod.
apiVersion: v1
kind: Pod
metadata:
  {{- include "kvmesh.metadata" (list . "-doctor") | nindent 2 }}
  annotations:
    helm.sh/hook: test
spec:
  restartPolicy: Never
  {{- include "kvmesh.pod" (list . 1000) | nindent 2 }}
  {{- include "kvmesh.scheduling" .Values.stores | nindent 2 }}
  affinity: {{ toJson .Values.stores.affinity }}
  containers:
    - name: doctor
      {{- include "kvmesh.image" . | nindent 6 }}
      args: [doctor]
      env: {{- include "kvmesh.clientEnv" . | nindent 8 }}
      {{- include "kvmesh.securityContext" false | nindent 6 }}
      resources:
        requests: { cpu: 100m }
        limits: { memory: 512Mi }
      volumeMounts: {{- include "kvmesh.clientMounts" . | nindent 8 }}
  volumes: {{- include "kvmesh.clientVolumes" (list . "") | nindent 4 }}
