//! The raft-rs `Ready` loop: messages in; messages, log writes and committed entries out.

use kvmesh_protocol::MasterId;
use raft::Ready;
use raft::eraftpb::{Entry, EntryType, Message, MessageType};

use super::{MAX_UNWRITTEN_BYTES, Node};
use crate::error::MasterError;
use crate::raft::io::{Append, DiskWork, Effect};
use crate::raft::log::{Label, weight};
use crate::raft::message::{PeerMessage, RaftMessage};

impl Node {
    pub(super) fn receive(&mut self, from: MasterId, message: RaftMessage) {
        let Some(message) = message.into_raft(from, self.id) else {
            return tracing::debug!(from, "dropped a malformed Raft message");
        };
        let is_current = message.term >= self.raw.raft.term;
        match message.msg_type {
            // A leader sends no commit index beyond what we acknowledged, so our log must have lost
            // entries.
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
        self.step_raft(message);
    }

    pub(super) fn step_raft(&mut self, message: Message) {
        let (from, term) = (message.from, message.term);
        let before = self.role();
        if message.msg_type == MessageType::MsgRequestPreVote {
            self.on_pre_vote_request(&message);
        }
        // It fails only if the sender is not a member.
        _ = self.raw.step(message);
        self.on_role_changed(before);
        if term == self.raw.raft.term {
            self.on_heard(from);
        }
    }

    fn is_disk_behind(&self) -> bool {
        self.log().bytes_after(self.raw.raft.raft_log.persisted) > MAX_UNWRITTEN_BYTES
    }

    /// Turns what raft-rs has ready into effects: log writes and messages.
    pub(in crate::raft) fn process_ready(&mut self) {
        while self.failure.is_none() && (self.raw.has_ready() || self.writes.must_write_commit()) {
            let mut ready = self.raw.ready();
            let number = ready.number();
            self.write(&mut ready);
            for message in ready.take_messages() {
                self.send_when_written(message, false);
            }
            for message in ready.take_persisted_messages() {
                // A heartbeat response says nothing about the log, so ReadIndex rounds need not
                // wait for the disk.
                let needs_log = message.msg_type != MessageType::MsgHeartbeatResponse;
                self.send_when_written(message, needs_log);
            }
            for read in ready.take_read_states() {
                self.on_read_confirmed(&read.request_ctx);
            }
            let committed = ready.take_committed_entries();
            self.raw.advance_append_async(ready);
            if !self.writes.cover(number) {
                self.raw.on_persist_ready(number);
            }
            for entry in &committed {
                self.on_committed(entry);
            }
            self.report_applied();
        }
    }

    pub(super) fn on_written(&mut self, number: u64) {
        while let Some((covers, messages)) = self.writes.pop_written(number) {
            self.raw.on_persist_ready(covers);
            messages.into_iter().for_each(|message| self.send(message));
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
        let must_write = self.writes.take_commit_request() || ready.must_sync();
        if !must_write || !self.durable {
            return;
        }
        let hard_state = self.raw.raft.hard_state();
        let number = ready.number();
        self.writes.push(number, &hard_state, self.ticks);
        let installed = Some(ready.snapshot().get_metadata().index).filter(|index| *index != 0);
        let append = Append { number, installed, entries, hard_state };
        self.emit(Effect::Disk(DiskWork::Append(append)));
    }

    fn send_when_written(&mut self, message: Message, needs_log: bool) {
        if let Some(message) = self.writes.defer(message, needs_log) {
            self.send(message);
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
                Ok(Some(Label::ChangeGroup(change))) => self.apply_change(&change),
                Ok(_) => {}
                Err(error) => self.fail(error),
            }
        }
        self.applied = entry.index;
        self.snapshots.on_applied(weight(entry));
        self.note_committed();
        self.release_captures();
    }
}
