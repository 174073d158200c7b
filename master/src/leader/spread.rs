//! Extra replicas for objects that many hosts keep reading.
//!
//! They are ordered as repair orders its own, so they are as safe against a removal or replacement
//! in mid-copy, and the log needs no record for them.

use std::collections::VecDeque;

use kvmesh_protocol::Confirm;
use kvmesh_protocol::limits::MAX_KEYS_PER_CALL;

use super::context::Context;
use super::extras::Extras;
use super::heat::Heat;
use super::placement::{HostId, Placement, Site, Target};
use super::reclaim::{Budget, Reclaimer};
use super::repair::{Repair, choose_source};
use super::surplus::site_of;
use crate::catalog::types::{Pin, ReplicaId};
use crate::catalog::{Availability, ClusterVersion, footprint};
use crate::eviction::Slot;

/// Every answer about an object lists all its replicas, so their number is kept small.
const MAX_REPLICAS: usize = 8;

/// The most hot reads that wait to be looked at. Later ones are dropped, since they will recur.
const MAX_WAITING: usize = 4096;
const STEP_READS: usize = 512;

/// A replica that may displace nothing leaves 1/8 of its segment free.
const SPARE_DIVISOR: u64 = 8;

/// A read of a hot object.
struct HotRead {
    slot: Slot,
    /// While this exists, the slot has the object that was read.
    replica: ReplicaId,
    host: HostId,
}

#[derive(Default)]
pub struct Spread {
    heat: Heat,
    waiting: VecDeque<HotRead>,
    pub extras: Extras,
}

impl Spread {
    /// Counts the reads that a host confirms. Lookups do not count, because they move no bytes.
    pub fn note_reads(&mut self, cx: &Context, host: HostId, confirm: &Confirm) {
        // Until the version has risen, release 0.1.0 may lead again, and would keep the replicas.
        if confirm.cluster != cx.cluster || cx.catalog.version() == ClusterVersion::FIRST {
            return;
        }
        let reader = self.heat.reader(host);
        for &(slot, replica) in confirm.replicas.iter().take(MAX_KEYS_PER_CALL) {
            if self.heat.note_read(slot, reader) && self.waiting.len() < MAX_WAITING {
                self.waiting.push_back(HotRead { slot, replica: replica.into(), host });
            }
        }
    }

    /// Lets heat fade, and runs one bounded step of taking replicas away.
    pub fn cool_step(&mut self, cx: &mut Context) {
        self.heat.age(cx.now, cx.stats.counters.put_bytes, cx.catalog.memory_bytes());
        self.extras.scan_step(cx);
        self.extras.review_step(cx, &self.heat);
    }

    /// Runs one bounded step of adding replicas, with what `repair` has left of its limits.
    pub fn grow_step(
        &mut self,
        cx: &mut Context,
        repair: &mut Repair,
        placement: &mut Placement,
        reclaimer: &mut Reclaimer,
    ) {
        let mut budget = Budget::background();
        for _ in 0..STEP_READS {
            if budget.is_spent() || !repair.has_spare_capacity(cx) {
                return;
            }
            let Some(read) = self.waiting.pop_front() else { return };
            let Some(to) = self.choose_target(cx, placement, &read) else { continue };
            let Some(source) = choose_source(cx, read.slot) else { continue };
            let size = cx.catalog.object(read.slot).size;
            if reclaimer.free_memory(cx, to.medium, size, &mut budget)
                && let Some(replica) = repair.order_pull(cx, read.slot, &source, &to)
            {
                self.extras.on_ordered(read.slot, replica, footprint(size));
            }
        }
    }

    /// Where one more replica would serve a read better, if anywhere.
    fn choose_target(
        &self,
        cx: &mut Context,
        placement: &mut Placement,
        &HotRead { slot, replica, host }: &HotRead,
    ) -> Option<Target> {
        let (object, hosts) = (cx.catalog.owner(slot, replica)?, self.heat.hosts_reading(slot)?);
        // The replicas of a hard pin cannot be evicted, so they could get a put refused.
        if object.pin == Pin::Hard
            || cx.availability(slot) != Availability::InMemory
            || cx.catalog.is_being_copied(object)
            || !self.extras.has_room_for(slot)
        {
            return None;
        }
        let sites: Vec<Site> =
            cx.catalog.live_in_memory(object).map(|it| site_of(cx, &it)).collect();
        let is_local = sites.iter().any(|site| site.host() == host);
        if is_local || !(object.wanted.into()..MAX_REPLICAS).contains(&sites.len()) {
            return None;
        }
        let (bytes, team) = (footprint(object.size), cx.catalog.team_of(object));
        let may_displace = self.extras.may_displace(cx.catalog, bytes);
        let suits = |cx: &Context, target: &Target| {
            let segment = &cx.catalog.segments()[&target.medium];
            let (space, needed) = (&segment.space, |spare: u64| bytes.saturating_add(spare));
            let is_roomy = space.fits_without_eviction(bytes)
                && space.free() >= needed(space.capacity() / SPARE_DIVISOR);
            // Readers hold hot objects, so half of the segment must stay open to puts.
            let is_open = segment.max_free() - segment.usage.soft >= needed(space.capacity() / 2);
            let is_new = sites.iter().all(|site| site.host() != target.site.host());
            is_new && is_open && (is_roomy || may_displace)
        };
        // Away from the readers, more replicas than readers would use no more links.
        placement.choose_any(cx, &team, Some(host), suits).or_else(|| {
            (sites.len() < hosts).then(|| placement.choose_any(cx, &team, None, suits))?
        })
    }
}
