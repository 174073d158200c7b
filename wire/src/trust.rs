//! What a process demands of its peers, and where it may listen without a token.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::Token;
use crate::credential::{CredentialId, Principal};
use crate::token::{Secret, Secrets};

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

    /// The credential that it offers, unless that is a cluster token or nothing.
    #[doc(hidden)]
    pub fn credential(&self) -> Option<CredentialId> {
        self.secrets().offered().credential
    }

    /// What the tokens that it accepts now make of a peer that proves them.
    #[doc(hidden)]
    pub fn principals(&self) -> Vec<Principal> {
        self.secrets().accepted.iter().map(Secret::principal).collect()
    }

    pub(crate) fn secrets(&self) -> Arc<Secrets> {
        self.token.as_ref().map_or_else(|| Arc::new(Secrets::none()), Token::secrets)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_is_free_to_listen_on() {
        let (anywhere, loopback) = ("0.0.0.0:1".parse().unwrap(), "[::1]:1".parse().unwrap());
        assert!(Trust::default().check_listen(loopback).is_ok());
        assert!(Trust::default().check_listen(anywhere).is_err());
        assert!(Trust { token: Token::new("t"), insecure: false }.check_listen(anywhere).is_ok());
        assert!(Trust { token: None, insecure: true }.check_listen(anywhere).is_ok());
    }
}
