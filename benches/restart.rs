//! How soon a store with `--memory-dir` serves its objects again after `kill -9`.
//!
//! `cargo bench --bench restart -- [SIZE [OBJECTS [DIR]]]` fills one store, by default with 16GiB in
//! 1000000 objects under /dev/shm. Each time runs from the start of the new process until a client
//! has read and checked a batch of objects from all over the memory. At the end it checks them all.

#[path = "../tests/support/mod.rs"]
mod support;

use std::time::Instant;

use kvmesh::{Client, PutOptions, Size};
use tempfile::TempDir;

use crate::support::*;

const BATCH: usize = 1000;
const SAMPLE: usize = 128;

fn serves(client: &Client, keys: &[String], length: usize) -> bool {
    keys.iter().zip(client.get_values(keys)).all(|(key, result)| {
        result.is_ok_and(|bytes| {
            assert!(bytes == value(key, 0, length), "{key} has wrong bytes");
            true
        })
    })
}

fn main() {
    let given: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let argument = |at: usize, default| given.get(at).map_or(default, String::as_str);
    let size: Size = argument(0, "16GiB").parse().expect("a size, such as 16GiB");
    let objects: usize = argument(1, "1000000").parse().expect("a number of objects");
    let memory = TempDir::new_in(argument(2, "/dev/shm")).expect("a directory on tmpfs");
    // Objects take whole multiples of 64 bytes.
    let length = size.0 as usize / objects / 64 * 64;

    let cluster = Cluster::start(1, &[]);
    let spawn = || {
        let mut command = cluster.command();
        command.args(["store", "--memory", &size.0.to_string(), "--memory-dir"]);
        Process::spawn(command.arg(memory.path()))
    };
    let started = Instant::now();
    let mut store = spawn();
    store.ready();
    println!("an empty start with {size} took {:.2?}", started.elapsed());
    let (clients, keys) =
        (["shm", "tcp"].map(|it| (it, cluster.client_over(it))), keys("k", objects));
    let (_, writer) = &clients[0];
    keys.chunks(BATCH).for_each(|keys| put_all(writer, keys, length, &PutOptions::default()));
    assert_eq!(cluster.status().objects, objects as u64, "nothing was evicted");

    let sample: Vec<_> = keys.iter().step_by(objects.div_ceil(SAMPLE)).cloned().collect();
    for (transport, client) in clients.iter().cycle().take(6) {
        store.kill();
        let started = Instant::now();
        store = spawn();
        store.ready();
        let joined = started.elapsed();
        wait_until("the objects", || serves(client, &sample, length));
        println!(
            "joined after {joined:.3?}, served over {transport} after {:.3?}",
            started.elapsed()
        );
    }
    keys.chunks(BATCH).for_each(|keys| assert_stored(writer, keys, length));
    println!("all {objects} objects of {length} bytes are intact");
}
