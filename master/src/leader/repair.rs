//! Repair and drain: stores pull replicas from one another, at a limited rate.

use std::collections::BTreeSet;
use std::time::Duration;

use super::context::{Context, TIMER_PERIOD, millis};
use super::extras::Extras;
use super::placement::{Placement, PlacementRequest, Site, Target};
use super::reclaim::{Budget, Reclaimer};
use super::routes::{data_extents, own_extents, route};
use super::surplus::ranked;
use super::tiering::Tiering;
use crate::catalog::record::{CopyJob, Record, Replica};
use crate::catalog::types::{CopyPath, MediumId, ReplicaId, StoreId};
use crate::catalog::{Availability, Object, footprint};
use crate::eviction::Slot;

/// The most slots that one step of a drain scans.
const STEP_SLOTS: usize = 16_384;

/// The objects that one step tries to move.
const STEP_OBJECTS: usize = 256;

/// Pulls in progress are limited in number, in bytes, and to 1/8 of the pool, because puts cannot
/// use the space that they reserve.
const MAX_PULLS: u64 = 2048;
const MAX_PULL_BYTES: u64 = 1 << 30;
const PULL_SHARE_DIVISOR: u64 = 8;

/// Hot objects are copied only while pulls are within 1/4 of those limits.
const SPARE_PULLS_DIVISOR: u64 = 4;

/// The least that an object counts against the rate limit, for the fixed cost of a copy.
const LEAST_COST_BYTES: u64 = 16 << 10;

/// The burst allowance of the rate limit.
const BURST: Duration = Duration::from_millis(100);

/// The pause between two scans, after which failed and blocked objects are tried again.
const PAUSE: Duration = Duration::from_millis(200);

/// For this many times `lost_after`, a store that is away is expected back, and repair evicts
/// nothing for its replicas. Otherwise a rolling restart of a full pool would evict a store's worth
/// of objects at each step. By default that is 1 minute after silence, and 10 after a stop.
const SILENT_PATIENCE: u32 = 6;
const STOPPED_PATIENCE: u32 = 60;

/// Meanwhile repair leaves 1/8 of each segment free, so that it makes no put evict either.
const SPARE_DIVISOR: u64 = 8;

#[derive(Default)]
struct Scan {
    next: Slot,
    resume_at: Duration,
}

impl Scan {
    fn end(&mut self, now: Duration) -> bool {
        *self = Self { next: 0, resume_at: now + PAUSE };
        false
    }

    /// Backs off while the scan finds only objects that it cannot move.
    fn go_on_if(&mut self, progressed: bool, now: Duration) -> bool {
        self.resume_at = if progressed { now } else { now + TIMER_PERIOD };
        progressed
    }
}

#[derive(Default)]
pub struct Repair {
    repair: Scan,
    drain: Scan,
    /// The rate limit: no pull starts before this time.
    next_pull_at: Duration,
}

/// The components through which repair places new replicas.
pub struct Movers<'a> {
    pub placement: &'a mut Placement,
    pub reclaimer: &'a mut Reclaimer,
    pub tiering: &'a Tiering,
    pub extras: &'a Extras,
}

impl Repair {
    /// Runs one bounded step of repair and one of drain. Returns whether either can go on at once.
    pub fn step(&mut self, cx: &mut Context, movers: &mut Movers) -> bool {
        self.repair_step(cx, movers) | self.drain_step(cx, movers)
    }

    /// Tries some of the objects that are short of replicas. True if it can go on at once.
    fn repair_step(&mut self, cx: &mut Context, movers: &mut Movers) -> bool {
        let now = cx.now;
        if now < self.repair.resume_at {
            return false;
        }
        let mut progressed = false;
        for _ in 0..STEP_OBJECTS {
            let Some(&slot) = cx.catalog.under_replicated().range(self.repair.next..).next() else {
                return self.repair.end(now);
            };
            if !self.may_pull(cx) {
                return false;
            }
            self.repair.next = slot + 1;
            progressed |= self.repair(cx, movers, slot);
        }
        self.repair.go_on_if(progressed, now)
    }

