//! What masters tell each other after the handshake, to keep outsiders away from Raft.
//!
//! Raft is safe only if an id always stands for the same disk and the same history. Both ends of a
//! connection send an [`Introduction`], and each checks the other's.

use std::collections::{BTreeMap, BTreeSet};

use kvmesh_protocol::MasterId;
use kvmesh_protocol::wire::{Address, ClusterId};
use serde::{Deserialize, Serialize};

use crate::MasterError;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Introduction {
    pub id: MasterId,
    pub address: Address,
    pub cluster: Option<ClusterId>,
    /// Empty while it waits to join.
    pub founders: BTreeSet<MasterId>,
    pub dismissed: BTreeSet<MasterId>,
    /// The data directory that each master was first seen with, its own included.
    pub directories: BTreeMap<MasterId, u128>,
    /// It has been part of a working group since it started.
    pub has_been_led: bool,
}

/// What the dialling master sends first.
#[derive(Serialize, Deserialize)]
pub(super) struct Opening {
    pub to: MasterId,
    pub purpose: Purpose,
    pub from: Introduction,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Purpose {
    /// Frames of `PeerMessage` follow.
    Messages,
    /// A snapshot follows, from the leader of this term. An empty frame acknowledges it.
    Snapshot { term: u64 },
}

#[derive(Debug)]
pub(super) enum Verdict {
    Accept,
    Refuse(&'static str),
    /// This master's own data or settings are at fault, so it must stop.
    Stop(MasterError),
}

impl Introduction {
    /// Decides whether to work with `theirs`. Once this master has been part of a working group,
    /// only a member of that group can make it stop.
    pub fn judge(&self, theirs: &Self) -> Verdict {
        let is_outvoted = theirs.has_been_led && !self.has_been_led;
        let disagree = |id| {
            let seen = self.directories.get(&id).zip(theirs.directories.get(&id));
            seen.is_some_and(|(ours, theirs)| ours != theirs)
        };
        if let Some((ours, theirs)) = self.cluster.zip(theirs.cluster).filter(|(a, b)| a != b) {
            return match is_outvoted {
                true => Verdict::Stop(MasterError::OtherCluster { ours, theirs }),
                false => Verdict::Refuse("its data directory belongs to another cluster"),
            };
        }
        if self.founders != theirs.founders
            && self.founders.first().and(theirs.founders.first()).is_some()
        {
            return match is_outvoted {
                true => Verdict::Stop(other_founders()),
                false => Verdict::Refuse("it was started with other --peers"),
            };
        }
        let is_ours = !self.has_been_led || (self.cluster.is_some() && !disagree(theirs.id));
        if theirs.dismissed.contains(&self.id) && is_ours {
            Verdict::Stop(MasterError::Removed(self.id))
        } else if self.dismissed.contains(&theirs.id) {
            Verdict::Refuse("it was removed from the group")
        } else if disagree(self.id) && !self.has_been_led {
            Verdict::Stop(MasterError::LostData(self.id))
        } else if disagree(self.id) || disagree(theirs.id) {
            Verdict::Refuse("its data directory was emptied or replaced")
        } else {
            Verdict::Accept
        }
    }
}

pub(super) fn other_founders() -> MasterError {
    MasterError::Config(
        "a group is running that was founded by other masters than --peers names; to add this one \
         to it, empty --data-dir and pass --join"
            .into(),
    )
}
