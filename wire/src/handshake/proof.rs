//! Proofs, the keys that they are made with, and the listener's verdict on one.

use std::io;

use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::error::HandshakeError;
use super::hello::{Hello, Role};
use crate::credential::{CredentialId, Principal, keyed_mac};
use crate::keyring::{Keyring, Lapse, engine_key};
use crate::tls::Session;
use crate::token::{Secret, Secrets};

pub(super) type Proof = [u8; 32];

/// The listener's last byte.
pub(super) mod verdict {
    pub const ADMITTED: u8 = 0;
    pub const READ_ONLY: u8 = 1;
    pub const WRONG_SECRET: u8 = 2;
    pub const UNKNOWN: u8 = 3;
    pub const REVOKED: u8 = 4;
    pub const EXPIRED: u8 = 5;
    pub const TLS_REQUIRED: u8 = 6;
}

#[derive(Clone, Copy)]
pub(super) enum Side {
    Caller,
    Listener,
}

/// What proofs cover.
pub(super) struct Transcript(pub Vec<u8>);

impl Transcript {
    pub fn new(caller: &Hello, listener: &Hello, tls: Option<&Session>) -> io::Result<Self> {
        let binding = tls.map(Session::channel_binding).transpose()?;
        Ok(Self([&caller.0[..], &listener.0, binding.as_slice().as_flattened()].concat()))
    }

    fn mac(&self, key: &[u8], side: Side) -> Hmac<Sha256> {
        keyed_mac(key).chain_update([side as u8]).chain_update(&self.0)
    }

    pub fn prove(&self, key: &[u8], side: Side) -> Proof {
        self.mac(key, side).finalize().into_bytes().into()
    }

    pub fn is_proved(&self, key: &[u8], side: Side, proof: &Proof) -> bool {
        self.mac(key, side).verify_slice(proof).is_ok()
    }
}

/// The key that proves `secret` to the listener with this hello. Only an engine that `has_token`
/// checks that itself, as release 0.1.0 does.
pub(super) fn proof_key(secret: &Secret, listener: &Hello, has_token: bool) -> Vec<u8> {
    match listener.role() == Some(Role::Engine) && !(has_token && secret.credential.is_none()) {
        true => engine_key(&secret.key, listener.incarnation()).0.into(),
        false => secret.key.clone(),
    }
}

/// A key that a listener accepts, and what a caller is who proves it.
pub(super) struct Candidate {
    pub key: Vec<u8>,
    pub caller: Principal,
    pub read_only: bool,
}

/// The keys that a caller who names `credential` may have proved.
pub(super) fn candidates(
    credential: Option<CredentialId>,
    ours: &Hello,
    secrets: &Secrets,
    keyring: Option<&Keyring>,
) -> Result<Vec<Candidate>, HandshakeError> {
    let own = secrets.accepted.iter().filter(|secret| secret.credential == credential);
    let own = own.map(|secret| Candidate {
        key: proof_key(secret, ours, secrets.offered().credential.is_none()),
        caller: secret.principal(),
        read_only: false,
    });
    match (credential, keyring) {
        (Some(id), Some(keyring)) => {
            let (key, read_only) = keyring.find(id).map_err(|it| HandshakeError::Lapsed(id, it))?;
            Ok(vec![Candidate { key: key.0.into(), caller: Principal::Credential(id), read_only }])
        }
        (Some(id), None) => Some(own.collect::<Vec<_>>())
            .filter(|own| !own.is_empty())
            .ok_or(HandshakeError::Lapsed(id, Lapse::Unknown)),
        (None, _) => {
            let given = keyring.into_iter().flat_map(|it| &it.tokens).map(|&key| Candidate {
                key: key.0.into(),
                caller: Principal::Token(key),
                read_only: false,
            });
            Ok(own.chain(given).collect())
        }
    }
}

pub(super) fn verdict_on(checked: &Result<Candidate, HandshakeError>) -> u8 {
    match checked {
        Ok(Candidate { read_only: false, .. }) => verdict::ADMITTED,
        Ok(_) => verdict::READ_ONLY,
        Err(HandshakeError::Lapsed(_, Lapse::Unknown)) => verdict::UNKNOWN,
        Err(HandshakeError::Lapsed(_, Lapse::Revoked)) => verdict::REVOKED,
        Err(HandshakeError::Lapsed(_, Lapse::Expired)) => verdict::EXPIRED,
        Err(HandshakeError::TlsRequired) => verdict::TLS_REQUIRED,
        Err(_) => verdict::WRONG_SECRET,
    }
}

pub(super) fn refusal_of(verdict: u8, credential: Option<CredentialId>) -> HandshakeError {
    match (verdict, credential) {
        (verdict::TLS_REQUIRED, _) => HandshakeError::TlsRequired,
        (verdict::UNKNOWN, Some(id)) => HandshakeError::Lapsed(id, Lapse::Unknown),
        (verdict::REVOKED, Some(id)) => HandshakeError::Lapsed(id, Lapse::Revoked),
        (verdict::EXPIRED, Some(id)) => HandshakeError::Lapsed(id, Lapse::Expired),
        (_, Some(id)) => HandshakeError::WrongKey(id),
        (_, None) => HandshakeError::WrongToken,
    }
}
