//! A report as Prometheus metrics. Only the leader has `kvmesh_cluster_*`,
//! `kvmesh_namespace_*` and `kvmesh_prefix_*`, so sums count once.

use kvmesh_http::metrics::{Metrics, label};
use kvmesh_protocol::{
    MasterRole, NamespaceStatus, PrefixStatus, Status, StoreState, StoreStatus, TierUsage,
    is_within,
};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;

use crate::server::Report;

/// As in the counters `read_bytes_shm` and `written_bytes_tcp`.
const BY_TRANSPORT: &str = "_bytes_";

/// With a `prefix`, it leaves out what could name another team.
pub(super) fn registry(report: &Report, prefix: Option<&str>) -> Registry {
    let mut registry = Registry::with_prefix("kvmesh");
    master(Metrics(registry.sub_registry_with_prefix("master")), report);
    raft(Metrics(registry.sub_registry_with_prefix("raft")), report);
    if let Some((mut status, mut by_name)) = report.catalog.clone() {
        let is_shown = |name: &str| prefix.is_none_or(|prefix| is_within(name, prefix));
        prefix.iter().for_each(|prefix| status.restrict_to(prefix));
        by_name.retain(|it| is_shown(&it.name));
        let (status, by_name) = (&status, &by_name);
        let mut metrics = Metrics(registry.sub_registry_with_prefix("cluster"));
        members(&mut metrics, status);
        space(&mut metrics, status);
        totals(&mut metrics, status);
        namespaces(&mut metrics, "namespace", by_name);
        // Kubernetes gives every series a label `namespace` of its own.
        namespaces(&mut Metrics(&mut registry), "kvmesh_namespace", by_name);
        prefixes(Metrics(&mut registry), report.prefixes.iter().filter(|it| is_shown(&it.prefix)));
    }
    registry
}

fn master(mut metrics: Metrics<'_>, report: &Report) {
    let is_ready = report.health.not_ready.is_none();
    metrics.gauge("ready", "Whether /readyz succeeds", is_ready.into());
    metrics.gauge("connections", "Connected clients and stores", report.connections as u64);
    metrics.gauge("open_requests", "Requests not yet answered", report.open_requests as u64);
    metrics.0.register(
        "log_sync_seconds",
        "Time to write and sync one batch of the log",
        report.timings.sync_seconds.clone(),
    );
    metrics.0.register(
        "request_seconds",
        "Time from taking a request up to answering it",
        report.timings.requests.clone(),
    );
}

fn raft(mut metrics: Metrics<'_>, Report { view, health, .. }: &Report) {
    for (name, help, value) in [
        ("term", "The current term", view.term),
        ("is_leader", "Whether this master leads and serves", view.serving.into()),
        ("has_leader", "Whether this master knows a leader", view.leader.is_some().into()),
        ("last_index", "The last entry of the log", health.last_index),
        ("commit_index", "The last entry known to be committed", health.commit_index),
        ("applied_index", "The last committed entry in the catalog", health.applied_index),
        ("log_memory_bytes", "The log kept in memory", health.log_bytes),
        ("snapshot_index", "The last entry of the snapshot on disk", health.snapshot_index),
        ("snapshot_bytes", "The size of the snapshot on disk", health.snapshot_bytes),
    ] {
        metrics.gauge(name, help, value);
    }
}

fn members(metrics: &mut Metrics<'_>, status: &Status) {
    use {MasterRole::*, StoreState::*};
    let word = |variant: &dyn std::fmt::Debug| format!("{variant:?}").to_lowercase();
    metrics.gauge(
        "healthy",
        "Whether all masters and stores answer, and a store takes writes",
        status.healthy.into(),
    );
    let version = status.cluster_version.0.unwrap_or(1);
    metrics.gauge("version", "The cluster version, which all masters support", version.into());
    let by_role = [Leader, Follower, Learner, Unreachable].map(|role| {
        let masters = status.masters.iter().filter(|master| master.role == role);
        (vec![label("role", word(&role))], masters.count() as u64)
    });
    metrics.gauges("masters", "Masters by role", by_role);
    let longest = status.masters.iter().map(|master| master.log_index).max().unwrap_or(0);
    let lags =
        status.masters.iter().map(|it| (vec![label("master", it.id)], longest - it.log_index));
    metrics.gauges("master_lag_entries", "Log entries that a master lacks", lags);
    let by_state = [Up, Suspect, Draining, Drained].map(|state| {
        let stores = status.stores.iter().filter(|store| store.state == state);
        (vec![label("state", word(&state))], stores.count() as u64)
    });
    let away = status.away_stores.0.as_deref().unwrap_or_default();
    let by_state = by_state.into_iter().chain([(vec![label("state", "away")], away.len() as u64)]);
    metrics.gauges("stores", "Stores by state", by_state);
    let present = status.stores.iter().map(|it| (&it.address, &it.host, it.state != Suspect));
    let each = present.chain(away.iter().map(|it| (&it.address, &it.host, false)));
    let each =
        each.map(|(at, host, up)| (vec![label("store", at), label("host", host)], up.into()));
    metrics.gauges("store_up", "Whether a store is neither suspect nor away", each);
}