    /// Tries some of the objects on stores that are draining or away. True if it can go on at once.
    fn drain_step(&mut self, cx: &mut Context, movers: &mut Movers) -> bool {
        let now = cx.now;
        if now < self.drain.resume_at {
            return false;
        }
        let draining = cx.catalog.stores().values().filter(|store| {
            store.draining && cx.catalog.usages(store).any(|usage| usage.entries > 0)
        });
        let media =
            draining.flat_map(|it| it.registration.segments.iter().chain(&it.registration.disks));
        let media: BTreeSet<MediumId> = media.copied().collect();
        let any_away = cx.stats.away.repairable(cx.catalog) > 0;
        let (mut tried, mut progressed) = (0, false);
        for slot in (self.drain.next..).take(STEP_SLOTS) {
            if media.is_empty() && !any_away || slot >= cx.catalog.objects().end() {
                return self.drain.end(now);
            }
            let needs_moving = |object: &Object| {
                object.replicas.media().any(|at| media.contains(&at))
                    || away_media(cx, object).next().is_some()
                        && cx.catalog.live_in_memory(object).next().is_some()
            };
            if cx.catalog.objects().get(slot).is_some_and(needs_moving) {
                if !self.may_pull(cx) {
                    return false;
                }
                if tried == STEP_OBJECTS {
                    break;
                }
                tried += 1;
                progressed |= self.repair(cx, movers, slot);
            }
            self.drain.next = slot + 1;
        }
        self.drain.go_on_if(progressed || tried == 0, now)
    }

    /// Takes an object one step towards having all its replicas on stores that stay. True if it did.
    ///
    /// An object that is only on a disk needs none in memory, unless that disk is to leave.
    pub fn repair(&mut self, cx: &mut Context, movers: &mut Movers, slot: Slot) -> bool {
        let (object, availability) = (cx.catalog.object(slot), cx.availability(slot));
        if !availability.is_readable() || cx.catalog.is_being_copied(object) {
            return false;
        }
        let leaving: Vec<MediumId> =
            object.replicas.media().filter(|&at| is_leaving(cx, at)).collect();
        if availability == Availability::OnDisk {
            return !leaving.is_empty()
                && movers.tiering.promote_into_free_space(cx, movers.reclaimer, slot);
        }
        let (staying, sites): (Vec<MediumId>, Vec<Site>) =
            ranked(cx, object).into_iter().filter(|(at, _)| !leaving.contains(at)).unzip();
        let wanted = usize::from(object.wanted);
        if sites.len() < wanted {
            let expected = away_media(cx, object).filter(|&at| is_expected_back(cx, at)).count();
            let evicts = sites.len() + expected < wanted;
            let before = (cx.stats.counters.evictions, cx.stats.counters.evicted_bytes);
            let pulls = self.may_pull(cx) && self.pull(cx, movers, slot, &sites, evicts).is_some();
            if !leaving.is_empty() {
                let counters = &mut cx.stats.counters;
                counters.drain_dropped_objects += counters.evictions - before.0;
                counters.drain_dropped_bytes += counters.evicted_bytes - before.1;
            }
            return pulls;
        }
        // There is one too many if a store returned while its replica was being made again.
        // A hot object keeps all that it has until it cools.
        let kept = if movers.extras.contains(slot) { staying.len() } else { wanted.max(1) };
        let mut unneeded: Vec<_> = staying.into_iter().skip(kept).collect();
        // A silent store may be dead, so its replica is no reason to give up another.
        if sites.iter().filter(|site| !cx.is_silent(site.store)).count() >= wanted {
            unneeded.extend(leaving.into_iter().chain(away_media(cx, object)));
        }
        unneeded.iter().for_each(|&medium| cx.decide(Record::ReplicaDropped(slot, medium)));
        !unneeded.is_empty()
    }

