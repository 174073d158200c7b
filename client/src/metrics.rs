//! What a client has done so far.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use kvmesh_protocol::{Request, Traffic};
use kvmesh_transfer::Transport;
use parking_lot::Mutex;

use crate::{ErrorKind, Result};

/// Bucket `n` counts calls of up to 2^n µs; the last takes all longer ones too.
const LATENCY_BUCKETS: usize = 26;

/// A client's totals since it connected.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metrics {
    /// Its puts.
    pub puts: CallMetrics,
    /// Its gets.
    pub gets: CallMetrics,
    /// Its lookups that were answered.
    pub lookups: CallMetrics,
    /// The bytes that each transport has carried.
    pub transports: BTreeMap<Transport, TransportBytes>,
}

/// The totals of one kind of call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallMetrics {
    /// The calls, each of any number of keys.
    pub calls: u64,
    /// The keys that were stored or found.
    pub succeeded: u64,
    /// The keys that had no object.
    pub missed: u64,
    /// The keys that failed otherwise.
    pub failed: u64,
    /// The time that the calls took, added up.
    pub time: Duration,
    /// A histogram: each bucket's upper bound, and the calls that fall in that bucket alone.
    pub latency: Vec<(Duration, u64)>,
}

/// The bytes that one transport has carried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransportBytes {
    /// From stores.
    pub read: u64,
    /// To stores.
    pub written: u64,
}

#[derive(Default)]
pub(crate) struct CallCounters {
    succeeded: AtomicU64,
    missed: AtomicU64,
    failed: AtomicU64,
    micros: AtomicU64,
    latency: [AtomicU64; LATENCY_BUCKETS],
}

impl CallCounters {
    pub fn record<T>(&self, started: Instant, results: &[Result<T>]) {
        let errors = results.iter().filter_map(|result| result.as_ref().err());
        let missed = errors.clone().filter(|error| error.kind() == ErrorKind::NotFound).count();
        let errors = errors.count();
        self.count(started, results.len() - errors, missed, errors - missed);
    }

    pub fn count(&self, started: Instant, succeeded: usize, missed: usize, failed: usize) {
        let micros = started.elapsed().as_micros() as u64;
        self.succeeded.fetch_add(succeeded as u64, Relaxed);
        self.missed.fetch_add(missed as u64, Relaxed);
        self.failed.fetch_add(failed as u64, Relaxed);
        self.micros.fetch_add(micros, Relaxed);
        let bucket = micros.next_power_of_two().ilog2() as usize;
        self.latency[bucket.min(LATENCY_BUCKETS - 1)].fetch_add(1, Relaxed);
    }

    fn read(&self) -> CallMetrics {
        let buckets = self.latency.iter().enumerate();
        let latency: Vec<_> = buckets
            .map(|(n, calls)| (Duration::from_micros(1 << n), calls.load(Relaxed)))
            .collect();
        CallMetrics {
            calls: latency.iter().map(|(_, calls)| calls).sum(),
            succeeded: self.succeeded.load(Relaxed),
            missed: self.missed.load(Relaxed),
            failed: self.failed.load(Relaxed),
            time: Duration::from_micros(self.micros.load(Relaxed)),
            latency,
        }
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    pub puts: CallCounters,
    pub gets: CallCounters,
    pub lookups: CallCounters,
    read: [AtomicU64; Transport::ALL.len()],
    written: [AtomicU64; Transport::ALL.len()],
    /// How much of those the leader has been told.
    reported: Mutex<BTreeMap<Transport, TransportBytes>>,
}

impl Counters {
    pub fn count_read(&self, transport: Transport, bytes: u64) {
        self.read[transport as usize].fetch_add(bytes, Relaxed);
    }

    pub fn count_written(&self, transport: Transport, bytes: u64) {
        self.written[transport as usize].fetch_add(bytes, Relaxed);
    }

    fn transports(&self) -> impl Iterator<Item = (Transport, TransportBytes)> {
        let transports = Transport::ALL.iter().map(|&transport| {
            let [read, written] =
                [&self.read, &self.written].map(|totals| totals[transport as usize].load(Relaxed));
            (transport, TransportBytes { read, written })
        });
        transports.filter(|(_, bytes)| bytes.read + bytes.written > 0)
    }

    /// The request that reports the bytes moved since the last one. Servers cannot count them,
    /// because most transports bypass the store's processor.
    pub fn report(&self) -> Option<Request> {
        let mut reported = self.reported.lock();
        let news = self.transports().filter_map(|(transport, now)| {
            let before = reported.insert(transport, now).unwrap_or_default();
            let (read, written) = (now.read - before.read, now.written - before.written);
            (now != before).then(|| Traffic { transport: transport.to_string(), read, written })
        });
        let news: Vec<_> = news.collect();
        (!news.is_empty()).then_some(Request::Moved(news))
    }

    pub fn read(&self) -> Metrics {
        Metrics {
            puts: self.puts.read(),
            gets: self.gets.read(),
            lookups: self.lookups.read(),
            transports: self.transports().collect(),
        }
    }
}
