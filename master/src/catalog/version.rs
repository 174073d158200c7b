//! The cluster version, and the encoding of log entries and snapshot chunks, which starts with it.
//!
//! The cluster version says which kinds of record the log may hold. Because it is also the format
//! version of every entry and chunk, a release that is too old refuses them by name before it
//! meets a record that it cannot decode.

use std::fmt;

use kvmesh_protocol::wire::codec::{self, DecodeError, Format};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The set of log records that all masters of a cluster can read. It only ever rises.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClusterVersion(pub u16);

impl ClusterVersion {
    /// What the first release reads and writes. Every cluster starts here.
    pub const FIRST: Self = Self(1);
    /// The first at which a store can be away, and return with its memory.
    pub const AWAY_STORES: Self = Self(3);
    /// The first at which an object can be packed.
    pub const PACKED_OBJECTS: Self = Self(3);
    /// The first that has credentials, prefixes and dedicated stores.
    pub const TEAMS: Self = Self(3);
    /// The highest that this release supports.
    pub const LATEST: Self = Self(3);

    /// Decodes a list from a [`ListEncoder`], and returns it with the version that it was written
    /// at. `name` is what errors call it.
    pub(super) fn decode_list<T: DeserializeOwned>(
        name: &'static str,
        bytes: &[u8],
    ) -> Result<(Self, Vec<T>), DecodeError> {
        let found = bytes.first_chunk().map_or(0, |version| u16::from_le_bytes(*version));
        let version = Self(found).clamp(Self::FIRST, Self::LATEST);
        Ok((version, Format { name, version: version.0 }.decode(bytes)?))
    }
}

impl fmt::Display for ClusterVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Encodes a list one element at a time. The result decodes as a `Vec`.
#[derive(Default)]
pub struct ListEncoder {
    count: u64,
    bytes: Vec<u8>,
}

impl ListEncoder {
    /// The size at which a log entry or snapshot chunk is closed.
    const FULL_BYTES: usize = 1 << 20;

    pub fn push(&mut self, element: &impl Serialize) {
        codec::encode_into(element, &mut self.bytes);
        self.count += 1;
    }

    pub fn len(&self) -> u64 {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() >= Self::FULL_BYTES
    }

    /// Returns the encoded list, prefixed with `version`, and starts a new one.
    pub fn take(&mut self, version: ClusterVersion) -> Vec<u8> {
        let mut list = version.0.to_le_bytes().to_vec();
        codec::encode_into(&std::mem::take(&mut self.count), &mut list);
        list.append(&mut self.bytes);
        list
    }
}
