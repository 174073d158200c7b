//! This client's own view of its links to stores.
//!
//! A failed or slow transfer steers the client away from that store at once. The store is taken
//! back when a probe in the background finds it well, so that no call pays for finding out. Each
//! strike doubles the wait before the next probe.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use kvmesh_protocol::wire::{Address, Incarnation, RegionId};
use kvmesh_protocol::{LinkFault, LinkReport, Route, StoreId};

use super::speeds::{Flow, Sample, Speeds};

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// A slow store would often pass a probe that came at once, on its link's burst allowance.
const SHORTEST_SLOW_BACKOFF: Duration = Duration::from_secs(1);
/// How often a store is probed while calls fail for want of it.
const WANTED_BACKOFF: Duration = Duration::from_secs(1);
const STRIKES_LAST: Duration = Duration::from_secs(120);
/// A store is forgotten once the leader has not vouched for its existence for this long.
const TROUBLE_LASTS: Duration = Duration::from_secs(600);

/// What the client makes of a store, the worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    /// It failed a probe, or was silent for long. Its objects are not hits for this client.
    Unreachable,
    /// It may be unreachable, which a probe is to settle.
    Doubtful,
    Slow,
    Good,
}

/// Where a probe goes.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    pub store: StoreId,
    pub address: Address,
    /// The engine and segment, if the store is known from a route.
    pub segment: Option<(Incarnation, RegionId)>,
}

impl From<&Route> for Endpoint {
    fn from(route: &Route) -> Self {
        let segment = Some((route.incarnation, route.region));
        Self { store: route.store, address: route.address.clone(), segment }
    }
}

struct Trouble {
    endpoint: Endpoint,
    standing: Standing,
    /// `None` while a probe is running.
    probe_due: Option<Instant>,
    /// When it began, or a probe last ended.
    probed: Instant,
    vouched_for: Instant,
}

/// It reads no clock: callers pass the time.
#[derive(Default)]
pub(crate) struct StoreHealth {
    troubles: BTreeMap<StoreId, Trouble>,
    /// How many, and when the last came. They outlast a trouble, so that a store which passes
    /// probes and fails calls is left alone for ever longer.
    strikes: HashMap<StoreId, (u32, Instant)>,
    speeds: Speeds,
}

impl StoreHealth {
    pub fn standing(&self, store: StoreId) -> Standing {
        self.troubles.get(&store).map_or(Standing::Good, |trouble| trouble.standing)
    }

    /// The stores whose standing is `at_most` this.
    pub fn troubled(&self, at_most: Standing) -> impl Iterator<Item = &Endpoint> {
        self.troubles.values().filter(move |it| it.standing <= at_most).map(|it| &it.endpoint)
    }

    /// In bytes a second.
    pub fn rate(&self, store: StoreId, flow: Flow) -> Option<f64> {
        self.speeds.rate(store, flow)
    }

    /// Whether the latest transfer that was measured went through a mapping.
    pub fn is_mapped(&self, store: StoreId, flow: Flow) -> bool {
        self.speeds.is_mapped(store, flow)
    }

    /// The rate that the good stores other than `store` reach over the network.
    pub fn rate_of_others(&self, store: StoreId, flow: Flow) -> Option<f64> {
        self.speeds.usual_rate(flow, |other| other != store && !self.troubles.contains_key(&other))
    }

    /// Returns for how long the store has now been lagging.
    pub fn note_speed(&mut self, store: StoreId, flow: Flow, it: Sample, now: Instant) -> Duration {
        self.speeds.record(store, flow, it, now)
    }

    /// A transfer succeeded. That says nothing of a slow store, which only a probe clears.
    pub fn note_answer(&mut self, store: StoreId) {
        if self.standing(store) < Standing::Slow {
            self.troubles.remove(&store);
        }
    }

    /// Lowers the store's standing to `standing`. Further failures before its probe are no new
    /// strikes, because concurrent calls meet the same fault.
    pub fn note_trouble(&mut self, endpoint: Endpoint, standing: Standing, now: Instant) {
        let store = endpoint.store;
        if let Some(trouble) = self.troubles.get_mut(&store) {
            (trouble.endpoint, trouble.standing) = (endpoint, trouble.standing.min(standing));
            if standing < Standing::Slow {
                self.note_wanted(store);
            }
        } else {
            let due = now + self.strike(store, standing, now);
            self.begin_trouble(endpoint, standing, due, now);
        }
    }

    /// Puts a store in doubt until it has answered a probe, with no strike.
    pub fn question(&mut self, endpoint: Endpoint, now: Instant) {
        self.begin_trouble(endpoint, Standing::Doubtful, now, now);
    }

    /// A call did without the store, so its next probe comes soon.
    pub fn note_wanted(&mut self, store: StoreId) {
        if let Some(Trouble { probe_due: Some(due), probed, .. }) = self.troubles.get_mut(&store) {
            *due = (*due).min(*probed + WANTED_BACKOFF);
        }
    }

    /// Claims a probe that is due. Its outcome must go to [`Self::end_probe`].
    pub fn begin_probe(&mut self, now: Instant) -> Option<(Endpoint, Standing)> {
        let mut troubles = self.troubles.values_mut();
        let trouble = troubles.find(|it| it.probe_due.is_some_and(|due| due <= now))?;
        trouble.probe_due = None;
        Some((trouble.endpoint.clone(), trouble.standing))
    }

