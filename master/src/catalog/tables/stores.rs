//! Stores joining and leaving, and the allocation and quarantine of their space.

use std::sync::Arc;

use super::{Catalog, Space};
use crate::catalog::error::{CatalogError, need, require};
use crate::catalog::free_space::footprint;
use crate::catalog::record::{Place, Registration, Replica};
use crate::catalog::stores::{Departed, Disk, Segment, Store, disk_footprint};
use crate::catalog::types::{Extent, MediumId, StoreId, UnixMs, WriterId};
use crate::catalog::usage::{Sign, Usage};

/// How many departed stores are remembered. Changing it would change what existing logs mean.
const MAX_DEPARTED: usize = 4096;

const UNKNOWN: &str = "a store is unknown";
pub(super) const CLASH: &str = "a store or medium joins twice";

impl Catalog {
    /// The totals of each of a store's segments and disks.
    pub fn usages(&self, store: &Store) -> impl Iterator<Item = &Usage> {
        let segments = store.registration.segments.iter().map(|at| &self.segments[at].usage);
        segments.chain(store.registration.disks.iter().map(|at| &self.disks[at].usage))
    }

    /// Whether a store is present or away.
    pub fn knows_store(&self, id: StoreId) -> bool {
        self.stores.contains_key(&id) || self.away_stores.contains_key(&id)
    }

    /// A segment whose space is accounted: one that is present or away.
    pub(super) fn segment_mut(&mut self, medium: MediumId) -> Option<&mut Segment> {
        self.segments.get_mut(&medium).or_else(|| self.away_segments.get_mut(&medium))
    }

    /// Allocates a new replica where the caller has made room. A record that names it must follow,
    /// under [`Space::Taken`].
    pub fn take(&mut self, term: u64, medium: MediumId, size: u64) -> Replica {
        let place = match self.segments.get_mut(&medium) {
            Some(segment) => segment.space.take(footprint(size)).expect("room was made"),
            None => Place::Disk(0),
        };
        self.tally_reserved(medium, size, Sign::Plus);
        self.last_ids.replica += 1;
        Replica { term: term as u32, serial: self.last_ids.replica, medium, place }
    }

    /// Frees a replica's space, unless its medium is gone.
    pub(super) fn release(&mut self, replica: &Replica, size: u64) {
        if let Some(segment) = self.segment_mut(replica.medium) {
            replica.place.extents(size).into_iter().for_each(|run| segment.space.release(run));
        } else if let Some(disk) = self.disks.get_mut(&replica.medium) {
            disk.replicas.remove(&replica.id());
            self.discarded.push((replica.medium, replica.id()));
        }
    }