    /// Orders one more replica beside those at `sites`. If it `evicts`, it does so as a put would.
    fn pull(
        &mut self,
        cx: &mut Context,
        movers: &mut Movers,
        slot: Slot,
        sites: &[Site],
        evicts: bool,
    ) -> Option<()> {
        let (size, source) = (cx.catalog.object(slot).size, choose_source(cx, slot)?);
        let team = cx.catalog.team_of(cx.catalog.object(slot));
        let to = movers.placement.choose(
            cx,
            &PlacementRequest::for_repair(size).in_team(team),
            sites,
        )?;
        let fits = if evicts {
            movers.reclaimer.free_memory(cx, to.medium, size, &mut Budget::default())
        } else {
            let (space, bytes) = (&cx.catalog.segments()[&to.medium].space, footprint(size));
            space.fits(bytes) && space.free() - bytes >= space.capacity() / SPARE_DIVISOR
        };
        fits.then_some(())?;
        self.order_pull(cx, slot, &source, &to).map(drop)
    }

    /// Orders a copy into a segment that has room for it, and counts it against the rate limit.
    /// Returns the id of the coming replica.
    pub fn order_pull(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        source: &Replica,
        to: &Target,
    ) -> Option<ReplicaId> {
        // It may just have been evicted along with a sibling.
        let size = cx.catalog.owner(slot, source.id())?.size;
        let (route, from) = (route(cx, source.medium)?, data_extents(source, size));
        let target = cx.catalog.take(cx.term, to.medium, size);
        let replica = target.id();
        let path = CopyPath::Pull { route, from, to: own_extents(cx.catalog, &target, size) };
        cx.start_copy(to.site.store, CopyJob { slot, size, source: source.id(), target, path });

        let rate = cx.settings.repair_bytes_per_second.max(1);
        let cost = Duration::from_secs_f64(size.max(LEAST_COST_BYTES) as f64 / rate as f64);
        self.next_pull_at = self.next_pull_at.max(cx.now.saturating_sub(BURST)) + cost;
        Some(replica)
    }

    /// Whether a copy that matters less than repair may start. Ask after [`Self::step`].
    pub fn has_spare_capacity(&self, cx: &Context) -> bool {
        self.is_within_limits(cx, SPARE_PULLS_DIVISOR)
    }

    fn may_pull(&self, cx: &Context) -> bool {
        self.is_within_limits(cx, 1)
    }

    fn is_within_limits(&self, cx: &Context, divisor: u64) -> bool {
        let most_bytes = MAX_PULL_BYTES.min(cx.catalog.memory_bytes() / PULL_SHARE_DIVISOR);
        self.next_pull_at <= cx.now
            && cx.catalog.pulls().copies < MAX_PULLS / divisor
            && cx.catalog.pulls().bytes <= most_bytes / divisor
    }
}

/// A random replica in the memory of a store that is not silent.
pub fn choose_source(cx: &mut Context, slot: Slot) -> Option<Replica> {
    let live = cx.catalog.live_in_memory(cx.catalog.object(slot));
    let heard = live.filter(|it| !cx.is_silent(store_of(cx, it)));
    let sources: Vec<Replica> = heard.map(|replica| replica.into_owned()).collect();
    cx.rng.choice(sources)
}

fn away_media(cx: &Context, object: &Object) -> impl Iterator<Item = MediumId> {
    object.replicas.media().filter(|at| cx.catalog.away_segments().contains_key(at))
}

fn is_expected_back(cx: &Context, away: MediumId) -> bool {
    let store = &cx.catalog.away_stores()[&cx.catalog.away_segments()[&away].store];
    let patience = if store.stopped { STOPPED_PATIENCE } else { SILENT_PATIENCE };
    cx.unix_ms.saturating_sub(store.since.get())
        < millis(cx.settings.lost_after.saturating_mul(patience))
}

fn is_leaving(cx: &Context, medium: MediumId) -> bool {
    let in_memory = cx.catalog.segments().get(&medium).map(|segment| segment.store);
    let store = in_memory.or_else(|| cx.catalog.disks().get(&medium).map(|disk| disk.store));
    store.and_then(|id| cx.catalog.stores().get(&id)).is_some_and(|store| store.draining)
}

fn store_of(cx: &Context, in_memory: &Replica) -> StoreId {
    cx.catalog.segments()[&in_memory.medium].store
}
