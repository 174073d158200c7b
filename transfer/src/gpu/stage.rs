//! Staging GPU memory to and from a socket, with double buffering: the GPU works on one page-locked
//! buffer while the socket works on the other.

use super::copy_stream::{CopyStream, Interconnect, STAGING_BYTES};
use crate::Result;
use crate::sys::memcpy::packing;
use crate::types::{Direction, Span};

/// # Safety
/// The span's local ranges are memory of the stream's device, and fit its staging memory.
unsafe fn start(copy_stream: &mut CopyStream, span: Span, direction: Direction) -> Result<()> {
    let runs = packing(span, copy_stream.staging(), direction);
    // SAFETY: the caller's promise, until the stream is dropped.
    unsafe { copy_stream.start(runs, span.bytes, Interconnect::Host, || Ok(())) }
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
    let (mut ring, parts) = (
        [CopyStream::take(device)?, CopyStream::take(device)?],
        span.split(STAGING_BYTES, usize::MAX),
    );
    for step in 0..=parts.len() {
        if let Some(next) = parts.get(step) {
            // SAFETY: guaranteed by the caller.
            unsafe { start(&mut ring[step % 2], *next, Direction::Write)? };
        }
        if let Some(ready) = step.checked_sub(1) {
            let copy_stream = &mut ring[ready % 2];
            copy_stream.wait()?;
            send((copy_stream.staging(), parts[ready].bytes))?;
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
    let mut ring = [CopyStream::take(device)?, CopyStream::take(device)?];
    for (step, part) in span.split(STAGING_BYTES, usize::MAX).into_iter().enumerate() {
        let copy_stream = &mut ring[step % 2];
        copy_stream.wait()?;
        receive((copy_stream.staging(), part.bytes))?;
        // SAFETY: guaranteed by the caller.
        unsafe { start(copy_stream, part, Direction::Read)? };
    }
    ring.iter_mut().try_for_each(CopyStream::wait)
}