fn space(metrics: &mut Metrics<'_>, status: &Status) {
    metrics.gauge("objects", "Readable objects", status.objects);
    metrics.gauge("object_bytes", "Their sizes, each counted once", status.object_bytes);
    let help = "Objects with fewer replicas than their puts asked for";
    metrics.gauge("under_replicated_objects", help, status.under_replicated);

    let by_state = status.stores.iter().flat_map(|it| {
        let unreadable = it.reserved_bytes + it.quarantined_bytes;
        [
            ("stored", it.used_bytes.saturating_sub(unreadable)),
            ("reserved", it.reserved_bytes),
            ("quarantined", it.quarantined_bytes),
            ("free", it.capacity_bytes.saturating_sub(it.used_bytes)),
        ]
    });
    let by_state = by_state.map(|(state, bytes)| (vec![label("state", state)], bytes));
    metrics.gauges("memory_bytes", "Host and GPU memory by state", by_state);

    let by_medium = |part: fn(&TierUsage) -> u64| {
        status.stores.iter().flat_map(move |StoreStatus { address, host, tiers, .. }| {
            let labels = move |tier| vec![label("store", address), label("host", host), tier];
            tiers.iter().map(move |usage| (labels(label("tier", usage.tier)), part(usage)))
        })
    };
    metrics.gauges("capacity_bytes", "What a store lends", by_medium(|it| it.capacity_bytes));
    metrics.gauges("used_bytes", "The part of it that is not free", by_medium(|it| it.used_bytes));
}

fn totals(metrics: &mut Metrics<'_>, Status { counters, .. }: &Status) {
    let by_reason = counters.iter().filter_map(|(name, count)| {
        Some((vec![label("reason", name.strip_prefix("misses_")?)], *count))
    });
    metrics.counters("misses", "Keys asked for and not found, by reason", by_reason);
    let by_transport = counters.iter().filter_map(|(name, bytes)| {
        let (direction, transport) = name.split_once(BY_TRANSPORT)?;
        Some((vec![label("transport", transport), label("direction", direction)], *bytes))
    });
    metrics.counters("transport_bytes", "Bytes that clients report having moved", by_transport);
    let is_plain = |name: &str| !name.starts_with("misses") && !name.contains(BY_TRANSPORT);
    for (name, count) in counters.iter().filter(|(name, _)| is_plain(name)) {
        let counter = Counter::<u64>::default();
        counter.inc_by(*count);
        let help = format!("Total {} since this leader took over", name.replace('_', " "));
        metrics.0.register(name, help, counter);
    }
}

fn prefixes<'a>(
    mut metrics: Metrics<'_>,
    prefixes: impl Iterator<Item = &'a PrefixStatus> + Clone,
) {
    let each = |part: fn(&PrefixStatus) -> Option<u64>| {
        prefixes.clone().filter_map(move |it| Some((vec![label("prefix", &it.prefix)], part(it)?)))
    };
    metrics.gauges("prefix_objects", "The objects within a prefix", each(|it| Some(it.objects)));
    metrics.gauges("prefix_used_bytes", "What they count for", each(|it| Some(it.used_bytes)));
    metrics.gauges("prefix_quota_bytes", "A prefix's quota", each(|it| it.quota_bytes));
}

fn namespaces(metrics: &mut Metrics<'_>, label_name: &'static str, namespaces: &[NamespaceStatus]) {
    let each = |part: fn(&NamespaceStatus) -> Option<u64>| {
        namespaces.iter().filter_map(move |it| Some((vec![label(label_name, &it.name)], part(it)?)))
    };
    metrics.gauges("namespace_objects", "A namespace's objects", each(|it| Some(it.objects)));
    metrics.gauges("namespace_used_bytes", "What they count for", each(|it| Some(it.used_bytes)));
    metrics.gauges("namespace_quota_bytes", "A namespace's quota", each(|it| it.quota_bytes));
    metrics.counters("namespace_hits", "Keys found in a namespace", each(|it| Some(it.hits)));
    metrics.counters("namespace_misses", "Keys not found in it", each(|it| Some(it.misses)));
}
