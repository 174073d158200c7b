# For `promtool test rules`. Each check lists all the alerts that fire.
rule_files: [../../deploy/helm/kvmesh/files/alerts.yaml]
evaluation_interval: 15s

tests:
  - name: a rollout and a full pool fire nothing
    interval: 15s
    input_series:
      - { series: 'kvmesh_cluster_healthy{job="kvmesh", instance="a"}', values: 1 0 1 stale }
      - { series: 'kvmesh_cluster_healthy{job="kvmesh", instance="b"}', values: _x4 1x40 }
      - { series: 'kvmesh_cluster_masters{job="kvmesh", role="unreachable"}', values: 0 1 1 0 1 1 0x40 }
      - { series: 'kvmesh_cluster_stores{job="kvmesh", state="up"}', values: 3 2 2 3 2 3x40 }
      - { series: 'kvmesh_cluster_store_up{job="kvmesh", host="gpu-a"}', values: 1 0 0 1x40 }
      - { series: 'kvmesh_cluster_store_up{job="kvmesh", host="gpu-b"}', values: 1 1 1 0 0 0 1x40 }
      - { series: 'kvmesh_cluster_memory_bytes{job="kvmesh", state="free"}', values: 0x40 }
      - { series: 'kvmesh_raft_term{job="kvmesh"}', values: 1 2 3 4x40 }
    promql_expr_test:
      - { expr: 'max_over_time(ALERTS{alertstate="firing"}[10m])', eval_time: 10m, exp_samples: [] }

  - name: two dead stores of three fire until they return, across a change of leader
    interval: 1m
    input_series:
      - { series: 'kvmesh_cluster_healthy{job="kvmesh"}', values: 1 0x20 1x5 }
      - { series: 'kvmesh_cluster_store_up{job="kvmesh", instance="a", host="gpu-a"}', values: 1 0x8 stale }
      - { series: 'kvmesh_cluster_store_up{job="kvmesh", instance="a", host="gpu-b"}', values: 1 0x8 stale }
      - { series: 'kvmesh_cluster_store_up{job="kvmesh", instance="b", host="gpu-a"}', values: _x10 0x10 1x5 }
      - { series: 'kvmesh_cluster_store_up{job="kvmesh", instance="b", host="gpu-b"}', values: _x10 0x10 1x5 }
      - { series: 'kvmesh_cluster_store_up{job="kvmesh", instance="b", host="gpu-c"}', values: _x10 1x15 }
    promql_expr_test:
      - expr: &firing sum by (alertname, host) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples: &both
          - { labels: '{alertname="KvmeshStoreDown", host="gpu-a"}', value: 1 }
          - { labels: '{alertname="KvmeshStoreDown", host="gpu-b"}', value: 1 }
      - { expr: *firing, eval_time: 10m, exp_samples: *both }
      - { expr: *firing, eval_time: 20m, exp_samples: *both }
      - { expr: *firing, eval_time: 22m, exp_samples: [] }

  - name: another cluster's leader does not hide the lack of ours
    interval: 1m
    input_series:
      - { series: 'kvmesh_cluster_healthy{job="kvmesh"}', values: 1 1 stale }
      - { series: 'kvmesh_cluster_healthy{job="other"}', values: 1x10 }
    promql_expr_test:
      - { expr: *firing, eval_time: 2m, exp_samples: [] }
      - { expr: *firing, eval_time: 3m, exp_samples: [{ labels: '{alertname="KvmeshNoLeader"}', value: 1 }] }

  - name: the only store drains
    interval: 1m
    input_series:
      - { series: 'kvmesh_cluster_healthy{job="kvmesh"}', values: 1 0x5 }
      - { series: 'kvmesh_cluster_stores{job="kvmesh", state="up"}', values: 1 0x5 }
      - { series: 'kvmesh_cluster_stores{job="kvmesh", state="draining"}', values: 0 1x5 }
    promql_expr_test:
      - { expr: *firing, eval_time: 2m, exp_samples: [{ labels: '{alertname="KvmeshNoStores"}', value: 1 }] }

  - name: each slower fault fires once it has lasted
    interval: 1m
    input_series:
      - { series: 'kvmesh_cluster_healthy{job="kvmesh"}', values: 0x40 }
      - { series: 'kvmesh_cluster_masters{job="kvmesh", role="unreachable"}', values: 1x40 }
      - { series: 'kvmesh_store_joined{job="kvmesh", instance="a"}', values: 0x40 }
      - { series: 'kvmesh_store_joined{job="kvmesh", instance="b"}', values: 1x40 }
      - { series: 'kvmesh_store_disk_failing{job="kvmesh", instance="b", disk="/disks/0"}', values: 1x40 }
      - { series: 'kvmesh_store_disk_failing{job="kvmesh", instance="b", disk="/disks/1"}', values: 0x40 }
      - { series: 'kvmesh_cluster_under_replicated_objects{job="kvmesh"}', values: 7x40 }
      - { series: 'kvmesh_cluster_puts_refused_total{job="kvmesh"}', values: 0+3x40 }
      - { series: 'kvmesh_cluster_memory_bytes{job="kvmesh", state="quarantined"}', values: 1048576x40 }
      - { series: 'kvmesh_raft_term{job="kvmesh"}', values: 1+1x40 }
      - { series: 'kvmesh_master_log_sync_seconds_bucket{job="kvmesh", le="0.1"}', values: 0+90x40 }
      - { series: 'kvmesh_master_log_sync_seconds_bucket{job="kvmesh", le="1"}', values: 0+100x40 }
      - { series: 'kvmesh_master_log_sync_seconds_bucket{job="kvmesh", le="+Inf"}', values: 0+100x40 }
    promql_expr_test:
      - { expr: *firing, eval_time: 4m, exp_samples: [] }
      - expr: *firing
        eval_time: 31m
        exp_samples:
          - { labels: '{alertname="KvmeshDiskFailing"}', value: 1 }
          - { labels: '{alertname="KvmeshFrequentElections"}', value: 1 }
          - { labels: '{alertname="KvmeshMasterDown"}', value: 1 }
          - { labels: '{alertname="KvmeshMemoryQuarantined"}', value: 1 }
          - { labels: '{alertname="KvmeshPutsRefused"}', value: 1 }
          - { labels: '{alertname="KvmeshSlowLog"}', value: 1 }
          - { labels: '{alertname="KvmeshStoreNotJoined"}', value: 1 }
          - { labels: '{alertname="KvmeshUnderReplicated"}', value: 1 }
    alert_rule_test:
      - alertname: KvmeshMemoryQuarantined
        eval_time: 31m
        exp_alerts:
          - exp_labels: { job: kvmesh, severity: warning }
            exp_annotations:
              summary: 1MiB of kvmesh's memory stays in quarantine
              description: A writer is paused in mid-copy. Resume or end that process.
