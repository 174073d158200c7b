//! Taking snapshots for the disk and for members that lag, and forgetting the log behind them.

use std::collections::BTreeMap;

use kvmesh_protocol::MasterId;
use raft::eraftpb::{self, Message, MessageType};
use raft::{ProgressState, SnapshotStatus};
use serde::{Deserialize, Serialize};

use super::message::{MAX_INDEX, MAX_TERM};
use super::{DiskWork, Effect, Group, Node};
use crate::MasterConfig;
use crate::state::{Snapshot, State};

/// The most log that is kept in memory for a member that answers but has yet to catch up.
const MAX_LOG_BYTES: u64 = 1 << 30;
/// Larger snapshots are taken more rarely, which bounds what they add to the disk's writes.
const SNAPSHOT_STEP_BYTES: u64 = 128 << 20;
/// The pause after sending a member a snapshot, before it may be sent another.
const RESEND_TICKS: u64 = 10;

/// The committed entry at which a snapshot was taken, and the group then.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SnapshotMeta {
    pub index: u64,
    pub term: u64,
    pub group: Group,
}

/// A loaded snapshot.
pub(crate) struct LoadedSnapshot {
    pub meta: SnapshotMeta,
    pub state: Box<State>,
    /// Its size on disk.
    pub bytes: u64,
}

impl LoadedSnapshot {
    /// What a new master starts from. The founders begin after an imagined first entry, so that a
    /// master that joins later always needs a snapshot, and learns the group from it.
    pub fn initial(config: &MasterConfig) -> Self {
        let meta = match config.join {
            true => SnapshotMeta::default(),
            false => SnapshotMeta { index: 1, term: 1, group: Group::founded_by(&config.peers) },
        };
        Self { meta, state: Box::new(State::new(config.settings.clone())), bytes: 0 }
    }
}

/// A snapshot that waits for its last entry to commit.
struct Capture {
    index: u64,
    chunks: Snapshot,
    /// None for our own disk.
    to: Option<MasterId>,
}

pub(super) struct Snapshots {
    after_bytes: u64,
    retained_bytes: u64,
    stored_index: u64,
    stored_bytes: u64,
    /// The log applied since the last snapshot for the disk was begun.
    unsaved_bytes: u64,
    is_saving: bool,
    captures: Vec<Capture>,
    /// The tick from which a member may be sent one again; never, while one is on its way.
    resend_at: BTreeMap<MasterId, u64>,
}

impl Snapshots {
    pub fn new(config: &MasterConfig, stored_index: u64, stored_bytes: u64) -> Self {
        Self {
            after_bytes: config.snapshot_after_bytes,
            retained_bytes: config.retained_log_bytes,
            stored_index,
            stored_bytes,
            unsaved_bytes: 0,
            is_saving: false,
            captures: Vec::new(),
            resend_at: BTreeMap::new(),
        }
    }

    /// The index and size of the one on disk.
    pub fn stored(&self) -> (u64, u64) {
        (self.stored_index, self.stored_bytes)
    }

    pub fn forget_captures(&mut self) {
        self.captures.clear();
    }

    fn is_captured_for(&self, to: Option<MasterId>) -> bool {
        self.captures.iter().any(|capture| capture.to == to)
    }
}

impl Node {
    pub(super) fn on_applied(&mut self, bytes: u64) {
        self.snapshots.unsaved_bytes += bytes;
        self.learn_cluster();
        self.release_captures();
    }

    pub(super) fn save_snapshot_if_due(&mut self) {
        let it = &self.snapshots;
        let steps = 1 + it.stored_bytes / SNAPSHOT_STEP_BYTES;
        let is_due = it.unsaved_bytes > it.after_bytes.saturating_mul(steps);
        if self.durable && is_due && !it.is_saving && !it.is_captured_for(None) {
            self.capture(None);
        }
    }

    pub(super) fn on_snapshot_saved(&mut self, index: u64, bytes: u64) {
        self.snapshots.is_saving = false;
        // A reload is reading the snapshot and log that this one would replace.
        if index > self.snapshots.stored_index && self.replica.is_loaded() {
            (self.snapshots.stored_index, self.snapshots.stored_bytes) = (index, bytes);
            self.emit(Effect::Disk(DiskWork::Compact(index)));
        }
    }

    pub(super) fn offer_snapshots(&mut self) {
        let needy: Vec<_> = self.group.ids().filter(|id| self.needs_snapshot(*id)).collect();
        for &id in &needy {
            let is_due = self.snapshots.resend_at.get(&id).is_none_or(|at| self.ticks >= *at);
            if is_due && !self.snapshots.is_captured_for(Some(id)) {
                self.capture(Some(id));
            }
        }
        let is_waiting = |it: &Capture| it.to.is_some() && it.index > self.committed();
        if self.snapshots.captures.iter().any(is_waiting)
            && self.group.has_quorum(|id| self.reaches(id))
            && !self.group.has_quorum(|id| self.reaches(id) && !needy.contains(&id))
        {
            // The snapshot waits for a commit, and the commit for the member that needs it.
            self.resign("a master that the quorum needs must first be sent the committed state");
            self.reload();
        }
    }

