//! What goes into a node, and what comes out.

use std::time::Duration;

use kvmesh_protocol::{MasterId, Member, Response, StoreId, View};
use raft::eraftpb::{Entry, HardState};

use super::message::PeerMessage;
use super::snapshot_meta::{LoadedSnapshot, SnapshotMeta};
use crate::catalog::ClusterVersion;
use crate::error::MasterError;
use crate::state::{RequestId, Snapshot, State};

/// The time between calls of `Node::tick`, and so between a busy leader's heartbeats. Raft's
/// timeouts count ticks, and missed ticks are not made up, so a master that was itself stalled does
/// not time out the others.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// What a master starts from.
pub(crate) struct Recovered {
    pub snapshot: LoadedSnapshot,
    pub hard_state: HardState,
    /// The log after the snapshot.
    pub entries: Vec<Entry>,
}

impl Recovered {
    pub fn new(snapshot: LoadedSnapshot) -> Self {
        Self { snapshot, hard_state: HardState::default(), entries: Vec::new() }
    }
}

/// An event from the network or the disk.
pub(crate) enum Input {
    Message(MasterId, PeerMessage),
    /// The connection on which this master sent to us has closed.
    Disconnected(MasterId),
    /// A message to this master was dropped.
    Unreachable(MasterId),
    StoreDisconnected(StoreId),
    /// Every [`Append`] up to this number is synced.
    Written(u64),
    SnapshotSaved {
        index: u64,
        bytes: u64,
    },
    SnapshotSent {
        to: MasterId,
        term: u64,
        delivered: bool,
    },
    /// A leader's snapshot is on disk and loaded.
    SnapshotReceived {
        from: MasterId,
        term: u64,
        snapshot: Box<LoadedSnapshot>,
    },
    /// The answer to [`Effect::AskVersion`]: `None` if that master could not be reached.
    VersionAnswered {
        from: MasterId,
        asked_at: Duration,
        version: Option<ClusterVersion>,
    },
    /// The result of [`DiskWork::Reload`].
    Reloaded {
        attempt: u64,
        state: Result<Box<State>, MasterError>,
    },
}

/// One atomic, synced write to the log.
pub(crate) struct Append {
    pub number: u64,
    /// The received snapshot at this index first replaces the whole log.
    pub installed: Option<u64>,
    /// They replace any that are at or after their first index.
    pub entries: Vec<Entry>,
    pub hard_state: HardState,
}

/// Work for the disk, to be begun in order.
pub(crate) enum DiskWork {
    Append(Append),
    /// The saved snapshot at this index replaces the log up to there.
    Compact(u64),
    /// Builds the state at `index` from the snapshot and the log.
    Reload {
        attempt: u64,
        index: u64,
    },
}

/// I/O for the driver to perform, in order.
pub(crate) enum Effect {
    Send(MasterId, PeerMessage),
    Reply(RequestId, Response),
    /// Answers every open request with this view.
    Redirect(View),
    Disk(DiskWork),
    SaveSnapshot(SnapshotMeta, Snapshot),
    SendSnapshot {
        to: MasterId,
        term: u64,
        meta: SnapshotMeta,
        chunks: Snapshot,
    },
    /// Asks a master, over a new connection, for the highest cluster version that it supports. It
    /// must always be answered by [`Input::VersionAnswered`].
    AskVersion {
        to: Member,
        asked_at: Duration,
    },
    /// Drops a state on another thread, because that takes too long for the serving thread.
    Discard(Box<State>),
    /// `Node::group` or `Node::dismissed` has changed.
    GroupChanged,
}
