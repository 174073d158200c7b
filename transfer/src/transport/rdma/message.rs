//! The RDMA set-up requests, which travel over the engine's control connection. A `port` is an
//! index into the listener's offer, a `Vec<Network>`.

use kvmesh_wire::RegionId;
use serde::{Deserialize, Serialize};

use super::chain::Keys;
use super::verbs::{Endpoint, Key};
use crate::fence::{FencingToken, Refusal};

/// The most regions in one [`RdmaRequest::KeysIfReady`].
pub(super) const MAX_ASKED_REGIONS: usize = 256;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum RdmaRequest {
    /// Answered with [`Accepted`]. The caller numbers its connections, so that it can close one
    /// whose answer it never heard.
    Connect { port: u32, number: u64, token: FencingToken, endpoint: Endpoint },
    /// Answered with nothing, once no more can land through these connections.
    Close(Vec<u64>),
    /// Answered with the region's `Distance` from each port.
    Distances(RegionId),
    /// Answered with the region's `Keys` on that port, once it has registered the region.
    Keys { port: u32, region: RegionId },
    /// Answered at once, with a [`KeysIfReady`] for each region. Release 0.1.0 refuses it as
    /// invalid.
    KeysIfReady { port: u32, regions: Vec<RegionId> },
}

/// `None` while the region is being registered.
pub(super) type KeysIfReady = Result<Option<Keys>, Refusal>;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Accepted {
    pub endpoint: Endpoint,
    /// The peer's scratch page, for probing the connection.
    pub scratch: Key,
}
