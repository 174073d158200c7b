//! Changing the group while it serves.

use std::sync::atomic::{AtomicBool, Ordering};

use kvmesh_master::{Master, MasterError};
use kvmesh_protocol::*;

use crate::support::*;

#[test]
fn a_lone_master_grows_into_a_group_that_outlives_it() {
    let mut group = Group::start(1);
    let joiners = [group.start_joiner(), group.start_joiner()];
    let mut caller = group.caller();
    caller.add_store();
    caller.put(0..100);
    joiners.into_iter().for_each(|it| caller.change(MemberChange::Add(it)).unwrap());
    caller.await_members(&[1, 2, 3]);
    caller.change(MemberChange::Remove(1)).unwrap();
    assert!(matches!(failure_of(group.master(1)), MasterError::Removed(1)));

    (2..=3).for_each(|id| group.restart(id));
    caller.await_members(&[2, 3]);
    caller.put(100..200);
    caller.assert_has(0..200);
}

#[test]
fn a_master_that_lost_its_disk_is_replaced_at_its_address() {
    let mut group = Group::start(3);
    let mut caller = group.caller();
    caller.add_store();
    caller.put(0..500);
    group.stop(1);
    std::fs::remove_dir_all(group.data_dir(1)).unwrap();
    let mut config = group.configs[0].clone();
    (config.id, config.join) = (4, true);
    let replacement = Master::start(config).unwrap();
    let member = Member { id: 4, address: replacement.address() };
    assert!(caller.change(MemberChange::Add(member.clone())).unwrap_err().contains("remove it"));

    caller.change(MemberChange::Remove(1)).unwrap();
    caller.change(MemberChange::Add(member)).unwrap();
    caller.await_members(&[2, 3, 4]);
    group.stop(2);
    caller.change(MemberChange::Transfer(4)).unwrap();
    caller.put(500..600);
    caller.assert_has(0..600);
}

#[test]
fn a_rolling_restart_loses_no_write() {
    let mut group = Group::start(3);
    let (mut caller, mut writer) = (group.caller(), group.caller());
    caller.add_store();
    let is_done = AtomicBool::new(false);
    let written = std::thread::scope(|scope| {
        let writing = scope.spawn(|| {
            let mut written = 0;
            while !is_done.load(Ordering::Relaxed) && written < 4000 {
                writer.put(written..written + 5);
                written += 5;
            }
            written
        });
        for id in 1..=3 {
            group.restart(id);
            let is_back = |it: &MasterStatus| it.role != MasterRole::Unreachable;
            eventually("it is back", || caller.status().masters.iter().all(is_back).then_some(()));
        }
        is_done.store(true, Ordering::Relaxed);
        writing.join().unwrap()
    });
    assert!(written > 0);
    caller.assert_has(0..written);
}

#[test]
fn a_learner_that_never_starts_costs_no_vote() {
    let group = Group::start(1);
    let mut caller = group.caller();
    let absent = Member { id: 2, address: fresh_address() };
    for _ in 0..2 {
        caller.change(MemberChange::Add(absent.clone())).unwrap();
    }
    caller.add_store();
    caller.put(0..50);
    assert_eq!(caller.status().masters[1].role, MasterRole::Unreachable);
    assert!(caller.change(MemberChange::Remove(1)).unwrap_err().contains("only voter"));
    for _ in 0..2 {
        caller.change(MemberChange::Remove(2)).unwrap();
    }
    assert!(caller.change(MemberChange::Add(absent)).unwrap_err().contains("id 2"));
    assert!(caller.change(MemberChange::Transfer(9)).unwrap_err().contains("not a member"));
}

#[test]
fn a_removal_that_would_lose_the_quorum_is_refused() {
    let mut group = Group::start(3);
    let mut caller = group.caller();
    group.stop(3);
    let response = caller.call(Request::ChangeMember(MemberChange::Remove(2)));
    assert!(matches!(response, Response::Refused(Refusal::Busy(_))), "{response:?}");
    assert_eq!(caller.status().masters.len(), 3);
}

#[test]
fn a_master_without_a_data_directory_takes_no_members() {
    let master = Master::start(config(None)).unwrap();
    let add = MemberChange::Add(Member { id: 2, address: fresh_address() });
    assert!(Caller::of(&master).change(add).unwrap_err().contains("--data-dir"));
}

#[test]
fn a_new_master_that_believes_itself_a_founder_is_told_to_join() {
    let group = Group::start(3);
    group.caller().await_members(&[1, 2, 3]);
    let mut config = group.configs[0].clone();
    (config.id, config.listen, config.data_dir) = (4, fresh_address(), Some(group.data_dir(4)));
    config.peers.push(Member { id: 4, address: config.listen.clone() });
    let error = failure_of(&Master::start(config).unwrap());
    assert!(error.to_string().contains("--join"), "{error}");
}
