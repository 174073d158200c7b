//! Stores that go away and return.
//!
//! An away store's segments move to a table of their own, where lookups and placement do not see
//! them. Their replicas stay listed in their objects, and their space is accounted as before. So a
//! removal, replacement or expiry meanwhile frees a replica as it would anywhere, reservations and
//! quarantines keep their extents, and a return has nothing to reconcile. Neither step visits an
//! object.

use std::sync::Arc;

use super::Catalog;
use super::stores::CLASH;
use crate::catalog::error::{CatalogError, need, require};
use crate::catalog::record::Registration;
use crate::catalog::stores::{AwayStore, Segment, Store};
use crate::catalog::types::{MediumId, StoreId, UnixMs};
use crate::catalog::usage::Sign;

impl Catalog {
    pub(super) fn send_away(
        &mut self,
        id: StoreId,
        since: UnixMs,
        stopped: bool,
    ) -> Result<(), CatalogError> {
        // The store may still be writing to the targets. Nothing is placed there while it is away,
        // and it asks to return only once its copies have stopped.
        while let Some(&replica) = self.store_mut(id)?.copies.keys().next() {
            self.end_copy(id, replica, None)?;
        }
        let store = need(self.stores.remove(&id), "a store is unknown")?;
        let Store { registration, draining, quarantines, .. } = store;
        for &medium in &registration.segments {
            let segment = need(self.segments.remove(&medium), "a segment is unknown")?;
            Sign::Minus.shift(&mut self.memory_bytes, segment.space.capacity());
            self.away_segments.insert(medium, segment);
        }
        for medium in &registration.disks {
            need(self.disks.get_mut(medium), "a disk is unknown")?.present = false;
        }
        self.topology += 1;
        let away =
            AwayStore { registration, draining, quarantines, since, stopped, replaced: false };
        self.away_stores.insert(id, away);
        Ok(())
    }

    pub(super) fn mark_replaced(&mut self, id: StoreId) -> Result<(), CatalogError> {
        need(self.away_stores.get_mut(&id), "a store is unknown").map(|it| it.replaced = true)
    }

    pub(super) fn take_back(
        &mut self,
        from: StoreId,
        registration: Arc<Registration>,
    ) -> Result<(), CatalogError> {
        let old = need(self.away_stores.get_mut(&from), "a store returns that was not away")?;
        let mut quarantines = std::mem::take(&mut old.quarantines);
        // A restart ends a drain, as it does for a store with fresh memory.
        let draining =
            old.draining && old.registration.offer.incarnation == registration.offer.incarnation;
        let kept: Vec<(MediumId, Segment)> = (registration.segments.iter())
            .filter(|medium| old.registration.segments.contains(medium))
            .filter_map(|medium| self.away_segments.remove_entry(medium))
            .collect();
        self.forget_away(from)?;

        // The quarantines come back with the memory: only the store's fence lifts them.
        quarantines.retain(|_, extents| {
            extents.retain(|(medium, _)| kept.iter().any(|(kept, _)| kept == medium));
            !extents.is_empty()
        });
        let id = registration.store;
        self.add_store(registration)?;
        for (medium, old) in kept {
            let new = need(self.segments.get_mut(&medium), "a segment is unknown")?;
            require(new.space.capacity() == old.space.capacity(), "a segment changes its size")?;
            *new = Segment { store: id, region: new.region, ..old };
        }
        let store = self.store_mut(id)?;
        (store.quarantines, store.draining) = (quarantines, draining);
        Ok(())
    }

    /// Its replicas become orphans for garbage collection, so the cost does not depend on their
    /// number.
    pub(super) fn forget_away(&mut self, id: StoreId) -> Result<(), CatalogError> {
        let AwayStore { registration, .. } =
            need(self.away_stores.remove(&id), "a store is unknown")?;
        for medium in &registration.segments {
            self.orphans += self.away_segments.remove(medium).map_or(0, |it| it.usage.entries);
        }
        self.topology += 1;
        self.note_departure(&registration);
        Ok(())
    }

    /// Adds an away store from a snapshot. Its disks are left alone, since they may have been
    /// forgotten or have joined with another store.
    pub(super) fn restore_away(&mut self, away: AwayStore) -> Result<(), CatalogError> {
        let Registration { store, ref offer, ref segments, .. } = *away.registration;
        require(segments.len() == offer.segments.len() && !self.knows_store(store), CLASH)?;
        for (&medium, offer) in segments.iter().zip(&offer.segments) {
            require(!self.remembers_medium(medium), CLASH)?;
            self.away_segments.insert(medium, Segment::new(store, offer));
        }
        self.away_stores.insert(store, away);
        Ok(())
    }
}
