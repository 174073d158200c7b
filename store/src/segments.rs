//! The memory that a store lends, for as long as the cluster remembers its contents.

use std::time::{Duration, Instant};

use kvmesh_protocol::wire::{Epoch, Incarnation, RegionId};
use kvmesh_protocol::{Earlier, Extent, OwnExtents, Route, SegmentOffer, Tier, pair_runs};
use kvmesh_transfer::{Batch, Cancel, Engine, MemoryDir, Piece, Region};

use crate::{StoreConfig, StoreError};

const PULL_STALL: Duration = Duration::from_secs(2);
const PULL_TIMEOUT: Duration = Duration::from_secs(600);

/// Once offered, it can only return with its contents. It is never offered as empty again, because
/// a writer from before may still have it mapped.
pub(crate) struct Segments {
    regions: Vec<(Tier, Region)>,
    /// Where the host memory outlives this process.
    directory: Option<MemoryDir>,
    /// The earlier processes that had the host memory.
    earlier_runs: Vec<(Incarnation, RegionId)>,
}

impl Segments {
    /// Sets the memory aside, or takes over what an earlier store left in the memory directory.
    pub fn allocate(engine: &Engine, config: &StoreConfig) -> Result<Self, StoreError> {
        let directory = config.memory_dir.as_deref().map(MemoryDir::open).transpose();
        Self::allocate_in(engine, config, directory.map_err(StoreError::new)?)
    }

    /// The same, in a directory that is already locked.
    pub fn allocate_in(
        engine: &Engine,
        config: &StoreConfig,
        directory: Option<MemoryDir>,
    ) -> Result<Self, StoreError> {
        let (mut regions, mut earlier_runs) = (Vec::new(), Vec::new());
        if let Some(directory) = &directory {
            let (region, earlier) =
                engine.allocate_in(directory, config.memory).map_err(StoreError::new)?;
            regions.push((Tier::Dram, region));
            earlier_runs = earlier;
        } else if config.memory > 0 {
            regions.push((Tier::Dram, engine.allocate(config.memory).map_err(StoreError::new)?));
        }
        for (&device, &bytes) in config.gpus.iter().filter(|(_, bytes)| **bytes > 0) {
            regions.push((Tier::Gpu, engine.allocate_gpu(device, bytes).map_err(StoreError::new)?));
        }
        Ok(Self { regions, directory, earlier_runs })
    }

    pub fn directory(&self) -> Option<MemoryDir> {
        self.directory.clone()
    }

    /// Who had the memory before this process, if anybody did.
    pub fn inherited(&self) -> Option<Earlier> {
        (!self.earlier_runs.is_empty()).then(|| Earlier::Runs(self.earlier_runs.clone()))
    }

    /// Whether no writer that an earlier process admitted can still write under `epoch`.
    pub fn is_fenced_from_earlier_runs(&self, epoch: Epoch) -> bool {
        self.regions.iter().all(|(_, region)| region.is_fenced_from_earlier_runs(epoch))
    }

    pub fn offers(&self) -> Vec<SegmentOffer> {
        let offer = |(tier, region): &(Tier, Region)| SegmentOffer {
            region: region.id(),
            tier: *tier,
            bytes: region.length(),
        };
        self.regions.iter().map(offer).collect()
    }

    pub fn region(&self, id: RegionId) -> Result<&Region, StoreError> {
        let mut regions = self.regions.iter().map(|(_, region)| region);
        regions.find(|region| region.id() == id).ok_or_else(|| StoreError::new("no such segment"))
    }

    /// Copies `size` bytes from another store's extents into our own.
    pub fn pull(
        &self,
        engine: &Engine,
        size: u64,
        (route, from): (&Route, &[Extent]),
        to: &OwnExtents,
        cancel: &Cancel,
    ) -> Result<(), StoreError> {
        let pieces: Vec<_> =
            pair_runs(Extent::runs(&to.extents, 0..size), Extent::runs(from, 0..size))
                .map(|(local, remote, length)| Piece { local, remote, length })
                .collect();
        if pieces.iter().map(|piece| piece.length).sum::<u64>() != size {
            return Err(StoreError::new("the extents are shorter than the object"));
        }
        let mut batch = Batch::read(route.region, &pieces, Instant::now() + PULL_TIMEOUT);
        (batch.stall, batch.cancel) = (Some(PULL_STALL), Some(cancel));
        let peer = engine.peer(&route.address, Some(route.incarnation));
        peer.transfer_region(self.region(to.region)?, &batch).map(drop).map_err(StoreError::new)
    }
}
