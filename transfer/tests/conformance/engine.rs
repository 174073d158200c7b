//! What does not depend on the transport, or concerns only one.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use kvmesh_transfer::{
    Batch, Engine, EngineConfig, ErrorKind, Incarnation, MAX_NOTICE_BYTES, Memory, Piece,
    Submission, Transport, gpu,
};
use kvmesh_wire::handshake::{Greeter, Role};

use crate::actor::{Order, Writes};
use crate::bytes::{round_trip, scatter};
use crate::memory::{Kind, assert_same, value};
use crate::rig::{self, Far, Rig, Setup, TOKEN, eventually, soon, whole};

const TCP: Setup = Setup { transport: Transport::Tcp, local: Kind::Heap, remote: Kind::Heap };
const SHM: Setup = Setup { transport: Transport::Shm, local: Kind::Heap, remote: Kind::Allocated };

#[test]
fn the_fastest_transport_is_taken_and_the_others_are_explained() {
    let mut rig = Rig::allowing(SHM, "shm,tcp");
    let (local, shared) = rig.pair(100);
    rig.write(&local, shared, &whole(100)).unwrap();
    let private = rig.far.allocate(Kind::Heap, 100, 0);
    assert_eq!(rig.peer.warm(private.id, soon()).unwrap(), Transport::Tcp);
    let reasons = rig.peer.passed_over();
    assert!(
        reasons.iter().any(|(it, why)| *it == Transport::Shm && why.contains("private memory"))
    );

    let strict = rig::start("shm,nvlink", None, &TOKEN);
    let error = strict.peer(&rig.far.address, None).warm(private.id, soon()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoTransport);
    assert!(
        error.to_string().contains("nvlink: at the peer, the allowed transports are shm,tcp"),
        "{error}"
    );
}

#[test]
fn a_write_to_a_paused_receiver_stays_pending() {
    let mut rig = Rig::new(TCP);
    let ((local, remote), pieces) = (rig.pair(100), whole(100));
    rig.write(&local, remote, &pieces).unwrap();
    local.fill(3);
    rig.far.pause();
    let mut batch = Batch::write(remote.id, &pieces, soon());
    let source = Arc::new(local.region);
    let submit =
        || rig.peer.submit(Submission::default().with_region(&source, &batch).unwrap()).unwrap();
    let (pending, cancelled) = (submit(), submit());
    cancelled.cancel();
    assert!(pending.wait_until(Instant::now() + Duration::from_millis(200)).is_none());
    rig.far.resume();
    assert_eq!(pending.wait().unwrap(), Transport::Tcp);
    assert_eq!(cancelled.wait().unwrap_err().kind(), ErrorKind::Cancelled);
    assert_same(&rig.far.contents(remote), &value(3, 100));

    rig.far.pause();
    batch.stall = Some(Duration::from_millis(50));
    let error = rig.peer.transfer_region(&source, &batch).unwrap_err();
    assert_eq!((error.kind(), error.may_still_land()), (ErrorKind::TimedOut, true), "{error}");
}

#[test]
fn large_tcp_reads_of_shared_memory_arrive_or_say_that_it_went() {
    let mut rig = Rig::new(Setup { remote: Kind::Allocated, ..TCP });
    round_trip(&mut rig, scatter(&[3 << 20, 100_001, 40_000, 7], 99, 1));
    let ((local, remote), pieces) = (rig.pair(4 << 20), whole(4 << 20));
    let Rig { far, peer, .. } = &mut rig;
    std::thread::scope(|scope| {
        scope.spawn(|| far.ask::<()>(Order::Unregister(remote.id)));
        let read = || peer.transfer_region(&local.region, &Batch::read(remote.id, &pieces, soon()));
        while read().is_ok() {
            assert_same(&local.contents(), &value(2, 4 << 20));
        }
        assert_eq!(read().unwrap_err().kind(), ErrorKind::Stale);
    });
}

