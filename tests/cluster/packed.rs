//! Values that are stored as packed bf16.

use fastrand::Rng;
use kvmesh::{Client, Encoding, Get, Put, PutOptions, Source, Target};

use crate::support::*;

fn packing() -> PutOptions {
    PutOptions::default().encoding(Encoding::Bf16)
}

fn stored_bytes(client: &Client, key: &str) -> usize {
    client.object_status(&[key]).remove(0).unwrap().unwrap().stored_bytes as usize
}

/// A cluster that accepts packed values.
pub fn start(masters: usize, stores: &[&str]) -> Cluster {
    let cluster = Cluster::start(masters, stores);
    let client = cluster.client();
    wait_until("the version", || client.admin().cluster_status().unwrap().cluster_version >= 3);
    cluster
}

#[test]
fn any_length_pieces_and_ranges_come_back_exactly() {
    let (cluster, mut random) = (start(1, &["32MiB"; 2]), Rng::with_seed(1));
    for (transport, number) in ["shm", "tcp"].into_iter().cycle().zip(0..40) {
        let (client, key) = (cluster.client_over(transport), number.to_string());
        let mut bytes = bf16(number, random.usize(..MIB >> (number % 8)));
        for _ in 0..bytes.len() / 20_000 {
            let at = random.usize(..bytes.len());
            bytes[at] = random.u8(..);
        }
        let put = Put::new(&key, Source::gather(bytes.chunks(random.usize(1..30_000))));
        client.put_batch(&[put], &packing().replicas(2)).remove(0).unwrap();
        assert!(bytes.len() < 256 * KIB || stored_bytes(&client, &key) < bytes.len(), "{key}");
        assert!(client.get(&key).unwrap() == bytes, "{key}");

        let range = |_| {
            let [a, b] = [(); 2].map(|()| random.usize(..=bytes.len()));
            a.min(b)..a.max(b).min(a.min(b) + 40_000)
        };
        let ranges: Vec<_> = (0..number % 7).map(range).collect();
        let mut wanted: Vec<_> = ranges.iter().flat_map(|it| &bytes[it.clone()]).copied().collect();
        wanted.push(9);
        let mut target = vec![9; wanted.len()];
        let get = Get::new(&key, Target::scatter(target.chunks_mut(random.usize(1..30_000))));
        let get = get.ranges(ranges.iter().map(|it| it.start as u64..it.end as u64));
        assert_eq!(client.lookup(&[&key]).unwrap().sizes(), [Some(bytes.len() as u64)]);
        assert_eq!(client.get_batch(&mut [get]).remove(0).unwrap().size, bytes.len() as u64);
        assert!(target == wanted, "{key}");
    }
}

#[test]
fn a_pool_holds_a_third_more_and_what_does_not_gain_stays_plain() {
    let mut cluster = start(3, &["10MiB"]);
    let (client, keys, bytes) = (cluster.client(), keys("block", 100), bf16(1, 128 * KIB));
    let mut puts: Vec<_> = keys.iter().map(|key| Put::new(key, &bytes)).collect();
    puts.insert(50, Put::new("noise", value("noise", 0, 128 * KIB)));
    assert!(client.put_batch(&puts, &packing()).iter().all(Result::is_ok));
    let leader = cluster.leader();
    cluster.masters[leader].kill();
    wait_until("every value", || {
        client.get_values(&keys).iter().all(|it| it.as_ref() == Ok(&bytes))
    });
    assert_stored(&client, &["noise".into()], 128 * KIB);
    assert_eq!(stored_bytes(&client, "noise"), 128 * KIB);
    assert!(client.list("").all(|listed| listed.unwrap().size == 128 << 10));
}

#[test]
fn a_cluster_that_is_held_at_an_older_version_stores_it_plain() {
    let cluster = Cluster::start_with(1, &["8MiB"], &["--max-cluster-version=1"]);
    let (client, bytes) = (cluster.client(), bf16(1, MIB));
    client.put_batch(&[Put::new("key", &bytes)], &packing()).remove(0).unwrap();
    assert_eq!(stored_bytes(&client, "key"), MIB);
    assert!(client.get("key").unwrap() == bytes);
}

#[test]
fn the_command_packs_a_file_and_says_what_it_takes() {
    let (cluster, bytes) = (start(1, &["8MiB"]), bf16(1, MIB));
    let file = cluster.directory.path().join("kv");
    std::fs::write(&file, &bytes).unwrap();
    let put = cluster.command().args(["put", "--encoding", "BF16", "key"]).arg(file).output();
    assert!(put.unwrap().status.success());
    let stat = cluster.command().args(["stat", "key", "--json"]).output().unwrap().stdout;
    let stat: serde_json::Value = serde_json::from_slice(&stat).unwrap();
    assert!(stat["size"] == MIB && stat["stored_bytes"].as_u64().unwrap() < 800_000, "{stat}");
    assert!(cluster.command().args(["get", "key"]).output().unwrap().stdout == bytes);
}
