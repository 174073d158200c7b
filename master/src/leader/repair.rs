//! Repair and drain: stores pull replicas from one another, at a limited rate.

use std::collections::BTreeSet;
use std::time::Duration;

use kvmesh_protocol::{CopyPath, StoreId};

use super::ROUND;
use super::placement::Wish;
use super::room::Budget;
use super::routes::data_extents;
use super::sweep::STEP_SLOTS;
use super::targets::Site;
use crate::catalog::Standing;
use crate::catalog::record::{CopyJob, MediumId, Record, Replica};
use crate::eviction::Slot;
use crate::state::State;

/// The objects that one step tries to move.
const STEP_OBJECTS: usize = 256;

/// Pulls in progress are bounded in number, in bytes, and as a fraction (one in so many) of the
/// pool, which they keep from puts.
const MAX_PULLS: u64 = 2048;
const MAX_PULL_BYTES: u64 = 1 << 30;
const PULL_SHARE_DIVISOR: u64 = 8;

/// What a smaller object costs against the rate, for the work of the master and of two stores.
const LEAST_COST_BYTES: u64 = 16 << 10;

/// How much unused rate may be caught up on.
const BURST: Duration = Duration::from_millis(100);

/// The rest between two passes, after which failed and blocked objects are tried again.
const PAUSE: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Pass {
    next: Slot,
    resume_at: Duration,
}

impl Pass {
    fn end(&mut self, now: Duration) -> bool {
        *self = Self { next: 0, resume_at: now + PAUSE };
        false
    }

    /// Slows a pass down that finds only objects which it cannot move.
    fn go_on_if(&mut self, fruitful: bool, now: Duration) -> bool {
        self.resume_at = if fruitful { now } else { now + ROUND };
        fruitful
    }
}

#[derive(Default)]
pub struct Repair {
    short: Pass,
    drain: Pass,
    /// When the copies begun so far are paid for.
    paid_at: Duration,
}

impl State {
    /// Tries some of the objects that are short of replicas. True if it can go on at once.
    pub(super) fn repair_step(&mut self) -> bool {
        let now = self.leader.now;
        if now < self.leader.repair.short.resume_at {
            return false;
        }
        let mut fruitful = false;
        for _ in 0..STEP_OBJECTS {
            let Some(&slot) = self.catalog.short.range(self.leader.repair.short.next..).next()
            else {
                return self.leader.repair.short.end(now);
            };
            if !self.may_pull() {
                return false;
            }
            self.leader.repair.short.next = slot + 1;
            fruitful |= self.mend(slot);
        }
        self.leader.repair.short.go_on_if(fruitful, now)
    }

    /// Tries some of the objects on draining stores. True if it can go on at once.
    pub(super) fn drain_step(&mut self) -> bool {
        let now = self.leader.now;
        if now < self.leader.repair.drain.resume_at {
            return false;
        }
        let draining = self.catalog.stores.values().filter(|store| {
            store.draining && self.catalog.usages(store).any(|usage| usage.entries > 0)
        });
        let media =
            draining.flat_map(|it| it.membership.segments.iter().chain(&it.membership.disks));
        let media: BTreeSet<MediumId> = media.copied().collect();
        let (mut tried, mut fruitful) = (0, false);
        for slot in (self.leader.repair.drain.next..).take(STEP_SLOTS) {
            if media.is_empty() || slot >= self.catalog.objects.end() {
                return self.leader.repair.drain.end(now);
            }
            let object = self.catalog.objects.get(slot);
            if object.is_some_and(|object| object.replicas.media().any(|at| media.contains(&at))) {
                if !self.may_pull() {
                    return false;
                }
                if tried == STEP_OBJECTS {
                    break;
                }
                tried += 1;
                fruitful |= self.mend(slot);
            }
            self.leader.repair.drain.next = slot + 1;
        }
        self.leader.repair.drain.go_on_if(fruitful || tried == 0, now)
    }

    /// Takes an object one step towards having all its replicas on stores that stay. True if it did.
    ///
    /// An object that is only on a disk needs none in memory, unless that disk is to leave.
    pub(super) fn mend(&mut self, slot: Slot) -> bool {
        let (object, standing) = (self.object(slot), self.standing(slot));
        if !standing.is_readable() || self.catalog.is_being_copied(object) {
            return false;
        }
        let leaving: Vec<MediumId> =
            object.replicas.media().filter(|&at| self.is_leaving(at)).collect();
        if standing == Standing::OnDisk {
            return !leaving.is_empty() && self.promote_into_free_space(slot);
        }
        let staying =
            self.catalog.live_in_memory(object).filter(|it| !leaving.contains(&it.medium));
        let sites: Vec<Site> = staying.map(|replica| self.site_of(&replica)).collect();
        if sites.len() < object.wanted.into() {
            return self.may_pull() && self.pull(slot, &sites).is_some();
        }
        leaving.iter().for_each(|&medium| self.decide(Record::ReplicaDropped(slot, medium)));
        !leaving.is_empty()
    }

    /// Orders one more replica beside those at `sites`, evicting for it as a put would.
    fn pull(&mut self, slot: Slot, sites: &[Site]) -> Option<()> {
        let object = self.object(slot);
        let size = object.size;
        let heard =
            self.catalog.live_in_memory(object).filter(|it| !self.is_silent(self.store_of(it)));
        let sources: Vec<Replica> = heard.map(|replica| replica.into_owned()).collect();
        let source = self.leader.rng.choice(sources)?;
        let to = self.choose(&Wish::for_repair(size), sites)?;
        self.make_room(to.medium, size, &mut Budget::default()).then_some(())?;
        // It may just have been evicted along with a sibling.
        self.catalog.owner(slot, source.id())?;
        let (route, from) = (self.route(source.medium)?, data_extents(&source, size));
        let target = self.catalog.take(self.leader.term, to.medium, size);
        let path = CopyPath::Pull { route, from, to: self.own_extents(&target, size) };
        self.start_copy(to.site.store, CopyJob { slot, size, source: source.id(), target, path });

        let rate = self.settings.repair_bytes_per_second.max(1);
        let cost = Duration::from_secs_f64(size.max(LEAST_COST_BYTES) as f64 / rate as f64);
        let repair = &mut self.leader.repair;
        repair.paid_at = repair.paid_at.max(self.leader.now.saturating_sub(BURST)) + cost;
        Some(())
    }

    fn may_pull(&self) -> bool {
        let most_bytes = MAX_PULL_BYTES.min(self.catalog.memory_bytes / PULL_SHARE_DIVISOR);
        self.leader.repair.paid_at <= self.leader.now
            && self.catalog.pulls.copies < MAX_PULLS
            && self.catalog.pulls.bytes <= most_bytes
    }

    fn is_leaving(&self, medium: MediumId) -> bool {
        let in_memory = self.catalog.segments.get(&medium).map(|segment| segment.store);
        let store = in_memory.or_else(|| self.catalog.disks.get(&medium).map(|disk| disk.store));
        store.and_then(|id| self.catalog.stores.get(&id)).is_some_and(|store| store.draining)
    }

    fn store_of(&self, in_memory: &Replica) -> StoreId {
        self.catalog.segments[&in_memory.medium].store
    }

    fn site_of(&self, in_memory: &Replica) -> Site {
        let store = self.store_of(in_memory);
        Site::new(store, &self.catalog.stores[&store].membership.join)
    }
}
