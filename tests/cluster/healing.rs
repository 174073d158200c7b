//! Stores fail, come and go, and the cluster makes up for it.

use std::time::{Duration, Instant};

use kvmesh::{Absence, Client, ErrorKind, PutOptions, StoreState};

use crate::support::relay::Relay;
use crate::support::*;

fn hosts(client: &Client, key: &String) -> Vec<String> {
    let info = client.stat(&[key]).remove(0).unwrap().unwrap();
    info.replicas.into_iter().map(|replica| replica.host).collect()
}

#[test]
fn killing_one_of_three_stores_fails_no_call_and_both_copies_come_back() {
    const SIZE: usize = 32 * KIB;
    let mut cluster = Cluster::start(1, &["128MiB"; 3]);
    let clients = ["shm", "tcp"].map(|transport| cluster.client_over(transport));
    let (two, mut all) = (PutOptions::default().replicas(2), keys("before", 600));
    for (batch, client) in all.chunks(10).zip(clients.iter().cycle()) {
        put_all(client, batch, SIZE, &two);
    }
    let victim = hosts(&clients[0], &all[0]).remove(0);
    cluster.stores[victim["host-".len()..].parse::<usize>().unwrap()].kill();
    let killed = Instant::now();

    wait_until("the repair", || {
        for client in &clients {
            let batch = keys(&format!("after/{}", all.len()), 1);
            put_all(client, &batch, SIZE, &two);
            all.extend(batch);
            assert_stored(client, &all[fastrand::usize(..590)..][..10], SIZE);
        }
        std::thread::sleep(Duration::from_millis(50));
        let status = clients[0].admin().status().unwrap();
        status.stores.len() == 2 && status.under_replicated == 0
    });
    println!("both copies were back after {:.1?}", killed.elapsed());
    for key in &all {
        let hosts = hosts(&clients[0], key);
        assert!(hosts.len() == 2 && !hosts.contains(&victim), "{key} is on {hosts:?}");
    }
    // Only the repaired copies can serve some of these.
    let survivor = cluster.stores.iter_mut().position(|store| store.exited().is_none()).unwrap();
    cluster.stores[survivor].kill();
    assert_stored(&clients[1], &all, SIZE);
}

#[test]
fn a_store_that_was_given_up_returns_with_its_contents() {
    let cluster = Cluster::start_with(1, &["8MiB"], &["--lost-after", "2s"]);
    let (client, keys) = (cluster.client(), keys("kept", 10));
    put_all(&client, &keys, 100 * KIB, &PutOptions::default());
    cluster.stores[0].pause();
    cluster.wait_for_status("the store to be away", |status| status.stores.is_empty());
    assert_eq!(client.stat(&keys[..1]), [Ok(Err(Absence::Lost))]);

    cluster.stores[0].resume();
    cluster.wait_until_healthy(1);
    assert_stored(&client, &keys, 100 * KIB);
}

