//! What a node reports for health checks, metrics and `status`.

use kvmesh_protocol::{MasterRole, MasterStatus, Member, NamespaceStatus, Status};

use super::Node;
use crate::state::Now;

/// The most committed log that a ready master has yet to apply.
const READY_LAG_BYTES: u64 = 8 << 20;

/// One node's readiness and log positions.
pub(crate) struct Health {
    /// Why it could not lead or follow right now, as a line of text.
    pub not_ready: Option<&'static str>,
    pub last_index: u64,
    pub commit_index: u64,
    pub applied_index: u64,
    pub log_bytes: u64,
    pub snapshot_index: u64,
    pub snapshot_bytes: u64,
}

impl Node {
    pub fn health(&self) -> Health {
        let is_behind = self.log().bytes_after(self.machine.index())
            > self.log().bytes_after(self.applied) + READY_LAG_BYTES;
        let not_ready = if self.group().address(self.id).is_none() {
            Some("not a member yet; run `kvmesh member add`\n")
        } else if self.leaving_until.is_some() {
            Some("stopping\n")
        } else if self.leader().is_none() || self.cluster().is_none() {
            Some("no leader; most of the masters must be running\n")
        } else if !self.machine.is_loaded() || is_behind || !self.group().votes(self.id) {
            Some("catching up\n")
        } else {
            None
        };
        let (snapshot_index, snapshot_bytes) = self.snapshots.stored();
        Health {
            not_ready,
            last_index: self.last_index(),
            commit_index: self.committed(),
            applied_index: self.machine.index().min(self.applied),
            log_bytes: self.log().bytes_after(0),
            snapshot_index,
            snapshot_bytes,
        }
    }

    /// The cluster as a serving leader sees it, with no proof that it still leads.
    pub fn describe(&mut self, now: Now) -> Option<(Status, Vec<NamespaceStatus>)> {
        let is_serving = self.is_serving();
        let state = self.machine.state().filter(|_| is_serving)?;
        let (mut status, namespaces) = (state.status(now)?, state.namespaces());
        self.complete(&mut status);
        Some((status, namespaces))
    }

    /// Adds what the catalog cannot know.
    pub(super) fn complete(&self, status: &mut Status) {
        let describe = |Member { id, address }| {
            let role = match id {
                _ if id == self.id => MasterRole::Leader,
                _ if !self.reaches(id) => MasterRole::Unreachable,
                _ if self.group().votes(id) => MasterRole::Follower,
                _ => MasterRole::Learner,
            };
            MasterStatus { id, address, role, log_index: self.matched(id) }
        };
        status.masters = self.group().members().map(describe).collect();
        status.beyond_loopback.0 =
            status.masters.iter().any(|it| !it.address.is_loopback()).then_some(true);
        status.durable = self.durable;
        status.healthy &= self.group().ids().all(|id| self.reaches(id));
    }
}
