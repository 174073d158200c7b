//! The Raft-replicated catalog of kvmesh.
pub mod eviction;
pub mod state;