#[test]
fn a_store_that_was_forgotten_rejoins_empty() {
    let flags = ["--lost-after", "2s", "--keep-memory-for", "1ms"];
    let cluster = Cluster::start_with(1, &["8MiB"], &flags);
    let client = cluster.client();
    client.put("key", b"before").unwrap();
    cluster.stores[0].pause();
    cluster.wait_for_status("the store to be forgotten", |it| it.counters["objects_lost"] == 1);
    assert_eq!(client.get("key").unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(client.stat(&["key"]), [Ok(Err(Absence::Lost))]);

    cluster.stores[0].resume();
    cluster.wait_until_healthy(1);
    assert!(client.put("key", b"after").unwrap().written);
    assert_eq!(cluster.client_over("tcp").get("key").unwrap(), b"after");
}

#[test]
fn a_store_restarted_on_its_port_is_never_taken_for_the_old_one() {
    let (mut cluster, address) = (Cluster::start(1, &[]), free_address());
    let flags = ["--memory", "8MiB", "--listen", &address, "--host", "same"];
    let clients = ["shm", "tcp"].map(|transport| cluster.client_over(transport));
    for version in 0..3 {
        let store = cluster.add_store(&flags);
        for (client, key) in clients.iter().zip(["one", "two"]) {
            assert!(client.put(key, value(key, version, MIB)).unwrap().written);
        }
        for (client, key) in clients.iter().zip(["two", "one"]) {
            assert!(client.get(key).unwrap() == value(key, version, MIB));
            assert_eq!(client.lookup(&[key]).unwrap().prefix(), 1);
        }
        cluster.stores[store].kill();
    }
}

#[test]
fn a_drained_store_leaves_with_nothing_lost() {
    let mut cluster = Cluster::start(1, &["32MiB"]);
    let (client, keys) = (cluster.client(), keys("moved", 200));
    put_all(&client, &keys, 100 * KIB, &PutOptions::default());
    cluster.add_store(&["--memory", "32MiB"]);
    client.admin().drain_store(cluster.status().stores[0].id).unwrap();
    wait_until("the drain", || {
        assert_stored(&client, &keys, 100 * KIB);
        client.admin().status().unwrap().stores[0].state == StoreState::Drained
    });
    assert!(cluster.stores[0].terminate().success());
    assert_eq!(cluster.status().stores.len(), 1);
    assert_stored(&client, &keys, 100 * KIB);
}

#[test]
fn losing_a_store_full_of_keys_costs_no_other_store_and_no_call() {
    let mut cluster = Cluster::start_with(1, &["1GiB"], &["--lost-after", "5s"]);
    let client = cluster.client();
    for batch in 0..3 {
        put_all(&client, &keys(&batch.to_string(), 100_000), 8, &PutOptions::default());
    }
    cluster.add_store(&["--memory", "8MiB"]);
    let (mut there, kept) = (PutOptions::default(), keys("kept", 10));
    there.near = Some("host-1".to_owned());
    cluster.stores[0].kill();
    put_all(&client, &kept, KIB, &there);
    let survivor = cluster.status().stores.pop().unwrap().id;

    let mut slowest = Duration::ZERO;
    wait_until("the sweep", || {
        let started = Instant::now();
        assert_stored(&client, &kept, KIB);
        slowest = slowest.max(started.elapsed());
        client.admin().status().unwrap().objects == 10
    });
    println!("the slowest get took {slowest:.1?}");
    assert_eq!(cluster.wait_until_healthy(1).stores[0].id, survivor);
}

#[test]
fn a_store_whose_data_traffic_is_dropped_is_worked_around() {
    let mut cluster = Cluster::start(1, &[]);
    let inside = free_address();
    let relay = Relay::to(&inside);
    cluster.add_store(&["--memory", "32MiB", "--listen", &inside, "--advertise", &relay.address]);
    cluster.add_store(&["--memory", "32MiB"]);
    // Each of these would rather use the store that is about to be cut off.
    let mut options = Cluster::options_for(&cluster.address(), "tcp");
    options.host = "host-0".to_owned();
    let [reader, writer, hasty] = [(); 3].map(|()| Client::connect(&options).unwrap());
    let hasty = hasty.with_timeout(Duration::from_secs(1));
    let (before, after) = (keys("before", 20), keys("after", 20));
    put_all(&writer, &before, 10 * KIB, &PutOptions::default().replicas(2));

    relay.drop_requests();
    std::thread::scope(|scope| {
        scope.spawn(|| assert_stored(&reader, &before, 10 * KIB));
        // A deadline shorter than the usual patience with a store must not keep a client on it.
        scope.spawn(|| wait_until("a hasty get", || hasty.get(&before[0]).is_ok()));
        put_all(&writer, &after, 10 * KIB, &PutOptions::default());
    });
    assert!(after.iter().all(|key| hosts(&writer, key) == ["host-1"]));
    assert_stored(&reader, &after, 10 * KIB);
    assert_eq!(cluster.status().stores.len(), 2);
}

#[test]
fn a_new_empty_store_does_not_take_all_the_writes() {
    let mut cluster = Cluster::start(1, &["4MiB"; 3]);
    let client = cluster.client();
    let put_singly = |keys: &[String]| {
        keys.chunks(1).for_each(|key| put_all(&client, key, 32 * KIB, &PutOptions::default()));
    };
    put_singly(&keys("full", 500));
    cluster.add_store(&["--memory", "64MiB"]);
    put_singly(&keys("later", 200));
    let share = cluster.status().stores[3].replicas;
    assert!((30..180).contains(&share), "the new store took {share} of 200 writes");
}

#[test]
fn a_store_that_advertises_an_unreachable_address_cannot_join() {
    let (cluster, nowhere) = (Cluster::start(1, &[]), free_address());
    let flags = ["store", "--memory", "8MiB", "--advertise", &nowhere];
    let mut store = Process::spawn(cluster.command().args(flags));
    assert_eq!(store.wait().code(), Some(1));
    assert!(store.log().contains(&nowhere), "{}", store.log());
    assert!(cluster.status().stores.is_empty());
}
