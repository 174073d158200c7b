//! The ways in which a master says no.

use std::fmt;

use kvmesh_wire::Size;
use serde::{Deserialize, Serialize};

/// Why a whole request was refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// Sending it again will not help. The text names the cause and the remedy.
    #[error("{0}")]
    Invalid(String),
    /// The master is past a limit of rate or size for now.
    #[error("{0}")]
    Busy(String),
    /// The epoch has ended, or is another cluster's. The writer opens a new one.
    #[error("the writer's epoch has ended")]
    EpochEnded,
    /// The store was lost, or joined another cluster. It rejoins with fresh memory.
    #[error("the master does not know this store")]
    UnknownStore,
    /// An operator removed the store. It stops.
    #[error("this store was removed from the cluster")]
    StoreRemoved,
    /// The caller's credential does not allow it. The text says what was denied.
    #[error("{0}")]
    Denied(String),
}

/// The space that eviction may not take, and so the only space that can refuse a put.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Occupied {
    /// Under hard pins.
    pub pinned_bytes: u64,
    /// Held by lookups.
    pub held_bytes: u64,
    /// Reserved by puts in progress.
    pub reserved_bytes: u64,
    /// Waiting for a silent writer to be fenced.
    pub quarantined_bytes: u64,
}

impl fmt::Display for Occupied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} pinned, {} held by lookups, {} reserved by puts in progress and {} quarantined",
            Size(self.pinned_bytes),
            Size(self.held_bytes),
            Size(self.reserved_bytes),
            Size(self.quarantined_bytes)
        )
    }
}

/// Why one object got no space.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Shortage {
    /// It would fit if the space in use were released. Waiting may help.
    #[error("no space can be freed: {0}; retry later, release or unpin objects, or add a store")]
    Occupied(Occupied),
    /// Too few stores take writes. Waiting helps only if one joins or recovers.
    #[error(
        "{wanted} replica(s) need as many stores and {available} can take writes; start one with \
         `kvmesh store` (and --team, if the namespace has dedicated stores), or ask for fewer \
         replicas"
    )]
    Stores {
        /// The replicas asked for.
        wanted: u8,
        /// The stores that are up and reachable.
        available: u32,
    },
    /// It would not fit into empty segments.
    #[error(
        "the value has {size} bytes and the largest that the stores can hold has {largest}; split \
         it, lend more with --memory, or pass --numa=false to stores that have several NUMA nodes"
    )]
    TooLarge {
        /// The object's size.
        size: u64,
        /// The largest object that could have the replicas asked for.
        largest: u64,
    },
    /// It is larger than its namespace's whole quota.
    #[error(
        "the value needs {size} bytes and its namespace's quota is {quota}; raise it with \
         `kvmesh namespace quota`"
    )]
    Quota {
        /// The bytes that it would count for.
        size: u64,
        /// The quota.
        quota: u64,
    },
}
