//! Follows a sample of uses to see when their blocks return.
//!
//! It does not matter here whether a block stays stored, since one that was evicted returns by
//! being put again. So the policy also learns about the blocks that it throws away.

use std::collections::VecDeque;

use hashbrown::HashMap;

use super::hazards::{BINS, Outlook, bin_end, bin_start};
use super::profile::Profile;
use super::rent::Plan;

/// The most uses followed at once. The larger the pool, the smaller the share that is sampled.
const MAX_CASES: usize = 1 << 15;
const MAX_SAMPLING_RATE: f32 = 0.5;
const NOT_YET: u64 = u64::MAX;

/// One use that is followed.
#[derive(Clone, Copy)]
pub struct Case {
    pub profile: Profile,
    pub plan: Plan,
    /// How many blocks it stands for.
    pub blocks: f32,
    print: u32,
    used_at: u64,
    returned_after: u64,
}

pub struct Watch {
    /// Oldest first, and numbered from `dropped`.
    cases: VecDeque<Case>,
    dropped: u64,
    /// The cases whose blocks have not returned, by print.
    waiting: HashMap<u32, u64>,
    /// For each bin, the first case that is too young to have passed it.
    next: [u64; BINS],
    rate: f32,
    random: fastrand::Rng,
}

impl Default for Watch {
    fn default() -> Self {
        Self {
            cases: VecDeque::new(),
            dropped: 0,
            waiting: HashMap::new(),
            next: [0; BINS],
            rate: MAX_SAMPLING_RATE,
            random: fastrand::Rng::with_seed(0),
        }
    }
}

impl Watch {
    /// Notes a use. If it is to be followed, returns how many blocks it stands for.
    pub fn see(
        &mut self,
        now: u64,
        print: u32,
        profile: Profile,
        plan: Plan,
        alike: usize,
    ) -> Option<f32> {
        if let Some(number) = self.waiting.remove(&print) {
            let case = &mut self.cases[(number - self.dropped) as usize];
            case.returned_after = now - case.used_at;
        }
        // Blocks that share a fate say little more than one of them, but more depends on them.
        let blocks = (alike as f32).sqrt() / self.rate;
        if self.random.f32() * blocks >= 1.0 {
            return None;
        }
        if self.cases.len() == MAX_CASES {
            let oldest = self.cases.pop_front()?;
            if oldest.returned_after == NOT_YET {
                self.waiting.remove(&oldest.print);
            }
            self.dropped += 1;
        }
        self.waiting.insert(print, self.dropped + self.cases.len() as u64);
        let case = Case { profile, plan, blocks, print, used_at: now, returned_after: NOT_YET };
        self.cases.push_back(case);
        Some(blocks)
    }

    /// Reports what each case did in each bin of age that it has now passed. Returns wait for the
    /// end of their bin too: told at once, they would outweigh the blocks that are still away.
    pub fn review(
        &mut self,
        now: u64,
        horizon_ticks: u64,
        mut report: impl FnMut(&Case, usize, Outlook),
    ) {
        self.rate = (MAX_CASES as f32 / horizon_ticks as f32).min(MAX_SAMPLING_RATE);
        for (bin, next) in self.next.iter_mut().enumerate() {
            let (start, end) = (bin_start(bin), bin_end(bin));
            *next = self.dropped.max(*next);
            while let Some(case) = self.cases.get((*next - self.dropped) as usize)
                && now - case.used_at >= end
            {
                if case.returned_after >= start {
                    let hits = f32::from(case.returned_after < end);
                    let space = (case.returned_after.min(end) - start) as f32;
                    report(case, bin, Outlook { hits, space });
                }
                *next += 1;
            }
        }
    }
}
