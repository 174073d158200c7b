//! The client of `scripts/test-kubernetes`: one long-lived process that checks every byte.
//!
//! `kubernetes-load FILE` fills the pool, prints `full`, and keeps reading and writing until `FILE`
//! exists. Three quarters of each store hold objects that must all be there at the end. They have one
//! replica, so only their own store can bring them back, and are pinned, so the writes evict others.

use std::path::Path;
use std::time::{Duration, Instant};

use kvmesh::{Client, ClientOptions, Get, Pin, Put, PutOptions, Result, Transport};

const OBJECT_BYTES: usize = 256 << 10;

fn value(key: &str) -> Vec<u8> {
    let mut value = format!("{key};").repeat(OBJECT_BYTES.div_ceil(key.len())).into_bytes();
    value.truncate(OBJECT_BYTES);
    value
}

fn put(client: &Client, key: &str, options: &PutOptions) -> Option<Transport> {
    let stored = client.put_batch(&[Put::new(key, value(key))], options).remove(0);
    stored.unwrap_or_else(|error| panic!("cannot put {key}: {error}")).transport
}

fn get(client: &Client, key: &str) -> Result<Option<Transport>> {
    let mut bytes = vec![0; OBJECT_BYTES];
    let fetched = client.get_batch(&mut [Get::new(key, &mut bytes[..])]).remove(0)?;
    assert!(bytes == value(key), "{key} has wrong bytes");
    Ok(fetched.transport)
}

fn main() -> Result<()> {
    let stop = std::env::args().nth(1).expect("the name of a file");
    let own_host = std::env::var("KVMESH_HOST").expect("the node's name");
    let client = Client::connect(&ClientOptions::from_env()?)?;

    let mut kept = Vec::new();
    for store in client.admin().status()?.stores {
        let transport = Some(if store.host == own_host { Transport::Shm } else { Transport::Tcp });
        let mut options = PutOptions::default();
        (options.near, options.pin) = (Some(store.host.clone()), Pin::Hard);
        for number in 0..store.capacity_bytes as usize / OBJECT_BYTES * 3 / 4 {
            let key = format!("kept/{}/{number}", store.host);
            assert_eq!(put(&client, &key, &options), transport, "the put of {key}");
            assert_eq!(get(&client, &key)?, transport, "the get of {key}");
            kept.push((key, transport));
        }
    }
    assert!(kept.iter().any(|(_, transport)| *transport == Some(Transport::Shm)));

    let mut fresh_keys = (0..).map(|number| format!("fresh/{number}"));
    for key in fresh_keys.by_ref().take(kept.len()) {
        put(&client, &key, &PutOptions::default());
    }
    assert!(client.admin().status()?.counters["evictions"] > 0, "the pool is not full");
    println!("full");

    let (mut rounds, mut misses, mut slowest) = (0, 0, Duration::ZERO);
    for key in fresh_keys.take_while(|_| !Path::new(&stop).exists()) {
        let started = Instant::now();
        put(&client, &key, &PutOptions::default());
        // The stride visits every store in a few rounds. One that is restarting serves nothing.
        for key in [&key, &kept[rounds * 101 % kept.len()].0] {
            misses += usize::from(get(&client, key).is_err());
        }
        (rounds, slowest) = (rounds + 1, slowest.max(started.elapsed()));
        std::thread::sleep(Duration::from_millis(50));
    }

    for (key, transport) in &kept {
        let used = get(&client, key).unwrap_or_else(|error| panic!("{key} is lost: {error}"));
        assert_eq!(used, *transport, "the last get of {key}");
    }
    let kept = kept.len();
    println!(
        "done: all {kept} objects kept; {rounds} rounds of a put and two gets, {misses} gets failed, \
         the slowest round took {slowest:.1?}"
    );
    Ok(())
}
