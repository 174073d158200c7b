//! The Raft configuration: voters and learners. [`Group`] and [`Change`] are stored formats.

use std::collections::{BTreeMap, BTreeSet};

use kvmesh_protocol::wire;
use kvmesh_protocol::{MasterId, Member};
use raft::eraftpb::{ConfChange, ConfChangeType, ConfState};
use serde::{Deserialize, Serialize};

use crate::catalog::types::Address;
use crate::config::MAX_MEMBERS;

/// A change of one member, so that the quorums before and after overlap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Change {
    AddLearner { id: MasterId, address: Address },
    Promote(MasterId),
    Remove(MasterId),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct MemberEntry {
    address: Address,
    votes: bool,
}

/// The members at one point of the log. A master that waits to join has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Group {
    members: BTreeMap<MasterId, MemberEntry>,
    founders: BTreeSet<MasterId>,
    /// Ids that were removed, and are never used again.
    retired: BTreeSet<MasterId>,
}

impl Group {
    pub fn founded_by(members: &[Member]) -> Self {
        let entry =
            |member: &Member| MemberEntry { address: Address(member.address.clone()), votes: true };
        Self {
            members: members.iter().map(|member| (member.id, entry(member))).collect(),
            founders: members.iter().map(|member| member.id).collect(),
            retired: BTreeSet::new(),
        }
    }

    pub fn members(&self) -> impl Iterator<Item = Member> {
        self.members.iter().map(|(id, entry)| Member { id: *id, address: entry.address.0.clone() })
    }

    pub fn ids(&self) -> impl Iterator<Item = MasterId> {
        self.members.keys().copied()
    }

    pub fn voters(&self) -> impl Iterator<Item = MasterId> {
        self.ids().filter(|id| self.votes(*id))
    }

    pub fn learners(&self) -> impl Iterator<Item = MasterId> {
        self.ids().filter(|id| !self.votes(*id))
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn votes(&self, id: MasterId) -> bool {
        self.members.get(&id).is_some_and(|entry| entry.votes)
    }

    pub fn is_sole_voter(&self, id: MasterId) -> bool {
        self.voters().eq([id])
    }

    /// Whether more than half of the voters pass `test`.
    pub fn has_quorum(&self, test: impl Fn(MasterId) -> bool) -> bool {
        2 * self.voters().filter(|id| test(*id)).count() > self.voters().count()
    }

    pub fn address(&self, id: MasterId) -> Option<&wire::Address> {
        self.members.get(&id).map(|entry| &entry.address.0)
    }

    pub fn founders(&self) -> &BTreeSet<MasterId> {
        &self.founders
    }

    pub fn retired(&self) -> &BTreeSet<MasterId> {
        &self.retired
    }

    /// Whether raft-rs can run it.
    pub(super) fn is_valid(&self) -> bool {
        self.voters().next().is_some() && self.len() <= MAX_MEMBERS && self.address(0).is_none()
    }

    pub(super) fn readdress(&mut self, members: &[Member]) {
        for Member { id, address } in members {
            if let Some(entry) = self.members.get_mut(id) {
                entry.address.0 = address.clone();
            }
        }
    }

    pub(super) fn conf_state(&self) -> ConfState {
        ConfState::from((self.voters(), self.learners()))
    }

    /// The next group and the same step for raft-rs, unless the change makes no sense here.
    pub(super) fn after(&self, change: &Change) -> Option<(Self, ConfChange)> {
        let mut next = self.clone();
        let (change_type, node_id) = match change {
            Change::AddLearner { id, address } => {
                let entry = MemberEntry { address: address.clone(), votes: false };
                if next.members.insert(*id, entry).is_some() {
                    return None;
                }
                (ConfChangeType::AddLearnerNode, *id)
            }
            Change::Promote(id) => {
                next.members.get_mut(id)?.votes = true;
                (ConfChangeType::AddNode, *id)
            }
            Change::Remove(id) => {
                next.members.remove(id)?;
                next.retired.insert(*id);
                (ConfChangeType::RemoveNode, *id)
            }
        };
        next.is_valid().then(|| (next, ConfChange { change_type, node_id, ..Default::default() }))
    }
}
