//! Holds, which protect a lookup's hits from eviction. They do not prevent removal or expiry.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kvmesh_protocol::{HoldFor, HoldId};

use super::context::Context;
use crate::catalog::{Catalog, Mark, charge, footprint};
use crate::eviction::Slot;

/// Past either limit, as past [`Settings::hold_share`](crate::Settings), the oldest hold is ended.
const MAX_HOLDS: usize = 1 << 18;
const MAX_HELD_KEYS: usize = 1 << 22;

/// About how many keys one tick releases from expired holds.
const EXPIRY_STEP: usize = 8192;

struct Hold {
    id: HoldId,
    until: Duration,
    /// Each with its [`Mark::generation`] when it was held.
    slots: Vec<(Slot, u16)>,
}

/// All holds, numbered in order of creation.
#[derive(Default)]
pub struct Holds {
    by_number: BTreeMap<u64, Hold>,
    numbers: BTreeMap<HoldId, u64>,
    by_deadline: BTreeSet<(Duration, u64)>,
    last_number: u64,
    held_keys: usize,
}

impl Holds {
    /// Holds as many of `slots`, from the first on, as the share of the pool allows.
    pub fn hold(&mut self, cx: &mut Context, request: &HoldFor, slots: impl Iterator<Item = Slot>) {
        let limit = (cx.catalog.memory_bytes() as f64 * cx.settings.hold_share) as u64;
        let number = self.open(request.id, cx.now.saturating_add(request.duration));
        let mut added = Vec::new();
        for slot in slots {
            let object = cx.catalog.object(slot);
            if charge(footprint(object.size), object.wanted) > limit {
                continue;
            }
            // Counted first, so that ending an older hold on this object never leaves it unheld.
            let mark = cx.catalog.mark(slot);
            cx.catalog.set_mark(slot, Mark { holds: mark.holds + 1, ..mark });
            self.held_keys += 1;
            if !self.displace_others(cx, number, limit) {
                self.unhold(cx.catalog, slot, mark.generation);
                break;
            }
            added.push((slot, mark.generation));
        }
        let hold = self.by_number.get_mut(&number).expect("only other holds were displaced");
        hold.slots.append(&mut added);
        if hold.slots.is_empty() {
            self.end(cx.catalog, number);
        }
    }

    pub fn release(&mut self, catalog: &mut Catalog, id: HoldId) {
        if let Some(&number) = self.numbers.get(&id) {
            self.end(catalog, number);
        }
    }

    pub fn release_all(&mut self, catalog: &mut Catalog) {
        while let Some(&number) = self.by_number.keys().next() {
            self.end(catalog, number);
        }
    }

    /// Ends some of the holds whose time is up. Returns whether more remain.
    pub fn expire_step(&mut self, cx: &mut Context) -> bool {
        let mut work = 0;
        while let Some(&(until, number)) = self.by_deadline.first()
            && until <= cx.now
        {
            if work >= EXPIRY_STEP {
                return true;
            }
            work += 1 + self.end(cx.catalog, number);
        }
        false
    }

    /// Creates a hold or extends its deadline, and returns its number.
    fn open(&mut self, id: HoldId, until: Duration) -> u64 {
        self.last_number += 1;
        let number = *self.numbers.entry(id).or_insert(self.last_number);
        let hold = self.by_number.entry(number).or_insert(Hold { id, until, slots: Vec::new() });
        self.by_deadline.remove(&(hold.until, number));
        hold.until = hold.until.max(until);
        self.by_deadline.insert((hold.until, number));
        number
    }

    /// Ends other holds, oldest first, until the limits are met. Returns whether they are.
    fn displace_others(&mut self, cx: &mut Context, number: u64, limit: u64) -> bool {
        loop {
            let few = self.held_keys <= MAX_HELD_KEYS && self.by_number.len() <= MAX_HOLDS;
            if few && cx.catalog.held_bytes() <= limit {
                return true;
            }
            let Some(&oldest) = self.by_number.keys().find(|&&other| other != number) else {
                return false;
            };
            cx.stats.counters.holds_displaced += 1;
            self.end(cx.catalog, oldest);
        }
    }

    /// Returns how many keys the hold had.
    fn end(&mut self, catalog: &mut Catalog, number: u64) -> usize {
        let Hold { id, until, slots } = self.by_number.remove(&number).expect("the hold exists");
        self.numbers.remove(&id);
        self.by_deadline.remove(&(until, number));
        slots.iter().for_each(|&(slot, generation)| self.unhold(catalog, slot, generation));
        slots.len()
    }

    fn unhold(&mut self, catalog: &mut Catalog, slot: Slot, generation: u16) {
        self.held_keys -= 1;
        let mark = catalog.mark(slot);
        if mark.generation == generation {
            catalog.set_mark(slot, Mark { holds: mark.holds.saturating_sub(1), ..mark });
        }
    }
}
