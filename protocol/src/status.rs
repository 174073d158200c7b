//! The leader's view of the cluster.

use std::collections::BTreeMap;

use kvmesh_wire::{Added, Address, ClusterId, Tag};
use serde::{Deserialize, Serialize};

use crate::{BadLink, DiskFault, MasterId, StoreId, Tier};

/// A master's role in the Raft group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MasterRole {
    /// It serves requests.
    Leader,
    /// It votes.
    Follower,
    /// It is catching up, and has no vote yet.
    Learner,
    /// The leader has not heard from it lately.
    Unreachable,
}

/// One master.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MasterStatus {
    /// Its id.
    pub id: MasterId,
    /// Where it listens.
    pub address: Address,
    /// Its role.
    pub role: MasterRole,
    /// The last log entry that it is known to have.
    pub log_index: u64,
}

/// What the leader thinks of a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StoreState {
    /// It takes writes.
    Up,
    /// It is silent, or clients cannot reach it. It keeps its replicas and gets no new ones.
    Suspect,
    /// Its replicas are moving to others.
    Draining,
    /// It holds nothing any more, and can be stopped.
    Drained,
}

/// One medium of one store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TierUsage {
    /// The medium.
    pub tier: Tier,
    /// The bytes lent.
    pub capacity_bytes: u64,
    /// The bytes that are not free.
    pub used_bytes: u64,
}

/// One store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreStatus {
    /// Its id.
    pub id: StoreId,
    /// Where its transfer engine listens.
    pub address: Address,
    /// Its failure domain.
    pub host: String,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// Its state.
    pub state: StoreState,
    /// The host and GPU memory that it lends.
    pub capacity_bytes: u64,
    /// The part of that which is not free: replicas, reservations and quarantine.
    pub used_bytes: u64,
    /// The part reserved by writes in progress.
    pub reserved_bytes: u64,
    /// The part waiting for a fence.
    pub quarantined_bytes: u64,
    /// Its replicas.
    pub replicas: u64,
    /// Its usage by medium, disks included.
    pub tiers: Vec<TierUsage>,
    /// How long ago the leader heard from it.
    pub silent_ms: u64,
}

/// A store that is silent or stopped, and that no new store on its host has replaced.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AwayStoreStatus {
    /// The id that it had.
    pub id: StoreId,
    /// Where it listened.
    pub address: Address,
    /// Its failure domain.
    pub host: String,
    /// The replicas that are remembered in its memory.
    pub replicas: u64,
    /// How long ago the leader gave it up.
    pub away_ms: u64,
}

/// One namespace. Hits and misses count from the leader's takeover.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamespaceStatus {
    /// Its name.
    pub name: String,
    /// Its objects.
    pub objects: u64,
    /// What they count for against the quota.
    pub used_bytes: u64,
    /// Its quota.
    pub quota_bytes: Option<u64>,
    /// Keys asked for and found.
    pub hits: u64,
    /// Keys asked for and not found.
    pub misses: u64,
}

/// Bytes of objects that one transport carried. The leader adds them to the counters
/// `read_bytes_<transport>` and `written_bytes_<transport>`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// The transport's name: up to 16 lower-case letters and digits.
    pub transport: String,
    /// The bytes read from stores.
    pub read: u64,
    /// The bytes written to stores.
    pub written: u64,
}

/// The answer to a status request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// Every master answers, a store takes writes, and no store is suspect or away.
    pub healthy: bool,
    /// The cluster's id.
    pub cluster: ClusterId,
    /// The leader's Raft term.
    pub term: u64,
    /// Whether the log is on disk.
    pub durable: bool,
    /// The readable objects.
    pub objects: u64,
    /// Their sizes added up, each counted once.
    pub object_bytes: u64,
    /// The objects with fewer replicas than their puts asked for.
    pub under_replicated: u64,
    /// The masters, by id.
    pub masters: Vec<MasterStatus>,
    /// The stores, by id.
    pub stores: Vec<StoreStatus>,
    /// Totals since this leader took over, by name. A map, so that releases can add to it.
    pub counters: BTreeMap<String, u64>,
    /// The logged cluster version. A master that does not send it is at version 1.
    pub cluster_version: Added<u16, { Tag::ClusterVersion as u16 }>,
    /// The bad links that clients have reported, if there are any.
    pub bad_links: Added<Vec<BadLink>, { Tag::BadLinks as u16 }>,
    /// Set if a master can be reached from other hosts.
    pub beyond_loopback: Added<bool, { Tag::BeyondLoopback as u16 }>,
    /// The disks that fail to write, if any do.
    pub failing_disks: Added<Vec<(StoreId, DiskFault)>, { Tag::FailingDisks as u16 }>,
    /// The stores that are away, by id. They are not among `stores`.
    pub away_stores: Added<Vec<AwayStoreStatus>, { Tag::AwayStores as u16 }>,
}
