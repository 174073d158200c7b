//! Stores that lend a segment for each NUMA node.

use super::cluster::*;
use crate::catalog::ClusterVersion;

/// The region of each segment has the number of its node.
fn add_split_store(cluster: &mut Cluster, host: &str, segment_bytes: u64) -> StoreId {
    let mut join = cluster.offer(host, 0);
    let segment =
        |node| SegmentOffer { region: RegionId(node), tier: Tier::Dram, bytes: segment_bytes };
    join.segments = vec![segment(0), segment(1)];
    numa_label::set(&mut join.labels, &[0, 1]);
    cluster.join(join)
}

fn from(host: &str, node: u32) -> PutTerms {
    PutTerms { near: host.into(), near_node: node.into(), ..terms() }
}

/// Puts `count` new blocks, and returns the host and region of each replica.
fn put(cluster: &mut Cluster, terms: &PutTerms, count: u64) -> Vec<(String, u64)> {
    let mut places = Vec::new();
    for key in keys(&format!("{}-", cluster.next_serial()), 0..count) {
        let key = [key];
        cluster.put_on(terms, &key, BLOCK);
        let routes = cluster.locate(&key, Purpose::Get, None).routes;
        places.extend(routes.into_iter().map(|route| (route.host, route.region.0)));
    }
    places
}

#[test]
fn a_writer_fills_its_node_then_its_host_in_pools_small_and_large() {
    for count in [2, 40] {
        let mut cluster = Cluster::new();
        (0..count).for_each(|n| _ = add_split_store(&mut cluster, &format!("h{n}"), 64 * BLOCK));
        cluster.fail_over();
        assert_eq!(put(&mut cluster, &from("h1", 1), 64), vec![("h1".into(), 1); 64]);
        assert_eq!(put(&mut cluster, &from("h1", 1), 32), vec![("h1".into(), 0); 32]);
        assert_eq!(cluster.status().counters["evictions"], 0);
        cluster.check();
    }
}

#[test]
fn copies_on_other_hosts_take_the_same_node_and_unsplit_stores_get_their_share() {
    let mut cluster = Cluster::new();
    ["a", "b"].iter().for_each(|host| _ = add_split_store(&mut cluster, host, 4 * MIB));
    let twice = PutTerms { replicas: 2, ..from("elsewhere", 0) };
    assert!(put(&mut cluster, &twice, 50).iter().all(|(_, node)| *node == 0));
    cluster.add_store("unsplit", 4 * MIB);
    let places = put(&mut cluster, &from("elsewhere", 0), 300);
    let share = places.iter().filter(|(host, _)| host == "unsplit").count();
    assert!((70..140).contains(&share), "{share}");
}

#[test]
fn in_a_full_store_each_gpu_keeps_to_its_node() {
    let mut cluster = Cluster::new();
    add_split_store(&mut cluster, "h", 1024 * BLOCK);
    let mut at_home = 0;
    for turn in 0..800 {
        let node = turn * 7 / 3 % 2;
        let places = put(&mut cluster, &from("h", node), 8);
        at_home += places.iter().filter(|it| turn >= 400 && it.1 == u64::from(node)).count();
    }
    assert!(at_home * 100 / (400 * 8) >= 90, "{at_home}");
}

#[test]
fn one_gpu_turns_over_both_nodes() {
    let mut cluster = Cluster::new();
    add_split_store(&mut cluster, "h", 512 * BLOCK);
    cluster.put_on(&from("h", 0), &keys("k", 0..4000), BLOCK);
    // The other node may be passed over for 1/32 of its size.
    assert!(cluster.present(&keys("k", 3100..4000)) >= 900 - 512 / 32);
}

#[test]
fn a_value_that_fits_only_both_nodes_together_is_refused_at_once() {
    let mut cluster = Cluster::new();
    add_split_store(&mut cluster, "h", MIB);
    let refusal = Grant::Refused(Shortage::TooLarge { size: MIB + 1, largest: MIB });
    assert_eq!(cluster.try_one(&from("h", 0), "large", MIB + 1), refusal);
    assert!(matches!(cluster.try_one(&from("h", 7), "fits", MIB), Grant::Write(_)));
}

#[test]
fn a_restarted_store_returns_with_every_segment_in_its_place_or_not_at_all() {
    let mut cluster = Cluster::new();
    cluster.leader.raise_version(ClusterVersion::AWAY_STORES, cluster.now);
    let store = add_split_store(&mut cluster, "h", MIB);
    let all = keys("k", 0..20);
    cluster.put_on(&from("h", 0), &all[..10], BLOCK);
    cluster.put_on(&from("h", 1), &all[10..], BLOCK);
    cluster.ask(Request::Suspend(Joined { cluster: CLUSTER, store }));

    let old = cluster.model(store).join.incarnation;
    for regions in [&[1, 0][..], &[0], &[1], &[0, 2], &[]] {
        let from = Earlier::Runs(regions.iter().map(|&region| (old, RegionId(region))).collect());
        let request = Return { from, ..cluster.return_of(store, true) };
        assert_eq!(cluster.ask(Request::Return(request)), Response::Refused(Refusal::UnknownStore));
    }
    cluster.bring_back(store, true).unwrap();
    assert_eq!(cluster.present(&all), 20);
    cluster.check();
}
