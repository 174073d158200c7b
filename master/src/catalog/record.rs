//! Log records. They hold the leader's decisions, never the requests that led to them.
//!
//! These types are a stored format, and the encoding is positional. A released struct or variant
//! never changes, and an enum gains variants only at its end. A new variant, here or in a type that
//! a record contains, needs a new cluster version in [`Record::min_version`].

use std::num::NonZeroU64;
use std::sync::Arc;

use kvmesh_protocol::wire::SHARD;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::teams::{Credential, PrefixSettings};
use super::types::{
    Absence, ClusterId, CopyPath, Edited, Extent, Key, MediumId, Pin, ReplicaId, Shortage, StoreId,
    StoreOffer, UnixMs, WriterId,
};
use super::version::ClusterVersion;
use crate::eviction::{NamespaceId, Slot};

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

/// An object whose space is reserved and whose put has not committed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PendingObject {
    pub key: Key,
    pub size: u64,
    /// The hashes of its parent's key and of its group, for the evictor.
    pub parent: Option<u64>,
    pub group: Option<u64>,
    pub replicas: ReplicaList,
}

/// The decision on one object of a put.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Item {
    Granted(PendingObject),
    AlreadyStored,
    BeingWritten,
    Refused(Shortage),
    /// Granted, for packed bf16 whose value has this size.
    Packed(PendingObject, NonZeroU64),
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
    pub fn pending(&self) -> Option<&PendingObject> {
        match self {
            Self::Granted(pending) | Self::Packed(pending, _) => Some(pending),
            _ => None,
        }
    }

    pub fn packed_from(&self) -> Option<NonZeroU64> {
        match self {
            Self::Packed(_, value_size) => Some(*value_size),
            _ => None,
        }
    }
}

impl Reservation {
    pub fn pending_objects(&self) -> impl Iterator<Item = &PendingObject> {
        self.items.iter().filter_map(Item::pending)
    }
}

/// What became of one item of a reservation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CommitOutcome {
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

/// A store's offer, with the medium id given to each of its segments and disks.
#[derive(Debug, Serialize, Deserialize)]
pub struct Registration {
    pub store: StoreId,
    pub offer: StoreOffer,
    pub segments: Vec<MediumId>,
    pub disks: Vec<MediumId>,
}

/// A copy that a store is making. It keeps the whole order even if the source is dropped, because
/// only the store's report proves that nothing writes to the target any more.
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
    /// Gives the cluster its id. In a snapshot, `version` is the current cluster version.
    Founded {
        cluster: ClusterId,
        version: ClusterVersion,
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
        outcomes: Vec<CommitOutcome>,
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
    StoreJoined(Arc<Registration>),
    StoreDraining(StoreId),
    /// Its segments, quarantines and copies are gone, and its disks are away. It may have been
    /// away itself.
    StoreGone(StoreId),
    /// The incarnation of a store that is gone may not join again.
    StoreBanned(StoreId),
    DiskForgotten(MediumId),
    /// Frees the writer's quarantine on that store.
    Fenced(StoreId, WriterId),
    CopyStarted(StoreId, Box<CopyJob>),
    /// If `kept`, the target becomes a replica of its object; otherwise it is freed. `checksum`
    /// applies to a replica on disk.
    CopyEnded {
        store: StoreId,
        replica: ReplicaId,
        kept: bool,
        checksum: u64,
    },
    /// Every member supports this cluster version, so its records may follow.
    VersionRaised(ClusterVersion),
    /// Its copies end. Its segments keep their replicas, reservations and quarantines, but are
    /// neither read nor written.
    StoreAway {
        store: StoreId,
        since: UnixMs,
        /// It said that it was stopping, and did not just fall silent.
        stopped: bool,
    },
    /// A store that was away joins under a new id. The segments whose medium ids `registration`
    /// repeats come back as they are, and its other old ones are gone.
    StoreReturned {
        from: StoreId,
        registration: Arc<Registration>,
    },
    StoreUndrained(StoreId),
    /// A new store has joined on the host of this one, which is away and may still return.
    StoreReplaced(StoreId),
    /// Adds, changes or, with `None`, forgets the credential with this id.
    CredentialSet(u64, Option<Box<Credential>>),
    PrefixSet(String, PrefixSettings),
    /// The epoch was opened with a credential for this prefix.
    EpochOwned(WriterId, Arc<str>),
}

impl Record {
    /// The first cluster version at which this record may be logged. The catalog refuses it below
    /// that, on the leader too. Keep the match exhaustive, so that a new record must name its own.
    pub fn min_version(&self) -> ClusterVersion {
        match self {
            Self::Reserved { reservation, .. }
                if reservation.items.iter().any(|item| item.packed_from().is_some()) =>
            {
                ClusterVersion::PACKED_OBJECTS
            }
            Self::Founded { .. }
            | Self::EpochOpened(_)
            | Self::Settled(..)
            | Self::EpochEnded(_)
            | Self::EpochForgotten(_)
            | Self::Reserved { .. }
            | Self::Committed { .. }
            | Self::Answered { .. }
            | Self::Dropped(..)
            | Self::ReplicaDropped(..)
            | Self::Pinned(..)
            | Self::Expiring(..)
            | Self::NamespaceOpened(..)
            | Self::QuotaSet(..)
            | Self::Cleared { .. }
            | Self::NamespaceClosed(_)
            | Self::StoreJoined(_)
            | Self::StoreDraining(_)
            | Self::StoreGone(_)
            | Self::StoreBanned(_)
            | Self::DiskForgotten(_)
            | Self::Fenced(..)
            | Self::CopyStarted(..)
            | Self::CopyEnded { .. } => ClusterVersion::FIRST,
            Self::VersionRaised(_) => ClusterVersion(2),
            Self::StoreAway { .. }
            | Self::StoreReturned { .. }
            | Self::StoreUndrained(_)
            | Self::StoreReplaced(_) => ClusterVersion::AWAY_STORES,
            Self::CredentialSet(..) | Self::PrefixSet(..) | Self::EpochOwned(..) => {
                ClusterVersion::TEAMS
            }
        }
    }
}
