//! The commands that run servers.

pub mod master;
pub mod store;
pub mod up;