#[test]
fn a_notice_never_reaches_a_peer_that_restarted_after_the_bytes() {
    let rig = Rig::new(TCP);
    let (source, target) =
        (Arc::new(rig.engine.allocate(100).unwrap()), rig.block(Kind::Heap, 100, 0));
    let (sender, address) = (rig::start("tcp", None, &TOKEN), rig.engine.address().unwrap());
    let peer = sender.peer(&address, None);
    // The second batch asks whether it is cancelled just before it starts.
    let (old, new) = (rig.engine.clone(), std::sync::OnceLock::new());
    let restart = kvmesh_transfer::Cancel::asking(move || {
        new.get_or_init(|| {
            old.close();
            rig::start("tcp", Some(address.clone()), &TOKEN)
        });
        false
    });
    let (pieces, mut second) = (whole(100), Batch::write_at(&[], soon()));
    second.cancel = Some(&restart);
    let submission = Submission::default()
        .with_region(&source, &Batch::write(target.region.id(), &pieces, soon()))
        .and_then(|it| it.with_region(&source, &second)?.with_notice(b"landed", soon()));
    assert_eq!(
        peer.submit(submission.unwrap()).unwrap().wait().unwrap_err().kind(),
        ErrorKind::Stale
    );
}

#[test]
fn a_fence_does_not_wait_for_a_writer_that_is_blocked_in_its_cancel_check() {
    const BYTES: u64 = 8 << 20;
    let (rig, epoch, pieces) = (Rig::new(SHM), rig::epoch(), whole(BYTES));
    let [source, target] = [(); 2].map(|()| rig.engine.allocate(BYTES).unwrap());
    let peer = rig.engine.peer(&rig.engine.address().unwrap(), None);
    let mut batch = Batch::write(target.id(), &pieces, soon());
    batch.epoch = Some(epoch);
    peer.transfer_region(&source, &batch).unwrap();

    // With the connection warm, all checks but the first come between parts of the copy.
    let (receiver, checks) = (rig.engine.clone(), AtomicU32::new(0));
    let blocks = kvmesh_transfer::Cancel::asking(move || {
        if checks.fetch_add(1, Ordering::Relaxed) == 4 {
            eventually("the fence holds", || receiver.fence(epoch));
        }
        false
    });
    batch.cancel = Some(&blocks);
    assert_eq!(peer.transfer_region(&source, &batch).unwrap_err().kind(), ErrorKind::Fenced);
}

