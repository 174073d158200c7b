//! A client process that puts, gets, replaces and removes at random, and reports on standard output.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use kvmesh::{Cancel, Client, Error, ErrorKind, Fetched, Get, Pin, Put, PutOptions, Target, Token};

use crate::availability::{self, Needs, report_call};
use crate::ledger::PINNED_BYTES;
use crate::support::*;

/// Shared by all workers, and several times what the pool holds.
const KEYS: usize = 1500;

/// Between 16 bytes and 1 MiB. It follows from the version, so a truncated value shows too.
fn size_of(version: u64) -> usize {
    16 + (version as usize >> 8) % (16 << (version % 17))
}

/// The timeout of the calls that must succeed. It is shorter than many faults.
const TIMEOUT: Duration = Duration::from_secs(4);

/// `role` is the masters, the host and a seed.
fn connect(role: &[String]) -> Client {
    let mut options = Cluster::options_for(&role[0], "shm,tcp");
    (options.host, options.trust.token) = (role[1].clone(), Token::new(network::TOKEN));
    options.hold = Duration::from_secs(1);
    Client::connect(&options).unwrap()
}

/// Stops in the middle of one put to its own host's store.
pub fn stall(role: &[String]) {
    let bytes = value("stalled", 0, 2 * MIB);
    stop_on_touching(&bytes);
    // The put may fail, as its store is killed under it.
    _ = connect(role).replace("stalled", &bytes);
}

/// All its threads share one client, so that a call which is cut short could harm the others.
pub fn work(role: &[String], at_most: Duration) {
    let (client, seed) = (connect(role), role[2].parse::<u64>().unwrap());
    let end = Instant::now() + at_most;
    std::thread::scope(|scope| {
        for thread in 0..2 {
            let (client, mut random) = (client.clone(), Rng::with_seed(3 * seed + thread));
            scope.spawn(move || {
                while Instant::now() < end {
                    churn_or_give_up(&client, &mut random);
                    std::thread::sleep(Duration::from_millis(3));
                }
            });
        }
        let random = Rng::with_seed(3 * seed + 2);
        scope.spawn(|| use_own_keys(&client.with_timeout(TIMEOUT), &role[1], random, end));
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

/// A third of the calls are cancelled, or have a deadline, early enough to end them in mid-copy.
fn churn_or_give_up(client: &Client, random: &mut Rng) {
    let (patient, began) = (client.with_timeout(TIMEOUT), availability::now());
    match random.usize(..9) {
        0 => _ = churn(&client.with_timeout(Duration::from_millis(1)), random),
        1 => _ = churn(&client.with_timeout(Duration::from_millis(50)), random),
        2 => std::thread::scope(|scope| {
            let (cancel, after) = (Cancel::default(), Duration::from_micros(random.u64(..5000)));
            let cancellable = patient.with_cancel(cancel.clone());
            scope.spawn(move || churn(&cancellable, random));
            std::thread::sleep(after);
            cancel.cancel();
        }),
        _ => report_call(began, Needs::Everything, churn(&patient, random).first()),
    }
}

/// Makes one call on shared keys, and returns its errors.
fn churn(client: &Client, random: &mut Rng) -> Vec<Error> {
    let first = random.usize(..KEYS);
    let keys: Vec<_> = (first..).take(random.usize(1..12)).map(|n| format!("churn/{n}")).collect();
    let errors = match random.usize(..10) {
        0 => client.remove(&keys).into_iter().filter_map(Result::err).collect(),
        1..5 => {
            let mut options = PutOptions::default().replicas(random.u8(1..=2));
            options.replace = random.bool();
            let versions: Vec<_> = keys.iter().map(|_| random.u64(..)).collect();
            write(client, &keys, &versions, &options)
        }
        _ => {
            let _lookup = random.bool().then(|| client.lookup(&keys));
            let errors = read(client, &keys).into_iter().filter_map(Result::err);
            errors.filter(|error| error.kind() != ErrorKind::NotFound).collect()
        }
    };
    println!("operations {} {}", keys.len(), errors.len());
    errors
}

/// Replaces and reads pinned keys that have two replicas and no other writer. A get must find the
/// last version, even if a store has been away with an earlier one.
fn use_own_keys(client: &Client, host: &str, mut random: Rng, end: Instant) {
    let mut options = PutOptions::default().replicas(2).replace();
    options.pin = Pin::Hard;
    let (own, mut stored) = (keys(host, 8), BTreeMap::new());
    while Instant::now() < end {
        let began = availability::now();
        let error = if stored.is_empty() || random.usize(..8) == 0 {
            let key = &own[random.usize(..own.len())];
            let version = random.u64(..);
            // Smaller ones only, as they cannot be evicted.
            let version = (version..).find(|it| size_of(*it) <= 128 * KIB).unwrap();
            let error = write(client, std::slice::from_ref(key), &[version], &options).pop();
            match error {
                None => stored.insert(key.clone(), version),
                Some(_) => stored.remove(key),
            };
            error
        } else {
            let results = read(client, &Vec::from_iter(stored.keys().cloned()));
            for (result, version) in results.iter().zip(stored.values()) {
                if result.as_ref().is_ok_and(|found| found != version) {
                    println!("wrong version");
                }
            }
            results.into_iter().find_map(Result::err)
        };
        report_call(began, Needs::AllStoresButOne, error);
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn write(client: &Client, keys: &[String], versions: &[u64], options: &PutOptions) -> Vec<Error> {
    let put = |(key, &version): (&String, _)| Put::new(key, value(key, version, size_of(version)));
    let puts: Vec<_> = keys.iter().zip(versions).map(put).collect();
    client.put_batch(&puts, options).into_iter().filter_map(Result::err).collect()
}

/// Checks every byte, and returns the versions.
fn read(client: &Client, keys: &[String]) -> Vec<kvmesh::Result<u64>> {
    let mut gets: Vec<_> = keys.iter().map(|key| Get::new(key, Target::vec())).collect();
    let results = client.get_batch(&mut gets);
    let check = |((key, get), result): ((&String, Get), kvmesh::Result<Fetched>)| {
        let (fetched, bytes) = (result?, get.into_target().into_vec().unwrap());
        let version = u64::from_le_bytes(*bytes.first_chunk().unwrap_or(&[0; 8]));
        let verdict =
            if bytes == value(key, version, size_of(version)) { "right" } else { "wrong" };
        println!("{verdict} {} {}", fetched.bytes, fetched.transport.unwrap());
        Ok(version)
    };
    keys.iter().zip(gets).zip(results).map(check).collect()
}
