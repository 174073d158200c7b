//! Adding, promoting and removing masters, one step at a time.

use kvmesh_protocol::{MasterId, Member, MemberChange, Refusal, Response};
use raft::eraftpb::ConfChange;

use super::group::Change;
use super::log::Label;
use super::{Effect, Group, Node, RequestId};
use crate::config::{MAX_MEMBERS, is_dialable};

const MAX_QUEUED_CHANGES: usize = 16;
/// A removed master keeps voting for this long, because a member that has not yet learnt of the
/// removal may need its vote.
const DISMISSAL_TICKS: u64 = 20;

/// What a request to change the group needs next.
enum Step {
    Done,
    Propose(Change),
    HandOver(MasterId),
}

fn invalid<T>(reason: String) -> Result<T, Refusal> {
    Err(Refusal::Invalid(reason))
}

impl Node {
    pub(super) fn queue_change(&mut self, request_id: RequestId, change: MemberChange) {
        match &mut self.office {
            Some(office) if office.changes.len() < MAX_QUEUED_CHANGES => {
                office.changes.push_back((request_id, change));
            }
            _ => {
                let reason = "too many changes to the group are waiting; retry";
                self.refuse(request_id, Refusal::Busy(reason.into()));
            }
        }
    }

    pub(super) fn may_change_group(&self) -> bool {
        self.office.as_ref().is_some_and(|it| !it.changes.is_empty() && !it.changes_paused)
            && self.is_settled()
    }

    /// Takes the first request one step on. It stays first until the group is as it asks.
    pub(super) fn change_group(&mut self) {
        let first = self.office.as_ref().and_then(|office| office.changes.front());
        let Some((_, change)) = first.filter(|_| self.may_change_group()) else { return };
        let step = match change {
            MemberChange::Add(member) => self.plan_addition(member),
            MemberChange::Remove(id) => self.plan_removal(*id),
            MemberChange::Transfer(id) => self.plan_transfer(*id),
        };
        match step {
            Ok(Step::Done) => self.finish_change(Response::Done),
            Ok(Step::Propose(change)) => self.propose_change(change),
            // The caller is sent on to the successor, which finishes the job.
            Ok(Step::HandOver(to)) => self.hand_over(to),
            Err(Refusal::Busy(_)) if self.is_new_in_office() => {
                self.office.iter_mut().for_each(|office| office.changes_paused = true);
            }
            Err(refusal) => self.finish_change(Response::Refused(refusal)),
        }
    }

    pub(super) fn on_handover_failed(&mut self, to: MasterId) {
        self.finish_change(Response::Refused(Refusal::Busy(format!(
            "master {to} did not take the lead in time; see `kvmesh status`, and retry when it \
             has caught up"
        ))));
    }

    pub(super) fn promote_learner(&mut self) {
        let committed = self.committed();
        let Some(office) = &mut self.office else { return };
        let recent_commit = std::mem::replace(&mut office.recent_commit, committed);
        let has_caught_up = |id: &_| self.reaches(*id) && self.matched(*id) >= recent_commit.max(1);
        let learner = self.group.learners().find(has_caught_up);
        if let Some(id) = learner.filter(|_| self.is_settled()) {
            self.propose_change(Change::Promote(id));
        }
    }

    pub(super) fn apply_change(&mut self, change: &Change) {
        let Some((group, step)) = self.group.after(change) else { return };
        if self.is_leader() && !group.votes(self.id) {
            // We inherited our own removal. Raft-rs would lead on, and then panic.
            self.raw.ping();
            self.resign("this master was removed from the group");
        }
        self.raw.apply_conf_change(&step).expect("a sound group is one that raft-rs accepts");
        tracing::info!(?change, "the group of masters changed");
        self.regroup(group);
        self.must_write_commit = true;
    }

    pub(super) fn regroup(&mut self, mut group: Group) {
        group.readdress(&self.addresses);
        (self.group, self.regrouped_at) = (group, self.ticks);
        self.emit(Effect::GroupChanged);
    }

    pub(super) fn dismiss_retired(&mut self) {
        let settled_at = self.regrouped_at + DISMISSAL_TICKS;
        if self.ticks >= settled_at
            && self.dismissed.len() != self.group.retired().len()
            && self.unwritten.front().is_none_or(|write| write.since_tick >= settled_at)
        {
            self.dismissed = self.group.retired().clone();
            self.emit(Effect::GroupChanged);
        }
    }

    /// Raft-rs turns a change into a no-op while another is pending.
    fn is_settled(&self) -> bool {
        self.is_deciding() && !self.raw.raft.has_pending_conf()
    }

    fn propose_change(&mut self, change: Change) {
        // The label says what changes, so that no master parses protobuf that another sent.
        let label = Label::Regroup(change).encode();
        let proposed = self.raw.propose_conf_change(label, ConfChange::default());
        proposed.expect("a leader that decides can propose");
        self.on_proposed();
    }

    fn finish_change(&mut self, response: Response) {
        if let Some((request_id, _)) = self.office.as_mut().and_then(|it| it.changes.pop_front()) {
            self.hold(request_id, response, 0, true);
        }
    }

    fn plan_addition(&self, member: &Member) -> Result<Step, Refusal> {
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
        Ok(Step::Propose(Change::AddLearner(member.clone())))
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
        if !rest.has_quorum(|id| self.reaches(id)) {
            return Err(Refusal::Busy(format!(
                "without master {id} too few masters would be reachable; restart or remove the \
                 unreachable ones first"
            )));
        }
        let successor = self.successor().filter(|_| id == self.id);
        Ok(successor.map_or(Step::Propose(change), Step::HandOver))
    }

    fn plan_transfer(&self, id: MasterId) -> Result<Step, Refusal> {
        self.check_member(id)?;
        let busy = |what| Err(Refusal::Busy(format!("master {id} {what}; see `kvmesh status`")));
        match id {
            _ if id == self.id => Ok(Step::Done),
            _ if !self.reaches(id) => busy("is unreachable"),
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
