//! A team's credential, as its holder has it: an id and a key.

use std::fmt;
use std::io;
use std::str::FromStr;

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

const TEXT_PREFIX: &str = "kvmesh-credential-";

/// Names a credential in lists, logs and handshakes. It is no secret, and never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CredentialId(pub u64);

impl CredentialId {
    /// A random one.
    pub fn mint() -> io::Result<Self> {
        random().map(|bytes| Self(u64::from_le_bytes(bytes).max(1)))
    }
}

impl fmt::Display for CredentialId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for CredentialId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let id = u64::from_str_radix(text, 16).ok().filter(|id| *id != 0 && text.len() == 16);
        id.map(Self).ok_or("an id is 16 hexadecimal digits; `kvmesh credential list` shows them")
    }
}

/// A key for HMAC. It does not show in debug output.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SecretKey(pub [u8; 32]);

impl SecretKey {
    /// A random one.
    pub fn mint() -> io::Result<Self> {
        random().map(Self)
    }

    /// A key for one purpose, from which `secret` cannot be recovered.
    pub(crate) fn derive(secret: &[u8], purpose: &str, subject: &[u8]) -> Self {
        let mac = keyed_mac(secret).chain_update("kvmesh ").chain_update(purpose);
        Self(mac.chain_update(subject).finalize().into_bytes().into())
    }
}

impl fmt::Debug for SecretKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SecretKey(..)")
    }
}

/// What a peer has proved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Principal {
    /// A cluster token, known by its fingerprint. It allows everything.
    Token(SecretKey),
    /// A team's credential.
    Credential(CredentialId),
}

impl Principal {
    /// Its credential, unless it has proved the cluster token.
    pub fn credential(self) -> Option<CredentialId> {
        match self {
            Self::Token(_) => None,
            Self::Credential(id) => Some(id),
        }
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Token(_) => f.write_str("root"),
            Self::Credential(id) => id.fmt(f),
        }
    }
}

/// The text that a team uses in place of the cluster token.
pub fn format_credential(id: CredentialId, key: &SecretKey) -> String {
    format!("{TEXT_PREFIX}{id}-{}", hex::encode(key.0))
}

/// `None` for any other text, which is then a cluster token.
pub fn parse_credential(text: &str) -> Option<(CredentialId, SecretKey)> {
    let (id, key) = text.strip_prefix(TEXT_PREFIX)?.split_once('-')?;
    Some((id.parse().ok()?, SecretKey(hex::FromHex::from_hex(key).ok()?)))
}

pub(crate) fn keyed_mac(key: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).expect("HMAC takes keys of any length")
}

pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}
