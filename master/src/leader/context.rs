//! What every component borrows for the length of one request or tick.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use kvmesh_protocol::wire::{ClusterId, Epoch, SHARD};
use kvmesh_protocol::{Refusal, Response};

use super::liveness::StoreLiveness;
use super::output::Output;
use super::stats::Stats;
use crate::catalog::record::{CopyJob, Record};
use crate::catalog::types::{MediumId, StoreId, UnixMs, WriterId};
use crate::catalog::{Availability, Catalog, Space};
use crate::eviction::Slot;
use crate::settings::Settings;

/// How often timeouts are checked.
pub const TIMER_PERIOD: Duration = Duration::from_millis(40);

/// The result of a request.
pub type Handled = Result<Response, Refusal>;

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// The stores to revisit when the current call ends.
#[derive(Default)]
pub struct Dirty {
    /// Their memory or disks changed, so objects may need to move between tiers.
    pub tiering: BTreeSet<StoreId>,
    /// They may have new orders.
    pub orders: BTreeSet<StoreId>,
}

pub struct Context<'a> {
    pub catalog: &'a mut Catalog,
    pub settings: &'a Settings,
    pub cluster: ClusterId,
    pub term: u64,
    /// The time since the takeover, without stalls of this process. All timeouts use it.
    pub now: Duration,
    /// The wall clock, for expiry only.
    pub unix_ms: u64,
    pub rng: &'a mut Rng,
    pub liveness: &'a mut StoreLiveness,
    pub stats: &'a mut Stats,
    pub output: &'a mut Output,
    pub dirty: Dirty,
}

impl Context<'_> {
    /// Logs a record and applies it at once, before it commits.
    pub fn decide(&mut self, record: Record) {
        self.output.log(&record);
        self.catalog.apply(record, Space::Taken).expect("a leader's records fit its own catalog");
    }

    /// Orders a store to make a copy.
    pub fn start_copy(&mut self, store: StoreId, job: CopyJob) {
        self.decide(Record::CopyStarted(store, Box::new(job)));
        self.dirty.orders.insert(store);
    }

    /// Notes that a segment is filling, so that its store may demote objects to disk.
    pub fn note_memory_use(&mut self, medium: MediumId) {
        if !self.catalog.disks().is_empty() {
            self.dirty.tiering.extend(self.catalog.segments().get(&medium).map(|it| it.store));
        }
    }

    /// The availability of the object in an occupied slot.
    pub fn availability(&self, slot: Slot) -> Availability {
        self.catalog.availability(self.catalog.object(slot), self.unix_ms)
    }

    /// [`Self::availability`] as clients are told it: an object that only suspect stores have is
    /// away. So it is a miss, and a put may take its key.
    pub fn served(&self, slot: Slot) -> Availability {
        let (availability, suspects) = (self.availability(slot), self.liveness.suspects());
        if suspects.is_empty() {
            return availability;
        }
        let (catalog, replicas) = (&*self.catalog, &self.catalog.object(slot).replicas);
        let store_of = |medium| match availability {
            Availability::InMemory => catalog.segments().get(&medium).map(|it| it.store),
            _ => catalog.disks().get(&medium).map(|it| it.store),
        };
        let is_sound = replicas.media().filter_map(store_of).any(|it| !suspects.contains(&it));
        if is_sound || !availability.is_readable() { availability } else { Availability::Away }
    }

    pub fn is_silent(&self, store: StoreId) -> bool {
        self.liveness.is_silent(store, self.now)
    }

    /// It agrees with [`Self::served`], so a store that shows as suspect has no hits.
    pub fn is_suspect(&self, store: StoreId) -> bool {
        self.liveness.suspects().contains(&store)
    }

    pub fn expiry_after(&self, ms: u64) -> UnixMs {
        UnixMs::new(self.unix_ms.saturating_add(ms)).unwrap_or(UnixMs::MIN)
    }

    pub fn epoch_of(&self, WriterId { term, serial }: WriterId) -> Epoch {
        Epoch { cluster: self.cluster, shard: SHARD, term, serial }
    }

    /// `None` for an epoch of another cluster or shard.
    pub fn writer_of(&self, epoch: Epoch) -> Option<WriterId> {
        let writer = WriterId { term: epoch.term, serial: epoch.serial };
        (self.epoch_of(writer) == epoch).then_some(writer)
    }

    /// A random index into `weights`, chosen in proportion to them.
    pub fn weighted_choice(&mut self, weights: &[f64]) -> usize {
        let mut rest = self.rng.f64() * weights.iter().sum::<f64>();
        let passed = weights.iter().skip(1).take_while(|&weight| {
            rest -= weight;
            rest >= 0.0
        });
        (passed.count() + 1) % weights.len().max(1)
    }
}
