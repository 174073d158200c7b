//! The price of space, and the stay that pays best at that price.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::hazards::{BINS, Outlook, bin_end, bin_start};

/// Prices are told apart on a scale with this many steps to each doubling.
const STEPS_PER_DOUBLING: f32 = 8.0;
const STEPS: usize = 48 * STEPS_PER_DOUBLING as usize;

/// Choosing among noisy forecasts always promises a little more than LRU: about this share.
const FORECAST_ERROR: f32 = 0.03;
/// The gain in hit rate that plans must promise beyond that.
const PROMISED_GAIN: f32 = 0.01;
/// The gain that the books must show.
const PROVEN_GAIN: f32 = 0.002;

/// The choice for one use, in bins of age.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    /// How many pay for their space.
    pub bins: u8,
    /// How many LRU would keep.
    pub lru_bins: u8,
}

/// Finds the price at which the space that blocks would pay for is just the space that there is,
/// and keeps the books on whether that beats LRU. A price is in hits for each block and tick.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rent {
    /// What recent uses would add at each step down in price.
    by_price: Vec<Outlook>,
    /// What they would add in each bin of age, which is the order in which LRU spends space.
    by_age: Vec<Outlook>,
    /// The time over which those uses came.
    ticks: f32,
    /// By how many hits recent plans turned out to beat LRU, after paying for their space.
    earned: f32,
    price: f32,
    lru_bins: f32,
    promising: bool,
}

impl Default for Rent {
    fn default() -> Self {
        Self {
            by_price: vec![Outlook::default(); STEPS],
            by_age: vec![Outlook::default(); BINS],
            ticks: 0.0,
            earned: 0.0,
            price: 0.0,
            lru_bins: 0.0,
            promising: false,
        }
    }
}

impl Rent {
    /// Counts the demand of this many blocks with this forecast.
    pub fn bid(&mut self, forecast: &[Outlook], blocks: f32) {
        // Poor bins on the way to rich ones are taken or left with them, so they bid together.
        let mut lots: SmallVec<[Outlook; BINS]> = SmallVec::new();
        for (total, &(mut lot)) in self.by_age.iter_mut().zip(forecast) {
            total.add(lot, blocks);
            while let Some(&before) = lots.last()
                && before.hits * lot.space <= lot.hits * before.space
            {
                lot.add(before, 1.0);
                lots.pop();
            }
            lots.push(lot);
        }
        for lot in lots {
            let step = ((lot.space / lot.hits).log2() * STEPS_PER_DOUBLING) as usize;
            self.by_price[step.min(STEPS - 1)].add(lot, blocks);
        }
    }

    /// Books what this many blocks really did in one bin of age.
    pub fn settle(&mut self, plan: Plan, bin: usize, outcome: Outlook, blocks: f32) {
        let kept = |bins: u8| f32::from(bin < bins.into());
        self.earned += blocks * (kept(plan.bins) - kept(plan.lru_bins)) * self.profit(outcome);
    }

    /// Sets the price for a pool of `stored` blocks, from the bids of about `memory_ticks`.
    pub fn review(&mut self, elapsed_ticks: u64, memory_ticks: f32, stored: u64) {
        self.ticks += elapsed_ticks as f32;
        let supply = stored as f32 * self.ticks;
        let (step, hits) = fill(&self.by_price, supply);
        let (lru_bins, lru_hits) = fill(&self.by_age, supply);
        self.price = (-step / STEPS_PER_DOUBLING).exp2();
        self.lru_bins = lru_bins;
        self.promising = hits > lru_hits * (1.0 + FORECAST_ERROR) + PROMISED_GAIN * self.ticks;

        let kept = memory_ticks / (memory_ticks + elapsed_ticks as f32).max(1.0);
        self.ticks *= kept;
        // Outcomes are noisier than forecasts, so they are remembered twice as long.
        self.earned *= kept.sqrt();
        for total in self.by_price.iter_mut().chain(&mut self.by_age) {
            // Left to fade, a total would become subnormal, which some processors are slow at.
            let kept = if total.space > 1e-6 { kept } else { 0.0 };
            *total = Outlook { hits: total.hits * kept, space: total.space * kept };
        }
    }

    /// The stay whose hits exceed its rent by the most.
    pub fn plan(&self, forecast: &[Outlook]) -> Plan {
        // Summed from the far end, so that a block that nearly always returns early still gets an
        // answer to "and if it has not?", which rounding would otherwise swallow.
        let (mut bins, mut profit) = (0, 0.0);
        for (bin, &outlook) in forecast.iter().enumerate().rev() {
            profit += self.profit(outlook);
            if profit < 0.0 {
                (bins, profit) = (0, 0.0);
            } else if bins == 0 {
                bins = bin as u8 + 1;
            }
        }
        Plan { bins, lru_bins: (self.lru_bins.round() as u8).min(forecast.len() as u8) }
    }

    /// The age in ticks at which LRU would evict.
    pub fn lru_stay(&self) -> f32 {
        let bin = self.lru_bins as usize;
        bin_start(bin) as f32 + self.lru_bins.fract() * (bin_end(bin) - bin_start(bin)) as f32
    }

    /// Whether plans promise clearly more than LRU, and have lately done better.
    pub fn beats_lru(&self) -> bool {
        self.promising && self.earned >= PROVEN_GAIN * self.ticks
    }

    fn profit(&self, outlook: Outlook) -> f32 {
        outlook.hits - self.price * outlook.space
    }
}

/// Spends `space` on `lots` in order. Returns how many it bought, with a fraction, and their hits.
fn fill(lots: &[Outlook], mut space: f32) -> (f32, f32) {
    let mut hits = 0.0;
    for (index, lot) in lots.iter().enumerate() {
        if lot.space > space {
            let share = space / lot.space;
            return (index as f32 + share, hits + share * lot.hits);
        }
        space -= lot.space;
        hits += lot.hits;
    }
    (lots.len() as f32, hits)
}
