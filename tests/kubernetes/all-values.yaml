# Every optional part of the chart.
image: { repository: registry.example/kvmesh, tag: "1.10", pullSecrets: [registry] }
token: { existingSecret: ours, key: secret }
tls: { secret: servers, clientSecret: engines, name: kvmesh.example, optional: true }
http: { tls: true, auth: true }
forbidTransports: [rdma, mnnvl]
teams:
  search: { credential: false }
  ads: { quota: 2Ti, stores: { nodeSelector: { team: ads }, memory: 1Gi } }
backupSecret: saved
ipv6: true
masters:
  replicas: 5
  antiAffinity: preferred
  storage: { size: 1.5Ti, className: ssd }
  settings: { lost-after: 30s, snapshot_every: 100000000, busy-poll: false }
  priorityClassName: high
  podLabels: { team: serving }
stores:
  nodeSelector: { kvmesh: "true" }
  memory: 500 gib
  keepMemory: false
  disks: [{ path: "/mnt/nvme 0: cache", size: 2TB }]
  rdma: { enabled: true, resources: { rdma/hca_shared_devices_a: 1 } }
  hostNetwork: true
  maxUnavailable: 10%
  minAvailable: 2
  podAnnotations: { k8s.v1.cni.cncf.io/networks: roce }
monitoring:
  authSecret: scraper
  labels: { release: prometheus }
vllm: { enabled: true, team: ads, image: registry.example/vllm, args: [--max-model-len, "8192"] }
