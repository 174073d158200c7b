//! Fencing: which peers may access which regions, and proof that an access has ended.
//!
//! Every request carries a [`FencingToken`]. The [`RegionTable`] admits it and tracks the access
//! until it ends, so that a fence can abort it. Where a peer has mapped the memory and copies for
//! itself, the access is a word in shared memory: see [`shared_word`], and
//! [`kept_memory`] for memory that outlives its engine.

mod kept_memory;
mod permits;
mod refusal;
mod region_table;
mod rights;
mod shared_word;

pub(crate) use kept_memory::{Export, KeptMapping, KeptMemory, KeptWord};
pub(crate) use permits::{PermitCache, PermitIssuer};
pub(crate) use refusal::Refusal;
pub(crate) use region_table::{
    Access, AccessRequest, Admission, Backing, FencingToken, RegionEntry, RegionTable,
};
pub(crate) use rights::Rights;
pub(crate) use shared_word::{CopyGuard, Permit};
