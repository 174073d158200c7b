//! What the log holds: decisions, never requests.
//!
//! These types are a stored format. A released struct or variant never changes, and an enum gains
//! variants only at its end, which no leader writes before a higher cluster version is logged.

use std::num::{NonZeroU32, NonZeroU64};
use std::sync::Arc;

use kvmesh_protocol::wire::codec::{self, Format};
use kvmesh_protocol::wire::{ClusterId, SHARD};
use kvmesh_protocol::{
    Absence, CopyPath, Edited, Extent, Join, Key, Pin, ReplicaId, Shortage, StoreId,
};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::eviction::{NamespaceId, Slot};

/// A log entry is a list of records.
pub const ENTRY: Format = Format { name: "a log entry", version: 1 };

/// The set of records that this release knows.
pub const CLUSTER_VERSION: u16 = 1;

/// A segment or a disk. The two share one sequence of numbers, none of which is issued twice.
pub type MediumId = NonZeroU32;

/// Milliseconds since 1970.
pub type UnixMs = NonZeroU64;

/// An epoch of this cluster and shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WriterId {
    pub term: u64,
    pub serial: u64,
}

/// Where a replica lies in its medium.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    /// One extent at this offset, as long as the object's footprint.
    Run(u64),
    Runs(Box<[Extent]>),
    /// Wherever the disk put it, with this checksum.
    Disk(u64),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replica {
    pub term: u32,
    pub serial: u64,
    pub medium: MediumId,
    pub place: Place,
}

impl Replica {
    pub fn id(&self) -> ReplicaId {
        ReplicaId { shard: SHARD, term: self.term, serial: self.serial }
    }

    pub fn on_disk(&self) -> bool {
        matches!(self.place, Place::Disk(_))
    }
}

pub type ReplicaList = SmallVec<[Replica; 1]>;

/// An object that has space and is not visible yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Draft {
    pub key: Key,
    pub size: u64,
    /// Hashes that advise eviction.
    pub parent: Option<u64>,
    pub group: Option<u64>,
    pub replicas: ReplicaList,
}

/// The decision on one object of a put.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Item {
    Granted(Draft),
    AlreadyStored,
    BeingWritten,
    Refused(Shortage),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reservation {
    /// By name, because a clear may give the namespace a new id before the commit.
    pub namespace: String,
    pub replicas: u8,
    pub replace: bool,
    pub pin: Pin,
    pub time_to_live_ms: Option<u64>,
    pub items: Vec<Item>,
}

impl Item {
    pub fn draft(&self) -> Option<&Draft> {
        match self {
            Self::Granted(draft) => Some(draft),
            _ => None,
        }
    }
}

impl Reservation {
    pub fn drafts(&self) -> impl Iterator<Item = &Draft> {
        self.items.iter().filter_map(Item::draft)
    }
}

/// What became of one item of a reservation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// It is visible in this slot, which is vacant or has the key's previous object.
    Stored(Slot),
    Freed,
    Quarantined,
}

/// The answer to a finished write, kept for its retries.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Receipt {
    Committed(Arc<[bool]>),
    Edited(Arc<[Edited]>),
    Cleared(u64),
}

/// A store's membership, with a medium for each segment and disk that it offered.
#[derive(Debug, Serialize, Deserialize)]
pub struct Membership {
    pub store: StoreId,
    pub join: Join,
    pub segments: Vec<MediumId>,
    pub disks: Vec<MediumId>,
}

/// A replica that a store is making. It has its whole order, which must outlive its source: only
/// the store's report shows that nothing writes to the target any more.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CopyJob {
    pub slot: Slot,
    pub size: u64,
    pub source: ReplicaId,
    pub target: Replica,
    pub path: CopyPath,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Record {
    Founded {
        cluster: ClusterId,
        version: u16,
    },
    EpochOpened(WriterId),
    /// Frees the reservations, and forgets the receipts, below this sequence.
    Settled(WriterId, u64),
    /// Quarantines the writer's reservations. Its receipts stay.
    EpochEnded(WriterId),
    EpochForgotten(WriterId),
    Reserved {
        writer: WriterId,
        sequence: u64,
        reservation: Arc<Reservation>,
    },
    Committed {
        writer: WriterId,
        sequence: u64,
        expires: Option<UnixMs>,
        outcomes: Vec<Outcome>,
    },
    Answered {
        writer: WriterId,
        sequence: u64,
        receipt: Receipt,
    },
    Dropped(Slot, Absence),
    /// The object keeps at least one other replica.
    ReplicaDropped(Slot, MediumId),
    Pinned(Slot, Pin),
    Expiring(Slot, Option<UnixMs>),
    NamespaceOpened(NamespaceId, String),
    QuotaSet(NamespaceId, Option<u64>),
    /// The name, quota and reservations pass to `successor`. The objects stay behind, unreachable.
    Cleared {
        namespace: NamespaceId,
        successor: NamespaceId,
    },
    NamespaceClosed(NamespaceId),
    StoreJoined(Arc<Membership>),
    StoreDraining(StoreId),
    /// Its segments, quarantines and copies are gone, and its disks are away.
    StoreGone(StoreId),
    /// The incarnation of a store that is gone may not join again.
    StoreBanned(StoreId),
    DiskForgotten(MediumId),
    /// Frees the writer's quarantine on that store.
    Fenced(StoreId, WriterId),
    CopyStarted(StoreId, Box<CopyJob>),
    /// The target joins its object, or is freed. The checksum is that of a replica on disk.
    CopyEnded {
        store: StoreId,
        replica: ReplicaId,
        kept: bool,
        checksum: u64,
    },
}

/// A list that is encoded an element at a time, and decodes as a `Vec`.
#[derive(Default)]
pub struct Batch {
    count: u64,
    bytes: Vec<u8>,
}

impl Batch {
    /// The size at which a batch is worth sending.
    const FULL_BYTES: usize = 1 << 20;

    pub fn push(&mut self, element: &impl Serialize) {
        codec::encode_into(element, &mut self.bytes);
        self.count += 1;
    }

    pub fn len(&self) -> u64 {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() >= Self::FULL_BYTES
    }

    /// Empties the batch.
    pub fn take(&mut self, format: Format) -> Vec<u8> {
        let mut list = format.encode(&std::mem::take(&mut self.count));
        list.append(&mut self.bytes);
        list
    }
}
