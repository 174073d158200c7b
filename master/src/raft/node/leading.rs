//! A term as leader: taking over, serving, and handing over.

use kvmesh_protocol::wire::ClusterId;
use kvmesh_protocol::{MasterId, Refusal, Request, Response, StoreId};

use super::{MAX_UNWRITTEN_BYTES, Node};
use crate::raft::io::Effect;
use crate::raft::leader_state::{HANDOVER_TICKS, Handover, LeaderState};
use crate::raft::log::Label;
use crate::raft::message::PeerMessage;
use crate::state::{Answer, Now, Origin, RequestId, State};

/// A leader whose disk takes this long over one write resigns, if the others have a quorum.
const DISK_STALL_TICKS: u64 = 100;
/// The heartbeat interval while nothing is being logged. Heartbeats are most of an idle group's
/// work.
const QUIET_HEARTBEAT_TICKS: u64 = 2;

impl Node {
    /// Takes a request. It is answered by an [`Effect::Reply`] or an [`Effect::Redirect`].
    pub fn request(&mut self, request_id: RequestId, request: &Request, now: Now) {
        self.request_from(Origin::default(), request_id, request, now);
    }

    /// As [`Self::request`], with what is known of the caller.
    pub fn request_from(
        &mut self,
        origin: Origin,
        request_id: RequestId,
        request: &Request,
        now: Now,
    ) {
        match request {
            Request::View => self.emit(Effect::Reply(request_id, Response::View(self.view()))),
            _ if !self.is_serving() => self.request(request_id, &Request::View, now),
            Request::ChangeMember(change) => {
                let changes = &mut self.leading.as_mut().expect("we serve").changes;
                if let Err(refusal) = changes.push(request_id, change.clone()) {
                    self.refuse(request_id, refusal);
                }
            }
            Request::Reserve(_) | Request::ReservePacked(..) | Request::Edit(_)
                if self.is_log_behind() =>
            {
                let reason = "the masters' disks or network cannot keep up with the writes; retry";
                self.refuse(request_id, Refusal::Busy(reason.into()));
            }
            _ => self
                .deciding_state()
                .expect("we serve")
                .handle_from(origin, request_id, request, now),
        }
    }

    /// The answer to the request that was just taken, if the state has given one.
    pub fn decided_answer(&mut self, request_id: RequestId) -> Option<&Response> {
        let answers = self.deciding_state()?.take_answers();
        let decided = &mut self.leading.as_mut()?.decided;
        let earlier = decided.len();
        decided.extend(answers);
        decided[earlier..].iter().find(|it| it.request_id == request_id).map(|it| &it.response)
    }

    pub(in crate::raft) fn run_deferred(&mut self, now: Now) {
        if let Some(state) = self.machine.state() {
            state.run_deferred(now);
        }
    }

    /// The state, unless it is being reloaded.
    pub fn state(&mut self) -> Option<&State> {
        self.machine.state().map(|state| &*state)
    }

    pub fn is_serving(&self) -> bool {
        self.is_deciding() && self.cluster().is_some()
    }

    /// Begins to stop. A leader hands over to the voter with the longest log.
    pub fn leave(&mut self) {
        self.propose_decided();
        let successor = self.successor();
        self.leaving_until = Some(self.ticks + successor.map_or(0, |_| HANDOVER_TICKS));
        self.writes.request_commit_write();
        successor.into_iter().for_each(|to| self.hand_over(to));
    }

    /// Whether [`Self::leave`] has done what it can.
    pub(in crate::raft) fn has_left(&self) -> bool {
        let is_replaced = self.leader().is_some_and(|leader| leader != self.id);
        self.leaving_until.is_some_and(|until| is_replaced || self.ticks >= until)
    }

    pub(super) fn start_leading(&mut self) {
        tracing::info!(id = self.id, term = self.raw.raft.term, "elected leader");
        self.leading = Some(LeaderState::new(self.ticks));
    }

    pub(super) fn stop_leading(&mut self) {
        if let Some(leading) = self.leading.take()
            && leading.has_taken_over()
        {
            self.machine.state().expect("a leader that took over has a state").step_down();
            self.emit(Effect::Redirect(self.view()));
        }
    }

    pub(super) fn may_take_over(&self) -> bool {
        self.leading.as_ref().is_some_and(LeaderState::awaits_takeover)
            && self.term_at(self.applied) == self.raw.raft.term
            && self.machine.is_loaded()
            && self.machine.index() == self.applied
    }

    pub(super) fn take_over(&mut self, now: Now) {
        if self.may_take_over()
            && let (Some(leading), Some(state)) = (&mut self.leading, self.machine.state())
        {
            let fresh = ClusterId::from_bits(self.random.u128(..));
            state.take_over(self.raw.raft.term, fresh, self.random.u64(..), now);
            leading.on_taken_over();
        }
    }

