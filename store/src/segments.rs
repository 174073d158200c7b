//! The memory that a store lends from one join until the next.

use std::time::{Duration, Instant};

use kvmesh_protocol::wire::RegionId;
use kvmesh_protocol::{Extent, OwnExtents, Route, SegmentOffer, Tier, pair_runs};
use kvmesh_transfer::{Batch, Engine, Piece, Region};

use crate::{StoreConfig, StoreError};

const PULL_STALL: Duration = Duration::from_secs(2);
const PULL_TIMEOUT: Duration = Duration::from_secs(600);

/// Never offered twice: a writer from before a rejoin may still have the old memory mapped.
pub(crate) struct Segments(Vec<(Tier, Region)>);

impl Segments {
    pub fn allocate(engine: &Engine, config: &StoreConfig) -> Result<Self, StoreError> {
        let mut regions = Vec::new();
        if config.memory > 0 {
            regions.push((Tier::Dram, engine.allocate(config.memory).map_err(StoreError::new)?));
        }
        for (&device, &bytes) in config.gpus.iter().filter(|(_, bytes)| **bytes > 0) {
            regions.push((Tier::Gpu, engine.allocate_gpu(device, bytes).map_err(StoreError::new)?));
        }
        Ok(Self(regions))
    }

    pub fn offers(&self) -> Vec<SegmentOffer> {
        let offer = |(tier, region): &(Tier, Region)| SegmentOffer {
            region: region.id(),
            tier: *tier,
            bytes: region.length(),
        };
        self.0.iter().map(offer).collect()
    }

    pub fn region(&self, id: RegionId) -> Result<&Region, StoreError> {
        let mut regions = self.0.iter().map(|(_, region)| region);
        regions.find(|region| region.id() == id).ok_or_else(|| StoreError::new("no such segment"))
    }

    /// Copies `size` bytes from another store's extents into our own.
    pub fn pull(
        &self,
        engine: &Engine,
        size: u64,
        (route, from): (&Route, &[Extent]),
        to: &OwnExtents,
    ) -> Result<(), StoreError> {
        let pieces: Vec<_> =
            pair_runs(Extent::runs(&to.extents, 0..size), Extent::runs(from, 0..size))
                .map(|(local, remote, length)| Piece { local, remote, length })
                .collect();
        if pieces.iter().map(|piece| piece.length).sum::<u64>() != size {
            return Err(StoreError::new("the extents are shorter than the object"));
        }
        let mut batch = Batch::read(route.region, &pieces, Instant::now() + PULL_TIMEOUT);
        batch.stall = Some(PULL_STALL);
        let peer = engine.peer(&route.address, Some(route.incarnation));
        peer.transfer_region(self.region(to.region)?, &batch).map(drop).map_err(StoreError::new)
    }
}
