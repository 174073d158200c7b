//! The messages that follow the handshake. Every reply is a `Result<_, Refusal>`.
//!
//! Variants and fields are encoded by position, so their order is part of the protocol.

use kvmesh_wire::RegionId;
use serde::{Deserialize, Serialize};

use crate::fence::FencingToken;

/// The first frame on a socket.
#[derive(Serialize, Deserialize)]
pub(crate) enum Opening {
    /// It will carry [`Request`]s. Answered with a [`Welcome`].
    Control,
    /// It will carry the `tcp` transport's batches. Not answered.
    Stream,
}

/// What a listener can do.
#[derive(Serialize, Deserialize)]
pub(crate) struct Welcome {
    /// For each transport, by number, its driver's offer or why it has none.
    pub offers: Vec<(u8, Result<Vec<u8>, String>)>,
}

/// A request on a control connection. The next is sent only after its reply.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Answered with the region's description.
    Describe(RegionId),
    /// Answered with the description of every region, by address.
    List,
    /// Answered with nothing, if this access would be admitted now.
    Check(Option<RegionId>, FencingToken),
    /// Answered with a permit in the connection's table of fence words.
    Permit(RegionId, FencingToken),
    /// Queues a notice.
    Notify(FencingToken, #[serde(with = "serde_bytes")] Vec<u8>),
    /// For the service of the transport with this number.
    Service(u8, #[serde(with = "serde_bytes")] Vec<u8>),
}

impl Request {
    /// Whether a read-only credential is denied it. Keep the match exhaustive, so that a new request
    /// must have a rule.
    pub fn writes(&self) -> bool {
        match self {
            // A service sets up a path that carries reads and writes alike.
            Self::Describe(_) | Self::List | Self::Service(..) => false,
            Self::Check(_, token) | Self::Permit(_, token) => token.epoch.is_some(),
            Self::Notify(..) => true,
        }
    }
}
