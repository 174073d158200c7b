//! A client process that puts, gets, replaces and removes at random, and reports on standard output.

use std::time::{Duration, Instant};

use fastrand::Rng;
use kvmesh::{Client, Get, Pin, Put, PutOptions, Target, Token};

use crate::ledger::PINNED_BYTES;
use crate::support::*;

/// Shared by all workers, and several times what the pool holds.
const KEYS: usize = 1500;

/// Between 16 bytes and 1 MiB. It follows from the version, so a truncated value shows too.
fn size_of(version: u64) -> usize {
    16 + (version as usize >> 8) % (16 << (version % 17))
}

/// `role` is the masters, the host and a seed.
pub fn work(role: &[String], at_most: Duration) {
    let mut options = Cluster::options_for(&role[0], "shm,tcp");
    (options.host, options.trust.token) = (role[1].clone(), Token::new(network::TOKEN));
    options.hold = Duration::from_secs(1);
    let (client, seed) = (Client::connect(&options).unwrap(), role[2].parse::<u64>().unwrap());
    let end = Instant::now() + at_most;
    std::thread::scope(|scope| {
        for thread in 0..2 {
            let (client, mut random) = (client.clone(), Rng::with_seed(2 * seed + thread));
            scope.spawn(move || {
                while Instant::now() < end {
                    // Some deadlines are short enough to pass in mid-copy.
                    let timeout = [1, 50, 3000, 3000, 3000, 3000][random.usize(..6)];
                    churn(&client.with_timeout(Duration::from_millis(timeout)), &mut random);
                    std::thread::sleep(Duration::from_millis(3));
                }
            });
        }
        let mut pinned = PutOptions::default().replicas(2);
        pinned.pin = Pin::Hard;
        for key in (0..).map(|n| format!("pinned/{seed}/{n}")).take_while(|_| Instant::now() < end)
        {
            let put = Put::new(&key, value(&key, 0, PINNED_BYTES));
            if client.put_batch(&[put], &pinned)[0].is_ok() {
                println!("acknowledged {key}");
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    });
}

fn churn(client: &Client, random: &mut Rng) {
    let first = random.usize(..KEYS);
    let keys: Vec<_> = (first..).take(random.usize(1..12)).map(|n| format!("churn/{n}")).collect();
    let failed = match random.usize(..10) {
        0 => client.remove(&keys).iter().filter(|removed| removed.is_err()).count(),
        1..5 => write(client, &keys, random),
        _ => read(client, &keys, random),
    };
    println!("operations {} {failed}", keys.len());
}

fn write(client: &Client, keys: &[String], random: &mut Rng) -> usize {
    let mut options = PutOptions::default().replicas(random.u8(1..=2));
    options.replace = random.bool();
    let put = |key: &String| {
        let version = random.u64(..);
        Put::new(key, value(key, version, size_of(version)))
    };
    let puts: Vec<_> = keys.iter().map(put).collect();
    client.put_batch(&puts, &options).iter().filter(|stored| stored.is_err()).count()
}

fn read(client: &Client, keys: &[String], random: &mut Rng) -> usize {
    let _lookup = random.bool().then(|| client.lookup(keys));
    let mut gets: Vec<_> = keys.iter().map(|key| Get::new(key, Target::vec())).collect();
    let results = client.get_batch(&mut gets);
    let mut failed = 0;
    for ((key, get), result) in keys.iter().zip(gets).zip(results) {
        match result {
            Ok(fetched) => {
                let bytes = get.into_target().into_vec().unwrap();
                let version = u64::from_le_bytes(*bytes.first_chunk().unwrap_or(&[0; 8]));
                let right = bytes == value(key, version, size_of(version));
                let verdict = if right { "right" } else { "wrong" };
                println!("{verdict} {} {}", fetched.bytes, fetched.transport.unwrap());
            }
            Err(error) => failed += usize::from(error.kind() != kvmesh::ErrorKind::NotFound),
        }
    }
    failed
}
