//! The extent allocator of one segment.

use std::collections::{BTreeMap, BTreeSet};

use super::error::{CatalogError, require};
use super::record::Place;
use super::types::{Extent, Extents};

/// Allocations are rounded up to a cache line. Changing this would change what a logged
/// [`Place::Run`] means.
pub const GRANULE_BYTES: u64 = 64;

/// The most extents of one replica, so that its placement fits a frame.
const MAX_EXTENTS: u64 = 1 << 17;

/// A replica in this many extents is read as fast as one in a single extent.
const FEW_EXTENTS: usize = 4;

/// A segment that is always refilled to the last byte fragments without limit. So a fragmented one
/// keeps 1/32 of its capacity free, which lets free runs coalesce.
const SLACK_DIVISOR: u64 = 32;

/// The memory that an object takes. An empty one takes some too, so that eviction bounds their
/// number.
pub fn footprint(size: u64) -> u64 {
    size.max(1).checked_next_multiple_of(GRANULE_BYTES).unwrap_or(u64::MAX)
}

impl Place {
    /// The extents in memory of an object of `size`.
    pub fn extents(&self, size: u64) -> Extents {
        match self {
            &Self::Run(offset) => [Extent { offset, length: footprint(size) }].into(),
            Self::Runs(extents) => Extents::from_slice(extents),
            Self::Disk(_) => Extents::new(),
        }
    }
}

/// The free runs of a segment. Neighbours are always merged, so equal placements give equal runs.
#[derive(Debug, Default)]
pub struct FreeSpace {
    capacity: u64,
    free: u64,
    /// Each run's length by its offset.
    by_offset: BTreeMap<u64, u64>,
    /// Each run as its length and offset.
    by_length: BTreeSet<(u64, u64)>,
}

impl FreeSpace {
    pub fn new(bytes: u64) -> Self {
        let mut space = Self { capacity: bytes - bytes % GRANULE_BYTES, ..Self::default() };
        space.add(0, space.capacity);
        space
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    pub fn free(&self) -> u64 {
        self.free
    }

    pub fn runs(&self) -> impl Iterator<Item = Extent> {
        self.by_offset.iter().map(|(&offset, &length)| Extent { offset, length })
    }

    /// Whether `bytes` are free, in no more extents than a replica may have.
    pub fn fits(&self, bytes: u64) -> bool {
        // The longest runs are at least as long as the average one.
        let runs = self.by_offset.len() as u64;
        self.free >= bytes && (runs <= MAX_EXTENTS || self.free / runs > bytes / MAX_EXTENTS)
    }

    /// Whether `bytes` can be allocated without evicting: they fit, and either leave slack or need
    /// only a few extents.
    pub fn fits_without_eviction(&self, bytes: u64) -> bool {
        let longest = self.by_length.iter().rev().take(FEW_EXTENTS).map(|&(length, _)| length);
        self.fits(bytes)
            && (self.free - bytes >= self.capacity / SLACK_DIVISOR || longest.sum::<u64>() >= bytes)
    }

    /// Allocates `bytes` in as few extents as possible: the longest runs first, then the best fit
    /// for the remainder.
    pub fn take(&mut self, bytes: u64) -> Option<Place> {
        if self.free < bytes {
            return None;
        }
        let mut extents = Extents::new();
        let mut missing = bytes;
        while missing > 0 {
            let tightest = self.by_length.range((missing, 0)..).next();
            let &(run, offset) = tightest.or(self.by_length.last()).expect("enough is free");
            let length = run.min(missing);
            self.remove(offset, run);
            self.add(offset + length, run - length);
            extents.push(Extent { offset, length });
            missing -= length;
        }
        Some(match extents[..] {
            [only] => Place::Run(only.offset),
            _ => Place::Runs(extents.into_boxed_slice()),
        })
    }

    /// Allocates the exact extent that a log record names.
    pub fn claim(&mut self, Extent { offset, length }: Extent) -> Result<(), CatalogError> {
        let (start, run) = self.run_at_or_before(offset).unwrap_or_default();
        let end = offset.saturating_add(length);
        require(length > 0 && end <= start + run, "an extent is not free")?;
        self.remove(start, run);
        self.add(start, offset - start);
        self.add(end, start + run - end);
        Ok(())
    }

    /// Gives back an extent that was taken or claimed.
    pub fn release(&mut self, Extent { offset, length }: Extent) {
        let (mut start, mut end) = (offset, offset + length);
        if let Some((before, run)) = self.run_at_or_before(end - 1) {
            assert!(before + run <= start, "an extent was freed twice");
            if before + run == start {
                self.remove(before, run);
                start = before;
            }
        }
        if let Some(&run) = self.by_offset.get(&end) {
            self.remove(end, run);
            end += run;
        }
        self.add(start, end - start);
    }

    fn run_at_or_before(&self, offset: u64) -> Option<(u64, u64)> {
        self.by_offset.range(..=offset).next_back().map(|(&start, &run)| (start, run))
    }

    fn add(&mut self, offset: u64, length: u64) {
        if length > 0 {
            self.by_offset.insert(offset, length);
            self.by_length.insert((length, offset));
            self.free += length;
        }
    }

    fn remove(&mut self, offset: u64, length: u64) {
        self.by_offset.remove(&offset);
        self.by_length.remove(&(length, offset));
        self.free -= length;
    }
}
