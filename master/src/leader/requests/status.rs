//! Describing the cluster and its namespaces.

use std::collections::{BTreeMap, BTreeSet};

use kvmesh_protocol::wire::Added;
use kvmesh_protocol::{
    AwayStoreStatus, NamespaceStatus, PrefixStatus, Status, StoreState, StoreStatus, TierUsage,
};

use crate::catalog::types::{StoreId, Tier};
use crate::catalog::{Catalog, Store, Usage};
use crate::leader::context::{Context, millis};
use crate::leader::stats::Stats;

/// The namespaces that have objects or a quota, by name.
pub fn namespaces(catalog: &Catalog, stats: &Stats) -> Vec<NamespaceStatus> {
    let listed = catalog.namespaces().iter().filter(|(_, namespace)| {
        !namespace.cleared && (namespace.usage.entries > 0 || namespace.quota.is_some())
    });
    let mut list: Vec<_> = listed
        .map(|(_, namespace)| {
            let (hits, misses) = stats.lookups(&namespace.name);
            NamespaceStatus {
                name: namespace.name.clone(),
                objects: namespace.usage.entries,
                used_bytes: namespace.usage.stored,
                quota_bytes: namespace.quota,
                hits,
                misses,
            }
        })
        .collect();
    list.sort_unstable_by(|one, other| one.name.cmp(&other.name));
    list
}

/// The prefixes that have settings or a credential that is not revoked, by name.
pub fn prefixes(catalog: &Catalog) -> Vec<PrefixStatus> {
    let issued = catalog.credentials().values().filter(|it| it.key.is_some()).map(|it| &it.prefix);
    let all: BTreeSet<_> =
        catalog.prefixes().iter().map(|(prefix, _)| prefix).chain(issued).collect();
    let describe = |prefix: &str| {
        let (usage, settings) =
            (catalog.namespaces().usage_within(prefix), catalog.prefixes().get(prefix));
        PrefixStatus {
            prefix: prefix.into(),
            objects: usage.entries,
            used_bytes: usage.stored,
            quota_bytes: settings.quota,
            dedicated: settings.dedicated,
        }
    };
    all.into_iter().map(|prefix| describe(prefix)).collect()
}

/// The Raft node completes `masters`, `durable` and `healthy`.
pub fn cluster(cx: &Context) -> Status {
    let catalog = &*cx.catalog;
    let stores: Vec<_> =
        catalog.stores().iter().map(|(&id, it)| describe_store(cx, id, it)).collect();
    let (mut objects, mut object_bytes) = (0, 0);
    for (_, namespace) in catalog.namespaces().iter().filter(|(_, it)| !it.cleared) {
        objects += namespace.usage.entries;
        object_bytes += namespace.object_bytes;
    }
    for disk in catalog.disks().values().filter(|disk| !disk.present) {
        objects = objects.saturating_sub(disk.sole_objects);
        object_bytes = object_bytes.saturating_sub(disk.sole_bytes);
    }
    let (away_objects, away_bytes) = cx.stats.away.unreadable(catalog);
    objects = objects.saturating_sub(away_objects);
    object_bytes = object_bytes.saturating_sub(away_bytes);
    let missing_replicas = catalog.orphans() + cx.stats.away.repairable(catalog);
    let away = away_stores(cx);
    let any_is = |state| stores.iter().any(|it| it.state == state);
    let faults =
        |&id: &StoreId| cx.liveness.disk_faults(id).iter().map(move |it| (id.into(), it.clone()));
    let failing_disks: Vec<_> = catalog.stores().keys().flat_map(faults).collect();
    Status {
        cluster_version: catalog.version().0.into(),
        bad_links: Added(Some(cx.liveness.bad_links()).filter(|links| !links.is_empty())),
        beyond_loopback: Added(None),
        healthy: any_is(StoreState::Up)
            && !any_is(StoreState::Suspect)
            && away.is_empty()
            && failing_disks.is_empty(),
        failing_disks: Added(Some(failing_disks).filter(|disks| !disks.is_empty())),
        away_stores: away.into(),
        cluster: cx.cluster,
        term: cx.term,
        durable: false,
        objects,
        object_bytes,
        // Until garbage collection has seen them, all replicas of a lost store count.
        under_replicated: (catalog.under_replicated().len() as u64 + missing_replicas).min(objects),
        masters: Vec::new(),
        stores,
        counters: cx.stats.by_name(),
    }
}

fn away_stores(cx: &Context) -> Vec<AwayStoreStatus> {
    let missed = cx.catalog.away_stores().iter().filter(|(_, store)| !store.replaced);
    let described = missed.map(|(&id, store)| {
        let (offer, segments) = (&store.registration.offer, &store.registration.segments);
        AwayStoreStatus {
            id: id.into(),
            address: offer.address.0.clone(),
            host: offer.host.clone(),
            replicas: segments.iter().map(|at| cx.catalog.away_segments()[at].usage.entries).sum(),
            away_ms: cx.unix_ms.saturating_sub(store.since.get()),
        }
    });
    described.collect()
}

fn describe_store(cx: &Context, id: StoreId, store: &Store) -> StoreStatus {
    let (catalog, registration) = (&*cx.catalog, &store.registration);
    let segments = || registration.segments.iter().map(|at| &catalog.segments()[at]);
    let in_memory = |part: fn(&Usage) -> u64| segments().map(|it| part(&it.usage)).sum();
    let disks = registration.disks.iter().map(|at| &catalog.disks()[at]);
    let media = (segments().map(|it| (it.tier, it.space.capacity(), it.usage)))
        .chain(disks.map(|disk| (Tier::Disk, disk.capacity, disk.usage)));
    let mut tiers = BTreeMap::new();
    for (tier, capacity, usage) in media {
        let total = tiers.entry(tier).or_insert(TierUsage {
            tier: tier.into(),
            capacity_bytes: 0,
            used_bytes: 0,
        });
        total.capacity_bytes += capacity;
        total.used_bytes += usage.used();
    }
    let state = if cx.is_suspect(id) {
        StoreState::Suspect
    } else if !store.draining {
        StoreState::Up
    } else if catalog.usages(store).any(|usage| usage.stored + usage.reserved > 0) {
        StoreState::Draining
    } else {
        StoreState::Drained
    };
    StoreStatus {
        id: id.into(),
        address: registration.offer.address.0.clone(),
        host: registration.offer.host.clone(),
        labels: registration.offer.labels.clone(),
        state,
        capacity_bytes: segments().map(|segment| segment.space.capacity()).sum(),
        used_bytes: in_memory(Usage::used),
        reserved_bytes: in_memory(|usage| usage.reserved),
        quarantined_bytes: in_memory(|usage| usage.quarantined),
        replicas: catalog.usages(store).map(|usage| usage.entries).sum(),
        tiers: tiers.into_values().collect(),
        silent_ms: millis(cx.liveness.silent_for(id, cx.now)),
    }
}
