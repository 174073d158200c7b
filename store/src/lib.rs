//! The kvmesh store, which lends memory and disk. This crate is internal: use it through `kvmesh`.
//!
//! Clients reach a store's memory through its transfer engine. Beside that runs the `agent`, which
//! joins the cluster and carries out the leader's orders.

mod agent;
mod cgroup;
mod config;
mod disk;
mod error;
mod http;
mod joining;
mod layout;
mod metrics;
mod policy;
mod segments;
mod status;
mod store;

pub use config::StoreConfig;
pub use error::StoreError;
pub use store::Store;
