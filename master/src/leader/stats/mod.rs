//! What the leader counts. All totals start again at a takeover.

mod census;
mod refused_puts;

use std::collections::BTreeMap;

use kvmesh_protocol::limits::check_count;
use kvmesh_protocol::{Refusal, Traffic};

use self::census::AwayCensus;
use crate::catalog::Catalog;
use crate::catalog::types::{Absence, CopyPath};

/// Past this many namespaces with hits or misses, those that no longer exist are forgotten.
const MAX_COUNTED_NAMESPACES: usize = 32_768;

/// Callers name transports, and the names become metric labels, so both are bounded.
const MAX_TRANSPORTS: usize = 16;
const MAX_TRANSPORT_NAME_BYTES: usize = 16;

macro_rules! counters {
    ($($name:ident),* $(,)?) => {
        /// Totals since the takeover. `Status::counters` has them under these names.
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
    holds_displaced, writers_given_up, stores_lost, stores_returned,
    drain_dropped_objects, drain_dropped_bytes,
    hot_replicas_added, hot_replicas_dropped, hot_copied_bytes,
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
pub struct Stats {
    pub counters: Counters,
    pub refused_puts: refused_puts::RefusedPuts,
    pub away: AwayCensus,
    /// Hits and misses by namespace, also before it has any object.
    lookups: BTreeMap<String, (u64, u64)>,
    /// Bytes read and written, by transport.
    traffic: BTreeMap<String, (u64, u64)>,
}

impl Stats {
    pub fn by_name(&self) -> BTreeMap<String, u64> {
        let mut totals = self.counters.by_name();
        for (transport, &(read, written)) in &self.traffic {
            totals.insert(format!("read_bytes_{transport}"), read);
            totals.insert(format!("written_bytes_{transport}"), written);
        }
        totals
    }

    /// A namespace's hits and misses.
    pub fn lookups(&self, namespace: &str) -> (u64, u64) {
        self.lookups.get(namespace).copied().unwrap_or_default()
    }

    pub fn count_lookups(
        &mut self,
        catalog: &Catalog,
        namespace: &str,
        hits: usize,
        misses: usize,
    ) {
        let (hits, misses) = (hits as u64, misses as u64);
        let Stats { counters, lookups, .. } = self;
        counters.hits += hits;
        counters.misses += misses;
        if let Some(known) = lookups.get_mut(namespace) {
            *known = (known.0 + hits, known.1 + misses);
            return;
        }
        if lookups.len() >= MAX_COUNTED_NAMESPACES {
            lookups.retain(|name, _| catalog.namespaces().id(name).is_some());
        }
        lookups.insert(namespace.into(), (hits, misses));
    }

    pub fn count_traffic(&mut self, reports: &[Traffic]) -> Result<(), Refusal> {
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
        let traffic = &mut self.traffic;
        for Traffic { transport, read, written } in reports {
            if traffic.len() < MAX_TRANSPORTS || traffic.contains_key(transport) {
                let total = traffic.entry(transport.clone()).or_default();
                *total = (total.0.saturating_add(*read), total.1.saturating_add(*written));
            }
        }
        Ok(())
    }
}
