//! Replicas that stores make from other replicas: repair, drain and moves between tiers.

use super::{Catalog, Space};
use crate::catalog::error::{CatalogError, need, require};
use crate::catalog::free_space::footprint;
use crate::catalog::record::{CopyJob, Place};
use crate::catalog::types::{CopyPath, ReplicaId, StoreId};
use crate::catalog::usage::Sign;

impl Catalog {
    pub(super) fn start_copy(
        &mut self,
        store: StoreId,
        job: CopyJob,
        space: Space,
    ) -> Result<(), CatalogError> {
        self.begin_writing(&job.target, job.size, space)?;
        self.copy_sources.insert(job.source);
        self.tally_copy(store, &job, Sign::Plus)?;
        let known = self.store_mut(store)?.copies.insert(job.target.id(), job);
        require(known.is_none(), "a copy starts twice")
    }

    /// `kept` is the new replica's checksum, or `None` to free it.
    pub(super) fn end_copy(
        &mut self,
        store: StoreId,
        replica: ReplicaId,
        kept: Option<u64>,
    ) -> Result<(), CatalogError> {
        let mut job = need(self.store_mut(store)?.copies.remove(&replica), "a copy is unknown")?;
        self.copy_sources.remove(&job.source);
        self.tally_copy(store, &job, Sign::Minus)?;
        self.tally_reserved(job.target.medium, job.size, Sign::Minus);
        let Some(checksum) = kept else {
            self.release(&job.target, job.size);
            return Ok(());
        };
        let same = self.owner(job.slot, job.source).is_some_and(|object| object.size == job.size);
        require(same, "a copy outlives its source")?;
        if job.target.on_disk() {
            job.target.place = Place::Disk(checksum);
        }
        self.add_replica(job.slot, job.target)
    }

    fn tally_copy(
        &mut self,
        store: StoreId,
        job: &CopyJob,
        sign: Sign,
    ) -> Result<(), CatalogError> {
        let load = match job.path {
            CopyPath::Pull { .. } => &mut self.pulls,
            CopyPath::Demote { .. } => &mut self.store_mut(store)?.demotions,
            CopyPath::Promote { .. } => &mut self.store_mut(store)?.promotions,
        };
        sign.shift(&mut load.copies, 1);
        sign.shift(&mut load.bytes, footprint(job.size));
        Ok(())
    }
}
