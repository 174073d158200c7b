//! The placement policy.
//!
//! In order of priority, it prefers a segment that clients can reach, the widest spread over
//! failure domains, no eviction of soft pins, no eviction at all, the writer's own host, and the
//! NUMA node of its GPU. Then it chooses by free space and load or, in a full pool, takes the
//! segment with the coldest victim.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kvmesh_protocol as protocol;
use smallvec::SmallVec;

use super::targets::{HostId, Site, Target, Targets, list_targets, name_hash};
use crate::catalog::types::{MediumId, Pin, StoreId};
use crate::catalog::{Segment, footprint};
use crate::eviction::Scope;
use crate::leader::context::Context;

/// How long a store that joined a full pool gets only a share of the writes.
const RAMP_LASTS: Duration = Duration::from_secs(60);

/// In a pool with more segments than this, placement first tries a random sample: [`SAMPLES`] each
/// of all segments, of those with free space, and of those near the writer.
const SEARCHED_IN_FULL: usize = 16;
const SAMPLES: usize = 4;

/// The most stores that one put may ask to avoid.
const MAX_AVOIDED: usize = 256;

/// A [`Run`] is at most this many objects, this many bytes, and 1/16 of a segment.
const RUN_OBJECTS: usize = 64;
const RUN_BYTES: u64 = 256 << 20;
const RUN_DIVISOR: u64 = 16;

/// A writer may evict near itself although another segment has colder objects, until that segment
/// has been passed over for 1/32 of its capacity.
const PASSED_OVER_DIVISOR: u64 = 32;

/// A segment with this much being written to it is half as likely to get more.
const HEAVY_LOAD_BYTES: f64 = (64 << 20) as f64;

type Candidates = SmallVec<[Target; SEARCHED_IN_FULL]>;

/// What one object needs from placement.
pub struct PlacementRequest<'a> {
    bytes: u64,
    /// Roughly the bytes that will follow this choice.
    run_bytes: u64,
    /// The writer's host or store. Repair has none.
    near: Option<&'a str>,
    /// The NUMA node of the writer's GPU. It counts on other hosts too: in a fleet of like hosts,
    /// the GPU's rail ends on that node there.
    node: Option<u32>,
    avoid: &'a [protocol::StoreId],
    /// Only stores that are dedicated to this team will do, or with `None` only shared ones.
    team: Option<Arc<str>>,
}

impl<'a> PlacementRequest<'a> {
    pub fn for_put(
        size: u64,
        coming: usize,
        near: &'a str,
        avoid: &'a [protocol::StoreId],
    ) -> Self {
        let bytes = footprint(size);
        let run_bytes = bytes.saturating_mul(coming.min(RUN_OBJECTS) as u64).min(RUN_BYTES);
        let avoid = &avoid[..avoid.len().min(MAX_AVOIDED)];
        Self {
            bytes,
            run_bytes: run_bytes.max(bytes),
            near: Some(near),
            node: None,
            avoid,
            team: None,
        }
    }

    pub fn on_node(self, node: Option<u32>) -> Self {
        Self { node, ..self }
    }

    pub fn for_repair(size: u64) -> Self {
        let bytes = footprint(size);
        Self { bytes, run_bytes: bytes, near: None, node: None, avoid: &[], team: None }
    }

    pub fn in_team(self, team: Option<Arc<str>>) -> Self {
        Self { team, ..self }
    }
}

/// The segments chosen for several consecutive objects of a put. A prompt that stays together is
/// read over one connection, and is evicted from its end.
pub struct Run {
    /// Each with whether it already needed eviction when it was chosen.
    media: SmallVec<[(MediumId, bool); 4]>,
    objects_left: usize,
    bytes_left: u64,
}

impl Run {
    pub fn media(&self) -> impl Iterator<Item = MediumId> {
        self.media.iter().map(|&(medium, _)| medium)
    }
}

/// Keeps only the `wanted` candidates, if there are any. Returns whether there were.
fn prefer(candidates: &mut Candidates, wanted: impl Fn(&Target) -> bool) -> bool {
    let any = candidates.iter().any(&wanted);
    if any {
        candidates.retain(|target| wanted(target));
    }
    any
}

fn keeps_soft_pins(segment: &Segment, bytes: u64) -> bool {
    segment.max_free() - segment.usage.soft >= bytes
}

#[derive(Default)]
pub struct Placement {
    /// The cached targets, by team.
    targets: BTreeMap<Option<Arc<str>>, Arc<Targets>>,
    /// The catalog's topology and the liveness generation that they are valid for.
    targets_key: (u64, u64),
    ramping_until: BTreeMap<StoreId, Duration>,
    /// The bytes written elsewhere while a segment had the coldest objects.
    passed_over_bytes: BTreeMap<MediumId, u64>,
}

impl Placement {
    /// Call it periodically: free space, and verdicts that depend on time, change without notice.
    pub fn refresh(&mut self, cx: &Context) {
        self.targets.clear();
        self.ramping_until.retain(|_, until| cx.now < *until);
        self.passed_over_bytes.retain(|medium, _| cx.catalog.segments().contains_key(medium));
    }

