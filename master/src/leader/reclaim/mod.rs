//! Eviction on demand: freeing space in a segment, on a disk, or within a namespace's quota. The
//! evictor supplies the order of victims.

mod backed;

use std::collections::BTreeSet;

use self::backed::{Backed, is_on_disk};
use super::context::Context;
use super::extras::has_extras;
use crate::catalog::record::Record;
use crate::catalog::types::{Absence, MediumId, Pin};
use crate::catalog::{Availability, Catalog, Object, disk_footprint, footprint};
use crate::eviction::{NamespaceId, Scope, Slot};

/// How many more objects one call may evict, which bounds its latency. Freed space stays free, so a
/// put that needs more makes progress on each retry.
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

/// Every object that the leader drops goes through here.
#[derive(Default)]
pub struct Reclaimer {
    /// Objects that the evictor has been told to skip, because they are being copied.
    skipped: BTreeSet<Slot>,
    pub backed: Backed,
}

impl Reclaimer {
    /// Evicts until an object of `size` fits into a segment.
    pub fn free_memory(
        &mut self,
        cx: &mut Context,
        medium: MediumId,
        size: u64,
        budget: &mut Budget,
    ) -> bool {
        let bytes = footprint(size);
        cx.note_memory_use(medium);
        loop {
            let space = &cx.catalog.segments()[&medium].space;
            if space.fits_without_eviction(bytes) {
                return true;
            }
            let fits = space.fits(bytes);
            if budget.is_spent() {
                return fits;
            }
            if self.drop_one_cleared(cx) {
                budget.spend();
                continue;
            }
            match self.victim_in_memory(cx, medium) {
                // If it already fits, only unpinned objects are evicted to reduce fragmentation.
                Some(slot) if !fits || cx.catalog.object(slot).pin == Pin::None => {
                    self.evict_from_memory(cx, medium, slot, budget);
                }
                _ => return fits,
            }
        }
    }

    /// As [`Self::free_memory`], for a promotion. A read should lose no object, so those that are on
    /// disk too go first, however hot they are.
    pub fn free_memory_for_promotion(
        &mut self,
        cx: &mut Context,
        medium: MediumId,
        size: u64,
        budget: &mut Budget,
    ) -> bool {
        let bytes = footprint(size);
        cx.note_memory_use(medium);
        loop {
            let space = &cx.catalog.segments()[&medium].space;
            let fits = space.fits(bytes);
            if space.fits_without_eviction(bytes) || budget.is_spent() {
                return fits;
            }
            if self.drop_one_cleared(cx) {
                budget.spend();
                continue;
            }
            let coldest = self.victim_in_memory(cx, medium);
            let is_backed = |&slot: &Slot| {
                let object = cx.catalog.object(slot);
                object.pin == Pin::None && is_on_disk(cx.catalog, object)
            };
            let goes_on = || {
                budget.spend();
                !budget.is_spent()
            };
            let backed =
                coldest.filter(is_backed).or_else(|| self.backed.victim(cx, medium, goes_on));
            match backed.or(coldest.filter(|_| !fits && !budget.is_spent())) {
                Some(slot) => self.evict_from_memory(cx, medium, slot, budget),
                None => return fits,
            }
        }
    }

    /// Evicts until an object of `size` fits onto a disk. Only unpinned objects are demoted, so no
    /// pinned object is evicted for one.
    pub fn free_disk(
        &mut self,
        cx: &mut Context,
        at: MediumId,
        size: u64,
        budget: &mut Budget,
    ) -> bool {
        let needed = disk_footprint(size);
        loop {
            let disk = &cx.catalog.disks()[&at];
            if disk.usage.used() + needed <= disk.capacity {
                return true;
            }
            if disk.usage.unevictable() + disk.usage.soft + needed > disk.capacity
                || budget.is_spent()
            {
                return false;
            }
            let victim = cx.catalog.evictor().victim(Scope::Medium(at.get()));
            let Some(slot) = victim.filter(|&slot| cx.catalog.object(slot).pin == Pin::None) else {
                return false;
            };
            if cx.availability(slot) == Availability::InMemory {
                cx.decide(Record::ReplicaDropped(slot, at));
                budget.spend();
            } else {
                self.evict(cx, slot, budget);
            }
        }
    }

    /// Evicts a namespace's objects, from every tier, until it uses no more than `limit`.
    pub fn shrink_namespace(
        &mut self,
        cx: &mut Context,
        namespace: NamespaceId,
        limit: u64,
        budget: &mut Budget,
    ) -> bool {
        while cx.catalog.namespaces()[namespace].usage.used() > limit {
            match self.victim_in_namespace(cx, namespace) {
                Some(slot) if !budget.is_spent() => self.evict(cx, slot, budget),
                _ => return false,
            }
        }
        true
    }

    pub fn victim_in_namespace(&self, cx: &mut Context, namespace: NamespaceId) -> Option<Slot> {
        let victim = cx.catalog.evictor().victim(Scope::Namespace(namespace));
        self.or_skipped(cx, victim, |object| object.namespace == namespace)
    }

    /// Makes an object evictable again, after its copy has ended or was cancelled.
    pub fn unskip(&mut self, catalog: &mut Catalog, slot: Slot) {
        if self.skipped.remove(&slot) {
            let protected = catalog.mark(slot).protects();
            catalog.evictor().set_protected(slot, protected);
        }
    }

