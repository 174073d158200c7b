//! Requests to add or remove a member, or to transfer the leadership. They run one at a time.

use std::collections::{BTreeSet, VecDeque};

use kvmesh_protocol::{MasterId, Member, MemberChange, Refusal};

use super::group::{Change, Group};
use crate::catalog::ClusterVersion;
use crate::catalog::types::Address;
use crate::config::{MAX_MEMBERS, is_dialable};
use crate::state::RequestId;

const MAX_QUEUED_CHANGES: usize = 16;

/// What the first request needs next.
pub(super) enum Step {
    Done,
    AskVersion(Member),
    Propose(Change),
    HandOver(MasterId),
}

/// What is known of the cluster versions that a master to be added supports.
#[derive(Clone, Copy, Default, PartialEq)]
enum Candidate {
    #[default]
    NotAsked,
    Asked(MasterId),
    /// `None` if it is not running.
    Answered(Option<ClusterVersion>),
}

#[derive(Default)]
pub(super) struct MemberChanges {
    /// The first is in progress, and stays until the group is as it asks.
    queue: VecDeque<(RequestId, MemberChange)>,
    paused: bool,
    candidate: Candidate,
}

impl MemberChanges {
    pub fn push(&mut self, request_id: RequestId, change: MemberChange) -> Result<(), Refusal> {
        if self.queue.len() >= MAX_QUEUED_CHANGES {
            return Err(Refusal::Busy("too many changes to the group are waiting; retry".into()));
        }
        self.queue.push_back((request_id, change));
        Ok(())
    }

    /// Whether [`Self::next_step`] would have one.
    pub fn is_ready(&self) -> bool {
        !self.queue.is_empty() && !self.paused && !matches!(self.candidate, Candidate::Asked(_))
    }

    pub fn next_step(&mut self, facts: &GroupFacts) -> Option<Result<Step, Refusal>> {
        let step = match &self.queue.front().filter(|_| self.is_ready())?.1 {
            MemberChange::Add(member) => facts.plan_addition(member, self.candidate),
            MemberChange::Remove(id) => facts.plan_removal(*id),
            MemberChange::Transfer(id) => facts.plan_transfer(*id),
        };
        if let Ok(Step::AskVersion(member)) = &step {
            self.candidate = Candidate::Asked(member.id);
        }
        Some(step)
    }

    pub fn on_version_answered(&mut self, from: MasterId, version: Option<ClusterVersion>) {
        if self.candidate == Candidate::Asked(from) {
            self.candidate = Candidate::Answered(version);
        }
    }

    /// Leaves the first request alone until [`Self::resume`].
    pub fn pause(&mut self) {
        self.paused = true;
    }

    pub fn resume(&mut self) {
        self.paused = false;
    }

    /// Removes the first request, which the caller answers.
    pub fn finish(&mut self) -> Option<RequestId> {
        self.candidate = Candidate::NotAsked;
        self.queue.pop_front().map(|(request_id, _)| request_id)
    }
}

/// What the leader knows of its group, for judging a change.
pub(super) struct GroupFacts<'a> {
    pub id: MasterId,
    pub group: &'a Group,
    pub durable: bool,
    pub version: ClusterVersion,
    pub reachable: BTreeSet<MasterId>,
    /// The voter that would take over from this leader.
    pub successor: Option<MasterId>,
}

fn invalid<T>(reason: String) -> Result<T, Refusal> {
    Err(Refusal::Invalid(reason))
}

impl GroupFacts<'_> {
    fn plan_addition(&self, member: &Member, candidate: Candidate) -> Result<Step, Refusal> {
        let Member { id, address } = member;
        if let Some(other) = self.group.members().find(|it| it.id == *id || it.address == *address)
        {
            return match other == *member {
                true => Ok(Step::Done),
                false => invalid(format!(
                    "master {} is a member at {}; choose another id and address, or remove it first",
                    other.id, other.address
                )),
            };
        }
        if *id == 0 || self.group.retired().contains(id) {
            return invalid(format!("id {id} cannot be used; choose one that no master has had"));
        }
        if !is_dialable(address) {
            return invalid(format!("nobody can connect to {address}; name the host and port"));
        }
        if !self.durable {
            return invalid("this master has no data directory; restart it with --data-dir".into());
        }
        if let Some(own) = self.group.address(self.id).filter(|own| !is_dialable(own)) {
            return invalid(format!(
                "other masters cannot connect to {own}; restart this one with --peers {}=HOST:PORT",
                self.id
            ));
        }
        if self.group.len() >= MAX_MEMBERS {
            return invalid(format!("a group has at most {MAX_MEMBERS} masters; remove one first"));
        }
        match candidate {
            Candidate::NotAsked if self.version > ClusterVersion::FIRST => {
                Ok(Step::AskVersion(member.clone()))
            }
            Candidate::Answered(Some(supported)) if supported < self.version => invalid(format!(
                "the cluster has version {} and master {id} supports only {supported}; upgrade \
                 it, or start it without --max-cluster-version",
                self.version
            )),
            // A master may be added before it starts. If it then proves too old, it cannot load
            // the leader's snapshot, and so is never promoted.
            _ => {
                Ok(Step::Propose(Change::AddLearner { id: *id, address: Address(address.clone()) }))
            }
        }
    }

    fn plan_removal(&self, id: MasterId) -> Result<Step, Refusal> {
        if self.group.retired().contains(&id) {
            return Ok(Step::Done);
        }
        self.check_member(id)?;
        let change = Change::Remove(id);
        let Some((rest, _)) = self.group.after(&change) else {
            return invalid(format!("master {id} is the only voter; add another first"));
        };
        if !rest.has_quorum(|id| self.reachable.contains(&id)) {
            return Err(Refusal::Busy(format!(
                "without master {id} too few masters would be reachable; restart or remove the \
                 unreachable ones first"
            )));
        }
        let successor = self.successor.filter(|_| id == self.id);
        Ok(successor.map_or(Step::Propose(change), Step::HandOver))
    }

    fn plan_transfer(&self, id: MasterId) -> Result<Step, Refusal> {
        self.check_member(id)?;
        let busy = |what| Err(Refusal::Busy(format!("master {id} {what}; see `kvmesh status`")));
        match id {
            _ if id == self.id => Ok(Step::Done),
            _ if !self.reachable.contains(&id) => busy("is unreachable"),
            _ if !self.group.votes(id) => busy("is still catching up"),
            _ => Ok(Step::HandOver(id)),
        }
    }

    fn check_member(&self, id: MasterId) -> Result<(), Refusal> {
        match self.group.address(id) {
            Some(_) => Ok(()),
            None => invalid(format!("master {id} is not a member; see `kvmesh status`")),
        }
    }
}
