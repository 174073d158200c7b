//! Copies on a stream of our own.
//!
//! A driver call per piece would take longer than the piece does, so pieces go into a list in
//! pinned memory and one kernel works through it.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUstream, CUstream_flags};

use super::device::{Current, Device, within};
use super::driver::cu;
use crate::Result;
use crate::copy::Run;

/// Bounds on the work between two looks at a caller's patience.
const MAX_LISTED_RUNS: usize = 32_768;
const MAX_ROUND_BYTES: u64 = 1 << 30;

/// From this size on a copy engine is as fast as the kernel, and takes no multiprocessor.
const MIN_ENGINE_BYTES: u64 = 8 << 20;

/// Pieces are cut to a size in this range, so that all threads have work.
const MIN_RUN_BYTES: u64 = 8 << 10;
const MAX_RUN_BYTES: u64 = 32 << 10;

/// What a thread has in flight at once. A run gets a team of threads to match its size.
const THREAD_BYTES: u64 = 64;
const WARP_THREADS: u32 = 32;
const BLOCK_THREADS: u32 = 512;
const BLOCKS_PER_MULTIPROCESSOR: u32 = 4;

/// This many blocks fill PCIe, and leave the rest of the GPU to the model.
const HOST_BLOCKS: u32 = 12;

/// The size of a lane's staging memory.
pub(super) const STAGING_BYTES: u64 = 1 << 20;

/// What a copy crosses, which decides how much of the GPU it needs.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    /// PCIe, to or from pinned host memory.
    Host,
    /// NVLink, or nothing.
    Gpu,
}

/// Host memory that every GPU can reach at the same address.
pub(crate) struct Pinned {
    device: u32,
    address: u64,
}

impl Pinned {
    pub fn new(device: u32, bytes: u64) -> Result<Self> {
        let (mut start, flags) =
            (null_mut(), sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: the first argument is a place for the result.
        within(device, || unsafe { cu!(cuMemHostAlloc(&mut start, bytes as usize, flags)) })?;
        Ok(Self { device, address: start as u64 })
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it came from `cuMemHostAlloc`, and its owner has no copy in flight.
        let _ = within(self.device, || unsafe { cu!(cuMemFreeHost(self.address as *mut c_void)) });
    }
}

/// A lane between uses. A device keeps as many as were ever in use at once, since freeing pinned
/// memory would wait for all of the host program's kernels.
pub(super) struct Spare {
    stream: CUstream,
    list: Pinned,
    staging: Pinned,
}

impl Spare {
    fn new(device: u32) -> Result<Self> {
        let list = Pinned::new(device, (MAX_LISTED_RUNS * size_of::<Run>()) as u64)?;
        let staging = Pinned::new(device, STAGING_BYTES)?;
        let (mut stream, mut urgent) = (null_mut(), 0);
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointers are places for the results.
        unsafe {
            cu!(cuCtxGetStreamPriorityRange(&mut 0, &mut urgent))?;
            cu!(cuStreamCreateWithPriority(&mut stream, flags, urgent))?;
        }
        Ok(Self { stream, list, staging })
    }
}

/// A stream, held by one thread. Dropping it waits for its work. Lanes held together are of one
/// device.
pub(crate) struct Lane {
    device: &'static Device,
    parts: ManuallyDrop<Spare>,
    busy: bool,
    _current: Current,
}

impl Lane {
    pub fn take(index: u32) -> Result<Self> {
        let device = Device::get(index)?;
        let _current = device.enter()?;
        let spare = device.spare_lanes.lock().pop();
        let parts = ManuallyDrop::new(spare.map_or_else(|| Spare::new(index), Ok)?);
        Ok(Self { device, parts, busy: false, _current })
    }

    /// The address of [`STAGING_BYTES`] of pinned memory.
    pub(super) fn staging(&self) -> u64 {
        self.parts.staging.address()
    }

    /// Copies `runs`, which add up to `bytes`, and returns when they have landed. Long jobs go in
    /// rounds, for as long as `proceed` allows.
    ///
    /// # Safety
    /// Both ends of each run are memory that this device can reach.
    pub unsafe fn copy(
        &mut self,
        runs: impl Iterator<Item = Run>,
        bytes: u64,
        reach: Reach,
        proceed: impl Fn() -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and the work has ended by the return or by the drop.
        unsafe { self.start(runs, bytes, reach, proceed)? };
        self.wait()
    }

