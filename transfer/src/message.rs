//! What engines say to each other after the handshake. Every reply is a `Result<_, Refusal>`.

use kvmesh_wire::RegionId;
use kvmesh_wire::codec::DecodeError;
use serde::{Deserialize, Serialize};

use crate::keeper::Ticket;
use crate::{Error, ErrorKind};

/// The first frame of a connection.
#[derive(Serialize, Deserialize)]
pub(crate) enum Opening {
    /// It will carry [`Request`]s. Answered with a [`Welcome`].
    Link,
    /// It will carry the `tcp` transport's batches. Not answered.
    Stream,
}

/// What a listener can do.
#[derive(Serialize, Deserialize)]
pub(crate) struct Welcome {
    /// For each transport, by number, its driver's offer or why it has none.
    pub offers: Vec<(u8, Result<Vec<u8>, String>)>,
}

/// A question on a link. The next is sent only after its reply.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Answered with the region's description.
    Describe(RegionId),
    /// Answered with the description of every region, by address.
    List,
    /// Answered with nothing, if this would be admitted.
    Check(Option<RegionId>, Ticket),
    /// Answered with a permit in the link's gate.
    Permit(RegionId, Ticket),
    /// Queues a notice.
    Notify(Ticket, #[serde(with = "serde_bytes")] Vec<u8>),
    /// For the service of the transport with this number.
    Service(u8, #[serde(with = "serde_bytes")] Vec<u8>),
}

/// Why a listener will not do as asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Refusal {
    /// It has no such region.
    Gone,
    /// The epoch is fenced.
    Fenced,
    /// The caller is revoked until it shows `pardon`.
    Revoked { pardon: u64 },
    /// The engine is closing.
    Closed,
    /// The request makes no sense.
    Invalid(String),
    /// This transport cannot do it, and another may.
    Declined(String),
    /// It lacks the memory or the room in a queue.
    Exhausted(String),
    /// A GPU or NIC failed.
    Device(String),
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Gone => {
                Self::new(ErrorKind::Stale, "the region is gone; ask its owner for the current one")
            }
            Refusal::Fenced => {
                Self::new(ErrorKind::Fenced, "the epoch is fenced; write under a new one")
            }
            Refusal::Revoked { pardon } => {
                let text = "it has revoked this engine; give up the work begun, then call `resume`";
                let mut error = Self::new(ErrorKind::Revoked, text);
                error.pardon = Some(pardon);
                error
            }
            Refusal::Closed => Self::new(ErrorKind::Unreachable, "its engine is closed"),
            Refusal::Invalid(text) => Self::invalid(text),
            Refusal::Declined(text) => Self::declined(text),
            Refusal::Exhausted(text) => Self::new(ErrorKind::Exhausted, text),
            Refusal::Device(text) => Self::new(ErrorKind::Device, text),
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let text = error.to_string();
        match error.kind() {
            ErrorKind::Invalid => Self::Invalid(text),
            ErrorKind::NoTransport => Self::Declined(text),
            ErrorKind::Exhausted => Self::Exhausted(text),
            ErrorKind::Closed => Self::Closed,
            _ => Self::Device(text),
        }
    }
}

impl From<DecodeError> for Refusal {
    fn from(error: DecodeError) -> Self {
        Self::Invalid(error.to_string())
    }
}
