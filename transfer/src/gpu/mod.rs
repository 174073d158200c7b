//! GPU memory, through the CUDA driver, which is loaded at run time.
//!
//! Every call finds its device from an address or an argument, works in that device's primary
//! context on any thread, and restores the thread's current context and stream capture mode.

mod bf16;
mod buffer;
mod copy_stream;
pub(crate) mod device;
mod driver;
pub(crate) mod ipc;
mod locate;
#[cfg(feature = "rdma")]
mod nic;
mod page_lock;
mod ring;
mod scratch;
mod stage;
mod stream;
pub(crate) mod topology;
pub(crate) mod vmm;

pub(crate) use bf16::{Packable, pack, unpack};
pub use buffer::Buffer;
pub(crate) use copy_stream::{CopyStream, Interconnect, PageLockedBuffer, copy};
pub(crate) use device::device_in_use;
pub use device::devices;
pub use locate::device_of;
pub(crate) use locate::{AllocationCache, describe, may_be_gpu, sort};
#[cfg(feature = "rdma")]
pub(crate) use nic::{dma_buf, flush_remote_writes, pci_address, scatter};
pub(crate) use page_lock::PageLocks;
pub(crate) use scratch::{SCRATCH_BYTES, Scratch};
pub(crate) use stage::{stage_in, stage_out};
pub use stream::Stream;
pub(crate) use stream::StreamEvent;
