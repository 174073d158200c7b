//! Devices and their primary contexts.

use std::ffi::{CStr, CString, c_char, c_int};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::{CUcontext, CUdevice_attribute, CUfunction, CUuuid};
use parking_lot::Mutex;

use super::driver::{self, cu};
use crate::{Error, ErrorKind, Result};

pub(super) const MAX_DEVICES: usize = 64;

const PTX: &str = include_str!("kernels.ptx");

/// How many GPUs this process can use, at least 1, or why it can use none.
pub fn devices() -> Result<u32> {
    driver::initialise()?;
    let mut count = 0;
    // SAFETY: the argument is a valid out-pointer.
    unsafe { cu!(cuDeviceGetCount(&mut count))? };
    let none = || Error::new(ErrorKind::Device, "no GPU is visible; check CUDA_VISIBLE_DEVICES");
    (count > 0).then_some((count as u32).min(MAX_DEVICES as u32)).ok_or_else(none)
}

/// A GPU on which this process already has a context.
pub(crate) fn device_in_use() -> Option<u32> {
    let count = driver::is_initialised().then(devices)?.ok()?;
    (0..count).find(|device| {
        let mut active = 0;
        // SAFETY: the arguments are valid out-pointers.
        unsafe { cu!(cuDevicePrimaryCtxGetState(*device as c_int, &mut 0, &mut active)) }.is_ok()
            && active != 0
    })
}

pub(crate) fn attribute(device: u32, attribute: CUdevice_attribute) -> Result<i32> {
    let mut value = 0;
    // SAFETY: the first argument is a valid out-pointer.
    unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, device as c_int))? };
    Ok(value)
}

/// Identifies a GPU across processes, which may number their devices differently.
pub(crate) fn uuid(device: u32) -> Result<[u8; 16]> {
    let mut uuid = CUuuid { bytes: [0; 16] };
    // SAFETY: the first argument is a valid out-pointer.
    unsafe { cu!(cuDeviceGetUuid_v2(&mut uuid, device as c_int))? };
    Ok(uuid.bytes.map(|byte| byte as u8))
}

/// Its product name and its memory in bytes.
pub(crate) fn model(device: u32) -> Result<(String, u64)> {
    let (mut name, mut bytes) = ([0 as c_char; 256], 0);
    // SAFETY: the arguments are valid out-pointers, and the name's last byte stays 0.
    unsafe {
        cu!(cuDeviceGetName(name.as_mut_ptr(), name.len() as c_int - 1, device as c_int))?;
        cu!(cuDeviceTotalMem_v2(&mut bytes, device as c_int))?;
        Ok((CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned(), bytes as u64))
    }
}

/// A GPU with its primary context retained and our kernels loaded. It is never torn down, so no
/// driver call runs at exit.
pub(crate) struct Device {
    pub(super) context: CUcontext,
    pub(super) copy_runs: CUfunction,
    pub(super) pack_pages: CUfunction,
    pub(super) unpack_runs: CUfunction,
    pub(super) delay: CUfunction,
    pub(super) multiprocessors: u32,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    pub fn get(index: u32) -> Result<&'static Self> {
        static DEVICES: [OnceLock<Device>; MAX_DEVICES] = [const { OnceLock::new() }; MAX_DEVICES];
        static OPENING: Mutex<()> = Mutex::new(());
        let known = || DEVICES.get(index as usize).and_then(OnceLock::get);
        if let Some(device) = known() {
            return Ok(device);
        }
        let count = devices()?;
        if index >= count {
            let text = format!("there is no GPU {index}; choose one from 0 to {}", count - 1);
            return Err(Error::new(ErrorKind::Device, text));
        }
        let _alone = OPENING.lock();
        known().map_or_else(
            || Self::open(index).map(|it| DEVICES[index as usize].get_or_init(|| it)),
            Ok,
        )
    }

    fn open(index: u32) -> Result<Self> {
        let count = attribute(index, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let ptx = CString::new(PTX).map_err(Error::invalid)?;
        let (mut context, mut module) = (null_mut(), null_mut());
        // SAFETY: each first argument is a valid out-pointer, and the texts are C strings.
        unsafe {
            cu!(cuDevicePrimaryCtxRetain(&mut context, index as c_int))?;
            let _context = ContextGuard::push(context)?;
            cu!(cuModuleLoadData(&mut module, ptx.as_ptr().cast()))?;
            let kernel = |name: &CStr| {
                let mut kernel = null_mut();
                cu!(cuModuleGetFunction(&mut kernel, module, name.as_ptr())).map(|()| kernel)
            };
            Ok(Self {
                context,
                copy_runs: kernel(c"copy_runs")?,
                pack_pages: kernel(c"pack_pages")?,
                unpack_runs: kernel(c"unpack_runs")?,
                delay: kernel(c"delay")?,
                multiprocessors: count as u32,
            })
        }
    }

    pub fn enter(&self) -> Result<ContextGuard> {
        // SAFETY: the context is never released.
        unsafe { ContextGuard::push(self.context) }
    }
}

/// Runs `work` with the device's context current.
pub(crate) fn within<T>(device: u32, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let _context = Device::get(device)?.enter()?;
    work()
}

/// Keeps a context current on this thread, and then restores the one before it.
pub(crate) struct ContextGuard(PhantomData<CUcontext>);

impl ContextGuard {
    /// # Safety
    /// `context` is alive.
    pub(super) unsafe fn push(context: CUcontext) -> Result<Self> {
        // SAFETY: guaranteed by the caller.
        unsafe { cu!(cuCtxPushCurrent_v2(context)).map(|()| Self(PhantomData)) }
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: this thread pushed the context that is popped.
        let _ = unsafe { cu!(cuCtxPopCurrent_v2(&mut null_mut())) };
    }
}
