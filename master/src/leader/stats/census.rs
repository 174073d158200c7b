//! Counts what the stores that are away have taken with them, for the status and for repair.
//!
//! A segment keeps totals of the objects that have no other replica. Whether an object with several
//! replicas has any left depends on which stores are away together, so a scan finds those, in
//! bounded steps.

use std::time::Duration;

use crate::catalog::{Availability, Catalog};
use crate::eviction::Slot;

/// The most slots that one step scans.
const STEP_SLOTS: Slot = 16_384;

/// The pause between two scans. Objects that are dropped meanwhile stay counted until the next.
const PAUSE: Duration = Duration::from_secs(2);

/// Totals of the objects that have several replicas, and none in memory that is present.
#[derive(Clone, Copy, Default)]
struct Stranded {
    /// Their replicas in segments that are away.
    replicas: u64,
    /// Those of them that no disk serves either.
    unreadable: u64,
    unreadable_bytes: u64,
}

#[derive(Default)]
pub struct AwayCensus {
    /// The catalog's topology, for which the other fields hold.
    topology: u64,
    counted: Stranded,
    counting: Stranded,
    next: Slot,
    resume_at: Duration,
}

/// The replicas in away segments whose objects have another.
fn shared_replicas(catalog: &Catalog) -> u64 {
    catalog.away_segments().values().map(|it| it.usage.entries - it.sole_objects).sum()
}

impl AwayCensus {
    /// Runs one step of the scan. Returns whether it can go on at once.
    pub fn step(&mut self, catalog: &Catalog, now: Duration, unix_ms: u64) -> bool {
        if self.topology != catalog.topology() || shared_replicas(catalog) == 0 {
            *self = Self { topology: catalog.topology(), ..Self::default() };
        }
        if now < self.resume_at || shared_replicas(catalog) == 0 {
            return false;
        }
        let end = catalog.objects().end().min(self.next.saturating_add(STEP_SLOTS));
        for object in (self.next..end).filter_map(|slot| catalog.objects().get(slot)) {
            let media = || object.replicas.media();
            let away = media().filter(|at| catalog.away_segments().contains_key(at)).count();
            if away == 0 || media().count() == 1 {
                continue;
            }
            let availability = catalog.availability(object, unix_ms);
            if availability != Availability::InMemory {
                self.counting.replicas += away as u64;
            }
            if availability == Availability::Away {
                self.counting.unreadable += 1;
                self.counting.unreadable_bytes += object.size;
            }
        }
        self.next = end;
        if end < catalog.objects().end() {
            return true;
        }
        (self.counted, self.next, self.resume_at) =
            (std::mem::take(&mut self.counting), 0, now + PAUSE);
        false
    }

    /// The objects that cannot be read until a store returns with its memory, and their bytes.
    pub fn unreadable(&self, catalog: &Catalog) -> (u64, u64) {
        let Stranded { unreadable, unreadable_bytes, .. } = self.stranded(catalog);
        catalog.away_segments().values().fold((unreadable, unreadable_bytes), |sum, segment| {
            (sum.0 + segment.sole_objects, sum.1 + segment.sole_bytes)
        })
    }

    /// The replicas in away segments that repair could make again from another.
    pub fn repairable(&self, catalog: &Catalog) -> u64 {
        shared_replicas(catalog).saturating_sub(self.stranded(catalog).replicas)
    }

    fn stranded(&self, catalog: &Catalog) -> Stranded {
        if self.topology == catalog.topology() { self.counted } else { Stranded::default() }
    }
}
