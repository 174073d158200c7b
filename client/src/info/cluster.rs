//! The leader's view of the cluster.

use std::collections::BTreeMap;

use kvmesh_protocol::wire::{Address, ClusterId};
use kvmesh_protocol::{self as protocol, LinkFault, MasterId, StoreId, Tier};
use serde::{Deserialize, Serialize};

/// The [`Status`] of a cluster, with what later releases report beside it. As JSON, all fields are
/// on one level.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// The masters, the stores and the totals.
    #[serde(flatten)]
    pub status: Status,
    /// The version of the masters' replicated state. It rises once every master supports a newer one.
    pub cluster_version: u16,
    /// The stores that are away, by id. They are not among [`Status::stores`].
    pub away_stores: Vec<AwayStoreStatus>,
    /// The disks that fail to write.
    pub failing_disks: Vec<FailingDisk>,
    /// The stores that single clients cannot reach or find slow, by client. At most 1,024 are listed.
    pub bad_links: Vec<BadLink>,
}

impl ClusterStatus {
    pub(crate) fn from_wire(wire: protocol::Status) -> Self {
        Self {
            cluster_version: wire.cluster_version.0.unwrap_or(1),
            away_stores: wire
                .away_stores
                .0
                .iter()
                .flatten()
                .map(AwayStoreStatus::from_wire)
                .collect(),
            bad_links: wire.bad_links.0.iter().flatten().map(BadLink::from_wire).collect(),
            failing_disks: wire
                .failing_disks
                .0
                .iter()
                .flatten()
                .map(FailingDisk::from_wire)
                .collect(),
            status: Status::from_wire(wire),
        }
    }
}

/// Trouble between one client and one store, as that client reports it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct BadLink {
    /// The client's host.
    pub host: String,
    /// Its process id there.
    pub pid: u32,
    /// The store.
    pub store: StoreId,
    /// What is wrong.
    pub fault: LinkFault,
}

impl BadLink {
    fn from_wire(wire: &protocol::BadLink) -> Self {
        Self { host: wire.host.clone(), pid: wire.pid, store: wire.store, fault: wire.fault }
    }
}

/// A store's disk that fails to write. What is on it is still served.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FailingDisk {
    /// Its store.
    pub store: StoreId,
    /// Its directory there.
    pub path: String,
    /// The latest error.
    pub cause: String,
}

impl FailingDisk {
    fn from_wire((store, fault): &(StoreId, protocol::DiskFault)) -> Self {
        Self { store: *store, path: fault.path.clone(), cause: fault.cause.clone() }
    }
}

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

impl MasterRole {
    pub(crate) fn from_wire(wire: protocol::MasterRole) -> Self {
        match wire {
            protocol::MasterRole::Leader => Self::Leader,
            protocol::MasterRole::Follower => Self::Follower,
            protocol::MasterRole::Learner => Self::Learner,
            protocol::MasterRole::Unreachable => Self::Unreachable,
        }
    }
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

impl MasterStatus {
    pub(crate) fn from_wire(wire: protocol::MasterStatus) -> Self {
        Self {
            id: wire.id,
            address: wire.address,
            role: MasterRole::from_wire(wire.role),
            log_index: wire.log_index,
        }
    }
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

impl StoreState {
    pub(crate) fn from_wire(wire: protocol::StoreState) -> Self {
        match wire {
            protocol::StoreState::Up => Self::Up,
            protocol::StoreState::Suspect => Self::Suspect,
            protocol::StoreState::Draining => Self::Draining,
            protocol::StoreState::Drained => Self::Drained,
        }
    }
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

impl TierUsage {
    pub(crate) fn from_wire(wire: protocol::TierUsage) -> Self {
        Self { tier: wire.tier, capacity_bytes: wire.capacity_bytes, used_bytes: wire.used_bytes }
    }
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

impl StoreStatus {
    pub(crate) fn from_wire(wire: protocol::StoreStatus) -> Self {
        Self {
            id: wire.id,
            address: wire.address,
            host: wire.host,
            labels: wire.labels,
            state: StoreState::from_wire(wire.state),
            capacity_bytes: wire.capacity_bytes,
            used_bytes: wire.used_bytes,
            reserved_bytes: wire.reserved_bytes,
            quarantined_bytes: wire.quarantined_bytes,
            replicas: wire.replicas,
            tiers: wire.tiers.into_iter().map(TierUsage::from_wire).collect(),
            silent_ms: wire.silent_ms,
        }
    }
}

/// A store that is silent or stopped, and that no new store on its host has replaced.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct AwayStoreStatus {
    /// The id that it had, by which it can be removed.
    pub id: StoreId,
    /// Where it listened.
    pub address: Address,
    /// Its failure domain.
    pub host: String,
    /// The replicas that are served again if it returns with its memory.
    pub replicas: u64,
    /// How long ago the leader gave it up.
    pub away_ms: u64,
}

impl AwayStoreStatus {
    fn from_wire(wire: &protocol::AwayStoreStatus) -> Self {
        let protocol::AwayStoreStatus { id, address, host, replicas, away_ms } = wire.clone();
        Self { id, address, host, replicas, away_ms }
    }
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

impl NamespaceStatus {
    pub(crate) fn from_wire(wire: protocol::NamespaceStatus) -> Self {
        Self {
            name: wire.name,
            objects: wire.objects,
            used_bytes: wire.used_bytes,
            quota_bytes: wire.quota_bytes,
            hits: wire.hits,
            misses: wire.misses,
        }
    }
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
}

impl Status {
    pub(crate) fn from_wire(wire: protocol::Status) -> Self {
        Self {
            healthy: wire.healthy,
            cluster: wire.cluster,
            term: wire.term,
            durable: wire.durable,
            objects: wire.objects,
            object_bytes: wire.object_bytes,
            under_replicated: wire.under_replicated,
            masters: wire.masters.into_iter().map(MasterStatus::from_wire).collect(),
            stores: wire.stores.into_iter().map(StoreStatus::from_wire).collect(),
            counters: wire.counters,
        }
    }
}
