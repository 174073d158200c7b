//! The unit of work that the master gives a disk.

use kvmesh_protocol::{OwnExtents, ReplicaId};

/// A demotion (a copy from memory to disk) or a promotion (the reverse).
pub(crate) struct Job {
    /// The replica that it creates, by which its report names it.
    pub makes: ReplicaId,
    pub size: u64,
    pub memory: OwnExtents,
    /// For a promotion, the replica on disk and its checksum.
    pub source: Option<(ReplicaId, u64)>,
}
