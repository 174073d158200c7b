//! Copies that bypass the cache. They spare the read of each destination line that an ordinary
//! store costs, and leave the host program's working set in place.

use std::sync::LazyLock;

use crate::Piece;
use crate::batch::Direction;
use crate::span::Span;

/// One contiguous copy between addresses. The GPU kernel reads this layout.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Run {
    pub from: u64,
    pub to: u64,
    pub length: u64,
}

impl Run {
    /// The copy that moves `piece`, given where this process sees the peer's region.
    pub fn of(piece: Piece, base: u64, direction: Direction) -> Self {
        let (local, remote, length) = (piece.local, base.wrapping_add(piece.remote), piece.length);
        match direction {
            Direction::Read => Self { from: remote, to: local, length },
            Direction::Write => Self { from: local, to: remote, length },
        }
    }
}

/// The runs between the local side of `span` and the same bytes packed together at `packed`.
pub(crate) fn packing(span: Span, packed: u64, direction: Direction) -> impl Iterator<Item = Run> {
    span.iter().scan(0, move |offset, piece| {
        let remote = std::mem::replace(offset, *offset + piece.length);
        Some(Run::of(Piece { remote, ..piece }, packed, direction))
    })
}

/// Whether the kernel is slow to copy between these places in their pages. On AMD processors its
/// `rep movsb` runs at a third of its speed if the destination is just ahead of the source, as a
/// buffer from `malloc` is of a page.
pub(crate) fn is_slow_in_kernel(from: u64, to: u64) -> bool {
    static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        return std::arch::x86_64::__cpuid(0).ebx == u32::from_le_bytes(*b"Auth");
        #[cfg(not(target_arch = "x86_64"))]
        false
    });
    (1..64).contains(&(to.wrapping_sub(from) % 4096)) && *IS_AMD
}

/// Copies with ordinary stores.
///
/// # Safety
/// Each run's source is readable and its destination writable host memory.
pub(crate) unsafe fn cached(runs: impl Iterator<Item = Run>) {
    for run in runs {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy(run.from as *const u8, run.to as *mut u8, run.length as usize) };
    }
}

/// Copies with non-temporal stores where the processor has them. The bytes are visible to other
/// threads as ordinary stores would be.
///
/// # Safety
/// As for [`cached`].
pub(crate) unsafe fn streaming(runs: impl Iterator<Item = Run>) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the caller's promise, and the feature is there.
        return unsafe { avx2::streaming(runs) };
    }
    // SAFETY: the caller's promise.
    unsafe { cached(runs) }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;
    use std::iter::once;

    use super::{Run, cached};

    const LINE: u64 = 64;

    /// Below this the partial lines at both ends cost more than streaming saves.
    const MIN_RUN_BYTES: u64 = 512;

    /// How far loads are requested ahead. The hardware's own prefetch stops at each page, and
    /// cannot know where the next run begins.
    const AHEAD: u64 = 2048;

    #[target_feature(enable = "avx2")]
    pub unsafe fn streaming(runs: impl Iterator<Item = Run>) {
        let mut runs = runs.peekable();
        while let Some(run) = runs.next() {
            let Run { from, to, length } = run;
            if length < MIN_RUN_BYTES || from.abs_diff(to) < length {
                // SAFETY: the caller's promise.
                unsafe { cached(once(run)) };
                continue;
            }
            let next = *runs.peek().unwrap_or(&run);
            // Scattered pages miss the TLB, and these start the next run's walks early.
            for start in [next.from, next.to] {
                _mm_prefetch::<_MM_HINT_T0>(start as *const i8);
                _mm_prefetch::<_MM_HINT_T0>((start + next.length - 1) as *const i8);
            }
            let head = to.wrapping_neg() % LINE;
            let tail = length - (length - head) % LINE;
            // SAFETY: every access is inside the run, and the streaming stores are aligned.
            // A prefetch may name any address.
            unsafe {
                for at in (head..tail).step_by(LINE as usize) {
                    let ahead = at + AHEAD;
                    let wanted =
                        if ahead < length { from + ahead } else { next.from + ahead - length };
                    _mm_prefetch::<_MM_HINT_T0>(wanted as *const i8);
                    let (source, target) =
                        ((from + at) as *const __m256i, (to + at) as *mut __m256i);
                    let halves = (_mm256_loadu_si256(source), _mm256_loadu_si256(source.add(1)));
                    _mm256_stream_si256(target, halves.0);
                    _mm256_stream_si256(target.add(1), halves.1);
                }
                let last = Run { from: from + tail, to: to + tail, length: length - tail };
                cached([Run { length: head, ..run }, last].into_iter().filter(|it| it.length > 0));
            }
        }
        _mm_sfence();
    }
}
