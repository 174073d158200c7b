//! Eight readers of one prefix that was put on one of four stores, before and after it spreads.
//! Each store and reader has a network namespace of its own, and all links are equally fast.
//!
//! `cargo bench --bench hot_prefix` needs user namespaces and iproute2. `HOT_PREFIX_MEGABITS` sets
//! the speed of a link.

#[path = "../tests/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use kvmesh::{Client, Get};

use crate::support::site::Site;
use crate::support::*;

const LINK_MEGABITS: u64 = 400;
const STORES: usize = 4;
const READERS: usize = 8;
const BLOCKS: usize = 32;
const BLOCK_BYTES: usize = 512 * KIB;
const PHASE: Duration = Duration::from_secs(10);

fn main() {
    let megabits = std::env::var("HOT_PREFIX_MEGABITS").map_or(Ok(LINK_MEGABITS), |it| it.parse());
    let megabits = megabits.expect("the link speed is a whole number of Mbit/s");
    network::in_sandbox(|| measure(megabits));
}

fn measure(megabits: u64) {
    let site = Site::with_client_hosts(READERS, STORES, "256MiB", &[]);
    let prefix = keys("block", BLOCKS);
    site.with_client(0, |client| put_all(client, &prefix, BLOCK_BYTES, &site.near(0)));
    (0..STORES).for_each(|store| site.store_host(store).limit_rate(megabits));
    (0..READERS).for_each(|reader| site.client_host(reader).limit_rate(megabits));

    // What one host reads does not spread, so at first the readers all give the same host's name.
    let phases = [("before", Some("one-host")), ("while spreading", None), ("after", None)];
    for (name, host) in phases {
        let rate = phase(&site, &prefix, host);
        let stats = site.with_client(0, |client| client.stat(&prefix));
        let replicas: usize = stats.into_iter().map(|it| it.unwrap().unwrap().replicas.len()).sum();
        println!(
            "{name:<16} {:4.0} MB/s, {:.2} links of {megabits} Mbit/s; {:.1} replicas at its end",
            rate / 1e6,
            rate * 8.0 / (megabits as f64 * 1e6),
            replicas as f64 / BLOCKS as f64
        );
    }
}

/// Returns the bytes a second of all readers, from the first one's start to the last one's end.
fn phase(site: &Site, prefix: &[String], host: Option<&str>) -> f64 {
    let started = Instant::now();
    let reader = |number| {
        let (own, mut options) =
            (site.client_host(number), network::client_options(site.masters()));
        options.host = host.unwrap_or(&own.name).into();
        own.enter(|| read_until(&Client::connect(&options).unwrap(), prefix, started + PHASE))
    };
    let bytes: usize = std::thread::scope(|scope| {
        let readers: Vec<_> = (0..READERS).map(|it| scope.spawn(move || reader(it))).collect();
        readers.into_iter().map(|reader| reader.join().unwrap()).sum()
    });
    bytes as f64 / started.elapsed().as_secs_f64()
}

/// Looks the prefix up and gets it, as an engine does, again and again. Returns the bytes read.
fn read_until(client: &Client, prefix: &[String], end: Instant) -> usize {
    let expected = prefix.iter().map(|key| value(key, 0, BLOCK_BYTES)).collect::<Vec<_>>().concat();
    let mut bytes = 0;
    while Instant::now() < end {
        let mut buffer = vec![0; expected.len()];
        let lookup = client.lookup(prefix).unwrap();
        assert_eq!(lookup.prefix(), prefix.len());
        let targets = prefix.iter().zip(buffer.chunks_mut(BLOCK_BYTES));
        let mut gets: Vec<_> = targets.map(|(key, target)| Get::new(key, target)).collect();
        client.get_batch(&mut gets).into_iter().for_each(|result| _ = result.unwrap());
        drop(gets);
        assert!(buffer == expected, "a get returned wrong bytes");
        bytes += buffer.len();
    }
    bytes
}