    pub(super) fn tick_leader(&mut self) {
        let committed = self.committed();
        let Some(recent_commit) = self.leading.as_mut().map(|it| it.tick(committed)) else {
            return;
        };
        let is_quiet = recent_commit == self.last_index();
        if !self.is_newly_elected() && !self.group().has_quorum(|id| self.reaches(id)) {
            return self.resign("most of the masters do not answer");
        }
        let is_stalled = |since_tick| self.ticks - since_tick > DISK_STALL_TICKS;
        if self.writes.oldest_tick().is_some_and(is_stalled)
            && self.group().has_quorum(|id| id != self.id && self.reaches(id))
        {
            return self.resign("the disk does not finish a write");
        }
        if !is_quiet || self.ticks.is_multiple_of(QUIET_HEARTBEAT_TICKS) {
            self.raw.ping();
        }
        self.tick_handover();
        self.promote_learner(recent_commit);
        self.share_recency();
        self.offer_snapshots();
    }

    /// Runs the state's background work, proposes what it decided, and starts a ReadIndex round if
    /// an answer needs one.
    pub(super) fn decide(&mut self, now: Now) -> bool {
        let may_tick = self.is_deciding() && !self.is_log_behind();
        let mut has_more = false;
        if let (Some(leading), Some(state)) = (&mut self.leading, self.machine.state())
            && may_tick
        {
            has_more = leading.run_if_due(|| state.tick(now));
        }
        self.raise_version(now);
        self.propose_decided();
        self.change_group(now);
        if let Some(round) = self.leading.as_mut().and_then(|leading| leading.replies.begin_round())
        {
            // No retry is needed: once a leader has committed in its term, raft-rs keeps every
            // round and repeats the latest with each heartbeat.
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
        let mut answers = std::mem::take(&mut self.leading.as_mut().expect("we decide").decided);
        answers.extend(self.deciding_state().map(State::take_answers).unwrap_or_default());
        for Answer { request_id, response, wait_for } in answers {
            #[cfg(test)]
            let wait_for = crate::state::WaitFor {
                committed: wait_for.committed && !self.replies_before_commit,
                ..wait_for
            };
            let index = if wait_for.committed { self.machine.index() } else { 0 };
            self.defer_reply(request_id, response, index, wait_for.read_index);
        }
    }

    /// The state already reflects the entry that was just proposed.
    pub(super) fn on_proposed(&mut self) {
        self.machine.on_proposed(self.last_index(), self.raw.raft.term);
    }

    pub(super) fn defer_reply(
        &mut self,
        request_id: RequestId,
        response: Response,
        index: u64,
        reads: bool,
    ) {
        // A sole voter needs no ReadIndex round, because nobody else can be elected.
        let reads = reads && !self.group().is_sole_voter(self.id);
        if let Some(leading) = &mut self.leading {
            leading.replies.push(request_id, response, index, reads);
        }
    }

    fn refuse(&mut self, request_id: RequestId, refusal: Refusal) {
        self.emit(Effect::Reply(request_id, Response::Refused(refusal)));
    }

    pub(super) fn on_read_confirmed(&mut self, context: &[u8]) {
        if let (Some(leading), Ok(round)) = (&mut self.leading, context.try_into()) {
            leading.replies.confirm(u64::from_le_bytes(round));
        }
    }

    pub(super) fn release_answers(&mut self) {
        let committed = self.committed();
        while let Some((request_id, mut response)) =
            self.leading.as_mut().and_then(|leading| leading.replies.release(committed))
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
        id == self.id || self.leading.as_ref().is_some_and(|it| it.contacts.reaches(id, self.ticks))
    }

    /// Whether some members may not have had the time to answer us.
    fn is_newly_elected(&self) -> bool {
        self.leading.as_ref().is_some_and(|it| it.contacts.is_new(self.ticks))
    }

    /// The last entry that a member is known to have on disk.
    pub(super) fn matched(&self, id: MasterId) -> u64 {
        self.raw.raft.prs().get(id).map_or(0, |progress| progress.matched)
    }

    pub(super) fn successor(&self) -> Option<MasterId> {
        let contacts = &self.leading.as_ref()?.contacts;
        let others = self.group().voters().filter(|id| *id != self.id && self.reaches(*id));
        others.max_by_key(|id| (self.matched(*id), contacts.last_heard(*id)))
    }

    pub(super) fn hand_over(&mut self, to: MasterId) {
        if let Some(leading) = &mut self.leading {
            leading.begin_handover(to, self.ticks);
            self.raw.transfer_leader(to);
        }
    }

    fn tick_handover(&mut self) {
        let Some(leading) = &mut self.leading else { return };
        let Some(Handover { to, until_tick }) = leading.handover() else { return };
        if self.ticks >= until_tick {
            leading.abort_handover();
            self.raw.raft.abort_leader_transfer();
            self.on_handover_failed(to);
        } else if self.matched(to) == self.last_index() {
            self.raw.raft.send_timeout_now(to);
        }
    }

    pub(super) fn is_deciding(&self) -> bool {
        self.leading.as_ref().is_some_and(LeaderState::is_deciding)
    }

    fn deciding_state(&mut self) -> Option<&mut State> {
        let is_deciding = self.is_deciding();
        self.machine.state().filter(|_| is_deciding)
    }

    fn is_log_behind(&self) -> bool {
        self.log().bytes_after(self.applied) > MAX_UNWRITTEN_BYTES
    }

    fn share_recency(&mut self) {
        let Some(uses) = self.deciding_state().and_then(State::take_recency) else { return };
        let others = self.membership.group().ids().filter(|id| *id != self.id);
        self.effects.extend(others.map(|id| Effect::Send(id, PeerMessage::Recency(uses.clone()))));
    }
}
