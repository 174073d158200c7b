//! Stores, their media, and the space on them that is being written.

use std::collections::BTreeMap;
use std::sync::Arc;

use kvmesh_protocol::wire::{Incarnation, RegionId};
use kvmesh_protocol::{DISK_BLOCK_BYTES, DiskId, Extent, ReplicaId, StoreId, Tier};
use serde::{Deserialize, Serialize};

use super::{Catalog, FreeSpace, Load, Sign, Space, Usage, footprint, need, require};
use crate::catalog::record::{CopyJob, MediumId, Membership, Place, Replica, WriterId};
use crate::eviction::Slot;
use crate::state::StateError;

/// How many departed stores are remembered. This is part of what a log means.
const MAX_DEPARTED: usize = 4096;

/// The disk space that an object takes. As in memory, an empty one takes some.
pub fn disk_footprint(size: u64) -> u64 {
    size.max(1).checked_next_multiple_of(DISK_BLOCK_BYTES).unwrap_or(u64::MAX)
}

pub struct Segment {
    pub store: StoreId,
    pub region: RegionId,
    pub tier: Tier,
    pub space: FreeSpace,
    pub usage: Usage,
}

impl Segment {
    /// The most that eviction could leave free.
    pub fn attainable(&self) -> u64 {
        self.space.capacity() - self.usage.firm()
    }
}

pub struct Disk {
    pub id: DiskId,
    pub capacity: u64,
    /// The store that has it, or had it last.
    pub store: StoreId,
    pub present: bool,
    pub usage: Usage,
    pub replicas: BTreeMap<ReplicaId, Slot>,
    /// The objects that have no other replica, and their sizes added up.
    pub sole_objects: u64,
    pub sole_bytes: u64,
}

impl Disk {
    /// An empty disk that is away.
    pub fn new(id: DiskId, capacity: u64, store: StoreId) -> Self {
        let (usage, replicas) = Default::default();
        Self {
            id,
            capacity,
            store,
            present: false,
            usage,
            replicas,
            sole_objects: 0,
            sole_bytes: 0,
        }
    }
}

pub struct Store {
    pub membership: Arc<Membership>,
    pub draining: bool,
    /// Extents that an ended epoch may still write to.
    pub quarantines: BTreeMap<WriterId, Vec<(MediumId, Extent)>>,
    /// By the id of the replica that each makes.
    pub copies: BTreeMap<ReplicaId, CopyJob>,
    pub demotions: Load,
    pub promotions: Load,
}

/// Enough of a past membership to know its late joins and polls.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Departed {
    pub store: StoreId,
    pub incarnation: Incarnation,
    pub first_region: Option<RegionId>,
    pub banned: bool,
}

const UNKNOWN: &str = "a store is unknown";

impl Catalog {
    /// The totals of each of a store's segments and disks.
    pub fn usages(&self, store: &Store) -> impl Iterator<Item = &Usage> {
        let segments = store.membership.segments.iter().map(|at| &self.segments[at].usage);
        segments.chain(store.membership.disks.iter().map(|at| &self.disks[at].usage))
    }

    /// Reserves room that is known to be free. A record must then name the new replica, under
    /// [`Space::Taken`].
    pub fn take(&mut self, term: u64, medium: MediumId, size: u64) -> Replica {
        let place = match self.segments.get_mut(&medium) {
            Some(segment) => segment.space.take(footprint(size)).expect("room was made"),
            None => Place::Disk(0),
        };
        self.tally_reserved(medium, size, Sign::Plus);
        self.counters.replica += 1;
        Replica { term: term as u32, serial: self.counters.replica, medium, place }
    }

    /// Frees a replica's space, unless its medium is gone.
    pub(super) fn release(&mut self, replica: &Replica, size: u64) {
        if let Some(segment) = self.segments.get_mut(&replica.medium) {
            replica.place.extents(size).into_iter().for_each(|run| segment.space.release(run));
        } else if let Some(disk) = self.disks.get_mut(&replica.medium) {
            disk.replicas.remove(&replica.id());
            self.discarded.push((replica.medium, replica.id()));
        }
    }

    /// Takes the space that a leader chose for a replica, unless its medium is gone.
    pub(super) fn claim(&mut self, replica: &Replica, size: u64) -> Result<(), StateError> {
        const MISFIT: &str = "a replica does not fit its place";
        require(replica.medium.get() <= self.counters.medium, "a medium is unknown")?;
        let Some(segment) = self.segments.get_mut(&replica.medium) else {
            return require(replica.on_disk() || !self.disks.contains_key(&replica.medium), MISFIT);
        };
        let free = segment.space.free();
        replica.place.extents(size).into_iter().try_for_each(|run| segment.space.claim(run))?;
        require(free - segment.space.free() == footprint(size), MISFIT)
    }

    /// Counts a new replica's space as reserved.
    pub(super) fn begin_writing(
        &mut self,
        replica: &Replica,
        size: u64,
        space: Space,
    ) -> Result<(), StateError> {
        if space == Space::Free {
            self.claim(replica, size)?;
            self.tally_reserved(replica.medium, size, Sign::Plus);
            self.counters.replica = self.counters.replica.max(replica.serial);
        }
        Ok(())
    }

