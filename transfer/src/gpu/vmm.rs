//! CUDA VMM memory, which is shared piece by piece: by file descriptor within a host, and by fabric
//! handle within an NVLink domain.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use cudarc::driver::sys::{
    CUdevice_attribute, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationHandleType as HandleType, CUmemAllocationProp,
    CUmemAllocationProp_st__bindgen_ty_1, CUmemAllocationType, CUmemLocation, CUmemLocationType,
};

use super::device::{attribute, within};
use super::driver::cu;
use crate::types::Sharing;
use crate::{Error, Result};

const DESCRIPTOR: HandleType = HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
const FABRIC: HandleType = HandleType::CU_MEM_HANDLE_TYPE_FABRIC;
const FABRIC_HANDLE_BYTES: usize = 64;

pub(crate) fn is_supported(device: u32) -> Result<bool> {
    let asked = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
    within(device, || Ok(attribute(device, asked)? != 0))
}

/// Creates a fabric handle, since a device may claim to have them and still refuse.
pub(crate) fn probe_fabric(device: u32) -> Result<()> {
    within(device, || Physical::create(device, 1, FABRIC).map(drop)).map_err(|error| {
        error.about("no fabric handles (they need the nvidia-imex service and an IMEX channel)")
    })
}

/// Allocates memory that can be shared as widely as this host allows.
pub(super) fn allocate(device: u32, bytes: u64) -> Result<Mapping> {
    let (memory, bytes) = Physical::create(device, bytes, HandleType(FABRIC.0 | DESCRIPTOR.0))
        .or_else(|_| Physical::create(device, bytes, DESCRIPTOR))?;
    Mapping::of_one(device, &memory, bytes)
}

/// How the memory at `address` can be shared, if it is VMM memory.
pub(super) fn sharing(device: u32, address: u64) -> Result<Sharing> {
    let types = within(device, || Ok(Physical::at(address).and_then(|it| it.handle_types())))?;
    Ok(match types.map_or(0, |types| types.0) {
        types if types & FABRIC.0 != 0 => Sharing::Fabric,
        types if types & DESCRIPTOR.0 != 0 => Sharing::Vmm,
        _ => Sharing::None,
    })
}

fn location(device: u32) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device as c_int }
}

fn properties(device: u32, types: HandleType, for_nics: bool) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: types,
        location: location(device),
        win32HandleMetaData: std::ptr::null_mut(),
        allocFlags: CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: for_nics.into(),
            usage: 0,
            reserved: [0; 4],
        },
    }
}

/// A reference to one piece of physical memory, which lasts until no process refers to it or maps
/// it. A context is current wherever one is used.
pub(crate) struct Physical(u64);

impl Physical {
    /// At least `bytes`, and how many that made.
    fn create(device: u32, bytes: u64, types: HandleType) -> Result<(Self, u64)> {
        let nics = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
        let properties = properties(device, types, attribute(device, nics)? != 0);
        let option = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
        let (mut handle, mut unit) = (0, 0);
        // SAFETY: each first argument is a valid out-pointer.
        unsafe {
            cu!(cuMemGetAllocationGranularity(&mut unit, &properties, option))?;
            let bytes = bytes.checked_next_multiple_of(unit as u64).unwrap_or(bytes);
            cu!(cuMemCreate(&mut handle, bytes as usize, &properties, 0))?;
            Ok((Self(handle), bytes))
        }
    }

    /// The piece that is mapped at `address`.
    pub fn at(address: u64) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the first argument is a valid out-pointer. Any address may be asked about.
        unsafe { cu!(cuMemRetainAllocationHandle(&mut handle, address as *mut c_void))? };
        Ok(Self(handle))
    }

    fn handle_types(&self) -> Result<HandleType> {
        let mut found = properties(0, HandleType(0), false);
        // SAFETY: the first argument is a valid out-pointer.
        unsafe { cu!(cuMemGetAllocationPropertiesFromHandle(&mut found, self.0))? };
        Ok(found.requestedHandleTypes)
    }

    pub fn export_descriptor(&self) -> Result<OwnedFd> {
        let mut descriptor: c_int = -1;
        // SAFETY: the first argument is a valid out-pointer, and we own the new descriptor.
        unsafe {
            cu!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), self.0, DESCRIPTOR, 0))?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        }
    }

    pub fn import_descriptor(descriptor: BorrowedFd) -> Result<Self> {
        // The driver wants the descriptor's value in place of a pointer, not its address.
        let (mut handle, value) = (0, descriptor.as_raw_fd() as usize as *mut c_void);
        // SAFETY: the first argument is a valid out-pointer.
        unsafe { cu!(cuMemImportFromShareableHandle(&mut handle, value, DESCRIPTOR))? };
        Ok(Self(handle))
    }

    pub fn export_fabric(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; FABRIC_HANDLE_BYTES];
        // SAFETY: the first argument has room for a fabric handle.
        unsafe { cu!(cuMemExportToShareableHandle(bytes.as_mut_ptr().cast(), self.0, FABRIC, 0))? };
        Ok(bytes)
    }

    pub fn import_fabric(bytes: &[u8]) -> Result<Self> {
        let mut bytes: [u8; FABRIC_HANDLE_BYTES] = bytes.try_into().map_err(Error::declined)?;
        let mut handle = 0;
        // SAFETY: the first argument is a valid out-pointer, and the second a whole handle.
        unsafe {
            cu!(cuMemImportFromShareableHandle(&mut handle, bytes.as_mut_ptr().cast(), FABRIC))?
        };
        Ok(Self(handle))
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: this reference is ours, and mappings hold their own.
        let _ = unsafe { cu!(cuMemRelease(self.0)) };
    }
}

/// A range of addresses that is filled with physical pieces from its start. It is built with the
/// device's context current.
#[derive(Debug)]
pub(crate) struct Mapping {
    device: u32,
    address: u64,
    reserved_bytes: u64,
    /// The offset and size of each piece.
    pieces: Vec<(u64, u64)>,
}

impl Mapping {
    pub fn reserve(device: u32, bytes: u64) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the first argument is a valid out-pointer.
        unsafe { cu!(cuMemAddressReserve(&mut address, bytes as usize, 0, 0, 0))? };
        Ok(Self { device, address, reserved_bytes: bytes, pieces: Vec::new() })
    }

    pub fn of_one(device: u32, memory: &Physical, bytes: u64) -> Result<Self> {
        let mut mapping = Self::reserve(device, bytes)?;
        mapping.append(memory, bytes).map(|()| mapping)
    }

    /// Maps `bytes` of `memory` next, for the device to read and write.
    pub fn append(&mut self, memory: &Physical, bytes: u64) -> Result<()> {
        let offset = self.pieces.last().map_or(0, |(offset, bytes)| offset + bytes);
        crate::types::check_inside(offset, bytes, self.reserved_bytes)?;
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = CUmemAccessDesc { location: location(self.device), flags };
        // SAFETY: the range is an unused part of our reservation.
        unsafe {
            cu!(cuMemMap(self.address + offset, bytes as usize, 0, memory.0, 0))?;
            self.pieces.push((offset, bytes));
            cu!(cuMemSetAccess(self.address + offset, bytes as usize, &access, 1))
        }
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the pieces and the range are ours, and every copy holds the mapping.
        let _ = within(self.device, || unsafe {
            for (offset, bytes) in &self.pieces {
                cu!(cuMemUnmap(self.address + offset, *bytes as usize))?;
            }
            cu!(cuMemAddressFree(self.address, self.reserved_bytes as usize))
        });
    }
}
