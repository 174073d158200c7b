//! The public handles.

mod admin;
mod asynchronous;
mod blocking;

pub use admin::Admin;
pub use asynchronous::AsyncClient;
pub use blocking::Client;
