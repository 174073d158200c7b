//! Mixed releases: upgrades, rollbacks, and the check that the cluster version is raised safely.
//!
//! The old release is modelled by a master that is capped at cluster version 1. Like that release,
//! it reports version 1 and refuses any log or snapshot of a later one.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use kvmesh_protocol::MasterId;

use super::task::Task;
use super::world::{Endpoint, World};
use super::{Bug, FAULT_PHASE_MS};
use crate::catalog::ClusterVersion;
use crate::error::MasterError;
use crate::raft::VERSION_ANSWER_LIFETIME;

#[derive(Clone, Copy, PartialEq)]
pub enum Release {
    Old,
    New,
}

#[derive(Default)]
pub struct Versions {
    /// When each master was last seen running the new release.
    ran_new_at_ms: BTreeMap<MasterId, u64>,
    /// Some leader has decided to raise the version. Until then the old release must always work.
    is_raised: bool,
}

/// Upgrades and rolls back masters while faults last, and then upgrades them all.
pub async fn roll_out(mut task: Task) {
    while task.in_fault_phase() {
        let (id, release) = {
            let world = &mut *task.world();
            let id = world.any_master();
            let rolls_back = world.random.u8(..if world.versions.is_raised { 8 } else { 3 }) == 0;
            (id, if rolls_back { Release::Old } else { Release::New })
        };
        if task.world().install(id, release) {
            task.sleep_within(0..300).await;
            task.world().start(id);
        }
        task.sleep_within(0..FAULT_PHASE_MS / 8).await;
    }
    let world = &mut *task.world();
    world.hosts.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| world.upgrade(id));
}

impl World {
    /// The release that a new host starts with.
    pub fn any_release(&mut self) -> Release {
        if self.masters_have_faults() && self.random.u8(..3) == 0 {
            Release::Old
        } else {
            Release::New
        }
    }

    pub fn upgrade(&mut self, id: MasterId) {
        self.install(id, Release::New);
        self.start(id);
    }

    /// Stops a master and changes its release, unless it has that one. Returns whether it did.
    fn install(&mut self, id: MasterId, release: Release) -> bool {
        let Some(host) = self.hosts.get_mut(&id) else { return false };
        let cap = &mut host.config.settings.max_cluster_version;
        if std::mem::replace(cap, release.cap()) == release.cap() {
            return false;
        }
        self.crash(id);
        self.oracle.count(match release {
            Release::New => "upgrades",
            Release::Old if self.versions.is_raised => "rollbacks after the raise",
            Release::Old => "rollbacks",
        });
        true
    }

    /// What `to` answers when `from` asks which cluster version it supports.
    pub fn ask_version(&mut self, from: MasterId, to: MasterId) -> Option<ClusterVersion> {
        if self.bug == Some(Bug::StaleVersion) && self.versions.ran_new_at_ms.contains_key(&to) {
            return Some(ClusterVersion::LATEST);
        }
        let (from, peer) = (Endpoint::Master(from), Endpoint::Master(to));
        if self.cuts.contains(&(from, peer)) || self.cuts.contains(&(peer, from)) {
            return None;
        }
        let host = self.hosts.get(&to).filter(|host| host.paused_until_ms <= self.now_ms)?;
        Some(host.node.as_ref()?.supported_version())
    }

    /// Call it before a master's process ends.
    pub fn note_release(&mut self, id: MasterId) {
        let node = self.hosts.get(&id).and_then(|host| host.node.as_ref());
        if node.is_some_and(|node| node.supported_version() == ClusterVersion::LATEST) {
            self.versions.ran_new_at_ms.insert(id, self.now_ms);
        }
    }

    /// A leader of these members has just raised the cluster version.
    pub fn check_raise(&mut self, members: Vec<MasterId>) {
        self.versions.is_raised = true;
        self.oracle.count("version raises");
        for id in members {
            self.note_release(id);
            let lifetime_ms = VERSION_ANSWER_LIFETIME.as_millis() as u64;
            if self.versions.ran_new_at_ms.get(&id).is_none_or(|at| at + lifetime_ms < self.now_ms)
            {
                self.oracle.fail(format!("the version was raised without master {id}"));
            }
        }
    }

    /// A master has stopped, or cannot start. Only the old release may, and only after a raise.
    pub fn on_master_failed(&mut self, id: MasterId, error: &MasterError) {
        let is_old = self.hosts[&id].config.settings.max_cluster_version.is_some();
        if is_old && self.versions.is_raised && matches!(error, MasterError::LaterRelease(_)) {
            self.oracle.count("old releases that refused their data");
            self.upgrade(id);
        } else {
            self.oracle.fail(format!("master {id} stopped: {error}"));
        }
    }
}

impl Release {
    pub fn cap(self) -> Option<NonZeroU16> {
        (self == Self::Old).then_some(NonZeroU16::MIN)
    }
}
