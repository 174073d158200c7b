//! What the software allows, on a NIC that moves no byte. These are no speeds of any hardware.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::rig::{CLOUD, Host, eventually, only, pair, soon};
use crate::transport::rdma::options::Options;
use crate::transport::rdma::verbs::mock::{Nic, Timing};
use crate::{Batch, Piece, Region, RegionId};

const PAGE: u64 = 4096;
/// A multiple of 160, for as many regions.
const PAGES: u64 = 64_000;
const LINK_GIGABYTES: f64 = 50.0;

type MakeBatch = for<'a> fn(&'a [Piece], RegionId) -> Batch<'a>;
const READ: MakeBatch = |pieces, region| Batch::read(region, pieces, soon());
const WRITE: MakeBatch = |pieces, region| Batch::write(region, pieces, soon());
const READ_AT: MakeBatch = |pieces, _| Batch::read_at(pieces, soon());

/// One rail, and pages in random order at both ends of it.
struct Bench {
    // Fields drop in order.
    regions: [Vec<Region>; 2],
    hosts: [Host; 2],
    pieces: Vec<Piece>,
    /// Never touched, so never resident.
    _memory: [Vec<u8>; 2],
}

impl Bench {
    /// With several `regions` at each end, the pieces have the peer's addresses.
    fn new(regions: u64, options: &Options) -> Self {
        let hosts = pair(CLOUD, ["node 0"; 2], options);
        hosts[0].write(&hosts[1], None).unwrap();
        let mut memory = [(); 2].map(|()| vec![0u8; (PAGES * PAGE) as usize]);
        let starts = memory.each_mut().map(|it| it.as_mut_ptr() as u64);
        let share = PAGES / regions;
        let register = |end: usize| {
            let start = |at| starts[end] + at * share * PAGE;
            // SAFETY: the regions are dropped before the memory.
            let each = |at| unsafe { hosts[end].engine.register(start(at), share * PAGE) }.unwrap();
            (0..regions).map(each).collect()
        };
        let mut random = fastrand::Rng::with_seed(1);
        let [local, remote] = [starts[0], if regions > 1 { starts[1] } else { 0 }].map(|start| {
            let mut pages: Vec<_> = (0..PAGES).map(|page| start + page * PAGE).collect();
            pages.chunks_mut(share as usize).for_each(|layer| random.shuffle(layer));
            pages
        });
        let piece = |(local, remote)| Piece { local, remote, length: PAGE };
        let pieces = local.into_iter().zip(remote).map(piece).collect();
        Self { regions: [0, 1].map(register), hosts, pieces, _memory: memory }
    }

    fn nic(&self) -> &Nic {
        &self.hosts[0].machine.mocks[0]
    }

    fn run(&self, batch: MakeBatch) -> Duration {
        let (peer, before) =
            (self.hosts[0].peer(&self.hosts[1]), self.nic().bytes_moved.load(SeqCst));
        let start = Instant::now();
        // SAFETY: the pieces lie in the memory.
        unsafe { peer.transfer(&batch(&self.pieces, self.regions[1][0].id())) }.unwrap();
        let took = start.elapsed();
        assert!(self.nic().bytes_moved.load(SeqCst) - before >= PAGES * PAGE);
        took
    }

    /// The rate of a read, in GB/s by the link's simulated clock.
    fn simulate(&self) -> f64 {
        let clock = || self.nic().link.lock().now_picos;
        self.nic().link.lock().timing = Timing::Simulated;
        let before = clock();
        self.run(READ);
        (PAGES * PAGE) as f64 * 1000.0 / (clock() - before) as f64
    }

    /// The median time of a batch, after some that make the connections.
    fn measure(&self, timing: Timing, batch: MakeBatch) -> f64 {
        self.nic().link.lock().timing = timing;
        let mut times: Vec<_> = (0..150).map(|_| self.run(batch)).collect();
        times[49..].select_nth_unstable(50).1.as_secs_f64()
    }
}

#[test]
fn enough_scattered_reads_are_in_flight_to_fill_the_link() {
    let one = Bench::new(1, &Options { queue_pairs: Some(1), ..only("mlx5_0") });
    assert!(one.simulate() < 0.3 * LINK_GIGABYTES);
    let usual = Bench::new(1, &only("mlx5_0"));
    eventually("the link is full", || usual.simulate() > 0.99 * LINK_GIGABYTES);
}

#[test]
#[ignore = "a benchmark"]
fn software_ceilings() {
    println!("\n{PAGES} pieces of 4 KiB, shuffled at both ends, one thread, median of 101 batches");
    for (name, regions, batch) in
        [("write", 1, WRITE), ("read", 1, READ), ("read, 160 regions", 160, READ_AT)]
    {
        let seconds = Bench::new(regions, &only("mlx5_0")).measure(Timing::AtOnce, batch);
        println!(
            "completing at once, {name}: {:.1} million pieces/s",
            PAGES as f64 / seconds / 1e6
        );
    }
    for queue_pairs in [Some(1), Some(2), Some(4), None] {
        let bench = Bench::new(1, &Options { queue_pairs, ..only("mlx5_0") });
        let seconds = bench.measure(Timing::RealTime(Instant::now()), READ);
        let count = queue_pairs.map_or("default".into(), |count| count.to_string());
        let rate = (PAGES * PAGE) as f64 / seconds / 1e9;
        println!(
            "400 Gb/s and 5 µs, read, queue pairs {count}: {rate:.1} GB/s of {LINK_GIGABYTES}"
        );
    }
}
