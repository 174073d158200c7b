//! A job's pieces that are still to be posted.
//!
//! They are sorted by registered range a block at a time, so that the NIC works on one block while
//! the next is sorted, and a block stays in the CPU's cache.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::RwLock;

use super::chain::Slice;
use super::registration::{RegisteredRange, Registry};
use crate::Piece;
use crate::types::Span;

/// As many pieces as one chain can hold.
const BLOCK_PIECES: usize = 1024;

#[derive(Default)]
pub(super) struct Backlog<'a> {
    /// Each with the index of its region.
    unsorted: VecDeque<(u32, Span<'a>)>,
    pub ready: VecDeque<Slice>,
    /// The registered ranges that hold the slices. Empty if they go through the bounce buffer.
    pub buffers: Vec<Arc<RegisteredRange>>,
    /// The same ranges, sorted by start.
    bounds: Vec<Bounds>,
    /// The slices that no range holds.
    unregistered: VecDeque<Slice>,
}

#[derive(Clone, Copy, Default)]
struct Bounds {
    start: u64,
    end: u64,
    buffer: u32,
}

impl Bounds {
    fn holds(&self, piece: &Piece) -> bool {
        piece.local >= self.start && piece.local + piece.length <= self.end
    }
}

impl<'a> Backlog<'a> {
    /// The pieces in each of the job's regions.
    pub fn new(spans: impl Iterator<Item = Span<'a>>) -> Self {
        Self { unsorted: (0..).zip(spans).collect(), ..Self::default() }
    }

    /// What was left out because it needs a bounce buffer.
    pub fn take_unregistered(&mut self) -> Self {
        Self { ready: std::mem::take(&mut self.unregistered), ..Self::default() }
    }

    /// Sorts until a block is ready, or nothing is left.
    pub fn refill(&mut self, registry: &RwLock<Registry>) {
        while self.ready.len() < BLOCK_PIECES
            && let Some((region, rest)) = self.unsorted.front_mut()
        {
            let (region, block) = (*region, rest.split_off(u64::MAX, BLOCK_PIECES));
            if rest.bytes == 0 {
                self.unsorted.pop_front();
            }
            let (registry, mut latest) = (registry.read(), Bounds::default());
            for piece in block.iter() {
                let (address, offset, length) = (piece.local, piece.remote, piece.length as usize);
                let slice = Slice { buffer: 0, region, address, offset, length };
                if !latest.holds(&piece) {
                    let Some(found) = self.find(&piece, &registry) else {
                        self.unregistered.push_back(slice);
                        continue;
                    };
                    latest = found;
                }
                self.ready.push_back(Slice { buffer: latest.buffer, ..slice });
            }
        }
    }

    fn find(&mut self, piece: &Piece, registry: &Registry) -> Option<Bounds> {
        let below = self.bounds.partition_point(|it| it.start <= piece.local);
        if let Some(known) = self.bounds[..below].last().filter(|it| it.holds(piece)) {
            return Some(*known);
        }
        let range = registry.find(piece.local, piece.length)?;
        let (start, end) = (range.start, range.start + range.length);
        // Prepared ranges may nest, so this one may be known and yet not the last below the piece.
        let at = self.bounds.partition_point(|it| (it.start, it.end) < (start, end));
        if self.bounds.get(at).is_none_or(|it| (it.start, it.end) != (start, end)) {
            self.bounds.insert(at, Bounds { start, end, buffer: self.buffers.len() as u32 });
            self.buffers.push(range.clone());
        }
        Some(self.bounds[at])
    }
}
