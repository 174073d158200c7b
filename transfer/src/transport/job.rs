//! What a transport is asked to move.

use smallvec::SmallVec;

use crate::RegionInfo;
use crate::fence::FencingToken;
use crate::sys::memcpy::Run;
use crate::types::{Deadline, Direction, Place, Span};

/// All of a batch that has one kind of memory at each end, in however many regions. The caller's
/// CUDA stream has already been waited for.
pub(crate) struct Job<'a> {
    pub direction: Direction,
    /// At least one. Their regions differ, and have the same place and sharing.
    pub parts: &'a [Part<'a>],
    /// The sum of the parts' bytes, above 0 except in `Channel::warm`.
    pub bytes: u64,
    /// Where the local memory is.
    pub place: Place,
    pub token: FencingToken,
    pub deadline: &'a Deadline<'a>,
}

impl Job<'_> {
    /// It stands for all the regions where only the kind of memory matters.
    pub fn first_region(&self) -> &RegionInfo {
        self.parts[0].region
    }
}

/// Pieces that lie within one of the peer's regions.
#[derive(Clone, Copy)]
pub(crate) struct Part<'a> {
    pub region: &'a RegionInfo,
    pub span: Span<'a>,
}

pub(crate) type Parts<'a> = SmallVec<[Part<'a>; 1]>;

impl<'a> Part<'a> {
    /// Its copies, if the region is mapped at `base`.
    pub fn runs(self, base: u64, direction: Direction) -> impl Iterator<Item = Run> + 'a {
        self.span.iter().map(move |piece| Run::of(piece, base, direction))
    }

    /// Cuts `parts` into groups of at most `max_bytes` and `max_pieces`, with nothing empty in
    /// them.
    pub fn split(parts: &[Self], max_bytes: u64, max_pieces: usize) -> SmallVec<[Parts<'a>; 1]> {
        let mut groups = SmallVec::new();
        let (mut group, mut bytes, mut pieces) = (Parts::new(), 0, 0);
        for &Part { region, span: mut rest } in parts {
            while rest.bytes > 0 {
                let span = rest.split_off(max_bytes - bytes, max_pieces - pieces);
                if span.bytes == 0 {
                    continue;
                }
                group.push(Part { region, span });
                (bytes, pieces) = (bytes + span.bytes, pieces + span.piece_count());
                if bytes == max_bytes || pieces == max_pieces {
                    groups.push(std::mem::take(&mut group));
                    (bytes, pieces) = (0, 0);
                }
            }
        }
        groups.extend((bytes > 0).then_some(group));
        groups
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::Sharing;
    use crate::{Piece, RegionId};

    fn each_byte<'a>(parts: impl Iterator<Item = Part<'a>>) -> Vec<(RegionId, u64)> {
        let of = |part: Part<'a>| {
            let offsets = part.span.iter().flat_map(|it| it.remote..it.remote + it.length);
            offsets.map(move |offset| (part.region.id, offset))
        };
        parts.flat_map(of).collect()
    }

    #[test]
    fn groups_span_regions_and_keep_every_byte_in_order() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut region = |id| {
                let (place, sharing) = (Place::Host, Sharing::None);
                let info = RegionInfo { id: RegionId(id), address: 1, length: 999, place, sharing };
                let piece =
                    |_| Piece { local: 1, remote: random.u64(..900), length: random.u64(..9) };
                (info, (0..id).map(piece).collect::<Vec<_>>())
            };
            let regions = [3, 0, 7, 1, 12].map(&mut region);
            let parts = regions.each_ref().map(|(region, pieces)| Part {
                region,
                span: Span::new(pieces, pieces.iter().map(|it| it.length).sum()),
            });
            let (max_bytes, max_pieces) = (random.u64(1..40), random.usize(1..9));
            let groups = Part::split(&parts, max_bytes, max_pieces);
            for group in &groups {
                assert!((1..=max_bytes).contains(&group.iter().map(|it| it.span.bytes).sum()));
                assert!(group.iter().flat_map(|it| it.span.iter()).count() <= max_pieces);
            }
            let all = each_byte(parts.into_iter());
            assert_eq!(each_byte(groups.iter().flatten().copied()), all, "seed {seed}");
            let by_bytes = Part::split(&parts, max_bytes, usize::MAX);
            assert_eq!(by_bytes.len(), all.len().div_ceil(max_bytes as usize), "seed {seed}");
        }
    }
}
