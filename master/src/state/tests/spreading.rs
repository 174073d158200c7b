use std::time::Duration;

use super::cluster::*;
use crate::settings::Settings;
use crate::state::{ClusterVersion, HostId};

/// Hosts that have no store.
const FAR: &[&str] = &["a", "b", "c", "d", "e", "f", "g", "h"];
const COOLING: Duration = Duration::from_secs(25);

fn with_stores(mut cluster: Cluster, stores: usize) -> Cluster {
    (0..stores).for_each(|number| _ = cluster.add_store(&format!("host-{number}"), MIB));
    cluster.leader.raise_version(ClusterVersion::LATEST, cluster.now);
    cluster
}

fn on_first_store() -> PutTerms {
    PutTerms { near: "host-0".into(), ..terms() }
}

/// Stores of 256 blocks each, the first of which has a prefix of this many.
fn with_prefix(stores: usize, blocks: u64) -> (Cluster, Vec<String>) {
    let (mut cluster, prefix) = (with_stores(Cluster::new(), stores), keys("hot", 0..blocks));
    cluster.put_on(&on_first_store(), &prefix, BLOCK);
    (cluster, prefix)
}

/// Each host reads the keys once in each round. Ten rounds take a second.
fn read(cluster: &mut Cluster, hosts: &[&str], keys: &[String], rounds: usize) {
    for _ in 0..rounds {
        for host in hosts {
            let found = cluster.locate(keys, Purpose::Get, None).found;
            let replicas = found.iter().filter_map(|found| match found {
                Found::At(location) => Some((location.slot, location.placements[0].replica)),
                _ => None,
            });
            let confirm = Confirm { cluster: CLUSTER, replicas: replicas.collect() };
            let (host, id) = (Some(HostId::of(host)), cluster.next_serial());
            let origin = crate::state::Origin { host, prefix: None };
            cluster.leader.handle_from(origin, id, &Request::Confirm(confirm), cluster.now);
        }
        cluster.advance(SECOND / 10);
    }
}

fn hosts_of(cluster: &mut Cluster, key: &str) -> Vec<String> {
    let mut hosts: Vec<_> =
        cluster.stat(key).unwrap().replicas.into_iter().map(|it| it.host).collect();
    hosts.sort();
    hosts
}

fn replicas(cluster: &mut Cluster, keys: &[String]) -> usize {
    keys.iter().map(|key| hosts_of(cluster, key).len()).sum()
}

fn counter(cluster: &mut Cluster, name: &str) -> u64 {
    cluster.status().counters[name]
}

fn stall_stores(cluster: &mut Cluster, stalled: bool) {
    cluster.stores.values_mut().for_each(|store| store.stalled = stalled);
}

#[test]
fn a_prefix_spreads_while_it_is_hot_and_no_longer() {
    let (mut cluster, prefix) = with_prefix(4, 8);
    read(&mut cluster, FAR, &prefix, 10);
    assert_eq!(replicas(&mut cluster, &prefix), 32);
    let entries = cluster.log.len();
    read(&mut cluster, FAR, &prefix, 400);
    assert_eq!(cluster.log.len(), entries, "no replica comes or goes while the reads last");
    cluster.check();

    cluster.advance(COOLING);
    assert!(prefix.iter().all(|key| hosts_of(&mut cluster, key) == ["host-0"]));
    let names = ["hot_replicas_added", "hot_replicas_dropped", "hot_copied_bytes", "repairs"];
    assert_eq!(names.map(|name| counter(&mut cluster, name)), [24, 24, 24 * BLOCK, 0]);
    cluster.check();
}

#[test]
fn replicas_go_to_the_readers_hosts_and_are_limited_in_number() {
    let (mut cluster, prefix) = with_prefix(20, 1);
    read(&mut cluster, &["host-3", "host-5", "host-7"], &prefix, 20);
    assert_eq!(hosts_of(&mut cluster, &prefix[0]), ["host-0", "host-3", "host-5", "host-7"]);
    read(&mut cluster, FAR, &prefix, 20);
    assert_eq!(replicas(&mut cluster, &prefix), 8);
}

