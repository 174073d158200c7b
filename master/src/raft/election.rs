//! The election timer.
//!
//! Raft-rs randomises its timeouts, which is slower and sometimes splits the vote. Here the voters
//! campaign in turn, ordered by id, and raft-rs's own timers are never ticked.

use kvmesh_protocol::MasterId;

use super::group::Group;

/// A follower ignores candidates for this long after hearing from its leader, so that one member's
/// network trouble cannot depose the leader.
pub(super) const LEASE_TICKS: usize = 6;
/// The election timeout of the first voter. By then every lease has lapsed, however the members'
/// ticks are offset.
const TIMEOUT_TICKS: u64 = LEASE_TICKS as u64 + 2;
/// How much later each next voter campaigns.
const TURN_TICKS: u64 = 2;
/// A candidate's first wait for votes. It doubles with each attempt, to allow for slow disks.
const VOTE_TICKS: u64 = 4;
const MAX_VOTE_DOUBLINGS: u32 = 4;
/// The longest backoff between pre-votes. It is short, because a pre-vote disturbs nobody.
const MAX_PRE_VOTE_TICKS: u64 = 6;

pub(super) struct Election {
    id: MasterId,
    /// The ticks until this member campaigns.
    countdown: u64,
    /// Pre-votes begun since there last was a leader.
    pre_votes: u64,
    /// Elections begun since there last was a leader.
    candidacies: u32,
    last_leader: Option<MasterId>,
}

impl Election {
    /// A sole voter campaigns at once.
    pub fn new(id: MasterId, group: &Group) -> Self {
        let mut election =
            Self { id, countdown: 0, pre_votes: 0, candidacies: 0, last_leader: None };
        election.campaign_after(u64::from(!group.is_sole_voter(id)), group);
        election
    }

    pub fn tick(&mut self) {
        self.countdown = self.countdown.saturating_sub(1);
    }

    pub fn is_due(&self) -> bool {
        self.countdown == 0
    }

    pub fn has_known_leader(&self) -> bool {
        self.last_leader.is_some()
    }

    /// Restarts the election timeout, as after granting a vote or stepping down.
    pub fn restart(&mut self, group: &Group) {
        self.campaign_after(TIMEOUT_TICKS, group);
    }

    /// This member has won, or has heard from the leader of its term.
    pub fn on_leader(&mut self, leader: MasterId, term: u64, group: &Group) {
        if self.last_leader.replace(leader) != Some(leader) && leader != self.id {
            tracing::info!(leader, term, "following");
        }
        (self.pre_votes, self.candidacies) = (0, 0);
        self.restart(group);
    }

    pub fn on_leader_disconnected(&mut self, group: &Group) {
        self.campaign_after(0, group);
    }

    pub fn on_pre_vote_begun(&mut self, group: &Group) {
        self.pre_votes += 1;
        self.campaign_after(self.pre_votes.min(MAX_PRE_VOTE_TICKS), group);
    }

    pub fn on_candidacy_begun(&mut self, group: &Group) {
        self.campaign_after(VOTE_TICKS << self.candidacies, group);
        self.candidacies = MAX_VOTE_DOUBLINGS.min(self.candidacies + 1);
    }

    /// A voter whose log is too short to win has asked for a pre-vote. This member takes its turn.
    pub fn on_stale_candidate(&mut self) {
        if self.pre_votes == 0 {
            self.countdown = 0;
        }
    }

    /// Campaigns after `ticks`, plus a turn for each earlier voter. The last leader goes last.
    fn campaign_after(&mut self, ticks: u64, group: &Group) {
        let place = |id| (Some(id) == self.last_leader, id);
        let earlier = group.voters().filter(|id| place(*id) < place(self.id)).count();
        self.countdown = ticks + TURN_TICKS * earlier as u64;
    }
}
