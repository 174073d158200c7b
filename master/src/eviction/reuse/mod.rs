//! The default policy: it learns when blocks are reused, and keeps each for as long as the expected
//! hits justify its space.
//!
//! Each use gets a [`Profile`], a vector of features. [`Sampler`] follows a sample of uses to see
//! when their blocks are reused, stored or not, and trains [`Hazards`] on the outcome. That model
//! forecasts the hits and the space of keeping a block to each age. [`Pricing`] finds the shadow
//! price of space: the one at which the blocks worth keeping just fill the pool. [`Ghosts`] keep
//! the history of evicted blocks.
//!
//! It falls back to LRU unless it forecasts a clear gain over LRU and has recently achieved one.

mod ghosts;
mod hazards;
mod pricing;
mod profile;
mod sampler;

use kvmesh_protocol::wire::codec::Format;
use serde::{Deserialize, Serialize};

use self::ghosts::{Bucket, Ghosts};
use self::hazards::{Hazards, bin_start};
use self::pricing::{Plan, Pricing};
use self::profile::Profile;
use self::sampler::Sampler;
use super::{Moment, Policy, PolicyState, Saved, Touch};

/// Forecasts reach this many turnovers ahead. A turnover is the time in which the pool takes in as
/// many objects as it holds. All times here are in turnovers, so they scale with the workload.
const HORIZON_TURNOVERS: f32 = 8.0;
/// The price follows the demand of about this many turnovers.
const PRICE_MEMORY_TURNOVERS: f32 = 4.0;
/// Plans are reviewed this often in a turnover, and at most every [`MIN_REVIEW_TICKS`].
const REVIEWS_PER_TURNOVER: f32 = 128.0;
const MIN_REVIEW_TICKS: u64 = 256;
/// Keeps a turnover finite while nearly every use is a hit.
const MIN_INSERT_SHARE: f32 = 1.0 / 64.0;
/// The lowest weight, so that even a block with no expected reuse can pass from writer to reader.
const MIN_WEIGHT: f32 = 1.0 / 32.0;
/// The measured gain reacts slowly when a workload changes. So once regret reaches this share of
/// the pool, age alone decides for [`FALLBACK_TURNOVERS`].
const MAX_REGRET: f32 = 1.0 / 32.0;
const FALLBACK_TURNOVERS: f32 = 2.0;
/// Past gains offset regret up to this share of the pool.
const MAX_CREDIT: f32 = 0.5;
/// How many profiles' plans are kept between reviews.
const REMEMBERED_PLANS: usize = 256;

const PIECE: Format = Format { name: "the eviction policy's state", version: 1 };

#[derive(Serialize, Deserialize)]
enum Piece {
    Learnt { hazards: Hazards, pricing: Pricing, insert_share: f32 },
    Ghosts { first: u32, buckets: Vec<Bucket> },
}

/// Keeps the blocks that are likeliest to return soon, for the space that they take.
pub struct Reuse {
    ghosts: Ghosts,
    sampler: Sampler,
    hazards: Hazards,
    pricing: Pricing,
    /// The share of recent ticks that were inserts.
    insert_share: f32,
    /// Recent misses that LRU would have hit, minus recent hits that LRU would have missed.
    regret: f32,
    /// Weights do not apply before this tick, because regret was high.
    fallback_until: u64,
    horizon_ticks: u64,
    ticks_since_review: u64,
    plans: [Option<(Profile, Plan)>; REMEMBERED_PLANS],
}

impl Default for Reuse {
    fn default() -> Self {
        Self {
            ghosts: Ghosts::default(),
            sampler: Sampler::default(),
            hazards: Hazards::default(),
            pricing: Pricing::default(),
            insert_share: 1.0,
            regret: 0.0,
            fallback_until: 0,
            horizon_ticks: 0,
            ticks_since_review: 0,
            plans: [None; REMEMBERED_PLANS],
        }
    }
}

impl Reuse {
    /// Counts ticks, of which `insert_share` were inserts, and reviews the plans when that is due.
    fn advance(&mut self, at: Moment, ticks: u64, insert_share: f32) {
        let share = ticks as f32 / (4 * at.stored + ticks).max(1) as f32;
        self.insert_share += (insert_share - self.insert_share) * share;
        self.ticks_since_review += ticks;
        let turnover = at.stored as f32 / self.insert_share.max(MIN_INSERT_SHARE);
        self.regret *= turnover / (turnover + ticks as f32).max(1.0);
        if self.regret > MAX_REGRET * at.stored as f32 {
            (self.regret, self.fallback_until) =
                (0.0, at.now + (turnover * FALLBACK_TURNOVERS) as u64);
        }
        let interval = MIN_REVIEW_TICKS.max((turnover / REVIEWS_PER_TURNOVER) as u64);
        if self.ticks_since_review < interval && self.horizon_ticks > 0 {
            return;
        }
        self.horizon_ticks = (turnover * HORIZON_TURNOVERS) as u64;
        self.sampler.review(at.now, self.horizon_ticks, |sample, bin, outcome| {
            self.hazards.learn(sample.profile, bin, outcome.hits);
            self.pricing.record_outcome(sample.plan, bin, outcome, sample.blocks);
        });
        let elapsed = std::mem::take(&mut self.ticks_since_review);
        self.pricing.review(elapsed, turnover * PRICE_MEMORY_TURNOVERS, at.stored);
        self.plans.fill(None);
    }

