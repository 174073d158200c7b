//! Teams' credentials, and the settings of prefixes of namespaces. Both are stored formats.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    pub name: String,
    pub prefix: Arc<str>,
    pub read_only: bool,
    pub expires_ms: Option<u64>,
    /// `None` once it is revoked. The rest stays, so that an old backup cannot revive it.
    pub key: Option<[u8; 32]>,
}

/// By id. It is shared with the server, which sees a change by the new address.
pub type Credentials = Arc<BTreeMap<u64, Credential>>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrefixSettings {
    /// The limit on all namespaces within the prefix together.
    pub quota: Option<u64>,
    /// Its objects go only to stores that are dedicated to it. This outlasts those stores, so that
    /// nothing falls back to a shared one.
    pub dedicated: bool,
}

/// The prefixes whose settings are not the default.
#[derive(Default)]
pub struct Prefixes(BTreeMap<Arc<str>, PrefixSettings>);

impl Prefixes {
    pub fn get(&self, prefix: &str) -> PrefixSettings {
        self.0.get(prefix).copied().unwrap_or_default()
    }

    pub fn set(&mut self, prefix: &str, settings: PrefixSettings) {
        match settings == PrefixSettings::default() {
            true => self.0.remove(prefix),
            false => self.0.insert(prefix.into(), settings),
        };
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Arc<str>, &PrefixSettings)> {
        self.0.iter()
    }

    /// Those that `namespace` is within, the longest first.
    pub fn above(&self, namespace: &str) -> impl Iterator<Item = (&Arc<str>, &PrefixSettings)> {
        let shorter = namespace.rmatch_indices('/').map(|(at, _)| &namespace[..at]);
        [namespace].into_iter().chain(shorter).filter_map(|prefix| self.0.get_key_value(prefix))
    }

    /// The team whose stores hold this namespace's objects. `None` stands for the shared stores.
    pub fn team_of(&self, namespace: &str) -> Option<Arc<str>> {
        self.above(namespace).find(|(_, it)| it.dedicated).map(|(prefix, _)| prefix.clone())
    }
}
