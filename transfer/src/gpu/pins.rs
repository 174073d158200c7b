//! A peer's shared memory, pinned so that GPUs copy straight to and from it.

use std::ffi::c_void;
use std::sync::OnceLock;

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::device::within;
use super::driver::cu;
use super::lane::{Lane, Reach};
use crate::copy::Run;
use crate::seam::Job;
use crate::{Error, Piece, Result};

/// Memory is pinned in chunks of this size as they are needed, so that a first transfer does not
/// wait for a whole segment and the host program's CUDA calls are never held up for long.
const CHUNK_BYTES: u64 = 128 << 20;

/// What is pinned of one mapping, which must outlive this.
pub(crate) struct Pins {
    base: u64,
    length: u64,
    /// For each pinned chunk, the device that pinned it. All devices can use it.
    chunks: Vec<OnceLock<u32>>,
    pinning: Mutex<()>,
}

impl Pins {
    pub fn new(base: u64, length: u64) -> Self {
        let chunks = vec![OnceLock::new(); length.div_ceil(CHUNK_BYTES) as usize];
        Self { base, length, chunks, pinning: Mutex::new(()) }
    }

    pub fn pin_all(&self, device: u32, proceed: impl Fn() -> Result<()>) -> Result<()> {
        (0..self.chunks.len())
            .try_for_each(|chunk| proceed().and_then(|()| self.pin(device, chunk)))
    }

    pub fn pin_for(&self, device: u32, job: &Job) -> Result<()> {
        for chunk in within_chunks(job).map(|piece| (piece.remote / CHUNK_BYTES) as usize) {
            if self.chunks[chunk].get().is_none() {
                job.patience.check().and_then(|()| self.pin(device, chunk))?;
                job.patience.progress();
            }
        }
        Ok(())
    }

    /// # Safety
    /// The job's local ranges are memory of `device`, and [`Self::pin_for`] has succeeded for it.
    pub unsafe fn copy(
        &self,
        device: u32,
        job: &Job,
        proceed: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let runs = within_chunks(job).map(|piece| Run::of(piece, self.base, job.direction));
        // SAFETY: the caller's promise.
        unsafe { Lane::take(device)?.copy(runs, job.bytes, Reach::Host, proceed) }
    }

    fn pin(&self, device: u32, chunk: usize) -> Result<()> {
        let _alone = self.pinning.lock();
        if self.chunks[chunk].get().is_some() {
            return Ok(());
        }
        let offset = chunk as u64 * CHUNK_BYTES;
        let (start, bytes) =
            ((self.base + offset) as *mut c_void, CHUNK_BYTES.min(self.length - offset));
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the range is part of the mapping, and is unpinned before that goes.
        let pinned = within(device, || unsafe {
            cu!(cuMemHostRegister_v2(start, bytes as usize, flags))?;
            let mut seen_at = 0;
            let found = cu!(cuMemHostGetDevicePointer_v2(&mut seen_at, start, 0));
            if found.is_err() || seen_at != start as u64 {
                cu!(cuMemHostUnregister(start))?;
                return Err(Error::declined("the GPU cannot use host addresses"));
            }
            Ok(())
        });
        pinned.map_err(|error| Error::declined(error.about("cannot pin the peer's memory")))?;
        self.chunks[chunk].get_or_init(|| device);
        Ok(())
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        for (chunk, device) in self.chunks.iter().enumerate() {
            let start = (self.base + chunk as u64 * CHUNK_BYTES) as *mut c_void;
            // SAFETY: the chunk was pinned at this address, and copies borrow `self`.
            device.get().map(|it| within(*it, || unsafe { cu!(cuMemHostUnregister(start)) }));
        }
    }
}

/// The job's pieces, cut where chunks meet, since a copy engine cannot cross there.
fn within_chunks(job: &Job) -> impl Iterator<Item = Piece> {
    job.pieces.iter().copied().flat_map(|mut rest| {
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
