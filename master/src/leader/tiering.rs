//! Demotion from a store's memory to its disks, and promotion back.
//!
//! Cold objects are copied to disk well before their memory is needed, so that evicting one only
//! drops a replica. A promoted object keeps its copy on disk, so it is written only once.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::context::Context;
use super::reclaim::{Budget, Reclaimer};
use super::routes::own_extents;
use crate::catalog::record::{CopyJob, Place, Record, Registration};
use crate::catalog::types::{CopyPath, MediumId, Pin, ReplicaId, StoreId, Tier};
use crate::catalog::{Availability, Catalog, Mark, disk_footprint, footprint};
use crate::eviction::Slot;

/// The most demotions, and the most promotions, that one store works on.
const MAX_MOVES: u64 = 1024;
const MAX_DEMOTING_BYTES: u64 = 512 << 20;

/// The objects that one call looks at for one segment.
const STEP_OBJECTS: usize = 4096;

/// A burst of puts that a segment should absorb faster than its disks write, if it is that large.
const BURST_BYTES: u64 = 4 << 30;

/// The longest promotion queue of one store. Readers ask again for objects that did not fit.
const MAX_QUEUED: usize = 16_384;

/// How long a promoted object is protected from eviction if nobody reads it.
const UNREAD_PROTECTED_FOR: Duration = Duration::from_secs(1);

/// A promoted replica that is protected from eviction until its first read.
struct Unread {
    store: StoreId,
    slot: Slot,
    generation: u16,
    bytes: u64,
    until: Duration,
}

impl Unread {
    fn unprotect(&self, catalog: &mut Catalog) {
        let mark = catalog.mark(self.slot);
        if mark.generation == self.generation {
            catalog.set_mark(self.slot, Mark { promoted: false, ..mark });
        }
    }
}

/// One store's promotion queue, and the size of its promoted but unread replicas.
#[derive(Default)]
struct Promotions {
    queue: VecDeque<Slot>,
    queued: BTreeSet<Slot>,
    unread_bytes: u64,
}

/// How much of a segment to keep either free or already copied to disk. Such copies use disk space
/// without adding capacity, so they are limited by `disk_bytes`, the segment's share of its store's
/// disks.
fn headroom(capacity: u64, disk_bytes: u64) -> u64 {
    BURST_BYTES.clamp(capacity / 8, capacity / 4 * 3).min(disk_bytes / 4)
}

#[derive(Default)]
pub struct Tiering {
    promotions: BTreeMap<StoreId, Promotions>,
    unread: BTreeMap<ReplicaId, Unread>,
}

impl Tiering {
    /// Queues an object that is only on a disk for promotion.
    pub fn queue_promotion(&mut self, cx: &mut Context, slot: Slot) {
        let Some(store) = awaits_promotion(cx, slot) else { return };
        let promotions = self.promotions.entry(store).or_default();
        if promotions.queue.len() < MAX_QUEUED && promotions.queued.insert(slot) {
            promotions.queue.push_back(slot);
        }
        cx.dirty.tiering.insert(store);
    }

    /// Starts promotions and demotions on the stores that are marked dirty.
    pub fn rebalance(&mut self, cx: &mut Context, reclaimer: &mut Reclaimer) {
        while let Some(store) = cx.dirty.tiering.pop_first() {
            self.rebalance_store(cx, reclaimer, store);
        }
    }

    fn rebalance_store(&mut self, cx: &mut Context, reclaimer: &mut Reclaimer, id: StoreId) {
        let Some(store) = cx.catalog.stores().get(&id) else { return };
        if store.registration.disks.is_empty() || cx.is_silent(id) {
            return;
        }
        let (registration, draining) = (Arc::clone(&store.registration), store.draining);
        let mut budget = Budget::default();
        while let Some(&slot) = self.promotions.entry(id).or_default().queue.front() {
            if awaits_promotion(cx, slot) == Some(id) {
                if !self.may_promote(cx, id, slot) || budget.is_spent() {
                    break;
                }
                promote(cx, reclaimer, id, slot, Some(&mut budget));
            }
            let promotions = self.promotions.entry(id).or_default();
            promotions.queue.pop_front();
            promotions.queued.remove(&slot);
        }
        if !draining {
            demote_ahead(cx, reclaimer, &registration, &mut budget);
        }
        // Promotions marked this store dirty again, but it has just been handled.
        cx.dirty.tiering.remove(&id);
    }

