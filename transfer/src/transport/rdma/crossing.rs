//! What an engine has learnt about pairs of ports that are on different rails.
//!
//! On a rail-isolated network none of them works. Each takes a probe's timeout to fail, and two
//! hosts with eight NICs have 56, so one failure steers the jobs to every peer.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::options::Pairing;
use super::topology::Rail;

/// The failure may have had another cause, so the pair is tried again this often.
const RECHECK_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct Crossing {
    pairing: Pairing,
    /// The pair that failed, and when to try it again.
    failed: Mutex<Option<(Rail, Instant)>>,
}

impl Crossing {
    pub fn new(pairing: Pairing) -> Self {
        Self { pairing, failed: Mutex::default() }
    }

    pub fn is_avoided(&self) -> bool {
        self.failed.lock().is_some()
    }

    /// Records an attempt to connect a crossed pair. Returns true if they are avoided from now on.
    /// Only the pair that failed can end that, since others may be on a network of their own.
    pub fn note(&self, rail: Rail, has_worked: bool, now: Instant) -> bool {
        let mut failed = self.failed.lock();
        failed.take_if(|(known, _)| has_worked && *known == rail);
        let is_news = !has_worked && failed.is_none() && self.pairing == Pairing::Auto;
        if is_news {
            *failed = Some((rail, now + RECHECK_INTERVAL));
        }
        is_news
    }

    /// The pair that the caller should now try in the background, if it `has` that pair.
    pub fn take_recheck(&self, now: Instant, has: impl Fn(Rail) -> bool) -> Option<Rail> {
        let mut failed = self.failed.lock();
        let (rail, due) = failed.as_mut().filter(|(rail, due)| *due <= now && has(*rail))?;
        *due = now + RECHECK_INTERVAL;
        Some(*rail)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn crossed_pairs_are_avoided_until_the_one_that_failed_works() {
        let [first, other] = [1, 2].map(|remote| Rail { local: 0, remote, is_crossed: true });
        let (crossing, start) = (Crossing::new(Pairing::Auto), Instant::now());
        assert!(crossing.note(first, false, start) && !crossing.note(other, false, start));
        crossing.note(other, true, start);
        assert!(crossing.is_avoided());
        let later = start + RECHECK_INTERVAL;
        let rechecks = [start, later, later].map(|now| crossing.take_recheck(now, |_| true));
        assert_eq!(rechecks, [None, Some(first), None]);
        crossing.note(first, true, later);
        assert!(!crossing.is_avoided());

        let any = Crossing::new(Pairing::Any);
        assert!(!any.note(first, false, start) && !any.is_avoided());
    }
}
