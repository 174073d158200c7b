//! Stores that one client cannot reach, or that nobody can.

use std::time::{Duration, Instant};

use kvmesh::{Client, ErrorKind, LinkFault, PutOptions, StoreState};

use crate::support::site::{PATIENT, Site};
use crate::support::*;

/// Far more than a call needs that fails at once, and far less than its timeout.
const AT_ONCE: Duration = Duration::from_secs(10);

fn put_singly(client: &Client, keys: &[String]) {
    keys.chunks(1).for_each(|key| put_all(client, key, KIB, &PutOptions::default()));
}

#[test]
#[ignore = "needs network namespaces and iproute2: scripts/test runs it where there are any"]
fn a_firewalled_client_takes_no_store_from_the_others_and_is_named() {
    network::in_sandbox(|| {
        let site = Site::start(4, "8MiB", PATIENT);
        (1..4).for_each(|store| site.client_host(0).cut_from(site.store_host(store)));
        site.with_client(0, |firewalled| {
            put_singly(firewalled, &keys("firewalled", 40));
            let cluster = site.wait_for_bad_links(firewalled, LinkFault::Unreachable, 1..4);
            assert!(cluster.status.healthy);
            site.with_client(1, |healthy| {
                let keys = keys("healthy", 384);
                put_all(healthy, &keys, 64 * KIB, &PutOptions::default());
                assert_stored(healthy, &keys, 64 * KIB);
            });

            let (client, store) = (&site.client_host(0).name, &site.store_host(3).name);
            let pair = format!("{client} (pid {}) cannot reach {store}", std::process::id());
            for command in ["status", "doctor"] {
                let output = site.output_of(&[command]);
                assert!(output.contains(&pair), "{output}");
            }
            let json = site.output_of(&["status", "--json"]);
            let link = &serde_json::from_str::<serde_json::Value>(&json).unwrap()["bad_links"][0];
            assert!(link["host"] == **client && link["fault"] == "unreachable", "{json}");
        });
    });
}

#[test]
#[ignore = "needs network namespaces and iproute2: scripts/test runs it where there are any"]
fn a_client_that_reaches_one_store_of_eight_finds_that_out_once() {
    network::in_sandbox(|| {
        let site = Site::start(8, "2MiB", PATIENT);
        (1..8).for_each(|store| site.client_host(0).cut_from(site.store_host(store)));
        site.with_client(0, |client| {
            put_singly(client, &keys("first", 20));
            site.wait_for_bad_links(client, LinkFault::Unreachable, 1..8);
            put_singly(client, &keys("later", 20));
            // Each write to a store that is cut off stalls for 2 s.
            let latency = client.metrics().puts.latency;
            let calls_over = |seconds| {
                let longer = latency.iter().filter(|(bound, _)| bound.as_secs() > seconds);
                longer.map(|(_, calls)| calls).sum::<u64>()
            };
            assert!(calls_over(1) <= 2 && calls_over(8) == 0, "{latency:?}");
        });
    });
}

#[test]
#[ignore = "needs network namespaces and iproute2: scripts/test runs it where there are any"]
fn a_key_behind_a_cut_is_no_hit_for_that_client_alone_until_the_cut_heals() {
    network::in_sandbox(|| {
        let site = Site::start(2, "8MiB", PATIENT);
        let keys = keys("block", 3);
        site.with_client(0, |client| {
            for (key, store) in keys.chunks(1).zip([0, 1, 0]) {
                put_all(client, key, KIB, &site.near(store));
            }
            site.client_host(0).cut_from(site.store_host(1));
            let started = Instant::now();
            let results = client.get_values(&keys);
            let error = results[1].as_ref().unwrap_err();
            assert!(results[0].is_ok() && results[2].is_ok() && started.elapsed() < AT_ONCE);
            assert_eq!(error.kind(), ErrorKind::Transfer);
            assert!(error.to_string().contains(&site.store_host(1).ip), "{error}");

            assert_eq!(client.lookup(&keys).unwrap().prefix(), 1);
            let size = Some(KIB as u64);
            assert_eq!(client.lookup_all(&keys).unwrap().sizes(), [size, None, size]);
            assert_eq!(client.exists(&keys), [Ok(true), Ok(false), Ok(true)]);
            site.with_client(1, |other| assert_stored(other, &keys, KIB));

            site.client_host(0).reconnect_to(site.store_host(1));
            wait_until("the hit", || client.lookup(&keys).unwrap().prefix() == 3);
            assert_stored(client, &keys, KIB);
        });
    });
}

#[test]
#[ignore = "needs network namespaces and iproute2: scripts/test runs it where there are any"]
fn the_keys_of_a_killed_hung_or_unplugged_store_miss_and_are_stored_anew() {
    network::in_sandbox(|| {
        let mut site = Site::start(4, "8MiB", &["--suspect-after=2s", "--lost-after=120s"]);
        let keys = keys("block", 3);
        site.with_client(0, |client| {
            for (store, key) in keys.chunks(1).enumerate() {
                put_all(client, key, KIB, &site.near(store));
            }
        });
        site.stores[0].kill();
        site.stores[1].pause();
        site.store_host(2).unplug();
        site.with_client(0, |client| {
            wait_until("the stores to be suspect", || {
                let stores = client.admin().status().unwrap().stores;
                stores[..3].iter().all(|store| store.state == StoreState::Suspect)
            });
            assert_eq!(client.lookup_all(&keys).unwrap().sizes(), [None; 3]);
            for key in &keys {
                assert_eq!(client.get(key).unwrap_err().kind(), ErrorKind::NotFound);
                assert!(client.put(key, value(key, 0, 2 * KIB)).unwrap().written);
            }
            site.stores[1].resume();
            assert_stored(client, &keys, 2 * KIB);
        });
    });
}

#[test]
#[ignore = "needs network namespaces and iproute2: scripts/test runs it where there are any"]
fn a_store_that_advertises_loopback_is_warned_of_and_puts_from_elsewhere_fail_at_once() {
    network::in_sandbox(|| {
        let site = Site::start(0, "", PATIENT);
        let mut command = site.masters()[0].kvmesh(site.masters());
        let store = Process::spawn(command.args(["store", "--memory=8MiB"]));
        let address = store.ready();
        wait_until("the warning", || store.log().contains("other hosts cannot reach"));
        assert!(site.output_of(&["status"]).contains("other hosts cannot reach"));

        site.with_client(0, |client| {
            let log_index = || client.admin().status().unwrap().masters[0].log_index;
            let (before, started) = (log_index(), Instant::now());
            for key in ["one", "two"] {
                let error = client.put(key, b"value").unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Transfer);
                assert!(error.to_string().contains(&address), "{error}");
            }
            assert!(started.elapsed() < AT_ONCE && log_index() - before < 100);
        });
    });
}
