//! A term as leader: taking over, serving, and handing over.

use std::collections::{BTreeMap, VecDeque};

use kvmesh_protocol::wire::ClusterId;
use kvmesh_protocol::{MasterId, MemberChange, Refusal, Request, Response, StoreId};

use super::log::Label;
use super::pending_replies::PendingReplies;
use super::ready::MAX_UNWRITTEN_BYTES;
use super::{Effect, Node, PeerMessage, RequestId};
use crate::state::{Answer, Now, State};

/// The silence after which a member counts as unreachable. A leader that reaches no quorum resigns.
const REACH_TICKS: u64 = 20;
/// A leader whose disk takes this long over one write makes way for another.
const DISK_STALL_TICKS: u64 = 100;
/// Heartbeats are this far apart while the log stands still. They are most of what idling costs.
const QUIET_HEARTBEAT_TICKS: u64 = 2;
/// The time that a successor has to catch up and win.
const HANDOVER_TICKS: u64 = 20;

/// What exists only while raft-rs says that we lead.
#[derive(Default)]
pub(super) struct Office {
    since_tick: u64,
    /// The inherited log is applied, and the state decides.
    pub has_taken_over: bool,
    /// The state has work to do that no request asked for.
    tick_due: bool,
    pub gates: PendingReplies,
    pub heard_at: BTreeMap<MasterId, u64>,
    pub handover: Option<Handover>,
    /// Changes to the group, of which only the first is in progress.
    pub changes: VecDeque<(RequestId, MemberChange)>,
    /// The first change waits for the next tick.
    pub changes_paused: bool,
    /// The commit index at the last tick. A learner that has it has caught up.
    pub recent_commit: u64,
}

/// While it lasts, raft-rs takes no proposals, so the state must decide nothing.
pub(super) struct Handover {
    to: MasterId,
    until_tick: u64,
}

impl Node {
    /// Takes a request. It is answered by an [`Effect::Reply`] or an [`Effect::Redirect`].
    pub fn request(&mut self, request_id: RequestId, request: &Request, now: Now) {
        match request {
            Request::View => self.emit(Effect::Reply(request_id, Response::View(self.view()))),
            _ if !self.is_serving() => self.request(request_id, &Request::View, now),
            Request::ChangeMember(change) => self.queue_change(request_id, change.clone()),
            Request::Reserve(_) | Request::Edit(_) if self.is_log_behind() => {
                let reason = "the masters' disks or network cannot keep up with the writes; retry";
                self.refuse(request_id, Refusal::Busy(reason.into()));
            }
            _ => self.deciding_state().expect("we serve").handle(request_id, request, now),
        }
    }

    /// Whether the requests that were answered last have left work to do.
    pub fn has_afterwork(&mut self) -> bool {
        self.replica.state().is_some_and(|state| state.has_afterwork())
    }

    /// Call it once the answers have left. It is never needed, and only spares the next request.
    pub fn do_afterwork(&mut self) {
        self.replica.state().into_iter().for_each(State::do_afterwork);
    }

    pub fn is_serving(&self) -> bool {
        self.is_deciding() && self.cluster().is_some()
    }

    /// Begins to stop. A leader hands over to the voter with the longest log.
    pub fn leave(&mut self) {
        self.propose_decided();
        let successor = self.successor();
        self.leaving_until = Some(self.ticks + successor.map_or(0, |_| HANDOVER_TICKS));
        self.must_write_commit = true;
        successor.into_iter().for_each(|to| self.hand_over(to));
    }

    /// Whether [`Self::leave`] has done what it can.
    pub fn has_left(&self) -> bool {
        let is_replaced = self.leader().is_some_and(|leader| leader != self.id);
        self.leaving_until.is_some_and(|until| is_replaced || self.ticks >= until)
    }

    pub(super) fn enter_office(&mut self) {
        tracing::info!(term = self.raw.raft.term, "elected leader");
        self.office = Some(Office { since_tick: self.ticks, ..Office::default() });
    }

    pub(super) fn leave_office(&mut self) {
        if let Some(office) = self.office.take()
            && office.has_taken_over
        {
            self.replica.state().expect("a leader that took over has a state").step_down();
            self.emit(Effect::Redirect(self.view()));
        }
    }

    pub(super) fn may_take_over(&self) -> bool {
        self.office.as_ref().is_some_and(|it| !it.has_taken_over && it.handover.is_none())
            && self.term_at(self.applied) == self.raw.raft.term
            && self.replica.is_loaded()
            && self.replica.index == self.applied
    }

    pub(super) fn take_over(&mut self, now: Now) {
        if self.may_take_over()
            && let (Some(office), Some(state)) = (&mut self.office, self.replica.state())
        {
            let fresh = ClusterId::from_bits(self.random.u128(..));
            state.take_over(self.raw.raft.term, fresh, self.random.u64(..), now);
            (office.has_taken_over, office.tick_due) = (true, true);
        }
    }

    pub(super) fn tick_office(&mut self) {
        let last_index = self.last_index();
        let Some(office) = &mut self.office else { return };
        let is_quiet = office.recent_commit == last_index;
        (office.tick_due, office.changes_paused) = (true, false);
        if !self.is_new_in_office() && !self.group.has_quorum(|id| self.reaches(id)) {
            return self.resign("most of the masters do not answer");
        }
        let is_stalled = |since_tick| self.ticks - since_tick > DISK_STALL_TICKS;
        if self.unwritten.front().is_some_and(|write| is_stalled(write.since_tick))
            && self.group.has_quorum(|id| id != self.id && self.reaches(id))
        {
            return self.resign("the disk does not finish a write");
        }
        if !is_quiet || self.ticks.is_multiple_of(QUIET_HEARTBEAT_TICKS) {
            self.raw.ping();
        }
        self.tick_handover();
        self.promote_learner();
        self.share_recency();
        self.offer_snapshots();
    }

