//! Copies between scattered GPU memory and long runs of page-locked host memory.
//!
//! A copy engine crosses PCIe faster than a kernel, and takes no multiprocessor from the model, but
//! only in long runs. So it fills or empties one half of a scratch buffer, while a short kernel
//! scatters or gathers the other.

use super::copy_stream::{CopyStream, Interconnect, MAX_LISTED_RUNS, MAX_ROUND_BYTES};
use super::scratch::{SCRATCH_BYTES, Scratch};
use crate::Result;
use crate::sys::memcpy::{Run, packing};
use crate::types::{Direction, Span};

const HALF_BYTES: u64 = SCRATCH_BYTES / 2;

/// `host_runs` gives the host side of a part of the span, as `(address, length)`. `proceed` is called
/// now and then with nothing in flight, and can stop the copy.
///
/// # Safety
/// The span's local ranges are memory of the scratch's device, and the host runs are page-locked.
pub(super) unsafe fn copy<'a, R: Iterator<Item = (u64, u64)>>(
    scratch: &Scratch,
    span: Span<'a>,
    direction: Direction,
    host_runs: impl Fn(Span<'a>) -> R,
    proceed: impl Fn() -> Result<()>,
) -> Result<()> {
    let mut ring = [CopyStream::take(scratch.device())?, CopyStream::take(scratch.device())?];
    let mut round_bytes = 0;
    // Half a list leaves room for the kernel's cuts, so that a part is one launch.
    for (step, part) in span.split(HALF_BYTES, MAX_LISTED_RUNS / 2).into_iter().enumerate() {
        if round_bytes >= MAX_ROUND_BYTES {
            ring.iter_mut().try_for_each(CopyStream::wait).and_then(|()| proceed())?;
            round_bytes = 0;
        }
        round_bytes += part.bytes;
        let half = scratch.address() + step as u64 % 2 * HALF_BYTES;
        let copy_stream = &mut ring[step % 2];
        copy_stream.wait()?;
        // SAFETY: guaranteed by the caller. The half has room for the part, its last user has ended,
        // and the streams are waited for before the return.
        unsafe {
            let kernel = |it: &mut CopyStream| {
                it.queue(packing(part, half, direction), part.bytes, Interconnect::Gpu, || Ok(()))
            };
            if direction == Direction::Write {
                kernel(copy_stream)?;
            }
            let mut staged = half;
            for (host, length) in host_runs(part) {
                copy_stream.start_engine(match direction {
                    Direction::Read => Run { from: host, to: staged, length },
                    Direction::Write => Run { from: staged, to: host, length },
                })?;
                staged += length;
            }
            if direction == Direction::Read {
                kernel(copy_stream)?;
            }
        }
    }
    ring.iter_mut().try_for_each(CopyStream::wait)
}