    pub(super) fn on_snapshot_sent(&mut self, to: MasterId, term: u64, delivered: bool) {
        self.snapshots.resend_at.insert(to, self.ticks + RESEND_TICKS);
        if term == self.raw.raft.term {
            let status = if delivered { SnapshotStatus::Finish } else { SnapshotStatus::Failure };
            self.raw.report_snapshot(to, status);
        }
    }

    /// Offers raft-rs a leader's snapshot, and switches to it if that is accepted.
    pub(super) fn install(&mut self, from: MasterId, term: u64, snapshot: LoadedSnapshot) {
        let LoadedSnapshot { meta, state, bytes } = snapshot;
        self.process_ready();
        if meta.group.is_sound()
            && (1..=MAX_INDEX).contains(&meta.index)
            && [1, meta.term, term, MAX_TERM].is_sorted()
        {
            let mut snapshot = eraftpb::Snapshot::default();
            let metadata = snapshot.mut_metadata();
            (metadata.index, metadata.term) = (meta.index, meta.term);
            metadata.set_conf_state(meta.group.conf_state());
            let msg_type = MessageType::MsgSnapshot;
            let mut message = Message { msg_type, from, to: self.id, term, ..Message::default() };
            message.set_snapshot(snapshot);
            self.step(message);
        }
        if self.raw.snap().is_none() {
            return self.emit(Effect::Discard(state));
        }
        tracing::info!(from, index = meta.index, bytes, "caught up from a snapshot");
        self.raw.mut_store().restart_at(&meta);
        self.applied = meta.index;
        self.replace_state(Some(state), meta.index);
        let it = &mut self.snapshots;
        (it.stored_index, it.stored_bytes, it.unsaved_bytes) = (meta.index, bytes, 0);
        self.regroup(meta.group);
        self.process_ready();
    }

    pub(super) fn trim_log(&mut self) {
        let unused = self.applied.min(self.replica.index);
        let base = self.log().base();
        let followed = self.group.ids().filter(|id| *id != self.id && self.reaches(*id));
        let needed =
            followed.filter_map(|id| self.raw.raft.prs().get(id)).map(|it| match it.state {
                ProgressState::Replicate => it.matched,
                ProgressState::Probe => it.next_idx - 1,
                ProgressState::Snapshot => it.pending_snapshot,
            });
        let unneeded = needed.filter(|index| *index >= base).fold(unused, u64::min);
        let retained = if self.group.len() > 1 { self.snapshots.retained_bytes } else { 0 };
        self.raw.mut_store().trim(unneeded, retained);
        self.raw.mut_store().trim(unused, retained.max(MAX_LOG_BYTES));
    }

    fn needs_snapshot(&self, id: MasterId) -> bool {
        let lags = |it: &raft::Progress| {
            it.state != ProgressState::Snapshot && it.next_idx <= self.log().base()
        };
        id != self.id && self.reaches(id) && self.raw.raft.prs().get(id).is_some_and(lags)
    }

    fn capture(&mut self, to: Option<MasterId>) {
        let index = self.replica.index;
        // The group is known only as of the entry applied last, so an older state will not do.
        if let Some(state) = self.replica.state().filter(|_| index >= self.applied) {
            self.snapshots.captures.push(Capture { index, chunks: state.snapshot(), to });
            self.release_captures();
        }
    }

    fn release_captures(&mut self) {
        let index = self.applied;
        while let Some(at) = self.snapshots.captures.iter().position(|it| it.index == index) {
            let Capture { chunks, to, .. } = self.snapshots.captures.swap_remove(at);
            if self.has_diverged() {
                continue;
            }
            let meta = SnapshotMeta { index, term: self.term_at(index), group: self.group.clone() };
            match to {
                None => {
                    (self.snapshots.is_saving, self.snapshots.unsaved_bytes) = (true, 0);
                    self.emit(Effect::SaveSnapshot(meta, chunks));
                }
                Some(to) if self.needs_snapshot(to) => {
                    let progress = self.raw.raft.mut_prs().get_mut(to).expect("it is a member");
                    progress.become_snapshot(index);
                    self.snapshots.resend_at.insert(to, u64::MAX);
                    self.emit(Effect::SendSnapshot { to, term: self.raw.raft.term, meta, chunks });
                }
                Some(_) => {}
            }
        }
    }
}
