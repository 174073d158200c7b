//! Telling a put's first refusal from those of its retries, so that it is counted once.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::catalog::types::WriterId;

/// Far longer than a writer waits between attempts.
const GENERATION: Duration = Duration::from_secs(2);
/// Past this many waiting puts, retries count again.
const MAX_PUTS: usize = 65_536;

/// The writers and key hashes that were refused in this generation and the one before.
#[derive(Default)]
pub struct RefusedPuts {
    current: BTreeSet<(WriterId, u64)>,
    previous: BTreeSet<(WriterId, u64)>,
    generation: u64,
}

impl RefusedPuts {
    /// Notes a refusal, and returns whether it is the put's first.
    pub fn is_first(&mut self, put: (WriterId, u64), will_retry: bool, now: Duration) -> bool {
        let generation = now.as_secs() / GENERATION.as_secs();
        if generation != self.generation {
            self.previous = std::mem::take(&mut self.current);
            if generation > self.generation + 1 {
                self.previous.clear();
            }
            self.generation = generation;
        }
        let is_retry = self.current.remove(&put) | self.previous.remove(&put);
        if will_retry && self.current.len() < MAX_PUTS {
            self.current.insert(put);
        }
        !is_retry
    }
}
