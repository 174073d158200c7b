//! Where bytes lie.

use std::fmt;

use kvmesh_wire::{Address, Incarnation, RegionId};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{ReplicaId, StoreId};

/// The kind of medium that holds a replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Tier {
    /// Host memory.
    Dram,
    /// GPU memory.
    Gpu,
    /// A disk.
    Disk,
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Dram => "dram",
            Self::Gpu => "gpu",
            Self::Disk => "disk",
        })
    }
}

/// A run of bytes in a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// Where it starts, from the start of the segment.
    pub offset: u64,
    /// How many bytes it has.
    pub length: u64,
}

/// A replica's extents in the object's order. The last may reach past the object's end.
pub type Extents = SmallVec<[Extent; 1]>;

/// How to reach one segment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    /// The store that lends it.
    pub store: StoreId,
    /// Where that store's transfer engine listens.
    pub address: Address,
    /// Who must answer there.
    pub incarnation: Incarnation,
    /// The segment's region in that engine.
    pub region: RegionId,
    /// The store's failure domain.
    pub host: String,
    /// Host or GPU memory.
    pub tier: Tier,
    /// The store is silent or others have failed to reach it, so other replicas come first.
    pub doubtful: bool,
}

/// One replica in memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// Its id.
    pub replica: ReplicaId,
    /// Its segment, as an index into the routes of the same message.
    pub route: u32,
    /// Its bytes. An empty object has none.
    pub extents: Extents,
}

/// The replicas of one object.
pub type Placements = SmallVec<[Placement; 1]>;
