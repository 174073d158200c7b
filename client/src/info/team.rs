//! Credentials and prefixes.

use std::time::{Duration, SystemTime};

use kvmesh_protocol as protocol;
use kvmesh_protocol::wire::credential::format_credential;
use serde::Serialize;

/// What a new credential allows. Start from [`CredentialOptions::new`], and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CredentialOptions {
    /// It may use the namespace of this name, and those that begin with it and a `/`.
    pub prefix: String,
    /// What lists call it.
    pub name: String,
    /// Whether it may only read.
    pub read_only: bool,
    /// When it expires: never by default.
    pub expires: Option<SystemTime>,
}

impl CredentialOptions {
    /// One that reads and writes within `prefix`.
    pub fn new(prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), name: String::new(), read_only: false, expires: None }
    }
}

/// A credential that a cluster has issued.
#[derive(Clone)]
#[non_exhaustive]
pub struct Credential {
    /// What names it in lists and logs.
    pub id: String,
    /// What it allows.
    pub options: CredentialOptions,
    /// Whether it is revoked.
    pub revoked: bool,
    /// The text that its holder uses as the token. Only creating and exporting give it.
    pub secret: Option<String>,
}

impl std::fmt::Debug for Credential {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut shown = f.debug_struct("Credential");
        shown.field("id", &self.id).field("options", &self.options).field("revoked", &self.revoked);
        shown.finish_non_exhaustive()
    }
}

impl Credential {
    pub(crate) fn from_wire(credential: protocol::Credential) -> Self {
        let protocol::Credential { id, name, prefix, read_only, expires_ms, revoked, key } =
            credential;
        let expires = expires_ms.map(|ms| SystemTime::UNIX_EPOCH + Duration::from_millis(ms));
        Self {
            id: id.to_string(),
            options: CredentialOptions { prefix, name, read_only, expires },
            revoked,
            secret: key.map(|key| format_credential(id, &key)),
        }
    }
}

/// All namespaces within one prefix, together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PrefixStatus {
    /// The prefix.
    pub prefix: String,
    /// Its objects.
    pub objects: u64,
    /// What they count for against its quota.
    pub used_bytes: u64,
    /// Its quota.
    pub quota_bytes: Option<u64>,
    /// Whether its objects go only to stores that are dedicated to it.
    pub dedicated: bool,
}

impl PrefixStatus {
    pub(crate) fn from_wire(status: protocol::PrefixStatus) -> Self {
        let protocol::PrefixStatus { prefix, objects, used_bytes, quota_bytes, dedicated } = status;
        Self { prefix, objects, used_bytes, quota_bytes, dedicated }
    }
}
