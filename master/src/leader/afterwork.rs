//! What a request leaves to do once it is answered, so that its caller does not wait for that.
//!
//! It changes nothing that is replicated, and it is done before anything else can see the
//! difference.

use kvmesh_protocol::{HoldFor, Purpose};

use crate::catalog::{Mark, Standing};
use crate::eviction::Slot;
use crate::state::State;

/// One key that a lookup found.
#[derive(Clone, Copy)]
pub struct Hit {
    pub slot: Slot,
    pub standing: Standing,
    /// Whether the answer places it. If not, a get will follow, which is no second use.
    pub placed: bool,
}

/// A lookup whose hits are not yet counted or held.
pub struct AnsweredLookup {
    pub namespace: String,
    pub purpose: Purpose,
    pub hold: Option<HoldFor>,
    pub hits: Vec<Hit>,
    pub missed: usize,
}

impl State {
    /// Whether [`Self::do_afterwork`] would do anything.
    pub fn has_afterwork(&self) -> bool {
        self.leader.answered_lookup.is_some() || self.catalog.has_unannounced()
    }

    /// Does what the last request left. Otherwise the next call has to.
    pub fn do_afterwork(&mut self) {
        self.catalog.announce();
        let Some(lookup) = self.leader.answered_lookup.take() else { return };
        let AnsweredLookup { namespace, purpose, hold, hits, missed } = lookup;
        let counted = match purpose {
            Purpose::Exists => hits.len(),
            _ => self.use_hits(&hits, missed, purpose == Purpose::Get),
        };
        self.count_lookups(&namespace, counted, missed);
        if let Some(hold) = hold {
            self.hold(&hold, hits.iter().map(|hit| hit.slot));
        }
    }

    /// Counts the uses in a lookup or get, and calls its objects up from disk.
    fn use_hits(&mut self, hits: &[Hit], missed: usize, is_get: bool) -> usize {
        let mut used = Vec::with_capacity(hits.len());
        for &Hit { slot, standing, placed } in hits {
            let mark = self.catalog.mark(slot);
            if !(is_get && mark.looked_up) {
                used.push(slot);
            }
            self.catalog.set_mark(slot, Mark { looked_up: !placed, ..mark });
            if standing == Standing::OnDisk {
                self.call_up(slot);
            }
        }
        let count = used.len();
        self.note_use(used, missed);
        count
    }
}
