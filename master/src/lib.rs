//! The Raft-replicated catalog of kvmesh. This crate is internal to kvmesh.
//!
//! A [`Master`] knows where every object is and decides where new ones go. It never sees their
//! bytes. It runs alone, or as one of three or five that replace a failed leader by themselves.
//!
//! ```
//! use kvmesh_master::{Master, MasterConfig};
//!
//! let master = Master::start(MasterConfig::new("127.0.0.1:0".parse()?))?;
//! assert_ne!(master.address().port(), 0);
//! master.stop();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod catalog;
mod config;
mod error;
pub mod eviction;
mod hash;
#[allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "it does I/O")]
mod http;
mod leader;
mod master;
mod metrics;
mod raft;
#[allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "it does I/O")]
mod server;
mod settings;
#[cfg(test)]
mod sim;
pub mod state;
#[allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "it does I/O")]
mod storage;

pub use config::MasterConfig;
pub use error::MasterError;
pub use master::Master;
pub use settings::{EvictionPolicy, Settings};
