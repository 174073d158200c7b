//! CUDA IPC, which shares whole `cudaMalloc` allocations within a host.

use std::ffi::c_char;

use cudarc::driver::sys::{CUipcMem_flags, CUipcMemHandle, CUpointer_attribute};

use super::device::within;
use super::driver::cu;
use crate::{Error, Result};

/// The start and size of the allocation, or of the piece of VMM memory, that holds `address`.
pub(crate) fn extent_of(device: u32, address: u64) -> Result<(u64, u64)> {
    let (mut start, mut size) = (0, 0);
    // SAFETY: the pointers are valid out-pointers.
    within(device, || unsafe { cu!(cuMemGetAddressRange_v2(&mut start, &mut size, address)) })?;
    Ok((start, size as u64))
}

pub(super) fn can_export(address: u64) -> bool {
    let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
    let mut capable = 0u64;
    // SAFETY: the first argument has room for the result.
    unsafe { cu!(cuPointerGetAttribute((&raw mut capable).cast(), attribute, address)) }.is_ok()
        && capable != 0
}

/// The handle of the allocation that begins at `start`.
pub(crate) fn export(device: u32, start: u64) -> Result<Vec<u8>> {
    let mut handle = CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: the first argument is a valid out-pointer.
    within(device, || unsafe { cu!(cuIpcGetMemHandle(&mut handle, start)) })?;
    Ok(handle.reserved.map(|byte| byte as u8).into())
}

/// Another process's allocation, mapped here. The driver counts repeated imports of one handle.
pub(crate) struct Mapping {
    device: u32,
    pub address: u64,
}

impl Mapping {
    pub fn import(device: u32, handle: &[u8]) -> Result<Self> {
        let bytes: [u8; 64] = handle.try_into().map_err(Error::declined)?;
        let handle = CUipcMemHandle { reserved: bytes.map(|byte| byte as c_char) };
        let (mut address, flags) = (0, CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32);
        // SAFETY: the first argument is a valid out-pointer.
        within(device, || unsafe { cu!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) })?;
        Ok(Self { device, address })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it was opened once for this value, which every copy holds.
        let _ = within(self.device, || unsafe { cu!(cuIpcCloseMemHandle(self.address)) });
    }
}
