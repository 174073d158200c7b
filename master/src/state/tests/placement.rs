use std::collections::BTreeSet;

use super::cluster::*;

fn hosts(cluster: &mut Cluster, key: &str) -> Vec<String> {
    cluster.stat(key).unwrap().replicas.into_iter().map(|replica| replica.host).collect()
}

fn share_on(cluster: &mut Cluster, terms: &PutTerms, host: &str, puts: u64) -> u64 {
    let blocks = keys(&format!("{}-", cluster.next_serial()), 0..puts);
    let lands_there = |key: &&String| {
        cluster.put_on(terms, &[(*key).clone()], BLOCK);
        hosts(cluster, key)[0] == host
    };
    100 * blocks.iter().filter(lands_there).count() as u64 / puts
}

#[test]
fn replicas_spread_over_zones_racks_and_hosts_in_pools_small_and_large() {
    for stores_per_host in [1, 5] {
        let mut cluster = Cluster::new();
        for host in ["a1x", "a1y", "a1z", "a2x", "b1x"] {
            for _ in 0..stores_per_host {
                let labels = [("zone", &host[..1]), ("rack", &host[1..2])];
                let labels = labels.map(|(name, value)| (name.into(), value.into())).into();
                let join = Join { labels, ..cluster.offer(host, 16 * BLOCK) };
                cluster.join(join);
            }
        }
        for (key, replicas) in keys("k", 0..400).into_iter().zip([2, 3, 5].into_iter().cycle()) {
            cluster.put_on(&PutTerms { replicas, ..terms() }, std::slice::from_ref(&key), BLOCK);
            let hosts = hosts(&mut cluster, &key);
            let distinct =
                |length| hosts.iter().map(|it| &it[..length]).collect::<BTreeSet<_>>().len();
            let wanted = usize::from(replicas);
            assert_eq!([1, 2, 3].map(distinct), [2, wanted.min(3), wanted], "{hosts:?}");
        }
        cluster.check();
    }
}

#[test]
fn a_writer_fills_its_own_host_first_and_evicts_nothing_while_there_is_room() {
    for count in [2, 40] {
        let mut cluster = Cluster::of(&vec![64 * BLOCK; count]);
        let near = PutTerms { near: "host-1".into(), ..terms() };
        assert_eq!(share_on(&mut cluster, &near, "host-1", 64), 100);
        for _ in 1..count {
            cluster.advance(SECOND / 10);
            assert_eq!(share_on(&mut cluster, &near, "host-1", 60), 0);
        }
        assert_eq!(cluster.status().counters["evictions"], 0);
    }
}

#[test]
fn one_writer_turns_over_the_whole_pool() {
    let mut cluster = Cluster::of(&[256 * BLOCK, 1024 * BLOCK]);
    cluster.put_on(&PutTerms { near: "host-0".into(), ..terms() }, &keys("k", 0..4000), BLOCK);
    assert_eq!(cluster.present(&keys("k", 3000..4000)), 1000);
}

#[test]
fn writers_on_every_host_write_locally_in_a_full_pool() {
    let mut cluster = Cluster::of(&[1024 * BLOCK; 3]);
    let mut at_home = 0;
    for turn in 0..1200 {
        let host = format!("host-{}", turn * 7 / 3 % 3);
        let share = share_on(&mut cluster, &PutTerms { near: host.clone(), ..terms() }, &host, 8);
        at_home += share * u64::from(turn >= 600);
    }
    assert!(at_home / 600 >= 90, "{}%", at_home / 600);
}

#[test]
fn an_empty_store_in_a_full_pool_gets_more_than_its_share_but_not_all() {
    let mut cluster = Cluster::of(&[256 * BLOCK; 3]);
    cluster.put(&keys("old", 0..1000), BLOCK);
    cluster.add_store("new", 1024 * BLOCK);
    let share = share_on(&mut cluster, &terms(), "new", 500);
    assert!((30..55).contains(&share), "{share}%");
}

fn report(cluster: &mut Cluster, client: u128, host: &str, unreachable: &[StoreId]) {
    let faults = unreachable.iter().map(|&store| (store, LinkFault::Unreachable)).collect();
    let (client, host) = (wire::Incarnation::from_bits(client), host.to_owned());
    cluster.ask(Request::Links(LinkReport {
        cluster: CLUSTER,
        client,
        host,
        pid: 1,
        is_in_use: true,
        faults,
    }));
    cluster.advance(SECOND / 10);
}

