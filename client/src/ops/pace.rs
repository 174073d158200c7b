//! Judging a transfer's speed while it runs.
//!
//! The comparison errs in the store's favour. Its rate counts only time spent on the network, and
//! is scaled up by the number of transfers that share the client's link. The other stores' rates
//! are as the calls saw them. So a busy client, or a GPU that keeps it waiting, blames no store.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use kvmesh_protocol::Route;
use kvmesh_transfer::Transport;
use parking_lot::Mutex;

use crate::session::{Flow, Links, STRAGGLER_FACTOR, Sample, Standing};

/// How long a store may lag before it counts as slow. Giving up a write costs a fence, so a write
/// waits longer, though for no more than a quarter of its call's time.
const READ_PATIENCE: Duration = Duration::from_millis(100);
const WRITE_PATIENCE: Duration = Duration::from_millis(500);
/// The rate, in bytes a second, that is assumed of other stores while none is known: 1 Gbit/s.
const ASSUMED_RATE: f64 = 125e6;
const JUDGED_EVERY: Duration = Duration::from_millis(20);
/// A transfer reports at least every 10 ms while it waits, so the rest of a gap was spent otherwise.
const LONGEST_GAP: Duration = Duration::from_millis(25);
/// The time of a smaller transfer is mostly latency.
const MEASURED_FROM_BYTES: u64 = 64 << 10;
/// A transfer that takes less was no straggler's, whatever its rate.
const SHORTEST_LAG: Duration = Duration::from_millis(5);

#[derive(Default)]
struct Meter {
    last_report: Option<Instant>,
    waited: Duration,
    /// `waited`, with each moment divided among the client's transfers.
    share: Duration,
    bytes: u64,
    judged_at: Duration,
    is_abandoned: bool,
}

/// Follows the transfers of one share.
pub(super) struct Pace<'a> {
    links: &'a Links,
    route: &'a Route,
    flow: Flow,
    patience: Duration,
    may_abandon: bool,
    meter: Mutex<Meter>,
}

impl<'a> Pace<'a> {
    /// If it `may_abandon` them, it stops the transfers once the store proves slow.
    pub fn new(
        links: &'a Links,
        route: &'a Route,
        flow: Flow,
        timeout: Duration,
        may_abandon: bool,
    ) -> Self {
        let patience = match flow {
            Flow::Read => READ_PATIENCE,
            Flow::Write => (timeout / 4).clamp(READ_PATIENCE, WRITE_PATIENCE),
        };
        links.transfers.fetch_add(1, Ordering::Relaxed);
        Self { links, route, flow, patience, may_abandon, meter: Mutex::default() }
    }

    pub fn is_abandoned(&self) -> bool {
        self.meter.lock().is_abandoned
    }

    /// Records a transfer of `bytes` that succeeded.
    pub fn note_success(&self, bytes: u64, took: Duration, transport: Transport) {
        let meter = std::mem::take(&mut *self.meter.lock());
        if bytes < MEASURED_FROM_BYTES {
            return self.links.health.lock().note_answer(self.route.store);
        }
        let is_networked = matches!(transport, Transport::Tcp | Transport::Rdma);
        let lags = is_networked && meter.waited >= SHORTEST_LAG && self.lags(&meter);
        let rate = bytes as f64 / took.as_secs_f64().max(1e-6);
        self.links.health.lock().note_answer(self.route.store);
        self.record(Sample { rate, is_networked, lag: lags.then_some(meter.share) });
    }

    /// Records a transfer that was abandoned or ran out of time.
    pub fn note_unfinished(&self) {
        let meter = self.meter.lock();
        if meter.waited >= self.patience {
            let rate = meter.bytes as f64 / meter.waited.as_secs_f64();
            let lags = meter.is_abandoned || self.lags(&meter);
            let lag = Some(if lags { self.patience } else { Duration::ZERO });
            self.record(Sample { rate, is_networked: true, lag });
        }
    }

    fn record(&self, sample: Sample) {
        let (mut health, now) = (self.links.health.lock(), Instant::now());
        if health.note_speed(self.route.store, self.flow, sample, now) >= self.patience {
            health.note_trouble(self.route.into(), Standing::Slow, now);
        }
    }

    fn lags(&self, meter: &Meter) -> bool {
        // A reader that has used no other store would otherwise never find a faster one.
        let assumed = (self.may_abandon && self.flow == Flow::Read).then_some(ASSUMED_RATE);
        let usual = self.links.health.lock().rate_of_others(self.route.store, self.flow);
        let expected = usual.or(assumed).map_or(0.0, |rate| rate * meter.share.as_secs_f64());
        meter.bytes as f64 * STRAGGLER_FACTOR < expected
    }

    /// Counts `bytes` more, and says whether the transfer should go on.
    pub fn goes_on(&self, bytes: u64) -> bool {
        let (mut meter, now) = (self.meter.lock(), Instant::now());
        let gap = meter.last_report.replace(now).map_or(Duration::ZERO, |last| now - last);
        meter.waited += gap.min(LONGEST_GAP);
        meter.share += gap.min(LONGEST_GAP) / self.links.transfers.load(Ordering::Relaxed).max(1);
        meter.bytes += bytes;
        if self.may_abandon && meter.waited >= self.patience.max(meter.judged_at + JUDGED_EVERY) {
            meter.judged_at = meter.waited;
            meter.is_abandoned |= self.lags(&meter);
        }
        !meter.is_abandoned
    }
}

impl Drop for Pace<'_> {
    fn drop(&mut self) {
        self.links.transfers.fetch_sub(1, Ordering::Relaxed);
    }
}
