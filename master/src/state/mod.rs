//! The state machine that Raft replicates: the catalog and, while this master leads, the leader.
//!
//! It reads no clock, opens no socket and draws only seeded random numbers. The leader turns
//! requests into records, which it applies at once and hands out as log entries. The other masters
//! apply those entries once they commit.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use kvmesh_protocol::wire::ClusterId;
use kvmesh_protocol::wire::credential::CredentialId;
use kvmesh_protocol::{NamespaceStatus, PrefixStatus, Request, Status, StoreId};

pub use crate::catalog::teams::Credentials;
use crate::catalog::{self, Catalog};
pub use crate::catalog::{CatalogError, ClusterVersion, Snapshot};
use crate::leader::{self, Leader};
pub use crate::leader::{Answer, Denial, HostId, Now, Origin, RequestId, WaitFor};
use crate::settings::Settings;

/// One master's copy of the replicated state.
pub struct State {
    settings: Settings,
    catalog: Catalog,
    leader: Option<Leader>,
}

fn empty_catalog(settings: &Settings) -> Catalog {
    Catalog::new(settings.eviction.evictor(), settings.supported_version())
}

impl State {
    /// The state of an empty log.
    pub fn new(settings: Settings) -> Self {
        Self::of(empty_catalog(&settings), settings)
    }

    fn of(mut catalog: Catalog, settings: Settings) -> Self {
        catalog.start_backlog(settings.event_backlog_bytes);
        Self { catalog, settings, leader: None }
    }

    /// The cluster's id, once the log has one.
    pub fn cluster(&self) -> Option<ClusterId> {
        self.catalog.cluster().map(Into::into)
    }

    /// The cluster version, which says what the log may hold.
    pub fn version(&self) -> ClusterVersion {
        self.catalog.version()
    }

    /// Applies a committed entry that this state did not decide itself.
    pub fn apply(&mut self, entry: &[u8]) -> Result<(), CatalogError> {
        self.catalog.apply_entry(entry)
    }

    /// Says that the state reflects the log up to `index`. It counts only the entries that hold
    /// records itself, and numbers watchers' events by that count.
    pub fn reach(&mut self, index: u64) {
        self.catalog.backlog_mut().reach(index);
    }

    /// Applies a leader's [`State::take_recency`].
    pub fn absorb_recency(&mut self, batch: &[u8]) {
        leader::absorb_recency(&mut self.catalog, batch);
    }

    /// Freezes the catalog and the eviction order. Call [`State::take_entry`] until `None` first.
    pub fn snapshot(&mut self) -> Snapshot {
        self.catalog.snapshot()
    }

    /// A hash of the replicated state, equal on masters that applied the same log. It reads every
    /// object.
    pub fn digest(&self) -> u64 {
        self.catalog.digest()
    }

    /// Checks that no byte has two owners and that all totals add up. It reads every object.
    pub fn check_invariants(&self) -> Result<(), String> {
        self.catalog.audit()
    }

    /// Starts leading, once the whole inherited log is applied. `fresh` becomes the cluster's id
    /// if the log has none.
    pub fn take_over(&mut self, term: u64, fresh: ClusterId, seed: u64, now: Now) {
        self.step_down();
        let settings = self.settings.clone();
        self.leader = Some(Leader::new(&mut self.catalog, settings, term, fresh, seed, now));
    }

    /// Stops leading. Holds end, and parked polls and any output that was not taken are dropped.
    ///
    /// If a record that it decided may never commit, this state must be replaced by a reloaded one.
    pub fn step_down(&mut self) {
        if let Some(leader) = self.leader.take() {
            leader.step_down(&mut self.catalog);
        }
    }

    /// Decides one request, which only a leader may be given. Its answer comes from
    /// [`State::take_answers`]: at once, or for a poll perhaps after a later call.
    pub fn handle(&mut self, id: RequestId, request: &Request, now: Now) {
        self.handle_from(Origin::default(), id, request, now);
    }

    /// As [`State::handle`], with what is known of the caller.
    pub fn handle_from(&mut self, origin: Origin, id: RequestId, request: &Request, now: Now) {
        let leader = self.leader.as_mut().expect("only a leader is given requests");
        leader.handle(&mut self.catalog, id, request, origin, now);
    }

