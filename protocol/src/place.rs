//! Where bytes lie.

use std::fmt;
use std::ops::Range;

use kvmesh_wire::{Address, Incarnation, RegionId};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{ReplicaId, StoreId};

/// The kind of medium that holds a replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Tier {
    /// Host memory.
    Dram,
    /// GPU memory.
    Gpu,
    /// A disk.
    Disk,
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Dram => "dram",
            Self::Gpu => "gpu",
            Self::Disk => "disk",
        })
    }
}

/// A run of bytes in a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// Where it starts, from the start of the segment.
    pub offset: u64,
    /// How many bytes it has.
    pub length: u64,
}

impl Extent {
    /// Where `range` of an object with these extents lies in its segment, as (offset, length).
    pub fn runs(extents: &[Self], range: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
        let mut reached = 0u64;
        extents.iter().filter_map(move |extent| {
            let start = reached;
            reached = reached.saturating_add(extent.length);
            let (from, to) = (range.start.max(start), range.end.min(reached));
            (from < to).then(|| (extent.offset.saturating_add(from - start), to - from))
        })
    }
}

/// Lays two lists of (start, length) side by side, and cuts wherever either has a break. Yields
/// (left start, right start, length) until one of them ends.
pub fn pair_runs(
    mut left: impl Iterator<Item = (u64, u64)>,
    mut right: impl Iterator<Item = (u64, u64)>,
) -> impl Iterator<Item = (u64, u64, u64)> {
    let (mut ours, mut theirs) = ((0u64, 0u64), (0u64, 0u64));
    std::iter::from_fn(move || {
        while ours.1 == 0 {
            ours = left.next()?;
        }
        while theirs.1 == 0 {
            theirs = right.next()?;
        }
        let piece @ (.., length) = (ours.0, theirs.0, ours.1.min(theirs.1));
        ours = (ours.0.saturating_add(length), ours.1 - length);
        theirs = (theirs.0.saturating_add(length), theirs.1 - length);
        Some(piece)
    })
}

/// A replica's extents in the object's order. The last may reach past the object's end.
pub type Extents = SmallVec<[Extent; 1]>;

/// How to reach one segment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    /// The store that lends it.
    pub store: StoreId,
    /// Where that store's transfer engine listens.
    pub address: Address,
    /// Who must answer there.
    pub incarnation: Incarnation,
    /// The segment's region in that engine.
    pub region: RegionId,
    /// The store's failure domain.
    pub host: String,
    /// Host or GPU memory.
    pub tier: Tier,
    /// The store is silent or others have failed to reach it, so other replicas come first.
    pub doubtful: bool,
}

/// One replica in memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// Its id.
    pub replica: ReplicaId,
    /// Its segment, as an index into the routes of the same message.
    pub route: u32,
    /// Its bytes. An empty object has none.
    pub extents: Extents,
}

/// The replicas of one object.
pub type Placements = SmallVec<[Placement; 1]>;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_cut_at_every_break_on_either_side() {
        let extents = [Extent { offset: 500, length: 10 }, Extent { offset: 100, length: 64 }];
        let local = [(1000, 3), (9, 0), (2000, 50)].into_iter();
        let pieces: Vec<_> = pair_runs(local, Extent::runs(&extents, 4..20)).collect();
        assert_eq!(pieces, [(1000, 504, 3), (2000, 507, 3), (2003, 100, 10)]);
    }
}
