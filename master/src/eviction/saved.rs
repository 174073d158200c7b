//! Carrying the order, the groups and what the policy has learnt through a snapshot.

use kvmesh_protocol::wire::codec;
use serde::{Deserialize, Serialize};

use super::evictor::State;
use super::paged::PAGE_ENTRIES;
use super::queues::MAX_WEIGHT;
use super::{Arrival, Evictor, PolicyState, Saved, Slot};

/// A piece's first byte names its format. A new format takes a new number.
const OBJECTS: u8 = 1;
const POLICY: u8 = 2;

#[derive(Serialize, Deserialize)]
struct SavedObjects {
    now: u64,
    objects: Vec<SavedObject>,
}

#[derive(Serialize, Deserialize)]
struct SavedObject {
    slot: Slot,
    stamp: u64,
    weight: u8,
    history: PolicyState,
    group: u64,
}

impl Evictor {
    /// Freezes the state for a snapshot, by sharing pages until they are next written.
    ///
    /// To read it back, call on a new evictor: [`Evictor::restored`] (and [`Evictor::set_pin`]) for
    /// every object, [`Evictor::load`] for every piece, then [`Evictor::loaded`].
    pub fn save(&mut self) -> Saved {
        let (objects, stamps) = (self.objects.snapshot(), self.queues.stamps());
        let (groups, now) = (self.groups.by_slot(), self.now);
        let pages = (0..objects.end()).step_by(PAGE_ENTRIES).map(move |start| {
            let objects = (start..start + PAGE_ENTRIES as Slot)
                .filter(|&slot| objects[slot].state != State::Absent)
                .map(|slot| SavedObject {
                    slot,
                    stamp: stamps(slot),
                    weight: objects[slot].weight,
                    history: objects[slot].history,
                    group: groups[slot],
                })
                .collect();
            [vec![OBJECTS], codec::encode(&SavedObjects { now, objects })].concat()
        });
        Box::new(pages.chain(self.policy.save().map(|piece| [vec![POLICY], piece].concat())))
    }

    /// An object was read from a snapshot. It needs no parent or group.
    pub fn restored(&mut self, arrival: &Arrival) {
        self.admit(arrival);
    }

    /// Takes back one piece. One of an unknown format is ignored, which costs only hit rate.
    pub fn load(&mut self, piece: &[u8]) {
        match piece.split_first() {
            Some((&OBJECTS, rest)) => {
                if let Ok(saved) = codec::decode(rest) {
                    self.load_objects(saved);
                }
            }
            Some((&POLICY, rest)) => self.policy.load(rest),
            _ => {}
        }
    }

    /// Puts the restored objects in order. It sorts them all, so it belongs to loading a snapshot
    /// and not to serving.
    pub fn loaded(&mut self) {
        let known = (0..self.objects.end()).filter(|&slot| self.knows(slot));
        let mut order: Vec<(u64, Slot)> =
            known.map(|slot| (self.queues.stamp(slot), slot)).collect();
        order.sort_unstable();
        for &(_, slot) in &order {
            self.for_each_node(slot, |evictor, node| evictor.queues.unlink(node));
        }
        for (_, slot) in order {
            self.relist(slot, None);
        }
    }

    fn load_objects(&mut self, saved: SavedObjects) {
        self.now = saved.now;
        for SavedObject { slot, stamp, weight, history, group } in saved.objects {
            if self.knows(slot) {
                self.queues.set_stamp(slot, stamp);
                let object = &mut self.objects[slot];
                (object.history, object.weight) = (history, weight.min(MAX_WEIGHT));
                if group != 0 {
                    self.groups.join(slot, group);
                }
            }
        }
    }
}
