//! The error that travels from a listener to its caller.

use kvmesh_wire::codec::DecodeError;
use kvmesh_wire::credential::Principal;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind};

/// Why a listener refuses a request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Refusal {
    /// It has no such region.
    Gone,
    /// The epoch is fenced.
    Fenced,
    /// The caller is revoked until its requests carry this nonce.
    Revoked { revocation_nonce: u64 },
    /// The engine is closing.
    Closed,
    /// The request is malformed.
    Invalid(String),
    /// This transport cannot do it, and another may.
    Declined(String),
    /// It lacks the memory or the room in a queue.
    Exhausted(String),
    /// A GPU or NIC failed.
    Device(String),
    /// The caller's credential does not allow it.
    Denied(String),
}

impl Refusal {
    pub fn read_only(principal: Principal, action: &str) -> Self {
        Self::Denied(format!(
            "denied: credential {principal} is read-only and may not {action}; use one that may write"
        ))
    }

    pub fn not_offered() -> Self {
        Self::Declined("the peer does not offer it on this connection".into())
    }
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
            Refusal::Revoked { revocation_nonce } => {
                let text = "it has revoked this engine; give up the work begun, then call `resume`";
                let mut error = Self::new(ErrorKind::Revoked, text);
                error.revocation_nonce = Some(revocation_nonce);
                error
            }
            Refusal::Closed => Self::new(ErrorKind::Unreachable, "its engine is closed"),
            Refusal::Invalid(text) => Self::invalid(text),
            Refusal::Declined(text) => Self::declined(text),
            Refusal::Exhausted(text) => Self::new(ErrorKind::Exhausted, text),
            Refusal::Device(text) => Self::new(ErrorKind::Device, text),
            Refusal::Denied(text) => Self::new(ErrorKind::Denied, text),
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
