//! Measures the catalog alone, with no network and no log, as it grows to many objects.
//!
//! `cargo run --release -p kvmesh-master --example catalog_scale -- [OBJECTS [STORES]]`

use std::error::Error;
use std::time::{Duration, Instant};

use kvmesh_master::state::{Loader, Now, Settings, State};
use kvmesh_protocol::wire::{ClusterId, Epoch, Incarnation, RegionId};
use kvmesh_protocol::{
    Commit, Found, Grant, Join, Joined, Landing, Locate, NewObject, Parent, Pin, Purpose, PutTerms,
    Request, Reserve, Response, SegmentOffer, StoreId, Tier, WriteId,
};

const OBJECT_BYTES: u64 = 4096;
const BATCH: u64 = 128;
const WRITERS: u64 = 4000;
const LOOKUPS: u64 = 2000;
const CLUSTER: ClusterId = ClusterId::from_bits(1);

/// The time spent in the catalog since the last report.
#[derive(Default)]
struct Timing {
    total: Duration,
    longest: Duration,
}

struct Bench {
    state: State,
    epochs: Vec<Epoch>,
    stores: u64,
    written: u64,
    rng: fastrand::Rng,
    timing: Timing,
}

fn key(number: u64) -> String {
    format!("{number:064x}")
}

impl Bench {
    fn new(objects: u64, stores: u64) -> Result<Self, Box<dyn Error>> {
        let mut state = State::new(Settings::default());
        state.take_over(1, CLUSTER, 1, Now::default());
        let (epochs, timing) = Default::default();
        let rng = fastrand::Rng::with_seed(1);
        let mut bench = Self { state, epochs, stores, written: 0, rng, timing };
        for store in 0..stores {
            let bytes = objects.div_ceil(stores) * OBJECT_BYTES;
            bench.ask(Request::Join(Join {
                address: format!("host-{store}:1").parse()?,
                incarnation: Incarnation::from_bits(store.into()),
                host: format!("host-{store}"),
                labels: [("rack".into(), (store / 16).to_string())].into(),
                segments: vec![SegmentOffer { region: RegionId(1), tier: Tier::Dram, bytes }],
                disks: Vec::new(),
            }));
        }
        for _ in 0..WRITERS {
            let Response::Epoch(epoch) = bench.ask(Request::OpenEpoch) else { unreachable!() };
            bench.epochs.push(epoch);
        }
        Ok(bench)
    }

    fn timed<T>(&mut self, call: impl FnOnce(&mut State) -> T) -> T {
        let started = Instant::now();
        let result = call(&mut self.state);
        while self.state.take_entry().or_else(|| self.state.take_recency()).is_some() {}
        self.timing.total += started.elapsed();
        self.timing.longest = self.timing.longest.max(started.elapsed());
        result
    }

    fn ask(&mut self, request: Request) -> Response {
        self.timed(|state| state.handle(0, &request, Now::default()));
        self.state.take_answers().remove(0).response
    }

    fn put(&mut self, count: u64) {
        for _ in 0..count.div_ceil(BATCH) {
            let (epoch, sequence) =
                (self.epochs[self.rng.usize(..self.epochs.len())], self.written);
            let id = WriteId { epoch, sequence, settled_below: sequence };
            let terms = PutTerms {
                namespace: "bench".into(),
                replicas: 1,
                replace: false,
                pin: Pin::None,
                time_to_live: None,
                near: format!("host-{}", epoch.serial % self.stores),
                avoid: Vec::new(),
            };
            let (size, parent) = (OBJECT_BYTES, Parent::Previous);
            let object = |at| NewObject { key: key(at), size, parent: parent.clone(), group: None };
            let objects = (self.written..self.written + BATCH).map(object).collect();
            let response = self.ask(Request::Reserve(Reserve { id, terms, objects }));
            let Response::Reserved(reserved) = response else { panic!("{response:?}") };
            assert!(reserved.grants.iter().all(|grant| matches!(grant, Grant::Write(_))));
            self.ask(Request::Commit(Commit {
                id,
                landings: vec![Landing::Landed; BATCH as usize],
            }));
            self.written += BATCH;
        }
    }

