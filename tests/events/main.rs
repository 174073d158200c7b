//! Events from clusters of real processes, through the Rust API and `kvmesh watch`.

mod command;
mod library;
#[path = "../support/mod.rs"]
mod support;
