//! A link's rails: which work, which are resting after a failure, and their idle connections.
//!
//! This is bookkeeping alone. It is handed the time, and says what to connect.

use std::time::{Duration, Instant};

use super::topology::{Distance, Rail, nearest_rails};
use crate::Error;

/// A job has its connections to itself, so this many jobs can use a rail at once.
const CONNECTIONS_PER_RAIL: usize = 16;
const FIRST_REST: Duration = Duration::from_millis(250);
const LONGEST_REST: Duration = Duration::from_secs(8);

pub(super) struct Rails<C> {
    states: Vec<State<C>>,
    /// The first thing that went wrong since a connection was last made.
    pub trouble: Option<Error>,
}

struct State<C> {
    rail: Rail,
    idle: Vec<C>,
    /// Idle connections, and those lent out.
    open: usize,
    connecting: bool,
    dropped: Option<Dropped>,
}

struct Dropped {
    at: Instant,
    /// Zero until a new connection has failed too, since only the old one may be at fault.
    rest: Duration,
}

/// What a job asks of the rails.
pub(super) struct Need<'a> {
    /// From the memory to each port, at each end.
    pub local: &'a [Distance],
    pub remote: &'a [Distance],
    pub allowed: &'a dyn Fn(Rail) -> bool,
    /// Set if the job has no other transport, to when it began. It then tries a rail that failed
    /// before that time sooner than fail itself.
    pub insists_since: Option<Instant>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Plan {
    /// The rails to use or wait for. With none, the job cannot be done.
    pub usable: Vec<Rail>,
    /// Dropped rails that are due another try, which no job should wait for.
    pub retry: Vec<Rail>,
}

impl<C> Rails<C> {
    pub fn new(rails: Vec<Rail>) -> Self {
        let state =
            |rail| State { rail, idle: Vec::new(), open: 0, connecting: false, dropped: None };
        Self { states: rails.into_iter().map(state).collect(), trouble: None }
    }

    pub fn plan(&self, now: Instant, need: &Need) -> Plan {
        let mut states: Vec<_> = self.states.iter().filter(|it| (need.allowed)(it.rail)).collect();
        // A rail that is known to work keeps its ports.
        states.sort_by_key(|state| state.open == 0 || state.dropped.is_some());
        let nearest = |excused: &dyn Fn(&Dropped) -> bool| {
            let kept = states.iter().filter(|state| state.dropped.as_ref().is_none_or(excused));
            nearest_rails(kept.map(|state| state.rail), need.local, need.remote)
        };
        let mut usable = nearest(&|_| false);
        if states.iter().all(|state| state.dropped.is_none()) {
            return Plan { usable, retry: Vec::new() };
        }
        if usable.is_empty() {
            let insists = |at| need.insists_since.is_some_and(|since| at < since);
            usable = nearest(&|dropped| dropped.rest.is_zero() || insists(dropped.at));
        }
        let mut retry = nearest(&|dropped| dropped.at + dropped.rest <= now);
        retry.retain(|rail| {
            !usable.contains(rail)
                && states.iter().any(|it| it.rail == *rail && it.dropped.is_some())
        });
        Plan { usable, retry }
    }

    pub fn lend(&mut self, rail: Rail, fits: impl Fn(&C) -> bool) -> Option<C> {
        let idle = &mut self.state(rail).idle;
        idle.iter().rposition(fits).map(|at| idle.remove(at))
    }

    /// Ends a loan. The connection is absent if it was destroyed.
    pub fn take_back(&mut self, rail: Rail, connection: Option<C>) {
        let state = self.state(rail);
        match connection.filter(|_| state.dropped.is_none()) {
            Some(connection) => state.idle.push(connection),
            None => state.open -= 1,
        }
    }

    /// Whether the caller should now make a connection. If so, it reports to
    /// [`Self::end_connecting`]. The longest unused connection makes room if need be.
    pub fn begin_connecting(&mut self, rail: Rail) -> bool {
        let state = self.state(rail);
        if state.connecting || state.open - state.idle.len() >= CONNECTIONS_PER_RAIL {
            return false;
        }
        if state.open == CONNECTIONS_PER_RAIL {
            state.idle.remove(0);
            state.open -= 1;
        }
        state.connecting = true;
        true
    }

