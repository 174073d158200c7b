//! The memory that a store lends, for as long as the cluster remembers its contents.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kvmesh_protocol::wire::{Epoch, Incarnation, RegionId};
use kvmesh_protocol::{
    Earlier, Extent, OwnExtents, Route, SegmentOffer, Tier, numa_label, pair_runs,
};
use kvmesh_transfer::{Batch, Cancel, Engine, MemoryDir, Piece, Region, numa};

use crate::layout::{self, Layout};
use crate::{StoreConfig, StoreError};

const PULL_STALL: Duration = Duration::from_secs(2);
const PULL_TIMEOUT: Duration = Duration::from_secs(600);

/// Once offered, it can only return with its contents. It is never offered as empty again, because
/// a writer from before may still have it mapped.
pub(crate) struct Segments {
    /// Those of host memory come first.
    regions: Vec<(Tier, Region)>,
    /// The NUMA node of each host segment, or none if they are not bound.
    nodes: Vec<u32>,
    /// Where the host memory outlives this process.
    directory: Option<MemoryDir>,
    /// The earlier processes that had the host memory, for one segment after the other.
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
        let (regions, nodes, earlier_runs) = Default::default();
        let mut segments = Self { regions, nodes, directory, earlier_runs };
        if config.memory > 0 && !segments.take_over(engine, config)? {
            segments.allocate_host(engine, config)?;
        }
        for (&device, &bytes) in config.gpus.iter().filter(|(_, bytes)| **bytes > 0) {
            let region = engine.allocate_gpu(device, bytes).map_err(StoreError::new)?;
            segments.regions.push((Tier::Gpu, region));
        }
        Ok(segments)
    }

    /// Returns whether there was memory to take over. It keeps its layout whatever the settings
    /// are now, since another would cost its contents.
    fn take_over(&mut self, engine: &Engine, config: &StoreConfig) -> Result<bool, StoreError> {
        let Some(directory) = &self.directory else { return Ok(false) };
        for kept in engine.take_over(directory, config.memory).map_err(StoreError::new)? {
            self.regions.push((Tier::Dram, kept.region));
            self.nodes.extend(kept.node);
            self.earlier_runs.extend(kept.earlier_runs);
        }
        let wanted = layout::choose_nodes(&numa::nodes(None), config.memory, config.numa);
        let wanted: Vec<_> = wanted.unwrap_or_default().iter().map(|node| node.id).collect();
        if !self.regions.is_empty() && wanted != self.nodes {
            tracing::warn!(
                kept = ?self.nodes,
                ?wanted,
                "the kept memory stays on other NUMA nodes than new memory would be bound to; to \
                 change that, drain and stop the store, and empty its --memory-dir"
            );
        }
        Ok(!self.regions.is_empty())
    }

    fn allocate_host(&mut self, engine: &Engine, config: &StoreConfig) -> Result<(), StoreError> {
        let nodes = numa::nodes(self.directory.as_ref());
        let cause = match layout::plan(&nodes, config.memory, config.numa)? {
            Layout::Unbound => return self.add_host(engine, None, config.memory),
            Layout::NoRoom(cause) => cause,
            Layout::Bound(shares) => {
                let add = |&(node, bytes): &_| self.add_host(engine, Some(node), bytes);
                let Err(cause) = shares.iter().try_for_each(add) else { return Ok(()) };
                self.directory.iter().try_for_each(MemoryDir::discard).map_err(StoreError::new)?;
                self.regions.clear();
                self.nodes.clear();
                cause
            }
        };
        if config.numa == Some(true) {
            return Err(cause);
        }
        self.add_host(engine, None, config.memory)?;
        tracing::warn!(
            "lending one segment that is bound to no NUMA node, so transfers may cross sockets \
             (--numa=false accepts that): {cause}"
        );
        Ok(())
    }

    fn add_host(
        &mut self,
        engine: &Engine,
        node: Option<u32>,
        bytes: u64,
    ) -> Result<(), StoreError> {
        let region = match &self.directory {
            Some(directory) => engine.allocate_in(directory, node, bytes),
            None => engine.allocate_on(node, bytes),
        };
        self.regions.push((Tier::Dram, region.map_err(StoreError::new)?));
        self.nodes.extend(node);
        Ok(())
    }

    /// The operator's labels, and the one that tells the leader where the segments lie.
    pub fn labels(&self, config: &StoreConfig) -> BTreeMap<String, String> {
        let mut labels = config.labels.clone();
        numa_label::set(&mut labels, &self.nodes);
        labels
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
