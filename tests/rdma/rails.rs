//! Striping, and rails that fail.

use std::thread;
use std::time::{Duration, Instant};

use kvmesh_transfer::{Batch, ErrorKind, Transport};

use crate::rig::{
    Lossy, Pair, Unplugged, bytes_on_rail, contents, has_lost_one, ip, queue_pairs, whole,
};
use crate::support::{MIB, value, wait_for, wait_until};

/// Transfers new patterns until one has crossed both rails, and returns the next version.
fn use_both_rails(pair: &Pair, mut version: u64) -> u64 {
    wait_for("both rails to carry one transfer", || {
        let before = [0, 1].map(bytes_on_rail);
        assert_eq!(pair.transfer(true, version).unwrap(), Transport::Rdma);
        version += 1;
        [0, 1].iter().all(|&rail| bytes_on_rail(rail) > before[rail] + MIB / 4).then_some(version)
    })
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn a_rail_that_goes_down_in_mid_transfer_fails_no_call_and_is_taken_back() {
    let pair = Pair::new("rdma", 24 * MIB);
    let mut version = use_both_rails(&pair, 0);
    for (rail, write) in [(0, true), (1, false)] {
        let earlier = queue_pairs(rail);
        // The transfer may win the race with the command that takes the rail down.
        wait_until("a connection to break under a transfer", || {
            let before = bytes_on_rail(rail);
            thread::scope(|scope| {
                let transfer = scope.spawn(|| pair.transfer(write, version));
                wait_until("bytes to flow", || {
                    bytes_on_rail(rail) > before + MIB || transfer.is_finished()
                });
                let _down = Unplugged::new(rail);
                assert_eq!(transfer.join().unwrap().unwrap(), Transport::Rdma);
            });
            version = use_both_rails(&pair, version + 1);
            has_lost_one(rail, &earlier)
        });
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn a_rail_that_drops_packets_with_its_link_up_is_left_within_a_timeout_of_one_second() {
    const TIMEOUT: Duration = Duration::from_secs(1);
    let (pair, pieces, mut version) = (Pair::new("rdma", MIB), whole(MIB), 0);
    // A busy emulator may miss any one deadline, so each try starts again from two working rails.
    let took = wait_for("one call to meet the lossy rail and succeed", || {
        version = use_both_rails(&pair, version + 1);
        let (bytes, earlier) = (value("lossy", version, MIB), queue_pairs(0));
        pair.local.write(0, &bytes).unwrap();
        let (_lossy, start) = (Lossy::new(), Instant::now());
        let mut batch = Batch::write(pair.remote.id(), &pieces, start + TIMEOUT);
        // As the store's client sets it.
        batch.stall = Some(TIMEOUT / 3);
        pair.peer.transfer_region(&pair.local, &batch).ok()?;
        let took = start.elapsed();
        assert!(contents(&pair.remote) == bytes);
        has_lost_one(0, &earlier).then_some(took)
    });
    println!("the call took {took:.0?}");
    assert!(kvmesh_transfer::rdma::report().ports.iter().all(|port| port.active));
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn with_every_rail_down_tcp_stands_in_or_the_call_says_why_it_failed() {
    let (lenient, strict) = (Pair::new("rdma,tcp", MIB), Pair::new("rdma", MIB));
    for pair in [&lenient, &strict] {
        assert_eq!(pair.transfer(true, 0).unwrap(), Transport::Rdma);
    }
    let down = [0, 1].map(Unplugged::new);
    assert_eq!(lenient.transfer(true, 1).unwrap(), Transport::Tcp);
    assert!(lenient.peer.passed_over().iter().any(|(transport, why)| {
        *transport == Transport::Rdma && why.contains("rxe") && why.contains("check")
    }));
    let error = strict.transfer(true, 1).unwrap_err();
    assert_eq!((error.kind(), error.may_still_land()), (ErrorKind::NoTransport, false), "{error}");

    drop(down);
    assert_eq!(strict.transfer(true, 2).unwrap(), Transport::Rdma);
    wait_until("RDMA to be taken back", || lenient.transfer(false, 3).unwrap() == Transport::Rdma);
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn ports_with_unequal_mtus_carry_bytes_both_ways() {
    let ports = kvmesh_transfer::rdma::report().ports;
    assert_eq!([ports[1].mtu, ports[3].mtu], [4096, 2048]);
    let _other = Unplugged::new(0);
    let pair = Pair::new("rdma", MIB);
    for write in [true, false] {
        assert_eq!(pair.transfer(write, write.into()).unwrap(), Transport::Rdma);
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn a_routable_gid_is_found_behind_a_hole_in_the_table() {
    ip("address add 203.0.113.1/24 dev near0");
    ip("address del 192.0.2.1/24 dev near0");
    let port = wait_for("the GID table to follow", || {
        let port = kvmesh_transfer::rdma::report().ports.remove(0);
        let indices: Vec<_> = port.gids.iter().map(|gid| gid.index).collect();
        (indices == [0, 2]).then_some(port)
    });
    ip("address add 192.0.2.1/24 dev near0");
    ip("address del 203.0.113.1/24 dev near0");
    assert_eq!(port.chosen_gid.unwrap().address.to_string(), "::ffff:203.0.113.1");
    assert_eq!(port.reason, "RoCE v2 with a routable IPv4 address");
}