    fn assign_weights(
        &mut self,
        now: u64,
        parent: Option<PolicyState>,
        run: &mut [Touch],
        missed: usize,
    ) {
        // Consecutive blocks mostly share a profile, so its plan and forecast are reused.
        let (mut planned, mut forecast) = (None::<(Profile, Plan, f32)>, None);
        profile::describe(now, parent, run, missed, |touch, profile, alike| {
            if planned.take_if(|(of, ..)| *of != profile).is_some() {
                forecast = None;
            }
            let &mut (_, plan, weight) = planned.get_or_insert_with(|| {
                let (plan, ticks) = (self.plan(profile), |bins: u8| bin_start(bins.into()).max(1));
                let weight = ticks(plan.bins) as f32 / ticks(plan.lru_bins) as f32;
                (profile, plan, weight.max(MIN_WEIGHT))
            });
            if let Some(blocks) =
                self.sampler.see(now, touch.history.fingerprint, profile, plan, alike)
            {
                let foresee = || self.hazards.forecast(profile, self.horizon_ticks);
                self.pricing.add_demand(forecast.get_or_insert_with(foresee), blocks);
            }
            touch.weight = weight;
        });
    }

    /// How many of these blocks were reused before LRU would have evicted them, and how many after.
    fn returned(&self, at: Moment, run: &[Touch]) -> (f32, f32) {
        let lru_lifetime = self.pricing.lru_lifetime();
        let known = run.iter().filter(|touch| touch.history.uses > 0);
        let ages = known.map(|touch| (at.now as u32).wrapping_sub(touch.history.used_at));
        ages.fold((0.0, 0.0), |(within, after), age| match age as f32 <= lru_lifetime {
            true => (within + 1.0, after),
            false => (within, after + 1.0),
        })
    }

    fn plan(&mut self, profile: Profile) -> Plan {
        match &mut self.plans[profile.hash() % REMEMBERED_PLANS] {
            Some((of, plan)) if *of == profile => *plan,
            other => {
                let plan = self.pricing.plan(&self.hazards.forecast(profile, self.horizon_ticks));
                *other = Some((profile, plan));
                plan
            }
        }
    }
}

impl Policy for Reuse {
    fn follows_prompts(&self) -> bool {
        true
    }

    fn used(&mut self, at: Moment, run: &mut [Touch], missed: usize) {
        self.advance(at, run.len() as u64, 0.0);
        let (_, beyond_lru) = self.returned(at, run);
        self.regret = (self.regret - beyond_lru).max(-MAX_CREDIT * at.stored as f32);
        self.assign_weights(at.now, None, run, missed);
    }

    fn inserted(&mut self, at: Moment, parent: Option<PolicyState>, run: &mut [Touch]) {
        self.advance(at, run.len() as u64, 1.0);
        for touch in run.iter_mut() {
            touch.history = self.ghosts.take(touch.history.fingerprint).unwrap_or(touch.history);
        }
        let (within_lru, _) = self.returned(at, run);
        self.regret += within_lru;
        self.assign_weights(at.now, parent, run, 0);
    }

    fn is_confident(&self, at: Moment) -> bool {
        self.pricing.beats_lru() && at.now >= self.fallback_until
    }

    fn evicted(&mut self, at: Moment, history: PolicyState) {
        self.ghosts.add(at, history);
    }

    fn save(&mut self) -> Saved {
        let (hazards, pricing) = (self.hazards.clone(), self.pricing.clone());
        let learnt = Piece::Learnt { hazards, pricing, insert_share: self.insert_share };
        let ghosts = self.ghosts.save().map(|(first, buckets)| Piece::Ghosts { first, buckets });
        Box::new(std::iter::once(learnt).chain(ghosts).map(|piece| PIECE.encode(&piece)))
    }

    fn load(&mut self, piece: &[u8]) {
        match PIECE.decode(piece) {
            Ok(Piece::Learnt { hazards, pricing, insert_share }) if hazards.is_whole() => {
                (self.hazards, self.pricing, self.insert_share) = (hazards, pricing, insert_share);
            }
            Ok(Piece::Ghosts { first, buckets }) => self.ghosts.load(first, buckets),
            _ => {}
        }
    }
}
