//! Follows a sample of uses to see when their blocks are reused.
//!
//! It does not matter whether a block stays stored, since an evicted one is reused by being put
//! again. So the policy also learns about the blocks that it evicts.

use std::collections::VecDeque;

use crate::hash::FixedMap;

use super::hazards::{BINS, Forecast, bin_end, bin_start};
use super::pricing::Plan;
use super::profile::Profile;

/// The most uses followed at once. The larger the pool, the smaller the share that is sampled.
const MAX_SAMPLES: usize = 1 << 15;
const MAX_SAMPLING_RATE: f32 = 0.5;
const NOT_YET: u64 = u64::MAX;

/// One use that is followed.
#[derive(Clone, Copy)]
pub struct Sample {
    pub profile: Profile,
    pub plan: Plan,
    /// How many blocks it stands for.
    pub blocks: f32,
    fingerprint: u32,
    used_at: u64,
    returned_after: u64,
}

pub struct Sampler {
    /// Oldest first, and numbered from `dropped`.
    samples: VecDeque<Sample>,
    dropped: u64,
    /// The samples whose blocks have not been reused yet, by fingerprint.
    waiting: FixedMap<u32, u64>,
    /// For each bin, the first sample that is too young to have passed it.
    next: [u64; BINS],
    rate: f32,
    random: fastrand::Rng,
}

impl Default for Sampler {
    fn default() -> Self {
        Self {
            samples: VecDeque::new(),
            dropped: 0,
            waiting: FixedMap::default(),
            next: [0; BINS],
            rate: MAX_SAMPLING_RATE,
            random: fastrand::Rng::with_seed(0),
        }
    }
}

impl Sampler {
    /// Notes a use. If it is to be followed, returns how many blocks it stands for.
    pub fn see(
        &mut self,
        now: u64,
        fingerprint: u32,
        profile: Profile,
        plan: Plan,
        alike: usize,
    ) -> Option<f32> {
        if let Some(number) = self.waiting.remove(&fingerprint) {
            let sample = &mut self.samples[(number - self.dropped) as usize];
            sample.returned_after = now - sample.used_at;
        }
        // Blocks that are reused together carry little more information than one, but matter more.
        // So they are sampled at 1/sqrt(n) of the rate.
        let blocks = (alike as f32).sqrt() / self.rate;
        if self.random.f32() * blocks >= 1.0 {
            return None;
        }
        if self.samples.len() == MAX_SAMPLES {
            let oldest = self.samples.pop_front()?;
            if oldest.returned_after == NOT_YET {
                self.waiting.remove(&oldest.fingerprint);
            }
            self.dropped += 1;
        }
        self.waiting.insert(fingerprint, self.dropped + self.samples.len() as u64);
        let sample =
            Sample { profile, plan, blocks, fingerprint, used_at: now, returned_after: NOT_YET };
        self.samples.push_back(sample);
        Some(blocks)
    }

    /// Reports what each sample did in each bin of age that it has now passed. A reuse is also
    /// reported only when its bin has ended: reported at once, reuses would bias the model against
    /// the blocks that are still waiting.
    pub fn review(
        &mut self,
        now: u64,
        horizon_ticks: u64,
        mut report: impl FnMut(&Sample, usize, Forecast),
    ) {
        self.rate = (MAX_SAMPLES as f32 / horizon_ticks as f32).min(MAX_SAMPLING_RATE);
        for (bin, next) in self.next.iter_mut().enumerate() {
            let (start, end) = (bin_start(bin), bin_end(bin));
            *next = self.dropped.max(*next);
            while let Some(sample) = self.samples.get((*next - self.dropped) as usize)
                && now - sample.used_at >= end
            {
                if sample.returned_after >= start {
                    let hits = f32::from(sample.returned_after < end);
                    let space = (sample.returned_after.min(end) - start) as f32;
                    report(sample, bin, Forecast { hits, space });
                }
                *next += 1;
            }
        }
    }
}
