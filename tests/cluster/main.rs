//! The Rust API against clusters of real processes, in health and under faults.

#[path = "../support/mod.rs"]
mod support;

mod api;
mod asynchronous;
mod bad_input;
mod bench;
mod capacity;
mod connection;
mod crowd;
mod failover;
mod fencing;
mod gpu;
mod healing;
mod hot;
mod large;
mod limits;
mod packed;
mod protocol;
mod returning;
mod spans;
