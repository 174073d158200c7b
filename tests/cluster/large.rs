//! Batches so large that several threads move them, a part each.

use std::time::Duration;

use kvmesh::{Client, Encoding, ErrorKind, Get, Put, PutOptions, Source, Target, WatchOptions};

use crate::packed;
use crate::support::*;

const OBJECTS: usize = 420;
const PIECE_BYTES: usize = 24 * KIB;

/// Values of 1 MiB that all differ. One in three does not gain by packing.
struct Values {
    keys: Vec<String>,
    numbers: Vec<u8>,
    noise: Vec<u8>,
}

impl Values {
    fn new() -> Self {
        let (numbers, noise) = (bf16(1, 2 * MIB), value("noise", 0, 2 * MIB));
        Self { keys: keys("block", OBJECTS), numbers, noise }
    }

    fn get(&self, at: usize) -> &[u8] {
        let all = if at.is_multiple_of(3) { &self.noise } else { &self.numbers };
        &all[2 * at..][..MIB]
    }

    fn puts(&self) -> Vec<Put<'_>> {
        let put = |(at, key)| Put::new(key, Source::gather(self.get(at).chunks(PIECE_BYTES)));
        self.keys.iter().enumerate().map(put).collect()
    }

    fn put(&self, client: &Client, options: &PutOptions) {
        for stored in client.put_batch(&self.puts(), options) {
            assert!(stored.unwrap().written);
        }
    }

    /// Asserts that one get brings all values, but for those that are `removed`.
    fn assert_fetched(&self, client: &Client, removed: &[usize]) {
        let mut memory = vec![0; OBJECTS * MIB];
        let targets = memory.chunks_mut(MIB).map(|it| Target::scatter(it.chunks_mut(PIECE_BYTES)));
        let gets = self.keys.iter().zip(targets).map(|(key, target)| Get::new(key, target));
        let results = client.get_batch(&mut Vec::from_iter(gets));
        for (at, (result, seen)) in results.into_iter().zip(memory.chunks(MIB)).enumerate() {
            if removed.contains(&at) {
                assert_eq!(result.unwrap_err().kind(), ErrorKind::NotFound);
            } else {
                assert_eq!(result.unwrap().bytes, MIB as u64);
                assert!(seen == self.get(at), "value {at}");
            }
        }
    }
}

/// Lets the client learn how it reaches the stores, which decides how it moves a batch.
fn measure(client: &Client) {
    let (keys, replicas) = (keys("measure", 1), client.admin().status().unwrap().stores.len());
    put_all(client, &keys, MIB, &PutOptions::default().replicas(replicas as u8));
    assert_stored(client, &vec![keys[0].clone(); replicas], MIB);
    client.clear().unwrap();
}

#[test]
fn each_key_gets_its_own_bytes_and_result() {
    let (cluster, values) = (packed::start(1, &["256MiB"; 2]), Values::new());
    for (transport, encoding) in
        [("shm", Encoding::Plain), ("shm", Encoding::Bf16), ("tcp", Encoding::Bf16)]
    {
        let (client, removed) = (cluster.client_over(transport), [0, 200, OBJECTS - 1]);
        measure(&client);
        values.put(&client, &PutOptions::default().encoding(encoding));
        client.remove(&removed.map(|at| &values.keys[at]));
        values.assert_fetched(&client, &removed);
        client.clear().unwrap();
    }
}

#[test]
fn a_store_that_stops_answering_fails_no_key() {
    let (cluster, values) = (packed::start(1, &["448MiB"; 2]), Values::new());
    let (reader, writer) = (cluster.client_over("tcp"), cluster.client_over("tcp"));
    values.put(&writer, &PutOptions::default().replicas(2).encoding(Encoding::Bf16));
    cluster.stores[0].pause();
    values.assert_fetched(&reader, &[]);
    cluster.stores[0].resume();
    cluster.wait_until_healthy(2);

    writer.clear().unwrap();
    cluster.stores[1].pause();
    values.put(&writer, &PutOptions::default());
    cluster.stores[1].resume();
    values.assert_fetched(&reader, &[]);
}

#[test]
fn a_put_that_fills_most_of_the_pool_stores_its_keys_in_order() {
    let (cluster, values) = (Cluster::start(1, &["512MiB"]), Values::new());
    let (client, mut stored) = (cluster.client(), Vec::new());
    measure(&client);
    let mut watch = client.watch(&WatchOptions::default()).unwrap();
    values.put(&client, &PutOptions::default());
    wait_until("every key's event", || {
        let events = watch.poll(Duration::from_millis(20)).unwrap();
        stored.extend(events.iter().filter_map(|it| Some(it.change()?.key().to_owned())));
        stored.len() >= OBJECTS
    });
    assert_eq!(stored, values.keys);
}

#[test]
fn a_put_that_runs_out_of_time_keeps_what_it_reports_and_gives_the_rest_back() {
    let (cluster, values) = (Cluster::start(1, &["1GiB"]), Values::new());
    let client = cluster.client();
    values.put(&client, &PutOptions::default());
    for milliseconds in [2, 8, 32] {
        client.clear().unwrap();
        let hurried = client.with_timeout(Duration::from_millis(milliseconds));
        let results = hurried.put_batch(&values.puts(), &PutOptions::default());
        cluster.wait_for_status("the space", |status| {
            status.stores[0].reserved_bytes + status.stores[0].quarantined_bytes == 0
        });
        for (at, result) in results.iter().enumerate() {
            match client.get(&values.keys[at]) {
                Ok(bytes) => assert!(bytes == values.get(at), "value {at}"),
                Err(error) => assert!(result.is_err() && error.kind() == ErrorKind::NotFound),
            }
        }
    }
}
