//! Which objects to evict when space is needed.
//!
//! The catalog tells an [`Evictor`] what happens to objects, and the leader asks it for victims. A
//! [`Policy`] gives each use a retention weight, and the evictor turns ages and weights into an
//! order.
//!
//! Everything here is advice. It reads no clock, draws only seeded random numbers and never enters
//! the log, and masters need not agree on it: a follower that misses some uses just has a slightly
//! worse order. A call that names an unknown slot does nothing.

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
mod types;
#[cfg(test)]
mod workloads;

pub use evictor::Evictor;
pub use lru::Lru;
pub(crate) use paged::Paged;
pub use policy::{Moment, Policy, PolicyState, Touch};
pub use reuse::Reuse;
pub use simulation::Simulation;
pub use types::{Arrival, MediumId, NamespaceId, Pin, Saved, Scope, Slot};
