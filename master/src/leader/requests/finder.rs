//! Looking up the keys of a request.

use std::cell::Cell;
use std::hint::black_box;
use std::ops::Range;

use kvmesh_protocol::limits::{MAX_KEYS_PER_REQUEST, check_count, check_key, check_name};
use kvmesh_protocol::{Keys, Refusal};

use crate::catalog::types::Absence;
use crate::catalog::{Availability, KeyHasher};
use crate::eviction::{NamespaceId, Slot};
use crate::leader::context::Context;

/// The keys that are prefetched together: enough to overlap their cache misses, and few enough to
/// stay in the L1 cache until they are compared.
const WINDOW_KEYS: usize = 64;

/// A key's object if it can be read, or else why not.
type Readable = Result<(Slot, Availability), Absence>;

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
        self.try_slot(cx, key, self.next.get()).or_else(|| self.search(cx, key))
    }

    pub fn readable(&self, cx: &Context, key: &str) -> Readable {
        self.readable_at(cx, key, self.slot(cx, key))
    }

    /// Finds many keys, faster than one by one if their slots are scattered.
    pub fn batch(self, keys: &Keys) -> Batch<impl Iterator<Item = &str> + Clone> {
        Batch {
            finder: self,
            keys: keys.iter(),
            is_scattered: false,
            candidates: [None; WINDOW_KEYS],
            window: 0..0,
        }
    }

    /// A prompt's blocks usually have consecutive slots, so trying the next slot first avoids a
    /// cache miss in the index.
    fn try_slot(&self, cx: &Context, key: &str, slot: Slot) -> Option<Slot> {
        cx.catalog.objects().is_at(slot, self.namespace?, key.as_bytes()).then(|| {
            self.next.set(slot + 1);
            slot
        })
    }

    fn search(&self, cx: &Context, key: &str) -> Option<Slot> {
        let slot =
            cx.catalog.objects().find(self.namespace?, self.hasher.hash(key), key.as_bytes());
        slot.inspect(|slot| self.next.set(slot + 1))
    }

    fn readable_at(&self, cx: &Context, key: &str, slot: Option<Slot>) -> Readable {
        let known = match slot.map(|slot| (slot, cx.served(slot))) {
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

/// The keys of one request, found in turn. It looks ahead only a window at a time, because a prefix
/// lookup stops at its first miss. Objects must not be added while it is in use.
pub struct Batch<K> {
    finder: Finder,
    keys: K,
    /// The last key was not in the slot after the one before it. One such key begins every prompt,
    /// so only a second starts a window.
    is_scattered: bool,
    candidates: [Option<Slot>; WINDOW_KEYS],
    /// The candidates that belong to the next keys.
    window: Range<usize>,
}

impl<'k, K: Iterator<Item = &'k str> + Clone> Batch<K> {
    /// [`Finder::readable`] for the next key.
    pub fn next(&mut self, cx: &Context) -> Option<Readable> {
        let key = self.keys.next()?;
        let slot = self.slot(cx, key);
        Some(self.finder.readable_at(cx, key, slot))
    }

    fn slot(&mut self, cx: &Context, key: &'k str) -> Option<Slot> {
        if self.window.is_empty() {
            let guessed = self.finder.try_slot(cx, key, self.finder.next.get());
            let was_scattered = std::mem::replace(&mut self.is_scattered, guessed.is_none());
            if guessed.is_some() || !was_scattered {
                return guessed.or_else(|| self.finder.search(cx, key));
            }
            self.look_ahead(cx, key);
        }
        let candidate = self.candidates[self.window.next()?]?;
        // Another key may have the same fingerprint.
        self.finder.try_slot(cx, key, candidate).or_else(|| self.finder.search(cx, key))
    }

    /// Starts a window at `first`, the key that was just taken.
    fn look_ahead(&mut self, cx: &Context, first: &'k str) {
        let (mut hashes, mut count) = ([0; WINDOW_KEYS], 0);
        for key in std::iter::once(first).chain(self.keys.clone()).take(WINDOW_KEYS) {
            hashes[count] = self.finder.hasher.hash(key);
            count += 1;
        }
        let candidates = &mut self.candidates[..count];
        cx.catalog.objects().find_candidates(&hashes[..count], candidates);
        // The bookkeeping that follows reads the marks.
        for &slot in candidates.iter().flatten() {
            black_box(cx.catalog.mark(slot));
        }
        self.window = 0..count;
    }
}