#[test]
fn a_reply_that_came_too_late_is_not_taken_for_the_next() {
    let mut rig = Rig::new(SHM);
    let ((local, first), second) = (rig.pair(100), rig.far.allocate(Kind::Allocated, 100, 5));
    rig.peer.incarnation(soon()).unwrap();
    rig.far.pause();
    let error = rig.peer.warm(first.id, Instant::now() + Duration::from_millis(50)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    rig.far.resume();
    rig.read(&local, second, &whole(100)).unwrap();
    assert_same(&local.contents(), &value(5, 100));
}

#[test]
fn a_dropped_region_is_unmapped_by_idle_peers() {
    let mut rig = Rig::new(SHM);
    let target = rig.block(Kind::Allocated, 4096, 0);
    let (address, region) = (rig.engine.address().unwrap(), target.region.id());
    let writes = Writes {
        from: Kind::Heap,
        address,
        region,
        length: 4096,
        epoch: None,
        scattered_to: Vec::new(),
    };
    rig.far.ask::<()>(Order::Swarm(writes, 1));
    let mut mappings = || rig.far.ask::<[usize; 3]>(Order::Census)[2];
    assert_eq!(mappings(), 2, "the fence words and the region");
    drop(target);
    eventually("the region is unmapped", || mappings() == 1);
    rig.engine.close();
    eventually("the fence words are unmapped", || mappings() == 0);
}

#[test]
fn a_piece_may_exceed_4_gib() {
    const BYTES: u64 = (4 << 30) + 4097;
    let marks = [0, (1 << 32) - 4, BYTES - 8];
    let (engine, mut source) = (Rig::allowing(SHM, "shm,tcp").engine, vec![0u8; BYTES as usize]);
    let target = engine.allocate(BYTES).unwrap();
    for (version, transport) in ["shm", "tcp"].into_iter().enumerate() {
        let mark = |at: u64| value(at + version as u64, 8);
        marks.iter().for_each(|at| source[*at as usize..][..8].copy_from_slice(&mark(*at)));
        let sender = rig::start(transport, None, &TOKEN);
        let pieces = [Piece { local: source.as_ptr() as u64, remote: 0, length: BYTES }];
        let batch = Batch::write(target.id(), &pieces, soon());
        // SAFETY: the piece is `source`.
        unsafe { sender.peer(&engine.address().unwrap(), None).transfer(&batch) }.unwrap();
        for at in marks {
            let mut seen = [0; 8];
            target.read(at, &mut seen).unwrap();
            assert_same(&seen, &mark(at));
        }
    }
}

#[test]
fn strangers_are_refused_and_harm_nothing() {
    const DESCRIPTORS: usize = 1024;
    const STRANGERS: usize = 600;
    rig::raise_file_limit();
    let mut rig = Rig::allowing(SHM, "shm,tcp");
    rig.far.ask::<()>(Order::LimitDescriptors(DESCRIPTORS as u64));
    let (local, remote) = rig.pair(100);
    let [threads, descriptors, _] = rig.far.ask::<[usize; 3]>(Order::Census);

    // Most stay silent, and some stop partway through the handshake.
    let same_host = SocketAddr::from_abstract_name(format!("kvmesh-{}", rig.far.incarnation));
    let (address, same_host) = (rig.far.address.to_string(), same_host.unwrap());
    let connect = |number: usize| -> Box<dyn Write> {
        match number % 3 {
            0 => Box::new(UnixStream::connect_addr(&same_host).unwrap()),
            _ => Box::new(TcpStream::connect(&address).unwrap()),
        }
    };
    let mut oldest = TcpStream::connect(&address).unwrap();
    let mut strangers = Vec::new();
    for number in 0..STRANGERS {
        strangers.push(connect(number));
        if number % 20 == 19 {
            let _ = strangers[number].write_all(b"kvmesh");
            let [threads_now, descriptors_now, _] = rig.far.ask::<[usize; 3]>(Order::Census);
            assert_eq!(threads_now, threads);
            assert!(descriptors_now <= descriptors + DESCRIPTORS / 8, "{descriptors_now}");
        }
    }
    rig.write(&local, remote, &whole(100)).unwrap();
    assert_same(&rig.far.contents(remote), &value(1, 100));
    oldest.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    assert_eq!(oldest.read(&mut [0]).unwrap(), 0, "the oldest was dropped");
}

#[test]
fn more_honest_peers_than_may_be_unauthenticated_connect_at_once() {
    const PEERS: usize = 48;
    let mut far = Far::start("tcp");
    far.ask::<()>(Order::LimitDescriptors(256));
    let (engines, together) =
        ([(); PEERS].map(|()| rig::start("tcp", None, &TOKEN)), Barrier::new(PEERS));
    std::thread::scope(|scope| {
        for engine in &engines {
            let (peer, together) = (engine.peer(&far.address, None), &together);
            scope.spawn(move || {
                together.wait();
                assert_eq!(peer.regions(soon()).unwrap(), []);
            });
        }
    });
}

#[test]
fn a_peer_that_hangs_up_in_mid_handshake_is_dialled_again() {
    let far = Far::start("tcp");
    let front = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, behind) = (front.local_addr().unwrap().into(), far.address.to_string());
    std::thread::spawn(move || {
        let near = front.incoming().nth(2).unwrap().unwrap();
        let far = TcpStream::connect(behind).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &near, &mut &far));
            scope.spawn(|| std::io::copy(&mut &far, &mut &near));
        });
    });
    let engine = rig::start("tcp", None, &TOKEN);
    assert_eq!(engine.peer(&address, None).regions(soon()).unwrap(), []);
}

#[test]
fn a_wrong_token_and_garbage_are_refused() {
    let mut rig = Rig::new(TCP);
    let stranger = rig::start("tcp", None, "another token");
    let error = stranger.peer(&rig.far.address, None).regions(soon()).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Denied && error.to_string().contains("KVMESH_TOKEN"),
        "{error}"
    );

    let trust =
        kvmesh_transfer::Trust { token: kvmesh_transfer::Token::new(&TOKEN), insecure: false };
    for role in [None, Some(Role::Probe), Some(Role::Engine)] {
        let mut socket = TcpStream::connect(rig.far.address.to_string()).unwrap();
        if let Some(role) = role {
            let greeted = Greeter::new(trust.clone(), role, Incarnation::mint()).call(&mut socket);
            assert_eq!(greeted.unwrap().incarnation, rig.far.incarnation);
        }
        let _ = socket.write_all(&value(1, 1000));
    }
    let (local, remote) = rig.pair(100);
    rig.write(&local, remote, &whole(100)).unwrap();
}

