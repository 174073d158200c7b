//! How a handshake fails.

use std::io;
use std::time::Duration;

use super::hello::Versions;
use crate::SHARD;
use crate::audit::{self, Actor};
use crate::credential::CredentialId;
use crate::keyring::Lapse;
use crate::tls::describe_failure;

/// Why two processes will not talk.
#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    /// The connection failed.
    #[error(transparent)]
    Io(io::Error),
    /// Something else listens there.
    #[error("the other end is not kvmesh; check the address and port")]
    NotKvmesh,
    /// No version is common to both.
    #[error("this end speaks protocol {ours} and the other end {theirs}; upgrade the older one")]
    Incompatible {
        /// What we speak.
        ours: Versions,
        /// What the other side speaks.
        theirs: Versions,
    },
    /// It belongs to a shard that we do not know.
    #[error("the other end serves shard {0} and this release only shard {SHARD}; upgrade it")]
    OtherShard(u16),
    /// It is not the incarnation that was expected.
    #[error("another process answers there")]
    OtherProcess,
    /// The tokens differ, or only one side has one.
    #[error("the cluster tokens differ; give both ends the same KVMESH_TOKEN or --token-file")]
    WrongToken,
    /// The credential's id is known, and its key is another.
    #[error("credential {0} is denied: its key is wrong; copy it again, whole")]
    WrongKey(CredentialId),
    /// The credential is not in force.
    #[error("credential {0} is denied: {1}")]
    Lapsed(CredentialId, Lapse),
    /// The listener's release has no credentials.
    #[error("the other end's release has no credentials; upgrade it, or use the cluster token")]
    NoCredentials,
    /// TLS failed, for this cause.
    #[error("TLS: {0}")]
    Tls(String),
    /// One end requires TLS, and the other has none.
    #[error(
        "one end requires TLS and the other has no certificate; set KVMESH_TLS_CERT, \
         KVMESH_TLS_KEY and KVMESH_TLS_CA at both"
    )]
    TlsRequired,
    /// TLS is optional here, and the other end has turned out to differ. Dial it again.
    #[error("the other end has no TLS, or has just begun to require it")]
    Redial,
}

impl From<io::Error> for HandshakeError {
    fn from(error: io::Error) -> Self {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(failure) => Self::Tls(describe_failure(failure)),
            None => Self::Io(error),
        }
    }
}

impl HandshakeError {
    /// How long a caller tries again after an error that [may pass](Self::may_pass).
    pub const MAY_PASS_FOR: Duration = Duration::from_secs(1);

    /// Whether the listener may only be late in hearing of a new credential.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Lapsed(_, Lapse::Unknown))
    }

    /// Writes a listener's refusal of the caller at `from` to the audit trail, and returns true, if
    /// it is for a secret or a certificate.
    pub fn audit(&self, from: &str) -> bool {
        let credential = match self {
            Self::WrongKey(id) | Self::Lapsed(id, _) => Some(*id),
            Self::WrongToken | Self::Tls(_) | Self::TlsRequired => None,
            _ => return false,
        };
        audit::denial(Actor::Unproven(credential), from, "connect", &self.to_string());
        true
    }
}