    /// Returns whether this took a dropped rail back.
    pub fn end_connecting(&mut self, rail: Rail, connection: Option<C>) -> bool {
        self.state(rail).connecting = false;
        let Some(connection) = connection else { return false };
        self.trouble = None;
        let state = self.state(rail);
        state.open += 1;
        state.idle.push(connection);
        state.dropped.take().is_some()
    }

    /// Drops a rail on which a connection broke. Returns whether it was in use.
    pub fn broke(&mut self, rail: Rail, now: Instant, error: Error) -> bool {
        self.trouble.get_or_insert(error);
        let state = self.state(rail);
        state.open -= state.idle.drain(..).count();
        let was_in_use = state.dropped.is_none();
        state.dropped.get_or_insert(Dropped { at: now, rest: Duration::ZERO });
        was_in_use
    }

    /// Drops a rail on which no connection could be made, for longer each time.
    pub fn unreachable(&mut self, rail: Rail, now: Instant, error: Error) -> bool {
        let was_in_use = self.broke(rail, now, error);
        if let Some(dropped) = &mut self.state(rail).dropped {
            *dropped =
                Dropped { at: now, rest: (dropped.rest * 2).clamp(FIRST_REST, LONGEST_REST) };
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

    const A: Rail = Rail { local: 0, remote: 0 };
    const B: Rail = Rail { local: 1, remote: 1 };
    const CROSSED: [Rail; 2] = [Rail { local: 0, remote: 1 }, Rail { local: 1, remote: 0 }];

    fn plan(rails: &Rails<u8>, now: Instant, insists_since: Option<Instant>) -> [Vec<Rail>; 2] {
        let far = &[Distance::Far; 2];
        let plan =
            rails.plan(now, &Need { local: far, remote: far, allowed: &|_| true, insists_since });
        [plan.usable, plan.retry]
    }

    fn connect(rails: &mut Rails<u8>, rail: Rail, connection: u8) -> bool {
        assert!(rails.begin_connecting(rail));
        rails.end_connecting(rail, Some(connection))
    }

    #[test]
    fn a_failed_rail_rests_longer_each_time_and_is_taken_back() {
        let (mut rails, mut now) = (Rails::new([[A, B], CROSSED].concat()), Instant::now());
        assert_eq!(plan(&rails, now, None), [vec![A, B], vec![]]);
        connect(&mut rails, A, 0);
        connect(&mut rails, B, 0);
        rails.broke(A, now, Error::declined("down"));
        for rest in [250, 500, 1000, 2000, 4000, 8000, 8000].map(Duration::from_millis) {
            assert_eq!(plan(&rails, now, None), [vec![B], vec![A]]);
            rails.unreachable(A, now, Error::declined("down"));
            assert!(!plan(&rails, now + rest / 2, None)[1].contains(&A));
            now += rest;
        }
        assert!(connect(&mut rails, A, 0));
        assert_eq!(plan(&rails, now, None), [vec![A, B], vec![]]);
    }

    #[test]
    fn only_a_job_with_no_other_transport_waits_for_a_resting_rail() {
        let (mut rails, start) = (Rails::new(vec![A]), Instant::now());
        let later = start + FIRST_REST / 2;
        rails.unreachable(A, start, Error::declined("down"));
        assert_eq!(plan(&rails, later, None)[0], []);
        assert_eq!(plan(&rails, later, Some(later))[0], [A]);
        rails.unreachable(A, later, Error::declined("down"));
        assert_eq!(plan(&rails, later, Some(later))[0], []);
    }

    #[test]
    fn a_full_rail_gives_up_idle_connections_but_not_lent_ones() {
        let mut rails = Rails::new(vec![A]);
        for number in 0..=CONNECTIONS_PER_RAIL {
            connect(&mut rails, A, number as u8);
        }
        assert_eq!(rails.lend(A, |number| *number == 0), None);
        assert_eq!(std::iter::from_fn(|| rails.lend(A, |_| true)).count(), CONNECTIONS_PER_RAIL);
        assert!(!rails.begin_connecting(A));
        rails.take_back(A, None);
        assert!(rails.begin_connecting(A));
    }
}