    /// Promotes without evicting, because a drain must not evict what it has yet to move.
    pub fn promote_into_free_space(
        &self,
        cx: &mut Context,
        reclaimer: &mut Reclaimer,
        slot: Slot,
    ) -> bool {
        awaits_promotion(cx, slot).is_some_and(|store| {
            self.may_promote(cx, store, slot) && promote(cx, reclaimer, store, slot, None).is_some()
        })
    }

    /// Protects a replica that has just been promoted from eviction, until it is read.
    pub fn on_promoted(
        &mut self,
        cx: &mut Context,
        store: StoreId,
        slot: Slot,
        replica: ReplicaId,
    ) {
        if cx.catalog.stores()[&store].draining {
            return;
        }
        let (mark, bytes) = (cx.catalog.mark(slot), footprint(cx.catalog.object(slot).size));
        cx.catalog.set_mark(slot, Mark { promoted: true, ..mark });
        self.promotions.entry(store).or_default().unread_bytes += bytes;
        let (generation, until) = (mark.generation, cx.now + UNREAD_PROTECTED_FOR);
        self.unread.insert(replica, Unread { store, slot, generation, bytes, until });
    }

    /// Ends a replica's protection, if it has any.
    pub fn on_read(&mut self, cx: &mut Context, replica: ReplicaId) {
        let Some(unread) = self.unread.remove(&replica) else { return };
        unread.unprotect(cx.catalog);
        if let Some(promotions) = self.promotions.get_mut(&unread.store) {
            promotions.unread_bytes -= unread.bytes;
            cx.dirty.tiering.insert(unread.store);
        }
    }

    /// Ends the protection of replicas that nobody read in time, and forgets stores that are gone.
    pub fn expire(&mut self, cx: &mut Context) {
        self.promotions.retain(|store, _| cx.catalog.stores().contains_key(store));
        // Ids grow with time, so the first entry is about the oldest.
        while let Some((&replica, unread)) = self.unread.first_key_value()
            && unread.until <= cx.now
        {
            self.on_read(cx, replica);
        }
    }

    pub fn unprotect_all(self, catalog: &mut Catalog) {
        self.unread.values().for_each(|unread| unread.unprotect(catalog));
    }

    /// Promotions that are in progress or unread may take at most half of a store's memory.
    fn may_promote(&self, cx: &Context, id: StoreId, slot: Slot) -> bool {
        let store = &cx.catalog.stores()[&id];
        let unread = self.promotions.get(&id).map_or(0, |it| it.unread_bytes);
        let taken = store.promotions.bytes + unread;
        let limit = memory_of(cx, &store.registration) / 2;
        store.promotions.copies < MAX_MOVES
            && (taken == 0 || taken + footprint(cx.catalog.object(slot).size) <= limit)
    }
}

/// Orders a promotion. With no `budget` it evicts nothing.
fn promote(
    cx: &mut Context,
    reclaimer: &mut Reclaimer,
    id: StoreId,
    slot: Slot,
    budget: Option<&mut Budget>,
) -> Option<()> {
    let object = cx.catalog.object(slot);
    let (size, source) = (object.size, object.replicas.on_disk()?.into_owned());
    let Place::Disk(checksum) = source.place else { return None };
    let (bytes, media) = (footprint(size), &cx.catalog.stores()[&id].registration.segments);
    let segments = media.iter().map(|&medium| (medium, &cx.catalog.segments()[&medium]));
    if object.pin != Pin::Hard && segments.clone().all(|(_, it)| it.space.capacity() < bytes) {
        // The store came back with less memory, so readers would wait for it in vain.
        reclaimer.evict(cx, slot, &mut Budget::background());
        return None;
    }
    let able = segments.filter(|(_, segment)| segment.max_free() >= bytes);
    let (medium, segment) = able.max_by_key(|(_, it)| (it.tier == Tier::Dram, it.space.free()))?;
    let fits = match budget {
        Some(budget) => reclaimer.free_memory_for_promotion(cx, medium, size, budget),
        None => segment.space.fits(bytes),
    };
    // It may just have been evicted along with a sibling.
    cx.catalog.owner(slot, source.id()).filter(|_| fits)?;
    let target = cx.catalog.take(cx.term, medium, size);
    let (disk, from) = (cx.catalog.disks()[&source.medium].id, source.id());
    let path =
        CopyPath::Promote { disk, from, checksum, to: own_extents(cx.catalog, &target, size) };
    cx.start_copy(id, CopyJob { slot, size, source: from, target, path });
    Some(())
}

