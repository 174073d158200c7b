{{- $name := printf "%s-master" (include "kvmesh.name" .) }}
{{- $masters := .Values.masters }}
{{- $peers := list }}
{{- range $index, $address := splitList "," (include "kvmesh.masters" .) }}
{{- $peers = append $peers (printf "%d=%s" (add1 $index) $address) }}
{{- end }}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- $installed := int .spec.replicas }}
{{- if or (lt (int $masters.replicas) $installed) (and (eq $installed 1) (gt (int $masters.replicas) 1)) }}
{{- fail (printf "masters.replicas cannot go from %d to %v by an upgrade alone: see \"Changing the number of masters\" in docs/kubernetes.md" $installed $masters.replicas) }}
{{- end }}
{{- end }}
{{- $selector := include "kvmesh.selector" . | fromYaml | merge (dict "app.kubernetes.io/component" "master") }}
apiVersion: v1
kind: Service
metadata: {{- include "kvmesh.metadata" (list . "-master") | nindent 2 }}
spec:
  clusterIP: None
  # No master is ready until a majority have found each other.
  publishNotReadyAddresses: true
  selector: {{ toJson $selector }}
  ports:
    - { name: control, port: 7460 }
    - { name: http, port: 7480 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "kvmesh.metadata" (list . "-master") | nindent 2 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ $masters.replicas }}
  # They start together, for the same reason. A rollout still takes one at a time.
  podManagementPolicy: Parallel
  minReadySeconds: {{ $masters.minReadySeconds }}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata: {{- include "kvmesh.podMetadata" (list . "master" $masters) | nindent 6 }}
    spec:
      {{- include "kvmesh.pod" (list . 7460) | nindent 6 }}
      {{- include "kvmesh.scheduling" $masters | nindent 6 }}
      affinity:
        podAntiAffinity:
          {{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" $selector) }}
          {{- if eq $masters.antiAffinity "required" }}
          requiredDuringSchedulingIgnoredDuringExecution: [{{ toJson $term }}]
          {{- else }}
          preferredDuringSchedulingIgnoredDuringExecution:
            - { weight: 100, podAffinityTerm: {{ toJson $term }} }
          {{- end }}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ toJson $selector }}
      containers:
        - name: master
          {{- include "kvmesh.image" . | nindent 10 }}
          args:
            - master
            - --listen={{ include "kvmesh.anyAddress" . }}:7460
            - --http={{ include "kvmesh.anyAddress" . }}:7480
            - --advertise=$(POD_NAME).{{ include "kvmesh.masterDomain" . }}:7460
            - --peers={{ join "," $peers }}
            # Not the volume's root, which may hold lost+found.
            - --data-dir=/var/lib/kvmesh/master
            {{- with .Values.forbidTransports }}
            - --forbid-transport={{ join "," . }}
            {{- end }}
            {{- include "kvmesh.settings" $masters.settings | indent 12 }}
          env:
            {{- include "kvmesh.serverEnv" . | nindent 12 }}
            # For commands that are run with `kubectl exec`.
            - { name: KVMESH_MASTER, value: {{ include "kvmesh.masters" . | quote }} }
            - name: POD_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
          ports:
            - { name: control, containerPort: 7460 }
            - { name: http, containerPort: 7480 }
          {{- include "kvmesh.probes" . | nindent 10 }}
          {{- include "kvmesh.securityContext" false | nindent 10 }}
          resources: {{ toJson $masters.resources }}
          volumeMounts:
            - { name: token, mountPath: /etc/kvmesh, readOnly: true }
            - { name: data, mountPath: /var/lib/kvmesh }
      volumes: {{- include "kvmesh.serverVolume" . | nindent 8 }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $masters.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ include "kvmesh.quantity" (include "kvmesh.bytes" $masters.storage.size) }} }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvmesh.metadata" (list . "-master") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ toJson $selector }}
