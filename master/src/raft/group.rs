//! Who the masters are.

use std::collections::{BTreeMap, BTreeSet};

use kvmesh_protocol::wire::Address;
use kvmesh_protocol::{MasterId, Member};
use raft::eraftpb::{ConfChange, ConfChangeType, ConfState};
use serde::{Deserialize, Serialize};

use crate::config::MAX_MEMBERS;

/// One step from a group to the next. It changes at most one vote, so their quorums overlap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Change {
    AddLearner(Member),
    Promote(MasterId),
    Remove(MasterId),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Seat {
    address: Address,
    votes: bool,
}

/// The members at one point of the log. A master that waits to join has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Group {
    seats: BTreeMap<MasterId, Seat>,
    founders: BTreeSet<MasterId>,
    /// Ids that were removed, and are never used again.
    retired: BTreeSet<MasterId>,
}

impl Group {
    pub fn founded_by(members: &[Member]) -> Self {
        let seat = |member: &Member| Seat { address: member.address.clone(), votes: true };
        Self {
            seats: members.iter().map(|member| (member.id, seat(member))).collect(),
            founders: members.iter().map(|member| member.id).collect(),
            retired: BTreeSet::new(),
        }
    }

    pub fn members(&self) -> impl Iterator<Item = Member> {
        self.seats.iter().map(|(id, seat)| Member { id: *id, address: seat.address.clone() })
    }

    pub fn ids(&self) -> impl Iterator<Item = MasterId> {
        self.seats.keys().copied()
    }

    pub fn voters(&self) -> impl Iterator<Item = MasterId> {
        self.ids().filter(|id| self.votes(*id))
    }

    pub fn learners(&self) -> impl Iterator<Item = MasterId> {
        self.ids().filter(|id| !self.votes(*id))
    }

    pub fn len(&self) -> usize {
        self.seats.len()
    }

    pub fn votes(&self, id: MasterId) -> bool {
        self.seats.get(&id).is_some_and(|seat| seat.votes)
    }

    pub fn is_sole_voter(&self, id: MasterId) -> bool {
        self.voters().eq([id])
    }

    /// Whether more than half of the voters pass `test`.
    pub fn has_quorum(&self, test: impl Fn(MasterId) -> bool) -> bool {
        2 * self.voters().filter(|id| test(*id)).count() > self.voters().count()
    }

    pub fn address(&self, id: MasterId) -> Option<&Address> {
        self.seats.get(&id).map(|seat| &seat.address)
    }

    pub fn founders(&self) -> &BTreeSet<MasterId> {
        &self.founders
    }

    pub fn retired(&self) -> &BTreeSet<MasterId> {
        &self.retired
    }

    /// Whether raft-rs can run it.
    pub(super) fn is_sound(&self) -> bool {
        self.voters().next().is_some() && self.len() <= MAX_MEMBERS && self.address(0).is_none()
    }

    pub(super) fn readdress(&mut self, members: &[Member]) {
        for Member { id, address } in members {
            if let Some(seat) = self.seats.get_mut(id) {
                seat.address = address.clone();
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
            Change::AddLearner(Member { id, address }) => {
                let seat = Seat { address: address.clone(), votes: false };
                if next.seats.insert(*id, seat).is_some() {
                    return None;
                }
                (ConfChangeType::AddLearnerNode, *id)
            }
            Change::Promote(id) => {
                next.seats.get_mut(id)?.votes = true;
                (ConfChangeType::AddNode, *id)
            }
            Change::Remove(id) => {
                next.seats.remove(id)?;
                next.retired.insert(*id);
                (ConfChangeType::RemoveNode, *id)
            }
        };
        next.is_sound().then(|| (next, ConfChange { change_type, node_id, ..Default::default() }))
    }
}
