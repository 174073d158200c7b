//! What stores and the leader say to each other.
//!
//! A store has one [`Poll`] open at all times, and it is the store's heartbeat. Orders are not
//! acknowledged. Each poll lists those in progress, and the leader sends the outstanding ones that
//! it does not list, so a new leader or a lost reply needs no special handling.
//!
//! A store repeats its reports until a poll that carried them is
//! answered, and acts only on the answer to its latest poll. So it never sees an order again after
//! the leader has closed it.

use std::collections::BTreeMap;

use kvmesh_wire::{Added, Address, ClusterId, Epoch, Incarnation, RegionId, Tag};
use serde::{Deserialize, Serialize};

use crate::{DiskId, Extents, ReplicaId, Route, StoreId, Tier};

/// Memory that a store lends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SegmentOffer {
    /// Its region in the store's transfer engine.
    pub region: RegionId,
    /// Host or GPU memory.
    pub tier: Tier,
    /// Its size.
    pub bytes: u64,
}

/// The unit in which disks hold objects: each takes its size rounded up to a multiple of this.
pub const DISK_BLOCK_BYTES: u64 = 4096;

/// A disk that a store lends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskOffer {
    /// Its lasting id.
    pub id: DiskId,
    /// Its size.
    pub bytes: u64,
}

/// A disk that fails to write.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskFault {
    /// The disk.
    pub disk: DiskId,
    /// Its directory.
    pub path: String,
    /// The latest error.
    pub cause: String,
}

/// Asks to become a store. Answered by [`Joined`], once the leader has reached `address`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Join {
    /// Where its transfer engine listens.
    pub address: Address,
    /// That engine's incarnation. With the segments' regions it identifies a repeated join.
    pub incarnation: Incarnation,
    /// Its failure domain.
    pub host: String,
    /// Wider failure domains (`rack`, `zone`) and whatever else the operator set.
    pub labels: BTreeMap<String, String>,
    /// Its memory, none of which was offered before, except in a [`Return`].
    pub segments: Vec<SegmentOffer>,
    /// Its disks.
    pub disks: Vec<DiskOffer>,
}

/// Asks to become a store again, with memory that still has its contents. Answered by [`Joined`]
/// with a new id, or refused as an unknown store if the catalog has forgotten that memory.
///
/// The store vouches that no copy which it was ordered to make earlier can still write to the
/// memory, and that its fences cover the writers of every earlier run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Return {
    /// What it lends now.
    pub join: Join,
    /// When the memory was last in the cluster.
    pub from: Earlier,
}

/// The registration that a [`Return`] continues.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Earlier {
    /// This process had it, and still has all its segments.
    Joined(Joined),
    /// An earlier process had it, and the segments of host memory, which come first, outlived that
    /// process. These are the incarnations that may have offered them, each with the region that it
    /// used: all those for one segment, and then those for the next.
    Runs(Vec<(Incarnation, RegionId)>),
}

/// A store's identity in the cluster that it has joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Joined {
    /// The cluster that it joined.
    pub cluster: ClusterId,
    /// Its id there.
    pub store: StoreId,
}

/// Extents in one of the ordered store's own segments.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OwnExtents {
    /// The segment.
    pub region: RegionId,
    /// The bytes.
    pub extents: Extents,
}

/// Where a copy comes from and where it goes. The ordered store is its only writer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CopyPath {
    /// From another store's memory: repair and drain.
    Pull {
        /// The source's segment.
        route: Route,
        /// The source's bytes.
        from: Extents,
        /// The new replica's place.
        to: OwnExtents,
    },
    /// From memory to a disk.
    Demote {
        /// The source's place.
        from: OwnExtents,
        /// The disk, which chooses its own layout.
        to: DiskId,
    },
    /// From a disk to memory.
    Promote {
        /// The disk.
        disk: DiskId,
        /// The replica on it.
        from: ReplicaId,
        /// What its bytes must hash to.
        checksum: u64,
        /// The new replica's place.
        to: OwnExtents,
    },
}

/// Makes a new replica of an object. It counts only if its source still exists when reported.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyOrder {
    /// The new replica, which also names the order.
    pub replica: ReplicaId,
    /// The object's size.
    pub size: u64,
    /// Its source and destination.
    pub path: CopyPath,
}

/// Something that the leader wants of a store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    /// Refuse this epoch, and report when nothing of it can land any more.
    Fence(Epoch),
    /// Make a replica.
    Copy(CopyOrder),
    /// Forget replicas on a disk, before the orders that follow. Not reported: one that is missed
    /// is found again through [`CheckDisk`].
    Discard(DiskId, Vec<ReplicaId>),
}

/// Names an order that a store is working on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OrderId {
    /// An [`Order::Fence`].
    Fence(Epoch),
    /// An [`Order::Copy`].
    Copy(ReplicaId),
}

/// How a copy ended. In every case the store has stopped writing to the destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Copied {
    /// It landed in memory.
    InMemory,
    /// It landed on disk, with this checksum.
    OnDisk(u64),
    /// It failed, and may work later.
    Failed,
    /// Its source on disk is missing or damaged, and is to be dropped.
    SourceDamaged,
}

/// The end of an order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    /// Nothing written under this epoch can land any more.
    Fenced(Epoch),
    /// A copy ended.
    Copied(ReplicaId, Copied),
}

impl Report {
    /// The order that it ends.
    pub fn order(&self) -> OrderId {
        match *self {
            Self::Fenced(epoch) => OrderId::Fence(epoch),
            Self::Copied(replica, _) => OrderId::Copy(replica),
        }
    }
}

/// Asks for orders. With reports it is answered as soon as they are replicated; without, when there
/// is an order, or else after at most [`Poll::LONGEST_WAIT`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Poll {
    /// The store that asks.
    pub member: Joined,
    /// Orders in progress.
    pub working: Vec<OrderId>,
    /// Orders that ended.
    pub reports: Vec<Report>,
    /// Its disks that fail to write, if any do.
    pub disk_faults: Added<Vec<DiskFault>, { Tag::DiskFaults as u16 }>,
}

impl Poll {
    /// The longest that a leader keeps a poll unanswered.
    pub const LONGEST_WAIT: std::time::Duration = std::time::Duration::from_millis(250);
}

/// Asks which of a disk's replicas the catalog still has, or is still waiting for. Answered with
/// one flag each, under a ReadIndex round and once all that it saw is replicated.
///
/// The catalog keeps a disk's replicas while its store is away, so that removals and replacements
/// reach them. A store asks after joining and when a disk is fuller than the leader thinks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckDisk {
    /// The store that asks.
    pub member: Joined,
    /// The disk.
    pub disk: DiskId,
    /// Some of its replicas.
    pub replicas: Vec<ReplicaId>,
}
