# Only what a small machine needs changed. All else is the chart's default.
image: { repository: kvmesh-kubernetes, tag: first, pullPolicy: Never }
masters:
  resources:
    requests: { cpu: 100m, memory: 512Mi }
stores:
  memory: 64Mi
  cpu: 100m
