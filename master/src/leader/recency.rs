//! Uses of objects. They are not logged, so the leader sends them to followers separately, to keep
//! the followers' eviction order warm for a takeover.

use kvmesh_protocol::wire::codec::Format;
use serde::{Deserialize, Serialize};

use crate::catalog::Catalog;
use crate::eviction::Slot;

const FORMAT: Format = Format { name: "a batch of uses", version: 1 };

/// The most uses that wait to be sent. Later ones are dropped.
const MAX_UNSENT_USES: usize = 131_072;

/// What one request used, in prompt order, and how many keys it missed.
#[derive(Serialize, Deserialize)]
pub struct Use {
    slots: Vec<Slot>,
    missed: u16,
}

#[derive(Default)]
pub struct Recency {
    unsent: Vec<Use>,
    weight: usize,
}

impl Recency {
    /// Tells this master's evictor of a request's uses, and queues them for the followers.
    pub fn note_use(&mut self, catalog: &mut Catalog, slots: Vec<Slot>, missed: usize) {
        if slots.is_empty() && missed == 0 {
            return;
        }
        let missed = missed as u16;
        catalog.evictor().used(&slots, missed.into());
        if self.weight < MAX_UNSENT_USES {
            self.weight += slots.len() + 1;
            self.unsent.push(Use { slots, missed });
        }
    }

    pub fn take(&mut self) -> Option<Vec<u8>> {
        let uses = std::mem::take(self).unsent;
        (!uses.is_empty()).then(|| FORMAT.encode(&uses))
    }
}

/// Applies a leader's batch of uses on a follower. It is advice, so an unreadable one is ignored.
pub fn absorb_recency(catalog: &mut Catalog, batch: &[u8]) {
    for Use { slots, missed } in FORMAT.decode::<Vec<Use>>(batch).unwrap_or_default() {
        catalog.evictor().used(&slots, missed.into());
    }
}
