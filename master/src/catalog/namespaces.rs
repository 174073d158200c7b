//! Namespaces, their quotas and their totals.

use std::collections::{BTreeMap, BTreeSet};

use twox_hash::XxHash3_64;

use super::error::{CatalogError, need, require};
use super::usage::Usage;
use crate::eviction::NamespaceId;

/// Hashes the keys and groups of one namespace, alike on every master and across clears.
#[derive(Clone, Copy, Debug)]
pub struct KeyHasher(u64);

impl KeyHasher {
    pub fn new(namespace: &str) -> Self {
        Self(XxHash3_64::oneshot(namespace.as_bytes()))
    }

    pub fn hash(self, key: impl AsRef<[u8]>) -> u64 {
        XxHash3_64::oneshot_with_seed(self.0, key.as_ref())
    }
}

pub struct Namespace {
    pub name: String,
    pub hasher: KeyHasher,
    pub quota: Option<u64>,
    /// It was cleared: a new namespace has its name, and its objects await garbage collection.
    pub cleared: bool,
    /// What counts against the quota. Its entries are objects.
    pub usage: Usage,
    /// The objects' sizes added up.
    pub object_bytes: u64,
    pub reservations: u64,
}

impl Namespace {
    fn new(name: String) -> Self {
        Self {
            hasher: KeyHasher::new(&name),
            name,
            quota: None,
            cleared: false,
            usage: Usage::default(),
            object_bytes: 0,
            reservations: 0,
        }
    }

    /// Whether it can be closed with nothing lost.
    pub fn is_unused(&self) -> bool {
        self.usage.entries == 0 && self.reservations == 0 && self.quota.is_none()
    }
}

#[derive(Default)]
pub struct Namespaces {
    by_id: BTreeMap<NamespaceId, Namespace>,
    by_name: BTreeMap<String, NamespaceId>,
    cleared: BTreeSet<NamespaceId>,
}

const UNKNOWN: &str = "a namespace is unknown";

impl Namespaces {
    pub fn id(&self, name: &str) -> Option<NamespaceId> {
        self.by_name.get(name).copied()
    }

    pub fn get(&self, id: NamespaceId) -> Result<&Namespace, CatalogError> {
        need(self.by_id.get(&id), UNKNOWN)
    }

    pub fn get_mut(&mut self, id: NamespaceId) -> Result<&mut Namespace, CatalogError> {
        need(self.by_id.get_mut(&id), UNKNOWN)
    }

    pub fn named_mut(&mut self, name: &str) -> Result<&mut Namespace, CatalogError> {
        self.get_mut(need(self.id(name), UNKNOWN)?)
    }

    /// All of them, the cleared ones too.
    pub fn iter(&self) -> impl Iterator<Item = (NamespaceId, &Namespace)> {
        self.by_id.iter().map(|(&id, namespace)| (id, namespace))
    }

    /// The named ones within `prefix`.
    pub fn within(&self, prefix: &str) -> impl Iterator<Item = (NamespaceId, &Namespace)> {
        // '0' is the character after '/'.
        let below = self.by_name.range(format!("{prefix}/")..format!("{prefix}0"));
        self.id(prefix).into_iter().chain(below.map(|(_, &id)| id)).map(|id| (id, &self[id]))
    }

    /// The usage of those together.
    pub fn usage_within(&self, prefix: &str) -> Usage {
        self.within(prefix).fold(Usage::default(), |total, (_, it)| total.plus(&it.usage))
    }

    /// How many have a name.
    pub fn count(&self) -> usize {
        self.by_name.len()
    }

    pub fn is_cleared(&self, id: NamespaceId) -> bool {
        self.cleared.contains(&id)
    }

    /// A cleared namespace that still has objects.
    pub fn next_to_collect(&self) -> Option<NamespaceId> {
        self.cleared.iter().copied().find(|&id| self[id].usage.entries > 0)
    }

    pub fn unused_id(&self) -> NamespaceId {
        let mut id = self.by_id.last_key_value().map_or(0, |(&last, _)| last);
        while self.by_id.contains_key(&id) {
            id = id.wrapping_add(1);
        }
        id
    }

    pub fn open(&mut self, id: NamespaceId, name: String) -> Result<(), CatalogError> {
        require(self.id(&name).is_none(), "two namespaces have one name")?;
        self.insert(id, Namespace::new(name.clone()))?;
        self.by_name.insert(name, id);
        Ok(())
    }

    pub fn clear(&mut self, id: NamespaceId, successor: NamespaceId) -> Result<(), CatalogError> {
        let old = self.get_mut(id)?;
        require(!std::mem::replace(&mut old.cleared, true), "a namespace is cleared twice")?;
        let mut new = Namespace::new(old.name.clone());
        new.quota = old.quota.take();
        new.reservations = std::mem::take(&mut old.reservations);
        new.usage.reserved = std::mem::take(&mut old.usage.reserved);
        self.cleared.insert(id);
        self.by_name.insert(new.name.clone(), successor);
        self.insert(successor, new)
    }

    pub fn restore_cleared(&mut self, id: NamespaceId, name: String) -> Result<(), CatalogError> {
        self.cleared.insert(id);
        self.insert(id, Namespace { cleared: true, ..Namespace::new(name) })
    }

    pub fn close(&mut self, id: NamespaceId) -> Result<(), CatalogError> {
        let namespace = need(self.by_id.remove(&id), UNKNOWN)?;
        if !self.cleared.remove(&id) {
            self.by_name.remove(&namespace.name);
        }
        require(namespace.is_unused(), "a namespace is closed while in use")
    }

    fn insert(&mut self, id: NamespaceId, namespace: Namespace) -> Result<(), CatalogError> {
        require(self.by_id.insert(id, namespace).is_none(), "two namespaces have one id")
    }
}

impl std::ops::Index<NamespaceId> for Namespaces {
    type Output = Namespace;

    fn index(&self, id: NamespaceId) -> &Namespace {
        &self.by_id[&id]
    }
}
