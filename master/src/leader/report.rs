//! What the leader counts, and how it describes the cluster.

use std::collections::BTreeMap;

use kvmesh_protocol::limits::check_count;
use kvmesh_protocol::{
    Absence, CopyPath, NamespaceStatus, Refusal, Response, Status, StoreId, StoreState,
    StoreStatus, Tier, TierUsage, Traffic,
};

use super::edits::MAX_NAMESPACES;
use super::{Outcome, millis};
use crate::catalog::{Store, Usage};
use crate::state::{Now, State};

/// Callers name transports, and the names become metric labels, so both are bounded.
const MAX_TRANSPORTS: usize = 16;
const MAX_TRANSPORT_NAME_BYTES: usize = 16;

macro_rules! counters {
    ($($name:ident),* $(,)?) => {
        /// Totals since the takeover. [`Status::counters`] has them under these names.
        #[derive(Default)]
        pub struct Counters {
            $(pub $name: u64,)*
        }

        impl Counters {
            fn by_name(&self) -> BTreeMap<String, u64> {
                BTreeMap::from([$((stringify!($name).to_owned(), self.$name),)*])
            }
        }
    };
}

counters! {
    hits, misses,
    misses_unknown, misses_being_written, misses_evicted, misses_expired, misses_removed,
    misses_lost,
    gets, get_bytes, puts, put_bytes, puts_refused,
    evictions, evicted_bytes, evictions_to_disk, expirations, removals, objects_lost,
    repairs, repaired_bytes, demotions, demoted_bytes, promotions, promoted_bytes, copies_dropped,
    holds_displaced, writers_given_up, stores_lost,
}

impl Counters {
    pub fn count_miss(&mut self, why: Absence, keys: u64) {
        *match why {
            Absence::BeingWritten => &mut self.misses_being_written,
            Absence::Evicted => &mut self.misses_evicted,
            Absence::Expired => &mut self.misses_expired,
            Absence::Removed => &mut self.misses_removed,
            Absence::Lost => &mut self.misses_lost,
            _ => &mut self.misses_unknown,
        } += keys;
    }

    pub fn count_departure(&mut self, why: Absence, size: u64) {
        match why {
            Absence::Evicted => {
                self.evictions += 1;
                self.evicted_bytes += size;
            }
            Absence::Expired => self.expirations += 1,
            Absence::Lost => self.objects_lost += 1,
            _ => self.removals += 1,
        }
    }

    pub fn count_copy(&mut self, path: &CopyPath, kept: bool, size: u64) {
        let (copies, bytes) = match path {
            _ if !kept => return self.copies_dropped += 1,
            CopyPath::Pull { .. } => (&mut self.repairs, &mut self.repaired_bytes),
            CopyPath::Demote { .. } => (&mut self.demotions, &mut self.demoted_bytes),
            CopyPath::Promote { .. } => (&mut self.promotions, &mut self.promoted_bytes),
        };
        *copies += 1;
        *bytes += size;
    }
}

#[derive(Default)]
pub struct Totals {
    pub counters: Counters,
    /// Hits and misses by namespace, also before it has any object.
    lookups: BTreeMap<String, (u64, u64)>,
    /// Bytes read and written, by transport.
    traffic: BTreeMap<String, (u64, u64)>,
}

impl Totals {
    fn by_name(&self) -> BTreeMap<String, u64> {
        let mut totals = self.counters.by_name();
        for (transport, &(read, written)) in &self.traffic {
            totals.insert(format!("read_bytes_{transport}"), read);
            totals.insert(format!("written_bytes_{transport}"), written);
        }
        totals
    }
}

impl State {
    /// The cluster as this master sees it, if it leads. The caller completes `masters`, `durable`
    /// and `healthy`.
    pub fn status(&mut self, now: Now) -> Option<Status> {
        self.begin_call(now).then(|| self.describe())
    }

