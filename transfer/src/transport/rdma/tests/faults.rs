//! NICs that are silent, slow, or cannot access what they have registered.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use super::rig::{
    BYTES, CLOUD, EIGHT_GPUS, GB200, Host, Machine, STALL, contents, eventually, only, pair, soon,
};
use crate::Transport::{Rdma, Tcp};
use crate::transport::rdma::bounce::SLOTS;
use crate::transport::rdma::options::Options;
use crate::{Batch, Piece};

#[test]
fn a_silent_rail_is_left_before_the_call_stalls_and_is_taken_back() {
    let [near, far] = pair(GB200, ["gpu 0"; 2], &only("mlx5_0,mlx5_4"));
    near.assert_settles_on(&far, ["mlx5_0"; 2]);
    let nic = near.machine.nic("mlx5_0");
    nic.loses_packets.store(true, SeqCst);
    assert_eq!(near.write(&far, Some(STALL)).unwrap(), Rdma);
    assert!(nic.chains_lost.load(SeqCst) > 0);
    nic.loses_packets.store(false, SeqCst);
    near.assert_settles_on(&far, ["mlx5_0"; 2]);
}

#[test]
fn calls_too_short_for_a_probe_still_leave_a_silent_rail() {
    let [near, far] = pair(GB200, ["gpu 0"; 2], &only("mlx5_0,mlx5_4"));
    near.machine.nic("mlx5_0").loses_packets.store(true, SeqCst);
    let pieces = [Piece { local: 0, remote: 0, length: 1 }];
    eventually("a call succeeds", || {
        let deadline = Instant::now() + Duration::from_millis(50);
        let batch = Batch::read(far.region.id(), &pieces, deadline);
        near.peer(&far).transfer_region(&near.region, &batch).is_ok()
    });
}

#[test]
fn with_every_rail_silent_tcp_takes_over_after_a_few_probes() {
    let [near, far] =
        [(); 2].map(|()| Machine::new(EIGHT_GPUS, "gpu 0", &Options::default()).start(true));
    near.machine.mocks.iter().for_each(|nic| nic.loses_packets.store(true, SeqCst));
    assert_eq!(near.write(&far, Some(STALL)).unwrap(), Tcp);
    assert!(near.reason(&far).contains("do not reach"), "{}", near.reason(&far));
}

#[test]
fn a_rail_that_carries_only_probes_is_left_before_the_call_stalls() {
    let [near, far] = [(); 2].map(|()| Machine::new(CLOUD, "node 0", &only("mlx5_0")).start(true));
    near.machine.nic("mlx5_0").loses_bursts.store(true, SeqCst);
    assert_eq!(near.write(&far, Some(STALL)).unwrap(), Tcp);
}

/// Two hosts whose nearest NIC at `slow` has gone silent, while its other one is still registering.
fn failing_over_to_a_slow_nic(slow: usize, allows_tcp: bool) -> [Host; 2] {
    let machines = [(); 2].map(|()| Machine::new(GB200, "node 0", &only("mlx5_0,mlx5_4")));
    machines[slow].nic("mlx5_4").is_slow_to_register.store(true, SeqCst);
    let hosts = machines.map(|machine| machine.start(allows_tcp));
    hosts[0].assert_settles_on(&hosts[1], ["mlx5_0"; 2]);
    hosts[slow].machine.nic("mlx5_0").loses_packets.store(true, SeqCst);
    hosts
}

fn finish_registering(host: &Host) {
    host.machine.nic("mlx5_4").is_slow_to_register.store(false, SeqCst);
}

#[test]
fn tcp_stands_in_while_the_peer_registers() {
    let [near, far] = failing_over_to_a_slow_nic(1, true);
    let outcome = near.write(&far, Some(STALL));
    finish_registering(&far);
    assert_eq!(outcome.unwrap(), Tcp);
    eventually("RDMA is back", || near.write(&far, None).unwrap() == Rdma);
}

#[test]
fn with_no_other_transport_a_call_waits_for_the_peer_to_register() {
    let [near, far] = failing_over_to_a_slow_nic(1, false);
    thread::scope(|scope| {
        let call = scope.spawn(|| near.write(&far, Some(STALL)));
        // Long enough to leave the silent rail, and then to stall.
        thread::sleep(2 * STALL);
        finish_registering(&far);
        assert_eq!(call.join().unwrap().unwrap(), Rdma);
    });
}

