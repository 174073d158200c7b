//! What the catalog knows of an object.

use std::time::Duration;

use kvmesh_protocol::wire::Address;
use kvmesh_protocol::{self as protocol, Pin, Tier};
use serde::{Deserialize, Serialize};

/// One key of a listing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    /// The key.
    pub key: String,
    /// Its object's size in bytes.
    pub size: u64,
}

impl Listed {
    pub(crate) fn from_wire(wire: protocol::Listed) -> Self {
        Self { key: wire.key, size: wire.size }
    }
}

/// Where one replica is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaInfo {
    /// Its store's failure domain.
    pub host: String,
    /// Its store's address.
    pub address: Address,
    /// Its medium.
    pub tier: Tier,
}

impl ReplicaInfo {
    pub(crate) fn from_wire(wire: protocol::ReplicaInfo) -> Self {
        Self { host: wire.host, address: wire.address, tier: wire.tier }
    }
}

/// All that the catalog knows of an object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectInfo {
    /// Its size in bytes.
    pub size: u64,
    /// Its copies.
    pub replicas: Vec<ReplicaInfo>,
    /// The copies that its put asked for.
    pub replicas_wanted: u8,
    /// Its pin.
    pub pin: Pin,
    /// Whether a lookup holds it.
    pub held: bool,
    /// The time that it has left.
    pub expires_in: Option<Duration>,
}

impl ObjectInfo {
    fn from_wire(wire: protocol::ObjectInfo) -> Self {
        Self {
            size: wire.size,
            replicas: wire.replicas.into_iter().map(ReplicaInfo::from_wire).collect(),
            replicas_wanted: wire.replicas_wanted,
            pin: wire.pin,
            held: wire.held,
            expires_in: wire.expires_in,
        }
    }
}

/// [`ObjectInfo`] and more, in a type that can gain fields.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ObjectStatus {
    /// What [`Client::stat`](crate::Client::stat) returns.
    pub info: ObjectInfo,
    /// The bytes of each replica, which are fewer than its size if it is packed.
    pub stored_bytes: u64,
}

impl ObjectStatus {
    pub(crate) fn from_wire(wire: protocol::ObjectInfo) -> Self {
        Self {
            stored_bytes: wire.packed_bytes.0.unwrap_or(wire.size),
            info: ObjectInfo::from_wire(wire),
        }
    }
}
