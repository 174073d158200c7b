//! Why a master does not start, or stops.

use std::path::PathBuf;

use kvmesh_protocol::MasterId;
use kvmesh_protocol::wire::codec::DecodeError;
use kvmesh_protocol::wire::{Address, ClusterId, ExposedWithoutToken};

use crate::catalog::CatalogError;

const REPLACE: &str = "start it with --peers on an empty --data-dir, from which it rejoins by \
                       itself unless --rejoin is off; or run `kvmesh member remove` for its id, \
                       start it empty with a new --id and --join, and run `kvmesh member add`";

/// Why a master did not start, or stopped by itself. Each text names the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MasterError {
    /// The configuration contradicts itself or the data directory.
    #[error("{0}")]
    Config(String),
    /// A member of a group was given no data directory.
    #[error("a member of a group must remember its votes and its log; pass --data-dir")]
    NeedsDataDir,
    /// A port could not be opened.
    #[error("cannot listen on {address}: {cause}; free that address or choose another")]
    Listen {
        /// The address asked for.
        address: Address,
        /// What the system said.
        cause: String,
    },
    /// It would be open to a network with nothing guarding it.
    #[error(transparent)]
    Exposed(#[from] ExposedWithoutToken),
    /// Another process has the data directory open.
    #[error(
        "the data directory {} is in use by another master; stop that one, or pass another \
         --data-dir",
        .0.display()
    )]
    DataDirInUse(PathBuf),
    /// The data directory was made under another id.
    #[error(
        "the data directory {} belongs to master {owner}; pass --id {owner}, or another --data-dir",
        dir.display()
    )]
    OtherMember {
        /// The directory.
        dir: PathBuf,
        /// The id that it was made under.
        owner: MasterId,
    },
    /// The other members serve a different cluster.
    #[error(
        "the data directory belongs to another cluster ({ours}) than the other masters serve \
         ({theirs}); correct --data-dir or --peers"
    )]
    OtherCluster {
        /// The cluster in the data directory.
        ours: ClusterId,
        /// The cluster of the running group.
        theirs: ClusterId,
    },
    /// The group knew this member with data that it no longer has.
    #[error(
        "master {0} has lost data that its group relied on, so it cannot return under that id; \
         put its data directory back, or {REPLACE}"
    )]
    LostData(MasterId),
    /// An operator removed this member.
    #[error(
        "master {0} was removed from its group; to add it again, delete its data directory, and \
         start it with --peers, or with a new --id and --join"
    )]
    Removed(MasterId),
    /// The log or a snapshot cannot be read.
    #[error(
        "this master's data is damaged: {0}. To replace a member of a group, {REPLACE}. A lone \
         master starts afresh, with no keys, on an empty --data-dir"
    )]
    Damaged(String),
    /// A later release wrote the log or a snapshot.
    #[error("{0}")]
    LaterRelease(String),
    /// The disk failed or is full.
    #[error(
        "cannot use the data directory {}: {cause}; free space on its disk or repair it, check \
         its permissions, and start the master again",
        dir.display()
    )]
    Disk {
        /// The directory.
        dir: PathBuf,
        /// What the system said.
        cause: String,
    },
    /// A bug, or a lack of threads or descriptors.
    #[error("the master failed: {0}; start it again")]
    Internal(String),
}

impl MasterError {
    /// Whether the options given cannot work together, whatever the state of the host.
    pub fn is_usage(&self) -> bool {
        matches!(self, Self::Config(_) | Self::NeedsDataDir | Self::Exposed(_))
    }

    pub(crate) fn damaged(cause: impl ToString) -> Self {
        Self::Damaged(cause.to_string())
    }

    pub(crate) fn internal(cause: impl ToString) -> Self {
        Self::Internal(cause.to_string())
    }

    pub(crate) fn unreadable(error: impl Into<CatalogError>) -> Self {
        match error.into() {
            error @ (CatalogError::Unreadable(DecodeError::UnknownVersion { .. })
            | CatalogError::ClusterVersion { .. }) => Self::LaterRelease(error.to_string()),
            error => Self::damaged(error),
        }
    }
}
