//! Garbage collection, in bounded steps: expired objects, cleared namespaces, replicas on lost
//! stores, and namespaces over their quota.
//!
//! The remaining work can be read from the catalog, so a new leader simply carries on. Each step
//! returns whether there is more.

use super::context::Context;
use super::prefix_quota::PrefixQuota;
use super::reclaim::{Budget, Reclaimer};
use crate::catalog::Availability;
use crate::catalog::record::Record;
use crate::catalog::types::Absence;
use crate::eviction::Slot;

/// The most objects that one step changes.
const STEP_OBJECTS: usize = 2048;
/// The most slots that one step scans.
const STEP_SLOTS: usize = 16_384;

#[derive(Default)]
pub struct Gc {
    /// Where the scan for garbage continues.
    cursor: Slot,
    may_exceed_quota: bool,
}

impl Gc {
    /// Runs one step of each kind.
    pub fn step(&mut self, cx: &mut Context, reclaimer: &mut Reclaimer) -> bool {
        expire_step(cx, reclaimer)
            | self.collect_step(cx, reclaimer)
            | self.trim_step(cx, reclaimer)
    }

    /// Starts enforcing a quota that was just set.
    pub fn on_quota_set(&mut self, cx: &mut Context, reclaimer: &mut Reclaimer) {
        self.may_exceed_quota = true;
        self.trim_step(cx, reclaimer);
    }

    /// Drops the objects of cleared namespaces, and the replicas on media that are gone.
    pub fn collect_step(&mut self, cx: &mut Context, reclaimer: &mut Reclaimer) -> bool {
        let mut changed = 0;
        while changed < STEP_OBJECTS && reclaimer.drop_one_cleared(cx) {
            changed += 1;
        }
        for _ in 0..STEP_SLOTS {
            if cx.catalog.orphans() == 0 && cx.catalog.namespaces().next_to_collect().is_none() {
                return false;
            }
            if changed >= STEP_OBJECTS {
                break;
            }
            let slot = self.cursor % cx.catalog.objects().end();
            self.cursor = slot + 1;
            changed += usize::from(collect(cx, reclaimer, slot));
        }
        true
    }

    /// Evicts from namespaces and prefixes that are over their quotas.
    fn trim_step(&mut self, cx: &mut Context, reclaimer: &mut Reclaimer) -> bool {
        if !self.may_exceed_quota {
            return false;
        }
        let over = cx.catalog.namespaces().iter().filter_map(|(id, namespace)| {
            namespace.quota.filter(|&quota| namespace.usage.used() > quota).map(|quota| (id, quota))
        });
        let mut budget = Budget::background();
        for (namespace, quota) in over.collect::<Vec<_>>() {
            reclaimer.shrink_namespace(cx, namespace, quota, &mut budget);
        }
        let limited = cx
            .catalog
            .prefixes()
            .iter()
            .filter_map(|(prefix, it)| Some((prefix.clone(), it.quota?)));
        for (prefix, quota) in limited.collect::<Vec<_>>() {
            PrefixQuota::new(cx, &prefix, quota).shrink(cx, reclaimer, quota, &mut budget);
        }
        self.may_exceed_quota = budget.is_spent();
        self.may_exceed_quota
    }

    /// Closes unused namespaces, and schedules another check of quotas: holds, pins or reservations
    /// may have kept one exceeded.
    pub fn review_namespaces(&mut self, cx: &mut Context) {
        let unused = cx.catalog.namespaces().iter().filter(|(_, namespace)| namespace.is_unused());
        for id in unused.map(|(id, _)| id).collect::<Vec<_>>() {
            cx.decide(Record::NamespaceClosed(id));
        }
        self.may_exceed_quota = true;
    }
}

fn expire_step(cx: &mut Context, reclaimer: &mut Reclaimer) -> bool {
    for _ in 0..STEP_OBJECTS {
        match cx.catalog.next_expiry() {
            Some((at, slot)) if at.get() <= cx.unix_ms => {
                reclaimer.drop_object(cx, slot, Absence::Expired);
            }
            _ => return false,
        }
    }
    true
}

/// Drops what is garbage in one slot. Returns whether anything was.
fn collect(cx: &mut Context, reclaimer: &mut Reclaimer, slot: Slot) -> bool {
    let Some(object) = cx.catalog.objects().get(slot) else { return false };
    if let Availability::Gone(why) = cx.availability(slot) {
        reclaimer.drop_object(cx, slot, why);
        return true;
    }
    let gone = object.replicas.media().filter(|&at| !cx.catalog.remembers_medium(at));
    let gone: Vec<_> = gone.collect();
    gone.iter().for_each(|&medium| cx.decide(Record::ReplicaDropped(slot, medium)));
    !gone.is_empty()
}
