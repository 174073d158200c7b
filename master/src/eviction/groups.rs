//! Groups of objects that are evicted together, such as a block's K and V.

use crate::hash::FixedMap;
use smallvec::SmallVec;

use super::Paged;
use super::Slot;

/// The most siblings that leave together, which bounds the work for one victim. Later members of a
/// larger group are treated as single objects.
const MAX_SIBLINGS: usize = 1024;

/// The map is sharded, so that a resize rehashes only a small part of it.
const SHARDS: u64 = 1024;

type Members = FixedMap<u64, SmallVec<[Slot; 4]>>;

/// The groups, by hash. It takes no memory while no object has a group.
#[derive(Default)]
pub struct Groups {
    /// Each slot's group, or 0.
    of: Paged<u64>,
    shards: Vec<Members>,
}

impl Groups {
    pub fn join(&mut self, slot: Slot, group: u64) {
        self.leave(slot);
        let group = group.max(1);
        self.shards.resize_with(SHARDS as usize, Members::default);
        let members = self.shards[(group % SHARDS) as usize].entry(group).or_default();
        if members.len() < MAX_SIBLINGS {
            members.push(slot);
            self.of[slot] = group;
        }
    }

    pub fn leave(&mut self, slot: Slot) {
        let group = self.of[slot];
        if group == 0 {
            return;
        }
        self.of[slot] = 0;
        let shard = &mut self.shards[(group % SHARDS) as usize];
        let members = shard.get_mut(&group).expect("a slot's group has it as a member");
        members.retain(|member| *member != slot);
        if members.is_empty() {
            shard.remove(&group);
        }
    }

    /// The members of the slot's group, itself included. Empty if it has none.
    pub fn members(&self, slot: Slot) -> &[Slot] {
        match self.of[slot] {
            0 => &[],
            group => &self.shards[(group % SHARDS) as usize][&group],
        }
    }

    /// A snapshot of each slot's group, or 0.
    pub fn by_slot(&mut self) -> Paged<u64> {
        self.of.snapshot()
    }
}