    /// Call it before a store is added. One that joins a full pool is ramped up gradually.
    pub fn on_joining(&mut self, cx: &Context, store: StoreId) {
        let free: u64 = cx.catalog.segments().values().map(|segment| segment.space.free()).sum();
        if free < cx.catalog.memory_bytes() / 8 {
            self.ramping_until.insert(store, cx.now + RAMP_LASTS);
        }
    }

    fn is_ramping(&self, cx: &Context, store: StoreId) -> bool {
        self.ramping_until.get(&store).is_some_and(|&until| cx.now < until)
    }

    fn targets(&mut self, cx: &Context, team: &Option<Arc<str>>) -> Arc<Targets> {
        let key = (cx.catalog.topology(), cx.liveness.generation());
        if std::mem::replace(&mut self.targets_key, key) != key {
            self.targets.clear();
        }
        let list = || Arc::new(list_targets(cx, team.as_deref()));
        Arc::clone(self.targets.entry(team.clone()).or_insert_with(list))
    }

    /// Continues `run` for one more object, or starts a new one. Returns false if the object has no
    /// place. It evicts nothing.
    pub fn plan(
        &mut self,
        cx: &mut Context,
        run: &mut Option<Run>,
        request: &PlacementRequest,
        replicas: u8,
    ) -> bool {
        let goes_on = |run: &Run| {
            let suits = |&(medium, evicts): &(MediumId, bool)| {
                let segment = &cx.catalog.segments()[&medium];
                segment.space.fits_without_eviction(request.bytes)
                    || evicts && keeps_soft_pins(segment, request.bytes)
            };
            run.objects_left > 0 && run.bytes_left >= request.bytes && run.media.iter().all(suits)
        };
        if !run.as_ref().is_some_and(goes_on) {
            *run = self.start_run(cx, request, replicas);
        }
        let Some(run) = run else { return false };
        run.objects_left -= 1;
        run.bytes_left = run.bytes_left.saturating_sub(request.bytes);
        true
    }

    fn start_run(
        &mut self,
        cx: &mut Context,
        request: &PlacementRequest,
        replicas: u8,
    ) -> Option<Run> {
        let mut run =
            Run { media: SmallVec::new(), objects_left: RUN_OBJECTS, bytes_left: RUN_BYTES };
        let mut taken = SmallVec::<[Site; 4]>::new();
        for _ in 0..replicas {
            let target = self.choose(cx, request, &taken)?;
            let space = &segment_of(cx, &target).space;
            run.media.push((target.medium, !space.fits_without_eviction(request.bytes)));
            run.bytes_left = run.bytes_left.min(space.capacity() / RUN_DIVISOR);
            taken.push(target.site);
        }
        Some(run)
    }

    /// A segment that can make room for one more replica, beside those at `taken`.
    pub fn choose(
        &mut self,
        cx: &mut Context,
        request: &PlacementRequest,
        taken: &[Site],
    ) -> Option<Target> {
        let targets = self.targets(cx, &request.team);
        let near = request.near.filter(|_| taken.is_empty()).map(name_hash);
        let is_new = |target: &Target| taken.iter().all(|site| site.store != target.site.store);
        let trusted = |target: &Target| {
            !target.reported && !request.avoid.contains(&target.site.store.into())
        };

        let mut candidates = sample(cx, &targets, near);
        candidates.retain(|target| {
            is_new(target)
                && trusted(target)
                && keeps_soft_pins(segment_of(cx, target), request.bytes)
                && targets.spreads_fully(&target.site, taken)
        });
        if candidates.is_empty() {
            candidates.extend(targets.all.iter().copied().filter(is_new));
            // Reservations end soon, so waiting for them beats trying a store that was reported
            // unreachable. But it is only a preference: one cut-off client must not close the only
            // usable store to all.
            prefer(&mut candidates, |target| {
                let segment = segment_of(cx, target);
                trusted(target) && segment.max_free() + segment.usage.reserved >= request.bytes
            });
            candidates.retain(|target| segment_of(cx, target).max_free() >= request.bytes);
            let least = candidates.iter().map(|target| target.site.overlap(taken)).min()?;
            candidates.retain(|target| target.site.overlap(taken) == least);
            prefer(&mut candidates, |target| {
                keeps_soft_pins(segment_of(cx, target), request.bytes)
            });
        }
        self.pick(cx, candidates, request, near)
    }

    /// A random segment of `team`'s that `suits` and that clients can reach, on one host or else on any.
    pub fn choose_any(
        &mut self,
        cx: &mut Context,
        team: &Option<Arc<str>>,
        on: Option<HostId>,
        suits: impl Fn(&Context, &Target) -> bool,
    ) -> Option<Target> {
        let targets = self.targets(cx, team);
        let mut candidates = match on {
            Some(HostId(name)) => Candidates::from_slice(targets.by_name.get(&name)?),
            None if targets.all.len() > SEARCHED_IN_FULL => sample(cx, &targets, None),
            None => Candidates::from_slice(&targets.all),
        };
        candidates.retain(|target| !target.reported && suits(cx, target));
        cx.rng.choice(candidates)
    }

