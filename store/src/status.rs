//! Whether the store has joined and its disks work, and what it has done, as other threads see it.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use kvmesh_protocol::Joined;
use kvmesh_protocol::wire::Address;
use parking_lot::{Condvar, Mutex};

use crate::disk::Disk;
use crate::error::StoreError;
use crate::metrics::Counters;

#[derive(Clone)]
pub(crate) enum JoinState {
    /// With what has kept it from joining so far.
    Joining(StoreError),
    /// With the address that it advertises.
    Joined(Joined, Address),
    /// It has stopped for good.
    Failed(StoreError),
}

pub(crate) struct StatusWatch {
    state: Mutex<JoinState>,
    changed: Condvar,
    pub counters: Counters,
    /// Why the masters turn it away, while they do.
    pub denial: Mutex<Option<StoreError>>,
    /// Weak, so that a stopped store lets go of its directories.
    disks: OnceLock<Vec<Weak<Disk>>>,
}

impl StatusWatch {
    pub fn new(state: JoinState) -> Self {
        Self {
            state: Mutex::new(state),
            changed: Condvar::new(),
            disks: OnceLock::new(),
            counters: Counters::default(),
            denial: Mutex::default(),
        }
    }

    pub fn watch_disks(&self, disks: &[Arc<Disk>]) {
        self.disks.get_or_init(|| disks.iter().map(Arc::downgrade).collect());
    }

    pub fn disks(&self) -> impl Iterator<Item = Arc<Disk>> {
        self.disks.get().into_iter().flatten().filter_map(Weak::upgrade)
    }

    /// What keeps the store from doing all its work, if anything does.
    pub fn why_not_ready(&self) -> Option<StoreError> {
        let failure = |disk: Arc<Disk>| {
            let (path, cause) = (disk.path(), disk.failure()?);
            Some(StoreError::new(format!("the disk at {path:?} fails to write: {cause}")))
        };
        let outside =
            self.wait_until_joined(Duration::ZERO).err().or_else(|| self.denial.lock().clone());
        outside.or_else(|| self.disks().find_map(failure))
    }

    /// Returns the state before.
    pub fn set(&self, state: JoinState) -> JoinState {
        let before = std::mem::replace(&mut *self.state.lock(), state);
        self.changed.notify_all();
        before
    }

    pub fn wait_until_joined(&self, timeout: Duration) -> Result<Address, StoreError> {
        let mut state = self.state.lock();
        let is_joining = |state: &mut JoinState| matches!(state, JoinState::Joining(_));
        self.changed.wait_while_for(&mut state, is_joining, timeout);
        match state.clone() {
            JoinState::Joined(_, address) => Ok(address),
            JoinState::Joining(error) | JoinState::Failed(error) => Err(error),
        }
    }

    pub fn failure(&self) -> Option<StoreError> {
        match &*self.state.lock() {
            JoinState::Failed(error) => Some(error.clone()),
            _ => None,
        }
    }
}
