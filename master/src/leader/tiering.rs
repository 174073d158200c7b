//! Moves between a store's memory and its disks.
//!
//! Cold objects are copied down well before their memory is needed, so that evicting one only
//! drops a replica. An object that comes up keeps its copy on disk, and is written only once.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use kvmesh_protocol::{CopyPath, Pin, ReplicaId, StoreId, Tier};

use super::room::Budget;
use crate::catalog::record::{CopyJob, MediumId, Membership, Place, Record};
use crate::catalog::{Mark, Standing, disk_footprint, footprint, shelf};
use crate::eviction::Slot;
use crate::state::State;

/// The most demotions, and the most promotions, that one store works on.
const MAX_MOVES: u64 = 1024;
const MAX_DEMOTING_BYTES: u64 = 512 << 20;

/// The objects that one call looks at for one segment.
const STEP_OBJECTS: usize = 4096;

/// A burst of puts that a segment should absorb faster than its disks write, if it is that large.
const BURST_BYTES: u64 = 4 << 30;

/// The most objects that wait to come up in one store. Readers ask again for any others.
const MAX_WAITING: usize = 16_384;

/// How long an object that came up is safe from eviction if nobody reads it.
const SHIELD_LASTS: Duration = Duration::from_secs(1);

/// Keeps an object in memory between its promotion and its first read.
pub struct Shield {
    store: StoreId,
    slot: Slot,
    generation: u16,
    bytes: u64,
    until: Duration,
}

/// One store's promotions, before and after the copy.
#[derive(Default)]
pub struct Promotions {
    queue: VecDeque<Slot>,
    queued: BTreeSet<Slot>,
    shielded_bytes: u64,
}

/// How much of a segment to keep free or copied to disk. Such copies take disk space without adding
/// objects, so they are limited by `disk_bytes`, the segment's share of its store's disks.
fn lead(capacity: u64, disk_bytes: u64) -> u64 {
    BURST_BYTES.clamp(capacity / 8, capacity / 4 * 3).min(disk_bytes / 4)
}

impl State {
    /// Has the tiers of a segment's store looked at, at the end of this call.
    pub(super) fn press(&mut self, medium: MediumId) {
        if !self.catalog.disks.is_empty() {
            self.leader.pressed.extend(self.catalog.segments.get(&medium).map(|it| it.store));
        }
    }

    /// Queues an object that is only on a disk for promotion.
    pub(super) fn call_up(&mut self, slot: Slot) {
        let Some(store) = self.waits_on_disk(slot) else { return };
        let promotions = &mut self.watch(store).promotions;
        if promotions.queue.len() < MAX_WAITING && promotions.queued.insert(slot) {
            promotions.queue.push_back(slot);
        }
        self.leader.pressed.insert(store);
    }

    pub(super) fn move_between_tiers(&mut self, id: StoreId) {
        let Some(store) = self.catalog.stores.get(&id) else { return };
        if store.membership.disks.is_empty() || self.is_silent(id) {
            return;
        }
        let (membership, draining) = (Arc::clone(&store.membership), store.draining);
        let mut budget = Budget::default();
        while let Some(&slot) = self.watch(id).promotions.queue.front() {
            if self.waits_on_disk(slot) == Some(id) {
                if !self.may_promote(id, slot) || budget.is_spent() {
                    break;
                }
                self.promote(id, slot, Some(&mut budget));
            }
            let promotions = &mut self.watch(id).promotions;
            promotions.queue.pop_front();
            promotions.queued.remove(&slot);
        }
        if !draining {
            self.demote_ahead(&membership, &mut budget);
        }
        // Promotions press their own store, which has just been seen to.
        self.leader.pressed.remove(&id);
    }

    /// For a drain, which must not evict what it has yet to move.
    pub(super) fn promote_into_free_space(&mut self, slot: Slot) -> bool {
        self.waits_on_disk(slot).is_some_and(|store| {
            self.may_promote(store, slot) && self.promote(store, slot, None).is_some()
        })
    }

    pub(super) fn raise_shield(&mut self, store: StoreId, slot: Slot, replica: ReplicaId) {
        if self.catalog.stores[&store].draining {
            return;
        }
        let (mark, bytes) = (self.catalog.mark(slot), footprint(self.object(slot).size));
        self.catalog.set_mark(slot, Mark { shielded: true, ..mark });
        self.watch(store).promotions.shielded_bytes += bytes;
        let (generation, until) = (mark.generation, self.leader.now + SHIELD_LASTS);
        self.leader.shields.insert(replica, Shield { store, slot, generation, bytes, until });
    }

    pub(super) fn lower_shield(&mut self, replica: ReplicaId) {
        let Some(shield) = self.leader.shields.remove(&replica) else { return };
        let mark = self.catalog.mark(shield.slot);
        if mark.generation == shield.generation {
            self.catalog.set_mark(shield.slot, Mark { shielded: false, ..mark });
        }
        if let Some(watch) = self.leader.watches.get_mut(&shield.store) {
            watch.promotions.shielded_bytes -= shield.bytes;
            self.leader.pressed.insert(shield.store);
        }
    }

    /// Ids grow with time, so the first shields are about the oldest.
    pub(super) fn lower_shields(&mut self, now: Duration) {
        while let Some((&replica, shield)) = self.leader.shields.first_key_value()
            && shield.until <= now
        {
            self.lower_shield(replica);
        }
    }