#[test]
fn bad_settings_and_bad_memory_are_named() {
    let mut config = EngineConfig::default();
    config.listen = "0.0.0.0:0".parse().ok();
    assert!(Engine::start(config.clone()).unwrap_err().to_string().contains("KVMESH_TOKEN"));
    let mut rig = Rig::new(TCP);
    config.listen = rig.engine.address();
    assert!(Engine::start(config).unwrap_err().to_string().contains("a free port"));

    assert_eq!(rig.engine.allocate(0).unwrap_err().kind(), ErrorKind::Invalid);
    assert!(rig.engine.allocate(1 << 50).unwrap_err().to_string().contains("is available"));
    assert_eq!(rig.engine.allocate_gpu(999, 1).unwrap_err().kind(), ErrorKind::Device);
    let (local, remote) = rig.pair(100);
    assert_eq!(local.region.write(99, &[0; 2]).unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(
        rig.peer.notify(&[0; MAX_NOTICE_BYTES + 1], soon()).unwrap_err().kind(),
        ErrorKind::Invalid
    );
    // SAFETY: each of these is refused before any memory is touched.
    unsafe {
        assert_eq!(rig.engine.register(4096, 4096).unwrap_err().kind(), ErrorKind::Invalid);
        let overlap = rig.engine.register(local.region.address() + 99, 1);
        assert_eq!(overlap.unwrap_err().kind(), ErrorKind::Overlap);
        let null = rig.peer.transfer(&Batch::write(remote.id, &whole(1), soon()));
        assert_eq!(null.unwrap_err().kind(), ErrorKind::Invalid);
        let pieces = [Piece { local: local.region.address(), remote: 0, length: 1 }];
        let mut not_gpu = Batch::write(remote.id, &pieces, soon());
        not_gpu.memory = Memory::Gpu;
        let expected = if gpu::devices().is_ok() { ErrorKind::Invalid } else { ErrorKind::Device };
        assert_eq!(rig.peer.transfer(&not_gpu).unwrap_err().kind(), expected);
    }
}

#[test]
fn closing_ends_calls_in_progress_and_frees_the_port() {
    let mut rig = Rig::new(TCP);
    let (local, remote) = rig.pair(100);
    rig.far.pause();
    std::thread::scope(|scope| {
        let stuck = scope.spawn(|| rig.write(&local, remote, &whole(100)));
        let waiting = scope.spawn(|| rig.engine.next_notice(soon()));
        std::thread::sleep(Duration::from_millis(50));
        rig.engine.close();
        assert_eq!(stuck.join().unwrap().unwrap_err().kind(), ErrorKind::Closed);
        assert_eq!(waiting.join().unwrap().unwrap_err().kind(), ErrorKind::Closed);
    });
    assert_same(&local.contents(), &value(1, 100));
    rig::start("tcp", rig.engine.address(), &TOKEN);
}

#[test]
fn a_forked_child_is_refused_and_spoils_nothing() {
    let mut rig = Rig::new(SHM);
    let (local, remote) =
        (rig.block(Kind::Allocated, 100, 1), rig.far.allocate(Kind::Allocated, 100, 2));
    rig.write(&local, remote, &whole(100)).unwrap();
    let mut status = -1;
    // SAFETY: the child takes no lock but the allocator's, which the C library resets.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let refused = rig
                .write(&local, remote, &whole(100))
                .is_err_and(|it| it.kind() == ErrorKind::Closed);
            drop((local, rig.engine, rig.peer));
            libc::_exit(i32::from(!refused));
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
    rig.write(&local, remote, &whole(100)).unwrap();
    assert_same(&rig.far.contents(remote), &value(1, 100));
}

#[test]
fn host_work_never_loads_cuda() {
    let mut far = Far::start("shm,tcp,nvlink,mnnvl");
    let region = far.allocate(Kind::Heap, 100, 0).id;
    let writes = Writes {
        from: Kind::Allocated,
        address: far.address.clone(),
        region,
        length: 100,
        epoch: None,
        scattered_to: Vec::new(),
    };
    far.ask::<()>(Order::Swarm(writes, 1));
    assert!(
        !std::fs::read_to_string(format!("/proc/{}/maps", far.pid)).unwrap().contains("libcuda")
    );
}
