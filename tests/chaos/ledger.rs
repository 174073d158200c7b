//! What the workers report, and the audit of what was acknowledged.
//!
//! Eviction may take any ordinary key, so loss is judged on pinned keys with two replicas. The next
//! fault waits for their repair, which leaves no legitimate way for one to vanish.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;

use kvmesh::{Client, ErrorKind};

use crate::availability::Availability;
use crate::support::*;

pub const PINNED_BYTES: usize = 512;
/// How many pinned keys wait for their removal, so that each lives through several faults.
const KEPT_KEYS: usize = 3000;

#[derive(Default)]
pub struct Ledger {
    operations: u64,
    failed: u64,
    checked_bytes: BTreeMap<String, u64>,
    pub wrong_values: u64,
    pub stalled_writers: u64,
    pub availability: Availability,
    acknowledged: u64,
    lost: Vec<String>,
    resurrected: Vec<String>,
    kept: VecDeque<String>,
    removed: Vec<String>,
}

impl Ledger {
    pub fn record(&mut self, client: usize, line: &str) {
        if let Some(report) = line.strip_prefix("call ") {
            return self.availability.record_call(client, report);
        }
        let number = |text: &str| text.parse::<u64>().unwrap();
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["operations", count, failed] => {
                self.operations += number(count);
                self.failed += number(failed);
            }
            ["right", bytes, by] => {
                *self.checked_bytes.entry(by.into()).or_default() += number(bytes)
            }
            ["wrong", ..] => self.wrong_values += 1,
            ["acknowledged", key] => {
                self.acknowledged += 1;
                self.kept.push_back(key.to_owned());
            }
            _ => {}
        }
    }

    /// Checks that what was stored is there and what was removed is not, and removes the oldest.
    pub fn audit(&mut self, client: &Client) {
        let kept = self.kept.make_contiguous();
        let read = wait_for("the stores to answer", || {
            let read = client.get_values(kept);
            let mut errors = read.iter().filter_map(|result| result.as_ref().err());
            errors.all(|error| error.kind() == ErrorKind::NotFound).then_some(read)
        });
        for (key, result) in std::mem::take(&mut self.kept).into_iter().zip(read) {
            match result {
                Ok(bytes) => {
                    self.wrong_values += u64::from(bytes != value(&key, 0, PINNED_BYTES));
                    self.kept.push_back(key);
                }
                Err(_) => self.lost.push(key),
            }
        }
        let exists = client.exists(&self.removed).into_iter().map(Result::unwrap);
        let back = self.removed.drain(..).zip(exists).filter(|(_, exists)| *exists);
        self.resurrected.extend(back.map(|(key, _)| key));
        self.removed.extend(self.kept.drain(..self.kept.len().saturating_sub(KEPT_KEYS).max(1)));
        assert!(client.remove(&self.removed).iter().all(Result::is_ok));
    }

    pub fn has_acknowledged(&self) -> bool {
        !self.kept.is_empty()
    }

    pub fn assert_clean(&self) {
        assert_eq!((self.wrong_values, &self.lost, &self.resurrected), (0, &vec![], &vec![]));
        // A run in which nothing worked would have nothing wrong either.
        assert_eq!(self.checked_bytes.keys().collect::<Vec<_>>(), ["shm", "tcp"]);
        assert!(self.acknowledged > 100 && self.operations > 2 * self.failed, "{self}");
        self.availability.assert_clean();
    }
}

impl fmt::Display for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} operations ({} failed), bytes checked {:?}, {} wrong values, {} pinned keys \
             acknowledged, {} lost, {} back after removal, {} writers stopped in mid-copy, {}",
            self.operations,
            self.failed,
            self.checked_bytes,
            self.wrong_values,
            self.acknowledged,
            self.lost.len(),
            self.resurrected.len(),
            self.stalled_writers,
            self.availability
        )
    }
}
