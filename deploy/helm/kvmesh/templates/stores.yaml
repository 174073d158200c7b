{{- /* One DaemonSet of shared stores, and one for each team that has its own. */}}
{{- $teams := list "" }}
{{- range $team, $values := .Values.teams }}
{{- if hasKey $values "stores" }}
{{- $teams = append $teams $team }}
{{- end }}
{{- end }}
{{- range $team := $teams }}
{{- with $ }}
{{- $stores := include "kvmesh.storeValues" (list . $team) | fromJson }}
{{- $suffix := ternary "-store" (printf "-store-%s" $team) (eq $team "") }}
{{- $_ := set $stores "podLabels" (merge (dict "kvmesh/team" $team) $stores.podLabels) }}
{{- $memory := include "kvmesh.bytes" $stores.memory | int64 }}
{{- $headroom := max 536870912 (div $memory 50) }}
{{- with $stores.memoryHeadroom }}
{{- $headroom = include "kvmesh.bytes" . }}
{{- end }}
{{- $limits := dict "memory" (include "kvmesh.quantity" (add $memory $headroom)) }}
{{- $rdma := dig "enabled" false $stores.rdma }}
{{- if $rdma }}
{{- if not $stores.rdma.resources }}
{{- fail "stores.rdma.enabled needs stores.rdma.resources, as only a device plugin can give an unprivileged pod the NICs: for example {rdma/hca_shared_devices_a: 1}" }}
{{- end }}
{{- $limits = merge $limits $stores.rdma.resources }}
{{- end }}
{{- $selector := include "kvmesh.selector" . | fromYaml | merge (dict "app.kubernetes.io/component" "store" "kvmesh/team" $team) }}
{{- $memoryMount := dict "name" "host-tmpfs" "subPath" (list (include "kvmesh.hostFolder" .) $team "memory" | compact | join ".") "mountPath" "/memory" }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "kvmesh.metadata" (list . $suffix) | nindent 2 }}
spec:
  selector:
    matchLabels: {{ toJson $selector }}
  minReadySeconds: {{ $stores.minReadySeconds }}
  updateStrategy:
    # No surge: a new store takes over the old one's memory, so that one must stop first.
    rollingUpdate: { maxUnavailable: {{ toJson $stores.maxUnavailable }}, maxSurge: 0 }
  template:
    metadata: {{- include "kvmesh.podMetadata" (list . "store" $stores) | nindent 6 }}
    spec:
      {{- include "kvmesh.pod" (list . 7460) | nindent 6 }}
      {{- include "kvmesh.scheduling" $stores | nindent 6 }}
      affinity: {{ toJson $stores.affinity }}
      {{- if $stores.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- if not $stores.keepMemory }}
      initContainers:
        - name: free-kept-memory
          {{- include "kvmesh.image" . | nindent 10 }}
          command: [rm, -rf, /memory/store]
          {{- include "kvmesh.securityContext" false | nindent 10 }}
          resources:
            requests: { cpu: 10m }
            limits: { memory: 64Mi }
          volumeMounts: [{{ toJson $memoryMount }}]
      {{- end }}
      containers:
        - name: store
          {{- include "kvmesh.image" . | nindent 10 }}
          args:
            - store
            - --listen={{ include "kvmesh.anyAddress" . }}:{{ $stores.port }}
            - --http={{ include "kvmesh.anyAddress" . }}:{{ $stores.httpPort }}
            - --advertise={{ ternary "[$(POD_IP)]" "$(POD_IP)" .Values.ipv6 }}:{{ $stores.port }}
            - --memory={{ $memory }}
            {{- with $team }}
            - --team={{ . }}
            {{- end }}
            {{- if $stores.keepMemory }}
            - --memory-dir=/memory/store
            {{- end }}
            {{- range $index, $disk := $stores.disks }}
            - --disk=/disks/{{ $index }}={{ include "kvmesh.bytes" $disk.size }}
            {{- end }}
            {{- include "kvmesh.settings" $stores.settings | indent 12 }}
          env:
            {{- include "kvmesh.serverEnv" . | nindent 12 }}
            {{- include "kvmesh.nodeEnv" . | nindent 12 }}
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
          ports:
            - { name: data, containerPort: {{ $stores.port }} }
            - { name: http, containerPort: {{ $stores.httpPort }} }
          {{- include "kvmesh.probes" . | nindent 10 }}
          {{- /* Without SYS_NICE, the runtime's seccomp profile refuses to bind memory to a NUMA node. */}}
          {{- $maySplit := dig "numa" (ge $memory 2147483648) $stores.settings | toString | eq "true" }}
          {{- include "kvmesh.securityContext" (list (ternary "SYS_NICE" "" $maySplit) (ternary "IPC_LOCK" "" $rdma) | compact) | nindent 10 }}
          resources:
            requests: { cpu: {{ quote $stores.cpu }}, memory: {{ $limits.memory }} }
            limits: {{ toJson $limits }}
          volumeMounts:
            - { name: token, mountPath: /etc/kvmesh, readOnly: true }
            - {{ include "kvmesh.socketMount" . | indent 14 | trim }}
            {{- if $stores.keepMemory }}
            - {{ toJson $memoryMount }}
            {{- end }}
            {{- range $index, $_ := $stores.disks }}
            - { name: disk-{{ $index }}, mountPath: /disks/{{ $index }} }
            {{- end }}
      volumes:
        {{- include "kvmesh.serverVolume" . | nindent 8 }}
        {{- include "kvmesh.hostVolume" . | nindent 8 }}
        {{- range $index, $disk := $stores.disks }}
        - name: disk-{{ $index }}
          hostPath: { path: {{ quote $disk.path }}, type: Directory }
        {{- end }}
{{- if $stores.minAvailable }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvmesh.metadata" (list . $suffix) | nindent 2 }}
spec:
  # The only form of budget that works for a DaemonSet.
  minAvailable: {{ $stores.minAvailable }}
  selector:
    matchLabels: {{ toJson $selector }}
{{- end }}
{{- end }}
{{- end }}
