//! Memory regions and the transports that move bytes between them.
//!
//! An [`Engine`] owns [`Region`]s of host or GPU memory, and reads and writes those of its
//! [`Peer`]s over the fastest [`Transport`] that works. It needs no master.
//!
//! ```
//! use std::time::{Duration, Instant};
//! use kvmesh_transfer::{Batch, Engine, EngineConfig, Piece};
//!
//! let mut config = EngineConfig::default();
//! config.listen = Some("127.0.0.1:0".parse()?);
//! let receiver = Engine::start(config)?;
//! let pages = receiver.allocate(4096)?;
//!
//! let sender = Engine::start(EngineConfig::default())?;
//! let source = sender.allocate(4096)?;
//! source.write(0, b"hello")?;
//! let peer = sender.peer(&receiver.address().unwrap(), None);
//! let pieces = [Piece { local: 0, remote: 100, length: 5 }];
//! let deadline = Instant::now() + Duration::from_secs(60);
//! peer.transfer_region(&source, &Batch::write(pages.id(), &pieces, deadline))?;
//!
//! let mut landed = [0; 5];
//! pages.read(100, &mut landed)?;
//! assert_eq!(&landed, b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// The modules form layers, and each uses only those below it:
//
//   engine, peer, region, codec     the public API
//   control                         connections between engines, and the listener
//   transport                       shm, tcp, rdma and nvlink, behind common traits
//   fence                           who may access which region
//   gpu                             the CUDA driver
//   sys                             threads, shared memory and sockets
//   types                           plain data

// This crate is kvmesh's interface to the operating system and the devices.
#![allow(unsafe_code)]

#[doc(hidden)]
pub mod codec;
mod control;
mod engine;
mod fence;
pub mod gpu;
pub mod machine;
#[doc(hidden)]
pub mod numa;
mod peer;
mod region;
mod sys;
mod transport;
mod types;

pub use control::notice::{MAX_NOTICE_BYTES, Notice};
#[doc(hidden)]
pub use engine::TakenOver;
pub use engine::{Engine, EngineConfig};
pub use kvmesh_wire::{Address, Epoch, Incarnation, RegionId, TlsOptions, Token, Trust};
pub use peer::{Peer, Pending, Submission};
pub use region::{Prepared, Region};
#[doc(hidden)]
pub use sys::memory_file::MemoryDir;
#[doc(hidden)]
pub use sys::socket_dir::SocketDir;
pub use transport::rdma;
pub use types::{
    Batch, Cancel, Error, ErrorKind, Memory, Piece, RegionInfo, Result, Transport, Transports,
};
