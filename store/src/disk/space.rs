//! The free space of a disk, derived from the index when the disk is opened.

use std::collections::{BTreeMap, BTreeSet};

use kvmesh_protocol::{DISK_BLOCK_BYTES, Extent, Extents};

/// The bytes that an object takes on disk.
pub fn footprint(size: u64) -> u64 {
    size.checked_next_multiple_of(DISK_BLOCK_BYTES).unwrap_or(u64::MAX)
}

/// An extent allocator. Adjacent free ranges (holes) are merged.
#[derive(Default)]
pub struct FreeSpace {
    lengths_by_offset: BTreeMap<u64, u64>,
    by_length: BTreeSet<(u64, u64)>,
    free_bytes: u64,
    /// Where the last object ended.
    cursor: u64,
}

impl FreeSpace {
    pub fn new(bytes: u64) -> Self {
        let mut space = Self::default();
        space.add(0, bytes);
        space
    }

    pub fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    /// Allocates extents for an object: right after the previous one if it fits there, so that
    /// writes are sequential, and otherwise in the largest holes. It fails only if there are too
    /// few free bytes.
    pub fn take(&mut self, size: u64) -> Option<Extents> {
        let mut wanted = Some(footprint(size)).filter(|&wanted| wanted <= self.free_bytes)?;
        let mut extents = Extents::new();
        while wanted > 0 {
            let (length, offset) = match self.lengths_by_offset.get(&self.cursor) {
                Some(&length) if length >= wanted => (length, self.cursor),
                _ => *self.by_length.last()?,
            };
            let extent = Extent { offset, length: length.min(wanted) };
            self.claim(extent);
            extents.push(extent);
            (wanted, self.cursor) = (wanted - extent.length, offset + extent.length);
        }
        Some(extents)
    }

    /// Takes all of these extents or, if any of them is not free, none.
    pub fn claim_all(&mut self, extents: &[Extent]) -> bool {
        let claimed = extents.iter().take_while(|&&extent| self.claim(extent)).count();
        if claimed < extents.len() {
            self.release(&extents[..claimed]);
        }
        claimed == extents.len()
    }

    pub fn release(&mut self, extents: &[Extent]) {
        for &Extent { offset, length } in extents {
            let (mut start, mut end) = (offset, offset + length);
            if let Some((before, length)) = self.hole_at_or_before(start)
                && before + length == start
            {
                self.remove(before);
                start = before;
            }
            end += self.remove(end);
            self.add(start, end - start);
        }
    }

    fn claim(&mut self, Extent { offset, length }: Extent) -> bool {
        // An empty extent would cut a hole in two.
        if length == 0 {
            return false;
        }
        let Some((start, room)) = self.hole_at_or_before(offset) else { return false };
        let Some(rest) = (start + room).checked_sub(offset.saturating_add(length)) else {
            return false;
        };
        self.remove(start);
        self.add(start, offset - start);
        self.add(offset + length, rest);
        true
    }

    fn hole_at_or_before(&self, offset: u64) -> Option<(u64, u64)> {
        self.lengths_by_offset.range(..=offset).next_back().map(|(&at, &length)| (at, length))
    }

    fn add(&mut self, offset: u64, length: u64) {
        if length > 0 {
            self.lengths_by_offset.insert(offset, length);
            self.by_length.insert((length, offset));
            self.free_bytes += length;
        }
    }

    /// Removes the hole that starts at `offset`, and returns its length or 0.
    fn remove(&mut self, offset: u64) -> u64 {
        let length = self.lengths_by_offset.remove(&offset).unwrap_or(0);
        self.by_length.remove(&(length, offset));
        self.free_bytes -= length;
        length
    }
}
