//! Messages between masters.
//!
//! Raft's messages travel as our own types, so no protobuf from the network is ever parsed. There
//! is no kind for a proposal, so raft-rs cannot forward one.

use bytes::Bytes;
use kvmesh_protocol::MasterId;
use raft::eraftpb::{Entry, EntryType, Message, MessageType};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Replica ids hold a term in 32 bits.
pub(super) const MAX_TERM: u64 = u32::MAX as u64;
/// Far beyond any real log, and far from overflow.
pub(super) const MAX_INDEX: u64 = 1 << 62;

/// A message's kind is sent as its index in this list.
const KINDS: [MessageType; 9] = [
    MessageType::MsgAppend,
    MessageType::MsgAppendResponse,
    MessageType::MsgHeartbeat,
    MessageType::MsgHeartbeatResponse,
    MessageType::MsgRequestPreVote,
    MessageType::MsgRequestPreVoteResponse,
    MessageType::MsgRequestVote,
    MessageType::MsgRequestVoteResponse,
    MessageType::MsgTimeoutNow,
];

/// A frame between masters. Any may be lost, repeated or late.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum PeerMessage {
    Raft(RaftMessage),
    /// Which objects the leader has seen used.
    Recency(#[serde(with = "serde_bytes")] Vec<u8>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RaftMessage {
    kind: u8,
    term: u64,
    index: u64,
    log_term: u64,
    commit: u64,
    commit_term: u64,
    reject: bool,
    reject_hint: u64,
    context: Blob,
    /// They follow `index`.
    entries: Vec<LogEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct LogEntry {
    term: u64,
    changes_group: bool,
    label: Blob,
    data: Blob,
}

/// Shared bytes that are encoded in one piece.
#[derive(Clone, Debug)]
struct Blob(Bytes);

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        serde_bytes::deserialize::<Vec<u8>, D>(deserializer).map(|bytes| Self(bytes.into()))
    }
}

impl RaftMessage {
    pub(super) fn from_raft(message: Message) -> Option<Self> {
        let entries = message.entries.into_iter().map(|entry| LogEntry {
            term: entry.term,
            changes_group: entry.entry_type == EntryType::EntryConfChange,
            label: Blob(entry.context),
            data: Blob(entry.data),
        });
        Some(Self {
            kind: KINDS.iter().position(|kind| *kind == message.msg_type)? as u8,
            term: message.term,
            index: message.index,
            log_term: message.log_term,
            commit: message.commit,
            commit_term: message.commit_term,
            reject: message.reject,
            reject_hint: message.reject_hint,
            context: Blob(message.context),
            entries: entries.collect(),
        })
    }

    /// The message for raft-rs, unless no master could have sent it. Raft-rs panics on those.
    pub(super) fn into_raft(self, from: MasterId, to: MasterId) -> Option<Message> {
        let msg_type = *KINDS.get(usize::from(self.kind))?;
        let terms = self.entries.iter().map(|entry| entry.term);
        let is_valid = (1..=MAX_TERM).contains(&self.term)
            && self.index.max(self.commit).max(self.reject_hint) <= MAX_INDEX
            && (msg_type != MessageType::MsgAppend
                || [1, self.log_term].into_iter().chain(terms).chain([self.term]).is_sorted());
        if !is_valid || from == to || from == raft::INVALID_ID {
            return None;
        }
        let entries = self.entries.into_iter().zip(self.index + 1..).map(|(entry, index)| Entry {
            entry_type: match entry.changes_group {
                true => EntryType::EntryConfChange,
                false => EntryType::EntryNormal,
            },
            term: entry.term,
            index,
            context: entry.label.0,
            data: entry.data.0,
            ..Entry::default()
        });
        Some(Message {
            msg_type,
            from,
            to,
            term: self.term,
            index: self.index,
            log_term: self.log_term,
            commit: self.commit,
            commit_term: self.commit_term,
            reject: self.reject,
            reject_hint: self.reject_hint,
            context: self.context.0,
            entries: entries.collect(),
            ..Message::default()
        })
    }
}
