//! The cluster token, and where a process may listen without one.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use hmac::{Hmac, Mac};
use sha2::Sha256;

/// The secret that all servers and clients of a cluster share. It never crosses the wire.
#[derive(Clone)]
pub struct Token(Arc<str>);

impl Token {
    /// The token in `text`, less the white space and byte-order mark that editors add. Blank text
    /// holds no token.
    pub fn new(text: &str) -> Option<Self> {
        let secret = text.trim_start_matches('\u{feff}').trim();
        (!secret.is_empty()).then(|| Self(secret.into()))
    }

    /// The token in a file.
    pub fn read(path: &Path) -> io::Result<Self> {
        let token = std::fs::read_to_string(path)
            .and_then(|text| Self::new(&text).ok_or_else(|| io::Error::other("it is blank")));
        token.map_err(|error| {
            io::Error::new(error.kind(), format!("cannot read a token from {path:?}: {error}"))
        })
    }

    /// Whether `candidate` is this token, in a time that does not tell how close it came.
    pub fn matches(&self, candidate: &str) -> bool {
        let offered = keyed_mac(candidate).finalize().into_bytes();
        keyed_mac(&self.0).verify_slice(&offered).is_ok()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

/// The token that a process demands of its peers, and whether it may do without one.
#[derive(Clone, Debug, Default)]
pub struct Trust {
    /// The token that every peer must prove.
    pub token: Option<Token>,
    /// Allows listening beyond loopback with no token.
    pub insecure: bool,
}

/// A listener that would be open to a network with nothing guarding it.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "{0} is reachable from other hosts and no cluster token is set; set KVMESH_TOKEN or pass \
     --token-file, or pass --insecure (KVMESH_INSECURE=1) to let anyone in"
)]
pub struct ExposedWithoutToken(SocketAddr);

impl Trust {
    /// Refuses to listen beyond loopback with no token, unless that was asked for.
    pub fn check_listen(&self, address: SocketAddr) -> Result<(), ExposedWithoutToken> {
        let allowed =
            address.ip().to_canonical().is_loopback() || self.token.is_some() || self.insecure;
        allowed.then_some(()).ok_or(ExposedWithoutToken(address))
    }

    pub(crate) fn mac(&self) -> Hmac<Sha256> {
        keyed_mac(self.token.as_ref().map_or("", |token| &token.0))
    }
}

fn keyed_mac(secret: &str) -> Hmac<Sha256> {
    Hmac::new_from_slice(secret.as_bytes()).expect("HMAC takes keys of any length")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_file_may_come_from_any_editor() {
        let token = Token::new("\u{feff}secret\r\n\r\n").unwrap();
        assert!(token.matches("secret") && !token.matches("secreT"));
        assert!(Token::new(" \n").is_none());
    }

    #[test]
    fn only_loopback_is_free_to_listen_on() {
        let (anywhere, loopback) = ("0.0.0.0:1".parse().unwrap(), "[::1]:1".parse().unwrap());
        assert!(Trust::default().check_listen(loopback).is_ok());
        assert!(Trust::default().check_listen(anywhere).is_err());
        assert!(Trust { token: Token::new("t"), insecure: false }.check_listen(anywhere).is_ok());
        assert!(Trust { token: None, insecure: true }.check_listen(anywhere).is_ok());
    }
}
