//! The transfer benchmark. Run it in a release build, with `--ignored --nocapture speed::`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use kvmesh_transfer::Transport::*;
use kvmesh_transfer::{Batch, Piece, machine};

use crate::actor::{Order, Remote};
use crate::bytes::scatter;
use crate::memory::Kind::*;
use crate::memory::{Block, assert_same, value};
use crate::rig::{MACHINE, Rig, Setup, soon};

const BYTES: u64 = 512 << 20;

fn median(rounds: usize, mut work: impl FnMut(usize)) -> Duration {
    let timed = |round| {
        let start = Instant::now();
        work(round);
        start.elapsed()
    };
    let mut times: Vec<_> = (0..rounds).map(timed).collect();
    times.sort();
    times[rounds / 2]
}

fn rate(time: Duration) -> f64 {
    BYTES as f64 / time.as_secs_f64() / 1e9
}

fn raw_tcp(from: &[u8], to: &mut [u8]) -> Duration {
    let streams = std::thread::available_parallelism().unwrap().get().min(8);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let connect = |_| {
        (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
    };
    let (mut pairs, share): (Vec<_>, _) =
        ((0..streams).map(connect).collect(), from.len().div_ceil(streams));
    median(5, |_| {
        std::thread::scope(|scope| {
            let shares = from.chunks(share).zip(to.chunks_mut(share));
            for ((sender, receiver), (from, to)) in pairs.iter_mut().zip(shares) {
                scope.spawn(|| sender.write_all(from).unwrap());
                scope.spawn(|| receiver.read_exact(to).unwrap());
            }
        });
    })
}

fn measure(setup: Setup) {
    let _alone = MACHINE.write();
    let mut rig = Rig::new(setup);
    let (source, target) =
        (rig.block(setup.local, BYTES, 1), Block::new(&rig.engine, setup.local, BYTES));
    let remote: Remote = rig.far.ask(Order::Allocate(setup.remote, BYTES));
    rig.peer.warm(remote.id, soon()).unwrap();
    let placed = |pieces: &[Piece], block: &Block| -> Vec<_> {
        pieces.iter().map(|it| Piece { local: block.region.address() + it.local, ..*it }).collect()
    };
    // SAFETY: every piece lies in `source` or `target`.
    let run = |batch| assert_eq!(unsafe { rig.peer.transfer(&batch) }.unwrap(), setup.transport);
    println!("\n{setup:?}: {} MiB of shuffled pieces, median of 5 rounds", BYTES >> 20);
    println!("{:>10} {:>10} {:>12} {:>12}", "piece KiB", "call MiB", "write GB/s", "read GB/s");
    let shapes = [(4, 32), (32, 2), (32, 32), (32, 512), (64, 8), (1024, 32), (32 << 10, 128)];
    let lists = shapes.map(|(piece_kib, call_mib): (u64, u64)| {
        let lengths = vec![piece_kib << 10; ((BYTES >> 10) / piece_kib) as usize];
        let (pieces, _) = scatter(&lengths, 0, call_mib);
        [placed(&pieces, &source), placed(&pieces, &target)]
    });
    let (expected, mut seen) = (value(1, BYTES), vec![0; BYTES as usize]);
    for ((piece_kib, call_mib), [writes, reads]) in shapes.into_iter().zip(&lists) {
        let (per_call, deadline) = (((call_mib << 10) / piece_kib) as usize, soon());
        seen.fill(0);
        target.region.write(0, &seen).unwrap();
        let write = median(5, |_| {
            writes.chunks(per_call).for_each(|it| run(Batch::write(remote.id, it, deadline)))
        });
        let read = median(5, |_| {
            reads.chunks(per_call).for_each(|it| run(Batch::read(remote.id, it, deadline)))
        });
        target.region.read(0, &mut seen).unwrap();
        assert_same(&seen, &expected);
        println!("{piece_kib:>10} {call_mib:>10} {:>12.2} {:>12.2}", rate(write), rate(read));
    }
    let ([writes, reads], deadline) = (&lists[0], soon());
    let write = median(2000, |at| run(Batch::write(remote.id, &writes[at..=at], deadline)));
    let read = median(2000, |at| run(Batch::read(remote.id, &reads[at..=at], deadline)));
    println!("one piece of 4 KiB: write {write:.1?}, read {read:.1?}");
    if setup.local.is_gpu() {
        let pinned = machine::pinned_copy(0, BYTES).unwrap();
        let (from, to) = (rate(pinned.from_gpu), rate(pinned.to_gpu));
        println!("one pinned copy: {from:.2} GB/s from the GPU, {to:.2} to it");
    } else {
        let time = median(5, |_| machine::streaming_copy(&expected, &mut seen));
        println!("a non-temporal copy on all cores: {:.2} GB/s", rate(time));
        if setup.transport == Tcp {
            let time = raw_tcp(&expected, &mut seen);
            println!("raw loopback TCP, a stream for each core up to 8: {:.2} GB/s", rate(time));
        }
    }
}

/// Moves the same pages in one batch to one region, in one batch to 160, and in a batch for each of
/// those. Returns the worst ratio of the second to the first, for the larger size.
fn measure_regions(setup: Setup) -> f64 {
    const REGIONS: usize = 160;
    const PAGE: u64 = 32 << 10;
    let _alone = MACHINE.write();
    let (mut rig, mut worst) = (Rig::new(setup), 0f64);
    println!("\n{setup:?}: shuffled pieces of 32 KiB, median of 21 rounds");
    for pages in [1, 100] {
        let (within, share) = scatter(&vec![PAGE; pages], 0, 1);
        let bytes = REGIONS as u64 * share;
        let local = rig.block(setup.local, bytes, 1);
        let one: Remote = rig.far.ask(Order::Allocate(setup.remote, bytes));
        let many: [Remote; REGIONS] =
            std::array::from_fn(|_| rig.far.ask(Order::Allocate(setup.remote, share)));
        let place = |start: &dyn Fn(u64) -> u64| -> Vec<_> {
            let layer = |at: u64| {
                let (local, remote) = (at * share, start(at));
                within.iter().map(move |it| Piece {
                    local: local + it.local,
                    remote: remote + it.remote,
                    ..*it
                })
            };
            (0..REGIONS as u64).flat_map(layer).collect()
        };
        let (to_one, to_many) =
            (place(&|at| one.address + at * share), place(&|at| many[at as usize].address));
        worst = 0.0;
        for (name, is_write) in [("write", true), ("read", false)] {
            let batch = if is_write { Batch::write_at } else { Batch::read_at };
            let shapes = [(&to_one, usize::MAX), (&to_many, usize::MAX), (&to_many, pages)];
            let [one, many, serial] = shapes.map(|(pieces, per_call)| {
                // A read must bring back what was written, not find it there.
                local.fill(if is_write { 1 } else { 3 });
                let time = median(21, |_| {
                    pieces
                        .chunks(per_call)
                        .for_each(|it| rig.run(&local, &batch(it, soon())).unwrap())
                });
                assert_same(&local.contents(), &value(1, bytes));
                time
            });
            println!(
                "{name} {} MiB: {one:.2?} in one region, {many:.2?} in {REGIONS}, {serial:.2?} in \
                 a batch for each",
                bytes >> 20
            );
            worst = worst.max(many.div_duration_f64(one));
        }
    }
    worst
}

#[test]
#[ignore = "a benchmark"]
fn regions_shm_and_tcp() {
    for transport in [Shm, Tcp] {
        measure_regions(Setup { transport, local: Heap, remote: Allocated });
    }
}

#[test]
#[ignore = "a benchmark that needs an NVIDIA GPU"]
fn regions_nvlink() {
    let ratio = measure_regions(Setup { transport: Nvlink, local: Cuda, remote: Cuda });
    assert!(ratio <= 1.2, "160 regions take {ratio:.2} times as long as one");
}

macro_rules! benchmarks {
    ($($name:ident: $transport:expr, $local:expr, $remote:expr;)*) => {$(
        #[test]
        #[ignore = "a benchmark"]
        fn $name() {
            measure(Setup { transport: $transport, local: $local, remote: $remote });
        }
    )*};
}

benchmarks! {
    shm: Shm, Heap, Allocated;
    tcp: Tcp, Heap, Allocated;
    rdma: Rdma, Heap, Allocated;
    nvlink: Nvlink, Cuda, Cuda;
    mnnvl: Mnnvl, Cuda, Vmm;
    shm_gpu: Shm, Cuda, Allocated;
    tcp_gpu: Tcp, Cuda, Allocated;
    rdma_gpu: Rdma, Cuda, Cuda;
}
