//! The rails to one peer: which are up, which are backing off after a failure, and a pool of
//! connections on each.
//!
//! This does no I/O and reads no clock. It is given the time, and says what to connect.

use std::time::{Duration, Instant};

use super::topology::{Distance, Rail, nearest_rails};
use crate::Error;

/// A job has exclusive use of its connections. It takes further ones on a rail only while fewer
/// than half of these are in use, so at least 16 jobs can use a rail at once.
const CONNECTIONS_PER_RAIL: usize = 32;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(8);

pub(super) struct Rails<C> {
    states: Vec<State<C>>,
    /// The first error since a connection was last made.
    pub first_error: Option<Error>,
}

struct State<C> {
    rail: Rail,
    idle: Vec<C>,
    /// Idle connections, and those checked out.
    open: usize,
    connecting: usize,
    down: Option<Down>,
}

struct Down {
    at: Instant,
    /// Zero until a new connection has failed too, since only the old one may be at fault.
    backoff: Duration,
}

/// What a job asks of the rails.
pub(super) struct Demand<'a> {
    /// From the memory to each port, at each end.
    pub local: &'a [Distance],
    pub remote: &'a [Distance],
    pub allowed: &'a dyn Fn(Rail) -> bool,
    /// Whether to use crossed rails only if no other is left.
    pub avoid_crossed: bool,
    /// When the job began, if it has no other transport. Rather than fail, it then ignores the
    /// backoff of rails that went down before that.
    pub no_fallback_since: Option<Instant>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Selection {
    /// The rails to use or wait for. With none, the job cannot be done.
    pub usable: Vec<Rail>,
    /// Rails that are down and due for a retry, which is made in the background.
    pub retry: Vec<Rail>,
}

impl<C> Rails<C> {
    pub fn new(rails: Vec<Rail>) -> Self {
        let state = |rail| State { rail, idle: Vec::new(), open: 0, connecting: 0, down: None };
        Self { states: rails.into_iter().map(state).collect(), first_error: None }
    }

    pub fn has(&self, rail: Rail) -> bool {
        self.states.iter().any(|state| state.rail == rail)
    }

    pub fn plan(&self, now: Instant, demand: &Demand) -> Selection {
        let mut states: Vec<_> =
            self.states.iter().filter(|it| (demand.allowed)(it.rail)).collect();
        // Rails that are known to work come first, so they win a port that two rails share.
        states.sort_by_key(|state| state.open == 0 || state.down.is_some());
        let nearest = |may_retry: &dyn Fn(&Down) -> bool| {
            let kept = states.iter().filter(|state| state.down.as_ref().is_none_or(may_retry));
            let rails = kept.map(|state| state.rail);
            let avoid_crossed = demand.avoid_crossed && rails.clone().any(|rail| !rail.is_crossed);
            let rails = rails.filter(move |rail| !(avoid_crossed && rail.is_crossed));
            nearest_rails(rails, demand.local, demand.remote)
        };
        let mut usable = nearest(&|_| false);
        if states.iter().all(|state| state.down.is_none()) {
            return Selection { usable, retry: Vec::new() };
        }
        if usable.is_empty() {
            let no_fallback = |at| demand.no_fallback_since.is_some_and(|since| at < since);
            usable = nearest(&|down| down.backoff.is_zero() || no_fallback(down.at));
        }
        let mut retry = nearest(&|down| down.at + down.backoff <= now);
        retry.retain(|rail| {
            !usable.contains(rail) && states.iter().any(|it| it.rail == *rail && it.down.is_some())
        });
        Selection { usable, retry }
    }

    pub fn check_out(&mut self, rail: Rail, fits: impl Fn(&C) -> bool) -> Option<C> {
        let idle = &mut self.state(rail).idle;
        idle.iter().rposition(fits).map(|at| idle.remove(at))
    }

    /// Whether a job that has a connection on `rail` may take another.
    pub fn has_spare_room(&mut self, rail: Rail) -> bool {
        let state = self.state(rail);
        state.open - state.idle.len() < CONNECTIONS_PER_RAIL / 2
    }

    /// Returns a checked-out connection, or `None` if it was destroyed.
    pub fn check_in(&mut self, rail: Rail, connection: Option<C>) {
        let state = self.state(rail);
        match connection.filter(|_| state.down.is_none()) {
            Some(connection) => state.idle.push(connection),
            None => state.open -= 1,
        }
    }

    /// Whether the caller should now make a connection. If so, it reports to
    /// [`Self::end_connecting`]. The longest unused connection makes room if need be. An urgent
    /// caller does not wait for one that is being made, whose probe may outlast its deadline.
    pub fn begin_connecting(&mut self, rail: Rail, is_urgent: bool) -> bool {
        let state = self.state(rail);
        let taken = state.open + state.connecting;
        if state.connecting > 0 && !is_urgent || taken - state.idle.len() >= CONNECTIONS_PER_RAIL {
            return false;
        }
        if taken == CONNECTIONS_PER_RAIL {
            state.idle.remove(0);
            state.open -= 1;
        }
        state.connecting += 1;
        true
    }

