//! The identifiers and values that log records and snapshots contain.
//!
//! Many have a namesake in `kvmesh_protocol`. They are separate so that a message or an API type
//! can change without changing what is stored; the leader converts between the two. The rules in
//! [`record`](super::record) apply here too.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};

use kvmesh_protocol::wire;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use smallvec::SmallVec;

pub use crate::eviction::Pin;

/// A segment or a disk. The two share one sequence of numbers, none of which is issued twice.
pub type MediumId = NonZeroU32;

/// Milliseconds since 1970.
pub type UnixMs = NonZeroU64;

macro_rules! identifiers {
    ($($(#[$doc:meta])* $name:ident $fields:tt;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $name $fields;
    )*};
}

identifiers! {
    /// A cluster's UUID.
    ClusterId(#[serde(with = "serde_bytes")] pub [u8; 16]);
    /// The UUID of one run of a store's process.
    Incarnation(#[serde(with = "serde_bytes")] pub [u8; 16]);
    /// One registration of a store. A store that joins again gets a new id.
    StoreId(pub u64);
    /// A disk's permanent id.
    DiskId(pub u128);
    /// A segment's region in its store's transfer engine.
    RegionId(pub u64);
}

/// One copy of one object. No id is issued twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ReplicaId {
    pub shard: u16,
    pub term: u32,
    pub serial: u64,
}

/// A writer's epoch, without the cluster id and shard that the log implies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WriterId {
    pub term: u64,
    pub serial: u64,
}

/// An object's key, stored as its length and bytes. The serving engines' keys fit inline.
#[derive(Clone, Debug)]
pub struct Key(SmallVec<[u8; 120]>);

impl Key {
    pub fn new(key: &[u8]) -> Self {
        Self(SmallVec::from_slice(key))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl Serialize for Key {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(Self::new)
    }
}

/// A network address, stored as the text `HOST:PORT`. It stays parsed in memory, because most
/// answers contain one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(pub wire::Address);

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map(Self).map_err(de::Error::custom)
    }
}

/// A contiguous range of bytes in a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    pub length: u64,
}

pub type Extents = SmallVec<[Extent; 1]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Tier {
    Dram,
    Gpu,
    Disk,
}

/// Why a key has no object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Absence {
    Unknown,
    BeingWritten,
    Evicted,
    Expired,
    Removed,
    Lost,
}

/// What an edit did to one key.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Edited {
    Done,
    Absent,
    Held,
}

/// The bytes that eviction may not free.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Occupied {
    pub pinned_bytes: u64,
    pub held_bytes: u64,
    pub reserved_bytes: u64,
    pub quarantined_bytes: u64,
}

/// Why an object of a put got no space.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Shortage {
    Occupied(Occupied),
    Stores { wanted: u8, available: u32 },
    TooLarge { size: u64, largest: u64 },
    Quota { size: u64, quota: u64 },
}

/// What a store said about itself when it joined.
#[derive(Debug, Serialize, Deserialize)]
pub struct StoreOffer {
    pub address: Address,
    pub incarnation: Incarnation,
    pub host: String,
    pub labels: BTreeMap<String, String>,
    pub segments: Vec<SegmentOffer>,
    pub disks: Vec<DiskOffer>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SegmentOffer {
    pub region: RegionId,
    pub tier: Tier,
    pub bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DiskOffer {
    pub id: DiskId,
    pub bytes: u64,
}

/// How to reach a segment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Route {
    pub store: StoreId,
    pub address: Address,
    pub incarnation: Incarnation,
    pub region: RegionId,
    pub host: String,
    pub tier: Tier,
    pub suspect: bool,
}

/// Extents in a segment of the store that makes a copy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OwnExtents {
    pub region: RegionId,
    pub extents: Extents,
}

/// The source and destination of a copy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CopyPath {
    /// From another store's memory, for repair or a drain.
    Pull { route: Route, from: Extents, to: OwnExtents },
    /// From memory to disk.
    Demote { from: OwnExtents, to: DiskId },
    /// From disk to memory.
    Promote { disk: DiskId, from: ReplicaId, checksum: u64, to: OwnExtents },
}

impl StoreOffer {
    /// The prefix that the store is dedicated to.
    pub fn team(&self) -> Option<&str> {
        kvmesh_protocol::team_of(&self.labels)
    }
}
