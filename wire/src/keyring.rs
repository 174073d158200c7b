//! Whom a listener admits, and the keys with which it checks their proofs.
//!
//! A master has every credential's key, from the catalog. A store gets keys from the leader that are
//! derived for its incarnation, and callers derive the same from their own secret. So a store that a
//! team runs can check the cluster token and other credentials, but holds nothing that a master or
//! another store accepts, or with which it could pose as one.
//!
//! The leader must know that the incarnation is the asker's own. So an incarnation is the hash of a
//! random *seed*, which an engine tells the leader alone.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::credential::{CredentialId, Principal, SecretKey};
use crate::token::Secret;
use crate::{Incarnation, Trust};

/// One credential in a [`Keyring`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KeyringEntry {
    /// `None` once it is revoked.
    pub key: Option<SecretKey>,
    /// Whether it may only read.
    pub read_only: bool,
    /// When it expires, in milliseconds since 1970.
    pub expires_ms: Option<u64>,
}

/// The credentials that a listener admits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Keyring {
    /// The keys of the cluster tokens, for a store that runs under a credential.
    pub tokens: Vec<SecretKey>,
    /// By id.
    pub credentials: BTreeMap<CredentialId, KeyringEntry>,
}

/// Why a credential is not admitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Lapse {
    /// The listener does not have it, or not yet.
    #[error(
        "the credential is not admitted there: it is revoked, of another cluster, or the store is \
         another team's; see `kvmesh credential list`"
    )]
    Unknown,
    /// An administrator revoked it.
    #[error("the credential is revoked; ask an administrator for another")]
    Revoked,
    /// Its time ran out.
    #[error("the credential has expired; ask an administrator for another")]
    Expired,
}

impl Keyring {
    /// The key of a credential that is in force, and whether it may only read.
    pub fn find(&self, id: CredentialId) -> Result<(SecretKey, bool), Lapse> {
        let entry = self.credentials.get(&id).ok_or(Lapse::Unknown)?;
        let key = entry.key.ok_or(Lapse::Revoked)?;
        let now_ms = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        match entry.expires_ms {
            Some(expires_ms) if u128::from(expires_ms) <= now_ms() => Err(Lapse::Expired),
            _ => Ok((key, entry.read_only)),
        }
    }

    /// From a master's keyring, the one for a `store` that admits the `chosen` credentials, and the
    /// tokens in `trust` if that is given.
    pub fn for_store(
        &self,
        store: Incarnation,
        trust: Option<&Trust>,
        chosen: impl IntoIterator<Item = CredentialId>,
    ) -> Self {
        let secrets = trust.map(Trust::secrets);
        let tokens =
            secrets.iter().flat_map(|it| &it.accepted).filter(|it| it.credential.is_none());
        let derived = |id| {
            let entry = self.credentials.get(&id)?;
            Some((id, KeyringEntry { key: Some(engine_key(&entry.key?.0, store)), ..*entry }))
        };
        Self {
            tokens: tokens.map(|token| engine_key(&token.key, store)).collect(),
            credentials: chosen.into_iter().filter_map(derived).collect(),
        }
    }

    /// Who presents `text` to a master, as HTTP callers do.
    pub fn identify(&self, trust: &Trust, text: &str) -> Option<Principal> {
        let presented = Secret::parse(text);
        let Some(id) = presented.credential else {
            let is_token = trust.token.as_ref().is_some_and(|token| token.matches(text));
            return is_token.then(|| presented.principal());
        };
        let known = Secret { credential: Some(id), key: self.find(id).ok()?.0.0.into() };
        known.is(&presented).then_some(Principal::Credential(id))
    }

    /// Who presents `text` to a `store`. One that a team runs takes no token this way, so that no
    /// scraper is set up to send it there.
    pub fn identify_at_store(
        &self,
        store: Incarnation,
        trust: &Trust,
        text: &str,
    ) -> Option<Principal> {
        let presented = Secret::parse(text);
        let Some(id) = presented.credential else { return self.identify(trust, text) };
        (self.find(id).ok()?.0 == engine_key(&presented.key, store))
            .then_some(presented.principal())
    }
}

/// The key that proves `secret` to one transfer engine.
pub(crate) fn engine_key(secret: &[u8], engine: Incarnation) -> SecretKey {
    SecretKey::derive(secret, "engine", &engine.to_bits().to_le_bytes())
}

/// The incarnation of the engine that has this seed.
pub fn incarnation_of(seed: &SecretKey) -> Incarnation {
    let SecretKey(hash) = SecretKey::derive(&seed.0, "incarnation", &[]);
    Incarnation::from_bits(u128::from_le_bytes(std::array::from_fn(|at| hash[at])))
}

/// A listener's current keyring, shared with whatever keeps it current. A transfer engine that no
/// master manages has none, and admits just the secrets that it holds itself.
#[derive(Clone, Debug, Default)]
pub struct SharedKeyring(Arc<RwLock<Option<Arc<Keyring>>>>);

impl SharedKeyring {
    /// The latest that was set.
    pub fn get(&self) -> Option<Arc<Keyring>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Replaces it.
    pub fn set(&self, keyring: Keyring) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(keyring));
    }
}
