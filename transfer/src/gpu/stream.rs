//! The caller's CUDA streams.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{
    CUcontext, CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags, CUstreamCaptureStatus,
};

use super::Buffer;
use super::device::{ContextGuard, Device, within};
use super::driver::{self, check, cu, status};
use crate::types::{Deadline, Place};
use crate::{Error, Result};

/// Handles up to this one name default streams, which belong to whichever context is current.
const LAST_DEFAULT_STREAM: u64 = 2;

/// A wait for the caller's stream busy-polls for `SPIN`, and then polls every `INTERVAL`.
const SPIN: Duration = Duration::from_micros(200);
const INTERVAL: Duration = Duration::from_micros(50);

/// A CUDA event recorded on the caller's stream. A transfer waits for it before it starts.
pub(crate) struct StreamEvent {
    context: CUcontext,
    event: CUevent,
    /// False while the event has yet to be recorded on the legacy default stream.
    recorded: Cell<bool>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for StreamEvent {}

impl StreamEvent {
    /// `None` if there is nothing for memory in `place` to wait for. Host memory waits only for a
    /// stream that the caller named.
    ///
    /// # Safety
    /// `stream` is a default stream or a live one, whose context outlives the result.
    pub unsafe fn on(place: Place, stream: u64) -> Result<Option<Self>> {
        let (mut context, mut event) = (null_mut(), null_mut());
        // SAFETY: guaranteed by the caller, and the pointers are valid out-pointers.
        unsafe {
            match place {
                _ if stream > LAST_DEFAULT_STREAM && driver::is_initialised() => {
                    cu!(cuStreamGetCtx(stream as CUstream, &mut context))?;
                }
                Place::Gpu(device) => context = Device::get(device)?.context,
                Place::Host => return Ok(None),
            }
            let _context = ContextGuard::push(context)?;
            cu!(cuEventCreate(&mut event, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            let this = Self { context, event, recorded: Cell::new(false) };
            this.try_record(stream as CUstream)?;
            Ok(Some(this))
        }
    }

    /// Records the event, unless that would invalidate a graph capture. The legacy default stream
    /// is unusable while a blocking stream is being captured, so [`Self::wait`] tries it again.
    ///
    /// # Safety
    /// `stream` is a default stream or a live one, and its context is current.
    unsafe fn try_record(&self, stream: CUstream) -> Result<()> {
        let mut capture = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: guaranteed by the caller, and the second argument is a valid out-pointer.
        match unsafe { status!(cuStreamIsCapturing(stream, &mut capture)) } {
            CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => return Ok(()),
            status => check("cuStreamIsCapturing", status)?,
        }
        if capture != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            return Err(Error::invalid(
                "the CUDA stream is being captured, and a transfer cannot be part of a graph; \
                 call outside the capture, or on another stream",
            ));
        }
        // SAFETY: guaranteed by the caller, and the event is ours.
        unsafe { cu!(cuEventRecord(self.event, stream))? };
        self.recorded.set(true);
        Ok(())
    }

    pub fn wait(&self, deadline: &Deadline) -> Result<()> {
        // SAFETY: the context outlives the event.
        let (_context, start) = (unsafe { ContextGuard::push(self.context)? }, Instant::now());
        while !self.recorded.get() {
            let waiting = "waiting for a CUDA graph capture that blocks the default stream";
            deadline.check().map_err(|error| error.about(waiting))?;
            std::thread::sleep(INTERVAL);
            // SAFETY: null is the legacy default stream of the context, which is current.
            unsafe { self.try_record(null_mut())? };
        }
        loop {
            // SAFETY: the event is ours.
            match unsafe { status!(cuEventQuery(self.event)) } {
                CUresult::CUDA_ERROR_NOT_READY => deadline.check()?,
                status => {
                    deadline.note_progress();
                    return check("the caller's CUDA stream", status);
                }
            }
            if start.elapsed() > SPIN {
                std::thread::sleep(INTERVAL);
            }
        }
    }
}

impl Drop for StreamEvent {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and may be destroyed before it is reached.
        let _ = unsafe { cu!(cuEventDestroy_v2(self.event)) };
    }
}

/// A CUDA stream that does not wait for the default one, to stand in for a model's in tests and
/// benchmarks.
#[derive(Debug)]
pub struct Stream {
    device: u32,
    handle: u64,
}

impl Stream {
    /// A new stream on `device`.
    pub fn new(device: u32) -> Result<Self> {
        let (mut stream, flags) = (null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the first argument is a valid out-pointer.
        within(device, || unsafe { cu!(cuStreamCreate(&mut stream, flags)) })?;
        Ok(Self { device, handle: stream as u64 })
    }

    /// Its `CUstream`, as [`Batch::stream`](crate::Batch::stream) takes it.
    pub fn handle(&self) -> u64 {
        self.handle
    }

    /// Queues a kernel that runs for `time`.
    pub fn delay(&self, time: Duration) -> Result<()> {
        let (kernel, mut nanoseconds) = (Device::get(self.device)?.delay, time.as_nanos() as u64);
        let mut arguments = [(&raw mut nanoseconds).cast::<c_void>()];
        // SAFETY: the arguments are those of `delay`, which touches no memory.
        within(self.device, || unsafe {
            cu!(cuLaunchKernel(
                kernel,
                1,
                1,
                1,
                1,
                1,
                1,
                0,
                self.raw(),
                arguments.as_mut_ptr(),
                null_mut()
            ))
        })
    }

    /// Queues a fill of all of `buffer` with `byte`.
    pub fn fill(&self, buffer: &Buffer, byte: u8) -> Result<()> {
        let (address, bytes) = (buffer.address(), buffer.length() as usize);
        // SAFETY: the range is the buffer's, whose drop waits for the device.
        within(self.device, || unsafe { cu!(cuMemsetD8Async(address, byte, bytes, self.raw())) })
    }

    /// Waits for all that is queued.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        within(self.device, || unsafe { cu!(cuStreamSynchronize(self.raw())) })
    }

    fn raw(&self) -> CUstream {
        self.handle as CUstream
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and its queued work still runs.
        let _ = within(self.device, || unsafe { cu!(cuStreamDestroy_v2(self.raw())) });
    }
}
