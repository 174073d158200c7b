//! Holds, which keep a lookup's hits from eviction and from nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kvmesh_protocol::limits::{MAX_KEYS_PER_CALL, check_count};
use kvmesh_protocol::{HoldFor, HoldId, Rehold, Response};

use super::Outcome;
use super::reads::{Finder, check_keys};
use crate::catalog::{Mark, charge, footprint};
use crate::eviction::Slot;
use crate::state::State;

/// Past either bound the oldest hold gives way, as it does past the share of the pool.
const MAX_HOLDS: usize = 1 << 18;
const MAX_HELD_KEYS: usize = 1 << 22;

/// The held keys that one tick lets lapse, give or take one hold.
const LAPSE_STEP: usize = 8192;

struct Hold {
    id: HoldId,
    until: Duration,
    /// Each with the generation of its mark.
    slots: Vec<(Slot, u16)>,
}

/// Holds are numbered by age.
#[derive(Default)]
pub struct Holds {
    by_age: BTreeMap<u64, Hold>,
    ages: BTreeMap<HoldId, u64>,
    by_deadline: BTreeSet<(Duration, u64)>,
    made: u64,
    keys: usize,
}

impl Holds {
    /// Makes a hold or moves its deadline, and gives its age.
    fn open(&mut self, id: HoldId, until: Duration) -> u64 {
        self.made += 1;
        let age = *self.ages.entry(id).or_insert(self.made);
        let hold = self.by_age.entry(age).or_insert(Hold { id, until, slots: Vec::new() });
        self.by_deadline.remove(&(hold.until, age));
        hold.until = hold.until.max(until);
        self.by_deadline.insert((hold.until, age));
        age
    }
}

impl State {
    /// Holds as many of `slots`, from the first on, as the share of the pool allows.
    pub(super) fn hold(&mut self, request: &HoldFor, slots: impl Iterator<Item = Slot>) {
        let limit = (self.catalog.memory_bytes as f64 * self.settings.hold_share) as u64;
        let age =
            self.leader.holds.open(request.id, self.leader.now.saturating_add(request.duration));
        let mut added = Vec::new();
        for slot in slots {
            let object = self.object(slot);
            let bytes = charge(footprint(object.size), object.wanted);
            if bytes > limit {
                continue;
            }
            // First, so that an older hold on the same object can end without any effect on it.
            let mark = self.catalog.mark(slot);
            self.catalog.set_mark(slot, Mark { holds: mark.holds + 1, ..mark });
            self.leader.holds.keys += 1;
            if !self.give_way_to(age, limit) {
                self.unhold(slot, mark.generation);
                break;
            }
            added.push((slot, mark.generation));
        }
        let hold = self.leader.holds.by_age.get_mut(&age).expect("only other holds gave way");
        hold.slots.append(&mut added);
        if hold.slots.is_empty() {
            self.end_hold(age);
        }
    }

    pub(super) fn rehold(&mut self, Rehold { namespace, keys, hold }: &Rehold) -> Outcome {
        check_keys(namespace, keys)?;
        let finder = Finder::new(self, namespace);
        let slots: Vec<_> = keys.iter().filter_map(|key| finder.readable(self, key).ok()).collect();
        self.hold(hold, slots.into_iter().map(|(slot, _)| slot));
        Ok(Response::Done)
    }

    pub(super) fn release(&mut self, holds: &[HoldId]) -> Outcome {
        check_count("holds", holds.len(), MAX_KEYS_PER_CALL)?;
        for id in holds {
            if let Some(&age) = self.leader.holds.ages.get(id) {
                self.end_hold(age);
            }
        }
        Ok(Response::Done)
    }

    pub(super) fn release_all_holds(&mut self) {
        while let Some(&age) = self.leader.holds.by_age.keys().next() {
            self.end_hold(age);
        }
    }

    /// True if more have lapsed than one step ends.
    pub(super) fn lapse_holds(&mut self) -> bool {
        let mut work = 0;
        while let Some(&(until, age)) = self.leader.holds.by_deadline.first()
            && until <= self.leader.now
        {
            if work >= LAPSE_STEP {
                return true;
            }
            work += 1 + self.end_hold(age);
        }
        false
    }

    /// Ends other holds, oldest first, until all are within their bounds.
    fn give_way_to(&mut self, age: u64, limit: u64) -> bool {
        loop {
            let holds = &self.leader.holds;
            let few = holds.keys <= MAX_HELD_KEYS && holds.by_age.len() <= MAX_HOLDS;
            if few && self.catalog.held_bytes <= limit {
                return true;
            }
            let Some(&oldest) = holds.by_age.keys().find(|&&other| other != age) else {
                return false;
            };
            self.leader.totals.counters.holds_displaced += 1;
            self.end_hold(oldest);
        }
    }

    /// Gives the number of its keys.
    fn end_hold(&mut self, age: u64) -> usize {
        let holds = &mut self.leader.holds;
        let Hold { id, until, slots } = holds.by_age.remove(&age).expect("the hold exists");
        holds.ages.remove(&id);
        holds.by_deadline.remove(&(until, age));
        slots.iter().for_each(|&(slot, generation)| self.unhold(slot, generation));
        slots.len()
    }

    fn unhold(&mut self, slot: Slot, generation: u16) {
        self.leader.holds.keys -= 1;
        let mark = self.catalog.mark(slot);
        if mark.generation == generation {
            self.catalog.set_mark(slot, Mark { holds: mark.holds.saturating_sub(1), ..mark });
        }
    }
}
