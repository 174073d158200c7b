//! Batches over many regions, and over two GPUs, with GPU memory.

use std::time::{Duration, Instant};

use cudarc::driver::sys as cuda;
use kvmesh_transfer::Transport::{Mnnvl, Nvlink, Tcp};
use kvmesh_transfer::{Batch, Piece, gpu};

use crate::actor::Order;
use crate::bytes::{round_trip_to_many, scatter};
use crate::gpu::{SETUPS, each};
use crate::memory::Kind::*;
use crate::memory::{assert_same, value};
use crate::rig::{Rig, Setup, eventually, soon, whole};

fn has_two_gpus() -> bool {
    let has_two = gpu::devices().unwrap() >= 2;
    if !has_two {
        println!("skipped: needs two GPUs");
    }
    has_two
}

/// It has pieces for the copy engines, and more for the kernel than one launch takes.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_batch_of_several_rounds_reaches_many_regions() {
    let lengths = [vec![(8 << 20) + 3], vec![100; 14_000]].concat();
    let between_gpus = Setup { transport: Tcp, local: Cuda, remote: PrivateVmm };
    each(SETUPS.into_iter().chain([between_gpus]), |rig| {
        round_trip_to_many(rig, &[rig.setup.remote; 5], scatter(&lengths, 5, 1));
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn one_batch_may_mix_kinds_of_regions() {
    let mixes = [
        (Mnnvl, &[Vmm, Expandable, AllocatedGpu][..]),
        (Nvlink, &[Cuda, Vmm, Allocated, Expandable]),
        (Tcp, &[Cuda, Heap, Vmm, Allocated, Pool, PrivateVmm]),
    ];
    for (slowest, kinds) in mixes {
        each([Setup { transport: slowest, local: Cuda, remote: kinds[0] }], |rig| {
            round_trip_to_many(rig, &kinds.repeat(2), scatter(&[100_000; 25], 16, 1));
        });
    }
}

/// Retires and reuses one of three regions that a paused writer's batches span. Returns whether that
/// had to wait for the writer.
fn retire_under_a_paused_writer(rig: &mut Rig, index: usize) -> bool {
    const BYTES: u64 = 2 << 20;
    let targets = [(); 3].map(|()| rig.block(rig.setup.remote, BYTES, 0));
    let target = &targets[index];
    rig.hammer_all(&targets);
    // A pause that came at once would find it between its first two batches.
    std::thread::sleep(Duration::from_millis(5));
    rig.far.pause();
    let has_waited = target.region.retire(Instant::now() + Duration::from_millis(20)).is_err();
    if has_waited {
        rig.far.resume();
        target.region.retire(soon()).unwrap();
    }
    target.fill(9);
    rig.far.resume();
    // The writer looks the address up again, unless its bytes may still land.
    let failure = rig.failure();
    assert!(failure == "Invalid" || failure == "Stale", "{failure}");
    assert_same(&target.contents(), &value(9, BYTES));
    has_waited
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_copy_in_flight_is_fenced_in_each_of_its_regions() {
    each(SETUPS, |rig| {
        for index in 0..3 {
            eventually("a writer is paused in mid-copy, or is cut off", || {
                retire_under_a_paused_writer(rig, index) || rig.setup.transport == Tcp
            });
        }
    });
}

#[test]
#[ignore = "needs the mock driver: run scripts/test-mock-cuda"]
fn many_regions_take_no_more_driver_calls_than_one() {
    const REGIONS: u64 = 160;
    const BYTES: u64 = 4096;
    gpu::devices().unwrap();
    // SAFETY: the driver is loaded, and the mock's function has this type.
    let found = unsafe { cuda::culib().get::<extern "C" fn() -> u64>(b"mock_cuda_calls") };
    let Ok(calls_so_far) = found else {
        return println!("skipped: only the mock driver counts its calls");
    };
    each([SETUPS[0], SETUPS[2], SETUPS[3]], |rig| {
        let (local, one) = rig.pair(REGIONS * BYTES);
        let piece = |at, remote| Piece { local: at * BYTES, remote, length: BYTES };
        let to_one = Vec::from_iter((0..REGIONS).map(|at| piece(at, one.address + at * BYTES)));
        let to_own = |at| piece(at, rig.far.allocate(rig.setup.remote, BYTES, 0).address);
        let to_many = Vec::from_iter((0..REGIONS).map(to_own));
        for batch in [Batch::write_at, Batch::read_at] {
            // The least, since a first batch imports, and any may have to wait or make a stream.
            let [one, many] = [&to_one, &to_many].map(|pieces| {
                let count = |_| {
                    let before = calls_so_far();
                    rig.run(&local, &batch(pieces, soon())).unwrap();
                    calls_so_far() - before
                };
                (0..5).map(count).min().unwrap()
            });
            assert!(many > 0 && many <= one, "{many} calls for many regions, {one} for one");
        }
    });
}

#[test]
#[ignore = "needs two NVIDIA GPUs"]
fn one_batch_reaches_regions_on_two_gpus() {
    if !has_two_gpus() {
        return;
    }
    for (transport, kinds) in [(Nvlink, [Cuda, SecondCuda]), (Mnnvl, [Vmm, SecondVmm])] {
        let setups = [Cuda, SecondCuda].map(|local| Setup { transport, local, remote: kinds[0] });
        each(setups, |rig| {
            round_trip_to_many(rig, &kinds.repeat(3), scatter(&[5000; 20], 16, 1));
        });
    }
}

#[test]
#[ignore = "needs two NVIDIA GPUs"]
fn an_importer_has_no_context_on_the_exporters_gpu() {
    if !has_two_gpus() {
        return;
    }
    let setups = [(Nvlink, SecondCuda), (Mnnvl, SecondVmm)];
    for (transport, remote) in setups {
        let mut rig = Rig::new(Setup { transport, local: Cuda, remote });
        let target = rig.block(remote, 4096, 0);
        rig.hammer(&target, None);
        assert_same(&target.contents(), &value(1, 4096));
        assert_eq!([0, 1].map(|gpu| rig.far.ask::<bool>(Order::HasContext(gpu))), [true, false]);
    }
}

#[test]
#[ignore = "needs two NVIDIA GPUs"]
fn an_engine_reaches_its_own_regions_on_another_gpu() {
    if !has_two_gpus() {
        return;
    }
    let setups = [(Nvlink, Cuda, SecondCuda), (Nvlink, SecondCuda, Cuda), (Mnnvl, Cuda, SecondVmm)];
    each(setups.map(|(transport, local, remote)| Setup { transport, local, remote }), |rig| {
        let (source, target) =
            (rig.block(rig.setup.local, 4096, 1), rig.block(rig.setup.remote, 4096, 2));
        let (itself, pieces) = (rig.engine.peer(&rig.engine.address().unwrap(), None), whole(4096));
        let batch = Batch::write(target.region.id(), &pieces, soon());
        assert_eq!(itself.transfer_region(&source.region, &batch).unwrap(), rig.setup.transport);
        assert_same(&target.contents(), &value(1, 4096));
    });
}
