//! The kvmesh client, with async and blocking APIs.
//!
//! Actors on the library's own thread follow the leader and keep epochs and holds alive. The steps
//! of a put or get, and the copies between them, run on the calling thread, or on a worker for an
//! async call.

mod admin;
mod asynchronous;
mod blocking;
mod buffer;
mod call;
mod copy;
mod edit;
mod error;
mod get;
mod holds;
mod keeper;
mod lookup;
mod metrics;
mod options;
mod put;
mod session;
mod writer;

pub use admin::Admin;
pub use asynchronous::AsyncClient;
pub use blocking::Client;
pub use buffer::{Source, Target};
pub use error::{Error, ErrorKind, Result};
pub use get::{Fetched, Get};
pub use lookup::Lookup;
pub use metrics::{CallMetrics, Metrics, TransportBytes};
pub use options::{ClientOptions, DEFAULT_MASTER};
pub use put::{Put, PutOptions, Stored};
