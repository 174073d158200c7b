//! Elections, replication and catching up.

use kvmesh_master::{Master, MasterError};
use kvmesh_protocol::wire::Token;
use kvmesh_protocol::*;

use crate::support::*;

fn filled(size: u64) -> (Group, Caller) {
    let group = Group::start(size);
    let mut caller = group.caller();
    caller.add_store();
    caller.put(0..100);
    caller.await_members(&Vec::from_iter(1..=size));
    (group, caller)
}

fn a_follower(caller: &mut Caller) -> MasterId {
    caller.leader() % 3 + 1
}

#[test]
fn five_masters_outlive_two_leaders() {
    let (mut group, mut caller) = filled(5);
    for round in 1..=2 {
        group.stop(caller.leader());
        caller.put(round * 100..(round + 1) * 100);
    }
    caller.assert_has(0..300);
    let status = caller.status();
    let unreachable = status.masters.iter().filter(|it| it.role == MasterRole::Unreachable);
    assert!(unreachable.count() >= 2 && status.durable && !status.healthy);
}

#[test]
fn a_follower_points_to_the_leader() {
    let (group, mut caller) = filled(3);
    eventually("a follower redirects", || {
        let (leader, follower) = (caller.leader(), a_follower(&mut caller));
        let response = Connection::to(group.master(follower)).call(locate(0..1)).unwrap();
        let Response::View(view) = response else { return None };
        assert_eq!((view.id, &view.members), (follower, &group.configs[0].peers));
        (!view.serving && view.leader == Some(leader)).then_some(())
    });
}

#[test]
fn a_member_that_missed_the_compacted_log_catches_up_and_can_lead() {
    let (mut group, mut caller) = filled(3);
    let absent = a_follower(&mut caller);
    group.stop(absent);
    caller.put(100..1500);
    group.restart(absent);
    caller.await_members(&[1, 2, 3]);
    // What it received must also be what it starts from.
    group.restart(absent);
    caller.change(MemberChange::Transfer(absent)).unwrap();
    caller.put(1500..1600);
    caller.assert_has(0..1600);
}

#[test]
fn every_key_survives_a_restart_of_all_masters() {
    let (mut group, mut caller) = filled(3);
    caller.put(100..1000);
    let cluster = caller.status().cluster;
    (1..=3).for_each(|id| group.stop(id));
    (1..=3).for_each(|id| group.restart(id));
    caller.put(1000..1100);
    caller.assert_has(0..1100);
    assert_eq!(caller.status().cluster, cluster);
}

#[test]
fn a_leader_without_a_quorum_acknowledges_nothing_and_forgets_what_it_decided() {
    let (mut group, mut caller) = filled(3);
    let Response::Epoch(epoch) = caller.call(Request::OpenEpoch) else { panic!("no epoch") };
    let leader = caller.leader();
    let others: Vec<_> = (1..=3).filter(|id| *id != leader).collect();
    others.iter().for_each(|id| group.stop(*id));
    let mut connection = Connection::to(group.master(leader));
    connection.send(1, reserve(WriteId { epoch, sequence: 1, settled_below: 1 }, &[7000])).unwrap();
    connection.send(2, locate(7001..7002)).unwrap();
    for _ in 0..2 {
        assert!(matches!(connection.receive().unwrap().response, Response::View(_)));
    }

    // The others go on at addresses that it does not know, and so overwrite its last entry.
    let known = group.configs.clone();
    let elsewhere = others.iter().map(|&id| Member { id, address: fresh_address() });
    let mut peers: Vec<_> = elsewhere.collect();
    peers.push(Member { id: leader, address: fresh_address() });
    for Member { id, address } in &peers[..2] {
        let config = &mut group.configs[*id as usize - 1];
        (config.listen, config.peers) = (address.clone(), peers.clone());
        group.restart(*id);
    }
    Caller::new(peers[..2].iter().map(|it| it.address.clone()).collect()).put(100..125);
    others.iter().for_each(|id| group.stop(*id));
    group.configs = known;
    others.iter().for_each(|id| group.restart(*id));

    caller.change(MemberChange::Transfer(leader)).unwrap();
    caller.put(7000..7001);
    caller.assert_has(0..125);
    assert!(group.master(leader).failure().is_none());
}

#[test]
fn a_wiped_member_is_refused_under_its_old_id() {
    let (mut group, mut caller) = filled(3);
    group.stop(2);
    std::fs::remove_dir_all(group.data_dir(2)).unwrap();
    group.restart(2);
    let error = failure_of(group.master(2));
    assert!(matches!(error, MasterError::LostData(2)), "{error}");
    assert!(error.to_string().contains("kvmesh member remove"));
    caller.put(100..200);
    caller.assert_has(0..200);
}

#[test]
fn a_data_directory_of_another_cluster_stops_only_its_own_master() {
    let ((mut ours, mut caller), (mut theirs, mut other_caller)) = (filled(3), filled(3));
    let cluster = other_caller.status().cluster;
    eventually("it knows its cluster", || Connection::to(theirs.master(3)).view().cluster);
    (1..=3).for_each(|id| theirs.stop(id));
    ours.configs[2].data_dir = Some(theirs.data_dir(3));
    ours.restart(3);
    let error = failure_of(ours.master(3));
    assert!(matches!(error, MasterError::OtherCluster { ours, .. } if ours == cluster), "{error}");
    caller.put(100..200);
    caller.assert_has(0..200);
}

#[test]
fn a_master_with_another_token_stays_outside() {
    let (mut group, mut caller) = filled(3);
    group.stop(3);
    let mut config = group.configs[2].clone();
    config.trust.token = Token::new("another");
    let _outsider = Master::start(config).unwrap();
    caller.put(100..200);
    assert_eq!(caller.status().masters[2].role, MasterRole::Unreachable);
}
