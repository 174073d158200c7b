//! Asking a master to reach what the caller cannot, on a connection with
//! `Role::Relay`.

use serde::{Deserialize, Serialize};

use crate::{Address, Incarnation};

/// The first protocol version in which masters relay.
pub const RELAY_VERSION: u16 = 2;

/// The one request of such a connection. Answered by [`Relayed`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Relay {
    /// Connect to your leader. After the answer, any TLS session with the follower is over. Bytes
    /// are copied unchanged in both directions, as a new connection between caller and leader.
    ToLeader,
    /// Check that this process answers at this address. A leader asks it about a joining store.
    Probe(Address, Incarnation),
}

/// Success, or why not.
pub type Relayed = Result<(), String>;
