//! Stores that restart on their memory directories, and return with their contents.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use kvmesh::{Client, ErrorKind, Pin, PutOptions, Status, Store, StoreConfig, Transport};
use tempfile::TempDir;

use crate::support::*;

/// A lone master, and stores that keep their memory.
struct Rig {
    cluster: Cluster,
    memory: TempDir,
}

impl Rig {
    fn start(stores: &[&str], master_flags: &[&str]) -> Self {
        let cluster = Cluster::start_with(1, &[], master_flags);
        let mut rig = Self { cluster, memory: TempDir::new_in("/dev/shm").unwrap() };
        for (store, size) in stores.iter().enumerate() {
            let process = rig.spawn(store, size);
            process.ready();
            rig.cluster.stores.push(process);
        }
        rig
    }

    fn directory(&self, store: usize) -> PathBuf {
        self.memory.path().join(store.to_string())
    }

    fn spawn(&self, store: usize, size: &str) -> Process {
        spawn_store(&self.cluster, &self.directory(store), size)
    }

    /// Kills the store if it runs, and starts it again on another port.
    fn restart(&mut self, store: usize, size: &str) {
        self.cluster.stores[store].kill();
        self.cluster.stores[store] = self.spawn(store, size);
        self.cluster.stores[store].ready();
    }

    /// Waits until the only store that runs has nothing reserved and this much quarantined.
    fn wait_for_quarantine(&self, bytes: usize) -> Status {
        self.cluster.wait_for_status("the quarantine", |status| {
            let store = status.stores.last();
            store.is_some_and(|it| (it.reserved_bytes, it.quarantined_bytes) == (0, bytes as u64))
        })
    }
}

fn spawn_store(cluster: &Cluster, directory: &Path, size: &str) -> Process {
    let mut command = cluster.command();
    Process::spawn(command.args(["store", "--memory", size, "--memory-dir"]).arg(directory))
}

fn pinned() -> PutOptions {
    let mut options = PutOptions::default();
    options.pin = Pin::Hard;
    options
}

