//! The chance that a block returns at each age, given that it has not yet.
//!
//! It is a logistic regression that is learnt one case at a time. Each weight has a variance, as in
//! a Kalman filter, so rare traits learn fast and common ones steadily. Weights start at zero: two
//! profiles differ only as far as the evidence says.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::profile::{KINDS, Profile, TRAITS, VALUES};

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

/// What keeping blocks for some time brings and takes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Outlook {
    pub hits: f32,
    /// Blocks times ticks.
    pub space: f32,
}

impl Outlook {
    pub fn add(&mut self, other: Self, times: f32) {
        self.hits += other.hits * times;
        self.space += other.space * times;
    }
}

/// Each value of a trait has one weight for all ages, and one for each span of bins. Spans overlap
/// by half, so that neighbouring bins share what they learn.
const BINS_PER_HALF_SPAN: usize = 2;
const WEIGHTS_PER_VALUE: usize = 2 + BINS / BINS_PER_HALF_SPAN;
const TRAIT_WEIGHTS: usize = TRAITS * VALUES * WEIGHTS_PER_VALUE;
/// After those of the traits come a weight for each bin and kind, and one for each bin.
const KIND_WEIGHTS: usize = KINDS * BINS;
const WEIGHTS: usize = TRAIT_WEIGHTS + KIND_WEIGHTS + BINS;
const TERMS: usize = 3 * TRAITS + 2;

/// The log odds before any evidence. The same chance in bins that grow makes age a bad sign.
const FIRST_GUESS: f32 = -3.5;
/// Each case undoes this share of a weight's certainty, so that the model follows a workload.
const FORGETTING: f32 = 1e-6;

/// The finer a distinction, the more evidence it takes.
const fn prior_variance(index: usize) -> f32 {
    let of_kind = index < VALUES * WEIGHTS_PER_VALUE;
    match (index.checked_sub(TRAIT_WEIGHTS), of_kind, index % WEIGHTS_PER_VALUE) {
        (Some(KIND_WEIGHTS..), ..) => 0.3,
        (None, true, 0) => 1.0,
        (Some(_), ..) | (None, true, _) => 0.05,
        (None, false, 0) => 0.02,
        (None, false, _) => 0.003,
    }
}

/// The prior of each of [`terms`], which is the same for all profiles and bins.
const PRIOR_VARIANCES: [f32; TERMS] = {
    assert!(BINS.is_multiple_of(BINS_PER_HALF_SPAN), "the last span would reach into the next row");
    let (any, mut priors, mut at) = (terms([0; TRAITS], 0), [0.0; TERMS], 0);
    while at < TERMS {
        priors[at] = prior_variance(any[at]);
        at += 1;
    }
    priors
};

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Weight {
    mean: f32,
    variance: f32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Hazards {
    weights: Vec<Weight>,
}

impl Default for Hazards {
    fn default() -> Self {
        let weight = |index| Weight { mean: 0.0, variance: prior_variance(index) };
        Self { weights: (0..WEIGHTS).map(weight).collect() }
    }
}

impl Hazards {
    /// A block that had not returned before `bin` did so in it (1) or did not (0).
    pub fn learn(&mut self, profile: Profile, bin: usize, returned: f32) {
        let terms = terms(profile.traits(), bin);
        let chance = self.chance(&terms);
        let variance: f32 = terms.iter().map(|&index| self.weights[index].variance).sum();
        let slope = chance * (1.0 - chance);
        let damping = 1.0 / (1.0 + variance * slope);
        for (index, prior) in terms.into_iter().zip(PRIOR_VARIANCES) {
            let weight = &mut self.weights[index];
            let gain = weight.variance * damping;
            weight.mean += gain * (returned - chance);
            weight.variance *= 1.0 - gain * slope;
            weight.variance += (prior - weight.variance) * FORGETTING;
        }
    }

    /// What one block is expected to bring and take in each bin up to `horizon_ticks`.
    pub fn forecast(&self, profile: Profile, horizon_ticks: u64) -> SmallVec<[Outlook; BINS]> {
        let traits = profile.traits();
        let mut waiting = 1.0_f32;
        let outlook = |bin| {
            let hits = waiting * self.chance(&terms(traits, bin));
            let space = (waiting - hits / 2.0) * (bin_end(bin) - bin_start(bin)) as f32;
            // Never zero, so that every bin can still be judged on its own odds.
            waiting = (waiting - hits).max(1e-12);
            Outlook { hits, space }
        };
        (0..BINS).take_while(|&bin| bin_start(bin) <= horizon_ticks).map(outlook).collect()
    }

    /// Whether a model that was read back has all its weights.
    pub fn is_whole(&self) -> bool {
        self.weights.len() == WEIGHTS
    }

    fn chance(&self, terms: &[usize; TERMS]) -> f32 {
        let sum: f32 = terms.iter().map(|&index| self.weights[index].mean).sum();
        1.0 / (1.0 + (-FIRST_GUESS - sum).exp())
    }
}

/// The weights that add up to the log odds.
const fn terms(traits: [u8; TRAITS], bin: usize) -> [usize; TERMS] {
    let mut terms = [0; TERMS];
    let span = 1 + bin / BINS_PER_HALF_SPAN;
    let mut number = 0;
    while number < TRAITS {
        let (at, row) =
            (3 * number, (number * VALUES + traits[number] as usize) * WEIGHTS_PER_VALUE);
        (terms[at], terms[at + 1], terms[at + 2]) = (row, row + span, row + span + 1);
        number += 1;
    }
    terms[TERMS - 2] = TRAIT_WEIGHTS + traits[0] as usize * BINS + bin;
    terms[TERMS - 1] = TRAIT_WEIGHTS + KIND_WEIGHTS + bin;
    terms
}
