//! What can go wrong, and what a caller may conclude from it.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use kvmesh_wire::ForkGuard;
use kvmesh_wire::handshake::HandshakeError;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The classes of [`Error`] that a caller can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The caller's own input or memory is wrong.
    Invalid,
    /// The memory overlaps a region of the same engine.
    Overlap,
    /// No allowed transport reaches that memory.
    NoTransport,
    /// The peer cannot be reached, or the connection to it broke.
    Unreachable,
    /// The peer has another token, certificate or protocol version, or the credential does not allow it.
    Denied,
    /// Another incarnation answers at that address, or the region is gone.
    Stale,
    /// The peer has fenced the batch's epoch.
    Fenced,
    /// The peer has revoked this engine. See [`Peer::resume`](crate::Peer::resume).
    Revoked,
    /// The deadline passed, or nothing moved for too long.
    TimedOut,
    /// The caller cancelled.
    Cancelled,
    /// The engine is closed, or was inherited through a fork.
    Closed,
    /// Memory, a port or a queue has run out, here or at the peer.
    Exhausted,
    /// A GPU, a NIC or its driver is missing or has failed.
    Device,
}

/// A failed call. Its text names the cause and, where there is one, the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    may_still_land: bool,
    /// Set on `Revoked`: the nonce that requests must carry after `Peer::resume`.
    pub(crate) revocation_nonce: Option<u64>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self {
            kind,
            message: message.to_string().into(),
            may_still_land: false,
            revocation_nonce: None,
        }
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// A transport returns this to fall back to the next one.
    pub(crate) fn declined(reason: impl Display) -> Self {
        Self::new(ErrorKind::NoTransport, reason)
    }

    pub(crate) fn exhausted(doing: impl Display, cause: impl Display) -> Self {
        Self::new(ErrorKind::Exhausted, format_args!("cannot {doing}: {cause}"))
    }

    /// Reports a panic on one of our threads to the caller that is waiting for it.
    pub(crate) fn panicked() -> Self {
        Self::invalid("a transfer thread panicked; this is a bug in kvmesh").landing_if(true)
    }

    /// Its class.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether bytes of the failed write might yet reach the destination. If so, that memory is
    /// safe to reuse only after its owner has fenced or revoked the writer.
    pub fn may_still_land(&self) -> bool {
        self.may_still_land
    }

    /// Sets [`Self::may_still_land`] if a write was `in_flight`.
    pub(crate) fn landing_if(mut self, in_flight: bool) -> Self {
        self.may_still_land |= in_flight;
        self
    }

    /// Prefixes the message with `subject`.
    pub(crate) fn about(self, subject: impl Display) -> Self {
        Self { message: format!("{subject}: {}", self.message).into(), ..self }
    }
}

pub(crate) fn check_not_forked(fork: ForkGuard) -> Result<()> {
    if fork.is_inherited() {
        let text = "this transfer engine was inherited through a fork; start one in this process";
        return Err(Error::new(ErrorKind::Closed, text));
    }
    Ok(())
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| match error.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE) => {
                Self::new(ErrorKind::Exhausted, format_args!("{error}; raise `ulimit -n`"))
            }
            _ => Self::new(
                ErrorKind::Unreachable,
                format_args!("{error}; check that it is running and can be reached from here"),
            ),
        })
    }
}

impl From<HandshakeError> for Error {
    fn from(error: HandshakeError) -> Self {
        match error {
            HandshakeError::Io(error) => error.into(),
            HandshakeError::NotKvmesh | HandshakeError::Redial => {
                Self::new(ErrorKind::Unreachable, error)
            }
            HandshakeError::OtherProcess => {
                let text = "another process listens there now, and the memory asked for is gone";
                Self::new(ErrorKind::Stale, text)
            }
            _ => Self::new(ErrorKind::Denied, error),
        }
    }
}