    /// [`Self::copy`] without the wait for the last round.
    ///
    /// # Safety
    /// As for [`Self::copy`], until [`Self::wait`] has returned or the lane is dropped.
    pub(super) unsafe fn start(
        &mut self,
        runs: impl Iterator<Item = Run>,
        bytes: u64,
        reach: Reach,
        proceed: impl Fn() -> Result<()>,
    ) -> Result<()> {
        self.wait()?;
        let blocks = match reach {
            Reach::Host => HOST_BLOCKS,
            Reach::Gpu => self.device.multiprocessors * BLOCKS_PER_MULTIPROCESSOR,
        };
        let grain =
            (bytes / u64::from(blocks)).clamp(MIN_RUN_BYTES, MAX_RUN_BYTES).next_power_of_two();
        let list = self.parts.list.address() as *mut Run;
        let (mut listed, mut round_bytes) = (0, 0);
        for mut run in runs {
            while run.length > 0 {
                if listed == MAX_LISTED_RUNS || round_bytes >= MAX_ROUND_BYTES {
                    // SAFETY: the caller's promise.
                    unsafe { self.launch(listed, round_bytes, blocks)? };
                    self.wait().and_then(|()| proceed())?;
                    (listed, round_bytes) = (0, 0);
                }
                let by_engine = run.length >= MIN_ENGINE_BYTES;
                let length = run.length.min(if by_engine { MAX_ROUND_BYTES } else { grain });
                // SAFETY: the caller's promise. The list has room, and no kernel is reading it.
                unsafe {
                    if by_engine {
                        self.start_engine(Run { length, ..run })?;
                    } else {
                        list.add(listed).write(Run { length, ..run });
                        listed += 1;
                    }
                }
                round_bytes += length;
                run = Run {
                    from: run.from + length,
                    to: run.to + length,
                    length: run.length - length,
                };
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.launch(listed, round_bytes, blocks) }
    }

    /// Returns once the lane's bytes are visible to the whole system.
    pub(super) fn wait(&mut self) -> Result<()> {
        if std::mem::take(&mut self.busy) {
            // SAFETY: the stream is ours.
            unsafe { cu!(cuStreamSynchronize(self.parts.stream))? };
        }
        Ok(())
    }

    /// # Safety
    /// The range is writable memory of this device.
    pub(super) unsafe fn zero(&mut self, address: u64, bytes: u64) -> Result<()> {
        self.busy = true;
        // SAFETY: the caller's promise.
        unsafe { cu!(cuMemsetD8Async(address, 0, bytes as usize, self.parts.stream))? };
        self.wait()
    }

    unsafe fn start_engine(&mut self, Run { from, to, length }: Run) -> Result<()> {
        self.busy = true;
        // SAFETY: the caller vouches for the run.
        unsafe { cu!(cuMemcpyAsync(to, from, length as usize, self.parts.stream)) }
    }

    unsafe fn launch(&mut self, listed: usize, bytes: u64, max_blocks: u32) -> Result<()> {
        if listed == 0 {
            return Ok(());
        }
        self.busy = true;
        let (mut list, mut count) = (self.parts.list.address(), listed as u32);
        let threads = (bytes / u64::from(count) / THREAD_BYTES).next_power_of_two();
        let mut team = threads.clamp(WARP_THREADS.into(), BLOCK_THREADS.into()) as u32;
        let blocks = count.div_ceil(BLOCK_THREADS / team).min(max_blocks);
        let mut arguments: [*mut c_void; 3] =
            [(&raw mut list).cast(), (&raw mut count).cast(), (&raw mut team).cast()];
        let (kernel, stream, arguments) =
            (self.device.copy_runs, self.parts.stream, arguments.as_mut_ptr());
        // SAFETY: the arguments are those of `copy_runs`, and the caller vouches for the list.
        unsafe {
            cu!(cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                BLOCK_THREADS,
                1,
                1,
                0,
                stream,
                arguments,
                null_mut()
            ))
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // A stream that fails here has stopped, along with its whole context.
        let _ = self.wait();
        // SAFETY: the field is not used again.
        self.device.spare_lanes.lock().push(unsafe { ManuallyDrop::take(&mut self.parts) });
    }
}

/// One contiguous copy by a copy engine, which returns when it has landed.
///
/// # Safety
/// Each end is valid memory: that of `device`, or any host memory.
pub(crate) unsafe fn copy(device: u32, from: u64, to: u64, length: u64) -> Result<()> {
    let mut lane = Lane::take(device)?;
    // SAFETY: the caller's promise.
    unsafe { lane.start_engine(Run { from, to, length })? };
    lane.wait()
}
