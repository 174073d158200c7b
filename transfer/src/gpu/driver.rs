//! The one way to call the CUDA driver. A missing library or function is an error, where `cudarc`
//! alone would panic, and no call disturbs a CUDA graph capture in the host program.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode};

use crate::{Error, ErrorKind, Result};

/// Calls a driver function, for its status. A driver that lacks it answers "not supported".
macro_rules! status {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        static PRESENT: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
        if *PRESENT.get_or_init(|| $crate::gpu::driver::has(stringify!($function))) {
            let _relaxed = $crate::gpu::driver::RelaxedCapture::enter();
            cudarc::driver::sys::$function($($argument),*)
        } else {
            cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_SUPPORTED
        }
    }};
}

/// Calls a driver function, and names it in the error.
macro_rules! cu {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::gpu::driver::check(
            stringify!($function),
            $crate::gpu::driver::status!($function($($argument),*)),
        )
    };
}

pub(super) use {cu, status};

/// Puts this thread in relaxed stream capture mode, and restores its own mode when dropped.
///
/// While any thread captures a graph in global mode, as `torch.cuda.graph` does, the driver fails
/// calls such as `cuMemAlloc` and `cuStreamSynchronize` on every thread that is not relaxed, and
/// invalidates the capture. Even a relaxed thread must not call `cuCtxSynchronize`, or use a stream
/// that is being captured.
pub(super) struct RelaxedCapture(Option<CUstreamCaptureMode>);

impl RelaxedCapture {
    pub fn enter() -> Self {
        Self(exchange_capture_mode(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        self.0.and_then(exchange_capture_mode);
    }
}

/// Returns the previous mode, or `None` if nothing changed, as before `cuInit`.
fn exchange_capture_mode(mut mode: CUstreamCaptureMode) -> Option<CUstreamCaptureMode> {
    static PRESENT: OnceLock<bool> = OnceLock::new();
    let present = *PRESENT.get_or_init(|| has("cuThreadExchangeStreamCaptureMode"));
    // SAFETY: the function exists, and its argument is a valid mode that it overwrites.
    let status = present.then(|| unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) });
    (status == Some(CUresult::CUDA_SUCCESS)).then_some(mode)
}

fn is_installed() -> bool {
    static INSTALLED: OnceLock<bool> = OnceLock::new();
    // SAFETY: loading the driver runs only its own initialisers.
    *INSTALLED.get_or_init(|| unsafe { sys::is_culib_present() })
}

pub(super) fn has(function: &str) -> bool {
    // SAFETY: the library is there, and the symbol is only looked up.
    is_installed() && unsafe { sys::culib().get::<*const c_void>(function.as_bytes()).is_ok() }
}

pub(super) fn check(function: &str, status: CUresult) -> Result<()> {
    let (kind, remedy) = match status {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => (ErrorKind::Exhausted, "ask for less, or free some"),
        CUresult::CUDA_ERROR_NOT_SUPPORTED => (ErrorKind::Device, "it needs a newer driver or GPU"),
        CUresult::CUDA_ERROR_NOT_PERMITTED => {
            (ErrorKind::Device, "check this user's access to /dev/nvidia*")
        }
        _ => (ErrorKind::Device, "check the GPU and its driver with `nvidia-smi`"),
    };
    let mut text = std::ptr::null();
    // SAFETY: the driver stores a pointer to a static string, or fails.
    let text = unsafe {
        match status!(cuGetErrorString(status, &mut text)) {
            CUresult::CUDA_SUCCESS => CStr::from_ptr(text).to_string_lossy(),
            _ => "unknown error".into(),
        }
    };
    let code = status as u32;
    Err(Error::new(kind, format_args!("{function} failed: {text} (CUDA error {code}); {remedy}")))
}

/// Loads and initialises the driver. This creates no context.
pub(super) fn initialise() -> Result<()> {
    if !is_installed() {
        let text = "libcuda.so.1 was not found; install the NVIDIA driver, or use host memory";
        return Err(Error::new(ErrorKind::Device, text));
    }
    // SAFETY: it has no preconditions.
    unsafe { cu!(cuInit(0)) }
}

/// Whether this process has initialised CUDA, found without loading or initialising it. Only then
/// can an address be GPU memory.
pub(super) fn is_initialised() -> bool {
    // SAFETY: the argument is a valid out-pointer.
    is_loaded() && unsafe { status!(cuDeviceGetCount(&mut 0)) } == CUresult::CUDA_SUCCESS
}

/// Blocks `fork` during `work`. Otherwise a child could inherit the dynamic loader's lock in the
/// locked state.
fn without_forks<T>(work: impl FnOnce() -> T) -> T {
    static mut LOCK: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;
    static HOOKED: AtomicBool = AtomicBool::new(false);

    extern "C" fn lock() {
        // SAFETY: the mutex is initialised, and only the C library touches it.
        unsafe { libc::pthread_mutex_lock(&raw mut LOCK) };
    }

    extern "C" fn unlock() {
        // SAFETY: as above, and this thread, or the one that it was forked from, holds it.
        unsafe { libc::pthread_mutex_unlock(&raw mut LOCK) };
    }

    if !HOOKED.swap(true, Ordering::AcqRel) {
        // SAFETY: the handlers only take and release the mutex.
        unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(unlock)) };
    }
    lock();
    let result = work();
    unlock();
    result
}

/// Whether libcuda is mapped in this process. Every batch asks, so the list of libraries is
/// searched only when the loader has added one.
fn is_loaded() -> bool {
    static LOADED: AtomicBool = AtomicBool::new(false);
    static LOADS_SEARCHED: AtomicU64 = AtomicU64::new(0);

    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        loads: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and `loads` is the variable below.
        let (info, loads) = unsafe { (&*info, &mut *loads.cast::<u64>()) };
        *loads = info.dlpi_adds;
        if *loads == LOADS_SEARCHED.load(Ordering::Acquire) {
            return 1;
        }
        // SAFETY: a name that is there is a C string.
        let path = (!info.dlpi_name.is_null()).then(|| unsafe { CStr::from_ptr(info.dlpi_name) });
        let name = path.and_then(|path| path.to_bytes().rsplit(|byte| *byte == b'/').next());
        let found = name.is_some_and(|name| name.starts_with(b"libcuda.so"));
        c_int::from(LOADED.fetch_or(found, Ordering::AcqRel) || found)
    }

    if !LOADED.load(Ordering::Acquire) {
        let mut loads = 0u64;
        // SAFETY: `visit` keeps to the callback's contract.
        without_forks(|| unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut loads).cast()) });
        if LOADS_SEARCHED.load(Ordering::Relaxed) != loads {
            LOADS_SEARCHED.store(loads, Ordering::Release);
        }
    }
    LOADED.load(Ordering::Acquire)
}
