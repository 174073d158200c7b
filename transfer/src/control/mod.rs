//! The control connection between two engines: authentication, region look-ups, permits, notices,
//! and the transports' own set-up requests.

mod accepted;
mod connection;
mod dial;
mod handshakes;
mod local;
mod message;
pub(crate) mod notice;
#[cfg(test)]
mod protocol_1_tests;
mod server;
mod session;
mod stream_pool;

pub(crate) use connection::Connection;
pub(crate) use local::LocalEngine;
pub(crate) use server::{Server, bind};