/// The store whose disk has the object's only replica, unless a promotion is already in
/// progress.
fn awaits_promotion(cx: &Context, slot: Slot) -> Option<StoreId> {
    let object = cx.catalog.objects().get(slot)?;
    let waits =
        cx.availability(slot) == Availability::OnDisk && !cx.catalog.is_being_copied(object);
    let replica = object.replicas.on_disk().filter(|_| waits)?;
    Some(cx.catalog.disks()[&replica.medium].store)
}

fn demote_ahead(
    cx: &mut Context,
    reclaimer: &mut Reclaimer,
    registration: &Registration,
    budget: &mut Budget,
) {
    // An object is offered only once, so none is while it could only fail.
    if !registration.disks.iter().any(|&disk| takes_writes(cx, disk)) {
        return;
    }
    let memory = memory_of(cx, registration);
    let disk_bytes: u64 = registration.disks.iter().map(|at| cx.catalog.disks()[at].capacity).sum();
    let most_bytes = MAX_DEMOTING_BYTES.min(headroom(memory, disk_bytes) / 2);
    for &medium in &registration.segments {
        let space = &cx.catalog.segments()[&medium].space;
        let share = disk_bytes as f64 * space.capacity() as f64 / memory as f64;
        let ahead = headroom(space.capacity(), share as u64).saturating_sub(space.free());
        for _ in 0..STEP_OBJECTS {
            let load = cx.catalog.stores()[&registration.store].demotions;
            if load.copies >= MAX_MOVES || load.bytes > most_bytes || budget.is_spent() {
                return;
            }
            let Some(slot) = cx.catalog.evictor().next_to_demote(medium.get(), ahead) else {
                break;
            };
            demote(cx, reclaimer, registration, medium, slot, budget);
        }
    }
}

fn demote(
    cx: &mut Context,
    reclaimer: &mut Reclaimer,
    registration: &Registration,
    medium: MediumId,
    slot: Slot,
    budget: &mut Budget,
) -> Option<()> {
    let object = cx.catalog.object(slot);
    let old_disk = object.replicas.on_disk().map(|replica| replica.medium);
    let saved = old_disk.and_then(|at| cx.catalog.disks().get(&at)).is_some_and(|it| it.present);
    if saved {
        reclaimer.backed.insert(cx.catalog, slot);
    }
    if saved || cx.catalog.is_being_copied(object) || !cx.availability(slot).is_readable() {
        return None;
    }
    let size = object.size;
    let source = object.replicas.iter().find(|replica| replica.medium == medium)?.into_owned();
    // By size alone, so that a hung disk, which stays empty, gets no more than its share.
    let capacity = |&at| if takes_writes(cx, at) { cx.catalog.disks()[&at].capacity } else { 0 };
    let capacities = registration.disks.iter().map(capacity);
    let weights = capacities.map(|it| if it >= disk_footprint(size) { it as f64 } else { 0.0 });
    let disk = registration.disks[cx.weighted_choice(&weights.collect::<Vec<_>>())];
    reclaimer.free_disk(cx, disk, size, budget).then_some(())?;
    // It may just have been evicted along with a sibling.
    cx.catalog.owner(slot, source.id())?;
    if let Some(away) = old_disk {
        cx.decide(Record::ReplicaDropped(slot, away));
    }
    let target = cx.catalog.take(cx.term, disk, size);
    let (from, to) = (own_extents(cx.catalog, &source, size), cx.catalog.disks()[&disk].id);
    let path = CopyPath::Demote { from, to };
    cx.start_copy(registration.store, CopyJob { slot, size, source: source.id(), target, path });
    Some(())
}

fn takes_writes(cx: &Context, disk: MediumId) -> bool {
    let disk = &cx.catalog.disks()[&disk];
    cx.liveness.disk_faults(disk.store).iter().all(|fault| disk.id != fault.disk.into())
}

fn memory_of(cx: &Context, registration: &Registration) -> u64 {
    registration.segments.iter().map(|at| cx.catalog.segments()[at].space.capacity()).sum()
}
