//! Page-locking a peer's shared memory (`cuMemHostRegister`), so that GPUs can access it.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::copy_stream::{CopyStream, Interconnect};
use super::device::within;
use super::driver::cu;
use super::ring;
use super::scratch::Scratch;
use crate::sys::memcpy::Run;
use crate::types::{Deadline, Direction, Span, joined};
use crate::{Error, Piece, Result};

/// Memory is page-locked on demand in chunks of this size, so that a first transfer does not wait
/// for a whole segment, and the host program's CUDA calls are never blocked for long.
const CHUNK_BYTES: u64 = 128 << 20;
/// After a chunk that nobody is waiting for, the driver is left to others for this many times as long.
const PAUSE_FACTOR: u32 = 2;
/// Below these sizes, of a copy and of its average run, the kernel alone is faster than the ring.
const MIN_RING_BYTES: u64 = 8 << 20;
const MIN_RING_RUN_BYTES: u64 = 1 << 20;
const SAMPLED_PIECES: usize = 2048;

/// The page-locked chunks of one mapping, which must outlive this.
pub(crate) struct PageLocks {
    base: u64,
    length: u64,
    /// For each page-locked chunk, the device whose context registered it. All devices can use it.
    chunks: Vec<OnceLock<u32>>,
    locking: Mutex<()>,
    /// Spares each transfer a pass over its pieces.
    is_all_locked: AtomicBool,
}

impl PageLocks {
    pub fn new(base: u64, length: u64) -> Self {
        let chunks = vec![OnceLock::new(); length.div_ceil(CHUNK_BYTES) as usize];
        Self {
            base,
            length,
            chunks,
            locking: Mutex::new(()),
            is_all_locked: AtomicBool::new(false),
        }
    }

    pub fn lock_all(
        &self,
        device: u32,
        deadline: &Deadline,
        proceed: impl Fn() -> Result<()>,
    ) -> Result<()> {
        for chunk in (0..self.chunks.len()).filter(|&it| self.chunks[it].get().is_none()) {
            proceed()?;
            let started = Instant::now();
            self.lock_chunk(device, chunk)?;
            if deadline.is_background {
                std::thread::sleep(PAUSE_FACTOR * started.elapsed());
            }
        }
        self.is_all_locked.store(true, Ordering::Release);
        Ok(())
    }

    pub fn lock_for(&self, device: u32, span: Span, deadline: &Deadline) -> Result<()> {
        if self.is_all_locked.load(Ordering::Acquire) {
            return Ok(());
        }
        for chunk in remote_runs(span).map(|(at, _)| (at / CHUNK_BYTES) as usize) {
            if self.chunks[chunk].get().is_none() {
                deadline.check().and_then(|()| self.lock_chunk(device, chunk))?;
                deadline.note_progress();
            }
        }
        Ok(())
    }

    /// Copies spans of any number of mappings with one kernel.
    ///
    /// # Safety
    /// Each span's local ranges are memory of `device`, and [`Self::lock_for`] has succeeded for
    /// it.
    pub unsafe fn copy<'a>(
        device: u32,
        spans: impl ExactSizeIterator<Item = (&'a Self, Span<'a>)> + Clone,
        direction: Direction,
        proceed: impl Fn() -> Result<()>,
    ) -> Result<()> {
        if let (1, Some((only, span))) = (spans.len(), spans.clone().next())
            && suits_ring(span)
            && let Some(scratch) = Scratch::take_if_spare(device)
        {
            let host_runs = |part| remote_runs(part).map(|(at, length)| (only.base + at, length));
            // SAFETY: guaranteed by the caller.
            return unsafe { ring::copy(&scratch, span, direction, host_runs, proceed) };
        }
        let bytes = spans.clone().map(|(_, span)| span.bytes).sum();
        let runs = spans.flat_map(|(locks, span)| {
            within_chunks(span.iter()).map(move |piece| Run::of(piece, locks.base, direction))
        });
        // SAFETY: guaranteed by the caller.
        unsafe { CopyStream::take(device)?.copy(runs, bytes, Interconnect::Host, proceed) }
    }

    fn lock_chunk(&self, device: u32, chunk: usize) -> Result<()> {
        let _alone = self.locking.lock();
        if self.chunks[chunk].get().is_some() {
            return Ok(());
        }
        let offset = chunk as u64 * CHUNK_BYTES;
        let (start, bytes) =
            ((self.base + offset) as *mut c_void, CHUNK_BYTES.min(self.length - offset));
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the range is part of the mapping, and is unregistered before that goes.
        let locked = within(device, || unsafe {
            cu!(cuMemHostRegister_v2(start, bytes as usize, flags))?;
            let mut seen_at = 0;
            let found = cu!(cuMemHostGetDevicePointer_v2(&mut seen_at, start, 0));
            if found.is_err() || seen_at != start as u64 {
                cu!(cuMemHostUnregister(start))?;
                return Err(Error::declined("the GPU cannot use host addresses"));
            }
            Ok(())
        });
        locked
            .map_err(|error| Error::declined(error.about("cannot page-lock the peer's memory")))?;
        self.chunks[chunk].get_or_init(|| device);
        Ok(())
    }
}

impl Drop for PageLocks {
    fn drop(&mut self) {
        for (chunk, device) in self.chunks.iter().enumerate() {
            let start = (self.base + chunk as u64 * CHUNK_BYTES) as *mut c_void;
            // SAFETY: the chunk was registered at this address, and copies borrow `self`.
            device.get().map(|it| within(*it, || unsafe { cu!(cuMemHostUnregister(start)) }));
        }
    }
}

/// Whether the pieces are too short for a copy engine, and long enough where they join up. It looks
/// at the first few only, as no byte moves meanwhile.
fn suits_ring(span: Span) -> bool {
    let sample = || span.iter().take(SAMPLED_PIECES).map(|piece| (piece.remote, piece.length));
    let bytes: u64 = sample().map(|(_, length)| length).sum();
    span.bytes >= MIN_RING_BYTES
        && bytes < sample().count() as u64 * MIN_RING_RUN_BYTES
        && bytes >= (joined(sample()).count() as u64 - 1) * MIN_RING_RUN_BYTES
}

/// The remote side of the span, as `(offset, length)` in as few runs as chunks allow.
fn remote_runs(span: Span) -> impl Iterator<Item = (u64, u64)> {
    let runs = joined(span.iter().map(|piece| (piece.remote, piece.length)));
    let pieces = runs.map(|(remote, length)| Piece { local: 0, remote, length });
    within_chunks(pieces).map(|piece| (piece.remote, piece.length))
}

/// The pieces, split at chunk boundaries, which one `cuMemcpyAsync` may not cross.
fn within_chunks(pieces: impl Iterator<Item = Piece>) -> impl Iterator<Item = Piece> {
    pieces.flat_map(|mut rest| {
        std::iter::from_fn(move || {
            let length = rest.length.min(CHUNK_BYTES - rest.remote % CHUNK_BYTES);
            let part = Piece { length, ..rest };
            rest = Piece {
                local: rest.local + length,
                remote: rest.remote + length,
                length: rest.length - length,
            };
            (length > 0).then_some(part)
        })
    })
}
