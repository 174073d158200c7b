# docs/kubernetes.md explains these. Sizes are written as 512Mi, 64Gi, 64GiB or 2TB.

image:
  # Build it from the project's Dockerfile, and push it to your registry.
  repository: kvmesh
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

token:
  # A Secret of your own. Without one the chart makes a random token, once. Tools that only render
  # the chart, such as Argo CD, cannot see that token again, and need this.
  existingSecret: ""
  # It may hold several tokens, one a line. Every pod follows a change with no restart.
  key: token

tls:
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager makes. With it, all TCP connections
  # use TLS. The certificate must suit both servers and clients.
  secret: ""
  # The same for engines, if they have a certificate of their own.
  clientSecret: ""
  # The DNS name in the servers' certificate. Pods' addresses change, so those are not checked.
  name: kvmesh
  # Also works with pods that have no TLS, while a running cluster changes over.
  optional: false

# What the status page and the metrics require. The probes stay open.
http:
  tls: false
  # A credential or the token.
  auth: false

# Transports that no store may offer, such as [rdma, mnnvl], which TLS does not encrypt.
forbidTransports: []

# Each team gets a credential for the namespaces within its name, in the Secret RELEASE-team-NAME:
#   search: {}
#   ads:
#     quota: 500Gi
#     # Dedicated stores. These values replace those of `stores`, whose disks they never get.
#     stores: { nodeSelector: { team: ads }, memory: 64Gi }
#     # With false the chart makes no credential. Argo CD needs that, as it does token.existingSecret.
#     credential: true
teams: {}
# A Secret whose key backup.json is from `kvmesh backup export`. Each install and upgrade applies it.
backupSecret: ""

clusterDomain: cluster.local
# Set it if the pods' first addresses are IPv6.
ipv6: false

log:
  level: info
  format: json

# A tmpfs on each node that everyone may write to. The stores keep their sockets and their memory in
# folders of it, so it must be larger than stores.memory.
hostTmpfs: /dev/shm

masters:
  # 3 outlive one failure and 5 outlive two. A cluster of 1 cannot grow.
  replicas: 3
  # `required` gives each master a node of its own. `preferred` suits a trial on fewer nodes.
  antiAffinity: required
  # A restarted master has a new address. The rollout waits until cached DNS answers have expired.
  minReadySeconds: 30
  storage:
    size: 20Gi
    # The cluster's default if empty. Every put waits for this disk, so choose an SSD.
    className: ""
  # A gigabyte holds about 5 million objects.
  resources:
    requests: { cpu: "1", memory: 4Gi }
    limits: { memory: 4Gi }
  # Further flags of `kvmesh master`, such as `lost-after: 30s`.
  settings: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}

stores:
  # Chooses the nodes that run a store: all of them if empty. Best are those of the engines.
  nodeSelector: {}
  affinity: {}
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
  # What each store lends.
  memory: 8Gi
  # What its pod gets beyond that. If empty, 2% of `memory` and at least 512Mi.
  memoryHeadroom: ""
  # Keeps the memory in hostTmpfs, where it outlives the pod. Turning this off frees it.
  keepMemory: true
  # A request. There is no limit, as throttling would stall transfers.
  cpu: "1"
  # Folders on the node for cold objects, each owned by user 7460:
  #   - { path: /mnt/nvme0/kvmesh, size: 2TB }
  disks: []
  rdma:
    enabled: false
    # What the cluster's device plugin calls the NICs, such as `rdma/hca_shared_devices_a: 1`.
    resources: {}
  # For RoCE without a secondary network. The two ports are then the node's.
  hostNetwork: false
  port: 7470
  httpPort: 7481
  # How many stores a rollout restarts at once. Their objects are misses meanwhile.
  maxUnavailable: 1
  minReadySeconds: 5
  # Above 0, a disruption budget keeps this many stores from being evicted.
  minAvailable: 0
  # Further flags of `kvmesh store`, such as `transport: shm,rdma`.
  settings: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}

monitoring:
  # A PodMonitor and a PrometheusRule, if the cluster has the Prometheus Operator.
  scrape: true
  alerts: true
  interval: 15s
  # With http.auth, a Secret whose token.key has the one line that Prometheus sends: the token's
  # Secret if empty. A team's credential does not see the other teams' series.
  authSecret: ""
  # What your Prometheus selects those two by, such as `release: kube-prometheus-stack`.
  labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard: true
  dashboardLabels: { grafana_dashboard: "1" }

# An example of an engine that uses the cache.
vllm:
  enabled: false
  # vLLM with the kvmesh wheel installed.
  image: ""
  model: Qwen/Qwen3-8B
  # One of `teams`, whose credential and namespace it then has in place of the token.
  team: ""
  replicas: 1
  args: []
  env: []
  resources:
    limits: { nvidia.com/gpu: 1 }
