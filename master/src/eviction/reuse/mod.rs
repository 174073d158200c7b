//! The default policy: it learns when blocks come back, and keeps each for as long as that pays.
//!
//! Each use gets a [`Profile`] from what the master saw of it. [`Watch`] follows a sample of uses
//! to see when their blocks return, stored or not, and trains [`Hazards`] on the outcome. By that
//! forecast a stay brings so many hits and takes so much space, and [`Rent`] finds the price of
//! space at which the stays that pay for themselves just fill the pool. [`Ghosts`] keep the past
//! of evicted blocks.
//!
//! Unless this promises clearly more than LRU, and has lately kept that promise, age alone decides.

mod ghosts;
mod hazards;
mod profile;
mod rent;
mod watch;

use kvmesh_protocol::wire::codec::Format;
use serde::{Deserialize, Serialize};

use self::ghosts::{Bucket, Ghosts};
use self::hazards::{Hazards, bin_start};
use self::profile::Profile;
use self::rent::{Plan, Rent};
use self::watch::Watch;
use super::{Memo, Moment, Policy, Saved, Touch};

/// Forecasts reach this many turnovers ahead. A turnover is the time in which the pool takes in as
/// many objects as it holds. Every time here is a multiple of it, so no workload sets the scale.
const HORIZON_TURNOVERS: f32 = 8.0;
/// The price follows the demand of about this many turnovers.
const PRICE_MEMORY_TURNOVERS: f32 = 4.0;
/// Plans are reviewed this often in a turnover, and at most every [`MIN_REVIEW_TICKS`].
const REVIEWS_PER_TURNOVER: f32 = 128.0;
const MIN_REVIEW_TICKS: u64 = 256;
/// Keeps a turnover finite while nearly every use is a hit.
const MIN_INSERT_SHARE: f32 = 1.0 / 64.0;
/// Even a hopeless block gets this share of LRU's stay, so that its writer can hand it to a reader.
const SHORTEST_STAY: f32 = 1.0 / 32.0;
/// The books are slow to show that a workload has changed. So once regret reaches this share of the
/// pool, age alone decides for [`WARY_TURNOVERS`].
const MAX_REGRET: f32 = 1.0 / 32.0;
const WARY_TURNOVERS: f32 = 2.0;
/// Past gains offset regret up to this share of the pool.
const MAX_CREDIT: f32 = 0.5;
/// How many profiles' plans are kept between reviews.
const REMEMBERED_PLANS: usize = 256;

const PIECE: Format = Format { name: "the eviction policy's state", version: 1 };

#[derive(Serialize, Deserialize)]
enum Piece {
    Learnt { hazards: Hazards, rent: Rent, insert_share: f32 },
    Ghosts { first: u32, buckets: Vec<Bucket> },
}

/// Keeps the blocks that are likeliest to return soon, for the space that they take.
pub struct Reuse {
    ghosts: Ghosts,
    watch: Watch,
    hazards: Hazards,
    rent: Rent,
    /// The share of recent ticks that were inserts.
    insert_share: f32,
    /// Of late, the misses that LRU would have spared, less the hits that it would have missed.
    regret: f32,
    /// Stays are not heeded before this tick, because regret ran high.
    wary_until: u64,
    horizon_ticks: u64,
    ticks_since_review: u64,
    plans: [Option<(Profile, Plan)>; REMEMBERED_PLANS],
}

impl Default for Reuse {
    fn default() -> Self {
        Self {
            ghosts: Ghosts::default(),
            watch: Watch::default(),
            hazards: Hazards::default(),
            rent: Rent::default(),
            insert_share: 1.0,
            regret: 0.0,
            wary_until: 0,
            horizon_ticks: 0,
            ticks_since_review: 0,
            plans: [None; REMEMBERED_PLANS],
        }
    }
}

impl Reuse {
    /// Counts ticks, of which `insert_share` were inserts, and reviews the plans when that is due.
    fn pass(&mut self, at: Moment, ticks: u64, insert_share: f32) {
        let weight = ticks as f32 / (4 * at.stored + ticks).max(1) as f32;
        self.insert_share += (insert_share - self.insert_share) * weight;
        self.ticks_since_review += ticks;
        let turnover = at.stored as f32 / self.insert_share.max(MIN_INSERT_SHARE);
        self.regret *= turnover / (turnover + ticks as f32).max(1.0);
        if self.regret > MAX_REGRET * at.stored as f32 {
            (self.regret, self.wary_until) = (0.0, at.now + (turnover * WARY_TURNOVERS) as u64);
        }
        let interval = MIN_REVIEW_TICKS.max((turnover / REVIEWS_PER_TURNOVER) as u64);
        if self.ticks_since_review < interval && self.horizon_ticks > 0 {
            return;
        }
        self.horizon_ticks = (turnover * HORIZON_TURNOVERS) as u64;
        self.watch.review(at.now, self.horizon_ticks, |case, bin, outcome| {
            self.hazards.learn(case.profile, bin, outcome.hits);
            self.rent.settle(case.plan, bin, outcome, case.blocks);
        });
        let elapsed = std::mem::take(&mut self.ticks_since_review);
        self.rent.review(elapsed, turnover * PRICE_MEMORY_TURNOVERS, at.stored);
        self.plans.fill(None);
    }

