//! Names that a master issues, or that callers issue under an epoch.

use std::fmt;

use kvmesh_wire::{Epoch, Incarnation};
use serde::{Deserialize, Serialize};

/// The namespace of callers that name none.
pub const DEFAULT_NAMESPACE: &str = "default";

/// A member of the Raft group. Never 0.
pub type MasterId = u64;

/// Names a store from its join until it is lost. A store that rejoins gets a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StoreId(pub u64);

/// A disk's lasting identity, minted when it is formatted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DiskId(pub u128);

/// One copy of one object. A cluster never issues an id twice, and never moves the bytes behind
/// one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ReplicaId {
    /// The shard that issued it.
    pub shard: u16,
    /// The Raft term that issued it.
    pub term: u32,
    /// Its number, unique within that term.
    pub serial: u64,
}

impl fmt::Display for ReplicaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.shard, self.term, self.serial)
    }
}

/// Names a write, so that sending it again changes nothing and gets the same answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WriteId {
    /// The writer's epoch.
    pub epoch: Epoch,
    /// Counts the writes of that epoch.
    pub sequence: u64,
    /// The writer is done with every lower sequence: it wants no answer to them, and no byte of
    /// theirs can still land. The master forgets their answers, frees what they still reserve and
    /// refuses their late duplicates.
    pub settled_below: u64,
}

/// Names a hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HoldId {
    /// The client that took it.
    pub client: Incarnation,
    /// Counts that client's holds.
    pub serial: u64,
}
