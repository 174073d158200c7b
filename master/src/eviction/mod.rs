//! Which objects leave when space is needed.
//!
//! The catalog tells an [`Evictor`] what happens to objects and asks it for victims. A [`Policy`]
//! decides how long each object deserves to stay after a use; the evictor turns that into an order.
//!
//! Everything here is advice. It reads no clock and draws no random number, it never enters the
//! log, and masters need not agree on it: a follower that misses some uses has a slightly worse
//! order and nothing else. A call that names an unknown slot does nothing.

mod evictor;
mod groups;
mod lru;
mod paged;
mod policy;
mod queues;
mod reuse;
mod saved;
mod simulation;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod workloads;

pub use evictor::Evictor;
pub use lru::Lru;
pub(crate) use paged::Paged;
pub use policy::{Memo, Moment, Policy, Touch};
pub use reuse::Reuse;
pub use saved::Saved;
pub use simulation::Simulation;

/// An object's place in the catalog. Slots are dense, below 2^31, and may be reused.
pub type Slot = u32;

/// Space that fills up on its own: a segment or a disk. The catalog chooses the numbers.
pub type Shelf = u64;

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
    pub shelves: &'a [Shelf],
}

/// Where a victim has to come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// It has a replica on this shelf.
    Shelf(Shelf),
    /// It belongs to this namespace, and has a replica on any shelf.
    Namespace(NamespaceId),
}