    /// Lets the state work, logs what it decided, and starts a ReadIndex round for those who wait.
    pub(super) fn decide(&mut self, now: Now) -> bool {
        let may_tick = self.is_deciding() && !self.is_log_behind();
        let mut has_more = false;
        if let (Some(office), Some(state)) = (&mut self.office, self.replica.state())
            && may_tick
            && office.tick_due
        {
            has_more = state.tick(now);
            office.tick_due = has_more;
        }
        self.propose_decided();
        self.change_group();
        if let Some(round) = self.office.as_mut().and_then(|office| office.gates.begin_round()) {
            // Raft-rs drops no round of a leader that has committed in its term, and repeats the
            // latest with every heartbeat.
            self.raw.read_index(round.to_le_bytes().into());
        }
        has_more
    }

    pub(super) fn propose_decided(&mut self) {
        if !self.is_deciding() {
            return;
        }
        let term = self.raw.raft.term;
        while let Some(records) = self.deciding_state().and_then(State::take_entry) {
            let label = Label::Decided { term }.encode();
            self.raw.propose(label, records).expect("a leader that decides can propose");
            self.on_proposed();
        }
        let answers = self.deciding_state().map(State::take_answers).unwrap_or_default();
        for Answer { request_id, response, gate } in answers {
            #[cfg(test)]
            let gate = crate::state::Gate {
                committed: gate.committed && !self.replies_before_commit,
                ..gate
            };
            let index = if gate.committed { self.replica.index } else { 0 };
            self.hold(request_id, response, index, gate.read_index);
        }
    }

    /// The state already reflects the entry that was just proposed.
    pub(super) fn on_proposed(&mut self) {
        (self.replica.index, self.replica.term) = (self.last_index(), self.raw.raft.term);
    }

    pub(super) fn hold(
        &mut self,
        request_id: RequestId,
        response: Response,
        index: u64,
        reads: bool,
    ) {
        // Nobody else can be elected without a sole voter.
        let reads = reads && !self.group.is_sole_voter(self.id);
        if let Some(office) = &mut self.office {
            office.gates.hold(request_id, response, index, reads);
        }
    }

    pub(super) fn refuse(&mut self, request_id: RequestId, refusal: Refusal) {
        self.emit(Effect::Reply(request_id, Response::Refused(refusal)));
    }

    pub(super) fn on_read_confirmed(&mut self, context: &[u8]) {
        if let (Some(office), Ok(round)) = (&mut self.office, context.try_into()) {
            office.gates.confirm(u64::from_le_bytes(round));
        }
    }

    pub(super) fn release_answers(&mut self) {
        let committed = self.committed();
        while let Some((request_id, mut response)) =
            self.office.as_mut().and_then(|office| office.gates.release(committed))
        {
            if let Response::Status(status) = &mut response {
                self.complete(status);
            }
            self.emit(Effect::Reply(request_id, response));
        }
    }

    pub(super) fn on_store_disconnected(&mut self, store: StoreId, now: Now) {
        if let Some(state) = self.deciding_state() {
            state.store_disconnected(store, now);
        }
    }

    /// Whether we lead and have lately heard from this member.
    pub(super) fn reaches(&self, id: MasterId) -> bool {
        let heard_at = self.office.as_ref().and_then(|office| office.heard_at.get(&id));
        id == self.id || heard_at.is_some_and(|tick| self.ticks - tick <= REACH_TICKS)
    }

    /// Whether some members may not have had the time to answer us.
    pub(super) fn is_new_in_office(&self) -> bool {
        self.office.as_ref().is_some_and(|office| self.ticks - office.since_tick <= REACH_TICKS)
    }

    /// The last entry that a member is known to have on disk.
    pub(super) fn matched(&self, id: MasterId) -> u64 {
        self.raw.raft.prs().get(id).map_or(0, |progress| progress.matched)
    }

    pub(super) fn successor(&self) -> Option<MasterId> {
        let heard_at = &self.office.as_ref()?.heard_at;
        let others = self.group.voters().filter(|id| *id != self.id && self.reaches(*id));
        others.max_by_key(|id| (self.matched(*id), heard_at.get(id)))
    }

    pub(super) fn hand_over(&mut self, to: MasterId) {
        if let Some(office) = &mut self.office {
            office.handover = Some(Handover { to, until_tick: self.ticks + HANDOVER_TICKS });
            self.raw.transfer_leader(to);
        }
    }

    fn tick_handover(&mut self) {
        let Some(office) = &mut self.office else { return };
        let Some(Handover { to, until_tick }) = office.handover else { return };
        if self.ticks >= until_tick {
            office.handover = None;
            self.raw.raft.abort_leader_transfer();
            self.on_handover_failed(to);
        } else if self.matched(to) == self.last_index() {
            self.raw.raft.send_timeout_now(to);
        }
    }

    pub(super) fn is_deciding(&self) -> bool {
        self.office.as_ref().is_some_and(|it| it.has_taken_over && it.handover.is_none())
    }

    fn deciding_state(&mut self) -> Option<&mut State> {
        let is_deciding = self.is_deciding();
        self.replica.state().filter(|_| is_deciding)
    }

    fn is_log_behind(&self) -> bool {
        self.log().bytes_after(self.applied) > MAX_UNWRITTEN_BYTES
    }

    fn share_recency(&mut self) {
        let Some(uses) = self.deciding_state().and_then(State::take_recency) else { return };
        let others = self.group.ids().filter(|id| *id != self.id);
        self.effects.extend(others.map(|id| Effect::Send(id, PeerMessage::Recency(uses.clone()))));
    }
}
