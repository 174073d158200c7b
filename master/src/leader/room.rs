//! Eviction on demand: in a segment, on a disk, and within a namespace.

use kvmesh_protocol::{Absence, Pin};

use crate::catalog::record::{MediumId, Record};
use crate::catalog::{Standing, disk_footprint, footprint, shelf};
use crate::eviction::{NamespaceId, Scope, Slot};
use crate::state::State;

/// The objects that one call may still evict. What it frees stays free, so a put that needs more
/// gets further each time that it asks.
pub struct Budget(usize);

impl Default for Budget {
    fn default() -> Self {
        Self(32_768)
    }
}

impl Budget {
    /// For work that nobody waits for.
    pub fn background() -> Self {
        Self(4096)
    }

    pub fn is_spent(&self) -> bool {
        self.0 == 0
    }

    fn spend(&mut self) {
        self.0 = self.0.saturating_sub(1);
    }
}

impl State {
    /// Evicts until an object of `size` fits into a segment.
    pub(super) fn make_room(&mut self, medium: MediumId, size: u64, budget: &mut Budget) -> bool {
        let bytes = footprint(size);
        self.press(medium);
        loop {
            let space = &self.catalog.segments[&medium].space;
            if space.is_roomy_for(bytes) {
                return true;
            }
            let fits = space.fits(bytes);
            if budget.is_spent() {
                return fits;
            }
            if self.drop_one_cleared() {
                budget.spend();
                continue;
            }
            match self.victim_in_memory(medium) {
                // Fewer extents are not worth a pinned object.
                Some(slot) if !fits || self.object(slot).pin == Pin::None => {
                    self.evict_from_memory(slot, budget);
                }
                _ => return fits,
            }
        }
    }

    /// Evicts until an object of `size` fits onto a disk. What comes down is never pinned, so no
    /// pinned object gives way to it.
    pub(super) fn make_disk_room(&mut self, at: MediumId, size: u64, budget: &mut Budget) -> bool {
        let needed = disk_footprint(size);
        loop {
            let disk = &self.catalog.disks[&at];
            if disk.usage.used() + needed <= disk.capacity {
                return true;
            }
            if disk.usage.firm() + disk.usage.soft + needed > disk.capacity || budget.is_spent() {
                return false;
            }
            let victim = self.catalog.evictor.victim(Scope::Shelf(shelf(at)));
            let Some(slot) = victim.filter(|&slot| self.object(slot).pin == Pin::None) else {
                return false;
            };
            if self.standing(slot) == Standing::InMemory {
                self.decide(Record::ReplicaDropped(slot, at));
                budget.spend();
            } else {
                self.evict(slot, budget);
            }
        }
    }

    /// Evicts a namespace's objects, from every tier, until it uses no more than `limit`.
    pub(super) fn shrink_namespace(
        &mut self,
        namespace: NamespaceId,
        limit: u64,
        budget: &mut Budget,
    ) -> bool {
        while self.catalog.namespaces[namespace].usage.used() > limit {
            let victim = self.catalog.evictor.victim(Scope::Namespace(namespace));
            match self.or_spared(victim, |state, slot| state.object(slot).namespace == namespace) {
                Some(slot) if !budget.is_spent() => self.evict(slot, budget),
                _ => return false,
            }
        }
        true
    }

    /// Lets the evictor offer an object again whose copy has ended, or never will.
    pub(super) fn stop_sparing(&mut self, slot: Slot) {
        if self.leader.spared.remove(&slot) {
            self.catalog.evictor.set_held(slot, self.catalog.mark(slot).protects());
        }
    }

    /// Passes over objects that are being copied while there are others. Behind a slow disk they
    /// are always the coldest, and evicting them would let no copy finish.
    fn victim_in_memory(&mut self, medium: MediumId) -> Option<Slot> {
        let victim = loop {
            match self.catalog.evictor.victim(Scope::Shelf(shelf(medium))) {
                Some(slot) if self.catalog.is_being_copied(self.object(slot)) => {
                    self.catalog.evictor.set_held(slot, true);
                    self.leader.spared.insert(slot);
                }
                victim => break victim,
            }
        };
        self.or_spared(victim, |state, slot| {
            state.object(slot).replicas.media().any(|at| at == medium)
        })
    }

    /// The evictor's `victim`, or a spared object `within` its scope if that is less pinned.
    fn or_spared(
        &self,
        victim: Option<Slot>,
        within: impl Fn(&Self, Slot) -> bool,
    ) -> Option<Slot> {
        let has_pin = |slot, pin| self.catalog.objects.get(slot).is_some_and(|it| it.pin == pin);
        let first_with = |pin| {
            let may_leave = |&slot: &Slot| {
                has_pin(slot, pin) && !self.catalog.mark(slot).protects() && within(self, slot)
            };
            let spared = || self.leader.spared.iter().copied().find(may_leave);
            victim.filter(|&slot| has_pin(slot, pin)).or_else(spared)
        };
        first_with(Pin::None).or_else(|| first_with(Pin::Soft))
    }

    /// An object that has a copy on disk only gives up its memory.
    fn evict_from_memory(&mut self, slot: Slot, budget: &mut Budget) {
        let replicas = &self.object(slot).replicas;
        if !replicas.on_disk().is_some_and(|replica| self.catalog.has_medium(replica.medium)) {
            return self.evict(slot, budget);
        }
        for medium in replicas.in_memory().map(|replica| replica.medium).collect::<Vec<_>>() {
            self.decide(Record::ReplicaDropped(slot, medium));
        }
        self.leader.totals.counters.evictions_to_disk += 1;
        budget.spend();
    }

    /// Evicts an object and its siblings altogether.
    pub(super) fn evict(&mut self, victim: Slot, budget: &mut Budget) {
        for slot in self.catalog.evictor.siblings(victim).into_iter().chain([victim]) {
            let why = match self.standing(slot) {
                Standing::Gone(why) => why,
                _ => Absence::Evicted,
            };
            self.drop_object(slot, why);
            budget.spend();
        }
    }

    pub(super) fn drop_object(&mut self, slot: Slot, why: Absence) {
        let size = self.object(slot).size;
        self.leader.totals.counters.count_departure(why, size);
        self.leader.spared.remove(&slot);
        self.decide(Record::Dropped(slot, why));
    }
}