#[test]
fn few_hosts_rare_reads_and_an_old_cluster_version_spread_nothing() {
    let (mut cluster, prefix) = with_prefix(4, 2);
    read(&mut cluster, &FAR[..2], &prefix[..1], 50);
    for _ in 0..5 {
        read(&mut cluster, &FAR[..4], &prefix[1..], 1);
        cluster.advance(10 * SECOND);
    }
    assert_eq!(counter(&mut cluster, "hot_replicas_added"), 0);

    let mut old = Cluster::of(&[MIB; 4]);
    old.put(&prefix, BLOCK);
    read(&mut old, FAR, &prefix, 10);
    assert_eq!(replicas(&mut old, &prefix), 2);
}

#[test]
fn a_new_leader_keeps_the_replicas_that_are_still_read_and_drops_the_others() {
    let (mut cluster, prefix) = with_prefix(4, 8);
    read(&mut cluster, FAR, &prefix, 10);
    cluster.fail_over();
    cluster.advance(LinkReport::INTERVAL);
    read(&mut cluster, FAR, &prefix[..4], 200);
    assert_eq!(replicas(&mut cluster, &prefix[..4]), 16);
    assert_eq!(replicas(&mut cluster, &prefix[4..]), 4);
    assert_eq!(counter(&mut cluster, "hot_replicas_added"), 0);
    cluster.check();
}

#[test]
fn a_copy_does_not_outlive_a_removal_a_replacement_or_its_leader() {
    let (mut cluster, prefix) = with_prefix(4, 3);
    stall_stores(&mut cluster, true);
    read(&mut cluster, FAR, &prefix, 5);
    assert_eq!(cluster.stores.values().map(|it| it.working.len()).sum::<usize>(), 3);
    cluster.edit(&prefix[..1], Edit::Remove);
    cluster.put_on(&PutTerms { replace: true, ..terms() }, &prefix[1..2], BLOCK);
    cluster.fail_over();
    stall_stores(&mut cluster, false);
    cluster.advance(SECOND);
    assert_eq!(cluster.stat(&prefix[0]), Err(Absence::Removed));
    assert_eq!(replicas(&mut cluster, &prefix[1..]), 2);
    assert_eq!(counter(&mut cluster, "copies_dropped"), 2);
    assert_eq!(cluster.status().stores.iter().map(|it| it.used_bytes).sum::<u64>(), 2 * BLOCK);
    cluster.check();
}

#[test]
fn cooling_keeps_a_replica_on_a_store_that_answers() {
    let (mut cluster, prefix) = with_prefix(2, 1);
    read(&mut cluster, FAR, &prefix, 5);
    cluster.advance(10 * SECOND);
    assert_eq!(replicas(&mut cluster, &prefix), 2);
    cluster.model(StoreId(1)).silent = true;
    cluster.advance(8 * SECOND);
    assert_eq!(hosts_of(&mut cluster, &prefix[0]), ["host-1"]);
}

#[test]
fn a_drain_does_not_count_on_a_replica_whose_store_is_silent() {
    let (mut cluster, prefix) = with_prefix(2, 1);
    read(&mut cluster, FAR, &prefix, 5);
    cluster.add_store("spare", MIB);
    cluster.model(StoreId(2)).silent = true;
    cluster.advance(2 * SECOND);
    cluster.ask(Request::ChangeStore(StoreChange::Drain(StoreId(1))));
    cluster.advance(COOLING);
    assert_eq!(hosts_of(&mut cluster, &prefix[0]), ["spare"]);
    cluster.check();
}

#[test]
fn cooling_keeps_replicas_in_different_zones() {
    let (mut cluster, prefix) = (with_stores(Cluster::new(), 0), keys("hot", 0..1));
    let add_store = |cluster: &mut Cluster, host: &str| {
        let labels = [("zone".into(), host[..1].into())].into();
        let join = Join { labels, ..cluster.offer(host, MIB) };
        cluster.join(join);
    };
    add_store(&mut cluster, "a1");
    add_store(&mut cluster, "a2");
    cluster.put_on(&PutTerms { replicas: 2, ..terms() }, &prefix, BLOCK);
    add_store(&mut cluster, "b1");
    read(&mut cluster, FAR, &prefix, 10);
    cluster.advance(COOLING);
    let hosts = hosts_of(&mut cluster, &prefix[0]);
    assert_eq!(hosts.iter().map(|it| &it[..1]).collect::<Vec<_>>(), ["a", "b"]);
}

