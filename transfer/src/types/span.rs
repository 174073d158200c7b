//! Cutting a list of pieces into spans of bounded size, without copying it.

use smallvec::SmallVec;

use crate::Piece;

/// Consecutive bytes of a list of pieces. It may begin and end inside a piece.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span<'a> {
    pieces: &'a [Piece],
    /// Bytes of the first piece that come before the span.
    skip: u64,
    pub bytes: u64,
}

impl<'a> Span<'a> {
    /// All of `pieces`, whose lengths add up to `bytes`.
    pub fn new(pieces: &'a [Piece], bytes: u64) -> Self {
        Self { pieces, skip: 0, bytes }
    }

    /// Its non-empty pieces, clipped to its bounds.
    pub fn iter(self) -> impl Iterator<Item = Piece> + Clone + 'a {
        let (mut skip, mut left) = (self.skip, self.bytes);
        let clipped = self.pieces.iter().map(move |piece| {
            let length = (piece.length - skip).min(left);
            let part = Piece { local: piece.local + skip, remote: piece.remote + skip, length };
            (skip, left) = (0, left - length);
            part
        });
        clipped.filter(|piece| piece.length > 0)
    }

    /// How many pieces it touches, empty ones included.
    pub fn piece_count(self) -> usize {
        self.pieces.len()
    }

    /// Takes at most `max_bytes` and `max_pieces` from its front. Both are above 0.
    pub fn split_off(&mut self, max_bytes: u64, max_pieces: usize) -> Self {
        if self.bytes <= max_bytes && self.pieces.len() <= max_pieces {
            return std::mem::replace(self, Self::new(&[], 0));
        }
        let Self { pieces, skip, bytes: all } = *self;
        let (wanted, mut end, mut reach) = (all.min(max_bytes), 0, 0);
        while reach < skip + wanted && end < max_pieces {
            reach += pieces[end].length;
            end += 1;
        }
        let bytes = wanted.min(reach - skip);
        let (first, taken) = match reach - skip - bytes {
            0 => (end, 0),
            rest => (end - 1, pieces[end - 1].length - rest),
        };
        *self = Self { pieces: &pieces[first..], skip: taken, bytes: all - bytes };
        Self { pieces: &pieces[..end], skip, bytes }
    }

    /// Cuts it into spans of at most `max_bytes` and `max_pieces`, none of them empty.
    pub fn split(mut self, max_bytes: u64, max_pieces: usize) -> SmallVec<[Self; 2]> {
        let next = || (self.bytes > 0).then(|| self.split_off(max_bytes, max_pieces));
        std::iter::from_fn(next).filter(|span| span.bytes > 0).collect()
    }
}

/// Merges adjacent `(start, length)` ranges.
pub(crate) fn joined(ranges: impl Iterator<Item = (u64, u64)>) -> impl Iterator<Item = (u64, u64)> {
    let mut ranges = ranges.peekable();
    std::iter::from_fn(move || {
        let (start, mut length) = ranges.next()?;
        while let Some((_, more)) = ranges.next_if(|(next, _)| *next == start + length) {
            length += more;
        }
        Some((start, length))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn each_byte(pieces: impl Iterator<Item = Piece>) -> Vec<(u64, u64)> {
        pieces
            .flat_map(|it| (0..it.length).map(move |at| (it.local + at, it.remote + at)))
            .collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn splitting_twice_keeps_every_byte_in_order(
            shapes in prop::collection::vec((0..999u64, 0..999u64, 0..20u64), 0..30),
            outer in 1..90u64,
            inner in 1..30u64,
            max_pieces in 1..6usize,
        ) {
            let pieces: Vec<_> =
                shapes.into_iter().map(|(local, remote, length)| Piece { local, remote, length }).collect();
            let whole = Span::new(&pieces, pieces.iter().map(|piece| piece.length).sum());
            let halves = whole.split(outer, usize::MAX);
            let spans: Vec<_> = halves.iter().flat_map(|it| it.split(inner, max_pieces)).collect();
            for span in &spans {
                prop_assert!((1..=inner).contains(&span.bytes) && span.iter().count() <= max_pieces);
                prop_assert_eq!(span.iter().map(|piece| piece.length).sum::<u64>(), span.bytes);
            }
            let seen = each_byte(spans.iter().flat_map(|span| span.iter()));
            prop_assert_eq!(seen, each_byte(pieces.iter().copied()));
        }
    }
}
