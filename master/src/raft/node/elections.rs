//! Campaigning, and reacting to changes of role.

use kvmesh_protocol::MasterId;
use raft::StateRole;
use raft::eraftpb::Message;

use super::Node;
use crate::raft::election::LEASE_TICKS;

/// This member's role, term and vote.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Role {
    role: StateRole,
    term: u64,
    vote: MasterId,
}

impl Node {
    pub(super) fn role(&self) -> Role {
        let raft = &self.raw.raft;
        Role { role: raft.state, term: raft.term, vote: raft.vote }
    }

    /// To be called after anything that may change our role, term or vote.
    pub(super) fn on_role_changed(&mut self, before: Role) {
        let now = self.role();
        if now == before {
            return;
        }
        if before.role == StateRole::Leader {
            self.stop_leading();
            self.election.restart(self.membership.group());
        }
        match now.role {
            StateRole::Leader => {
                self.on_led_by(self.id);
                self.start_leading();
            }
            StateRole::Candidate => {
                self.election.on_candidacy_begun(self.membership.group());
            }
            StateRole::Follower
                if now.vote != raft::INVALID_ID
                    && (now.term, now.vote) != (before.term, before.vote) =>
            {
                self.election.restart(self.membership.group());
            }
            StateRole::Follower | StateRole::PreCandidate => {}
        }
    }

    /// Notes a message of the current term.
    pub(super) fn on_heard(&mut self, from: MasterId) {
        if let Some(leading) = &mut self.leading {
            if self.membership.group().address(from).is_some() {
                leading.contacts.on_heard(from, self.ticks);
            }
        } else if self.leader() == Some(from) {
            self.on_led_by(from);
        }
    }

    /// A closed connection most likely means a dead process, so a follower campaigns early. If the
    /// leader is alive, the others' leases make the pre-vote fail.
    pub(super) fn on_disconnected(&mut self, peer: MasterId) {
        if let Some(leading) = &mut self.leading {
            leading.contacts.on_disconnected(peer);
            leading.versions.on_disconnected(peer);
        } else if self.leader() == Some(peer) {
            self.raw.raft.election_elapsed = LEASE_TICKS;
            self.election.on_leader_disconnected(self.membership.group());
        }
    }

    /// Campaigns early if the requester's log is too short for it to win.
    pub(super) fn on_pre_vote_request(&mut self, request: &Message) {
        let raft = &self.raw.raft;
        if raft.state == StateRole::Follower
            && raft.election_elapsed >= LEASE_TICKS
            && !raft.raft_log.is_up_to_date(request.index, request.log_term)
        {
            self.election.on_stale_candidate();
        }
    }

    pub(super) fn tick_election(&mut self) {
        self.raw.raft.election_elapsed += 1;
        // A candidate asks for votes only once its own is on disk.
        if self.raw.raft.state != StateRole::Candidate || self.writes.is_empty() {
            self.election.tick();
        }
    }

    pub(super) fn campaign_if_due(&mut self) {
        let is_due = self.election.is_due() && !self.is_leader() && self.writes.is_empty();
        if !is_due || !self.is_fit_to_lead() {
            return;
        }
        self.election.on_pre_vote_begun(self.membership.group());
        let before = self.role();
        _ = self.raw.campaign();
        self.on_role_changed(before);
    }

    /// A master that is reloading its state votes, but would keep clients waiting if it won.
    pub(super) fn is_fit_to_lead(&self) -> bool {
        let log = &self.raw.raft.raft_log;
        self.group().votes(self.id)
            && self.machine.is_loaded()
            && self.leaving_until.is_none()
            && log.persisted == log.last_index()
            && log.applied == self.applied
    }

    /// Stops leading, with no successor in mind.
    pub(super) fn resign(&mut self, reason: &str) {
        tracing::warn!("giving up the lead: {reason}");
        let before = self.role();
        self.raw.raft.become_follower(before.term, raft::INVALID_ID);
        self.on_role_changed(before);
    }

    fn on_led_by(&mut self, leader: MasterId) {
        self.election.on_leader(leader, self.raw.raft.term, self.membership.group());
    }
}
