//! Which segment gets a replica.
//!
//! In order of weight: one that callers can reach, the widest spread, one that keeps its soft pins,
//! one that needs no eviction, the writer's own host, and then free space and load or, in a full
//! pool, the coldest victim.

use kvmesh_protocol::{Pin, StoreId};
use smallvec::SmallVec;

use super::targets::{Site, Target, Targets, name};
use crate::catalog::record::MediumId;
use crate::catalog::{Segment, footprint, shelf};
use crate::eviction::Scope;
use crate::state::State;

/// Beyond this many segments, a choice first looks at a few random ones of each kind.
const SEARCHED_IN_FULL: usize = 16;
const SAMPLES: usize = 4;

/// The most stores that one put may shun.
const MAX_AVOIDED: usize = 256;

/// A run is at most this many objects, this many bytes, and this fraction (one in so many) of a
/// segment.
const RUN_OBJECTS: usize = 64;
const RUN_BYTES: u64 = 256 << 20;
const RUN_DIVISOR: u64 = 16;

/// Writers may evict at home, although a store elsewhere has colder objects, until that store has
/// been passed over for this fraction (one in so many) of its memory.
const PATIENCE_DIVISOR: u64 = 32;

/// A segment with this much being written to it is half as likely to get more.
const HEAVY_LOAD_BYTES: f64 = (64 << 20) as f64;

type Field = SmallVec<[Target; SEARCHED_IN_FULL]>;

/// What one object asks of its segments.
pub struct Wish<'a> {
    bytes: u64,
    /// Roughly the bytes that will follow this choice.
    run_bytes: u64,
    /// The writer's host or store. Repair has none.
    near: Option<&'a str>,
    avoid: &'a [StoreId],
}

impl<'a> Wish<'a> {
    pub fn for_put(size: u64, coming: usize, near: &'a str, avoid: &'a [StoreId]) -> Self {
        let bytes = footprint(size);
        let run_bytes = bytes.saturating_mul(coming.min(RUN_OBJECTS) as u64).min(RUN_BYTES);
        let avoid = &avoid[..avoid.len().min(MAX_AVOIDED)];
        Self { bytes, run_bytes: run_bytes.max(bytes), near: Some(near), avoid }
    }

    pub fn for_repair(size: u64) -> Self {
        Self { bytes: footprint(size), run_bytes: footprint(size), near: None, avoid: &[] }
    }
}

/// Segments that take several objects in a row. A prompt that stays together is read over one
/// connection, and is evicted from its end.
pub struct Run {
    /// Each with whether it was chosen although it had to evict.
    media: SmallVec<[(MediumId, bool); 4]>,
    objects_left: usize,
    bytes_left: u64,
}

impl Run {
    pub fn media(&self) -> impl Iterator<Item = MediumId> {
        self.media.iter().map(|&(medium, _)| medium)
    }
}

/// Narrows the field, unless that would empty it.
fn prefer(field: &mut Field, wanted: impl Fn(&Target) -> bool) -> bool {
    let any = field.iter().any(&wanted);
    if any {
        field.retain(|target| wanted(target));
    }
    any
}

fn keeps_soft_pins(segment: &Segment, bytes: u64) -> bool {
    segment.attainable() - segment.usage.soft >= bytes
}

impl State {
    /// Leaves in `run` the segments for one object, or returns false. It evicts nothing.
    pub(super) fn plan(&mut self, run: &mut Option<Run>, wish: &Wish, replicas: u8) -> bool {
        let goes_on = |run: &Run| {
            let suits = |&(medium, evicts): &(MediumId, bool)| {
                let segment = &self.catalog.segments[&medium];
                segment.space.is_roomy_for(wish.bytes)
                    || evicts && keeps_soft_pins(segment, wish.bytes)
            };
            run.objects_left > 0 && run.bytes_left >= wish.bytes && run.media.iter().all(suits)
        };
        if !run.as_ref().is_some_and(goes_on) {
            *run = self.start_run(wish, replicas);
        }
        let Some(run) = run else { return false };
        run.objects_left -= 1;
        run.bytes_left = run.bytes_left.saturating_sub(wish.bytes);
        true
    }

    fn start_run(&mut self, wish: &Wish, replicas: u8) -> Option<Run> {
        let mut run =
            Run { media: SmallVec::new(), objects_left: RUN_OBJECTS, bytes_left: RUN_BYTES };
        let mut taken = SmallVec::<[Site; 4]>::new();
        for _ in 0..replicas {
            let target = self.choose(wish, &taken)?;
            let space = &self.segment(&target).space;
            run.media.push((target.medium, !space.is_roomy_for(wish.bytes)));
            run.bytes_left = run.bytes_left.min(space.capacity() / RUN_DIVISOR);
            taken.push(target.site);
        }
        Some(run)
    }