    fn pick(
        &mut self,
        cx: &mut Context,
        mut candidates: Candidates,
        request: &PlacementRequest,
        near: Option<u64>,
    ) -> Option<Target> {
        // An empty store in a full pool gets only about twice its share. Otherwise its network link
        // would carry all the writes, and then all the reads.
        let stores = candidates.chunk_by(|a, b| a.site.store == b.site.store && a.node != b.node);
        let avoids_ramping = request.near.is_some() && cx.rng.usize(..=stores.count()) >= 2;
        let is_roomy =
            |target: &Target| segment_of(cx, target).space.fits_without_eviction(request.bytes);
        if avoids_ramping {
            prefer(&mut candidates, |target| {
                !(self.is_ramping(cx, target.site.store) && is_roomy(target))
            });
        }
        let has_room = prefer(&mut candidates, is_roomy);
        // A segment that is bound to no node is not held to be on the wrong one.
        let nearness = |target: &Target| {
            let on_host = near.is_some_and(|name| target.names.contains(&name));
            (on_host, request.node.is_some_and(|node| target.node.is_none_or(|it| it == node)))
        };
        let nearest = candidates.iter().map(nearness).max().filter(|it| *it != (false, false));
        let is_near = |target: &Target| Some(nearness(target)) == nearest;
        if !has_room {
            return self.pick_by_victim(cx, &candidates, request, is_near);
        }
        prefer(&mut candidates, is_near);
        let weight = |target: &Target| {
            let Segment { space, usage, .. } = segment_of(cx, target);
            (space.capacity() / 2 + space.free()) as f64
                / (1.0 + usage.reserved as f64 / HEAVY_LOAD_BYTES)
        };
        let weights: SmallVec<[f64; SEARCHED_IN_FULL]> = candidates.iter().map(weight).collect();
        candidates.get(cx.weighted_choice(&weights)).copied()
    }

    /// Chooses where to evict. It approximates one eviction order for the whole pool, while keeping
    /// writes on the writer's host and node where that costs little.
    fn pick_by_victim(
        &mut self,
        cx: &mut Context,
        candidates: &[Target],
        request: &PlacementRequest,
        is_near: impl Fn(&Target) -> bool,
    ) -> Option<Target> {
        if let [only] = candidates {
            return Some(*only);
        }
        let ranked: SmallVec<[_; SEARCHED_IN_FULL]> = candidates
            .iter()
            .map(|target| (eviction_cost(cx, target, request.bytes), target))
            .collect();
        let &(least, coldest) = ranked.iter().min_by_key(|(cost, _)| *cost)?;
        let local = ranked.iter().filter(|(_, target)| is_near(target));
        let Some(&(local_cost, best_local)) = local.min_by_key(|(cost, _)| *cost) else {
            return Some(*coldest);
        };
        for (_, level) in ranked.iter().filter(|(other, _)| *other >= local_cost) {
            self.passed_over_bytes.remove(&level.medium);
        }
        if least == local_cost {
            return Some(*best_local);
        }
        let allowance = segment_of(cx, coldest).space.capacity() / PASSED_OVER_DIVISOR;
        let passed_over = self.passed_over_bytes.entry(coldest.medium).or_default();
        *passed_over = passed_over.saturating_add(request.run_bytes);
        Some(if *passed_over <= allowance && local_cost < u64::MAX {
            *best_local
        } else {
            *coldest
        })
    }
}

/// The rank of the segment's next victim in the eviction order. Less is better.
fn eviction_cost(cx: &mut Context, target: &Target, bytes: u64) -> u64 {
    let victim = cx.catalog.evictor().victim(Scope::Medium(target.medium.get()));
    match victim.filter(|&slot| cx.catalog.object(slot).pin == Pin::None) {
        Some(slot) => cx.catalog.evictor().rank(slot),
        None if segment_of(cx, target).space.fits(bytes) => 0,
        None => u64::MAX,
    }
}

fn segment_of<'a>(cx: &'a Context, target: &Target) -> &'a Segment {
    &cx.catalog.segments()[&target.medium]
}

/// A few random candidates. Empty in a pool that is small enough to search in full.
fn sample(cx: &mut Context, targets: &Targets, near: Option<u64>) -> Candidates {
    let mut candidates = Candidates::new();
    if targets.all.len() > SEARCHED_IN_FULL {
        let nearby = near.and_then(|name| targets.by_name.get(&name));
        for kind in [&targets.all, &targets.roomy].into_iter().chain(nearby) {
            candidates.extend((0..SAMPLES).filter_map(|_| cx.rng.choice(kind).copied()));
        }
        // Chance alone would often miss the writer's node, or the one that still has room.
        let bound = nearby.into_iter().flatten().take(SEARCHED_IN_FULL);
        candidates.extend(bound.filter(|target| target.node.is_some()).copied());
    }
    candidates
}
