//! When to stand for election.
//!
//! Raft-rs draws its timeouts at random, which costs time and sometimes splits the vote. Here the
//! voters take turns by id instead, and raft-rs's own timers are never ticked.

use kvmesh_protocol::MasterId;
use raft::StateRole;
use raft::eraftpb::Message;

use super::Node;

/// A follower ignores candidates for this long after hearing from its leader, so that one member's
/// trouble deposes nobody.
pub(super) const LEASE_TICKS: usize = 6;
/// The silence after which the first voter stands: by then every lease has lapsed, however the
/// members' ticks are offset.
const SILENCE_TICKS: u64 = LEASE_TICKS as u64 + 2;
/// How much later each next voter stands.
const TURN_TICKS: u64 = 2;
/// A candidate's first wait for votes. It doubles with each candidacy, for slow disks.
const VOTE_TICKS: u64 = 4;
const MAX_VOTE_DOUBLINGS: u32 = 4;
/// The longest pause between canvasses, which disturb nobody.
const MAX_CANVASS_TICKS: u64 = 6;

#[derive(Default)]
pub(super) struct Election {
    /// The ticks until we stand.
    countdown: u64,
    /// Pre-votes and elections begun since there last was a leader.
    canvasses: u64,
    candidacies: u32,
    pub last_leader: Option<MasterId>,
    /// The term and vote that were last handed to the disk.
    pub written_vote: (u64, MasterId),
}

/// Our part in the current term.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Standing {
    role: StateRole,
    term: u64,
    vote: MasterId,
}

impl Node {
    pub(super) fn standing(&self) -> Standing {
        let raft = &self.raw.raft;
        Standing { role: raft.state, term: raft.term, vote: raft.vote }
    }

    /// To be called after anything that may change our role, term or vote.
    pub(super) fn on_standing_changed(&mut self, before: Standing) {
        let now = self.standing();
        if now == before {
            return;
        }
        if before.role == StateRole::Leader {
            self.leave_office();
            self.count_down_from(SILENCE_TICKS);
        }
        match now.role {
            StateRole::Leader => {
                self.on_led_by(self.id);
                self.enter_office();
            }
            StateRole::Candidate => {
                self.count_down_from(VOTE_TICKS << self.election.candidacies);
                self.election.candidacies = MAX_VOTE_DOUBLINGS.min(self.election.candidacies + 1);
            }
            StateRole::Follower
                if now.vote != raft::INVALID_ID
                    && (now.term, now.vote) != (before.term, before.vote) =>
            {
                self.count_down_from(SILENCE_TICKS);
            }
            StateRole::Follower | StateRole::PreCandidate => {}
        }
    }

    /// Notes a message of the current term.
    pub(super) fn on_heard(&mut self, from: MasterId) {
        if let Some(office) = &mut self.office {
            if self.group.address(from).is_some() {
                office.heard_at.insert(from, self.ticks);
            }
        } else if self.leader() == Some(from) {
            self.on_led_by(from);
        }
    }

    /// A closed connection most likely means a dead process. If the leader lives, the others still
    /// hold their leases and nothing comes of standing.
    pub(super) fn on_disconnected(&mut self, peer: MasterId) {
        if let Some(office) = &mut self.office {
            office.heard_at.remove(&peer);
        } else if self.leader() == Some(peer) {
            self.raw.raft.election_elapsed = LEASE_TICKS;
            self.count_down_from(0);
        }
    }

    /// Takes the turn of a voter whose log is too short to win.
    pub(super) fn on_canvassed(&mut self, request: &Message) {
        let raft = &self.raw.raft;
        if raft.state == StateRole::Follower
            && raft.election_elapsed >= LEASE_TICKS
            && self.election.canvasses == 0
            && !raft.raft_log.is_up_to_date(request.index, request.log_term)
        {
            self.election.countdown = 0;
        }
    }

    pub(super) fn await_first_election(&mut self) {
        self.count_down_from(u64::from(!self.group.is_sole_voter(self.id)));
    }

    pub(super) fn tick_election(&mut self) {
        self.raw.raft.election_elapsed += 1;
        // A candidate asks for votes only once its own is on disk.
        if self.raw.raft.state != StateRole::Candidate || self.unwritten.is_empty() {
            self.election.countdown = self.election.countdown.saturating_sub(1);
        }
    }

    pub(super) fn campaign_if_due(&mut self) {
        let is_due = self.election.countdown == 0 && !self.is_leader() && self.unwritten.is_empty();
        if !is_due || !self.is_fit_to_lead() {
            return;
        }
        self.election.canvasses += 1;
        self.count_down_from(self.election.canvasses.min(MAX_CANVASS_TICKS));
        let before = self.standing();
        _ = self.raw.campaign();
        self.on_standing_changed(before);
    }

    /// A master that is reloading its state votes, but would keep clients waiting if it won.
    pub(super) fn is_fit_to_lead(&self) -> bool {
        let log = &self.raw.raft.raft_log;
        self.group.votes(self.id)
            && self.replica.is_loaded()
            && self.leaving_until.is_none()
            && log.persisted == log.last_index()
            && log.applied == self.applied
    }

    /// Stops leading, with no successor in mind.
    pub(super) fn resign(&mut self, reason: &str) {
        tracing::warn!("giving up the lead: {reason}");
        let before = self.standing();
        self.raw.raft.become_follower(before.term, raft::INVALID_ID);
        self.on_standing_changed(before);
    }

    fn on_led_by(&mut self, leader: MasterId) {
        if self.election.last_leader.replace(leader) != Some(leader) && leader != self.id {
            tracing::info!(leader, term = self.raw.raft.term, "following");
        }
        (self.election.canvasses, self.election.candidacies) = (0, 0);
        self.count_down_from(SILENCE_TICKS);
    }

    /// Stands after `ticks`, and after the voters whose turn is earlier. The last leader is last.
    fn count_down_from(&mut self, ticks: u64) {
        let place = |id| (Some(id) == self.election.last_leader, id);
        let earlier = self.group.voters().filter(|id| place(*id) < place(self.id)).count();
        self.election.countdown = ticks + TURN_TICKS * earlier as u64;
    }
}
