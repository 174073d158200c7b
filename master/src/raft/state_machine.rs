//! This master's copy of the state, and where in the log it stands.
//!
//! A follower's copy trails the committed log. A leader's runs ahead of it, and is rebuilt from
//! disk if the entries that it ran ahead with are overwritten.

use kvmesh_protocol::wire::ClusterId;
use raft::eraftpb::Entry;

use super::log::{Label, weight};
use super::{DiskWork, Effect, Node, SnapshotMeta};
use crate::MasterError;
use crate::state::State;

/// How much of the log is applied before other work gets a turn.
pub(super) const STEP_BYTES: u64 = 512 << 10;

/// Applies a committed entry that this state did not decide.
pub(crate) fn apply_entry(state: &mut State, entry: &Entry) -> Result<(), MasterError> {
    match Label::of(entry)? {
        Some(Label::Decided { term }) if term == entry.term => {
            state.apply(&entry.data).map_err(MasterError::unreadable)
        }
        _ => Ok(()),
    }
}

pub(super) struct StateMachine {
    /// None while it is being reloaded.
    state: Option<Box<State>>,
    /// The last entry that it reflects, or will when it is loaded.
    pub index: u64,
    pub term: u64,
    /// Counts replacements, so that a reload which was overtaken is ignored.
    attempt: u64,
    pub cluster: Option<ClusterId>,
}

impl StateMachine {
    pub fn new(state: Box<State>, meta: &SnapshotMeta) -> Self {
        let cluster = state.cluster();
        Self { state: Some(state), index: meta.index, term: meta.term, attempt: 0, cluster }
    }

    pub fn state(&mut self) -> Option<&mut State> {
        self.state.as_deref_mut()
    }

    pub fn is_loaded(&self) -> bool {
        self.state.is_some()
    }

    pub fn is_behind(&self, index: u64) -> bool {
        self.is_loaded() && self.index < index
    }
}

impl Node {
    /// Applies some committed entries, and says whether there are more.
    pub(super) fn catch_up(&mut self) -> bool {
        if self.has_diverged() {
            self.reload();
        }
        let replica = &mut self.replica;
        let Some(state) = &mut replica.state else { return false };
        let mut bytes = 0;
        while replica.index < self.applied && bytes < STEP_BYTES {
            let entry = self.raw.store().entry(replica.index + 1);
            if let Err(error) = apply_entry(state, entry) {
                self.fail(error);
                return false;
            }
            (replica.index, replica.term) = (entry.index, entry.term);
            bytes += weight(entry);
        }
        self.learn_cluster();
        self.replica.is_behind(self.applied)
    }

    /// Whether the state reflects entries that the log no longer has. Logs that agree on one
    /// entry's term agree on all before it.
    pub(super) fn has_diverged(&self) -> bool {
        self.term_at(self.replica.index) != self.replica.term
    }

    pub(super) fn learn_cluster(&mut self) {
        if self.cluster().is_none() && self.replica.index <= self.applied && !self.has_diverged() {
            self.replica.cluster = self.replica.state().and_then(|state| state.cluster());
            // After a restart, the directory then knows whose it is.
            self.must_write_commit |= self.replica.cluster.is_some();
        }
    }

    /// Drops a state that ran ahead, and has the committed one built again.
    pub(super) fn reload(&mut self) {
        tracing::info!("reloading the catalog, to forget decisions that did not commit");
        self.replace_state(None, self.applied);
        let (attempt, index) = (self.replica.attempt, self.applied);
        self.emit(Effect::Disk(DiskWork::Reload { attempt, index }));
    }

    pub(super) fn on_reloaded(&mut self, attempt: u64, state: Result<Box<State>, MasterError>) {
        match (attempt == self.replica.attempt, state) {
            (true, Ok(state)) => self.replica.state = Some(state),
            (true, Err(error)) => self.fail(error),
            (false, Ok(state)) => self.emit(Effect::Discard(state)),
            (false, Err(_)) => {}
        }
    }

    pub(super) fn replace_state(&mut self, state: Option<Box<State>>, index: u64) {
        if let Some(old) = std::mem::replace(&mut self.replica.state, state) {
            self.emit(Effect::Discard(old));
        }
        (self.replica.index, self.replica.term) = (index, self.term_at(index));
        self.replica.attempt += 1;
        self.snapshots.forget_captures();
    }

    pub(super) fn absorb_recency(&mut self, uses: &[u8]) {
        if let (None, Some(state)) = (&self.office, self.replica.state()) {
            state.absorb_recency(uses);
        }
    }
}

#[cfg(test)]
impl Node {
    /// The index and term of the last entry that the state reflects, and the state.
    pub fn inspect(&mut self) -> Option<((u64, u64), &State)> {
        self.propose_decided();
        Some(((self.replica.index, self.replica.term), self.replica.state.as_deref()?))
    }
}
