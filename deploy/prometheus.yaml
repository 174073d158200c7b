# For a Prometheus without the operator, and the release `kvmesh` in the namespace `kvmesh`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - alerts.yaml # helm/kvmesh/files/alerts.yaml
scrape_configs:
  - job_name: kvmesh
    dns_sd_configs:
      - { names: [kvmesh-master.kvmesh.svc.cluster.local], type: A, port: 7480 }
      - { names: [kvmesh-store.kvmesh.svc.cluster.local], type: A, port: 7481 }
