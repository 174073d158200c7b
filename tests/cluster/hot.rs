//! A prefix that many hosts keep reading.

use kvmesh::{Client, PutOptions};

use crate::support::*;

const BLOCK: usize = 64 * KIB;

fn reader_on(cluster: &Cluster, host: &str) -> Client {
    let mut options = Cluster::options_for(&cluster.address(), "tcp");
    options.host = host.into();
    Client::connect(&options).unwrap()
}

#[test]
fn a_hot_prefix_spreads_to_its_readers_and_shrinks_again_under_a_new_leader() {
    let mut cluster = Cluster::start_with(3, &["16MiB"; 4], site::PATIENT);
    let (client, prefix) = (cluster.client(), keys("prefix", 8));
    let mut options = PutOptions::default();
    options.near = Some("host-0".into());
    put_all(&client, &prefix, BLOCK, &options);
    let all_have = |replicas| {
        let stats = client.stat(&prefix).into_iter();
        stats.map(|stat| stat.unwrap().unwrap()).all(|it| it.replicas.len() == replicas)
    };
    assert!(all_have(1));

    let readers = ["host-1", "host-2", "host-3"].map(|host| reader_on(&cluster, host));
    let read = || {
        for reader in &readers {
            // The get then uses the locations that the lookup cached.
            let lookup = reader.lookup(&prefix).unwrap();
            assert_eq!(lookup.prefix(), prefix.len());
            assert_stored(reader, &prefix, BLOCK);
        }
    };
    wait_until("a replica on each reader's host", || {
        read();
        all_have(4)
    });
    assert!(cluster.status().counters["hot_replicas_added"] > 0);

    let leader = cluster.leader();
    cluster.masters[leader].kill();
    read();
    wait_until("the prefix to cool", || all_have(1));
    assert_stored(&client, &prefix, BLOCK);
}
