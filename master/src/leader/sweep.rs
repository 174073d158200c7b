//! Tidying in bounded steps: after expiry, a clear, a lost store or a lowered quota.
//!
//! What is left to do can be read off the catalog, so a new leader simply carries on. Each step
//! returns true if there is more.

use kvmesh_protocol::Absence;

use super::room::Budget;
use crate::catalog::Standing;
use crate::catalog::record::Record;
use crate::eviction::{Scope, Slot};
use crate::state::State;

/// The objects that one step changes, and the slots that it looks at.
const STEP_OBJECTS: usize = 2048;
pub const STEP_SLOTS: usize = 16_384;

impl State {
    pub(super) fn expire_step(&mut self) -> bool {
        for _ in 0..STEP_OBJECTS {
            match self.catalog.expiries.first() {
                Some(&(at, slot)) if at.get() <= self.leader.unix_ms => {
                    self.drop_object(slot, Absence::Expired);
                }
                _ => return false,
            }
        }
        true
    }

    /// Drops the objects of cleared namespaces, and the replicas on media that are gone.
    pub(super) fn sweep_step(&mut self) -> bool {
        let mut changed = 0;
        while changed < STEP_OBJECTS && self.drop_one_cleared() {
            changed += 1;
        }
        for _ in 0..STEP_SLOTS {
            if self.catalog.orphans == 0 && self.catalog.namespaces.unswept().is_none() {
                return false;
            }
            if changed >= STEP_OBJECTS {
                break;
            }
            let slot = self.leader.sweep_at % self.catalog.objects.end();
            self.leader.sweep_at = slot + 1;
            changed += usize::from(self.sweep(slot));
        }
        true
    }

    /// Drops an object of a cleared namespace without searching for it. That misses those that are
    /// held or pinned.
    pub(super) fn drop_one_cleared(&mut self) -> bool {
        let cleared = self.catalog.namespaces.unswept();
        let victim = cleared.and_then(|id| self.catalog.evictor.victim(Scope::Namespace(id)));
        victim.inspect(|&slot| self.drop_object(slot, Absence::Removed)).is_some()
    }

    /// Evicts from namespaces that are over their quotas.
    pub(super) fn trim_step(&mut self) -> bool {
        if !self.leader.may_exceed_quota {
            return false;
        }
        let over = self.catalog.namespaces.iter().filter_map(|(id, namespace)| {
            namespace.quota.filter(|&quota| namespace.usage.used() > quota).map(|quota| (id, quota))
        });
        let mut budget = Budget::background();
        for (namespace, quota) in over.collect::<Vec<_>>() {
            self.shrink_namespace(namespace, quota, &mut budget);
        }
        self.leader.may_exceed_quota = budget.is_spent();
        self.leader.may_exceed_quota
    }

    /// Closes the namespaces that are unused, and has quotas looked at again: holds, pins and
    /// reservations may have kept one exceeded.
    pub(super) fn watch_namespaces(&mut self) {
        let unused = self.catalog.namespaces.iter().filter(|(_, namespace)| namespace.is_unused());
        for id in unused.map(|(id, _)| id).collect::<Vec<_>>() {
            self.decide(Record::NamespaceClosed(id));
        }
        self.leader.may_exceed_quota = true;
    }

    fn sweep(&mut self, slot: Slot) -> bool {
        let Some(object) = self.catalog.objects.get(slot) else { return false };
        if let Standing::Gone(why) = self.standing(slot) {
            self.drop_object(slot, why);
            return true;
        }
        let gone: Vec<_> =
            object.replicas.media().filter(|&at| !self.catalog.has_medium(at)).collect();
        gone.iter().for_each(|&medium| self.decide(Record::ReplicaDropped(slot, medium)));
        !gone.is_empty()
    }
}
