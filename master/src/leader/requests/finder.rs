//! Looking up the keys of a request.

use std::cell::Cell;

use kvmesh_protocol::limits::{MAX_KEYS_PER_REQUEST, check_count, check_key, check_name};
use kvmesh_protocol::{Keys, Refusal};

use crate::catalog::types::Absence;
use crate::catalog::{Availability, KeyHasher};
use crate::eviction::{NamespaceId, Slot};
use crate::leader::context::Context;

pub fn check_keys(namespace: &str, keys: &Keys) -> Result<(), Refusal> {
    check_count("keys", keys.len(), MAX_KEYS_PER_REQUEST)?;
    check_name("namespace", namespace)?;
    keys.iter().try_for_each(check_key)
}

/// Finds the keys of one namespace, which need not exist.
pub struct Finder {
    namespace: Option<NamespaceId>,
    hasher: KeyHasher,
    /// The slot after the last one found.
    next: Cell<Slot>,
}

impl Finder {
    pub fn new(cx: &Context, namespace: &str) -> Self {
        Self {
            namespace: cx.catalog.namespaces().id(namespace),
            hasher: KeyHasher::new(namespace),
            next: Cell::new(Slot::MAX),
        }
    }

    /// The key's slot, whether or not its object can be read.
    pub fn slot(&self, cx: &Context, key: &str) -> Option<Slot> {
        let (objects, namespace, key) = (cx.catalog.objects(), self.namespace?, key.as_bytes());
        // A prompt's blocks usually have consecutive slots, so trying the next slot first avoids a
        // cache miss in the index.
        let guess = Some(self.next.get()).filter(|&slot| objects.is_at(slot, namespace, key));
        let slot = guess.or_else(|| objects.find(namespace, self.hasher.hash(key), key))?;
        self.next.set(slot + 1);
        Some(slot)
    }

    /// The key's object if it can be read, or else why not.
    pub fn readable(&self, cx: &Context, key: &str) -> Result<(Slot, Availability), Absence> {
        let known = match self.slot(cx, key).map(|slot| (slot, cx.served(slot))) {
            Some((slot, availability)) if availability.is_readable() => {
                return Ok((slot, availability));
            }
            Some((_, Availability::Gone(why))) => Some(why),
            Some(_) => Some(Absence::Lost),
            None => None,
        };
        let hash = self.hasher.hash(key);
        if cx.catalog.is_being_written(hash) {
            return Err(Absence::BeingWritten);
        }
        Err(known.unwrap_or_else(|| cx.catalog.absence(hash)))
    }
}
