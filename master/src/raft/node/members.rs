//! Changing the group, and raising the cluster version once all its members allow that.

use std::time::Duration;

use kvmesh_protocol::{MasterId, Refusal, Response};
use raft::eraftpb::ConfChange;

use super::Node;
use crate::catalog::ClusterVersion;
use crate::raft::group::{Change, Group};
use crate::raft::io::Effect;
use crate::raft::log::Label;
use crate::raft::member_changes::{GroupFacts, Step};
use crate::state::Now;

impl Node {
    pub(super) fn may_change_group(&self) -> bool {
        self.leading.as_ref().is_some_and(|it| it.changes.is_ready()) && self.is_group_settled()
    }

    /// Takes the first request to change the group one step further.
    pub(super) fn change_group(&mut self, now: Now) {
        if !self.may_change_group() {
            return;
        }
        let facts = GroupFacts {
            id: self.id,
            durable: self.durable,
            version: self.machine.state().expect("a leader that decides has a state").version(),
            reachable: self.group().ids().filter(|id| self.reaches(*id)).collect(),
            successor: self.successor(),
            group: self.membership.group(),
        };
        let Some(leading) = &mut self.leading else { return };
        match leading.changes.next_step(&facts) {
            None => {}
            Some(Ok(Step::Done)) => self.finish_change(Response::Done),
            Some(Ok(Step::AskVersion(to))) => {
                self.emit(Effect::AskVersion { to, asked_at: now.monotonic })
            }
            Some(Ok(Step::Propose(change))) => self.propose_change(change),
            // The caller is redirected to the successor, which finishes the change.
            Some(Ok(Step::HandOver(to))) => self.hand_over(to),
            // Members that seem unreachable may just not have answered this leader yet.
            Some(Err(Refusal::Busy(_))) if leading.contacts.is_new(self.ticks) => {
                leading.changes.pause()
            }
            Some(Err(refusal)) => self.finish_change(Response::Refused(refusal)),
        }
    }

    /// Raises the cluster version to the highest that every member, learners included, supports.
    pub(super) fn raise_version(&mut self, now: Now) {
        // A member whose addition is still uncommitted would not be asked.
        let may_raise = self.is_group_settled();
        let (Some(leading), Some(state)) = (&mut self.leading, self.machine.state()) else {
            return;
        };
        if !may_raise || state.version() >= self.supported_version {
            return;
        }
        let (group, asked_at) = (self.membership.group(), now.monotonic);
        if leading.versions.begin_if_due(asked_at) {
            let others = group.members().filter(|member| member.id != self.id);
            self.effects.extend(others.map(|to| Effect::AskVersion { to, asked_at }));
        }
        let others = || group.ids().filter(|id| *id != self.id);
        let common =
            leading.versions.common_version(self.supported_version, others(), now.monotonic);
        if let Some(version) = common.filter(|common| *common > state.version())
            && others().all(|id| leading.contacts.reaches(id, self.ticks))
        {
            tracing::info!(%version, "raising the cluster version");
            state.raise_version(version, now);
            #[cfg(test)]
            {
                self.version_raises += 1;
            }
        }
    }

    pub(super) fn on_version_answered(
        &mut self,
        from: MasterId,
        asked_at: Duration,
        version: Option<ClusterVersion>,
    ) {
        let Some(leading) = &mut self.leading else { return };
        leading.changes.on_version_answered(from, version);
        if let Some(version) = version {
            leading.versions.on_answer(from, asked_at, version);
        }
    }

    pub(super) fn on_handover_failed(&mut self, to: MasterId) {
        self.finish_change(Response::Refused(Refusal::Busy(format!(
            "master {to} did not take the lead in time; see `kvmesh status`, and retry when it \
             has caught up"
        ))));
    }

    /// Promotes a learner that has all that was committed a tick ago.
    pub(super) fn promote_learner(&mut self, recent_commit: u64) {
        let has_caught_up = |id: &_| self.reaches(*id) && self.matched(*id) >= recent_commit.max(1);
        let learner = self.group().learners().find(has_caught_up);
        if let Some(id) = learner.filter(|_| self.is_group_settled()) {
            self.propose_change(Change::Promote(id));
        }
    }

    pub(super) fn apply_change(&mut self, change: &Change) {
        let Some((group, step)) = self.group().after(change) else { return };
        if self.is_leader() && !group.votes(self.id) {
            // This leader's own removal was in the log that it inherited. Raft-rs would go on
            // leading, and then panic.
            self.raw.ping();
            self.resign("this master was removed from the group");
        }
        self.raw.apply_conf_change(&step).expect("a valid group is one that raft-rs accepts");
        match change {
            Change::AddLearner { id, address } => {
                tracing::info!(id, address = %address.0, "master added");
            }
            Change::Promote(id) => tracing::info!(id, "master promoted to voter"),
            Change::Remove(id) => tracing::info!(id, "master removed"),
        }
        self.set_group(group);
        self.writes.request_commit_write();
    }

    pub(super) fn set_group(&mut self, group: Group) {
        self.membership.set_group(group, self.ticks);
        self.emit(Effect::GroupChanged);
    }

    /// Whether a change may be proposed. Raft-rs turns one into a no-op while another is pending.
    fn is_group_settled(&self) -> bool {
        self.is_deciding() && !self.raw.raft.has_pending_conf()
    }

    fn propose_change(&mut self, change: Change) {
        // The change is in the label and the `ConfChange` is empty, so that no master parses
        // protobuf from another.
        let label = Label::ChangeGroup(change).encode();
        let proposed = self.raw.propose_conf_change(label, ConfChange::default());
        proposed.expect("a leader that decides can propose");
        self.on_proposed();
    }

    fn finish_change(&mut self, response: Response) {
        if let Some(request_id) = self.leading.as_mut().and_then(|it| it.changes.finish()) {
            self.defer_reply(request_id, response, 0, true);
        }
    }
}