    /// A segment that can make room for one more replica, beside those at `taken`.
    pub(super) fn choose(&mut self, wish: &Wish, taken: &[Site]) -> Option<Target> {
        let targets = self.targets();
        let near = wish.near.filter(|_| taken.is_empty()).map(name);
        let is_new = |target: &Target| taken.iter().all(|site| site.store != target.site.store);
        let trusted = |target: &Target| !target.doubted && !wish.avoid.contains(&target.site.store);

        let mut field = self.sample(&targets, near);
        field.retain(|target| {
            is_new(target)
                && trusted(target)
                && keeps_soft_pins(self.segment(target), wish.bytes)
                && targets.spreads_fully(&target.site, taken)
        });
        if field.is_empty() {
            field.extend(targets.all.iter().copied().filter(is_new));
            // Reservations end soon, so it is better to wait for them than to try a doubtful store.
            // But one caller that is cut off must not close the only usable store to everybody.
            prefer(&mut field, |target| {
                let segment = self.segment(target);
                trusted(target) && segment.attainable() + segment.usage.reserved >= wish.bytes
            });
            field.retain(|target| self.segment(target).attainable() >= wish.bytes);
            let least = field.iter().map(|target| target.site.closeness(taken)).min()?;
            field.retain(|target| target.site.closeness(taken) == least);
            prefer(&mut field, |target| keeps_soft_pins(self.segment(target), wish.bytes));
        }
        self.pick(field, wish, near)
    }

    fn sample(&mut self, targets: &Targets, near: Option<u64>) -> Field {
        let mut field = Field::new();
        if targets.all.len() > SEARCHED_IN_FULL {
            let nearby = near.and_then(|name| targets.by_name.get(&name));
            for kind in [&targets.all, &targets.roomy].into_iter().chain(nearby) {
                field.extend((0..SAMPLES).filter_map(|_| self.leader.rng.choice(kind).copied()));
            }
        }
        field
    }

    fn pick(&mut self, mut field: Field, wish: &Wish, near: Option<u64>) -> Option<Target> {
        // An empty store in a full pool gets about twice its share, or its link would carry all the
        // writes and then all the reads.
        let holds_back = wish.near.is_some() && self.leader.rng.usize(..=field.len()) >= 2;
        let is_roomy = |target: &Target| self.segment(target).space.is_roomy_for(wish.bytes);
        let is_near = |target: &Target| near.is_some_and(|name| target.names.contains(&name));
        if holds_back {
            prefer(&mut field, |target| !(self.is_newcomer(target.site.store) && is_roomy(target)));
        }
        if !prefer(&mut field, is_roomy) {
            return self.pick_by_victim(&field, wish, is_near);
        }
        prefer(&mut field, is_near);
        let weight = |target: &Target| {
            let Segment { space, usage, .. } = self.segment(target);
            (space.capacity() / 2 + space.free()) as f64
                / (1.0 + usage.reserved as f64 / HEAVY_LOAD_BYTES)
        };
        let weights: SmallVec<[f64; SEARCHED_IN_FULL]> = field.iter().map(weight).collect();
        field.get(self.draw(&weights)).copied()
    }

    /// A position in `weights`, as likely as its weight says.
    pub(super) fn draw(&mut self, weights: &[f64]) -> usize {
        let mut rest = self.leader.rng.f64() * weights.iter().sum::<f64>();
        let passed = weights.iter().skip(1).take_while(|&weight| {
            rest -= weight;
            rest >= 0.0
        });
        (passed.count() + 1) % weights.len().max(1)
    }

    /// Keeps the pool close to one order of eviction, and writers at home where that allows.
    fn pick_by_victim(
        &mut self,
        field: &[Target],
        wish: &Wish,
        is_near: impl Fn(&Target) -> bool,
    ) -> Option<Target> {
        if let [only] = field {
            return Some(*only);
        }
        let ranked: SmallVec<[_; SEARCHED_IN_FULL]> =
            field.iter().map(|target| (self.warmth(target, wish.bytes), target)).collect();
        let &(least, coldest) = ranked.iter().min_by_key(|(warmth, _)| *warmth)?;
        let at_home = ranked.iter().filter(|(_, target)| is_near(target));
        let Some(&(warmth, home)) = at_home.min_by_key(|(warmth, _)| *warmth) else {
            return Some(*coldest);
        };
        for (_, level) in ranked.iter().filter(|(other, _)| *other >= warmth) {
            self.watch(level.site.store).passed_over_bytes = 0;
        }
        if least == warmth {
            return Some(*home);
        }
        let patience = self.segment(coldest).space.capacity() / PATIENCE_DIVISOR;
        let passed_over = &mut self.watch(coldest.site.store).passed_over_bytes;
        *passed_over = passed_over.saturating_add(wish.run_bytes);
        Some(if *passed_over <= patience && warmth < u64::MAX { *home } else { *coldest })
    }

    /// How much a segment would lose by making room. Less is better.
    fn warmth(&mut self, target: &Target, bytes: u64) -> u64 {
        let victim = self.catalog.evictor.victim(Scope::Shelf(shelf(target.medium)));
        match victim.filter(|&slot| self.object(slot).pin == Pin::None) {
            Some(slot) => self.catalog.evictor.due(slot),
            None if self.segment(target).space.fits(bytes) => 0,
            None => u64::MAX,
        }
    }

    fn segment(&self, target: &Target) -> &Segment {
        &self.catalog.segments[&target.medium]
    }
}