    fn rank(&mut self, now: u64, parent: Option<Memo>, run: &mut [Touch], missed: usize) {
        // Neighbours mostly share a profile, and with it all that follows from that.
        let (mut planned, mut forecast) = (None::<(Profile, Plan, f32)>, None);
        profile::describe(now, parent, run, missed, |touch, profile, alike| {
            if planned.take_if(|(of, ..)| *of != profile).is_some() {
                forecast = None;
            }
            let &mut (_, plan, stay) = planned.get_or_insert_with(|| {
                let (plan, ticks) = (self.plan(profile), |bins: u8| bin_start(bins.into()).max(1));
                let stay = ticks(plan.bins) as f32 / ticks(plan.lru_bins) as f32;
                (profile, plan, stay.max(SHORTEST_STAY))
            });
            if let Some(blocks) = self.watch.see(now, touch.memo.print, profile, plan, alike) {
                let foresee = || self.hazards.forecast(profile, self.horizon_ticks);
                self.rent.bid(forecast.get_or_insert_with(foresee), blocks);
            }
            touch.stay = stay;
        });
    }

    /// How many of these blocks have returned within the stay that LRU gives, and how many after.
    fn returned(&self, at: Moment, run: &[Touch]) -> (f32, f32) {
        let lru_stay = self.rent.lru_stay();
        let known = run.iter().filter(|touch| touch.memo.uses > 0);
        let ages = known.map(|touch| (at.now as u32).wrapping_sub(touch.memo.used_at));
        ages.fold((0.0, 0.0), |(within, after), age| match age as f32 <= lru_stay {
            true => (within + 1.0, after),
            false => (within, after + 1.0),
        })
    }

    fn plan(&mut self, profile: Profile) -> Plan {
        match &mut self.plans[profile.hash() % REMEMBERED_PLANS] {
            Some((of, plan)) if *of == profile => *plan,
            other => {
                let plan = self.rent.plan(&self.hazards.forecast(profile, self.horizon_ticks));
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
        self.pass(at, run.len() as u64, 0.0);
        let (_, beyond_lru) = self.returned(at, run);
        self.regret = (self.regret - beyond_lru).max(-MAX_CREDIT * at.stored as f32);
        self.rank(at.now, None, run, missed);
    }

    fn inserted(&mut self, at: Moment, parent: Option<Memo>, run: &mut [Touch]) {
        self.pass(at, run.len() as u64, 1.0);
        for touch in run.iter_mut() {
            touch.memo = self.ghosts.take(touch.memo.print).unwrap_or(touch.memo);
        }
        let (within_lru, _) = self.returned(at, run);
        self.regret += within_lru;
        self.rank(at.now, parent, run, 0);
    }

    fn is_confident(&self, at: Moment) -> bool {
        self.rent.beats_lru() && at.now >= self.wary_until
    }

    fn evicted(&mut self, at: Moment, memo: Memo) {
        self.ghosts.add(at, memo);
    }

    fn save(&self) -> Saved {
        let (hazards, rent) = (self.hazards.clone(), self.rent.clone());
        let learnt = Piece::Learnt { hazards, rent, insert_share: self.insert_share };
        let ghosts = self.ghosts.save().map(|(first, buckets)| Piece::Ghosts { first, buckets });
        Box::new(std::iter::once(learnt).chain(ghosts).map(|piece| PIECE.encode(&piece)))
    }

    fn load(&mut self, piece: &[u8]) {
        match PIECE.decode(piece) {
            Ok(Piece::Learnt { hazards, rent, insert_share }) if hazards.is_whole() => {
                (self.hazards, self.rent, self.insert_share) = (hazards, rent, insert_share);
            }
            Ok(Piece::Ghosts { first, buckets }) => self.ghosts.load(first, buckets),
            _ => {}
        }
    }
}