    pub fn end_probe(&mut self, store: StoreId, found: Standing, now: Instant) {
        // A transfer may have cleared the store meanwhile.
        let is_awaited = |it: &Trouble| it.probe_due.is_none();
        if !self.troubles.get(&store).is_some_and(is_awaited) {
            return;
        }
        let trouble = self.troubles.remove(&store).expect("it was just found");
        if found == Standing::Good {
            return self.speeds.forget(store);
        }
        let probe_due = Some(now + self.strike(store, found, now).max(FIRST_BACKOFF));
        self.troubles.insert(store, Trouble { standing: found, probe_due, probed: now, ..trouble });
    }

    /// What the leader should know. One slow transfer is left out, as it may be chance.
    pub fn faults(&self) -> Vec<(StoreId, LinkFault)> {
        let faults = self.troubles.iter().filter_map(|(&store, trouble)| match trouble.standing {
            Standing::Unreachable => Some((store, LinkFault::Unreachable)),
            Standing::Slow if self.strikes.get(&store)?.0 > 1 => Some((store, LinkFault::Slow)),
            _ => None,
        });
        faults.take(LinkReport::MAX_FAULTS).collect()
    }

    /// The leader says whether the cluster still has the store.
    pub fn note_membership(&mut self, store: StoreId, is_member: bool, now: Instant) {
        match self.troubles.get_mut(&store) {
            Some(trouble) if is_member => trouble.vouched_for = now,
            _ => drop(self.troubles.remove(&store)),
        }
    }

    pub fn expire(&mut self, now: Instant) {
        self.troubles.retain(|_, trouble| now < trouble.vouched_for + TROUBLE_LASTS);
        self.strikes.retain(|_, (_, last)| now < *last + STRIKES_LAST);
        self.speeds.expire(now);
    }

    fn begin_trouble(
        &mut self,
        endpoint: Endpoint,
        standing: Standing,
        due: Instant,
        now: Instant,
    ) {
        let trouble =
            Trouble { endpoint, standing, probe_due: Some(due), probed: now, vouched_for: now };
        self.troubles.entry(trouble.endpoint.store).or_insert(trouble);
    }

    /// Counts a strike, and returns how long the next probe should wait.
    fn strike(&mut self, store: StoreId, standing: Standing, now: Instant) -> Duration {
        let (strikes, last) = self.strikes.entry(store).or_insert((0, now));
        let earlier = std::mem::replace(strikes, strikes.saturating_add(1)).min(16);
        *last = now;
        let backoff = match standing {
            Standing::Slow => SHORTEST_SLOW_BACKOFF * (1 << earlier),
            _ => FIRST_BACKOFF * ((1 << earlier) / 2),
        };
        backoff.min(LONGEST_BACKOFF)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORE: StoreId = StoreId(1);

    fn endpoint(store: StoreId) -> Endpoint {
        Endpoint { store, address: "store:1".parse().unwrap(), segment: None }
    }

    /// Advances to the next probe, ends it with `found`, and returns the milliseconds waited.
    fn probe(health: &mut StoreHealth, now: &mut Instant, found: Standing) -> u128 {
        let start = *now;
        while health.begin_probe(*now).is_none() {
            *now += Duration::from_millis(100);
        }
        health.end_probe(STORE, found, *now);
        (*now - start).as_millis()
    }

    #[test]
    fn probes_back_off_unless_a_call_wants_the_store() {
        let (mut health, mut now) = (StoreHealth::default(), Instant::now());
        health.note_trouble(endpoint(STORE), Standing::Doubtful, now);
        assert_eq!(health.faults(), []);
        let waits = [(); 9].map(|()| probe(&mut health, &mut now, Standing::Unreachable));
        assert_eq!(waits, [0, 500, 1000, 2000, 4000, 8000, 16_000, 30_000, 30_000]);
        assert_eq!(health.faults(), [(STORE, LinkFault::Unreachable)]);
        health.note_wanted(STORE);
        assert_eq!(probe(&mut health, &mut now, Standing::Good), 1000);
        assert_eq!(health.standing(STORE), Standing::Good);
    }

    #[test]
    fn a_store_that_passes_probes_and_slows_calls_is_left_alone_for_longer() {
        let (mut health, mut now) = (StoreHealth::default(), Instant::now());
        let waits = [(); 3].map(|()| {
            (0..10).for_each(|_| health.note_trouble(endpoint(STORE), Standing::Slow, now));
            health.note_answer(STORE);
            probe(&mut health, &mut now, Standing::Good)
        });
        assert_eq!(waits, [1000, 2000, 4000]);
    }

    #[test]
    fn a_store_is_compared_with_good_stores_on_the_network() {
        let (mut health, now) = (StoreHealth::default(), Instant::now());
        for (id, rate, is_networked) in
            [(1, 7.0, true), (2, 5.0, true), (3, 6.0, true), (4, 9e9, false)]
        {
            health.note_speed(
                StoreId(id),
                Flow::Read,
                Sample { rate, is_networked, lag: None },
                now,
            );
        }
        assert_eq!(health.rate_of_others(STORE, Flow::Read), Some(6.0));
        health.note_trouble(endpoint(StoreId(3)), Standing::Slow, now);
        assert_eq!(health.rate_of_others(STORE, Flow::Read), Some(5.0));
        assert_eq!(health.rate_of_others(STORE, Flow::Write), None);
    }
}
