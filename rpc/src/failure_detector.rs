//! Decides when to ping a silent leader, and when to search for another.

use std::time::{Duration, Instant};

/// A request that is unanswered for this long has the leader pinged.
pub(crate) const OVERDUE_AFTER: Duration = Duration::from_millis(100);
/// A little longer than a writer's heartbeat, so that writers need no pings.
const IDLE_PING_AFTER: Duration = Duration::from_millis(600);
/// Bounds on the adaptive timeout: the least silence before a ping, and the wait for its answer.
const MIN_TIMEOUT: Duration = Duration::from_millis(100);
const MAX_TIMEOUT: Duration = Duration::from_secs(1);
/// After a ping has gone unanswered for this long, the connection itself may be broken, so a new
/// one to the same leader is accepted.
const GIVE_UP_AFTER: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    Ping,
    Search,
}

/// Tracks how promptly the leader answers on one connection.
///
/// A search costs every master a handshake. If all callers of an overloaded leader searched, that
/// would keep it overloaded, so the timeout grows with the time that answers take.
pub(crate) struct FailureDetector {
    heard_at: Instant,
    pinged_at: Option<Instant>,
    timeout: Duration,
}

impl FailureDetector {
    pub fn new(now: Instant) -> Self {
        Self { heard_at: now, pinged_at: None, timeout: MIN_TIMEOUT }
    }

    /// Notes an answer, to a request that has waited this long.
    pub fn note_answer(&mut self, now: Instant, waited: Duration) {
        // Each prompt answer halves the timeout, so that one stall does not slow the next failover.
        let needed = self.pinged_at.take().map_or(waited, |pinged_at| waited.max(now - pinged_at));
        self.timeout = (2 * needed).max(self.timeout / 2).clamp(MIN_TIMEOUT, MAX_TIMEOUT);
        self.heard_at = now;
    }

    pub fn note_ping(&mut self, now: Instant) {
        self.pinged_at = Some(now);
    }

    /// What to do if the silence lasts, and when. `overdue_at` is the earliest of any open request.
    pub fn next(&self, overdue_at: Option<Instant>) -> (Step, Instant) {
        if let Some(pinged_at) = self.pinged_at {
            return (Step::Search, pinged_at + self.timeout);
        }
        let idle = self.heard_at + IDLE_PING_AFTER;
        let due = overdue_at.map_or(idle, |overdue_at| overdue_at.min(idle));
        (Step::Ping, due.max(self.heard_at + self.timeout))
    }

    /// The pause between two questions to another master, while this leader may only be slow.
    pub fn search_pause(&self) -> Duration {
        self.timeout / 2
    }

    pub fn awaits_ping(&self) -> bool {
        self.pinged_at.is_some()
    }

    pub fn is_given_up(&self, now: Instant) -> bool {
        self.pinged_at.is_some_and(|pinged_at| now - pinged_at >= GIVE_UP_AFTER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Pings at `now`, and returns how long the leader gets.
    fn ping(detector: &mut FailureDetector, now: Instant) -> Duration {
        detector.note_ping(now);
        let (step, at) = detector.next(None);
        assert_eq!(step, Step::Search);
        at - now
    }

    #[test]
    fn a_slow_leader_gets_more_time_until_it_is_quick_again() {
        let (start, slow) = (Instant::now(), Duration::from_millis(400));
        let mut detector = FailureDetector::new(start);
        assert!(ping(&mut detector, start) < slow);
        detector.note_answer(start + slow, Duration::ZERO);
        assert!(ping(&mut detector, start + slow) > slow);
        (0..3).for_each(|_| detector.note_answer(start + slow, Duration::ZERO));
        assert_eq!(ping(&mut detector, start + slow), MIN_TIMEOUT);
    }
}
