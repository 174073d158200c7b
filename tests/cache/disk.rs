//! The disk tier.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use kvmesh::{Cancel, Client, Encoding, ErrorKind, Put, PutOptions, Tier};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::support::{
    Cluster, KIB, MIB, Process, assert_stored, bf16, keys, put_all, value, wait_until,
};
use crate::traces::{Trace, hit_rate};

const OBJECT: usize = 50_000;

fn directory(cluster: &Cluster) -> PathBuf {
    cluster.directory.path().join("disk")
}

fn disk_flag(cluster: &Cluster) -> String {
    format!("--disk={}=64MiB", directory(cluster).display())
}

/// Starts a store with 1 MiB of memory and the cluster's one disk.
fn add_store(cluster: &mut Cluster) -> usize {
    cluster.add_store(&["--memory=1MiB", &disk_flag(cluster)])
}

fn is_on_disk(client: &Client, key: &str) -> bool {
    let object = client.stat(&[key]).remove(0).unwrap();
    object.is_ok_and(|object| object.replicas.iter().any(|replica| replica.tier == Tier::Disk))
}

/// Stores objects that are all on disk, at a pace that any disk keeps up with.
fn put_on_disk(client: &Client, count: usize) -> Vec<String> {
    // Only the coldest part of memory is copied down, so the last need others behind them.
    let mut keys = keys("cold", count + 12);
    for (at, key) in keys.iter().enumerate() {
        client.put(key, value(key, 0, OBJECT)).unwrap();
        if let Some(older) = at.checked_sub(12) {
            wait_until("a demotion", || is_on_disk(client, &keys[older]));
        }
    }
    keys.truncate(count);
    keys
}

/// How many of the keys are served. Each get is right or a miss.
fn served(client: &Client, keys: &[String]) -> usize {
    let is_served = |(key, result): &(&String, kvmesh::Result<Vec<u8>>)| {
        match result {
            Ok(bytes) => assert!(*bytes == value(key, 0, OBJECT), "{key} has wrong bytes"),
            Err(error) => assert_eq!(error.kind(), ErrorKind::NotFound, "{key}: {error}"),
        }
        result.is_ok()
    };
    keys.iter().zip(client.get_values(keys)).filter(is_served).count()
}

#[test]
fn a_replay_through_little_memory_hits_what_the_disk_holds() {
    let (mut cluster, trace) = (Cluster::start(1, &[]), Trace::generate(900));
    // Small enough to fill, so that space on disk has to be reused.
    let disk = format!("--disk={}=6MiB", directory(&cluster).display());
    cluster.add_store(&["--memory=1MiB", &disk]);
    let report = trace.replay(&cluster, &[]);
    // A disk that falls behind loses blocks, so on a busy machine only most of the gain is sure.
    let simulated = trace.simulate(&["--capacity-blocks=256,1536"]);
    let midway = (hit_rate(&simulated[0]) + hit_rate(&simulated[1])) / 2.0;
    assert!(hit_rate(&report) > midway, "{report} against {simulated}");
    assert_eq!(report["failed_gets"], 0);
}

#[test]
fn a_restarted_store_offers_its_disk_again_except_what_was_removed_or_replaced() {
    let mut cluster = Cluster::start(1, &[]);
    let (store, client) = (add_store(&mut cluster), cluster.client());
    let keys = put_on_disk(&client, 60);
    assert_stored(&client, &keys, OBJECT);

    let mut rival = cluster.command();
    let mut rival = Process::spawn(rival.args(["store", "--memory=1MiB", &disk_flag(&cluster)]));
    assert!(!rival.wait().success() && rival.log().contains("in use"), "{}", rival.log());

    cluster.stores[store].terminate();
    cluster.add_store(&["--memory=1MiB"]);
    client.remove(&keys[..1]).remove(0).unwrap();
    client.replace(&keys[1], value(&keys[1], 1, KIB)).unwrap();
    add_store(&mut cluster);
    assert_eq!(served(&client, &keys[..1]), 0);
    assert_eq!(client.get(&keys[1]).unwrap(), value(&keys[1], 1, KIB));
    assert_stored(&client, &keys[2..], OBJECT);
}

