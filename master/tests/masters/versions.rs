//! Raising the cluster version. A master that is capped at version 1 stands in for an old release.

use std::num::NonZeroU16;
use std::time::Duration;

use kvmesh_master::{Master, MasterError};
use kvmesh_protocol::*;
use tempfile::TempDir;

use crate::support::*;

const CAPPED: Option<NonZeroU16> = Some(NonZeroU16::MIN);

/// Long enough for the leader to ask its members twice.
const TWO_SURVEYS: Duration = Duration::from_millis(2500);

fn version(caller: &mut Caller) -> u16 {
    caller.status().cluster_version.0.unwrap_or(1)
}

fn await_raise(caller: &mut Caller) {
    eventually("the version is raised", || (version(caller) == 3).then_some(()));
}

fn restart_with(group: &mut Group, id: MasterId, cap: Option<NonZeroU16>) {
    group.configs[id as usize - 1].settings.max_cluster_version = cap;
    group.restart(id);
}

#[test]
fn the_version_rises_only_while_every_member_runs_and_supports_it() {
    let mut group = Group::start_capped(3, CAPPED);
    let mut caller = group.caller();
    caller.add_store();
    caller.put(0..50);
    // Master 3 supports the latest version for a while, and is then down for a rollback.
    restart_with(&mut group, 3, None);
    restart_with(&mut group, 1, None);
    caller.change(MemberChange::Transfer(1)).unwrap();
    std::thread::sleep(TWO_SURVEYS);
    group.stop(3);
    restart_with(&mut group, 2, None);
    std::thread::sleep(TWO_SURVEYS);
    assert_eq!(version(&mut caller), 1);

    restart_with(&mut group, 3, CAPPED);
    caller.await_members(&[1, 2, 3]);
    restart_with(&mut group, 3, None);
    await_raise(&mut caller);
    caller.assert_has(0..50);
}

#[test]
fn a_new_cluster_has_the_latest_version_and_refuses_a_member_that_does_not() {
    let mut group = Group::start(3);
    let mut caller = group.caller();
    await_raise(&mut caller);
    let joiner = group.start_joiner();
    restart_with(&mut group, joiner.id, CAPPED);
    let refusal = caller.change(MemberChange::Add(joiner.clone())).unwrap_err();
    assert!(refusal.contains("has version 3 and master 4 supports only 1"), "{refusal}");
    restart_with(&mut group, joiner.id, None);
    caller.change(MemberChange::Add(joiner)).unwrap();
    caller.await_members(&[1, 2, 3, 4]);
}

#[test]
fn a_directory_is_refused_below_its_version_and_left_intact() {
    let dir = TempDir::new().unwrap();
    let latest = config(Some(dir.path()));
    let mut capped = latest.clone();
    capped.settings.max_cluster_version = CAPPED;
    {
        let master = Master::start(capped.clone()).unwrap();
        let mut caller = Caller::of(&master);
        caller.add_store();
        caller.put(0..50);
        assert_eq!(version(&mut caller), 1);
    }
    Caller::of(&Master::start(latest.clone()).unwrap()).put(50..60);
    let error = Master::start(capped).unwrap_err();
    assert!(matches!(error, MasterError::LaterRelease(_)), "{error}");
    assert!(error.to_string().contains("--max-cluster-version"), "{error}");
    Caller::of(&Master::start(latest).unwrap()).assert_has(0..60);
}
