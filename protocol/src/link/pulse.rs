//! When a silent leader is pinged, and when another is looked for.

use std::time::{Duration, Instant};

/// A request that is unanswered for this long has the leader pinged.
pub(super) const OVERDUE_AFTER: Duration = Duration::from_millis(100);
/// A little longer than a writer's heartbeat, which then does the job.
const IDLE_PING_AFTER: Duration = Duration::from_millis(600);
/// Bounds on the silence before a ping, and on the time that it then gets before a search starts.
const LEAST_PATIENCE: Duration = Duration::from_millis(100);
const MOST_PATIENCE: Duration = Duration::from_secs(1);
/// Past this, the fault may be in the connection, so a new one to the same leader will do.
pub(super) const GIVE_UP_AFTER: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Ping,
    Search,
}

/// What one connection has lately heard from its leader.
///
/// A search costs every master a handshake. If all callers of an overloaded leader searched, that
/// would keep it overloaded, so patience grows with the time that answers have needed.
pub(super) struct Pulse {
    heard_at: Instant,
    pinged_at: Option<Instant>,
    patience: Duration,
}

impl Pulse {
    pub fn new(now: Instant) -> Self {
        Self { heard_at: now, pinged_at: None, patience: LEAST_PATIENCE }
    }

    /// Notes an answer, to a request that has waited this long.
    pub fn hear(&mut self, now: Instant, waited: Duration) {
        // Each answer in time halves it, so that one stall does not slow the next failover.
        let needed = self.pinged_at.take().map_or(waited, |pinged_at| waited.max(now - pinged_at));
        self.patience = (2 * needed).max(self.patience / 2).clamp(LEAST_PATIENCE, MOST_PATIENCE);
        self.heard_at = now;
    }

    pub fn note_ping(&mut self, now: Instant) {
        self.pinged_at = Some(now);
    }

    /// What to do if the silence lasts, and when. `overdue_at` is the earliest of any open request.
    pub fn next(&self, overdue_at: Option<Instant>) -> (Step, Instant) {
        if let Some(pinged_at) = self.pinged_at {
            return (Step::Search, pinged_at + self.patience);
        }
        let idle = self.heard_at + IDLE_PING_AFTER;
        let due = overdue_at.map_or(idle, |overdue_at| overdue_at.min(idle));
        (Step::Ping, due.max(self.heard_at + self.patience))
    }

    /// The pause between two questions to another master, while this leader may only be slow.
    pub fn search_pause(&self) -> Duration {
        self.patience / 2
    }

    pub fn is_given_up(&self, now: Instant) -> bool {
        self.pinged_at.is_some_and(|pinged_at| now - pinged_at >= GIVE_UP_AFTER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Pings at `now`, and returns how long the leader gets.
    fn ping(pulse: &mut Pulse, now: Instant) -> Duration {
        pulse.note_ping(now);
        let (step, at) = pulse.next(None);
        assert_eq!(step, Step::Search);
        at - now
    }

    #[test]
    fn a_slow_leader_gets_more_time_until_it_is_quick_again() {
        let (start, slow) = (Instant::now(), Duration::from_millis(400));
        let mut pulse = Pulse::new(start);
        assert!(ping(&mut pulse, start) < slow);
        pulse.hear(start + slow, Duration::ZERO);
        assert!(ping(&mut pulse, start + slow) > slow);
        (0..3).for_each(|_| pulse.hear(start + slow, Duration::ZERO));
        assert_eq!(ping(&mut pulse, start + slow), LEAST_PATIENCE);
    }
}
