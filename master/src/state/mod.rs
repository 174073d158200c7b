//! The master's pure core: the replicated catalog, and the leader's decisions.
//!
//! It reads no clock, opens no socket and draws only seeded random numbers. The leader turns
//! requests into records, which it applies at once and hands out as log entries; the other masters
//! apply those entries. Applying involves no policy, so any release can follow any other.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use kvmesh_protocol::Response;
use kvmesh_protocol::wire::ClusterId;
use kvmesh_protocol::wire::codec::{DecodeError, Format};

use crate::catalog::record::{Batch, ENTRY, Record};
pub use crate::catalog::snapshot::{Loader, Snapshot};
use crate::catalog::{Catalog, Space, snapshot};
use crate::leader::{Leader, Use};
pub use crate::settings::{EvictionPolicy, Settings};

const RECENCY: Format = Format { name: "a batch of uses", version: 1 };

/// The time, as the caller's clocks have it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    /// Since any fixed moment. It drives timeouts.
    pub monotonic: Duration,
    /// Since 1970. It drives only expiry, which has to outlast this process.
    pub unix: Duration,
}

/// What must happen before an answer may be sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gate {
    /// Every entry taken so far has committed.
    pub committed: bool,
    /// A ReadIndex round that begins after now has ended.
    pub read_index: bool,
}

/// The answer to one request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// As given to [`State::handle`].
    pub request_id: u64,
    /// What to send.
    pub response: Response,
    /// When to send it.
    pub gate: Gate,
}

/// A log entry or snapshot that cannot be used. The state that met it must be dropped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StateError {
    /// Its bytes are damaged, or from a later release.
    #[error(transparent)]
    Unreadable(#[from] DecodeError),
    /// It contradicts what came before it.
    #[error("the stored catalog is inconsistent: {0}")]
    Inconsistent(&'static str),
    /// The group has moved on to records that this release does not know.
    #[error("the cluster has version {0}, which this release does not know; run a later one")]
    ClusterVersion(u16),
}

/// One master's catalog and, while it leads, what it knows beside the log.
pub struct State {
    pub(crate) settings: Settings,
    pub(crate) catalog: Catalog,
    pub(crate) leader: Leader,
    /// Records decided since the last entry was closed.
    pub(crate) decided: Batch,
    pub(crate) entries: VecDeque<Vec<u8>>,
    pub(crate) answers: Vec<Answer>,
}

impl State {
    /// The state of an empty log.
    pub fn new(settings: Settings) -> Self {
        Self {
            catalog: Catalog::new(settings.eviction.evictor()),
            settings,
            leader: Leader::default(),
            decided: Batch::default(),
            entries: VecDeque::new(),
            answers: Vec::new(),
        }
    }

    /// The cluster's id, once the log has one.
    pub fn cluster(&self) -> Option<ClusterId> {
        self.catalog.cluster
    }

    /// Applies a committed entry that this state did not decide itself.
    pub fn apply(&mut self, entry: &[u8]) -> Result<(), StateError> {
        for record in ENTRY.decode::<Vec<Record>>(entry)? {
            self.catalog.apply(record, Space::Free)?;
        }
        self.catalog.announce();
        self.catalog.discarded.clear();
        Ok(())
    }

    /// The next log entry: records that are decided and already applied. Call it until it gives
    /// `None`, and before [`State::snapshot`].
    pub fn take_entry(&mut self) -> Option<Vec<u8>> {
        self.entries
            .pop_front()
            .or_else(|| (!self.decided.is_empty()).then(|| self.decided.take(ENTRY)))
    }

    /// The answers that are ready, each behind its gate. Take the entries first.
    pub fn take_answers(&mut self) -> Vec<Answer> {
        std::mem::take(&mut self.answers)
    }

    /// The uses of objects since the last call, for followers. Any batch may be lost.
    pub fn take_recency(&mut self) -> Option<Vec<u8>> {
        self.do_afterwork();
        let uses = self.leader.uses.take();
        (!uses.is_empty()).then(|| RECENCY.encode(&uses))
    }

    /// Takes in a leader's [`State::take_recency`]. It is advice, so what is unreadable is ignored.
    pub fn absorb_recency(&mut self, batch: &[u8]) {
        for Use { slots, missed } in RECENCY.decode::<Vec<Use>>(batch).unwrap_or_default() {
            self.catalog.evictor.used(&slots, missed.into());
        }
    }

    /// Freezes the replicated state and the eviction order. It shares pages instead of copying.
    pub fn snapshot(&mut self) -> Snapshot {
        self.do_afterwork();
        Snapshot::new(&self.catalog)
    }

    /// A hash of the replicated state, equal on masters that applied the same log. It reads every
    /// object.
    pub fn digest(&self) -> u64 {
        snapshot::digest(&self.catalog)
    }

    /// Checks that no byte has two owners and that all totals add up. It reads every object.
    pub fn check_invariants(&self) -> Result<(), String> {
        self.catalog.audit()
    }
}
