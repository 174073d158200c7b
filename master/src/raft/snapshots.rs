//! When to take a snapshot, for this master's disk or for a member that lags.

use std::collections::BTreeMap;

use kvmesh_protocol::MasterId;

use crate::config::MasterConfig;
use crate::state::Snapshot;

/// Larger snapshots are taken more rarely, which bounds what they add to the disk's writes.
const SNAPSHOT_STEP_BYTES: u64 = 128 << 20;
/// The pause after sending a member a snapshot, before it may be sent another.
const RESEND_TICKS: u64 = 10;

/// A frozen state that may be used once its last entry has committed. A leader's state runs ahead
/// of the commit index.
pub(super) struct Capture {
    pub index: u64,
    pub chunks: Snapshot,
    /// None for our own disk.
    pub to: Option<MasterId>,
}

pub(super) struct Snapshots {
    after_bytes: u64,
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

    pub fn on_applied(&mut self, bytes: u64) {
        self.unsaved_bytes += bytes;
    }

    pub fn is_save_due(&self) -> bool {
        let steps = 1 + self.stored_bytes / SNAPSHOT_STEP_BYTES;
        self.unsaved_bytes > self.after_bytes.saturating_mul(steps)
            && !self.is_saving
            && !self.is_captured_for(None)
    }

    pub fn on_save_begun(&mut self) {
        (self.is_saving, self.unsaved_bytes) = (true, 0);
    }

    /// Returns whether the saved snapshot becomes the current one.
    pub fn on_saved(&mut self, index: u64, bytes: u64, may_replace: bool) -> bool {
        self.is_saving = false;
        let replaces = may_replace && index > self.stored_index;
        if replaces {
            (self.stored_index, self.stored_bytes) = (index, bytes);
        }
        replaces
    }

    /// A leader's snapshot has replaced the log.
    pub fn on_installed(&mut self, index: u64, bytes: u64) {
        (self.stored_index, self.stored_bytes, self.unsaved_bytes) = (index, bytes, 0);
    }

    pub fn may_send_to(&self, member: MasterId, tick: u64) -> bool {
        self.resend_at.get(&member).is_none_or(|at| tick >= *at)
            && !self.is_captured_for(Some(member))
    }

    pub fn on_send_begun(&mut self, to: MasterId) {
        self.resend_at.insert(to, u64::MAX);
    }

    pub fn on_send_ended(&mut self, to: MasterId, tick: u64) {
        self.resend_at.insert(to, tick + RESEND_TICKS);
    }

    pub fn add_capture(&mut self, capture: Capture) {
        self.captures.push(capture);
    }

    /// Takes a capture whose last entry is the one at `applied`.
    pub fn take_capture(&mut self, applied: u64) -> Option<Capture> {
        let at = self.captures.iter().position(|it| it.index == applied)?;
        Some(self.captures.swap_remove(at))
    }

    /// Whether a snapshot for another member is waiting for an entry to commit.
    pub fn awaits_commit(&self, committed: u64) -> bool {
        self.captures.iter().any(|it| it.to.is_some() && it.index > committed)
    }

    fn is_captured_for(&self, to: Option<MasterId>) -> bool {
        self.captures.iter().any(|capture| capture.to == to)
    }
}
