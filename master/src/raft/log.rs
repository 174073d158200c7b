//! The tail of the log, in memory. Raft-rs reads only this, so serving never waits for a disk read.

use std::collections::VecDeque;

use kvmesh_protocol::wire::codec::Format;
use raft::eraftpb::{Entry, Snapshot};
use raft::{GetEntriesContext, RaftState, Storage, StorageError};
use serde::{Deserialize, Serialize};

use super::group::Change;
use super::snapshot_meta::SnapshotMeta;
use crate::error::MasterError;

/// About what an entry takes beside its data.
const ENTRY_OVERHEAD_BYTES: u64 = 160;

/// What an entry is, kept in its context. The entry that opens a term has none.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Label {
    /// It holds records. They apply only if the entry's term is the one that decided them.
    Decided {
        term: u64,
    },
    ChangeGroup(Change),
}

impl Label {
    const FORMAT: Format = Format { name: "a log entry", version: 1 };

    pub fn encode(&self) -> Vec<u8> {
        Self::FORMAT.encode(self)
    }

    pub fn of(entry: &Entry) -> Result<Option<Self>, MasterError> {
        let label = (!entry.context.is_empty()).then(|| Self::FORMAT.decode(&entry.context));
        label.transpose().map_err(MasterError::unreadable)
    }
}

pub(super) fn weight(entry: &Entry) -> u64 {
    entry.data.len() as u64 + ENTRY_OVERHEAD_BYTES
}

/// A place in the log.
#[derive(Clone, Copy)]
struct Position {
    index: u64,
    term: u64,
    /// The weight of all entries up to here, from an arbitrary start.
    offset: u64,
}

pub(super) struct Log {
    initial: RaftState,
    /// The entry before the first that is kept.
    base: Position,
    /// Each with its [`Position::offset`].
    entries: VecDeque<(Entry, u64)>,
}

impl Log {
    pub fn new(initial: RaftState, meta: &SnapshotMeta) -> Self {
        let base = Position { index: meta.index, term: meta.term, offset: 0 };
        Self { initial, base, entries: VecDeque::new() }
    }

    pub fn restart_at(&mut self, meta: &SnapshotMeta) {
        *self = Self::new(RaftState::default(), meta);
    }

    /// The index before the first that is kept.
    pub fn base(&self) -> u64 {
        self.base.index
    }

    pub fn last(&self) -> u64 {
        self.base.index + self.entries.len() as u64
    }

    pub fn entry(&self, index: u64) -> &Entry {
        &self.entries[(index - self.base.index - 1) as usize].0
    }

    /// The weight of the kept entries after `index`.
    pub fn bytes_after(&self, index: u64) -> u64 {
        self.offset(self.last()) - self.offset(index.clamp(self.base.index, self.last()))
    }

    /// Adds entries, in place of any at or after their first index.
    pub fn append(&mut self, entries: &[Entry]) {
        let Some(first) = entries.first() else { return };
        self.entries.truncate((first.index - self.base.index - 1) as usize);
        assert_eq!(first.index, self.last() + 1, "the log has no holes");
        let mut offset = self.offset(self.last());
        for entry in entries {
            offset += weight(entry);
            self.entries.push_back((entry.clone(), offset));
        }
    }

    /// Forgets entries, none after `limit`, until at most `keep_bytes` are left.
    pub fn trim(&mut self, limit: u64, keep_bytes: u64) {
        while self.base.index < limit && self.bytes_after(self.base.index) > keep_bytes {
            let Some((entry, offset)) = self.entries.pop_front() else { return };
            self.base = Position { index: entry.index, term: entry.term, offset };
        }
    }

    fn offset(&self, index: u64) -> u64 {
        match index - self.base.index {
            0 => self.base.offset,
            kept => self.entries[kept as usize - 1].1,
        }
    }
}

impl Storage for Log {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.initial.clone())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low <= self.base.index {
            return Err(StorageError::Compacted.into());
        }
        let end = self.offset(low - 1).saturating_add(max_size.into().unwrap_or(u64::MAX));
        let fitting = (low..high).take_while(|index| *index == low || self.offset(*index) <= end);
        Ok(fitting.map(|index| self.entry(index).clone()).collect())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index {
            _ if index < self.base.index => Err(StorageError::Compacted.into()),
            _ if index > self.last() => Err(StorageError::Unavailable.into()),
            _ if index == self.base.index => Ok(self.base.term),
            _ => Ok(self.entry(index).term),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.base.index + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last())
    }

    /// Never available: the node detects who needs a snapshot, and streams it outside Raft's
    /// messages.
    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        Err(StorageError::SnapshotTemporarilyUnavailable.into())
    }
}