#[test]
fn a_few_clients_that_cannot_reach_a_store_do_not_take_it_from_the_rest() {
    let mut cluster = Cluster::new();
    let [store, _] = ["cut", "other"].map(|host| cluster.add_store(host, 16 * MIB));
    assert_eq!(share_on(&mut cluster, &PutTerms { avoid: vec![store], ..terms() }, "cut", 50), 0);
    cluster.ask(Request::Unreachable(CLUSTER, store));
    (0..8).for_each(|client| report(&mut cluster, client, "one", &[store]));
    report(&mut cluster, 8, "two", &[store]);
    assert!(cluster.status().healthy);

    (9..12).for_each(|client| report(&mut cluster, client, &format!("sound-{client}"), &[]));
    report(&mut cluster, 12, "three", &[store]);
    assert!(share_on(&mut cluster, &terms(), "cut", 50) > 20);
    assert_eq!(cluster.status().bad_links.0.unwrap().len(), 10);
    cluster.advance(17 * SECOND);
    assert_eq!(cluster.status().bad_links.0, None);
}

#[test]
fn idle_clients_that_cannot_reach_a_store_are_listed_and_do_not_count_against_it() {
    let mut cluster = Cluster::new();
    let faults = vec![(cluster.add_store("cut", 16 * MIB), LinkFault::Unreachable)];
    for number in 0..4 {
        let (client, host) = (wire::Incarnation::from_bits(number), number.to_string());
        let faults = faults.clone();
        let idle = LinkReport { cluster: CLUSTER, client, host, pid: 1, is_in_use: false, faults };
        cluster.ask(Request::Links(idle));
    }
    cluster.advance(SECOND);
    assert!(cluster.status().healthy);
    assert_eq!(cluster.status().bad_links.0.unwrap().len(), 4);
}

#[test]
fn a_store_that_most_hosts_cannot_reach_is_suspect_until_they_can() {
    let mut cluster = Cluster::new();
    let sick = cluster.add_store("sick", 16 * MIB);
    cluster.put(&["only".into()], BLOCK);
    let sound = cluster.add_store("sound", 16 * MIB);
    cluster.put_on(&PutTerms { replicas: 2, ..terms() }, &["both".into()], BLOCK);

    (0..3).for_each(|client| report(&mut cluster, client, &client.to_string(), &[sick]));
    assert_eq!(share_on(&mut cluster, &terms(), "sick", 50), 0);
    let routes = cluster.locate(&["both".into()], Purpose::Get, None).routes;
    assert!(routes.len() == 2 && routes.iter().all(|it| it.doubtful == (it.store == sick)));
    assert_eq!((cluster.status().healthy, cluster.get("only")), (false, Found::Missing));

    report(&mut cluster, 0, "0", &[]);
    assert!(share_on(&mut cluster, &terms(), "sick", 50) > 20);
    assert_eq!(hosts(&mut cluster, "only"), ["sick"]);

    cluster.ask(Request::Leave(Joined { cluster: CLUSTER, store: sound }));
    report(&mut cluster, 0, "0", &[sick]);
    assert!(matches!(cluster.try_one(&terms(), "last resort", BLOCK), Grant::Write(_)));
}

#[test]
fn a_silent_stores_keys_miss_and_can_be_stored_again_or_removed() {
    let mut cluster = Cluster::new();
    let silent = cluster.add_store("silent", 16 * MIB);
    let all = ["kept", "stored again", "removed"].map(String::from);
    cluster.put(&all, BLOCK);
    cluster.add_store("other", 16 * MIB);
    cluster.model(silent).silent = true;
    cluster.advance(2 * SECOND);
    assert_eq!(cluster.present(&all), 0);
    cluster.put(&all[1..2], BLOCK);
    cluster.edit(&all[2..], Edit::Remove);

    cluster.model(silent).silent = false;
    cluster.advance(SECOND);
    assert_eq!(hosts(&mut cluster, "kept"), ["silent"]);
    assert_eq!(hosts(&mut cluster, "stored again"), ["other"]);
    assert_eq!(cluster.get("removed"), Found::Missing);
    cluster.check();
}
