//! The state of a client that outlives a call.

mod epoch;
mod handle;
mod health;
mod heartbeat;
mod holds;
mod locations;
mod state;

pub(crate) use epoch::WriteSeq;
pub(crate) use handle::Handle;
pub(crate) use locations::RouteTable;
pub use state::EmbeddedStore;
pub(crate) use state::{Session, SharedSession};
