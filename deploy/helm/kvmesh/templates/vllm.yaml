{{- if .Values.vllm.enabled }}
{{- $vllm := .Values.vllm }}
{{- if and $vllm.team (not (hasKey .Values.teams $vllm.team)) }}
{{- fail (printf "vllm.team is %q, which is not among teams: add it there" $vllm.team) }}
{{- end }}
{{- $stores := include "kvmesh.storeValues" (list . $vllm.team) | fromJson }}
{{- $selector := include "kvmesh.selector" . | fromYaml | merge (dict "app.kubernetes.io/component" "vllm") }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvmesh.metadata" (list . "-vllm") | nindent 2 }}
spec:
  replicas: {{ $vllm.replicas }}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ toJson $selector }}
    spec:
      {{- include "kvmesh.pod" (list . 1000) | nindent 6 }}
      # Where the stores are, so that it has one on its own node.
      nodeSelector: {{ toJson $stores.nodeSelector }}
      affinity: {{ toJson $stores.affinity }}
      tolerations: {{ toJson $stores.tolerations }}
      containers:
        - name: vllm
          image: {{ required "vllm.enabled needs vllm.image: vLLM with the kvmesh wheel installed" $vllm.image | quote }}
          command: [vllm, serve]
          args:
            - {{ quote $vllm.model }}
            - --kv-transfer-config
            - |-
              {
                "kv_connector": "KvmeshConnector",
                "kv_connector_module_path": "kvmesh.connectors.vllm",
                "kv_role": "kv_both",
                "kv_load_failure_policy": "recompute"
              }
            {{- range $vllm.args }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "kvmesh.clientEnv" . | nindent 12 }}
            {{- with $vllm.team }}
            - { name: KVMESH_NAMESPACE, value: {{ quote . }} }
            {{- end }}
            # The image has no user with this id, and torch asks for the name and the home.
            - { name: USER, value: vllm }
            - { name: HOME, value: /home/vllm }
            {{- with $vllm.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - { name: api, containerPort: 8000 }
          readinessProbe:
            httpGet: { path: /health, port: api }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          resources: {{ toJson $vllm.resources }}
          volumeMounts:
            {{- include "kvmesh.clientMounts" . | nindent 12 }}
            - { name: home, mountPath: /home/vllm }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        {{- include "kvmesh.clientVolumes" (list . $vllm.team) | nindent 8 }}
        - { name: home, emptyDir: {} }
        # For vLLM's own workers.
        - { name: shm, emptyDir: { medium: Memory } }
---
apiVersion: v1
kind: Service
metadata: {{- include "kvmesh.metadata" (list . "-vllm") | nindent 2 }}
spec:
  selector: {{ toJson $selector }}
  ports:
    - { name: api, port: 8000 }
{{- end }}
