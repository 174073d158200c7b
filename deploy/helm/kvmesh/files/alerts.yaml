# Prometheus rules for one cluster, whose masters and stores are scraped as the job "kvmesh".
#
# Only the leader serves the series of the whole cluster. Rules on those drop the instance, so that a
# change of leader does not start them again.
groups:
  - name: kvmesh
    rules:
      - alert: KvmeshNoLeader
        expr: absent(kvmesh_cluster_healthy{job="kvmesh"})
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No kvmesh master leads, or none is scraped
          description: Without a leader every call fails. Start the missing masters, and read their logs.

      - alert: KvmeshNoStores
        expr: max by (job) (kvmesh_cluster_stores{job="kvmesh", state="up"}) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No kvmesh store takes writes
          description: Every put fails. Start a store, or run `kvmesh node undrain`.

      - alert: KvmeshMasterDown
        expr: max by (job) (kvmesh_cluster_masters{job="kvmesh", role="unreachable"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The leader cannot reach {{ $value }} of the kvmesh masters
          description: The cluster stops if a majority is down. `kvmesh status` names them.

      - alert: KvmeshStoreDown
        # By host, as a store's address may change each time that it restarts.
        expr: min by (job, host) (kvmesh_cluster_store_up{job="kvmesh"}) == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: The kvmesh store on {{ $labels.host }} is down
          description: >-
            What only it holds is a miss until it returns. If it is gone for good, run
            `kvmesh node remove`.

      - alert: KvmeshStoreNotJoined
        expr: kvmesh_store_joined{job="kvmesh"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The kvmesh store at {{ $labels.instance }} runs but is not a member
          description: It cannot reach the leader, or the leader cannot reach it. Its log says which.

      - alert: KvmeshDiskFailing
        expr: kvmesh_store_disk_failing{job="kvmesh"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The disk {{ $labels.disk }} of the kvmesh store at {{ $labels.instance }} is failing
          description: Cold objects are evicted with no copy. The store's log has the error.

      - alert: KvmeshUnderReplicated
        expr: max by (job) (kvmesh_cluster_under_replicated_objects{job="kvmesh"}) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} kvmesh objects have fewer replicas than were asked for"
          description: Repair needs as many stores as replicas, with room. Add a store, or raise --repair-rate.

      - alert: KvmeshPutsRefused
        expr: sum by (job) (rate(kvmesh_cluster_puts_refused_total{job="kvmesh"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: kvmesh refuses puts for lack of space
          description: What could be evicted is pinned, held or reserved. Unpin objects, or add memory.

      - alert: KvmeshMemoryQuarantined
        expr: max by (job) (kvmesh_cluster_memory_bytes{job="kvmesh", state="quarantined"}) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanize1024 }}B of kvmesh's memory stays in quarantine"
          description: A writer is paused in mid-copy. Resume or end that process.

      - alert: KvmeshFrequentElections
        expr: max by (job) (delta(kvmesh_raft_term{job="kvmesh"}[15m])) > 10
        labels: { severity: warning }
        annotations:
          summary: The kvmesh masters hold frequent elections
          description: Calls wait during each. Look for masters that lack CPU, or a lossy network.

      - alert: KvmeshSlowLog
        expr: >-
          histogram_quantile(0.99,
            sum by (job, instance, le) (rate(kvmesh_master_log_sync_seconds_bucket{job="kvmesh"}[5m]))
          ) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The kvmesh master at {{ $labels.instance }} takes over 0.1 s to sync its log
          description: Every put waits for a majority's logs. Give the masters faster disks.
