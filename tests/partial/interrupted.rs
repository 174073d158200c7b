//! Calls that time out or are cancelled in mid-copy.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use kvmesh::{Cancel, ErrorKind, Put, PutOptions, Transport};

use crate::support::site::{PATIENT, Site};
use crate::support::*;

#[test]
#[ignore = "needs network namespaces and iproute2: scripts/test runs it where there are any"]
fn puts_that_time_out_in_mid_copy_cost_their_clients_other_puts_nothing() {
    network::in_sandbox(|| {
        let site = Site::start(1, "512MiB", PATIENT);
        site.store_host(0).limit_rate(400);
        site.with_client(0, |client| {
            let (keys, large) = (keys("block", 48), vec![0; 32 * MIB]);
            let (hasty, is_done) =
                (client.with_timeout(Duration::from_millis(200)), AtomicBool::new(false));
            let puts: Vec<_> = keys.iter().map(|key| Put::new(key, value(key, 0, MIB))).collect();
            let results = std::thread::scope(|scope| {
                scope.spawn(|| {
                    while !is_done.load(Ordering::Relaxed) {
                        assert!(hasty.put("too large for its time", &large).is_err());
                    }
                });
                let results = client.put_batch(&puts, &PutOptions::default());
                is_done.store(true, Ordering::Relaxed);
                results
            });
            assert!(results.iter().all(Result::is_ok), "{results:?}");
            let metrics = client.metrics();
            assert!(metrics.puts.failed >= 2, "only {} puts were interrupted", metrics.puts.failed);
            // No byte had to be written again.
            assert_eq!(metrics.transports[&Transport::Tcp].written, 48 * MIB as u64);
            assert_stored(client, &keys, MIB);
            wait_until("the fences", || {
                client.admin().status().unwrap().stores[0].used_bytes == 48 * MIB as u64
            });
        });
    });
}

#[test]
#[ignore = "needs network namespaces and iproute2: scripts/test runs it where there are any"]
fn a_get_returns_at_its_deadline_every_key_that_arrived() {
    network::in_sandbox(|| {
        let site = Site::start(2, "32MiB", PATIENT);
        // The fast keys fill more than one request, and the slow ones come first.
        let (slow, fast) = (keys("slow", 12), keys("fast", 1100));
        site.with_client(1, |client| {
            put_all(client, &slow, MIB, &site.near(0));
            put_all(client, &fast, KIB, &site.near(1));
        });
        site.store_host(0).limit_rate(20);
        site.with_client(0, |client| {
            let all = [slow.clone(), fast.clone()].concat();
            let results = client.with_timeout(Duration::from_secs(3)).get_values(&all);
            for (at, (key, result)) in all.iter().zip(&results).enumerate() {
                match result {
                    Ok(bytes) => assert!(is_a_version(key, bytes)),
                    Err(error) => {
                        let is_late = error.kind() == ErrorKind::TimedOut;
                        assert!(is_late && (1..slow.len()).contains(&at), "{key}: {error}");
                    }
                }
            }
            assert!(results.iter().any(Result::is_err));
        });
    });
}

#[test]
#[ignore = "needs network namespaces and iproute2: scripts/test runs it where there are any"]
fn a_put_commits_at_its_deadline_every_key_that_landed() {
    network::in_sandbox(|| {
        let site = Site::start(1, "32MiB", PATIENT);
        site.store_host(0).limit_rate(20);
        site.with_client(0, |client| {
            let keys = keys("block", 12);
            let puts: Vec<_> = keys.iter().map(|key| Put::new(key, value(key, 0, MIB))).collect();
            let hasty = client.with_timeout(Duration::from_secs(3));
            let results = hasty.put_batch(&puts, &PutOptions::default());
            let landed = results.iter().take_while(|result| result.is_ok()).count();
            assert!((1..keys.len()).contains(&landed), "{results:?}");
            site.store_host(0).unlimit_rate();
            assert_stored(client, &keys[..landed], MIB);
            wait_until("the rest of the space", || {
                client.admin().status().unwrap().stores[0].used_bytes == (landed * MIB) as u64
            });
        });
    });
}

#[test]
#[ignore = "needs network namespaces and iproute2: scripts/test runs it where there are any"]
fn a_signal_that_only_the_calling_thread_sees_ends_a_call_whose_workers_have_a_slow_store() {
    network::in_sandbox(|| {
        let site = Site::start(2, "32MiB", PATIENT);
        let (short, long) = (keys("short", 1), keys("long", 1));
        site.with_client(1, |client| {
            put_all(client, &short, 256 * KIB, &site.near(0));
            put_all(client, &long, 16 * MIB, &site.near(1));
        });
        (0..2).for_each(|store| site.store_host(store).limit_rate(4));
        site.with_client(0, |client| {
            // As Ctrl-C in Python. By then the calling thread has finished the short share.
            let (caller, started) = (std::thread::current().id(), Instant::now());
            let cancel = Cancel::asking(move || {
                std::thread::current().id() == caller && started.elapsed() > Duration::from_secs(2)
            });
            let results = client.with_cancel(cancel).get_values(&[short, long].concat());
            assert_eq!(results[1].as_ref().unwrap_err().kind(), ErrorKind::Cancelled);
            assert!(started.elapsed() < Duration::from_secs(15), "the whole read takes 33 s");
        });
    });
}
