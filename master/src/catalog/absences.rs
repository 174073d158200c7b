//! Remembers why recently departed keys left, in a fixed-size hash table.

use super::types::Absence;

const BUCKETS: usize = 1 << 15;
const BUCKET_KEYS: usize = 8;

/// An entry is a key's hash, whose lowest byte is replaced by a position in [`REASONS`].
const REASON_MASK: u64 = 0xff;
const REASONS: [Absence; 5] =
    [Absence::Unknown, Absence::Evicted, Absence::Expired, Absence::Removed, Absence::Lost];

/// About the last quarter of a million departures, newest first in each bucket.
#[derive(Default)]
pub struct Absences(Vec<[u64; BUCKET_KEYS]>);

impl Absences {
    pub fn note(&mut self, hash: u64, why: Absence) {
        if self.0.is_empty() {
            self.0 = vec![[0; BUCKET_KEYS]; BUCKETS];
        }
        let reason = REASONS.iter().position(|&known| known == why).unwrap_or(0);
        let bucket = &mut self.0[hash as usize % BUCKETS];
        bucket.rotate_right(1);
        bucket[0] = hash & !REASON_MASK | reason as u64;
    }

    pub fn why(&self, hash: u64) -> Absence {
        let mut bucket = self.0.get(hash as usize % BUCKETS).into_iter().flatten();
        let entry = bucket.find(|&&entry| (entry ^ hash) & !REASON_MASK == 0);
        entry.map_or(Absence::Unknown, |entry| REASONS[(entry & REASON_MASK) as usize])
    }
}
