//! Batched gets with two replicas on four stores, before and after one store's link is cut to a
//! fiftieth of its speed. Each process has a network namespace of its own.
//!
//! `cargo bench --bench straggler [-- MBIT_PER_SECOND]` needs user namespaces and iproute2.

#[path = "../tests/support/mod.rs"]
mod support;

use std::process::Command;
use std::time::{Duration, Instant};

use kvmesh::{Client, Get, PutOptions};

use crate::support::site::Site;
use crate::support::*;

const LINK_MEGABITS: u64 = 1000;
const SLOWDOWN: u64 = 50;
const OBJECTS: usize = 256;
const BATCH: usize = 32;
const PHASE: Duration = Duration::from_secs(10);
/// Tells the child in the sandbox the link speed.
const SPEED_VARIABLE: &str = "STRAGGLER_MEGABITS";

fn main() {
    let given = std::env::args().nth(1).filter(|word| !word.starts_with("--"));
    if let Some(megabits) = given {
        let mut again = Command::new(std::env::current_exe().unwrap());
        let status = again.env(SPEED_VARIABLE, megabits).status().unwrap();
        std::process::exit(status.code().unwrap_or(1));
    }
    let megabits = std::env::var(SPEED_VARIABLE).map_or(Ok(LINK_MEGABITS), |it| it.parse());
    let megabits = megabits.expect("the link speed is a whole number of Mbit/s");
    network::in_sandbox(|| measure(megabits));
}

fn measure(megabits: u64) {
    let (site, keys) = (Site::start(4, "256MiB", &[]), keys("block", OBJECTS));
    // One at a time, so that every batch is spread over all the stores.
    site.with_client(1, |client| {
        let two = PutOptions::default().replicas(2);
        keys.chunks(1).for_each(|key| put_all(client, key, MIB, &two));
    });
    (0..4).for_each(|store| site.store_host(store).limit_rate(megabits));
    site.with_client(0, |client| {
        let healthy = phase(client, &keys, "healthy");
        site.store_host(0).limit_rate((megabits / SLOWDOWN).max(1));
        let degraded = phase(client, &keys, "one slow store");
        println!("kept {:.0}% on links of {megabits} Mbit/s", 100.0 * degraded / healthy);
    });
}

/// Returns the bytes a second. Every call counts, the one that meets the slow store included.
fn phase(client: &Client, keys: &[String], name: &str) -> f64 {
    let (mut buffer, mut times) = (vec![1; BATCH * MIB], Vec::new());
    let mut batches = keys.chunks(BATCH).cycle();
    while times.iter().sum::<Duration>() < PHASE {
        let batch = batches.next().expect("a cycle has no end");
        let targets = batch.iter().zip(buffer.chunks_mut(MIB));
        let mut gets: Vec<_> = targets.map(|(key, target)| Get::new(key, target)).collect();
        let started = Instant::now();
        let results = client.get_batch(&mut gets);
        times.push(started.elapsed());
        drop(gets);
        for ((key, result), bytes) in batch.iter().zip(results).zip(buffer.chunks(MIB)) {
            assert!(result.is_ok() && is_a_version(key, bytes), "{key}: {result:?}");
        }
    }
    let rate = (times.len() * buffer.len()) as f64 / times.iter().sum::<Duration>().as_secs_f64();
    let first = times[0];
    times.sort();
    let (median, slowest) = (times[times.len() / 2], times[times.len() - 1]);
    println!(
        "{name:<15} {:4.0} MB/s; first call {first:.0?}, median {median:.0?}, slowest {slowest:.0?}",
        rate / 1e6
    );
    rate
}