    /// The prefix of a credential, if that allows `request`.
    pub fn authorize(
        &self,
        id: CredentialId,
        request: &Request,
        now: Now,
    ) -> Result<Arc<str>, Denial> {
        leader::authorize(&self.catalog, id, request, now.unix.as_millis() as u64)
    }

    /// All credentials, with their keys.
    pub fn credentials(&self) -> &Credentials {
        self.catalog.credentials()
    }

    /// The prefixes that have settings or a credential, by name. Only a leader lists any.
    pub fn prefixes(&self) -> Vec<PrefixStatus> {
        self.leader.as_ref().map(|leader| leader.prefixes(&self.catalog)).unwrap_or_default()
    }

    /// Checks timeouts, and runs one bounded step of each background task. Call it at least every
    /// 50 ms, and again soon if it returns true.
    pub fn tick(&mut self, now: Now) -> bool {
        self.leader.as_mut().is_some_and(|leader| leader.tick(&mut self.catalog, now))
    }

    /// Whether the last request put off some bookkeeping, so that its answer could be sent sooner.
    pub fn has_deferred(&self) -> bool {
        self.leader.as_ref().is_some_and(|leader| leader.has_deferred(&self.catalog))
    }

    /// Does that bookkeeping now. This is optional: otherwise the next request or tick does it.
    pub fn run_deferred(&mut self, now: Now) {
        if let Some(leader) = self.leader.as_mut().filter(|it| it.has_deferred(&self.catalog)) {
            leader.run_deferred(&mut self.catalog, now);
        }
    }

    /// A store's connection closed. It is suspect until it polls again.
    pub fn store_disconnected(&mut self, store: StoreId, now: Now) {
        if let Some(leader) = &mut self.leader {
            leader.store_disconnected(&mut self.catalog, store, now);
        }
    }

    /// Logs a higher cluster version. The caller has made sure that every member supports it.
    pub fn raise_version(&mut self, version: ClusterVersion, now: Now) {
        if let Some(leader) = &mut self.leader {
            leader.raise_version(&mut self.catalog, version, now);
        }
    }

    /// The cluster as this master sees it, if it leads. The caller completes `masters`, `durable`
    /// and `healthy`.
    pub fn status(&mut self, now: Now) -> Option<Status> {
        Some(self.leader.as_mut()?.status(&mut self.catalog, now))
    }

    /// The namespaces that have objects or a quota, by name. Only a leader lists any.
    pub fn namespaces(&self) -> Vec<NamespaceStatus> {
        self.leader.as_ref().map(|leader| leader.namespaces(&self.catalog)).unwrap_or_default()
    }

    /// The next log entry, whose records are already applied. Call it until it returns `None`.
    pub fn take_entry(&mut self) -> Option<Vec<u8>> {
        self.leader.as_mut()?.take_entry(&mut self.catalog)
    }

    /// The answers decided since the last call. Watches wait until the entries are taken.
    pub fn take_answers(&mut self) -> Vec<Answer> {
        self.leader.as_mut().map(|it| it.take_answers(&self.catalog)).unwrap_or_default()
    }

    /// The uses of objects since the last call, for followers. Any batch may be lost.
    pub fn take_recency(&mut self) -> Option<Vec<u8>> {
        self.leader.as_mut()?.take_recency()
    }
}

/// Builds a [`State`] from the chunks of a [`Snapshot`].
pub struct Loader {
    settings: Settings,
    catalog: catalog::Loader,
}

impl Loader {
    /// A loader that has seen no chunk.
    pub fn new(settings: Settings) -> Self {
        Self { catalog: catalog::Loader::new(empty_catalog(&settings)), settings }
    }

    /// Takes the next chunk. After an error the loader must be dropped.
    pub fn feed(&mut self, chunk: &[u8]) -> Result<(), CatalogError> {
        self.catalog.feed(chunk)
    }

    /// The state, if every chunk has come.
    pub fn finish(self) -> Result<State, CatalogError> {
        Ok(State::of(self.catalog.finish()?, self.settings))
    }
}
