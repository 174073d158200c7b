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
//! source.copy_in(0, b"hello")?;
//! let peer = sender.peer(&receiver.address().unwrap(), None);
//! let pieces = [Piece { local: 0, remote: 100, length: 5 }];
//! let deadline = Instant::now() + Duration::from_secs(60);
//! peer.transfer_region(&source, &Batch::write(pages.id(), &pieces, deadline))?;
//!
//! let mut landed = [0; 5];
//! pages.copy_out(100, &mut landed)?;
//! assert_eq!(&landed, b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// This crate is kvmesh's edge to the operating system and the devices.
#![allow(unsafe_code)]

mod batch;
mod copy;
mod crew;
mod engine;
mod error;
mod file;
mod gate;
pub mod gpu;
mod keeper;
mod link;
pub mod machine;
mod memory;
mod message;
mod notice;
mod nvlink;
mod patience;
mod peer;
#[cfg(test)]
mod protocol_1_tests;
pub mod rdma;
mod region;
mod route;
mod seam;
mod server;
mod shm;
mod span;
mod stream;
mod submit;
mod tcp;
mod threads;
mod transport;

pub use batch::{Batch, Cancel, Memory, Piece};
pub use engine::{Engine, EngineConfig};
pub use error::{Error, ErrorKind, Result};
pub use kvmesh_wire::{Address, Epoch, Incarnation, RegionId, Token, Trust};
pub use notice::{MAX_NOTICE_BYTES, Notice};
pub use peer::Peer;
pub use region::{Prepared, Region, RegionInfo};
pub use submit::{Pending, Submission};
pub use transport::{Transport, Transports};
