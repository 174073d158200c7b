//! Log writes that the disk has not finished, and the messages that must wait for them.

use std::collections::VecDeque;

use kvmesh_protocol::MasterId;
use raft::eraftpb::{HardState, Message};

/// The most messages that may wait for one write. Raft resends those that are dropped.
const MAX_WAITING_MESSAGES: usize = 4096;

struct PendingWrite {
    number: u64,
    /// The last `Ready` that is persisted once this write is.
    covers: u64,
    changes_vote: bool,
    since_tick: u64,
    messages: Vec<Message>,
}

#[derive(Default)]
pub(super) struct WriteQueue {
    writes: VecDeque<PendingWrite>,
    /// The term and vote that were last handed to the disk.
    written_vote: (u64, MasterId),
    must_write_commit: bool,
}

impl WriteQueue {
    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    /// The tick at which the oldest unfinished write began.
    pub fn oldest_tick(&self) -> Option<u64> {
        self.writes.front().map(|write| write.since_tick)
    }

    /// Has the commit index written now. Otherwise it is only written along with something else.
    pub fn request_commit_write(&mut self) {
        self.must_write_commit = true;
    }

    pub fn must_write_commit(&self) -> bool {
        self.must_write_commit
    }

    pub fn take_commit_request(&mut self) -> bool {
        std::mem::take(&mut self.must_write_commit)
    }

    /// Notes that the write for the `Ready` with this number has been handed to the disk.
    pub fn push(&mut self, number: u64, hard_state: &HardState, since_tick: u64) {
        let vote = (hard_state.term, hard_state.vote);
        let changes_vote = std::mem::replace(&mut self.written_vote, vote) != vote;
        let messages = Vec::new();
        self.writes.push_back(PendingWrite {
            number,
            covers: number,
            changes_vote,
            since_tick,
            messages,
        });
    }

    /// Makes a `Ready` count as persisted with the last write. False if no write is pending.
    pub fn cover(&mut self, number: u64) -> bool {
        self.writes.back_mut().map(|write| write.covers = number).is_some()
    }

    /// Keeps a message until the writes that it depends on are done, or returns it if they are.
    ///
    /// Every message depends on its term being on disk. Otherwise a sole voter could lead the same
    /// term again after a crash, and give its learners two versions of one entry.
    pub fn defer(&mut self, message: Message, needs_log: bool) -> Option<Message> {
        let Some(write) = self.writes.iter_mut().rfind(|write| needs_log || write.changes_vote)
        else {
            return Some(message);
        };
        if write.messages.len() < MAX_WAITING_MESSAGES {
            write.messages.push(message);
        }
        None
    }

    /// Removes the oldest write if its number is at most `written`. Returns the last `Ready` that
    /// it covers, and the messages that may now be sent.
    pub fn pop_written(&mut self, written: u64) -> Option<(u64, Vec<Message>)> {
        let write = self.writes.pop_front_if(|write| write.number <= written)?;
        Some((write.covers, write.messages))
    }
}