    /// Allocates the space that a record names for a replica, unless its medium is gone.
    pub(super) fn claim(&mut self, replica: &Replica, size: u64) -> Result<(), CatalogError> {
        const MISFIT: &str = "a replica does not fit its place";
        require(replica.medium.get() <= self.last_ids.medium, "a medium is unknown")?;
        let Some(segment) = self.segment_mut(replica.medium) else {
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
    ) -> Result<(), CatalogError> {
        if space == Space::Free {
            self.claim(replica, size)?;
            self.tally_reserved(replica.medium, size, Sign::Plus);
            self.last_ids.replica = self.last_ids.replica.max(replica.serial);
        }
        Ok(())
    }

    pub(super) fn tally_reserved(&mut self, medium: MediumId, size: u64, sign: Sign) {
        if let Some(segment) = self.segment_mut(medium) {
            sign.shift(&mut segment.usage.reserved, footprint(size));
        } else if let Some(disk) = self.disks.get_mut(&medium) {
            sign.shift(&mut disk.usage.reserved, disk_footprint(size));
        }
    }

    pub(super) fn store_mut(&mut self, store: StoreId) -> Result<&mut Store, CatalogError> {
        need(self.stores.get_mut(&store), UNKNOWN)
    }

    pub(super) fn add_store(
        &mut self,
        registration: Arc<Registration>,
    ) -> Result<(), CatalogError> {
        let Registration { store, ref offer, ref segments, ref disks } = *registration;
        let matched = segments.len() == offer.segments.len() && disks.len() == offer.disks.len();
        require(matched && !self.knows_store(store), CLASH)?;
        for (&medium, offer) in segments.iter().zip(&offer.segments) {
            require(!self.remembers_medium(medium), CLASH)?;
            let segment = Segment::new(store, offer);
            Sign::Plus.shift(&mut self.memory_bytes, segment.space.capacity());
            self.segments.insert(medium, segment);
        }
        for (&medium, offer) in disks.iter().zip(&offer.disks) {
            let disk = self.disks.entry(medium).or_insert_with(|| Disk::new(offer.id, 0, store));
            let away = !disk.present && disk.id == offer.id;
            let is_memory =
                self.segments.contains_key(&medium) || self.away_segments.contains_key(&medium);
            require(away && !is_memory, CLASH)?;
            (disk.capacity, disk.store, disk.present) = (offer.bytes, store, true);
        }
        let media = segments.iter().chain(disks).map(|medium| medium.get());
        self.last_ids.medium = media.fold(self.last_ids.medium, u32::max);
        self.last_ids.store = self.last_ids.store.max(store.0);
        let (quarantines, copies, demotions, promotions) = Default::default();
        let draining = false;
        let new = Store { registration, draining, quarantines, copies, demotions, promotions };
        self.stores.insert(store, new);
        self.topology += 1;
        Ok(())
    }

    pub(super) fn remove_store(&mut self, id: StoreId) -> Result<(), CatalogError> {
        if self.stores.contains_key(&id) {
            self.send_away(id, UnixMs::MIN, false)?;
        }
        self.forget_away(id)
    }

    pub(super) fn note_departure(&mut self, registration: &Registration) {
        if self.departed.len() >= MAX_DEPARTED {
            self.departed.pop_front();
        }
        self.departed.push_back(Departed {
            store: registration.store,
            incarnation: registration.offer.incarnation,
            first_region: registration.offer.segments.first().map(|offer| offer.region),
            banned: false,
        });
    }

    pub(super) fn forget_disk(&mut self, medium: MediumId) -> Result<(), CatalogError> {
        let disk = self.disks.remove(&medium).filter(|disk| !disk.present);
        self.orphans += need(disk, "a disk is forgotten while in use")?.usage.entries;
        Ok(())
    }

    /// Quarantines an allocated extent, unless its segment is gone.
    pub(super) fn quarantine(&mut self, writer: WriterId, medium: MediumId, extent: Extent) {
        let Some(segment) = self.segment_mut(medium) else { return };
        segment.usage.quarantined += extent.length;
        let id = segment.store;
        let present = self.stores.get_mut(&id).map(|store| &mut store.quarantines);
        let away = self.away_stores.get_mut(&id).map(|store| &mut store.quarantines);
        let quarantines = present.or(away).expect("segments go with their store");
        quarantines.entry(writer).or_default().push((medium, extent));
    }

    pub(super) fn restore_quarantine(
        &mut self,
        store: StoreId,
        writer: WriterId,
        medium: MediumId,
        extent: Extent,
    ) -> Result<(), CatalogError> {
        let segment = self.segment_mut(medium).filter(|segment| segment.store == store);
        need(segment, "a segment is unknown")?.space.claim(extent)?;
        self.quarantine(writer, medium, extent);
        Ok(())
    }

    pub(super) fn lift_quarantine(
        &mut self,
        store: StoreId,
        writer: WriterId,
    ) -> Result<(), CatalogError> {
        let extents = self.store_mut(store)?.quarantines.remove(&writer);
        for (medium, extent) in need(extents, "a fence ends no quarantine")? {
            let segment = need(self.segments.get_mut(&medium), "a segment is unknown")?;
            segment.usage.quarantined -= extent.length;
            segment.space.release(extent);
        }
        Ok(())
    }
}
