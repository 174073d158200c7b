//! The operating system: threads, shared memory, memory copies and sockets.

pub(crate) mod bf16;
pub(crate) mod memcpy;
pub(crate) mod memfd;
pub(crate) mod memory_file;
pub(crate) mod mempolicy;
pub(crate) mod peer_watch;
pub(crate) mod pool;
pub(crate) mod socket;
pub(crate) mod socket_dir;
mod socket_io;
pub(crate) mod sync;
pub(crate) mod threads;
mod tls;