    pub fn unskip_all(&mut self, catalog: &mut Catalog) {
        while let Some(&slot) = self.skipped.first() {
            self.unskip(catalog, slot);
        }
    }

    /// The next victim in a segment. Objects that are being copied are skipped while there are
    /// others: behind a slow disk they are always the coldest, and evicting them would let no
    /// demotion finish.
    fn victim_in_memory(&mut self, cx: &mut Context, medium: MediumId) -> Option<Slot> {
        let victim = loop {
            match cx.catalog.evictor().victim(Scope::Medium(medium.get())) {
                Some(slot) if cx.catalog.is_being_copied(cx.catalog.object(slot)) => {
                    cx.catalog.evictor().set_protected(slot, true);
                    self.skipped.insert(slot);
                }
                victim => break victim,
            }
        };
        self.or_skipped(cx, victim, |object| object.replicas.media().any(|at| at == medium))
    }

    /// The evictor's `victim`, or a skipped object `within` the same scope if that is less pinned.
    fn or_skipped(
        &self,
        cx: &Context,
        victim: Option<Slot>,
        within: impl Fn(&Object) -> bool,
    ) -> Option<Slot> {
        let has_pin = |slot, pin| cx.catalog.objects().get(slot).is_some_and(|it| it.pin == pin);
        let first_with = |pin| {
            let may_leave = |&slot: &Slot| {
                has_pin(slot, pin)
                    && !cx.catalog.mark(slot).protects()
                    && within(cx.catalog.object(slot))
            };
            let skipped = || self.skipped.iter().copied().find(may_leave);
            victim.filter(|&slot| has_pin(slot, pin)).or_else(skipped)
        };
        first_with(Pin::None).or_else(|| first_with(Pin::Soft))
    }

    /// An object that has a copy on disk only gives up its memory, and one that has extra replicas
    /// only this one.
    fn evict_from_memory(
        &mut self,
        cx: &mut Context,
        from: MediumId,
        slot: Slot,
        budget: &mut Budget,
    ) {
        if has_extras(cx.catalog, cx.catalog.object(slot)) {
            cx.decide(Record::ReplicaDropped(slot, from));
            cx.stats.counters.hot_replicas_dropped += 1;
            return budget.spend();
        }
        if !is_on_disk(cx.catalog, cx.catalog.object(slot)) {
            count_missed_demotions(cx, from, slot);
            return self.evict(cx, slot, budget);
        }
        self.backed.remove(cx.catalog, slot);
        let replicas = &cx.catalog.object(slot).replicas;
        for medium in replicas.in_memory().map(|replica| replica.medium).collect::<Vec<_>>() {
            cx.decide(Record::ReplicaDropped(slot, medium));
        }
        cx.stats.counters.evictions_to_disk += 1;
        budget.spend();
    }

    /// Evicts an object and its siblings altogether.
    pub fn evict(&mut self, cx: &mut Context, victim: Slot, budget: &mut Budget) {
        // A group is known by a hash, which another team could match on purpose.
        let (namespace, mut siblings) =
            (cx.catalog.object(victim).namespace, cx.catalog.evictor().siblings(victim));
        siblings.retain(|&slot| cx.catalog.object(slot).namespace == namespace);
        for slot in siblings.into_iter().chain([victim]) {
            let why = match cx.availability(slot) {
                Availability::Gone(why) => why,
                _ => Absence::Evicted,
            };
            self.drop_object(cx, slot, why);
            budget.spend();
        }
    }

    pub fn drop_object(&mut self, cx: &mut Context, slot: Slot, why: Absence) {
        let &Object { size, namespace, .. } = cx.catalog.object(slot);
        cx.stats.counters.count_departure(why, size);
        self.skipped.remove(&slot);
        self.backed.remove(cx.catalog, slot);
        cx.decide(Record::Dropped(slot, why));
        // At once, because the search for garbage would otherwise pass it again for every object.
        let namespaces = cx.catalog.namespaces();
        if namespaces.is_cleared(namespace) && namespaces[namespace].is_unused() {
            cx.decide(Record::NamespaceClosed(namespace));
        }
    }

    /// Drops one object of a cleared namespace without a scan, by asking the evictor. That misses
    /// held and hard-pinned objects, which garbage collection finds.
    pub fn drop_one_cleared(&mut self, cx: &mut Context) -> bool {
        let cleared = cx.catalog.namespaces().next_to_collect();
        let victim = cleared.and_then(|id| cx.catalog.evictor().victim(Scope::Namespace(id)));
        victim.inspect(|&slot| self.drop_object(cx, slot, Absence::Removed)).is_some()
    }
}

/// Counts a victim and its siblings, if they are about to be lost from a store that has disks. One
/// whose copy has begun is counted when that ends.
fn count_missed_demotions(cx: &mut Context, from: MediumId, victim: Slot) {
    let store = cx.catalog.stores().get(&cx.catalog.segments()[&from].store);
    if store.is_none_or(|store| store.registration.disks.is_empty()) {
        return;
    }
    for slot in cx.catalog.evictor().siblings(victim).into_iter().chain([victim]) {
        let object = cx.catalog.object(slot);
        let is_missed = !is_on_disk(cx.catalog, object)
            && !cx.catalog.is_being_copied(object)
            && cx.availability(slot).is_readable();
        cx.stats.counters.copies_dropped += u64::from(is_missed);
    }
}
