//! The first exchange on every connection: agree on a version, prove a secret, learn who is there.
//! It runs inside TLS if the connection has that.
//!
//! ```text
//! caller   -> hello
//! listener -> hello, [whether it runs under a credential]
//! caller   -> [the id of its credential], proof
//! listener -> proof, or zeros if the caller is refused, [verdict]
//! ```
//!
//! The parts in brackets are sent from version 3 on. A proof is an HMAC over the side's name, all
//! that came before, and the TLS session's channel binding. So it is no use on another connection or
//! in the other direction. The listener proves second, so a caller without a secret gets no HMAC to
//! attack offline. A hello's layout is fixed for all releases, so that any two can name each other's
//! versions. Callers bound the time that a handshake may take.

mod error;
mod greeter;
mod hello;
mod proof;
#[cfg(test)]
mod tests;

pub use self::error::HandshakeError;
pub use self::greeter::{Callee, Greeted, Greeter};
pub use self::hello::{Role, VERSIONS, Versions};
