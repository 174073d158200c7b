//! GPU memory, through the CUDA driver, which is loaded at run time.
//!
//! Every call finds its device from an address or an argument, works in that device's primary
//! context on any thread, and leaves the thread's current context as it was.

mod buffer;
pub(crate) mod device;
mod driver;
pub(crate) mod ipc;
mod lane;
mod locate;
#[cfg(feature = "rdma")]
mod nic;
mod pins;
mod stage;
mod stream;
pub(crate) mod topology;
pub(crate) mod vmm;

pub use buffer::Buffer;
pub(crate) use device::device_in_use;
pub use device::devices;
pub(crate) use lane::{Lane, Pinned, Reach, copy};
pub use locate::device_of;
pub(crate) use locate::{describe, sort};
#[cfg(feature = "rdma")]
pub(crate) use nic::{dma_buf, flush_remote_writes, pci_address, scatter};
pub(crate) use pins::Pins;
pub(crate) use stage::{stage_in, stage_out};
pub(crate) use stream::Marker;
pub use stream::Stream;
