//! A put that can fit succeeds.

use std::time::Duration;

use kvmesh::{ErrorKind, Pin, PutOptions};

use crate::support::*;

/// A size between `smallest` and `largest`, each power of two as likely as the next.
fn mixed_size(random: &mut fastrand::Rng, smallest: usize, largest: usize) -> usize {
    (smallest as f64 * (largest as f64 / smallest as f64).powf(random.f64())) as usize
}

#[test]
fn many_threads_write_ten_times_the_capacity_with_no_refusal() {
    const POOL: usize = 64 * MIB;
    let cluster = Cluster::start(1, &["32MiB"; 2]);
    let clients = ["shm", "tcp"].map(|transport| cluster.client_over(transport));
    std::thread::scope(|scope| {
        for thread in 0..64 {
            let client = &clients[thread % 2];
            scope.spawn(move || {
                let (mut random, mut written) = (fastrand::Rng::with_seed(thread as u64), 0);
                while written < 10 * POOL / 64 {
                    let (key, size) =
                        (format!("{thread}/{written}"), mixed_size(&mut random, 100, 4 * MIB));
                    client.put(&key, value(&key, 0, size)).unwrap();
                    match client.get(&key) {
                        Ok(bytes) => assert!(bytes == value(&key, 0, size), "{key}"),
                        Err(error) => assert_eq!(error.kind(), ErrorKind::NotFound),
                    }
                    written += size;
                }
            });
        }
    });
    assert!(cluster.status().stores.iter().all(|store| store.used_bytes <= store.capacity_bytes));
    for server in cluster.masters.iter().chain(&cluster.stores) {
        assert!(server.private_memory() < 128 * MIB, "{} bytes", server.private_memory());
    }
}

#[test]
fn churn_in_mixed_sizes_leaves_the_pool_full_of_live_bytes() {
    const POOL: usize = 256 * MIB;
    let cluster = Cluster::start(1, &["256MiB"]);
    let (client, bytes) = (cluster.client(), value("any", 0, 12 * MIB));
    let (mut random, mut written) = (fastrand::Rng::with_seed(3), 0);
    while written < 5 * POOL {
        let (key, size) = (written.to_string(), mixed_size(&mut random, 4 * KIB, 12 * MIB));
        client.put(&key, &bytes[..size]).unwrap();
        assert_eq!(client.exists(&[key]), [Ok(true)]);
        written += size;
    }
    let live = cluster.status().object_bytes as f64 / POOL as f64;
    println!("{:.1}% of the pool holds live bytes", 100.0 * live);
    assert!(live >= 0.92, "{live}");
}

#[test]
fn fragmentation_never_refuses_a_put() {
    let cluster = Cluster::start(1, &["8MiB"]);
    let (client, keys) = (cluster.client(), keys("small", 1024));
    let mut pinned = PutOptions::default();
    pinned.pin = Pin::Hard;
    put_all(&client, &keys, 8 * KIB, &pinned);
    let (gaps, kept): (Vec<_>, Vec<_>) =
        keys.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())).unzip();
    client.remove(&gaps);

    put_all(&client, &["large".to_owned()], 4 * MIB, &pinned);
    assert_stored(&cluster.client_over("tcp"), &["large".to_owned()], 4 * MIB);
    assert_stored(&client, &kept, 8 * KIB);

    let error = client.with_timeout(Duration::from_secs(3)).put("more", b"x").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoSpace);
    assert!(error.to_string().contains("8.0 MiB pinned"), "{error}");
}

#[test]
fn one_value_may_fill_the_pool() {
    let cluster = Cluster::start(1, &["8MiB"]);
    let client = cluster.client();
    put_all(&client, &keys("small", 100), 10 * KIB, &PutOptions::default());
    for key in keys("whole", 2).chunks(1) {
        put_all(&client, key, 8 * MIB, &PutOptions::default());
        assert_stored(&client, key, 8 * MIB);
    }
}
