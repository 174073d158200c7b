//! Memory of every kind, and values to fill it with.

use std::ptr::null_mut;

use cudarc::driver::sys::{self as cuda, CUmemAllocationHandleType as HandleType};
use kvmesh_transfer::{Engine, Region, gpu};
use serde::{Deserialize, Serialize};

const VMM_PIECE_BYTES: u64 = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    /// From `Engine::allocate`.
    Allocated,
    /// From `Engine::allocate_gpu`.
    AllocatedGpu,
    Heap,
    /// As from `cudaMalloc`.
    Cuda,
    Vmm,
    /// VMM memory in many pieces, as PyTorch's expandable segments are.
    Expandable,
    /// The same, from an allocator that asked for no shareable handles.
    PrivateVmm,
    /// From `cudaMallocAsync`.
    Pool,
    /// As `Cuda` and `Vmm`, on GPU 1. All the others are on GPU 0.
    SecondCuda,
    SecondVmm,
}

impl Kind {
    pub fn is_gpu(self) -> bool {
        !matches!(self, Self::Allocated | Self::Heap)
    }
}

/// A region, and what owns its memory if the engine does not.
pub struct Block {
    pub region: Region,
    pub owner: Option<Box<dyn Send + Sync>>,
}

impl Block {
    pub fn new(engine: &Engine, kind: Kind, bytes: u64) -> Self {
        let owned = |buffer: gpu::Buffer| (buffer.address(), Box::new(buffer) as _);
        let (address, owner): (_, Box<dyn Send + Sync>) = match kind {
            Kind::Allocated => {
                return Self { region: engine.allocate(bytes).unwrap(), owner: None };
            }
            Kind::AllocatedGpu => {
                return Self { region: engine.allocate_gpu(0, bytes).unwrap(), owner: None };
            }
            Kind::Heap => {
                let mut heap = vec![0u8; bytes as usize];
                (heap.as_mut_ptr() as u64, Box::new(heap))
            }
            Kind::Cuda => owned(gpu::Buffer::new(0, bytes).unwrap()),
            Kind::Vmm => owned(gpu::Buffer::shareable(0, bytes).unwrap()),
            Kind::SecondCuda => owned(gpu::Buffer::new(1, bytes).unwrap()),
            Kind::SecondVmm => owned(gpu::Buffer::shareable(1, bytes).unwrap()),
            _ => (leak_foreign(kind, bytes), Box::new(())),
        };
        // SAFETY: the owner is dropped after the region.
        Self { region: unsafe { engine.register(address, bytes) }.unwrap(), owner: Some(owner) }
    }

    pub fn fill(&self, version: u64) {
        self.region.write(0, &value(version, self.region.length())).unwrap();
    }

    pub fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.region.length() as usize];
        self.region.read(0, &mut bytes).unwrap();
        bytes
    }
}

/// Bytes that depend on `version` and on their offset.
pub fn value(version: u64, length: u64) -> Vec<u8> {
    // A prime period shows any shift by whole pages, and is quick to repeat.
    let mut period = vec![0; 65_521];
    fastrand::Rng::with_seed(version).fill(&mut period);
    let mut bytes = period.repeat((length as usize).div_ceil(period.len()));
    bytes.truncate(length as usize);
    bytes
}

#[track_caller]
pub fn assert_same(seen: &[u8], expected: &[u8]) {
    if seen != expected {
        let first = seen.iter().zip(expected).position(|(seen, expected)| seen != expected);
        panic!(
            "{} bytes differ from the {} expected, first at {first:?}",
            seen.len(),
            expected.len()
        );
    }
}

/// Runs `work` in GPU 0's primary context, as a host program would.
pub fn in_context<T>(work: impl FnOnce() -> T) -> T {
    gpu::devices().unwrap();
    let mut context = null_mut();
    // SAFETY: the pointers are places for the results.
    unsafe {
        cuda::cuDevicePrimaryCtxRetain(&mut context, 0).result().unwrap();
        cuda::cuCtxPushCurrent_v2(context).result().unwrap();
        let result = work();
        cuda::cuCtxPopCurrent_v2(&mut context).result().unwrap();
        result
    }
}

pub fn has_context(device: u32) -> bool {
    let mut active = 0;
    // SAFETY: the pointers are places for the results.
    unsafe { cuda::cuDevicePrimaryCtxGetState(device as i32, &mut 0, &mut active) }
        .result()
        .unwrap();
    active != 0
}

/// Allocates as other libraries do.
fn leak_foreign(kind: Kind, bytes: u64) -> u64 {
    // SAFETY: the pointers are places for the results, and each piece is mapped in the reservation.
    in_context(|| unsafe {
        let mut address = 0;
        if kind == Kind::Pool {
            cuda::cuMemAllocAsync(&mut address, bytes as usize, null_mut()).result().unwrap();
            cuda::cuCtxSynchronize().result().unwrap();
            return address;
        }
        let location = cuda::CUmemLocation {
            type_: cuda::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: 0,
        };
        let properties = cuda::CUmemAllocationProp {
            type_: cuda::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: HandleType(u32::from(kind == Kind::Expandable)),
            location,
            ..std::mem::zeroed()
        };
        let (size, piece) =
            (bytes.next_multiple_of(VMM_PIECE_BYTES) as usize, VMM_PIECE_BYTES as usize);
        cuda::cuMemAddressReserve(&mut address, 2 * size, 0, 0, 0).result().unwrap();
        for start in (address..address + size as u64).step_by(piece) {
            let mut handle = 0;
            cuda::cuMemCreate(&mut handle, piece, &properties, 0).result().unwrap();
            cuda::cuMemMap(start, piece, 0, handle, 0).result().unwrap();
        }
        let flags = cuda::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        cuda::cuMemSetAccess(address, size, &cuda::CUmemAccessDesc { location, flags }, 1)
            .result()
            .unwrap();
        address
    })
}