#[test]
fn after_a_kill_in_mid_write_and_damage_every_get_is_right_or_a_miss() {
    let mut cluster = Cluster::start(1, &[]);
    let (store, client) = (add_store(&mut cluster), cluster.client());
    let (settled, hasty) = (put_on_disk(&client, 100), keys("hasty", 600));
    let (cancel, written) = (Cancel::default(), AtomicUsize::new(0));
    let writer = client.with_cancel(cancel.clone());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for batch in hasty.chunks(4) {
                let puts = batch.iter().map(|key| Put::new(key, value(key, 0, OBJECT)));
                writer.put_batch(&puts.collect::<Vec<_>>(), &PutOptions::default());
                written.fetch_add(batch.len(), Ordering::Relaxed);
            }
        });
        while written.load(Ordering::Relaxed) < 200 {
            std::thread::sleep(Duration::from_millis(1));
        }
        cluster.stores[store].kill();
        cancel.cancel();
    });

    // An empty disk is filled from its start, so the settled objects are in its first 6 MiB.
    let data = directory(&cluster).join("kvmesh-data-0");
    let file = File::options().write(true).open(&data).unwrap();
    let bytes = fs::read(&data).unwrap();
    for at in [100, MIB + 100, 2 * MIB + 100, 6 * MIB + 100] {
        file.write_all_at(&[!bytes[at]], at as u64).unwrap();
    }
    file.set_len(7 * MIB as u64).unwrap();
    let store = add_store(&mut cluster);
    assert_eq!(served(&client, &settled), 97);
    assert!(served(&client, &hasty) < 200);

    // With its index gone the disk is a new one, and works.
    cluster.stores[store].kill();
    fs::write(directory(&cluster).join("kvmesh-index/db"), &bytes[..MIB]).unwrap();
    add_store(&mut cluster);
    cluster.wait_until_healthy(1);
    assert_eq!(served(&client, &settled), 0);
    client.clear().unwrap();
    assert_stored(&client, &put_on_disk(&client, 40), OBJECT);
}

#[test]
fn gets_that_promote_lose_no_object() {
    let mut cluster = Cluster::start(1, &[]);
    add_store(&mut cluster);
    let client = cluster.client();
    // The last twelve are in memory, and some of those have no copy yet.
    let (on_disk, all) = (put_on_disk(&client, 100), keys("cold", 112));
    for batch in on_disk.chunks(10).cycle().take(20) {
        assert_stored(&client, batch, OBJECT);
    }
    assert_stored(&client, &all, OBJECT);
    assert_eq!(cluster.status().counters["evictions"], 0);
}

#[test]
fn objects_that_outrun_the_disk_are_counted() {
    let mut cluster = Cluster::start(1, &[]);
    add_store(&mut cluster);
    let client = cluster.client();
    for batch in keys("burst", 600).chunks(20) {
        put_all(&client, batch, OBJECT, &PutOptions::default());
    }
    wait_until("every lost object is counted", || {
        let counters = client.admin().status().unwrap().counters;
        counters["copies_dropped"] == counters["evictions"] && counters["evictions"] > 0
    });
}

#[test]
fn a_disk_that_fails_to_write_stalls_no_put() {
    let mut cluster = Cluster::start(1, &[]);
    // A write beyond the limit on file size then fails, where it would otherwise be fatal.
    let mut command = std::process::Command::new("sh");
    command.args(["-c", r#"trap '' XFSZ; exec "$@""#, "sh", env!("CARGO_BIN_EXE_kvmesh")]);
    command.args(["store", "--memory=1MiB", "--master", &cluster.address(), &disk_flag(&cluster)]);
    cluster.stores.push(Process::spawn(command.env_clear()));
    let (store, client) = (&cluster.stores[0], cluster.client());
    store.ready();
    let cold = put_on_disk(&client, 40);
    let limit = Rlimit { current: Some(MIB as u64), maximum: Some(MIB as u64) };
    prlimit(Pid::from_raw(store.id() as i32), Resource::Fsize, limit).unwrap();

    let later = keys("later", 200);
    later.chunks(4).for_each(|batch| put_all(&client, batch, OBJECT, &PutOptions::default()));
    wait_until("a warning", || store.log().contains("a disk fails to write"));
    assert_stored(&client, &later[196..], OBJECT);
    assert_stored(&client, &cold, OBJECT);
}

#[test]
fn a_packed_object_comes_back_from_disk() {
    let mut cluster = Cluster::start(1, &[]);
    add_store(&mut cluster);
    let (client, bytes) = (cluster.client(), bf16(1, 96 * KIB));
    let packed = PutOptions::default().encoding(Encoding::Bf16);
    wait_until("a packed put", || {
        client.put_batch(&[Put::new("packed", &bytes)], &packed.clone().replace())[0].is_ok()
            && client.object_status(&["packed"]).remove(0).unwrap().unwrap().stored_bytes < 80_000
    });
    put_on_disk(&client, 40);
    wait_until("its demotion", || is_on_disk(&client, "packed"));
    cluster.stores[0].terminate();
    add_store(&mut cluster);
    assert_eq!(client.lookup(&["packed"]).unwrap().sizes(), [Some(bytes.len() as u64)]);
    assert!(client.get("packed").unwrap() == bytes);
}
