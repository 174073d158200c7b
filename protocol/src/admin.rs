//! What operators ask of the leader. Each is answered once it is replicated, and may be repeated.

use kvmesh_wire::Address;
use serde::{Deserialize, Serialize};

use crate::{MasterId, StoreId, WriteId};

/// A change to the Raft group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemberChange {
    /// Adds a learner, which the leader promotes when it has caught up.
    Add(Member),
    /// Removes a member. A leader hands over first.
    Remove(MasterId),
    /// Makes this voter the leader.
    Transfer(MasterId),
}

/// A master in the Raft group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Its id.
    pub id: MasterId,
    /// Where it listens.
    pub address: Address,
}

/// A way to take a store out of the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StoreChange {
    /// It takes no more writes, and its replicas move to the others.
    Drain(StoreId),
    /// It is lost now, with its disks, and may not rejoin until it is restarted.
    Remove(StoreId),
    /// It takes writes again, and keeps the replicas that a drain has not moved yet.
    Undrain(StoreId),
}

/// A change to a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NamespaceChange {
    /// Removes all its objects in one step. Answered with their number.
    Clear(WriteId),
    /// Sets or lifts its limit in bytes.
    Quota(Option<u64>),
}
