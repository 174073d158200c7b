//! The two C functions of a PyTorch pluggable allocator, for GPU memory that peers can map.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, PoisonError};

use kvmesh::transfer::gpu::Buffer;

static ALLOCATIONS: Mutex<BTreeMap<u64, Buffer>> = Mutex::new(BTreeMap::new());

/// Allocates CUDA VMM memory. PyTorch reports 0 as being out of memory.
// SAFETY: the prefix keeps the name apart from every other symbol in the process.
#[unsafe(no_mangle)]
extern "C" fn kvmesh_gpu_allocate(bytes: usize, device: c_int, _stream: *mut c_void) -> u64 {
    match Buffer::shareable(device as u32, bytes as u64) {
        Ok(buffer) => {
            let address = buffer.address();
            ALLOCATIONS.lock().unwrap_or_else(PoisonError::into_inner).insert(address, buffer);
            address
        }
        Err(error) => {
            tracing::error!(%error, bytes, device, "cannot allocate shareable GPU memory");
            0
        }
    }
}

/// Frees what [`kvmesh_gpu_allocate`] returned.
// SAFETY: as above.
#[unsafe(no_mangle)]
extern "C" fn kvmesh_gpu_free(address: u64, _bytes: usize, _device: c_int, _stream: *mut c_void) {
    let _buffer = ALLOCATIONS.lock().unwrap_or_else(PoisonError::into_inner).remove(&address);
}
