//! GPU copies, on non-blocking CUDA streams of our own.
//!
//! A driver call for each piece would take longer than copying it. So the pieces are listed in
//! page-locked memory, and one gather/scatter kernel copies them all.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUfunction, CUstream, CUstream_flags};
use parking_lot::Mutex;

use super::device::{ContextGuard, Device, MAX_DEVICES, within};
use super::driver::cu;
use crate::Result;
use crate::sys::memcpy::Run;

/// Bounds on one round: the work between two checks of the deadline.
pub(super) const MAX_LISTED_RUNS: usize = 32_768;
pub(super) const MAX_ROUND_BYTES: u64 = 1 << 30;

/// The size of each stream's list.
pub(super) const LIST_BYTES: u64 = (MAX_LISTED_RUNS * size_of::<Run>()) as u64;

/// From these sizes on, `cuMemcpyAsync` on a copy engine is about as fast as the kernel, and occupies
/// no multiprocessor.
const MIN_HOST_ENGINE_BYTES: u64 = 2 << 20;
const MIN_GPU_ENGINE_BYTES: u64 = 8 << 20;

/// Pieces are cut to a size in this range, so that all threads have work.
const MIN_RUN_BYTES: u64 = 8 << 10;
const MAX_RUN_BYTES: u64 = 32 << 10;

/// The bytes that one GPU thread has in flight. Each run is copied by a team of threads sized to
/// it.
const THREAD_BYTES: u64 = 64;
const WARP_THREADS: u32 = 32;
const BLOCK_THREADS: u32 = 512;
const BLOCKS_PER_MULTIPROCESSOR: u32 = 4;

/// This many thread blocks saturate PCIe, and leave the rest of the GPU to the model.
const HOST_BLOCKS: u32 = 12;

/// The size of each stream's staging buffer.
pub(super) const STAGING_BYTES: u64 = 1 << 20;

/// What a copy crosses, which decides how many thread blocks it gets.
#[derive(Clone, Copy)]
pub(crate) enum Interconnect {
    /// PCIe, to or from page-locked host memory.
    Host,
    /// NVLink, or no link at all within one GPU.
    Gpu,
}

/// Page-locked host memory that every GPU can reach at the same address.
pub(crate) struct PageLockedBuffer {
    device: u32,
    address: u64,
}

