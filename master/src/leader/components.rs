//! The parts of a leader that request handlers combine.

use kvmesh_protocol::{HoldFor, Purpose};

use super::context::Context;
use super::gc::Gc;
use super::holds::Holds;
use super::orders::Orders;
use super::placement::Placement;
use super::recency::Recency;
use super::reclaim::Reclaimer;
use super::repair::{Movers, Repair};
use super::spread::Spread;
use super::tiering::Tiering;
use super::watches::Watches;
use super::writers::Writers;
use crate::catalog::{Availability, Mark};
use crate::eviction::Slot;

/// One key that a lookup found.
#[derive(Clone, Copy)]
pub struct Hit {
    pub slot: Slot,
    pub availability: Availability,
    /// Whether the answer has its placements. If not, a get follows, which is not a second use.
    pub placed: bool,
}

/// The result of a locate request.
pub struct Lookup {
    pub namespace: String,
    pub purpose: Purpose,
    pub hold: Option<HoldFor>,
    pub hits: Vec<Hit>,
    pub missed: usize,
}

/// Each component keeps its fields private, and is handed the other components that it needs.
#[derive(Default)]
pub struct Components {
    pub writers: Writers,
    pub holds: Holds,
    pub recency: Recency,
    pub orders: Orders,
    pub placement: Placement,
    pub reclaimer: Reclaimer,
    pub tiering: Tiering,
    pub repair: Repair,
    pub spread: Spread,
    pub gc: Gc,
    pub watches: Watches,
    /// A lookup that is answered but not yet recorded. The next call records it first.
    pub deferred_lookup: Option<Lookup>,
}

impl Components {
    /// Counts a lookup's hits as uses, holds them, and queues those on disk for promotion.
    pub fn record_lookup(&mut self, cx: &mut Context, lookup: Lookup) {
        let Lookup { namespace, purpose, hold, hits, missed } = lookup;
        let counted = match purpose {
            Purpose::Exists => hits.len(),
            _ => self.use_hits(cx, &hits, missed, purpose == Purpose::Get),
        };
        cx.stats.count_lookups(cx.catalog, &namespace, counted, missed);
        if let Some(hold) = hold {
            self.holds.hold(cx, &hold, hits.iter().map(|hit| hit.slot));
        }
    }

    /// Does the bookkeeping that the last request put off so that its answer could be sent sooner.
    /// It changes nothing that is replicated.
    pub fn run_deferred(&mut self, cx: &mut Context) {
        cx.catalog.evictor();
        if let Some(lookup) = self.deferred_lookup.take() {
            self.record_lookup(cx, lookup);
        }
    }

    /// Returns how many of the hits were new uses.
    fn use_hits(&mut self, cx: &mut Context, hits: &[Hit], missed: usize, is_get: bool) -> usize {
        let mut used = Vec::with_capacity(hits.len());
        for &Hit { slot, availability, placed } in hits {
            let mark = cx.catalog.mark(slot);
            if !(is_get && mark.looked_up) {
                used.push(slot);
            }
            cx.catalog.set_mark(slot, Mark { looked_up: !placed, ..mark });
            if availability == Availability::OnDisk {
                self.tiering.queue_promotion(cx, slot);
            }
        }
        let count = used.len();
        self.recency.note_use(cx.catalog, used, missed);
        count
    }

    /// Repair, with the components that it moves replicas through.
    pub fn repair(&mut self) -> (&mut Repair, Movers<'_>) {
        let Self { repair, placement, reclaimer, tiering, spread, .. } = self;
        (repair, Movers { placement, reclaimer, tiering, extras: &spread.extras })
    }
}
