//! The data directory.
//!
//! ```text
//! lock           held while a master runs
//! log/           raft-engine: entries, hard state, identity, and which snapshot is current
//! snapshot-N     the state at entry N
//! synced         how many writes the log must at least have
//! ```

mod data_dir;
pub(crate) mod stream;
mod writer;
mod zeroing;

pub(crate) use self::data_dir::{DataDir, Identity};
pub(crate) use self::writer::{DiskWriter, Job};
