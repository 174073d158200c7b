//! What is particular to GPU memory.

use std::time::{Duration, Instant};

use cudarc::driver::sys as cuda;
use kvmesh_transfer::Transport::{Mnnvl, Nvlink, Shm, Tcp};
use kvmesh_transfer::{Batch, ErrorKind, Piece, Submission, gpu, machine};

use crate::actor::{Order, Remote};
use crate::bytes::{round_trip, scatter};
use crate::memory::Kind::{self, *};
use crate::memory::{assert_same, in_context, value};
use crate::rig::{MACHINE, Rig, Setup, eventually, soon, whole};

const ALL: &str = "shm,tcp,nvlink,mnnvl";

pub const SETUPS: [Setup; 4] = [
    Setup { transport: Shm, local: Cuda, remote: Allocated },
    Setup { transport: Tcp, local: Cuda, remote: Heap },
    Setup { transport: Nvlink, local: Cuda, remote: Cuda },
    Setup { transport: Mnnvl, local: Cuda, remote: Vmm },
];

/// Runs `test` on each setup in turn, with every transport allowed.
pub fn each(setups: impl IntoIterator<Item = Setup>, test: impl Fn(&mut Rig)) {
    let _sharing = MACHINE.read_recursive();
    let mut rig = Rig::allowing(SETUPS[0], ALL);
    for setup in setups {
        println!("{setup:?}");
        rig.setup = setup;
        test(&mut rig);
    }
    assert!(rig.far.exit().success());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn transfers_follow_the_work_on_the_callers_stream() {
    const BYTES: u64 = 1 << 20;
    each(SETUPS, |rig| {
        let (buffer, stream) = (gpu::Buffer::new(0, BYTES).unwrap(), gpu::Stream::new(0).unwrap());
        let remote = rig.far.allocate(rig.setup.remote, BYTES, 0);
        let pieces = [Piece { local: buffer.address(), remote: 0, length: BYTES }];
        let mut batch = Batch::write(remote.id, &pieces, soon());
        batch.stream = stream.handle();
        for byte in 1..=3 {
            stream
                .delay(Duration::from_millis(200))
                .and_then(|()| stream.fill(&buffer, byte))
                .unwrap();
            // SAFETY: the piece is `buffer`, which outlives the transfer, as the stream does.
            let carried = unsafe {
                match byte {
                    3 => {
                        rig.peer.submit(Submission::default().with(&batch).unwrap()).unwrap().wait()
                    }
                    _ => rig.peer.transfer(&batch),
                }
            };
            assert_eq!(carried.unwrap(), rig.setup.transport);
            assert_same(&rig.far.contents(remote), &[byte].repeat(BYTES as usize));
        }
        stream.delay(Duration::from_millis(500)).unwrap();
        batch.deadline = Instant::now() + Duration::from_millis(10);
        // SAFETY: as above.
        assert_eq!(unsafe { rig.peer.transfer(&batch) }.unwrap_err().kind(), ErrorKind::TimedOut);
    });
}

/// Runs `work` while this thread captures a new stream in global mode, which must stay valid.
fn while_capturing(flags: cuda::CUstream_flags, work: impl FnOnce(u64)) {
    let (mut stream, mut graph) = (std::ptr::null_mut(), std::ptr::null_mut());
    let global = cuda::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    // SAFETY: the pointers are places for the results, and each handle is destroyed once.
    in_context(|| unsafe {
        cuda::cuStreamCreate(&mut stream, flags as u32).result().unwrap();
        cuda::cuStreamBeginCapture_v2(stream, global).result().unwrap();
        work(stream as u64);
        let mut mode = global;
        cuda::cuThreadExchangeStreamCaptureMode(&mut mode).result().unwrap();
        assert_eq!(mode, global, "the thread's capture mode is restored");
        cuda::cuStreamEndCapture(stream, &mut graph).result().expect("the capture is intact");
        cuda::cuGraphDestroy(graph).result().unwrap();
        cuda::cuStreamDestroy_v2(stream).result().unwrap();
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_graph_capture_survives_allocation_import_transfer_and_teardown() {
    let _alone = MACHINE.write();
    for setup in SETUPS {
        println!("{setup:?}");
        let setup = Setup { local: AllocatedGpu, ..setup };
        let use_gpu = || {
            round_trip(&mut Rig::new(setup), scatter(&[9 << 20, 70_000, 64], 16, 1));
            drop([gpu::Buffer::new(0, 100).unwrap(), gpu::Buffer::shareable(0, 100).unwrap()]);
        };
        while_capturing(cuda::CUstream_flags::CU_STREAM_NON_BLOCKING, |_| {
            std::thread::scope(|scope| scope.spawn(use_gpu).join().unwrap());
        });
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_stream_that_a_capture_makes_unusable_is_left_alone() {
    let _alone = MACHINE.write();
    let mut rig = Rig::new(SETUPS[0]);
    let (local, remote) = rig.pair(100);
    let pieces = [Piece { local: local.region.address(), remote: 0, length: 100 }];
    let (on_default, mut pending) = (Batch::write(remote.id, &pieces, soon()), None);
    // SAFETY: the piece is in `local`, which outlives the transfers, as the stream does.
    while_capturing(cuda::CUstream_flags::CU_STREAM_DEFAULT, |captured| unsafe {
        let mut on_captured = on_default;
        on_captured.stream = captured;
        let refusal = rig.peer.transfer(&on_captured).unwrap_err();
        assert!(refusal.to_string().contains("being captured"), "{refusal}");
        let waiting = rig.peer.submit(Submission::default().with(&on_default).unwrap()).unwrap();
        assert!(waiting.wait_until(Instant::now() + Duration::from_millis(100)).is_none());
        pending = Some(waiting);
    });
    pending.unwrap().wait().unwrap();
    assert_same(&rig.far.contents(remote), &value(1, 100));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn dropping_a_buffer_waits_for_queued_kernels() {
    const KERNEL: Duration = Duration::from_millis(300);
    let _alone = MACHINE.write();
    let stream = gpu::Stream::new(0).unwrap();
    for allocate in [gpu::Buffer::new, gpu::Buffer::shareable] {
        let ([buffer, _neighbour], start) = ([100; 2].map(|it| allocate(0, it)), Instant::now());
        stream.delay(KERNEL).unwrap();
        drop(buffer.unwrap());
        assert!(start.elapsed() > KERNEL / 2);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_thread_without_a_device_works_and_is_left_without_one() {
    each(SETUPS, |rig| {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                round_trip(rig, scatter(&[1000; 10], 5, 1));
                let mut current = std::ptr::null_mut();
                // SAFETY: the argument is a place for the result.
                unsafe { cuda::cuCtxGetCurrent(&mut current).result().unwrap() };
                assert!(current.is_null());
            });
        });
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn every_allocator_works_and_the_true_transport_is_reported() {
    let remotes = [
        (Cuda, Nvlink),
        (Vmm, Mnnvl),
        (Expandable, Mnnvl),
        (AllocatedGpu, Mnnvl),
        (PrivateVmm, Tcp),
        (Pool, Tcp),
        (Allocated, Shm),
    ];
    let with = |local: Kind| remotes.map(|(remote, transport)| Setup { transport, local, remote });
    let from_host = Setup { transport: Tcp, local: Heap, remote: AllocatedGpu };
    let setups = [Cuda, Expandable, Pool].into_iter().flat_map(with).chain([from_host]);
    each(setups, |rig| round_trip(rig, scatter(&[9 << 20, 70_000, 3 << 20, 64], 16, 1)));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn tensors_within_one_allocation_are_reached_one_by_one() {
    // The last lies in more pieces of expandable memory than one message carries.
    let tensors =
        [(512, 64), (576, 4096), (8000, 1 << 20), (2 << 20, 4 << 20), (7 << 20, 140 << 20)];
    let expandable = Setup { transport: Mnnvl, local: Cuda, remote: Expandable };
    each([SETUPS[2], SETUPS[3], expandable], |rig| {
        let block = rig.far.allocate(rig.setup.remote, 150 << 20, 2);
        let parts: Vec<Remote> = rig.far.ask(Order::Divide(block.id, tensors.into()));
        let (local, original) = (rig.block(Cuda, 4 << 20, 0), value(2, 150 << 20));
        let tail = |part: &Remote| {
            let length = part.length.min(4 << 20);
            [Piece { local: 0, remote: part.length - length, length }]
        };
        parts.iter().for_each(|part| rig.read(&local, *part, &tail(part)).unwrap());
        local.fill(1);
        rig.write(&local, parts[1], &tail(&parts[1])).unwrap();
        assert_same(&rig.far.contents(parts[1]), &value(1, 4096));
        rig.far.ask::<()>(Order::Unregister(parts[1].id));
        assert_eq!(rig.write(&local, parts[1], &whole(1)).unwrap_err().kind(), ErrorKind::Stale);
        // The driver's import is shared, and must outlast the one that maintenance now drops.
        std::thread::sleep(Duration::from_millis(500));
        for part in [0, 2, 3, 4].map(|index| parts[index]) {
            let [piece] = tail(&part);
            rig.read(&local, part, &[piece]).unwrap();
            let expected = &original[(part.address - block.address + piece.remote) as usize..];
            assert_same(
                &local.contents()[..piece.length as usize],
                &expected[..piece.length as usize],
            );
        }
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn one_batch_may_mix_host_and_gpu_memory() {
    each(SETUPS, |rig| {
        let ((on_gpu, remote), on_host) = (rig.pair(2000), value(3, 1000));
        let pieces = [
            Piece { local: on_gpu.region.address(), remote: 1000, length: 1000 },
            Piece { local: on_host.as_ptr() as u64, remote: 0, length: 1000 },
        ];
        // SAFETY: the pieces are in `on_gpu` and `on_host`.
        let slowest = unsafe { rig.peer.transfer(&Batch::write(remote.id, &pieces, soon())) };
        assert_eq!(slowest.unwrap(), if rig.setup.transport == Shm { Shm } else { Tcp });
        assert_same(&rig.far.contents(remote), &[on_host, value(1, 1000)].concat());
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_piece_that_overruns_its_allocation_is_refused() {
    each([SETUPS[0]], |rig| {
        let (local, remote) = rig.pair(100);
        let pieces = [Piece { local: local.region.address(), remote: 0, length: 1 << 42 }];
        // SAFETY: it is refused before any memory is touched.
        let error = unsafe { rig.peer.transfer(&Batch::write(remote.id, &pieces, soon())) };
        assert!(error.unwrap_err().to_string().contains("past the end"));
        rig.write(&local, remote, &whole(100)).unwrap();
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_failed_import_fails_that_transfer_alone() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let _alone = MACHINE.write();
    let mut rig = Rig::new(SETUPS[3]);
    let ((local, first), second) = (rig.pair(100), rig.far.allocate(Vmm, 100, 5));
    rig.read(&local, first, &whole(100)).unwrap();
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..limit }).unwrap();
    let outcomes = [second, first].map(|remote| rig.read(&local, remote, &whole(100)));
    setrlimit(Resource::Nofile, limit).unwrap();
    assert!(
        outcomes[0].as_ref().is_err_and(|it| it.to_string().contains("ulimit -n")),
        "{outcomes:?}"
    );
    assert!(outcomes[1].is_ok(), "{outcomes:?}");
    rig.read(&local, second, &whole(100)).unwrap();
    assert_same(&local.contents(), &value(5, 100));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_memory_of_a_dead_exporter_is_released() {
    const BYTES: u64 = 2 << 30;
    let _alone = MACHINE.write();
    let free = || {
        let mut free = 0;
        // SAFETY: the arguments are places for the results.
        in_context(|| unsafe { cuda::cuMemGetInfo_v2(&mut free, &mut 0).result().unwrap() });
        free as u64
    };
    for setup in [SETUPS[2], SETUPS[3]] {
        let (before, mut rig) = (free(), Rig::new(setup));
        let remote = rig.far.ask(Order::Allocate(setup.remote, BYTES));
        rig.read(&rig.block(Cuda, 100, 0), remote, &whole(100)).unwrap();
        assert!(free() <= before - BYTES);
        rig.far.kill();
        eventually("the memory is free", || free() > before - BYTES / 2);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn every_gpu_is_reported() {
    let reports = machine::gpu_report().unwrap();
    println!("{reports:?}");
    assert_eq!(reports.len() as u32, gpu::devices().unwrap());
    assert!(reports.iter().all(|it| it.memory_bytes > 0 && !it.name.is_empty()));
}
