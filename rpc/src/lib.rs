//! The connection from a client or store to the masters. This crate is internal to kvmesh.
//!
//! A [`MasterClient`] keeps one connection, to the leader, and sends unanswered calls again after a
//! failover. From the bottom up:
//!
//! - `calls` is the state machine: open calls, their deadlines, and the `failure_detector`. It
//!   touches no socket and reads no clock.
//! - `connection` moves bytes between that state and the socket, on whichever thread asks.
//! - `driver` is the background task. It runs the timers, finds the leader through `discovery`, and
//!   does the I/O that no caller is doing. If only the followers answer, one of them relays.

mod calls;
mod client;
mod connection;
mod discovery;
mod driver;
mod error;
mod failure_detector;
mod system;

pub use client::{MasterClient, PendingCall};
pub use connection::Options;
pub use driver::LeaderTerm;
pub use error::{Answer, RpcError};
pub use system::SystemThread;
