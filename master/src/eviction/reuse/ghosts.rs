//! The past of evicted blocks, in bounded memory.

use serde::{Deserialize, Serialize};

use super::profile::{CLASS_BITS, MAX_USES};
use crate::eviction::paged::{PAGE_ENTRIES, Paged};
use crate::eviction::{Memo, Moment};

/// There is room for as many ghosts as stored objects, and in any case for this many (2 MiB).
const MIN_ROOM: u64 = 1 << 18;

const USES_BITS: u32 = MAX_USES.count_ones();
const SHARED_BITS: u32 = USES_BITS + CLASS_BITS;

/// A [`Memo`] in eight bytes. All zero is none.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Ghost {
    print: u32,
    /// The time of its last use, whose lowest bits make way for its class and uses.
    past: u32,
}

impl Ghost {
    fn new(memo: Memo) -> Self {
        let shared = u32::from(memo.class) << USES_BITS | u32::from(memo.uses);
        let mask = (1 << SHARED_BITS) - 1;
        Self { print: memo.print, past: memo.used_at & !mask | shared & mask }
    }

    fn memo(self) -> Memo {
        Memo {
            print: self.print,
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
#[derive(Clone)]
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
    pub fn add(&mut self, at: Moment, memo: Memo) {
        if u64::from(self.count) * 8 < at.stored.max(MIN_ROOM) {
            self.split();
        }
        let age = |ghost: &&mut Ghost| match ghost.memo() {
            Memo { uses: 0, .. } => u32::MAX,
            Memo { used_at, .. } => (at.now as u32).wrapping_sub(used_at),
        };
        let index = self.index(memo.print);
        if let Some(oldest) = self.buckets[index].iter_mut().max_by_key(age) {
            *oldest = Ghost::new(memo);
        }
    }

    pub fn take(&mut self, print: u32) -> Option<Memo> {
        let index = self.index(print);
        let is_it = |ghost: &Ghost| ghost.print == print && ghost.past != 0;
        let position = self.buckets[index].iter().position(is_it)?;
        Some(std::mem::take(&mut self.buckets[index][position]).memo())
    }

    /// The buckets as they are now, a page at a time, each with the index of its first.
    pub fn save(&self) -> impl Iterator<Item = (u32, Vec<Bucket>)> + use<> {
        let Self { buckets, count } = self.clone();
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

    fn index(&self, print: u32) -> u32 {
        let size = self.count.next_power_of_two();
        let index = print & (size - 1);
        if index < self.count { index } else { index - size / 2 }
    }

    fn split(&mut self) {
        let new = self.count;
        let old = new - (1 << new.ilog2());
        self.count += 1;
        for (position, ghost) in self.buckets[old].into_iter().enumerate() {
            if self.index(ghost.print) == new {
                self.buckets[new][position] = std::mem::take(&mut self.buckets[old][position]);
            }
        }
    }
}
