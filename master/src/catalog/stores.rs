//! Stores and their media: segments of memory, and disks.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::free_space::FreeSpace;
use super::record::{CopyJob, Registration};
use super::types::{
    DiskId, Extent, Incarnation, MediumId, RegionId, ReplicaId, SegmentOffer, StoreId, Tier,
    UnixMs, WriterId,
};
use super::usage::Usage;
use crate::eviction::Slot;

/// Disks allocate in blocks of this size. Changing it would change what existing logs mean.
const DISK_BLOCK_BYTES: u64 = 4096;
const _: () = assert!(DISK_BLOCK_BYTES == kvmesh_protocol::DISK_BLOCK_BYTES);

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
    /// The objects that have no other replica, and their sizes added up.
    pub sole_objects: u64,
    pub sole_bytes: u64,
}

impl Segment {
    pub fn new(store: StoreId, &SegmentOffer { region, tier, bytes }: &SegmentOffer) -> Self {
        let (space, usage) = (FreeSpace::new(bytes), Usage::default());
        Self { store, region, tier, space, usage, sole_objects: 0, sole_bytes: 0 }
    }

    /// The free bytes that evicting everything evictable would leave.
    pub fn max_free(&self) -> u64 {
        self.space.capacity() - self.usage.unevictable()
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

/// Extents that an ended epoch may still write to.
pub type Quarantines = BTreeMap<WriterId, Vec<(MediumId, Extent)>>;

pub struct Store {
    pub registration: Arc<Registration>,
    pub draining: bool,
    pub quarantines: Quarantines,
    /// By the id of the replica that each makes.
    pub copies: BTreeMap<ReplicaId, CopyJob>,
    pub demotions: CopyLoad,
    pub promotions: CopyLoad,
}

/// A store that is silent or stopped, and may return with its memory.
pub struct AwayStore {
    pub registration: Arc<Registration>,
    pub draining: bool,
    pub quarantines: Quarantines,
    pub since: UnixMs,
    /// It said that it was stopping, and did not just fall silent.
    pub stopped: bool,
    /// A new store has joined on its host, so it is no longer missed.
    pub replaced: bool,
}

/// What is remembered of a store that left, to recognise its delayed joins and polls.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Departed {
    pub store: StoreId,
    pub incarnation: Incarnation,
    pub first_region: Option<RegionId>,
    pub banned: bool,
}

/// Copies in progress.
#[derive(Clone, Copy, Debug, Default)]
pub struct CopyLoad {
    pub copies: u64,
    pub bytes: u64,
}
