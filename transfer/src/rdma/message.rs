//! What the two ends say over their link. A `port` is a place in the listener's offer, which is a
//! `Vec<Network>`.

use kvmesh_wire::RegionId;
use serde::{Deserialize, Serialize};

use super::verbs::{Endpoint, Key};
use crate::keeper::Ticket;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Ask {
    /// Answered with [`Accepted`]. The caller numbers its connections, so that it can close one
    /// whose answer it never heard.
    Connect { port: u32, number: u64, ticket: Ticket, endpoint: Endpoint },
    /// Answered with nothing, once no more can land through these connections.
    Close(Vec<u64>),
    /// Answered with the region's `Distance` from each port.
    Distances(RegionId),
    /// Answered with the region's `Keys` on that port.
    Keys { port: u32, region: RegionId },
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Accepted {
    pub endpoint: Endpoint,
    /// A page that holds nothing, for trying the connection out.
    pub scratch: Key,
}
