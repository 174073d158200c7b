//! The traffic with raft-rs: messages in, and messages, writes and committed entries out.

use kvmesh_protocol::MasterId;
use raft::Ready;
use raft::eraftpb::{Entry, EntryType, Message, MessageType};

use super::log::{Label, weight};
use super::message::RaftMessage;
use super::{Append, DiskWork, Effect, Node, PeerMessage};
use crate::MasterError;

/// The most log that may wait for the disk. Past it a leader refuses writes and a follower drops
/// appends.
pub(super) const MAX_UNWRITTEN_BYTES: u64 = 64 << 20;
/// The most messages that may wait for one write. Raft repeats those that are dropped.
const MAX_WAITING_MESSAGES: usize = 4096;

/// A write that the disk has not finished, and what waits for it.
pub(super) struct Unwritten {
    number: u64,
    /// The last `Ready` that needs no later write.
    covers: u64,
    changes_vote: bool,
    pub since_tick: u64,
    messages: Vec<Message>,
}

impl Node {
    pub(super) fn receive(&mut self, from: MasterId, message: RaftMessage) {
        let Some(message) = message.into_raft(from, self.id) else {
            return tracing::debug!(from, "dropped a malformed Raft message");
        };
        let is_current = message.term >= self.raw.raft.term;
        match message.msg_type {
            // A leader announces no commit beyond what we have told it is on our disk.
            MessageType::MsgHeartbeat if is_current && message.commit > self.last_index() => {
                return self.fail(MasterError::LostData(self.id));
            }
            MessageType::MsgAppendResponse
                if message.term == self.raw.raft.term && message.index > self.last_index() =>
            {
                return;
            }
            MessageType::MsgAppend if self.is_disk_behind() => return,
            MessageType::MsgTimeoutNow if !self.is_fit_to_lead() => return,
            _ => {}
        }
        self.step(message);
    }

    pub(super) fn step(&mut self, message: Message) {
        let (from, term) = (message.from, message.term);
        let before = self.standing();
        if message.msg_type == MessageType::MsgRequestPreVote {
            self.on_canvassed(&message);
        }
        // It fails only for senders that are no members.
        _ = self.raw.step(message);
        self.on_standing_changed(before);
        if term == self.raw.raft.term {
            self.on_heard(from);
        }
    }

    pub(super) fn is_disk_behind(&self) -> bool {
        self.log().bytes_after(self.raw.raft.raft_log.persisted) > MAX_UNWRITTEN_BYTES
    }

    pub(super) fn process_ready(&mut self) {
        while self.failure.is_none() && (self.raw.has_ready() || self.must_write_commit) {
            let mut ready = self.raw.ready();
            let number = ready.number();
            self.write(&mut ready);
            for message in ready.take_messages() {
                self.send_when_written(message, false);
            }
            for message in ready.take_persisted_messages() {
                // It promises nothing about the log, and reads must not wait for a disk.
                let needs_log = message.msg_type != MessageType::MsgHeartbeatResponse;
                self.send_when_written(message, needs_log);
            }
            for read in ready.take_read_states() {
                self.on_read_confirmed(&read.request_ctx);
            }
            let committed = ready.take_committed_entries();
            self.raw.advance_append_async(ready);
            match self.unwritten.back_mut() {
                Some(write) => write.covers = number,
                None => self.raw.on_persist_ready(number),
            }
            for entry in &committed {
                self.on_committed(entry);
            }
            self.report_applied();
        }
    }

    pub(super) fn on_written(&mut self, number: u64) {
        while let Some(write) = self.unwritten.pop_front_if(|write| write.number <= number) {
            self.raw.on_persist_ready(write.covers);
            write.messages.into_iter().for_each(|message| self.send(message));
        }
        self.report_applied();
    }

    fn report_applied(&mut self) {
        // A received snapshot is applied here before it is in the log on disk.
        if self.applied <= self.raw.raft.raft_log.persisted {
            self.raw.advance_apply_to(self.applied);
        }
    }

    fn write(&mut self, ready: &mut Ready) {
        let entries = ready.take_entries();
        self.raw.mut_store().append(&entries);
        let must_write = std::mem::take(&mut self.must_write_commit) || ready.must_sync();
        if !must_write || !self.durable {
            return;
        }
        let hard_state = self.raw.raft.hard_state();
        let vote = (hard_state.term, hard_state.vote);
        let number = ready.number();
        self.unwritten.push_back(Unwritten {
            number,
            covers: number,
            changes_vote: std::mem::replace(&mut self.election.written_vote, vote) != vote,
            since_tick: self.ticks,
            messages: Vec::new(),
        });
        let installed = Some(ready.snapshot().get_metadata().index).filter(|index| *index != 0);
        let append = Append { number, installed, entries, hard_state };
        self.emit(Effect::Disk(DiskWork::Append(append)));
    }

    /// Nothing leaves before the term that it names is on disk. Otherwise a sole voter could lead
    /// the same term again after a crash, and give its learners two versions of one entry.
    fn send_when_written(&mut self, message: Message, needs_log: bool) {
        match self.unwritten.iter_mut().rfind(|write| needs_log || write.changes_vote) {
            Some(write) if write.messages.len() < MAX_WAITING_MESSAGES => {
                write.messages.push(message);
            }
            Some(_) => {}
            None => self.send(message),
        }
    }

    fn send(&mut self, message: Message) {
        let to = message.to;
        if let Some(message) = RaftMessage::from_raft(message) {
            self.emit(Effect::Send(to, PeerMessage::Raft(message)));
        }
    }

    fn on_committed(&mut self, entry: &Entry) {
        if entry.entry_type == EntryType::EntryConfChange {
            match Label::of(entry) {
                Ok(Some(Label::Regroup(change))) => self.apply_change(&change),
                Ok(_) => {}
                Err(error) => self.fail(error),
            }
        }
        self.applied = entry.index;
        self.on_applied(weight(entry));
    }
}
