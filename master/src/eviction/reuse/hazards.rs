//! The hazard rate of reuse: the chance that a block is reused at each age, given that it has not
//! been yet.
//!
//! It is an online logistic regression. Each coefficient has a variance, as in a Kalman filter, so
//! those of rare features learn fast and those of common ones steadily. Coefficients start at zero,
//! so two profiles differ only as far as the evidence says.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::profile::{FEATURES, KINDS, Profile, VALUES};

/// Ages are told apart in bins, two to each doubling.
pub const BINS: usize = 60;

/// The age in ticks at which a bin ends.
pub fn bin_end(bin: usize) -> u64 {
    [32, 45][bin % 2] << (bin / 2)
}

/// The age in ticks at which a bin starts.
pub fn bin_start(bin: usize) -> u64 {
    bin.checked_sub(1).map_or(0, bin_end)
}

/// The hits that keeping blocks for some time yields, and the space that it costs.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Forecast {
    pub hits: f32,
    /// Blocks times ticks.
    pub space: f32,
}

impl Forecast {
    pub fn add(&mut self, other: Self, times: f32) {
        self.hits += other.hits * times;
        self.space += other.space * times;
    }
}

/// Each value of a feature has one coefficient for all ages, and one for each span of bins. Spans
/// overlap by half, so that neighbouring bins share what they learn.
const BINS_PER_HALF_SPAN: usize = 2;
const PER_VALUE: usize = 2 + BINS / BINS_PER_HALF_SPAN;
const FEATURE_COEFFICIENTS: usize = FEATURES * VALUES * PER_VALUE;
/// After those of the features come a coefficient for each bin and kind, and one for each bin.
const KIND_COEFFICIENTS: usize = KINDS * BINS;
const COEFFICIENTS: usize = FEATURE_COEFFICIENTS + KIND_COEFFICIENTS + BINS;
const TERMS: usize = 3 * FEATURES + 2;

/// The prior log odds. Bins widen with age, so an equal chance in each makes older blocks less
/// valuable, as LRU assumes.
const PRIOR_LOG_ODDS: f32 = -3.5;
/// Each sample moves a variance this far back towards its prior, so that the model can follow a
/// changing workload.
const FORGETTING: f32 = 1e-6;

/// Finer features get a tighter prior, so they need more evidence.
const fn prior_variance(index: usize) -> f32 {
    let of_kind = index < VALUES * PER_VALUE;
    match (index.checked_sub(FEATURE_COEFFICIENTS), of_kind, index % PER_VALUE) {
        (Some(KIND_COEFFICIENTS..), ..) => 0.3,
        (None, true, 0) => 1.0,
        (Some(_), ..) | (None, true, _) => 0.05,
        (None, false, 0) => 0.02,
        (None, false, _) => 0.003,
    }
}

/// The prior of each of [`terms`], which is the same for all profiles and bins.
const PRIOR_VARIANCES: [f32; TERMS] = {
    assert!(BINS.is_multiple_of(BINS_PER_HALF_SPAN), "the last span would reach into the next row");
    let (any, mut priors, mut at) = (terms([0; FEATURES], 0), [0.0; TERMS], 0);
    while at < TERMS {
        priors[at] = prior_variance(any[at]);
        at += 1;
    }
    priors
};

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Coefficient {
    mean: f32,
    variance: f32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Hazards {
    coefficients: Vec<Coefficient>,
}

impl Default for Hazards {
    fn default() -> Self {
        let coefficient = |index| Coefficient { mean: 0.0, variance: prior_variance(index) };
        Self { coefficients: (0..COEFFICIENTS).map(coefficient).collect() }
    }
}

impl Hazards {
    /// Trains on a block that was not reused before `bin`. `returned` is 1 if it was reused in it,
    /// else 0.
    pub fn learn(&mut self, profile: Profile, bin: usize, returned: f32) {
        let terms = terms(profile.features(), bin);
        let chance = self.chance(&terms);
        let variance: f32 = terms.iter().map(|&index| self.coefficients[index].variance).sum();
        let slope = chance * (1.0 - chance);
        let damping = 1.0 / (1.0 + variance * slope);
        for (index, prior) in terms.into_iter().zip(PRIOR_VARIANCES) {
            let coefficient = &mut self.coefficients[index];
            let gain = coefficient.variance * damping;
            coefficient.mean += gain * (returned - chance);
            coefficient.variance *= 1.0 - gain * slope;
            coefficient.variance += (prior - coefficient.variance) * FORGETTING;
        }
    }

    /// The expected hits and space of one block, in each bin up to `horizon_ticks`.
    pub fn forecast(&self, profile: Profile, horizon_ticks: u64) -> SmallVec<[Forecast; BINS]> {
        let features = profile.features();
        let mut waiting = 1.0_f32;
        let expected = |bin| {
            let hits = waiting * self.chance(&terms(features, bin));
            let space = (waiting - hits / 2.0) * (bin_end(bin) - bin_start(bin)) as f32;
            // Never zero, so that every bin can still be judged on its own odds.
            waiting = (waiting - hits).max(1e-12);
            Forecast { hits, space }
        };
        (0..BINS).take_while(|&bin| bin_start(bin) <= horizon_ticks).map(expected).collect()
    }

    /// Whether a model that was read back has all its coefficients.
    pub fn is_whole(&self) -> bool {
        self.coefficients.len() == COEFFICIENTS
    }

    fn chance(&self, terms: &[usize; TERMS]) -> f32 {
        let sum: f32 = terms.iter().map(|&index| self.coefficients[index].mean).sum();
        1.0 / (1.0 + (-PRIOR_LOG_ODDS - sum).exp())
    }
}

/// The coefficients that add up to the log odds.
const fn terms(features: [u8; FEATURES], bin: usize) -> [usize; TERMS] {
    let mut terms = [0; TERMS];
    let span = 1 + bin / BINS_PER_HALF_SPAN;
    let mut number = 0;
    while number < FEATURES {
        let (at, row) = (3 * number, (number * VALUES + features[number] as usize) * PER_VALUE);
        (terms[at], terms[at + 1], terms[at + 2]) = (row, row + span, row + span + 1);
        number += 1;
    }
    terms[TERMS - 2] = FEATURE_COEFFICIENTS + features[0] as usize * BINS + bin;
    terms[TERMS - 1] = FEATURE_COEFFICIENTS + KIND_COEFFICIENTS + bin;
    terms
}
