//! The audit trail: one log line for each administrative act and each denial.
//!
//! Lines name a credential by its id, and the cluster token as `root`. No secret reaches them.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::credential::{CredentialId, Principal};

/// The `tracing` target of the lines.
pub const TARGET: &str = "kvmesh_audit";

/// One source may log this many lines at once, and then one for each [`REFILL`].
const BURST: u32 = 100;
const REFILL: Duration = Duration::from_secs(1);

/// Who makes a request.
#[derive(Clone, Copy, Debug)]
pub enum Actor {
    /// It has proved who it is.
    Proved(Principal),
    /// It has proved nothing, and may have named a credential.
    Unproven(Option<CredentialId>),
}

/// Logs an administrative act. Only those of a team's credential are rate-limited.
pub fn act(principal: Principal, from: &str, action: &str, outcome: &str) {
    let suppressed = match principal.credential() {
        None => 0,
        Some(id) => match LIMITS.admit(Source::Credential(id)) {
            Some(suppressed) => suppressed,
            None => return,
        },
    };
    let (credential, suppressed) = (principal.to_string(), Some(suppressed).filter(|it| *it > 0));
    tracing::info!(target: TARGET, credential, from, action, outcome, suppressed, "audit");
}

/// Logs a denial. Each credential has its own rate limit, so that one flood hides no other denial.
pub fn denial(actor: Actor, from: &str, action: &str, reason: &str) {
    let (source, credential) = match actor {
        Actor::Proved(it) => {
            (it.credential().map_or(Source::Token, Source::Credential), it.to_string())
        }
        Actor::Unproven(id) => (Source::Unproven, id.map_or("none".into(), |id| id.to_string())),
    };
    let Some(suppressed) = LIMITS.admit(source) else { return };
    let (outcome, suppressed) = ("denied", Some(suppressed).filter(|it| *it > 0));
    tracing::warn!(target: TARGET, credential, from, action, outcome, reason, suppressed, "audit");
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Token,
    Credential(CredentialId),
    /// These share one limit, because anyone can make up ids.
    Unproven,
}

struct Limits(Mutex<BTreeMap<Source, Bucket>>);

static LIMITS: Limits = Limits(Mutex::new(BTreeMap::new()));

impl Limits {
    fn admit(&self, source: Source) -> Option<u64> {
        let (mut buckets, now) =
            (self.0.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        buckets.entry(source).or_insert(Bucket { full_at: now, suppressed: 0 }).admit(now)
    }
}

struct Bucket {
    /// When it will allow a whole burst again.
    full_at: Instant,
    suppressed: u64,
}

impl Bucket {
    /// If a line may be logged, how many were left out since the last.
    fn admit(&mut self, now: Instant) -> Option<u64> {
        let full_at = self.full_at.max(now) + REFILL;
        if full_at > now + BURST * REFILL {
            self.suppressed += 1;
            return None;
        }
        self.full_at = full_at;
        Some(std::mem::take(&mut self.suppressed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_to_a_burst_and_the_next_line_counts_the_rest() {
        let now = Instant::now();
        let mut bucket = Bucket { full_at: now, suppressed: 0 };
        assert_eq!((0..1000).filter_map(|_| bucket.admit(now)).count(), 100);
        assert_eq!([(); 2].map(|()| bucket.admit(now + REFILL)), [Some(900), None]);
    }
}
