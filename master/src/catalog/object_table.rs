//! The table of objects: a slab of copy-on-write pages, and an index by key.

use std::collections::BTreeSet;
use std::hint::black_box;

use hashbrown::HashTable;
use triomphe::Arc;

use super::error::{CatalogError, require};
use super::object::Object;
use crate::eviction::{NamespaceId, Slot};

/// The most objects in one catalog.
pub const MAX_OBJECTS: u64 = 1 << 31;

/// Small, because the first write to a page after a snapshot copies it.
const PAGE_SLOTS: Slot = u128::BITS;

/// The index is sharded, so that a resize rehashes only a small part of it.
const SHARD_BITS: u32 = 10;

/// A page that runs out of room for keys gets room for at least this many more.
const SPARE_KEYS: usize = 8;

#[derive(Clone, Default)]
struct Cell {
    object: Option<Object>,
    /// Where its key is in [`Page::keys`]. A vacant cell keeps the range for reuse.
    key_at: u32,
    key_length: u32,
}

#[derive(Clone)]
struct Page {
    cells: [Cell; PAGE_SLOTS as usize],
    occupied: u128,
    /// All keys of the page in one buffer. An allocation per key would cost a third more memory.
    keys: Vec<u8>,
}

impl Page {
    fn blank() -> Self {
        Self { cells: std::array::from_fn(|_| Cell::default()), occupied: 0, keys: Vec::new() }
    }

    fn entry(&self, at: usize) -> Option<(&[u8], &Object)> {
        let Cell { object, key_at, key_length } = &self.cells[at];
        let object = object.as_ref()?;
        Some((&self.keys[*key_at as usize..][..*key_length as usize], object))
    }

    fn fill(&mut self, at: usize, key: &[u8], object: Object) {
        let mut key_at = self.cells[at].key_at as usize;
        if key.len() <= self.cells[at].key_length as usize {
            self.keys[key_at..][..key.len()].copy_from_slice(key);
        } else {
            if self.keys.capacity() - self.keys.len() < key.len() {
                self.repack(key.len() * SPARE_KEYS.max(self.occupied.count_zeros() as usize));
            }
            key_at = self.keys.len();
            self.keys.extend_from_slice(key);
        }
        self.cells[at] =
            Cell { object: Some(object), key_at: key_at as u32, key_length: key.len() as u32 };
        self.occupied |= 1 << at;
    }

    fn repack(&mut self, spare_bytes: usize) {
        let live = self.cells.iter().filter(|cell| cell.object.is_some());
        let live_bytes: usize = live.map(|cell| cell.key_length as usize).sum();
        let mut keys = Vec::with_capacity(live_bytes + spare_bytes);
        for cell in &mut self.cells {
            if cell.object.is_none() {
                cell.key_length = 0;
            }
            let key = &self.keys[cell.key_at as usize..][..cell.key_length as usize];
            cell.key_at = keys.len() as u32;
            keys.extend_from_slice(key);
        }
        self.keys = keys;
    }
}

/// A page to write to, copied first if a snapshot shares it.
fn own(page: &mut Arc<Page>) -> &mut Page {
    /// Not inlined, so that the common path does not reserve stack for a whole page.
    #[cold]
    #[inline(never)]
    fn copy(page: &mut Arc<Page>) -> &mut Page {
        Arc::make_mut(page)
    }
    if page.is_unique() { Arc::get_mut(page).expect("it is ours alone") } else { copy(page) }
}

/// An index entry. It keeps part of the key's hash, so a resize need not read the object.
#[derive(Clone, Copy)]
struct IndexEntry {
    slot: Slot,
    fingerprint: u32,
}

fn named(namespace: NamespaceId, key: &[u8]) -> impl Fn(&[u8], &Object) -> bool {
    move |found, object| object.namespace == namespace && found == key
}

fn spread(fingerprint: u32) -> u64 {
    u64::from(fingerprint) << 32 | u64::from(fingerprint)
}

fn shard(hash: u64) -> usize {
    (hash >> (u64::BITS - SHARD_BITS)) as usize
}

fn split(slot: Slot) -> (usize, usize) {
    ((slot / PAGE_SLOTS) as usize, (slot % PAGE_SLOTS) as usize)
}

pub struct ObjectTable {
    pages: Vec<Arc<Page>>,
    pages_with_room: BTreeSet<usize>,
    index: Vec<HashTable<IndexEntry>>,
    count: u64,
}

