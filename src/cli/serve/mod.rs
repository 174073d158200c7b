//! The commands that run servers.

mod http;
pub mod master;
pub mod store;
pub mod up;
