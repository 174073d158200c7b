//! What Raft needs to know about a snapshot.

use serde::{Deserialize, Serialize};

use super::group::Group;
use crate::config::MasterConfig;
use crate::state::State;

/// The committed entry at which a snapshot was taken, and the group at that entry. It is a stored
/// format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SnapshotMeta {
    pub index: u64,
    pub term: u64,
    pub group: Group,
}

/// A loaded snapshot.
pub(crate) struct LoadedSnapshot {
    pub meta: SnapshotMeta,
    pub state: Box<State>,
    /// Its size on disk.
    pub bytes: u64,
}

impl LoadedSnapshot {
    /// What a new master starts from. The founders start at index 1 with no entry there, so a
    /// master that joins later always needs a snapshot, from which it learns the group.
    pub fn initial(config: &MasterConfig) -> Self {
        let mut snapshot = Self::empty(config);
        if !config.join {
            let group = Group::founded_by(&config.peers);
            snapshot.meta = SnapshotMeta { index: 1, term: 1, group };
        }
        snapshot
    }

    /// The state of a master that belongs to no group yet.
    pub fn empty(config: &MasterConfig) -> Self {
        let state = Box::new(State::new(config.settings.clone()));
        Self { meta: SnapshotMeta::default(), state, bytes: 0 }
    }
}
