//! GPUDirect RDMA: what a NIC needs in order to access GPU memory.

use std::ffi::{CStr, c_char, c_int};
use std::os::fd::{FromRawFd, OwnedFd};

use cudarc::driver::sys::{
    CUGPUDirectRDMAWritesOrdering, CUdevice_attribute, CUflushGPUDirectRDMAWritesScope,
    CUflushGPUDirectRDMAWritesTarget, CUmemRangeHandleType,
};

use super::copy_stream::{CopyStream, Interconnect};
use super::device::{attribute, within};
use super::driver::cu;
use crate::Result;
use crate::sys::memcpy::Run;

/// A dma-buf of the pages that hold a range of GPU memory, and the range's offset in it.
pub(crate) fn dma_buf(device: u32, address: u64, length: u64) -> Result<(OwnedFd, u64)> {
    let page = rustix::param::page_size() as u64;
    let (offset, mut descriptor) = (address % page, -1 as c_int);
    let (start, size) = (address - offset, (offset + length).next_multiple_of(page) as usize);
    let kind = CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
    // SAFETY: the first argument is a valid out-pointer, and we own the new descriptor.
    within(device, || unsafe {
        cu!(cuMemGetHandleForAddressRange((&raw mut descriptor).cast(), start, size, kind, 0))?;
        Ok((OwnedFd::from_raw_fd(descriptor), offset))
    })
}

/// The device's name under `/sys/bus/pci/devices`.
pub(crate) fn pci_address(device: u32) -> Result<String> {
    let mut text = [0 as c_char; 32];
    // SAFETY: the text has the room stated, and its last byte stays 0.
    unsafe {
        cu!(cuDeviceGetPCIBusId(text.as_mut_ptr(), text.len() as c_int - 1, device as c_int))?;
        Ok(CStr::from_ptr(text.as_ptr()).to_string_lossy().to_ascii_lowercase())
    }
}

/// Makes what a NIC has written to the device visible to its kernels.
pub(crate) fn flush_remote_writes(device: u32) -> Result<()> {
    use CUdevice_attribute::*;
    let ordered = CUGPUDirectRDMAWritesOrdering::CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER as i32;
    if attribute(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)? >= ordered {
        return Ok(());
    }
    let target =
        CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
    let scope = CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER;
    // SAFETY: it has no preconditions.
    within(device, || unsafe { cu!(cuFlushGPUDirectRDMAWrites(target, scope)) })
}

/// Copies between a GPU and page-locked memory, and returns when the bytes have landed.
///
/// # Safety
/// One end of each run is memory of `device`, and the other is in a `PageLockedBuffer`.
pub(crate) unsafe fn scatter(device: u32, runs: impl Iterator<Item = Run>) -> Result<()> {
    let runs: Vec<_> = runs.collect();
    let bytes = runs.iter().map(|run| run.length).sum();
    // SAFETY: guaranteed by the caller.
    unsafe {
        CopyStream::take(device)?.copy(runs.into_iter(), bytes, Interconnect::Host, || Ok(()))
    }
}
