//! Keeping the state machine in step with the log: applying entries, reloading after a lost term,
//! and saving, sending and installing snapshots.

use kvmesh_protocol::MasterId;
use raft::eraftpb::{self, Message, MessageType};
use raft::{ProgressState, SnapshotStatus};

use super::Node;
use crate::error::MasterError;
use crate::raft::io::{DiskWork, Effect};
use crate::raft::message::{MAX_INDEX, MAX_TERM};
use crate::raft::snapshot_meta::{LoadedSnapshot, SnapshotMeta};
use crate::raft::snapshots::Capture;
use crate::state::State;

/// The most log that is kept in memory for a member that answers but has yet to catch up.
const MAX_LOG_BYTES: u64 = 1 << 30;

impl Node {
    /// Applies some committed entries, and returns whether there are more.
    pub(super) fn catch_up(&mut self) -> bool {
        if self.has_diverged() {
            self.reload();
        }
        if let Err(error) = self.machine.apply_some(self.raw.store(), self.applied) {
            self.fail(error);
            return false;
        }
        self.note_committed();
        self.machine.is_behind(self.applied)
    }

    /// Whether the state reflects entries that the log no longer has. Comparing the last is enough,
    /// by Raft's log matching property.
    fn has_diverged(&self) -> bool {
        let (index, term) = self.machine.position();
        self.term_at(index) != term
    }

    /// Writes the commit index as soon as a new cluster id or version has committed. A restart then
    /// replays it, so that the wrong cluster or too old a release is refused before it serves.
    pub(super) fn note_committed(&mut self) {
        if self.machine.index() <= self.applied
            && !self.has_diverged()
            && self.machine.on_all_committed()
        {
            self.writes.request_commit_write();
        }
    }

    /// Drops a state that reflects uncommitted entries, and has the committed one rebuilt.
    fn reload(&mut self) {
        tracing::info!("reloading the catalog, to forget decisions that did not commit");
        self.replace_state(None, self.applied);
        let (attempt, index) = (self.machine.attempt(), self.applied);
        self.emit(Effect::Disk(DiskWork::Reload { attempt, index }));
    }

    pub(super) fn on_reloaded(&mut self, attempt: u64, state: Result<Box<State>, MasterError>) {
        match self.machine.on_reloaded(attempt, state) {
            Ok(overtaken) => self.effects.extend(overtaken.map(Effect::Discard)),
            Err(error) => self.fail(error),
        }
    }

    fn replace_state(&mut self, state: Option<Box<State>>, index: u64) {
        let old = self.machine.replace(state, index, self.term_at(index));
        self.effects.extend(old.map(Effect::Discard));
        self.snapshots.forget_captures();
    }

    pub(super) fn absorb_recency(&mut self, uses: &[u8]) {
        if let (None, Some(state)) = (&self.leading, self.machine.state()) {
            state.absorb_recency(uses);
        }
    }

    pub(super) fn save_snapshot_if_due(&mut self) {
        if self.durable && self.snapshots.is_save_due() {
            self.capture(None);
        }
    }

    pub(super) fn on_snapshot_saved(&mut self, index: u64, bytes: u64) {
        // A reload in progress is reading the snapshot and log that this one would replace.
        if self.snapshots.on_saved(index, bytes, self.machine.is_loaded()) {
            self.emit(Effect::Disk(DiskWork::Compact(index)));
        }
    }

    pub(super) fn offer_snapshots(&mut self) {
        let lagging: Vec<_> = self.group().ids().filter(|id| self.needs_snapshot(*id)).collect();
        for &id in &lagging {
            if self.snapshots.may_send_to(id, self.ticks) {
                self.capture(Some(id));
            }
        }
        if self.snapshots.awaits_commit(self.committed())
            && self.group().has_quorum(|id| self.reaches(id))
            && !self.group().has_quorum(|id| self.reaches(id) && !lagging.contains(&id))
        {
            // Deadlock: the snapshot waits for a commit, and the commit for the member that needs
            // the snapshot. Reloading gives a committed state that can be sent.
            self.resign("a master that the quorum needs must first be sent the committed state");
            self.reload();
        }
    }

    pub(super) fn on_snapshot_sent(&mut self, to: MasterId, term: u64, delivered: bool) {
        self.snapshots.on_send_ended(to, self.ticks);
        if term == self.raw.raft.term {
            let status = if delivered { SnapshotStatus::Finish } else { SnapshotStatus::Failure };
            self.raw.report_snapshot(to, status);
        }
    }

    /// Offers raft-rs a leader's snapshot, and switches to it if that is accepted.
    pub(super) fn install(&mut self, from: MasterId, term: u64, snapshot: LoadedSnapshot) {
        let LoadedSnapshot { meta, state, bytes } = snapshot;
        self.process_ready();
        if meta.group.is_valid()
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
            self.step_raft(message);
        }
        if self.raw.snap().is_none() {
            return self.emit(Effect::Discard(state));
        }
        tracing::info!(from, index = meta.index, bytes, "caught up from a snapshot");
        self.raw.mut_store().restart_at(&meta);
        self.applied = meta.index;
        self.replace_state(Some(state), meta.index);
        self.snapshots.on_installed(meta.index, bytes);
        self.set_group(meta.group);
        self.process_ready();
    }

    pub(super) fn trim_log(&mut self) {
        let unused = self.applied.min(self.machine.index());
        let base = self.log().base();
        let followed = self.group().ids().filter(|id| *id != self.id && self.reaches(*id));
        let needed =
            followed.filter_map(|id| self.raw.raft.prs().get(id)).map(|it| match it.state {
                ProgressState::Replicate => it.matched,
                ProgressState::Probe => it.next_idx - 1,
                ProgressState::Snapshot => it.pending_snapshot,
            });
        let unneeded = needed.filter(|index| *index >= base).fold(unused, u64::min);
        let retained = if self.group().len() > 1 { self.retained_log_bytes } else { 0 };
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
        let index = self.machine.index();
        // The group is known only as of the entry applied last, so an older state will not do.
        if let Some(state) = self.machine.state().filter(|_| index >= self.applied) {
            self.snapshots.add_capture(Capture { index, chunks: state.snapshot(), to });
            self.release_captures();
        }
    }

    /// Saves or sends the captured snapshots whose last entry has just committed.
    pub(super) fn release_captures(&mut self) {
        let index = self.applied;
        while let Some(Capture { chunks, to, .. }) = self.snapshots.take_capture(index) {
            if self.has_diverged() {
                continue;
            }
            let meta =
                SnapshotMeta { index, term: self.term_at(index), group: self.group().clone() };
            match to {
                None => {
                    self.snapshots.on_save_begun();
                    self.emit(Effect::SaveSnapshot(meta, chunks));
                }
                Some(to) if self.needs_snapshot(to) => {
                    let progress = self.raw.raft.mut_prs().get_mut(to).expect("it is a member");
                    progress.become_snapshot(index);
                    self.snapshots.on_send_begun(to);
                    self.emit(Effect::SendSnapshot { to, term: self.raw.raft.term, meta, chunks });
                }
                Some(_) => {}
            }
        }
    }
}

#[cfg(test)]
impl Node {
    /// The index and term of the last entry that the state reflects, and the state.
    pub fn inspect(&mut self) -> Option<((u64, u64), &State)> {
        self.propose_decided();
        Some((self.machine.position(), self.machine.state()?))
    }
}