impl PageLockedBuffer {
    pub fn new(device: u32, bytes: u64) -> Result<Self> {
        let (mut start, flags) =
            (null_mut(), sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: the first argument is a valid out-pointer.
        within(device, || unsafe { cu!(cuMemHostAlloc(&mut start, bytes as usize, flags)) })?;
        Ok(Self { device, address: start as u64 })
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for PageLockedBuffer {
    fn drop(&mut self) {
        // SAFETY: it came from `cuMemHostAlloc`, and its owner has no copy in flight.
        let _ = within(self.device, || unsafe { cu!(cuMemFreeHost(self.address as *mut c_void)) });
    }
}

/// What a [`CopyStream`] reuses from earlier ones.
struct Resources {
    stream: CUstream,
    list: PageLockedBuffer,
    staging: PageLockedBuffer,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Resources {}

/// Each device's unused resources. They are never freed, since freeing page-locked memory waits
/// for all of the host program's kernels.
static IDLE: [Mutex<Vec<Resources>>; MAX_DEVICES] = [const { Mutex::new(Vec::new()) }; MAX_DEVICES];

impl Resources {
    fn new(device: u32) -> Result<Self> {
        let list = PageLockedBuffer::new(device, LIST_BYTES)?;
        let staging = PageLockedBuffer::new(device, STAGING_BYTES)?;
        let (mut stream, mut highest_priority) = (null_mut(), 0);
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointers are valid out-pointers.
        unsafe {
            cu!(cuCtxGetStreamPriorityRange(&mut 0, &mut highest_priority))?;
            cu!(cuStreamCreateWithPriority(&mut stream, flags, highest_priority))?;
        }
        Ok(Self { stream, list, staging })
    }
}

/// A CUDA stream for one thread's copies. It keeps its device's context current, so those that a
/// thread holds together must be on one device. Dropping it waits for its work.
pub(crate) struct CopyStream {
    device: &'static Device,
    idle: &'static Mutex<Vec<Resources>>,
    parts: ManuallyDrop<Resources>,
    busy: bool,
    _context: ContextGuard,
}

impl CopyStream {
    pub fn take(index: u32) -> Result<Self> {
        let device = Device::get(index)?;
        let _context = device.enter()?;
        let idle = &IDLE[index as usize];
        let spare = idle.lock().pop();
        let parts = ManuallyDrop::new(spare.map_or_else(|| Resources::new(index), Ok)?);
        Ok(Self { device, idle, parts, busy: false, _context })
    }

    /// The address of [`STAGING_BYTES`] of page-locked memory.
    pub(super) fn staging(&self) -> u64 {
        self.parts.staging.address()
    }

    /// The address of [`LIST_BYTES`] of page-locked memory, for a kernel's work.
    pub(super) fn list(&self) -> u64 {
        self.parts.list.address()
    }

    /// Copies `runs`, which add up to `bytes`, and returns when they have landed. A long copy goes
    /// in rounds. `proceed` is called between them, with nothing in flight, and can stop it.
    ///
    /// # Safety
    /// Both ends of each run are memory that this device can reach.
    pub unsafe fn copy(
        &mut self,
        runs: impl Iterator<Item = Run>,
        bytes: u64,
        interconnect: Interconnect,
        proceed: impl Fn() -> Result<()>,
    ) -> Result<()> {
        // SAFETY: guaranteed by the caller, and the work has ended by the return or by the drop.
        unsafe { self.start(runs, bytes, interconnect, proceed)? };
        self.wait()
    }

    /// [`Self::copy`] without the wait for the last round.
    ///
    /// # Safety
    /// As for [`Self::copy`], until [`Self::wait`] has returned or `self` is dropped.
    pub(super) unsafe fn start(
        &mut self,
        runs: impl Iterator<Item = Run>,
        bytes: u64,
        interconnect: Interconnect,
        proceed: impl Fn() -> Result<()>,
    ) -> Result<()> {
        self.wait()?;
        // SAFETY: guaranteed by the caller, and no kernel is running.
        unsafe { self.queue(runs, bytes, interconnect, proceed) }
    }

    /// [`Self::start`] behind the stream's earlier work.
    ///
    /// # Safety
    /// As for [`Self::start`], and that work has no kernel, which would be reading the list.
    pub(super) unsafe fn queue(
        &mut self,
        runs: impl Iterator<Item = Run>,
        bytes: u64,
        interconnect: Interconnect,
        proceed: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let (blocks, min_engine_bytes) = match interconnect {
            Interconnect::Host => (HOST_BLOCKS, MIN_HOST_ENGINE_BYTES),
            Interconnect::Gpu => {
                (self.device.multiprocessors * BLOCKS_PER_MULTIPROCESSOR, MIN_GPU_ENGINE_BYTES)
            }
        };
        let grain =
            (bytes / u64::from(blocks)).clamp(MIN_RUN_BYTES, MAX_RUN_BYTES).next_power_of_two();
        let list = self.parts.list.address() as *mut Run;
        let (mut listed, mut round_bytes) = (0, 0);
        for mut run in runs {
            while run.length > 0 {
                if listed == MAX_LISTED_RUNS || round_bytes >= MAX_ROUND_BYTES {
                    // SAFETY: guaranteed by the caller.
                    unsafe { self.launch(listed, round_bytes, blocks)? };
                    self.wait().and_then(|()| proceed())?;
                    (listed, round_bytes) = (0, 0);
                }
                let by_engine = run.length >= min_engine_bytes;
                let length = run.length.min(if by_engine { MAX_ROUND_BYTES } else { grain });
                // SAFETY: guaranteed by the caller. The list has room, and no kernel is reading it.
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
        // SAFETY: guaranteed by the caller.
        unsafe { self.launch(listed, round_bytes, blocks) }
    }

    /// Returns once the copied bytes are visible to the whole system.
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
        // SAFETY: guaranteed by the caller.
        unsafe { cu!(cuMemsetD8Async(address, 0, bytes as usize, self.parts.stream))? };
        self.wait()
    }

    /// # Safety
    /// Both ends are memory that this device can reach, until the stream has been waited for.
    pub(super) unsafe fn start_engine(&mut self, Run { from, to, length }: Run) -> Result<()> {
        self.busy = true;
        // SAFETY: the caller vouches for the run.
        unsafe { cu!(cuMemcpyAsync(to, from, length as usize, self.parts.stream)) }
    }

    unsafe fn launch(&mut self, listed: usize, bytes: u64, max_blocks: u32) -> Result<()> {
        if listed == 0 {
            return Ok(());
        }
        let count = listed as u32;
        let threads = (bytes / u64::from(count) / THREAD_BYTES).next_power_of_two();
        let team = threads.clamp(WARP_THREADS.into(), BLOCK_THREADS.into()) as u32;
        let blocks = count.div_ceil(BLOCK_THREADS / team).min(max_blocks);
        let arguments = [self.list(), count.into(), team.into()];
        // SAFETY: the arguments are those of `copy_runs`, and the caller vouches for the list.
        unsafe { self.start_kernel(|device| device.copy_runs, blocks, BLOCK_THREADS, arguments) }
    }

    /// # Safety
    /// The arguments are the kernel's own. For one of 32 bits, the driver reads the low half.
    pub(super) unsafe fn start_kernel<const N: usize>(
        &mut self,
        kernel: fn(&Device) -> CUfunction,
        blocks: u32,
        threads: u32,
        mut arguments: [u64; N],
    ) -> Result<()> {
        self.busy = true;
        let mut pointers = arguments.each_mut().map(|it| (&raw mut *it).cast::<c_void>());
        let (kernel, stream, pointers) =
            (kernel(self.device), self.parts.stream, pointers.as_mut_ptr());
        // SAFETY: guaranteed by the caller.
        unsafe {
            cu!(cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                pointers,
                null_mut()
            ))
        }
    }
}

impl Drop for CopyStream {
    fn drop(&mut self) {
        // If this fails, the whole context has faulted and no copy is running.
        let _ = self.wait();
        // SAFETY: the field is not used again.
        self.idle.lock().push(unsafe { ManuallyDrop::take(&mut self.parts) });
    }
}

/// One contiguous copy by a copy engine, which returns when it has landed.
///
/// # Safety
/// Each end is valid memory: that of `device`, or any host memory.
pub(crate) unsafe fn copy(device: u32, from: u64, to: u64, length: u64) -> Result<()> {
    let mut copy_stream = CopyStream::take(device)?;
    // SAFETY: guaranteed by the caller.
    unsafe { copy_stream.start_engine(Run { from, to, length })? };
    copy_stream.wait()
}
