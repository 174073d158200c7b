//! The terms in which the catalog talks to the evictor.

use serde::{Deserialize, Serialize};

/// An evictor's state at one moment, as pieces of under 1 MiB that are encoded on demand.
pub type Saved = Box<dyn Iterator<Item = Vec<u8>> + Send>;

/// How firmly a user wants an object kept. Log records contain it, so it is a stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pin {
    /// Evicted as the policy sees fit.
    #[default]
    None,
    /// Evicted only when nothing unpinned is left.
    Soft,
    /// Never evicted.
    Hard,
}

/// An object's place in the catalog. Slots are dense, below 2^31, and may be reused.
pub type Slot = u32;

/// A segment or a disk. Each has its own eviction order.
pub type MediumId = u32;

/// A namespace. The catalog chooses the numbers.
pub type NamespaceId = u32;

/// An object that has become readable.
#[derive(Clone, Copy, Debug)]
pub struct Arrival<'a> {
    /// Its slot.
    pub slot: Slot,
    /// A hash of its namespace and key, the same on every master.
    pub key_hash: u64,
    /// Its size in bytes.
    pub size: u64,
    /// Its namespace.
    pub namespace: NamespaceId,
    /// The block before it, if that is stored or arrives earlier in the same call.
    pub parent: Option<Slot>,
    /// A hash of its namespace and group.
    pub group: Option<u64>,
    /// Where its replicas are.
    pub media: &'a [MediumId],
}

/// Where a victim has to come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// It has a replica on this medium.
    Medium(MediumId),
    /// It belongs to this namespace, and has a replica on any medium.
    Namespace(NamespaceId),
}
