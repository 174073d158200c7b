//! GPU memory to and from a socket, through a ring of two pinned buffers. The GPU works on one
//! while the socket works on the other.

use super::lane::{Lane, Reach, STAGING_BYTES};
use crate::Result;
use crate::batch::Direction;
use crate::copy::packing;
use crate::span::Span;

/// # Safety
/// The span's local ranges are memory of the lane's device, and fit its staging memory.
unsafe fn start(lane: &mut Lane, span: Span, direction: Direction) -> Result<()> {
    let runs = packing(span, lane.staging(), direction);
    // SAFETY: the caller's promise, which outlasts the lane.
    unsafe { lane.start(runs, span.bytes, Reach::Host, || Ok(())) }
}

/// Hands the local bytes of `span` to `send` in order, as `(address, length)` in host memory.
///
/// # Safety
/// The span's local ranges are readable memory of `device`.
pub(crate) unsafe fn stage_out(
    device: u32,
    span: Span,
    mut send: impl FnMut((u64, u64)) -> Result<()>,
) -> Result<()> {
    let (mut ring, parts) =
        ([Lane::take(device)?, Lane::take(device)?], span.split(STAGING_BYTES, usize::MAX));
    for step in 0..=parts.len() {
        if let Some(next) = parts.get(step) {
            // SAFETY: the caller's promise.
            unsafe { start(&mut ring[step % 2], *next, Direction::Write)? };
        }
        if let Some(ready) = step.checked_sub(1) {
            let lane = &mut ring[ready % 2];
            lane.wait()?;
            send((lane.staging(), parts[ready].bytes))?;
        }
    }
    Ok(())
}

/// Fills the local side of `span` with what `receive` puts at each `(address, length)` in turn.
///
/// # Safety
/// The span's local ranges are writable memory of `device`.
pub(crate) unsafe fn stage_in(
    device: u32,
    span: Span,
    mut receive: impl FnMut((u64, u64)) -> Result<()>,
) -> Result<()> {
    let mut ring = [Lane::take(device)?, Lane::take(device)?];
    for (step, part) in span.split(STAGING_BYTES, usize::MAX).into_iter().enumerate() {
        let lane = &mut ring[step % 2];
        lane.wait()?;
        receive((lane.staging(), part.bytes))?;
        // SAFETY: the caller's promise.
        unsafe { start(lane, part, Direction::Read)? };
    }
    ring.iter_mut().try_for_each(Lane::wait)
}
