//! The public handles.

mod admin;
mod asynchronous;
mod blocking;
mod events;
mod teams;
mod watch;

pub use admin::Admin;
pub use asynchronous::AsyncClient;
pub use blocking::Client;
pub use watch::{Watch, WatchOptions};
