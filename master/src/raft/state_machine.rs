//! This master's [`State`], and its position in the log.
//!
//! A follower's state trails the committed log. A leader's runs ahead of it, and is rebuilt from
//! disk if the uncommitted entries that it reflects are overwritten.

use kvmesh_protocol::wire::ClusterId;
use raft::eraftpb::Entry;

use super::log::{Label, Log, weight};
use super::snapshot_meta::SnapshotMeta;
use crate::catalog::ClusterVersion;
use crate::error::MasterError;
use crate::state::State;

/// How much of the log is applied before other work gets a turn.
pub(super) const STEP_BYTES: u64 = 512 << 10;

/// Applies a committed entry that this state did not decide.
pub(crate) fn apply_entry(state: &mut State, entry: &Entry) -> Result<(), MasterError> {
    state.reach(entry.index.saturating_sub(1));
    if matches!(Label::of(entry)?, Some(Label::Decided { term }) if term == entry.term) {
        state.apply(&entry.data).map_err(MasterError::unreadable)?;
    }
    state.reach(entry.index);
    Ok(())
}

pub(super) struct StateMachine {
    /// None while it is being reloaded.
    state: Option<Box<State>>,
    /// The last entry that it reflects, or will when it is loaded.
    index: u64,
    term: u64,
    /// Counts replacements, so that a reload which was overtaken is ignored.
    attempt: u64,
    /// The cluster's id and version, as far as they are known to be committed.
    committed: (Option<ClusterId>, ClusterVersion),
}

impl StateMachine {
    pub fn new(state: Box<State>, meta: &SnapshotMeta) -> Self {
        let committed = (state.cluster(), state.version());
        Self { state: Some(state), index: meta.index, term: meta.term, attempt: 0, committed }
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

    /// The index and term of the last entry that the state reflects.
    pub fn position(&self) -> (u64, u64) {
        (self.index, self.term)
    }

    pub fn index(&self) -> u64 {
        self.index
    }

    /// The cluster's id, once that is committed.
    pub fn cluster(&self) -> Option<ClusterId> {
        self.committed.0
    }

    /// Applies at most [`STEP_BYTES`] of the entries up to `committed`.
    pub fn apply_some(&mut self, log: &Log, committed: u64) -> Result<(), MasterError> {
        let Some(state) = &mut self.state else { return Ok(()) };
        let mut bytes = 0;
        while self.index < committed && bytes < STEP_BYTES {
            let entry = log.entry(self.index + 1);
            apply_entry(state, entry)?;
            (self.index, self.term) = (entry.index, entry.term);
            bytes += weight(entry);
        }
        Ok(())
    }

    /// The leader has proposed an entry that the state already reflects.
    pub fn on_proposed(&mut self, index: u64, term: u64) {
        (self.index, self.term) = (index, term);
        self.state.iter_mut().for_each(|state| state.reach(index));
    }

    /// All that the state reflects has committed. Returns whether that includes a new cluster id
    /// or version.
    pub fn on_all_committed(&mut self) -> bool {
        let Some(state) = &self.state else { return false };
        let current = (state.cluster(), state.version());
        std::mem::replace(&mut self.committed, current) != current
    }

    /// Puts another state in place, or none until [`Self::on_reloaded`]. Returns the old one.
    pub fn replace(
        &mut self,
        state: Option<Box<State>>,
        index: u64,
        term: u64,
    ) -> Option<Box<State>> {
        (self.index, self.term, self.attempt) = (index, term, self.attempt + 1);
        std::mem::replace(&mut self.state, state)
    }

    pub fn attempt(&self) -> u64 {
        self.attempt
    }

    /// Takes the result of a reload. Returns the state if a later replacement has overtaken it.
    pub fn on_reloaded(
        &mut self,
        attempt: u64,
        state: Result<Box<State>, MasterError>,
    ) -> Result<Option<Box<State>>, MasterError> {
        if attempt != self.attempt {
            return Ok(state.ok());
        }
        self.state = Some(state?);
        Ok(None)
    }
}