impl ObjectTable {
    pub fn new() -> Self {
        let index = vec![HashTable::new(); 1 << SHARD_BITS];
        Self { pages: Vec::new(), pages_with_room: BTreeSet::new(), index, count: 0 }
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    /// A slot above all that were ever used.
    pub fn end(&self) -> Slot {
        self.pages.len() as Slot * PAGE_SLOTS
    }

    /// The key and object in a slot.
    pub fn entry(&self, slot: Slot) -> Option<(&[u8], &Object)> {
        let (page, at) = split(slot);
        self.pages.get(page)?.entry(at)
    }

    pub fn get(&self, slot: Slot) -> Option<&Object> {
        let (page, at) = split(slot);
        self.pages.get(page)?.cells[at].object.as_ref()
    }

    pub fn get_mut(&mut self, slot: Slot) -> Option<&mut Object> {
        let (page, at) = split(slot);
        own(self.pages.get_mut(page)?).cells[at].object.as_mut()
    }

    pub fn find(&self, namespace: NamespaceId, hash: u64, key: &[u8]) -> Option<Slot> {
        self.find_where(hash, named(namespace, key))
    }

    /// Prefetches the index buckets of these hashes. A tight loop lets the cache misses overlap.
    pub fn prefetch(&self, hashes: &[u64]) {
        let probe = |&hash: &u64| self.index[shard(hash)].iter_hash(spread(hash as u32)).next();
        black_box(hashes.iter().filter_map(probe).count());
    }

    /// Sets each candidate to the first slot that is filed under its hash's fingerprint, and
    /// prefetches that object and its key. The caller must still compare the key.
    ///
    /// Each load needs the one before it, so each has a pass of its own, in which the cache misses
    /// of all hashes overlap.
    pub fn find_candidates(&self, hashes: &[u64], candidates: &mut [Option<Slot>]) {
        self.prefetch(hashes);
        for (&hash, candidate) in hashes.iter().zip(&mut *candidates) {
            let is_it = |entry: &IndexEntry| entry.fingerprint == hash as u32;
            *candidate = self.index[shard(hash)].find(spread(hash as u32), is_it).map(|it| it.slot);
        }
        let cells = candidates.iter().flatten().map(|&slot| {
            let (page, at) = split(slot);
            (&self.pages[page].keys, &self.pages[page].cells[at])
        });
        // A cell or a key may straddle two cache lines.
        for (keys, Cell { object, key_at, .. }) in cells.clone() {
            black_box((keys.len(), *key_at, object.as_ref().map(|it| (it.size, it.expires))));
        }
        for (keys, &Cell { key_at, key_length, .. }) in cells {
            let key = &keys[key_at as usize..][..key_length as usize];
            black_box((key.first().copied(), key.last().copied()));
        }
    }

    /// Whether `slot` has this key.
    pub fn is_at(&self, slot: Slot, namespace: NamespaceId, key: &[u8]) -> bool {
        self.entry(slot).is_some_and(|(found, object)| named(namespace, key)(found, object))
    }

    /// An object that is filed under `hash` and that `matches`.
    pub fn find_where(&self, hash: u64, matches: impl Fn(&[u8], &Object) -> bool) -> Option<Slot> {
        let fingerprint = hash as u32;
        let is_it = |entry: &IndexEntry| {
            entry.fingerprint == fingerprint
                && self.entry(entry.slot).is_some_and(|(key, object)| matches(key, object))
        };
        self.index[shard(hash)].find(spread(fingerprint), is_it).map(|entry| entry.slot)
    }

    /// The vacant slots, lowest first.
    pub fn vacancies(&self) -> impl Iterator<Item = Slot> {
        let within = self.pages_with_room.iter().flat_map(|&page| {
            let mut vacant = !self.pages[page].occupied;
            std::iter::from_fn(move || {
                let at = (vacant != 0).then(|| vacant.trailing_zeros())?;
                vacant &= vacant - 1;
                Some(page as Slot * PAGE_SLOTS + at)
            })
        });
        within.chain(self.end()..)
    }

    /// Not inlined, or its blank page would take stack in every insert.
    #[inline(never)]
    pub fn grow_to(&mut self, end: Slot) -> Result<(), CatalogError> {
        require(u64::from(end) <= MAX_OBJECTS, "there are too many slots")?;
        let pages = self.pages.len()..end.div_ceil(PAGE_SLOTS) as usize;
        if !pages.is_empty() {
            self.pages.resize(pages.end, Arc::new(Page::blank()));
            self.pages_with_room.extend(pages);
        }
        Ok(())
    }

    pub fn insert(
        &mut self,
        slot: Slot,
        hash: u64,
        key: &[u8],
        object: Object,
    ) -> Result<(), CatalogError> {
        let (number, at) = split(slot);
        require(number <= self.pages.len() && self.get(slot).is_none(), "a slot is not vacant")?;
        require(self.find(object.namespace, hash, key).is_none(), "a key is stored twice")?;
        if number == self.pages.len() {
            self.grow_to(slot + 1)?;
        }
        let page = own(&mut self.pages[number]);
        page.fill(at, key, object);
        if page.occupied == u128::MAX {
            self.pages_with_room.remove(&number);
        }
        let entry = IndexEntry { slot, fingerprint: hash as u32 };
        self.index[shard(hash)]
            .insert_unique(spread(entry.fingerprint), entry, |it| spread(it.fingerprint));
        self.count += 1;
        Ok(())
    }

    /// Takes out the object that is filed under `hash` in an occupied slot.
    pub fn remove(&mut self, slot: Slot, hash: u64) -> Object {
        let entry = self.index[shard(hash)].find_entry(spread(hash as u32), |it| it.slot == slot);
        entry.ok().expect("every object is in the index").remove();
        let (number, at) = split(slot);
        let page = own(&mut self.pages[number]);
        if page.occupied == u128::MAX {
            self.pages_with_room.insert(number);
        }
        page.occupied &= !(1 << at);
        self.count -= 1;
        page.cells[at].object.take().expect("the index names occupied slots")
    }

    /// A copy-on-write snapshot of the objects, mapped lazily through `view`. Each page is released
    /// as soon as it has been read.
    pub fn snapshot<T>(
        &self,
        view: fn(Slot, &[u8], &Object) -> T,
    ) -> impl Iterator<Item = T> + Send + use<T> {
        self.pages.clone().into_iter().zip(0..).flat_map(move |(page, number): (_, Slot)| {
            (0..PAGE_SLOTS).filter_map(move |at| {
                let (key, object) = page.entry(at as usize)?;
                Some(view(number * PAGE_SLOTS + at, key, object))
            })
        })
    }
}
