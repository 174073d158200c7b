//! Upgrades from the last release, and rollbacks to it. `scripts/test-upgrade` builds the release
//! and runs these.

mod mixed;
#[path = "../support/mod.rs"]
mod support;

use std::time::Duration;

use kvmesh::{Client, Tier};
use tempfile::TempDir;

use crate::mixed::Build::{New, Old};
use crate::mixed::{Build, Mixed};
use crate::support::{assert_stored, keys, value, wait_until};

const CAPPED: &[&str] = &["--max-cluster-version=1"];

fn cluster_version(cluster: &Mixed) -> u64 {
    cluster.run(New, &["status"])["cluster_version"].as_u64().unwrap()
}

#[track_caller]
fn assert_not_raised(cluster: &Mixed) {
    // The leader asks its members once a second.
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(cluster_version(cluster), 1);
}

/// Keeps a follower down until the leader has dropped the log that it lacks.
fn restart_from_a_snapshot(cluster: &mut Mixed, n: usize, build: Build) {
    assert_ne!(cluster.leader(), n);
    cluster.stop_master(n);
    cluster.await_rounds(40);
    cluster.start_master(n, build, &[]);
    wait_until("a snapshot", || cluster.masters[n].log().contains("caught up from a snapshot"));
}

#[test]
#[ignore = "needs the release; run scripts/test-upgrade"]
fn no_call_fails_and_nothing_is_lost_in_a_rolling_upgrade() {
    let mut cluster = Mixed::start(3, 3, "128MiB");
    cluster.start_loads();

    println!("a new store and a new follower, under an old leader");
    cluster.lead(2);
    cluster.drain_and_restart_store(0, New);
    restart_from_a_snapshot(&mut cluster, 0, New);

    println!("old followers under a new leader");
    cluster.lead(0);
    restart_from_a_snapshot(&mut cluster, 1, Old);
    cluster.lead(1);
    cluster.lead(0);

    println!("the new leader and the new store are rolled back");
    cluster.restart_master(0, Old, &[]);
    cluster.lead(0);
    cluster.drain_and_restart_store(0, Old);

    println!("one old master holds the version back, even while it is down");
    cluster.restart_master(0, New, &[]);
    cluster.restart_master(1, New, &[]);
    cluster.lead(0);
    assert_not_raised(&cluster);
    cluster.stop_master(2);
    assert_not_raised(&cluster);

    println!("with the version capped, a master is rolled back although all were new");
    cluster.start_master(2, New, CAPPED);
    cluster.drain_and_restart_store(0, New);
    cluster.drain_and_restart_store(1, New);
    assert_not_raised(&cluster);
    cluster.restart_master(0, Old, &[]);
    cluster.lead(0);
    cluster.restart_master(0, New, &[]);

    println!("the version is raised, under old clients and an old store");
    cluster.restart_master(2, New, &[]);
    wait_until("version 3", || cluster_version(&cluster) == 3);
    cluster.lead(1);
    cluster.drain_and_restart_store(2, New);

    println!("the old binary refuses the directory, and leaves it usable");
    cluster.stop_master(0);
    let mut old = cluster.spawn_master(0, Old, &[]);
    assert_eq!(old.wait().code(), Some(1));
    let log = old.log();
    assert!(log.contains("format version 3") && log.contains("or a later one"), "{log}");
    cluster.start_master(0, New, &[]);
    cluster.lead(0);
    wait_until("repair", || cluster.run(Old, &["status"])["under_replicated"] == 0);
}

const OBJECT: usize = 50_000;

/// Stores objects, and returns the keys of those that are surely on disk.
fn put_on_disk(client: &Client, prefix: &str) -> Vec<String> {
    // Only the coldest part of memory is copied down, so the last need others behind them.
    const BEHIND: usize = 12;
    let mut keys = keys(prefix, 40 + BEHIND);
    for (at, key) in keys.iter().enumerate() {
        client.put(key, value(key, 0, OBJECT)).unwrap();
        let Some(older) = at.checked_sub(BEHIND) else { continue };
        wait_until("a demotion", || {
            let object = client.stat(&keys[older..=older]).remove(0).unwrap().unwrap();
            object.replicas.iter().any(|replica| replica.tier == Tier::Disk)
        });
    }
    keys.truncate(keys.len() - BEHIND);
    keys
}

#[test]
#[ignore = "needs the release; run scripts/test-upgrade"]
fn each_build_serves_the_disk_that_the_other_wrote() {
    let mut cluster = Mixed::start(1, 1, "1MiB");
    let (client, mut stored) = (cluster.client(), Vec::new());
    let steps = [(Old, New), (New, New), (New, Old), (Old, Old)];
    for (step, (master, store)) in steps.into_iter().enumerate() {
        stored.extend(put_on_disk(&client, &format!("step-{step}")));
        cluster.restart_master(0, master, if let New = master { CAPPED } else { &[] });
        cluster.restart_store(0, store);
        stored.chunks(4).for_each(|keys| assert_stored(&client, keys, OBJECT));
        // Empties the memory, so that the next objects are the coldest.
        cluster.restart_store(0, store);
    }
}

#[test]
#[ignore = "needs the release; run scripts/test-upgrade"]
fn a_store_with_a_memory_directory_works_with_old_masters_and_clients() {
    let (mut cluster, memory) = (Mixed::start(1, 1, "4MiB"), TempDir::new_in("/dev/shm").unwrap());
    let file = memory.path().join("value").display().to_string();
    cluster.keep_memory_in(memory.path());
    cluster.restart_store(0, New);
    let client = cluster.client();
    client.put("key", b"before").unwrap();

    println!("under an old master it restarts empty");
    cluster.restart_store(0, New);
    assert!(client.put("key", b"after").unwrap().written);

    println!("once the version is raised it returns, and old clients reach it over tcp");
    cluster.restart_master(0, New, &[]);
    wait_until("version 3", || cluster_version(&cluster) == 3);
    cluster.restart_store(0, New);
    assert_eq!(cluster.run(Old, &["get", "key", "--output", &file])["transport"], "tcp");
    cluster.run(Old, &["put", "copy", &file]);
    assert_eq!(client.get("copy").unwrap(), b"after");
}