#[test]
fn a_rolling_restart_of_a_full_pool_under_load_loses_nothing() {
    const SIZE: usize = 64 * KIB;
    let mut rig = Rig::start(&["8MiB"; 3], &[]);
    let clients = ["shm", "tcp"].map(|transport| rig.cluster.client_over(transport));
    let (single, double) = (keys("single", 60), keys("double", 200));
    let put_each = |keys: &[String], replicas| {
        let options = PutOptions::default().replicas(replicas);
        keys.chunks(1).for_each(|key| put_all(&clients[0], key, SIZE, &options));
    };
    put_each(&double, 2);
    put_each(&single, 1);
    // Room for the writers alone, and far too little to repair a store's replicas.
    clients[0].remove(&double[170..]);
    let stored = |keys: &[String]| -> Vec<String> {
        let found = keys.iter().zip(clients[0].exists(keys));
        found.filter(|(_, exists)| *exists == Ok(true)).map(|(key, _)| key.clone()).collect()
    };
    let (single, double) = (stored(&single), stored(&double));
    let before = rig.cluster.status();
    assert!(before.stores.iter().map(|it| it.used_bytes).sum::<u64>() > 18 * MIB as u64);

    let (done, rounds) = (AtomicBool::new(false), AtomicUsize::new(0));
    let load = |client: &Client, own: &str| {
        while !done.load(Ordering::Relaxed) {
            for key in &single[..10] {
                assert!(client.get(key).ok().is_none_or(|bytes| bytes == value(key, 0, SIZE)));
            }
            assert_stored(client, &double[fastrand::usize(..double.len() - 4)..][..4], SIZE);
            client.replace(own, value(own, 0, KIB)).unwrap();
            rounds.fetch_add(1, Ordering::Relaxed);
        }
    };
    let keep_loading = || {
        let target = rounds.load(Ordering::Relaxed) + 4;
        wait_until("the load", || rounds.load(Ordering::Relaxed) >= target);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| load(&clients[0], "first"));
        scope.spawn(|| load(&clients[1], "second"));
        let _stop = SetOnDrop(&done);
        for store in 0..3 {
            keep_loading();
            assert!(rig.cluster.stores[store].terminate().success());
            // Long enough for repair to look at every object.
            std::thread::sleep(Duration::from_millis(400));
            keep_loading();
            rig.restart(store, "8MiB");
            keep_loading();
            rig.restart(store, "8MiB");
        }
    });
    for client in &clients {
        assert_stored(client, &[&single[..], &double].concat(), SIZE);
    }
    let after = rig.cluster.wait_until_healthy(3);
    assert_eq!((after.objects, after.counters["stores_returned"]), (before.objects + 2, 6));
    assert_eq!(clients[0].put("mapped", b"again").unwrap().transport, Some(Transport::Shm));
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
fn a_put_or_removal_while_a_store_is_away_wins_over_what_returns() {
    let rig = Rig::start(&[], &[]);
    let mut config = StoreConfig::new(rig.cluster.address().parse().unwrap(), 4 * MIB as u64);
    config.memory_dir = Some(rig.directory(0));
    let start = || {
        let store = Store::start(config.clone()).unwrap();
        store.wait_until_joined(PATIENCE).unwrap();
        store
    };
    let (store, client, keys) = (start(), rig.cluster.client(), keys("key", 3));
    put_all(&client, &keys, KIB, &pinned());
    drop(store);
    rig.cluster.wait_for_status("the store to be away", |status| status.stores.is_empty());
    assert_eq!(client.exists(&keys), [Ok(false), Ok(false), Ok(false)]);

    let other = rig.spawn(1, "4MiB");
    other.ready();
    client.remove(&keys[..1]);
    assert!(client.put(&keys[1], b"later").unwrap().written);
    let _store = start();
    assert_eq!(client.get(&keys[0]).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(client.get(&keys[1]).unwrap(), b"later");
    assert_stored(&client, &keys[2..], KIB);
}

const LARGE: usize = 16 * MIB;
/// Where a child stops in its copy of a large value.
const MIDWAY: usize = LARGE / 2 + 100 * KIB;

fn connect(role: &[String]) -> Client {
    Client::connect(&Cluster::options_for(&role[0], "shm")).unwrap()
}

#[test]
fn a_writer_paused_in_mid_copy_across_restarts_keeps_its_space_until_it_resumes_or_dies() {
    if let Some(role) = child_role() {
        let (client, bytes) = (connect(&role), value("slow", 0, LARGE));
        stop_on_touching(&bytes[MIDWAY..]);
        return println!("outcome {:?}", client.put("slow", &bytes).map(drop));
    }
    for resumes in [true, false] {
        let mut rig = Rig::start(&["32MiB"], &["--writer-timeout", "1s"]);
        let (client, before, after) = (rig.cluster.client(), keys("before", 4), keys("after", 12));
        put_all(&client, &before, MIB, &pinned());
        let mut writer = spawn_child(&[], &rig.cluster.address());
        writer.wait_until_paused();
        rig.restart(0, "32MiB");
        rig.wait_for_quarantine(LARGE);
        rig.restart(0, "32MiB");

        // Every byte that the master offers gets a new owner, and no more are offered.
        put_all(&client, &after, MIB, &pinned());
        let hasty = client.with_timeout(Duration::from_millis(1500));
        assert!(hasty.put("no room", vec![0; MIB]).is_err());
        rig.wait_for_quarantine(LARGE);
        if resumes {
            writer.resume();
            assert_eq!(writer.line("outcome "), "Ok(())");
            assert_stored(&client, &["slow".to_owned()], LARGE);
        } else {
            writer.kill();
        }
        rig.wait_for_quarantine(0);
        assert_stored(&client, &[before, after].concat(), MIB);
    }
}

#[test]
fn a_reader_paused_while_the_memory_is_discarded_gets_no_wrong_byte() {
    if let Some(role) = child_role() {
        let (client, mut bytes) = (connect(&role), vec![0; LARGE]);
        stop_on_touching(&bytes[MIDWAY..]);
        let outcome = client.get_into("victim", &mut bytes);
        return println!("sound {}", outcome.is_err() || bytes == value("victim", 0, LARGE));
    }
    // The master still lists the old memory when the reader confirms.
    let mut rig = Rig::start(&["16MiB"], &["--lost-after", "10m"]);
    put_all(&rig.cluster.client(), &["victim".to_owned()], LARGE, &PutOptions::default());
    let reader = spawn_child(&[], &rig.cluster.address());
    reader.wait_until_paused();
    rig.restart(0, "18MiB");
    reader.resume();
    assert_eq!(reader.line("sound "), "true");
}

#[test]
fn memory_that_is_not_what_the_cluster_knows_starts_empty() {
    let mut rig = Rig::start(&["4MiB"], &["--lost-after", "2s", "--keep-memory-for", "2s"]);
    let (file, backup) = (rig.directory(0).join("kvmesh-memory"), rig.memory.path().join("backup"));
    let copy = |from: &Path, to: &Path| {
        assert!(Command::new("cp").arg("-a").args([from, to]).status().unwrap().success());
    };
    let cases: [(&str, &str, &dyn Fn()); 4] = [
        ("copied over", "4MiB", &|| copy(&backup, &file)),
        ("unusable", "4MiB", &|| fs::rename(&backup, &file).unwrap()),
        ("others could write", "4MiB", &|| {
            fs::set_permissions(&file, Permissions::from_mode(0o666)).unwrap();
        }),
        ("another size", "5MiB", &|| {}),
    ];
    let client = rig.cluster.client();
    for (cause, size, tamper) in cases {
        copy(&file, &backup);
        client.put(cause, b"since the backup").unwrap();
        assert!(rig.cluster.stores[0].terminate().success());
        tamper();
        rig.restart(0, size);
        wait_until(cause, || rig.cluster.stores[0].log().contains(cause));
        assert_eq!(client.get(cause).unwrap_err().kind(), ErrorKind::NotFound);
    }
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

    // Once another cluster has had the directory, the first does not get its objects back.
    client.put("key", b"ours").unwrap();
    assert!(rig.cluster.stores[0].terminate().success());
    let other = Cluster::start(1, &[]);
    let store = spawn_store(&other, &rig.directory(0), "5MiB");
    store.ready();
    other.client().put("key", b"theirs").unwrap();
    drop(store);
    rig.restart(0, "5MiB");
    assert_eq!(client.get("key").unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn below_cluster_version_3_a_store_restarts_empty() {
    let mut rig = Rig::start(&["4MiB"], &["--max-cluster-version", "2"]);
    let client = rig.cluster.client();
    client.put("key", b"before").unwrap();
    assert!(rig.cluster.stores[0].terminate().success());
    rig.restart(0, "4MiB");
    assert!(client.put("key", b"after").unwrap().written);
}

#[test]
fn a_directory_that_cannot_be_used_is_refused_with_the_remedy() {
    let rig = Rig::start(&["4MiB"], &[]);
    let (open, linked) = (rig.directory(1), rig.directory(2));
    [&open, &linked].into_iter().for_each(|path| fs::create_dir(path).unwrap());
    fs::set_permissions(&open, Permissions::from_mode(0o777)).unwrap();
    std::os::unix::fs::symlink(
        rig.directory(0).join("kvmesh-memory"),
        linked.join("kvmesh-memory"),
    )
    .unwrap();
    let cases = [
        (rig.directory(0), "4MiB", "a directory of its own"),
        (open, "4MiB", "name a new directory"),
        (linked, "4MiB", "delete it"),
        ("/proc".into(), "4MiB", "not on tmpfs or hugetlbfs"),
        (rig.directory(3), "400TiB", "less"),
    ];
    let stores = cases.map(|(path, size, text)| (spawn_store(&rig.cluster, &path, size), text));
    for (mut store, text) in stores {
        assert_eq!(store.wait().code(), Some(1));
        assert!(store.log().contains(text), "{}", store.log());
    }
    assert!(!rig.directory(3).join("kvmesh-memory").exists());
}
