//! The connection to one peer address, reopened whenever it breaks.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use kvmesh_wire::{Address, Incarnation};
use parking_lot::{Mutex, RwLock};

use crate::control::{Connection, LocalEngine, notice};
use crate::fence::FencingToken;
use crate::types::{Deadline, check_not_forked};
use crate::{Error, ErrorKind, Result};

pub(super) struct RemoteEngine {
    pub local: Arc<LocalEngine>,
    pub address: Address,
    pub expected: Option<Incarnation>,
    connection: RwLock<Option<Arc<Connection>>>,
    connecting: Mutex<()>,
    /// Whether a call has used it since the last [`Self::maintain`].
    used: AtomicBool,
    /// How many calls to [`Self::maintain`] have found it unused in a row.
    idle_rounds: AtomicU64,
    /// The revocation nonce that new calls carry.
    acknowledged_nonce: AtomicU64,
    /// The nonce in the peer's latest `Revoked` refusal.
    latest_nonce: AtomicU64,
}

/// What stays the same for all the steps of one call or submission.
pub(super) struct CallScope {
    pub token: FencingToken,
    /// The incarnation that the first step reached.
    incarnation: Cell<Option<Incarnation>>,
}

impl CallScope {
    /// Fails if the peer has restarted between steps, and so lacks the earlier steps' bytes.
    pub fn token_for(&self, connection: &Connection) -> Result<FencingToken> {
        if self.incarnation.get().is_some_and(|first| first != connection.incarnation) {
            let text = "it restarted in mid-submission; submit again";
            return Err(Error::new(ErrorKind::Stale, text));
        }
        self.incarnation.set(Some(connection.incarnation));
        Ok(self.token)
    }
}

impl RemoteEngine {
    pub fn new(local: Arc<LocalEngine>, address: Address, expected: Option<Incarnation>) -> Self {
        Self {
            local,
            address,
            expected,
            connection: RwLock::default(),
            connecting: Mutex::default(),
            used: AtomicBool::default(),
            idle_rounds: AtomicU64::default(),
            acknowledged_nonce: AtomicU64::default(),
            latest_nonce: AtomicU64::default(),
        }
    }

    pub fn begin_call(&self) -> CallScope {
        let revocation_nonce = self.acknowledged_nonce.load(Ordering::SeqCst);
        let token = FencingToken { epoch: None, revocation_nonce };
        CallScope { token, incarnation: Cell::new(None) }
    }

    /// Lets calls that begin from now on through the peer's latest revocation.
    pub fn acknowledge_revocation(&self) {
        self.acknowledged_nonce.store(self.latest_nonce.load(Ordering::SeqCst), Ordering::SeqCst);
    }

    /// Runs `call` on a live connection, and names the peer in any error.
    pub fn with_connection<T>(
        &self,
        deadline: &Deadline,
        call: impl FnOnce(&Connection) -> Result<T>,
    ) -> Result<T> {
        check_not_forked(self.local.fork)?;
        deadline.check().and_then(|()| call(&*self.connect(deadline)?)).map_err(|error| {
            if let Some(nonce) = error.revocation_nonce {
                self.latest_nonce.store(nonce, Ordering::SeqCst);
            }
            error.about(format_args!("peer {}", self.address))
        })
    }

    pub fn notify(&self, body: &[u8], scope: &CallScope, deadline: &Deadline) -> Result<()> {
        notice::check_size(body)?;
        self.with_connection(deadline, |it| it.notify(scope.token_for(it)?, body, deadline))
    }

    pub fn current_connection(&self) -> Option<Arc<Connection>> {
        self.connection.read().clone()
    }

    pub fn disconnect(&self) {
        // Unmapping is slow, so the connection is dropped after the lock is released.
        let _connection = self.connection.write().take();
    }

    /// Drops a dead connection. If a live one is left, returns for how many rounds it has been
    /// idle.
    pub fn maintain(&self) -> Option<u64> {
        let _dead = self.connection.write().take_if(|connection| !connection.is_alive());
        self.current_connection()?.maintain();
        if self.used.swap(false, Ordering::Relaxed) {
            self.idle_rounds.store(0, Ordering::Relaxed);
        }
        Some(self.idle_rounds.fetch_add(1, Ordering::Relaxed))
    }

    fn connect(&self, deadline: &Deadline) -> Result<Arc<Connection>> {
        self.used.store(true, Ordering::Relaxed);
        // A dead peer's memory stays mapped here, so a copy would succeed. Hence every call checks.
        let live = || self.current_connection().filter(|connection| connection.is_alive());
        if let Some(connection) = live() {
            return Ok(connection);
        }
        let _alone = deadline.lock(&self.connecting)?;
        if let Some(connection) = live() {
            return Ok(connection);
        }
        self.disconnect();
        let connection = Connection::open(&self.local, &self.address, self.expected, deadline)?;
        *self.connection.write() = Some(connection.clone());
        Ok(connection)
    }
}