    /// Looks up whole batches, or keys that are each drawn at random, and gives the share found.
    fn look_up(&mut self, purpose: Purpose, scattered: bool) -> f64 {
        let mut hits = 0;
        for _ in 0..LOOKUPS {
            let first = self.rng.u64(..self.written / BATCH) * BATCH;
            let number = |at| if scattered { self.rng.u64(..self.written) } else { first + at };
            let keys = (0..BATCH).map(number).map(key).collect();
            let locate = Locate { namespace: "bench".into(), keys, purpose, hold: None };
            let Response::Located(located) = self.ask(Request::Locate(locate)) else {
                unreachable!()
            };
            hits += located.found.iter().filter(|found| **found != Found::Missing).count();
        }
        hits as f64 / (LOOKUPS * BATCH) as f64
    }

    fn report(&mut self, what: &str, keys: u64) {
        let Timing { total, longest } = std::mem::take(&mut self.timing);
        let each = total.as_nanos() / u128::from(keys.max(1));
        println!("{what:<44} {each:>6} ns per key, longest call {longest:.1?}");
    }
}

fn resident_bytes() -> Result<u64, Box<dyn Error>> {
    let statm = std::fs::read_to_string("/proc/self/statm")?;
    let pages: u64 = statm.split(' ').nth(1).ok_or("no resident size in statm")?.parse()?;
    Ok(pages * rustix::param::page_size() as u64)
}

fn main() -> Result<(), Box<dyn Error>> {
    let argument = |at, default| std::env::args().nth(at).map_or(Ok(default), |text| text.parse());
    let (objects, stores): (u64, u64) = (argument(1, 1_000_000)?, argument(2, 4)?);
    if stores < 2 || objects / stores < 4 * BATCH {
        return Err(format!("use at least 2 stores, and {} objects for each", 4 * BATCH).into());
    }
    let mut bench = Bench::new(objects, stores)?;
    bench.timing = Timing::default();
    bench.put(objects);
    bench.report("put", objects);
    println!("{} resident bytes per object", resident_bytes()? / objects);

    let lookup = Purpose::Lookup { prefix: false, placements: true };
    for (what, purpose, scattered) in [
        ("exists, keys of one put", Purpose::Exists, false),
        ("exists, scattered keys", Purpose::Exists, true),
        ("lookup with placements, keys of one put", lookup, false),
        ("lookup with placements, scattered keys", lookup, true),
    ] {
        let hits = bench.look_up(purpose, scattered);
        bench.report(&format!("{what} ({:.0}%)", 100.0 * hits), LOOKUPS * BATCH);
    }
    bench.put(objects / 10);
    bench.report("put that evicts", objects / 10);

    let snapshot = bench.timed(State::snapshot);
    bench.report("taking a snapshot", objects);
    bench.look_up(lookup, true);
    bench.put(LOOKUPS * BATCH / 10);
    bench.report("lookups and puts beside a snapshot", LOOKUPS * BATCH * 11 / 10);
    let (started, mut bytes) = (Instant::now(), 0);
    let mut loader = Loader::new(Settings::default());
    for chunk in snapshot {
        bytes += chunk.len() as u64;
        loader.feed(&chunk)?;
    }
    loader.finish()?;
    println!("saved and loaded {} bytes per object in {:.1?}", bytes / objects, started.elapsed());

    bench.ask(Request::Leave(Joined { cluster: CLUSTER, store: StoreId(1) }));
    while bench.timed(|state| state.tick(Now::default())) {}
    bench.report("losing a store", objects / stores);
    bench.timed(State::step_down);
    bench.timed(|state| state.take_over(2, CLUSTER, 2, Now::default()));
    bench.report("stepping down and taking over", objects);
    Ok(())
}
