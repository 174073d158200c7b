//! How a call to the masters ends.

use kvmesh_protocol::{Refusal, Response};

/// The outcome of a call. A refusal is an error, never a [`Response`].
pub type Answer = Result<Response, RpcError>;

/// Why a call has no answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RpcError {
    /// The leader said no.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// No leader was found before the deadline. The text says what each address did.
    #[error("no master is serving: {0}")]
    NoLeader(String),
    /// The leader did not answer before the deadline.
    #[error("the master did not answer in time; check `kvmesh status`, or allow a longer timeout")]
    TimedOut,
    /// The write was sent twice, and its epoch has ended. The leader may have carried out the first
    /// and since forgotten it.
    #[error(
        "contact with the master was lost for too long; the write may or may not have happened"
    )]
    Forgotten,
    /// The masters will not talk to us: another token, certificate, version or protocol.
    #[error("{0}")]
    Denied(String),
    /// The leader's answer could not be decoded.
    #[error(
        "this release cannot read the master's answer ({0}); upgrade it if the master is newer"
    )]
    Unreadable(String),
    /// The background task has stopped.
    #[error("the connection to the masters is closed")]
    Closed,
}

impl RpcError {
    /// Whether the masters do not admit the caller, or its credential does not allow the call.
    pub fn is_denial(&self) -> bool {
        matches!(self, Self::Denied(_) | Self::Refused(Refusal::Denied(_)))
    }
}
