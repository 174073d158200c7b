//! Whom this master admits, and whom it tells stores to admit.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use kvmesh_protocol::wire::credential::{CredentialId, Principal, SecretKey};
use kvmesh_protocol::wire::handshake::Greeter;
use kvmesh_protocol::wire::keyring::{Keyring, KeyringEntry, incarnation_of};
use kvmesh_protocol::{AskPolicy, StorePolicy, overlap};

use crate::state::Credentials;

/// The catalog's credentials and this master's tokens, as last seen.
pub(super) struct Policy {
    greeter: Greeter,
    forbidden_transports: Vec<String>,
    credentials: Credentials,
    keyring: Keyring,
    tokens: Vec<Principal>,
    /// Of all the above, so that it is equal on masters that agree.
    digest: u64,
}

impl Policy {
    pub fn new(greeter: Greeter, forbidden_transports: Vec<String>) -> Self {
        let (credentials, keyring, tokens) =
            (Arc::default(), Keyring::default(), greeter.trust.principals());
        let mut policy =
            Self { greeter, forbidden_transports, credentials, keyring, tokens, digest: 0 };
        policy.publish();
        policy
    }

    /// Takes the catalog's credentials. Returns whether they may have changed.
    pub fn follow(&mut self, credentials: &Credentials) -> bool {
        if Arc::ptr_eq(&self.credentials, credentials) {
            return false;
        }
        self.credentials = credentials.clone();
        let entries = credentials.iter().map(|(&id, it)| {
            let (read_only, expires_ms) = (it.read_only, it.expires_ms);
            (CredentialId(id), KeyringEntry { key: it.key.map(SecretKey), read_only, expires_ms })
        });
        self.keyring.credentials = entries.collect();
        self.publish();
        true
    }

    pub fn reread_tokens(&mut self) {
        let tokens = self.greeter.trust.principals();
        if tokens != self.tokens {
            self.tokens = tokens;
            self.publish();
        }
    }

    /// Why a caller that was admitted would be no longer, if it would not.
    pub fn lapse(&self, principal: Principal) -> Option<String> {
        match principal {
            Principal::Credential(id) => self.keyring.find(id).err().map(|it| it.to_string()),
            token => (!self.tokens.contains(&token)).then(|| "its token was withdrawn".into()),
        }
    }

    /// The [`StorePolicy::digest`] for a store that has proved this.
    pub fn digest_for(&self, store: Principal) -> u64 {
        self.digest ^ u64::from(store.credential().is_some())
    }

    /// A dedicated store admits only the credentials that cover some of its team's namespaces.
    pub fn for_store(&self, store: Principal, ask: &AskPolicy) -> StorePolicy {
        let is_admitted = |prefix: &str| ask.team.as_ref().is_none_or(|team| overlap(team, prefix));
        let admitted = self.credentials.iter().filter(|(_, it)| is_admitted(&it.prefix));
        let ids = admitted.map(|(&id, _)| CredentialId(id));
        let trust = store.credential().map(|_| &self.greeter.trust);
        StorePolicy {
            digest: self.digest_for(store),
            keyring: self.keyring.for_store(incarnation_of(&ask.seed), trust, ids),
            forbidden_transports: self.forbidden_transports.clone(),
        }
    }

    fn publish(&mut self) {
        let mut hasher = DefaultHasher::new();
        (&self.keyring, &self.tokens, &self.forbidden_transports).hash(&mut hasher);
        self.digest = hasher.finish();
        self.greeter.keyring.set(self.keyring.clone());
    }
}
