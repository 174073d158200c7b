//! What can go wrong with a call.

use std::borrow::Cow;

use kvmesh_protocol::{Refusal, Shortage};
use kvmesh_rpc::RpcError;
use kvmesh_transfer as transfer;

/// The result of a call, or of one key in it.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kinds of failure that callers handle differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No object has the key.
    NotFound,
    /// An argument or setting is wrong, or past a limit.
    Invalid,
    /// The buffer is shorter than what was asked for.
    BufferTooSmall,
    /// The pool cannot take the object, or not with that many replicas.
    NoSpace,
    /// A lookup holds the object.
    Held,
    /// No master is serving.
    Unavailable,
    /// The credential does not allow it, or a peer has another token, certificate or version.
    Denied,
    /// The bytes could not be moved to or from any suitable store.
    Transfer,
    /// The deadline passed. A write may or may not have happened.
    TimedOut,
    /// The call was cancelled. A write may or may not have happened.
    Cancelled,
    /// Too much is under way; try again later.
    Busy,
    /// The client is closed, or was inherited through a fork.
    Closed,
    /// A master's answer made no sense.
    Protocol,
}

/// A failure, whose text names the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Cow<'static, str>,
}

impl Error {
    pub(crate) const NOT_FOUND: Self = Self::fixed(ErrorKind::NotFound, "no object has this key");
    pub(crate) const CANCELLED: Self = Self::fixed(ErrorKind::Cancelled, "the call was cancelled");
    pub(crate) const CLOSED: Self =
        Self::fixed(ErrorKind::Closed, "the client is closed; connect a new one");
    pub(crate) const TIMED_OUT: Self =
        Self::fixed(ErrorKind::TimedOut, "the call ran out of time; allow a longer timeout");
    pub(crate) const PROTOCOL: Self = Self::fixed(
        ErrorKind::Protocol,
        "the master's answer does not fit the request; check that both run compatible releases",
    );

    /// An error of `kind` with this text.
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string().into() }
    }

    pub(crate) const fn fixed(kind: ErrorKind, message: &'static str) -> Self {
        Self { kind, message: Cow::Borrowed(message) }
    }

    /// Replaces a timeout by the `cause` that kept the call retrying, which says more.
    pub(crate) fn or_cause(self, cause: Option<Self>) -> Self {
        cause.filter(|_| self.kind == ErrorKind::TimedOut).unwrap_or(self)
    }

    /// What kind of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let kind = match refusal {
            Refusal::Invalid(_) => ErrorKind::Invalid,
            Refusal::Denied(_) => ErrorKind::Denied,
            Refusal::Busy(_) | Refusal::EpochEnded => ErrorKind::Busy,
            Refusal::UnknownStore | Refusal::StoreRemoved => ErrorKind::Protocol,
        };
        Self::new(kind, refusal)
    }
}

impl From<RpcError> for Error {
    fn from(error: RpcError) -> Self {
        match error {
            RpcError::Refused(refusal) => refusal.into(),
            RpcError::NoLeader(_) => Self::new(ErrorKind::Unavailable, error),
            RpcError::TimedOut | RpcError::Forgotten => Self::new(ErrorKind::TimedOut, error),
            RpcError::Denied(_) => Self::new(ErrorKind::Denied, error),
            RpcError::Unreadable(_) => Self::new(ErrorKind::Protocol, error),
            RpcError::Closed => Self::CLOSED,
        }
    }
}

impl From<Shortage> for Error {
    fn from(shortage: Shortage) -> Self {
        Self::new(ErrorKind::NoSpace, shortage)
    }
}

impl From<transfer::Error> for Error {
    fn from(error: transfer::Error) -> Self {
        let kind = match error.kind() {
            transfer::ErrorKind::Invalid => ErrorKind::Invalid,
            transfer::ErrorKind::Denied => ErrorKind::Denied,
            transfer::ErrorKind::TimedOut => ErrorKind::TimedOut,
            transfer::ErrorKind::Cancelled => ErrorKind::Cancelled,
            transfer::ErrorKind::Closed => return Self::CLOSED,
            _ => ErrorKind::Transfer,
        };
        Self::new(kind, error)
    }
}