    /// The store whose disk has the only replica, unless that is already on its way up.
    fn waits_on_disk(&self, slot: Slot) -> Option<StoreId> {
        let object = self.catalog.objects.get(slot)?;
        let waits =
            self.standing(slot) == Standing::OnDisk && !self.catalog.is_being_copied(object);
        let replica = object.replicas.on_disk().filter(|_| waits)?;
        Some(self.catalog.disks[&replica.medium].store)
    }

    /// Objects that are coming up, or are up and unread, take at most half of a store's memory.
    fn may_promote(&self, id: StoreId, slot: Slot) -> bool {
        let store = &self.catalog.stores[&id];
        let taken = store.promotions.bytes + self.leader.watches[&id].promotions.shielded_bytes;
        let limit = self.memory_of(&store.membership) / 2;
        store.promotions.copies < MAX_MOVES
            && (taken == 0 || taken + footprint(self.object(slot).size) <= limit)
    }

    /// With no budget it evicts nothing.
    fn promote(&mut self, id: StoreId, slot: Slot, budget: Option<&mut Budget>) -> Option<()> {
        let object = self.object(slot);
        let (size, source) = (object.size, object.replicas.on_disk()?.into_owned());
        let Place::Disk(checksum) = source.place else { return None };
        let (bytes, media) = (footprint(size), &self.catalog.stores[&id].membership.segments);
        let segments = media.iter().map(|&medium| (medium, &self.catalog.segments[&medium]));
        if object.pin != Pin::Hard && segments.clone().all(|(_, it)| it.space.capacity() < bytes) {
            // The store came back with less memory, so readers would wait for it in vain.
            self.evict(slot, &mut Budget::background());
            return None;
        }
        let able = segments.filter(|(_, segment)| segment.attainable() >= bytes);
        let (medium, segment) =
            able.max_by_key(|(_, it)| (it.tier == Tier::Dram, it.space.free()))?;
        let fits = match budget {
            Some(budget) => self.make_room(medium, size, budget),
            None => segment.space.fits(bytes),
        };
        // It may just have been evicted along with a sibling.
        self.catalog.owner(slot, source.id()).filter(|_| fits)?;
        let target = self.catalog.take(self.leader.term, medium, size);
        let (disk, from) = (self.catalog.disks[&source.medium].id, source.id());
        let path = CopyPath::Promote { disk, from, checksum, to: self.own_extents(&target, size) };
        self.start_copy(id, CopyJob { slot, size, source: from, target, path });
        Some(())
    }

    fn demote_ahead(&mut self, membership: &Membership, budget: &mut Budget) {
        let memory = self.memory_of(membership);
        let disk_bytes: u64 =
            membership.disks.iter().map(|at| self.catalog.disks[at].capacity).sum();
        let most_bytes = MAX_DEMOTING_BYTES.min(lead(memory, disk_bytes) / 2);
        for &medium in &membership.segments {
            let space = &self.catalog.segments[&medium].space;
            let share = disk_bytes as f64 * space.capacity() as f64 / memory as f64;
            let ahead = lead(space.capacity(), share as u64).saturating_sub(space.free());
            for _ in 0..STEP_OBJECTS {
                let load = self.catalog.stores[&membership.store].demotions;
                if load.copies >= MAX_MOVES || load.bytes > most_bytes || budget.is_spent() {
                    return;
                }
                let Some(slot) = self.catalog.evictor.cool(shelf(medium), ahead) else { break };
                self.demote(membership, medium, slot, budget);
            }
        }
    }

    fn demote(
        &mut self,
        membership: &Membership,
        medium: MediumId,
        slot: Slot,
        budget: &mut Budget,
    ) -> Option<()> {
        let object = self.object(slot);
        let old_disk = object.replicas.on_disk().map(|replica| replica.medium);
        let saved =
            old_disk.and_then(|at| self.catalog.disks.get(&at)).is_some_and(|it| it.present);
        if saved || self.catalog.is_being_copied(object) || !self.standing(slot).is_readable() {
            return None;
        }
        let size = object.size;
        let source = object.replicas.iter().find(|replica| replica.medium == medium)?.into_owned();
        // By size alone, so that a failing disk, which stays empty, gets no more than its share.
        let capacities = membership.disks.iter().map(|at| self.catalog.disks[at].capacity);
        let weights = capacities.map(|it| if it >= disk_footprint(size) { it as f64 } else { 0.0 });
        let disk = membership.disks[self.draw(&weights.collect::<Vec<_>>())];
        self.make_disk_room(disk, size, budget).then_some(())?;
        // It may just have been evicted along with a sibling.
        self.catalog.owner(slot, source.id())?;
        if let Some(away) = old_disk {
            self.decide(Record::ReplicaDropped(slot, away));
        }
        let target = self.catalog.take(self.leader.term, disk, size);
        let (from, to) = (self.own_extents(&source, size), self.catalog.disks[&disk].id);
        let path = CopyPath::Demote { from, to };
        self.start_copy(
            membership.store,
            CopyJob { slot, size, source: source.id(), target, path },
        );
        Some(())
    }

    fn memory_of(&self, membership: &Membership) -> u64 {
        membership.segments.iter().map(|at| self.catalog.segments[at].space.capacity()).sum()
    }
}