    /// Returns true if this brought a rail back up.
    pub fn end_connecting(&mut self, rail: Rail, connection: Option<C>) -> bool {
        self.state(rail).connecting -= 1;
        let Some(connection) = connection else { return false };
        self.first_error = None;
        let state = self.state(rail);
        state.open += 1;
        state.idle.push(connection);
        state.down.take().is_some()
    }

    /// Marks a rail as down because a connection broke. Returns true if it was up.
    pub fn broke(&mut self, rail: Rail, now: Instant, error: Error) -> bool {
        self.first_error.get_or_insert(error);
        let state = self.state(rail);
        state.open -= state.idle.drain(..).count();
        let was_in_use = state.down.is_none();
        state.down.get_or_insert(Down { at: now, backoff: Duration::ZERO });
        was_in_use
    }

    /// Marks a rail as down because connecting failed, with exponential backoff.
    pub fn unreachable(&mut self, rail: Rail, now: Instant, error: Error) -> bool {
        let was_in_use = self.broke(rail, now, error);
        if let Some(down) = &mut self.state(rail).down {
            *down =
                Down { at: now, backoff: (down.backoff * 2).clamp(FIRST_BACKOFF, LONGEST_BACKOFF) };
        }
        was_in_use
    }

    fn state(&mut self, rail: Rail) -> &mut State<C> {
        self.states.iter_mut().find(|state| state.rail == rail).expect("rails come from this list")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: Rail = Rail { local: 0, remote: 0, is_crossed: false };
    const B: Rail = Rail { local: 1, remote: 1, is_crossed: false };
    const CROSSED: [Rail; 2] = [
        Rail { local: 0, remote: 1, is_crossed: true },
        Rail { local: 1, remote: 0, is_crossed: true },
    ];

    fn plan(rails: &Rails<u8>, now: Instant, no_fallback_since: Option<Instant>) -> [Vec<Rail>; 2] {
        let far = &[Distance::Far; 2];
        let plan = rails.plan(
            now,
            &Demand {
                local: far,
                remote: far,
                allowed: &|_| true,
                avoid_crossed: false,
                no_fallback_since,
            },
        );
        [plan.usable, plan.retry]
    }

    fn connect(rails: &mut Rails<u8>, rail: Rail, connection: u8) -> bool {
        assert!(rails.begin_connecting(rail, false));
        rails.end_connecting(rail, Some(connection))
    }

    #[test]
    fn a_failed_rail_backs_off_longer_each_time_and_is_taken_back() {
        let (mut rails, mut now) = (Rails::new([[A, B], CROSSED].concat()), Instant::now());
        assert_eq!(plan(&rails, now, None), [vec![A, B], vec![]]);
        connect(&mut rails, A, 0);
        connect(&mut rails, B, 0);
        rails.broke(A, now, Error::declined("down"));
        for backoff in [250, 500, 1000, 2000, 4000, 8000, 8000].map(Duration::from_millis) {
            assert_eq!(plan(&rails, now, None), [vec![B], vec![A]]);
            rails.unreachable(A, now, Error::declined("down"));
            assert!(!plan(&rails, now + backoff / 2, None)[1].contains(&A));
            now += backoff;
        }
        assert!(connect(&mut rails, A, 0));
        assert_eq!(plan(&rails, now, None), [vec![A, B], vec![]]);
    }

    #[test]
    fn only_a_job_with_no_other_transport_waits_for_a_rail_that_is_backing_off() {
        let (mut rails, start) = (Rails::new(vec![A]), Instant::now());
        let later = start + FIRST_BACKOFF / 2;
        rails.unreachable(A, start, Error::declined("down"));
        assert_eq!(plan(&rails, later, None)[0], []);
        assert_eq!(plan(&rails, later, Some(later))[0], [A]);
        rails.unreachable(A, later, Error::declined("down"));
        assert_eq!(plan(&rails, later, Some(later))[0], []);
    }

    #[test]
    fn a_full_rail_gives_up_idle_connections_but_not_those_in_use() {
        let mut rails = Rails::new(vec![A]);
        for number in 0..=CONNECTIONS_PER_RAIL {
            connect(&mut rails, A, number as u8);
        }
        assert_eq!(rails.check_out(A, |number| *number == 0), None);
        assert_eq!(
            std::iter::from_fn(|| rails.check_out(A, |_| true)).count(),
            CONNECTIONS_PER_RAIL
        );
        assert!(!rails.begin_connecting(A, true) && !rails.has_spare_room(A));
        rails.check_in(A, None);
        assert!(rails.begin_connecting(A, true) && !rails.begin_connecting(A, true));
    }
}
