//! How fast each store has lately been for this client.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use kvmesh_protocol::StoreId;

/// A store is a straggler if it is this many times slower than others. Links of 25 and 100 Gbit/s
/// in one cluster stay within it.
pub(crate) const STRAGGLER_FACTOR: f64 = 5.0;
/// A rate rises at once and falls by at most this factor, because a transfer that shared the
/// client's link or waited for a GPU understates it.
const DECAY: f64 = 0.75;
/// An older rate is forgotten.
const RATE_LASTS: Duration = Duration::from_secs(60);

/// Which way bytes go. A link may be slow one way only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Flow {
    Read,
    Write,
}

/// One measured transfer.
#[derive(Clone, Copy)]
pub(crate) struct Sample {
    /// In bytes a second.
    pub rate: f64,
    /// False for a copy through a mapping, which no network could match.
    pub is_networked: bool,
    /// Set if the rate is the store's limit, to the time for which it was a straggler's.
    pub lag: Option<Duration>,
}

struct Speed {
    rate: f64,
    is_networked: bool,
    /// The time that the latest transfers in a row have spent at a straggler's rate.
    lag: Duration,
    measured: Instant,
}

#[derive(Default)]
pub(super) struct Speeds(HashMap<(StoreId, Flow), Speed>);

impl Speeds {
    /// Returns for how long the store has now been lagging.
    pub fn record(&mut self, store: StoreId, flow: Flow, sample: Sample, now: Instant) -> Duration {
        let before = self.0.get(&(store, flow));
        let (rate, lag) = match sample.lag {
            Some(lag) => (sample.rate, before.map_or(lag, |it| it.lag + lag)),
            None => (sample.rate.max(before.map_or(0.0, |it| it.rate * DECAY)), Duration::ZERO),
        };
        let speed = Speed { rate, is_networked: sample.is_networked, lag, measured: now };
        self.0.insert((store, flow), speed);
        lag
    }

    pub fn rate(&self, store: StoreId, flow: Flow) -> Option<f64> {
        self.0.get(&(store, flow)).map(|speed| speed.rate)
    }

    pub fn is_mapped(&self, store: StoreId, flow: Flow) -> bool {
        self.0.get(&(store, flow)).is_some_and(|speed| !speed.is_networked)
    }

    /// The upper quartile of the network rates of the stores that `count`. A median would hide
    /// stragglers where they are many.
    pub fn usual_rate(&self, flow: Flow, counts: impl Fn(StoreId) -> bool) -> Option<f64> {
        let speeds = self.0.iter().filter(|((store, its_flow), speed)| {
            *its_flow == flow && speed.is_networked && counts(*store)
        });
        let mut rates: Vec<_> = speeds.map(|(_, speed)| speed.rate).collect();
        rates.sort_by(f64::total_cmp);
        rates.get(rates.len() * 3 / 4).copied()
    }

    pub fn forget(&mut self, store: StoreId) {
        self.0.retain(|(measured, _), _| *measured != store);
    }

    pub fn expire(&mut self, now: Instant) {
        self.0.retain(|_, speed| now < speed.measured + RATE_LASTS);
    }
}
