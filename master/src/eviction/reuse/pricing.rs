//! The shadow price of space, and the best retention time at that price.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::hazards::{BINS, Forecast, bin_end, bin_start};

/// Prices are told apart on a scale with this many steps to each doubling.
const STEPS_PER_DOUBLING: f32 = 8.0;
const STEPS: usize = 48 * STEPS_PER_DOUBLING as usize;

/// Picking the best of noisy forecasts overestimates the gain over LRU by about this share.
const FORECAST_ERROR: f32 = 0.03;
/// The gain in hit rate that must be forecast beyond that.
const FORECAST_GAIN: f32 = 0.01;
/// The gain in hit rate that must have been measured.
const MEASURED_GAIN: f32 = 0.002;

/// How long to keep a block after one use, in bins of age.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    /// For how many bins its expected hits justify its space.
    pub bins: u8,
    /// How many LRU would keep.
    pub lru_bins: u8,
}

/// Finds the price at which the demand for space equals the pool's size, and measures whether the
/// resulting plans beat LRU. A price is in hits per block and tick.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pricing {
    /// The demand curve: the hits and space that recent uses add at each step down in price.
    by_price: Vec<Forecast>,
    /// What they would add in each bin of age, which is the order in which LRU spends space.
    by_age: Vec<Forecast>,
    /// The time over which those uses came.
    ticks: f32,
    /// The measured gain of recent plans over LRU, in hits net of the price of their space.
    measured_gain: f32,
    price: f32,
    lru_bins: f32,
    promising: bool,
}

impl Default for Pricing {
    fn default() -> Self {
        Self {
            by_price: vec![Forecast::default(); STEPS],
            by_age: vec![Forecast::default(); BINS],
            ticks: 0.0,
            measured_gain: 0.0,
            price: 0.0,
            lru_bins: 0.0,
            promising: false,
        }
    }
}

impl Pricing {
    /// Counts the demand of this many blocks with this forecast.
    pub fn add_demand(&mut self, forecast: &[Forecast], blocks: f32) {
        // Takes the concave envelope of hits against space. A block cannot reach a valuable age
        // without being kept through the ages before it, so those bins are merged.
        let mut lots: SmallVec<[Forecast; BINS]> = SmallVec::new();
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

    /// Records what this many blocks really did in one bin of age.
    pub fn record_outcome(&mut self, plan: Plan, bin: usize, outcome: Forecast, blocks: f32) {
        let kept = |bins: u8| f32::from(bin < bins.into());
        self.measured_gain +=
            blocks * (kept(plan.bins) - kept(plan.lru_bins)) * self.profit(outcome);
    }

    /// Sets the price for a pool of `stored` blocks, from the demand of about `memory_ticks`.
    pub fn review(&mut self, elapsed_ticks: u64, memory_ticks: f32, stored: u64) {
        self.ticks += elapsed_ticks as f32;
        let supply = stored as f32 * self.ticks;
        let (step, hits) = fill(&self.by_price, supply);
        let (lru_bins, lru_hits) = fill(&self.by_age, supply);
        self.price = (-step / STEPS_PER_DOUBLING).exp2();
        self.lru_bins = lru_bins;
        self.promising = hits > lru_hits * (1.0 + FORECAST_ERROR) + FORECAST_GAIN * self.ticks;

        let kept = memory_ticks / (memory_ticks + elapsed_ticks as f32).max(1.0);
        self.ticks *= kept;
        // Outcomes are noisier than forecasts, so they are remembered twice as long.
        self.measured_gain *= kept.sqrt();
        for total in self.by_price.iter_mut().chain(&mut self.by_age) {
            // Flushed to zero before it becomes subnormal, which some processors are slow at.
            let kept = if total.space > 1e-6 { kept } else { 0.0 };
            *total = Forecast { hits: total.hits * kept, space: total.space * kept };
        }
    }

    /// The retention time that maximises expected hits minus the price of the space.
    pub fn plan(&self, forecast: &[Forecast]) -> Plan {
        // Summed from the oldest bin. For a block that is nearly always reused early, the later
        // bins are tiny, and would be lost to rounding if added to the early ones.
        let (mut bins, mut profit) = (0, 0.0);
        for (bin, &expected) in forecast.iter().enumerate().rev() {
            profit += self.profit(expected);
            if profit < 0.0 {
                (bins, profit) = (0, 0.0);
            } else if bins == 0 {
                bins = bin as u8 + 1;
            }
        }
        Plan { bins, lru_bins: (self.lru_bins.round() as u8).min(forecast.len() as u8) }
    }

    /// The age in ticks at which LRU would evict.
    pub fn lru_lifetime(&self) -> f32 {
        let bin = self.lru_bins as usize;
        bin_start(bin) as f32 + self.lru_bins.fract() * (bin_end(bin) - bin_start(bin)) as f32
    }

    /// Whether plans forecast a clear gain over LRU, and have recently achieved one.
    pub fn beats_lru(&self) -> bool {
        self.promising && self.measured_gain >= MEASURED_GAIN * self.ticks
    }

    fn profit(&self, expected: Forecast) -> f32 {
        expected.hits - self.price * expected.space
    }
}

/// Spends `space` on `lots` in order. Returns how many it bought, with a fraction, and their hits.
fn fill(lots: &[Forecast], mut space: f32) -> (f32, f32) {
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