    pub(super) fn tally_reserved(&mut self, medium: MediumId, size: u64, sign: Sign) {
        if let Some(segment) = self.segments.get_mut(&medium) {
            sign.shift(&mut segment.usage.reserved, footprint(size));
        } else if let Some(disk) = self.disks.get_mut(&medium) {
            sign.shift(&mut disk.usage.reserved, disk_footprint(size));
        }
    }

    pub(super) fn store_mut(&mut self, store: StoreId) -> Result<&mut Store, StateError> {
        need(self.stores.get_mut(&store), UNKNOWN)
    }

    pub(super) fn admit_store(&mut self, membership: Arc<Membership>) -> Result<(), StateError> {
        const CLASH: &str = "a store or medium joins twice";
        let Membership { store, ref join, ref segments, ref disks } = *membership;
        let matched = segments.len() == join.segments.len() && disks.len() == join.disks.len();
        require(matched && !self.stores.contains_key(&store), CLASH)?;
        for (&medium, offer) in segments.iter().zip(&join.segments) {
            require(!self.has_medium(medium), CLASH)?;
            let (space, usage) = (FreeSpace::new(offer.bytes), Usage::default());
            Sign::Plus.shift(&mut self.memory_bytes, space.capacity());
            let segment = Segment { store, region: offer.region, tier: offer.tier, space, usage };
            self.segments.insert(medium, segment);
        }
        for (&medium, offer) in disks.iter().zip(&join.disks) {
            let disk = self.disks.entry(medium).or_insert_with(|| Disk::new(offer.id, 0, store));
            let away = !disk.present && disk.id == offer.id;
            require(away && !self.segments.contains_key(&medium), CLASH)?;
            (disk.capacity, disk.store, disk.present) = (offer.bytes, store, true);
        }
        let media = segments.iter().chain(disks).map(|medium| medium.get());
        self.counters.medium = media.fold(self.counters.medium, u32::max);
        self.counters.store = self.counters.store.max(store.0);
        let (quarantines, copies, demotions, promotions) = Default::default();
        let draining = false;
        let new = Store { membership, draining, quarantines, copies, demotions, promotions };
        self.stores.insert(store, new);
        Ok(())
    }

    /// Its replicas stay listed in their objects, so this does not grow with their number.
    pub(super) fn retire_store(&mut self, id: StoreId) -> Result<(), StateError> {
        while let Some(&replica) = self.store_mut(id)?.copies.keys().next() {
            self.end_copy(id, replica, None)?;
        }
        let Store { membership, .. } = need(self.stores.remove(&id), UNKNOWN)?;
        for medium in &membership.segments {
            let segment = need(self.segments.remove(medium), "a segment is unknown")?;
            self.orphans += segment.usage.entries;
            Sign::Minus.shift(&mut self.memory_bytes, segment.space.capacity());
        }
        for medium in &membership.disks {
            need(self.disks.get_mut(medium), "a disk is unknown")?.present = false;
        }
        if self.departed.len() >= MAX_DEPARTED {
            self.departed.pop_front();
        }
        self.departed.push_back(Departed {
            store: id,
            incarnation: membership.join.incarnation,
            first_region: membership.join.segments.first().map(|offer| offer.region),
            banned: false,
        });
        Ok(())
    }

    pub(super) fn forget_disk(&mut self, medium: MediumId) -> Result<(), StateError> {
        let disk = self.disks.remove(&medium).filter(|disk| !disk.present);
        self.orphans += need(disk, "a disk is forgotten while in use")?.usage.entries;
        Ok(())
    }

    /// Sets aside an extent that is claimed, unless its segment is gone.
    pub(super) fn quarantine(&mut self, writer: WriterId, medium: MediumId, extent: Extent) {
        if let Some(segment) = self.segments.get_mut(&medium) {
            segment.usage.quarantined += extent.length;
            let store = self.stores.get_mut(&segment.store).expect("segments go with their store");
            store.quarantines.entry(writer).or_default().push((medium, extent));
        }
    }

    pub fn restore_quarantine(
        &mut self,
        store: StoreId,
        writer: WriterId,
        medium: MediumId,
        extent: Extent,
    ) -> Result<(), StateError> {
        let segment = self.segments.get_mut(&medium).filter(|segment| segment.store == store);
        need(segment, "a segment is unknown")?.space.claim(extent)?;
        self.quarantine(writer, medium, extent);
        Ok(())
    }

    pub(super) fn lift_quarantine(
        &mut self,
        store: StoreId,
        writer: WriterId,
    ) -> Result<(), StateError> {
        let extents = self.store_mut(store)?.quarantines.remove(&writer);
        for (medium, extent) in need(extents, "a fence ends no quarantine")? {
            let segment = need(self.segments.get_mut(&medium), "a segment is unknown")?;
            segment.usage.quarantined -= extent.length;
            segment.space.release(extent);
        }
        Ok(())
    }
}
