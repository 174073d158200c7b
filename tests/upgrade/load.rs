//! A long-lived client that checks every answer, and exits at the first failure. It is built against
//! both the release and the checkout, so it uses only the released API.
//!
//! `upgrade-load MASTERS TRANSPORT NAME NAMES...` prints a line for each round. It rewrites one set
//! of keys without end, and stores another set once, which all of `NAMES` read.

use std::time::Duration;

use kvmesh::{Client, ClientOptions, ErrorKind, Put, PutOptions, Result};

/// The largest takes the paths for bulk data.
const SIZES: [usize; 8] = [0, 1, 100, 4096, 5000, 64 << 10, 100_000, 1200 << 10];

fn value(key: &str, version: u64, size: usize) -> Vec<u8> {
    let unit = format!("{key} {version};").into_bytes();
    let mut value = unit.repeat(size.div_ceil(unit.len()));
    value.truncate(size);
    value
}

/// A key for each of the sizes.
fn keys(prefix: &str) -> Vec<String> {
    SIZES.iter().map(|size| format!("{prefix}/{size}")).collect()
}

fn put(client: &Client, keys: &[String], version: u64) -> Result<()> {
    let puts = keys.iter().zip(SIZES).map(|(key, size)| Put::new(key, value(key, version, size)));
    let options = PutOptions::default().replicas(2).replace();
    client
        .put_batch(&puts.collect::<Vec<_>>(), &options)
        .into_iter()
        .try_for_each(|it| it.map(drop))
}

fn check(client: &Client, keys: &[String], version: u64) -> Result<()> {
    assert_eq!(client.lookup(keys)?.prefix(), keys.len(), "{keys:?}");
    for ((key, size), bytes) in keys.iter().zip(SIZES).zip(client.get_values(keys)) {
        assert!(bytes? == value(key, version, size), "{key} has wrong bytes");
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [masters, transport, name, names @ ..] = &arguments[..] else {
        return Err("write MASTERS TRANSPORT NAME NAMES...".into());
    };
    let mut options = ClientOptions::default();
    (options.masters, options.transports) = (masters.parse()?, transport.parse()?);
    (options.timeout, options.connect_timeout) = (Duration::from_secs(60), Duration::from_secs(60));
    let client = Client::connect(&options)?;

    let rewritten = keys(&format!("rewritten/{name}"));
    put(&client, &rewritten, 0)?;
    put(&client, &keys(&format!("kept/{name}")), 0)?;
    while client.list("kept/").count() < names.len() * SIZES.len() {
        std::thread::sleep(Duration::from_millis(50));
    }
    for (round, other) in (1..).zip(names.iter().cycle()) {
        check(&client, &rewritten, round - 1)?;
        put(&client, &rewritten, round)?;
        check(&client, &keys(&format!("kept/{other}")), 0)?;

        let key = format!("removed/{name}/{round}");
        client
            .put_batch(&[Put::new(&key, b"brief")], &PutOptions::default().replicas(2))
            .remove(0)?;
        assert_eq!(client.stat(&[&key]).remove(0)?.map(|object| object.size), Ok(5));
        assert!(client.remove(&[&key]).remove(0)?);
        assert_eq!(client.get(&key).map_err(|error| error.kind()), Err(ErrorKind::NotFound));
        assert_eq!(client.admin().status()?.masters.len(), 3);
        println!("round {round}");
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}
