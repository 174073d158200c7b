//! What a node keeps only while raft-rs says that it leads.

use std::collections::BTreeMap;

use kvmesh_protocol::MasterId;

use super::member_changes::MemberChanges;
use super::pending_replies::PendingReplies;
use super::version_survey::VersionSurvey;
use crate::state::Answer;

/// The silence after which a member counts as unreachable. A leader that reaches no quorum resigns.
const REACH_TICKS: u64 = 20;
/// The time that a successor has to catch up and win.
pub(super) const HANDOVER_TICKS: u64 = 20;

/// When the leader last heard from each member.
pub(super) struct Contacts {
    elected_at: u64,
    heard_at: BTreeMap<MasterId, u64>,
}

impl Contacts {
    pub fn on_heard(&mut self, member: MasterId, tick: u64) {
        self.heard_at.insert(member, tick);
    }

    pub fn on_disconnected(&mut self, member: MasterId) {
        self.heard_at.remove(&member);
    }

    pub fn last_heard(&self, member: MasterId) -> Option<u64> {
        self.heard_at.get(&member).copied()
    }

    pub fn reaches(&self, member: MasterId, tick: u64) -> bool {
        self.last_heard(member).is_some_and(|heard| tick - heard <= REACH_TICKS)
    }

    /// Whether the election is so recent that some members may not have answered yet.
    pub fn is_new(&self, tick: u64) -> bool {
        tick - self.elected_at <= REACH_TICKS
    }
}

/// A leadership transfer. Raft-rs takes no proposals during one, so the state must decide nothing.
#[derive(Clone, Copy)]
pub(super) struct Handover {
    pub to: MasterId,
    pub until_tick: u64,
}

pub(super) struct LeaderState {
    pub contacts: Contacts,
    /// Answers that were taken from the state, and whose entries are not proposed yet.
    pub decided: Vec<Answer>,
    pub replies: PendingReplies,
    pub changes: MemberChanges,
    pub versions: VersionSurvey,
    /// The inherited log is applied, and the state machine has started to lead.
    has_taken_over: bool,
    handover: Option<Handover>,
    /// The state machine has timeouts to check or background work to do.
    tick_due: bool,
    /// The commit index at the last tick.
    recent_commit: u64,
}

impl LeaderState {
    pub fn new(tick: u64) -> Self {
        Self {
            contacts: Contacts { elected_at: tick, heard_at: BTreeMap::new() },
            decided: Vec::new(),
            replies: PendingReplies::default(),
            changes: MemberChanges::default(),
            versions: VersionSurvey::default(),
            has_taken_over: false,
            handover: None,
            tick_due: false,
            recent_commit: 0,
        }
    }

    pub fn awaits_takeover(&self) -> bool {
        !self.has_taken_over && self.handover.is_none()
    }

    pub fn has_taken_over(&self) -> bool {
        self.has_taken_over
    }

    /// Whether the state machine may decide, and entries may be proposed.
    pub fn is_deciding(&self) -> bool {
        self.has_taken_over && self.handover.is_none()
    }

    pub fn on_taken_over(&mut self) {
        (self.has_taken_over, self.tick_due) = (true, true);
    }

    /// Returns the commit index at the previous tick.
    pub fn tick(&mut self, committed: u64) -> u64 {
        self.tick_due = true;
        self.changes.resume();
        std::mem::replace(&mut self.recent_commit, committed)
    }

    /// Runs the state machine's `tick` if it is due, and returns whether it is due again at once.
    pub fn run_if_due(&mut self, tick: impl FnOnce() -> bool) -> bool {
        self.tick_due = self.tick_due && tick();
        self.tick_due
    }

    pub fn handover(&self) -> Option<Handover> {
        self.handover
    }

    pub fn begin_handover(&mut self, to: MasterId, tick: u64) {
        self.handover = Some(Handover { to, until_tick: tick + HANDOVER_TICKS });
    }

    pub fn abort_handover(&mut self) {
        self.handover = None;
    }
}