#[test]
fn local_memory_is_staged_while_it_is_being_registered() {
    let [near, far] = failing_over_to_a_slow_nic(0, false);
    let (outcome, reason) = (near.write(&far, Some(STALL)), near.reason(&far));
    finish_registering(&near);
    assert_eq!(outcome.unwrap(), Rdma);
    assert!(reason.contains("staged") && reason.contains("mlx5_4"), "{reason}");
}

#[test]
fn a_read_that_stops_staging_midway_probes_the_memory_first() {
    let [near, far] = failing_over_to_a_slow_nic(0, true);
    eventually("it has failed over", || near.write(&far, None).unwrap() == Rdma);
    near.region.write(0, &vec![0; BYTES as usize]).unwrap();
    let nic = near.machine.nic("mlx5_4");
    nic.cannot_access.store(true, SeqCst);
    nic.holds_completions.store(true, SeqCst);
    let all_staged = nic.chains_posted.load(SeqCst) + SLOTS as u64;
    let pieces = [Piece { local: 0, remote: 0, length: BYTES }];
    let batch = Batch::read(far.region.id(), &pieces, soon());
    thread::scope(|scope| {
        let call = scope.spawn(|| near.peer(&far).transfer_region(&near.region, &batch));
        let has_posted = |chains| nic.chains_posted.load(SeqCst) >= chains || call.is_finished();
        eventually("every slot is in flight", || has_posted(all_staged));
        finish_registering(&near);
        eventually("direct chains follow", || has_posted(all_staged + 4));
        nic.holds_completions.store(false, SeqCst);
        call.join().unwrap().unwrap();
    });
    assert!(contents(&near.region) == contents(&far.region));
}

#[test]
fn prepare_registers_with_the_nearest_nics_at_the_same_time() {
    let host = Machine::new(GB200, "node 1", &only("mlx5_4,mlx5_5")).start(false);
    let (memory, nics) = (vec![0u8; BYTES as usize], &host.machine.mocks);
    let before = host.machine.count(|nic| &nic.registrations_begun);
    nics.iter().for_each(|nic| nic.is_slow_to_register.store(true, SeqCst));
    thread::scope(|scope| {
        // SAFETY: the memory outlives the scope.
        let call = scope.spawn(|| unsafe { host.engine.prepare(memory.as_ptr() as u64, BYTES) });
        eventually("both have begun", || {
            host.machine.count(|it| &it.registrations_begun) == before + 2
        });
        assert!(!call.is_finished());
        nics.iter().for_each(|nic| nic.is_slow_to_register.store(false, SeqCst));
        call.join().unwrap().unwrap();
    });
}

#[test]
fn memory_that_a_nic_cannot_access_costs_one_connection_and_is_then_staged() {
    let [near, far] = pair(CLOUD, ["gpu 0"; 2], &only("mlx5_0"));
    near.machine.nic("mlx5_0").cannot_access.store(true, SeqCst);
    for _ in 0..5 {
        assert_eq!(near.write(&far, None).unwrap(), Rdma);
    }
    assert_eq!(near.machine.count(|nic| &nic.queue_pairs_made), 2);
    let reason = near.reason(&far);
    assert!(reason.contains("staged") && reason.contains("ACS"), "{reason}");
}

#[test]
fn a_link_that_dies_under_unused_connections_is_not_blamed_on_the_memory() {
    let [near, peers @ ..] =
        [(); 3].map(|()| Machine::new(CLOUD, "node 0", &only("mlx5_0")).start(true));
    for far in &peers {
        assert_eq!(near.peer(far).warm(far.region.id(), soon()).unwrap(), Rdma);
    }
    let nic = near.machine.nic("mlx5_0");
    nic.loses_packets.store(true, SeqCst);
    for far in &peers {
        assert_eq!(near.write(far, None).unwrap(), Tcp);
    }
    nic.loses_packets.store(false, SeqCst);
    eventually("RDMA is back", || near.write(&peers[0], None).unwrap() == Rdma);
    assert!(!near.reason(&peers[0]).contains("staged"), "{}", near.reason(&peers[0]));
}

#[test]
fn a_region_that_the_peers_nic_cannot_access_costs_one_connection() {
    let [near, far] = [(); 2].map(|()| Machine::new(CLOUD, "gpu 0", &only("mlx5_0")).start(true));
    far.machine.nic("mlx5_0").cannot_access.store(true, SeqCst);
    for _ in 0..5 {
        assert_eq!(near.write(&far, None).unwrap(), Tcp);
    }
    assert_eq!(near.machine.count(|nic| &nic.queue_pairs_made), 1);
    assert!(near.reason(&far).contains("cannot access"), "{}", near.reason(&far));
}
