//! The Raft-replicated catalog of kvmesh.
