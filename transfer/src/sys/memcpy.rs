//! Copies of host memory that other threads and processes may be writing at the same time.
//!
//! Such a race is undefined behaviour for `ptr::copy`. So these copies are made in inline assembly,
//! where they behave as relaxed atomic accesses to each byte: a race mixes bytes and nothing more.

use crate::Piece;
use crate::types::{Direction, Span};

/// One contiguous copy between addresses. The GPU kernel reads this layout.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Run {
    pub from: u64,
    pub to: u64,
    pub length: u64,
}

impl Run {
    /// The copy that moves `piece`, where `base` is the address at which the peer's region is
    /// mapped.
    pub fn of(piece: Piece, base: u64, direction: Direction) -> Self {
        let (local, remote, length) = (piece.local, base.wrapping_add(piece.remote), piece.length);
        match direction {
            Direction::Read => Self { from: remote, to: local, length },
            Direction::Write => Self { from: local, to: remote, length },
        }
    }
}

/// The copies that gather the local side of `span` into a contiguous buffer at `packed` (for a
/// write), or scatter it from there (for a read).
pub(crate) fn packing(span: Span, packed: u64, direction: Direction) -> impl Iterator<Item = Run> {
    span.iter().scan(0, move |offset, piece| {
        let remote = std::mem::replace(offset, *offset + piece.length);
        Some(Run::of(Piece { remote, ..piece }, packed, direction))
    })
}

/// Copies with ordinary stores.
///
/// # Safety
/// Each run's source is readable and its destination writable host memory.
pub(crate) unsafe fn cached(runs: impl Iterator<Item = Run>) {
    for run in runs {
        // SAFETY: guaranteed by the caller.
        unsafe { memmove(run) };
    }
}

/// # Safety
/// As for [`cached`].
#[inline]
unsafe fn memmove(Run { from, to, length }: Run) {
    // SAFETY: guaranteed by the caller, and the arguments are where the C ABI wants them.
    unsafe {
        cfg_select! {
            target_arch = "x86_64" => {
                std::arch::asm!(
                    "call {}", in(reg) libc::memmove as *const (),
                    in("rdi") to, in("rsi") from, in("rdx") length, clobber_abi("C"),
                );
            }
            target_arch = "aarch64" => {
                std::arch::asm!(
                    "blr {}", in(reg) libc::memmove as *const (),
                    in("x0") to, in("x1") from, in("x2") length, clobber_abi("C"),
                );
            }
            _ => {
                use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
                let byte = |address: u64| AtomicU8::from_ptr(address as *mut u8);
                for at in 0..length {
                    byte(to + at).store(byte(from + at).load(Relaxed), Relaxed);
                }
            }
        }
    }
}

/// Copies with non-temporal stores where the processor has them. They avoid reading each
/// destination cache line, and do not evict the host program's working set. A closing `sfence`
/// orders them like ordinary stores.
///
/// # Safety
/// As for [`cached`].
pub(crate) unsafe fn streaming(runs: impl Iterator<Item = Run>) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: guaranteed by the caller, and the feature is there.
        return unsafe { avx2::streaming(runs) };
    }
    // SAFETY: guaranteed by the caller.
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

    /// The software prefetch distance. The hardware prefetcher stops at each page boundary, and
    /// cannot know where the next run begins.
    const AHEAD: u64 = 2048;

    #[target_feature(enable = "avx2")]
    pub unsafe fn streaming(runs: impl Iterator<Item = Run>) {
        let mut runs = runs.peekable();
        while let Some(run) = runs.next() {
            let Run { from, to, length } = run;
            if length < MIN_RUN_BYTES || from.abs_diff(to) < length {
                // SAFETY: guaranteed by the caller.
                unsafe { cached(once(run)) };
                continue;
            }
            let next = *runs.peek().unwrap_or(&run);
            // Scattered pages miss the TLB, so start the next run's page walks early.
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
                    std::arch::asm!(
                        "vmovdqu {low}, [{from}]",
                        "vmovdqu {high}, [{from} + 32]",
                        "vmovntdq [{to}], {low}",
                        "vmovntdq [{to} + 32], {high}",
                        from = in(reg) from + at,
                        to = in(reg) to + at,
                        low = out(ymm_reg) _,
                        high = out(ymm_reg) _,
                        options(nostack, preserves_flags),
                    );
                }
                let last = Run { from: from + tail, to: to + tail, length: length - tail };
                cached([Run { length: head, ..run }, last].into_iter().filter(|it| it.length > 0));
            }
        }
        _mm_sfence();
        // The compiler does not see the 256-bit registers in use, and SSE code is slow after them.
        _mm256_zeroupper();
    }
}
