//! The state of a client that outlives a call.

mod epoch;
mod handle;
mod health;
mod heartbeat;
mod holds;
mod links;
mod locations;
mod speeds;
mod state;

pub(crate) use epoch::{OpenEpoch, WriteSeq};
pub(crate) use handle::Handle;
pub(crate) use health::{Endpoint, Standing};
pub(crate) use links::{ANSWER_WITHIN, Links};
pub(crate) use locations::{RouteTable, Whereabouts};
pub(crate) use speeds::{Flow, STRAGGLER_FACTOR, Sample};
pub use state::EmbeddedStore;
pub(crate) use state::{Session, SharedSession};
