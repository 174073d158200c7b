//! Whom a listener admits, and the keys with which it checks their proofs.
//!
//! A master has every credential's key, from the catalog. A store gets keys from the leader that are
//! derived for its *realm*: the credential that it runs under, or none if it has the cluster token.
//! Callers derive the same from their own secret. So a store that a team runs can check the cluster
//! token and other credentials, but holds nothing that a master or another team's store accepts.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::Trust;
use crate::credential::{CredentialId, Principal, SecretKey};
use crate::token::Secret;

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
    /// The credential for which a store's keys are derived.
    pub realm: Option<CredentialId>,
    /// The keys of the cluster tokens, for a store that has a realm and so lacks the tokens.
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

    /// From a master's keyring, the one for a store of `realm` that admits the `chosen` credentials.
    pub fn for_store(
        &self,
        trust: &Trust,
        realm: Option<CredentialId>,
        chosen: impl IntoIterator<Item = CredentialId>,
    ) -> Self {
        let secrets = trust.secrets();
        let tokens =
            secrets.accepted.iter().filter(|it| realm.is_some() && it.credential.is_none());
        let derived = |id| {
            let entry = self.credentials.get(&id)?;
            Some((id, KeyringEntry { key: Some(engine_key(&entry.key?.0, realm)), ..*entry }))
        };
        Self {
            realm,
            tokens: tokens.map(|token| engine_key(&token.key, realm)).collect(),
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

    /// Who presents `text` to a store.
    pub fn identify_at_store(&self, trust: &Trust, text: &str) -> Option<Principal> {
        let presented = Secret::parse(text);
        let derived = engine_key(&presented.key, self.realm);
        match presented.credential {
            Some(id) => (self.find(id).ok()?.0 == derived).then_some(Principal::Credential(id)),
            None if self.tokens.contains(&derived) => Some(presented.principal()),
            None => self.identify(trust, text),
        }
    }
}

/// The key that proves `secret` to a transfer engine of `realm`.
pub(crate) fn engine_key(secret: &[u8], realm: Option<CredentialId>) -> SecretKey {
    SecretKey::derive(secret, "engine", realm)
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
