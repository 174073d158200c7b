//! The best that any policy could do: Belady's rule, which knows the future.

use std::collections::{BTreeSet, HashMap};

use crate::cli::tools::trace::Trace;

/// A trace, with the position at which each block reference is next repeated.
pub struct Future<'a> {
    trace: &'a Trace,
    next_use: Vec<Option<usize>>,
    pub distinct_blocks: u64,
}

impl<'a> Future<'a> {
    pub fn of(trace: &'a Trace) -> Self {
        let mut next_use = vec![None; trace.blocks as usize];
        let mut last_use = HashMap::new();
        for (position, block) in trace.prompts.iter().flatten().enumerate() {
            if let Some(before) = last_use.insert(block, position) {
                next_use[before] = Some(position);
            }
        }
        Self { trace, next_use, distinct_blocks: last_use.len() as u64 }
    }

    /// The hits of a pool that always keeps the blocks that are needed soonest.
    pub fn hits(&self, capacity_blocks: usize) -> u64 {
        // A stored block is known by the position of its next use.
        let mut stored = BTreeSet::new();
        let (mut start, mut hits) = (0, 0);
        for prompt in &self.trace.prompts {
            let positions = start..start + prompt.len();
            start = positions.end;
            hits += positions.clone().take_while(|position| stored.contains(position)).count();
            for position in positions {
                stored.remove(&position);
                stored.extend(self.next_use[position]);
            }
            while stored.len() > capacity_blocks {
                stored.pop_last();
            }
        }
        hits as u64
    }
}
