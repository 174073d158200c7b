//! Ghost entries: the use history of evicted blocks, in bounded memory.

use serde::{Deserialize, Serialize};

use super::profile::{CLASS_BITS, MAX_USES};
use crate::eviction::paged::{PAGE_ENTRIES, Paged};
use crate::eviction::{Moment, PolicyState};

/// There is room for as many ghosts as stored objects, and in any case for this many (2 MiB).
const MIN_ROOM: u64 = 1 << 18;

const USES_BITS: u32 = MAX_USES.count_ones();
const SHARED_BITS: u32 = USES_BITS + CLASS_BITS;

/// A [`PolicyState`] in eight bytes. All zero is none.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Ghost {
    fingerprint: u32,
    /// The time of its last use, with its class and use count packed into the lowest bits.
    past: u32,
}

impl Ghost {
    fn new(history: PolicyState) -> Self {
        let shared = u32::from(history.class) << USES_BITS | u32::from(history.uses);
        let mask = (1 << SHARED_BITS) - 1;
        Self { fingerprint: history.fingerprint, past: history.used_at & !mask | shared & mask }
    }

    fn history(self) -> PolicyState {
        PolicyState {
            fingerprint: self.fingerprint,
            used_at: self.past >> SHARED_BITS << SHARED_BITS,
            class: (self.past >> USES_BITS) as u8 & ((1 << CLASS_BITS) - 1),
            uses: self.past as u8 & MAX_USES,
        }
    }
}

/// One cache line of ghosts.
pub type Bucket = [Ghost; 8];

/// A table that grows by splitting one bucket at a time (linear hashing). A full bucket forgets
/// the block that was used longest ago.
pub struct Ghosts {
    buckets: Paged<Bucket>,
    count: u32,
}

impl Default for Ghosts {
    fn default() -> Self {
        Self { buckets: Paged::default(), count: 1 }
    }
}

impl Ghosts {
    pub fn add(&mut self, at: Moment, history: PolicyState) {
        if u64::from(self.count) * 8 < at.stored.max(MIN_ROOM) {
            self.split();
        }
        let age = |ghost: &&mut Ghost| match ghost.history() {
            PolicyState { uses: 0, .. } => u32::MAX,
            PolicyState { used_at, .. } => (at.now as u32).wrapping_sub(used_at),
        };
        let index = self.index(history.fingerprint);
        if let Some(oldest) = self.buckets[index].iter_mut().max_by_key(age) {
            *oldest = Ghost::new(history);
        }
    }

    pub fn take(&mut self, fingerprint: u32) -> Option<PolicyState> {
        let index = self.index(fingerprint);
        let is_it = |ghost: &Ghost| ghost.fingerprint == fingerprint && ghost.past != 0;
        let position = self.buckets[index].iter().position(is_it)?;
        Some(std::mem::take(&mut self.buckets[index][position]).history())
    }

    /// The buckets as they are now, a page at a time, each with the index of its first.
    pub fn save(&mut self) -> impl Iterator<Item = (u32, Vec<Bucket>)> + use<> {
        let (buckets, count) = (self.buckets.snapshot(), self.count);
        (0..count).step_by(PAGE_ENTRIES).map(move |first| {
            (first, (first..count).take(PAGE_ENTRIES).map(|index| buckets[index]).collect())
        })
    }

    pub fn load(&mut self, first: u32, buckets: Vec<Bucket>) {
        for (index, bucket) in (first..u32::MAX).zip(buckets) {
            self.buckets[index] = bucket;
            self.count = self.count.max(index + 1);
        }
    }

    fn index(&self, fingerprint: u32) -> u32 {
        let size = self.count.next_power_of_two();
        let index = fingerprint & (size - 1);
        if index < self.count { index } else { index - size / 2 }
    }

    fn split(&mut self) {
        let new = self.count;
        let old = new - (1 << new.ilog2());
        self.count += 1;
        for (position, ghost) in self.buckets[old].into_iter().enumerate() {
            if self.index(ghost.fingerprint) == new {
                self.buckets[new][position] = std::mem::take(&mut self.buckets[old][position]);
            }
        }
    }
}