    /// The namespaces that have objects or a quota, by name.
    pub fn namespaces(&self) -> Vec<NamespaceStatus> {
        let listed = self.catalog.namespaces.iter().filter(|(_, namespace)| {
            !namespace.cleared && (namespace.usage.entries > 0 || namespace.quota.is_some())
        });
        let mut list: Vec<_> = listed
            .map(|(_, namespace)| {
                let lookups = self.leader.totals.lookups.get(&namespace.name);
                let (hits, misses) = lookups.copied().unwrap_or_default();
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

    pub(super) fn count_lookups(&mut self, namespace: &str, hits: usize, misses: usize) {
        let (hits, misses) = (hits as u64, misses as u64);
        let Totals { counters, lookups, .. } = &mut self.leader.totals;
        counters.hits += hits;
        counters.misses += misses;
        if let Some(known) = lookups.get_mut(namespace) {
            *known = (known.0 + hits, known.1 + misses);
            return;
        }
        if lookups.len() >= 2 * MAX_NAMESPACES {
            lookups.retain(|name, _| self.catalog.namespaces.id(name).is_some());
        }
        lookups.insert(namespace.into(), (hits, misses));
    }

    pub(super) fn count_traffic(&mut self, reports: &[Traffic]) -> Outcome {
        check_count("transports", reports.len(), MAX_TRANSPORTS)?;
        let is_plain = |Traffic { transport, .. }: &Traffic| {
            (1..=MAX_TRANSPORT_NAME_BYTES).contains(&transport.len())
                && transport.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
        };
        if !reports.iter().all(is_plain) {
            return Err(Refusal::Invalid(format!(
                "name a transport with 1 to {MAX_TRANSPORT_NAME_BYTES} lower-case letters or digits"
            )));
        }
        let traffic = &mut self.leader.totals.traffic;
        for Traffic { transport, read, written } in reports {
            if traffic.len() < MAX_TRANSPORTS || traffic.contains_key(transport) {
                let total = traffic.entry(transport.clone()).or_default();
                *total = (total.0.saturating_add(*read), total.1.saturating_add(*written));
            }
        }
        Ok(Response::Done)
    }

    pub(super) fn describe(&self) -> Status {
        let catalog = &self.catalog;
        let stores: Vec<_> =
            catalog.stores.iter().map(|(&id, it)| self.describe_store(id, it)).collect();
        let (mut objects, mut object_bytes) = (0, 0);
        for (_, namespace) in catalog.namespaces.iter().filter(|(_, it)| !it.cleared) {
            objects += namespace.usage.entries;
            object_bytes += namespace.object_bytes;
        }
        for disk in catalog.disks.values().filter(|disk| !disk.present) {
            objects = objects.saturating_sub(disk.sole_objects);
            object_bytes = object_bytes.saturating_sub(disk.sole_bytes);
        }
        Status {
            healthy: !stores.is_empty() && stores.iter().all(|it| it.state != StoreState::Suspect),
            cluster: self.own_cluster(),
            term: self.leader.term,
            durable: false,
            objects,
            object_bytes,
            // Until the sweep has seen them, all replicas of a lost store count.
            under_replicated: (catalog.short.len() as u64 + catalog.orphans).min(objects),
            masters: Vec::new(),
            stores,
            counters: self.leader.totals.by_name(),
        }
    }

    fn describe_store(&self, id: StoreId, store: &Store) -> StoreStatus {
        let (catalog, membership) = (&self.catalog, &store.membership);
        let segments = || membership.segments.iter().map(|at| &catalog.segments[at]);
        let in_memory = |part: fn(&Usage) -> u64| segments().map(|it| part(&it.usage)).sum();
        let disks = membership.disks.iter().map(|at| &catalog.disks[at]);
        let media = (segments().map(|it| (it.tier, it.space.capacity(), it.usage)))
            .chain(disks.map(|disk| (Tier::Disk, disk.capacity, disk.usage)));
        let mut tiers = BTreeMap::new();
        for (tier, capacity, usage) in media {
            let total =
                tiers.entry(tier).or_insert(TierUsage { tier, capacity_bytes: 0, used_bytes: 0 });
            total.capacity_bytes += capacity;
            total.used_bytes += usage.used();
        }
        let state = if self.is_silent(id) || self.is_doubted(id) {
            StoreState::Suspect
        } else if !store.draining {
            StoreState::Up
        } else if catalog.usages(store).any(|usage| usage.stored + usage.reserved > 0) {
            StoreState::Draining
        } else {
            StoreState::Drained
        };
        StoreStatus {
            id,
            address: membership.join.address.clone(),
            host: membership.join.host.clone(),
            labels: membership.join.labels.clone(),
            state,
            capacity_bytes: segments().map(|segment| segment.space.capacity()).sum(),
            used_bytes: in_memory(Usage::used),
            reserved_bytes: in_memory(|usage| usage.reserved),
            quarantined_bytes: in_memory(|usage| usage.quarantined),
            replicas: catalog.usages(store).map(|usage| usage.entries).sum(),
            tiers: tiers.into_values().collect(),
            silent_ms: millis(self.leader.now - self.leader.watches[&id].heard),
        }
    }
}
