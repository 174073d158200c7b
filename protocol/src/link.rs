//! Links: the path between one client and one store.

use std::time::Duration;

use kvmesh_wire::{ClusterId, Incarnation};
use serde::{Deserialize, Serialize};

use crate::StoreId;

/// What is wrong with the path between a client and a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LinkFault {
    /// The store does not answer that client.
    Unreachable,
    /// It is far slower for that client than other stores are.
    Slow,
}

/// All of one client's bad links. It replaces that client's last report.
///
/// A client that is in use reports even if it has none, which counts in the stores' favour.
/// Answered with one flag for each fault: whether the cluster still has that store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkReport {
    /// The cluster whose stores these are.
    pub cluster: ClusterId,
    /// The client.
    pub client: Incarnation,
    /// Its host.
    pub host: String,
    /// Its process id there.
    pub pid: u32,
    /// Whether it has lately named keys. An idle client with sound links sends nothing, so an idle
    /// one with faults must not count against a store.
    pub is_in_use: bool,
    /// At most [`LinkReport::MAX_FAULTS`].
    pub faults: Vec<(StoreId, LinkFault)>,
}

impl LinkReport {
    /// How often a client repeats its report.
    pub const INTERVAL: Duration = Duration::from_secs(5);
    /// The most faults in one report.
    pub const MAX_FAULTS: usize = 256;
}

/// One fault of a [`LinkReport`], as a status lists it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
