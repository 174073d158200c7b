//! A pool of equal blocks that tells an evictor what the catalog would.

use crate::hash::FixedMap;
use twox_hash::XxHash3_64;

use super::{Arrival, Evictor, Scope, Slot};

/// Serves prompts as an engine would through a live master: look up the prefix, put the rest.
pub struct Simulation {
    pub(super) evictor: Evictor,
    capacity_blocks: usize,
    slots: FixedMap<u64, Slot>,
    /// The block in each slot.
    blocks: Vec<u64>,
    free: Vec<Slot>,
}

impl Simulation {
    /// An empty pool.
    pub fn new(evictor: Evictor, capacity_blocks: usize) -> Self {
        Self { evictor, capacity_blocks, slots: FixedMap::default(), blocks: vec![], free: vec![] }
    }

    /// Serves one prompt, and returns the length of its unbroken cached prefix.
    pub fn request(&mut self, prompt: &[u64]) -> usize {
        let hits: Vec<Slot> = prompt.iter().map_while(|block| self.slot(block)).collect();
        self.evictor.used(&hits, prompt.len() - hits.len());

        // What lies beyond the pool's size could only push out its own prefix.
        let rest = hits.len()..prompt.len().min(self.capacity_blocks).max(hits.len());
        let present: Vec<Slot> = prompt[rest.clone()].iter().filter_map(|b| self.slot(b)).collect();
        self.evictor.used(&present, rest.len() - present.len());

        let absent: Vec<usize> = rest.filter(|&at| self.slot(&prompt[at]).is_none()).collect();
        while self.slots.len() + absent.len() > self.capacity_blocks {
            let victim = self.evictor.victim(Scope::Medium(0)).expect("nothing is held or pinned");
            self.evictor.evicted(victim);
            self.slots.remove(&self.blocks[victim as usize]);
            self.free.push(victim);
        }
        let arrivals: Vec<_> = absent.into_iter().filter_map(|at| self.store(prompt, at)).collect();
        self.evictor.inserted(&arrivals);
        hits.len()
    }

    pub(super) fn slot(&self, block: &u64) -> Option<Slot> {
        self.slots.get(block).copied()
    }

    fn store(&mut self, prompt: &[u64], at: usize) -> Option<Arrival<'static>> {
        let block = prompt[at];
        if self.slots.contains_key(&block) {
            return None;
        }
        let parent = prompt[..at].last().and_then(|before| self.slot(before));
        let slot = self.free.pop().unwrap_or_else(|| {
            self.blocks.push(block);
            self.blocks.len() as Slot - 1
        });
        self.blocks[slot as usize] = block;
        self.slots.insert(block, slot);
        let key_hash = XxHash3_64::oneshot(&block.to_le_bytes());
        Some(Arrival { slot, key_hash, size: 1, namespace: 0, parent, group: None, media: &[0] })
    }
}
