//! GPU memory that we allocate.

use super::copy_stream::{CopyStream, copy};
use super::device::within;
use super::driver::cu;
use super::vmm;
use crate::types::check_inside;
use crate::{Error, Result};

/// Zeroed GPU memory. Dropping it waits for the device's queued work, as `cudaFree` does.
#[derive(Debug)]
pub struct Buffer {
    device: u32,
    address: u64,
    length: u64,
    /// A `cuMemAlloc` allocation: the buffer itself, or one byte beside VMM memory. Unmapping VMM
    /// memory does not wait for the kernels that use it, and `cuCtxSynchronize` would invalidate a
    /// graph capture on another thread. `cuMemFree` waits, and leaves the capture intact.
    plain: u64,
    _vmm: Option<vmm::Mapping>,
}

impl Buffer {
    /// Plain memory, as from `cudaMalloc`. Registered, it is reached over `nvlink`.
    pub fn new(device: u32, bytes: u64) -> Result<Self> {
        Self::allocate(device, bytes, || Ok(None))
    }

    /// VMM memory that can be shared by fabric handle where creating one succeeds, and by file
    /// descriptor otherwise. Registered, it is reached over `mnnvl`.
    pub fn shareable(device: u32, bytes: u64) -> Result<Self> {
        Self::allocate(device, bytes, || vmm::allocate(device, bytes).map(Some))
    }

    /// The GPU that holds it.
    pub fn device(&self) -> u32 {
        self.device
    }

    /// Where it starts.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its size in bytes.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// Copies `bytes` into it at `offset`, without waiting for any stream.
    pub fn upload(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let length = bytes.len() as u64;
        check_inside(offset, length, self.length)?;
        // SAFETY: one side is a borrowed slice, and the other is inside the buffer.
        unsafe { copy(self.device, bytes.as_ptr() as u64, self.address + offset, length) }
    }

    /// Fills `bytes` from it at `offset`, without waiting for any stream.
    pub fn download(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let length = bytes.len() as u64;
        check_inside(offset, length, self.length)?;
        // SAFETY: one side is a borrowed slice, and the other is inside the buffer.
        unsafe { copy(self.device, self.address + offset, bytes.as_mut_ptr() as u64, length) }
    }

    fn allocate(
        device: u32,
        length: u64,
        map_vmm: impl FnOnce() -> Result<Option<vmm::Mapping>>,
    ) -> Result<Self> {
        if length == 0 {
            return Err(Error::invalid("a GPU buffer needs a size of at least 1 byte"));
        }
        let allocate = || {
            let (vmm, mut plain) = (map_vmm()?, 0);
            let plain_bytes = if vmm.is_some() { 1 } else { length as usize };
            // SAFETY: the first argument is a valid out-pointer.
            unsafe { cu!(cuMemAlloc_v2(&mut plain, plain_bytes))? };
            let address = vmm.as_ref().map_or(plain, vmm::Mapping::address);
            Ok(Self { device, address, length, plain, _vmm: vmm })
        };
        let buffer = within(device, allocate).map_err(|error| {
            error.about(format_args!("cannot allocate {length} bytes on GPU {device}"))
        })?;
        // SAFETY: the range was just allocated.
        unsafe { CopyStream::take(device)?.zero(buffer.address, length)? };
        Ok(buffer)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours. VMM memory is unmapped after this, with its field.
        let _ = within(self.device, || unsafe { cu!(cuMemFree_v2(self.plain)) });
    }
}
