//! A store that answers, and is far slower than the others.

use std::time::Duration;

use kvmesh::{Client, LinkFault, PutOptions};

use crate::support::site::{PATIENT, Site};
use crate::support::*;

/// Half of what the slow store would need for its share.
const TIMEOUT: Duration = Duration::from_secs(8);

fn all_are_on(client: &Client, keys: &[String], host: &str) -> bool {
    client.stat(keys).into_iter().all(|stat| stat.unwrap().unwrap().replicas[0].host == host)
}

#[test]
#[ignore = "needs network namespaces and iproute2: scripts/test runs it where there are any"]
fn reads_and_writes_leave_a_slow_store_until_it_is_fast_again() {
    network::in_sandbox(|| {
        let site = Site::start(2, "64MiB", PATIENT);
        let (both, later) = (keys("both", 16), keys("later", 4));
        site.with_client(1, |client| {
            put_all(client, &both, MIB, &PutOptions::default().replicas(2))
        });
        site.store_host(0).limit_rate(4);
        site.with_client(0, |client| {
            (0..3).for_each(|_| assert_stored(&client.with_timeout(TIMEOUT), &both, MIB));
            assert!(site.wait_for_bad_links(client, LinkFault::Slow, [0]).status.healthy);
            put_all(client, &later, 4 * KIB, &site.near(0));
            assert!(all_are_on(client, &later, &site.store_host(1).name));

            site.store_host(0).unlimit_rate();
            site.wait_for_bad_links(client, LinkFault::Slow, []);
            wait_until("a put to the store", || {
                client.remove(&later);
                put_all(client, &later, 4 * KIB, &site.near(0));
                all_are_on(client, &later, &site.store_host(0).name)
            });
        });
    });
}

#[test]
#[ignore = "needs network namespaces and iproute2: scripts/test runs it where there are any"]
fn a_write_that_falls_far_behind_moves_to_another_store_unless_it_needs_that_one() {
    network::in_sandbox(|| {
        let site = Site::start(2, "64MiB", PATIENT);
        site.store_host(0).limit_rate(4);
        site.with_client(0, |client| {
            let (hasty, moved) = (client.with_timeout(TIMEOUT), keys("moved", 8));
            put_all(&hasty, &keys("first", 8), MIB, &site.near(1));
            put_all(&hasty, &moved, MIB, &site.near(0));
            assert!(all_are_on(client, &moved, &site.store_host(1).name));
            assert_stored(client, &moved, MIB);
            put_all(client, &keys("both", 1), MIB / 2, &PutOptions::default().replicas(2));
        });
    });
}