#[test]
fn a_full_pool_gives_up_a_sixteenth_at_most() {
    let (mut cluster, cold) = (with_stores(Cluster::new(), 4), keys("cold", 0..1024));
    cluster.put(&cold, BLOCK);
    let prefix = keys("hot", 0..64);
    cluster.put(&prefix, BLOCK);
    let before = cluster.present(&cold);
    read(&mut cluster, FAR, &prefix, 50);
    assert_eq!(replicas(&mut cluster, &prefix), 64 + 64);
    assert_eq!(before - cluster.present(&cold), 64);
    cluster.check();
}

#[test]
fn borrowed_space_is_given_back_as_the_pool_fills() {
    let (mut cluster, prefix) = with_prefix(4, 64);
    read(&mut cluster, FAR, &prefix, 30);
    assert_eq!(replicas(&mut cluster, &prefix), 256);
    for some in keys("new", 0..1024).chunks(16) {
        cluster.put(some, BLOCK);
        read(&mut cluster, FAR, &prefix, 1);
    }
    assert!((65..=128).contains(&replicas(&mut cluster, &prefix)));
    cluster.check();
}

#[test]
fn a_put_that_needs_the_space_of_an_extra_replica_does_not_evict_the_object() {
    let (mut cluster, prefix) = with_prefix(1, 4);
    cluster.add_store("large", 2 * MIB);
    read(&mut cluster, FAR, &prefix, 5);
    assert_eq!(replicas(&mut cluster, &prefix), 8);
    cluster.put(&["whole segment".into()], 2 * MIB);
    assert!(prefix.iter().all(|key| hosts_of(&mut cluster, key) == ["host-0"]));
    cluster.check();
}

#[test]
fn extra_replicas_count_against_no_quota_and_a_hard_pin_has_none() {
    let (mut cluster, prefix) = with_prefix(4, 4);
    let quota = NamespaceChange::Quota(Some(4 * BLOCK));
    cluster.ask(Request::ChangeNamespace(NAMESPACE.into(), quota));
    read(&mut cluster, FAR, &prefix, 10);
    assert_eq!(replicas(&mut cluster, &prefix), 16);
    let namespace = cluster.leader.namespaces().remove(0);
    assert_eq!((namespace.used_bytes, namespace.quota_bytes), (4 * BLOCK, Some(4 * BLOCK)));

    cluster.edit(&prefix, Edit::Pin(Pin::Hard));
    read(&mut cluster, FAR, &prefix, 10);
    assert_eq!(replicas(&mut cluster, &prefix), 4);
    cluster.check();
}

#[test]
fn repair_goes_first() {
    let settings = Settings { repair_bytes_per_second: 160 * KIB, ..Settings::default() };
    let mut cluster = with_stores(Cluster::with(settings), 4);
    let prefix = keys("hot", 0..4);
    cluster.put_on(&PutTerms { near: "host-1".into(), ..terms() }, &prefix, BLOCK);
    cluster.put_on(&PutTerms { replicas: 2, ..on_first_store() }, &keys("twice", 0..40), BLOCK);
    cluster.ask(Request::Leave(Joined { cluster: CLUSTER, store: StoreId(1) }));
    cluster.advance(SECOND / 2);
    for _ in 0..25 {
        read(&mut cluster, FAR, &prefix, 1);
        assert!(cluster.status().under_replicated > 0);
        assert_eq!(counter(&mut cluster, "hot_replicas_added"), 0);
    }
    read(&mut cluster, FAR, &prefix, 50);
    assert_eq!((cluster.status().under_replicated, replicas(&mut cluster, &prefix)), (0, 12));
}
