//! Masters fail, and clients do not notice.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use kvmesh::{Client, PutOptions};

use crate::support::relay::Relay;
use crate::support::*;

const SIZE: usize = 2 * KIB;

/// Runs `faults` while threads put and get, and checks that no call failed and no key was lost.
/// `faults` gets a function that waits for some more puts.
fn under_writes(cluster: &mut Cluster, faults: impl FnOnce(&mut Cluster, &dyn Fn())) {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let (acknowledged, stop) = (Mutex::new(Vec::new()), AtomicBool::new(false));
    let write = |name: usize, client: Client| {
        for round in (0..).take_while(|_| !stop.load(Ordering::Relaxed)) {
            let keys = keys(&format!("{name}/{round}"), 4);
            put_all(&client, &keys, SIZE, &PutOptions::default());
            assert_stored(&client, &keys, SIZE);
            acknowledged.lock().unwrap().extend(keys);
            // Keeps a slow run from filling the pool, where eviction would look like loss.
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    };
    let more_puts = || {
        let wanted = acknowledged.lock().unwrap().len() + 100;
        wait_until("more puts", || acknowledged.lock().unwrap().len() >= wanted);
    };
    std::thread::scope(|scope| {
        let _stop = StopOnDrop(&stop);
        for (name, transport) in ["shm", "tcp"].into_iter().enumerate() {
            let client = cluster.client_over(transport);
            scope.spawn(move || write(name, client));
        }
        more_puts();
        faults(cluster, &more_puts);
        more_puts();
    });
    assert_stored(&cluster.client(), &acknowledged.into_inner().unwrap(), SIZE);
}

#[test]
fn killing_the_leader_fails_no_call_and_loses_no_key() {
    under_writes(&mut Cluster::start(3, &["256MiB"]), |cluster, more_puts| {
        for _ in 0..3 {
            let leader = cluster.leader();
            cluster.masters[leader].kill();
            more_puts();
            cluster.restart_master(leader);
            cluster.wait_until_healthy(1);
        }
    });
}

#[test]
fn silencing_the_leader_fails_no_call_and_loses_no_key() {
    under_writes(&mut Cluster::start(3, &["256MiB"]), |cluster, more_puts| {
        for _ in 0..3 {
            let leader = cluster.leader();
            cluster.masters[leader].pause();
            more_puts();
            cluster.masters[leader].resume();
            cluster.wait_until_healthy(1);
        }
    });
}

#[test]
fn five_masters_outlive_two_leaders() {
    under_writes(&mut Cluster::start(5, &["256MiB"]), |cluster, more_puts| {
        for _ in 0..2 {
            let leader = cluster.leader();
            cluster.masters[leader].kill();
            more_puts();
        }
    });
}

#[test]
fn a_rolling_restart_fails_no_call() {
    under_writes(&mut Cluster::start(3, &["256MiB"]), |cluster, more_puts| {
        for master in 0..3 {
            assert!(cluster.masters[master].terminate().success());
            cluster.restart_master(master);
            cluster.wait_until_healthy(1);
            more_puts();
        }
    });
}

#[test]
fn every_key_is_readable_after_all_masters_die_at_once() {
    for masters in [1, 3] {
        let mut cluster = Cluster::start_with(masters, &["256MiB"], &["--snapshot-every", "16KiB"]);
        under_writes(&mut cluster, |cluster, more_puts| {
            more_puts();
            cluster.masters.iter_mut().for_each(Process::kill);
            (0..masters).for_each(|master| cluster.restart_master(master));
        });
    }
}

#[test]
fn no_two_keys_share_memory_after_a_takeover_from_a_snapshot() {
    const BLOCK: usize = 16 * KIB;
    let mut cluster = Cluster::start_with(3, &["8MiB"], &["--snapshot-every", "4KiB"]);
    let (client, lagging) = (cluster.client(), (cluster.leader() + 1) % 3);
    cluster.masters[lagging].kill();
    // Half full, with holes, and over enough entries that the log is compacted.
    let early = keys("early", 384);
    for three in early.chunks(3) {
        put_all(&client, three, BLOCK, &PutOptions::default());
        assert_eq!(client.remove(&three[1..2]), [Ok(true)]);
    }
    cluster.restart_master(lagging);
    wait_until("the lagging master to lead", || {
        client.admin().transfer_leadership(lagging as u64 + 1).is_ok()
            && cluster.leader() == lagging
    });

    let late = keys("late", 256);
    put_all(&client, &late, BLOCK, &PutOptions::default());
    let kept: Vec<_> = early.chunks(3).flat_map(|three| [&three[0], &three[2]]).cloned().collect();
    assert_stored(&client, &[kept, late].concat(), BLOCK);
    assert_eq!(cluster.status().stores[0].used_bytes, 8 << 20);
}

#[test]
fn a_client_that_knows_one_master_learns_the_others_and_keeps_its_holds() {
    let mut cluster = Cluster::start(3, &["8MiB"]);
    let leader = cluster.leader();
    let options = Cluster::options_for(&cluster.master_addresses[leader], "shm");
    let client = Client::connect(&options).unwrap();
    client.put("key", b"held").unwrap();
    let _lookup = client.with_hold(10 * PATIENCE).lookup(&["key"]).unwrap();

    cluster.masters[leader].kill();
    let observer = cluster.client();
    wait_until("the new leader to hold the key", || {
        observer.stat(&["key"]).remove(0).unwrap().unwrap().held
    });
    assert_eq!(client.get("key").unwrap(), b"held");
}

#[test]
fn nothing_of_an_old_cluster_is_served_by_a_new_one_at_its_address() {
    let mut cluster = Cluster::start(1, &["8MiB"]);
    let (reader, writer) = (cluster.client(), cluster.client());
    writer.put("key", b"old cluster").unwrap();
    assert_eq!(reader.lookup(&["key"]).unwrap().prefix(), 1);

    cluster.masters[0].kill();
    std::fs::remove_dir_all(cluster.data_dir(0)).unwrap();
    cluster.restart_master(0);
    cluster.wait_until_healthy(1);
    assert!(writer.put("key", b"new cluster").unwrap().written);
    assert_eq!(reader.get("key").unwrap(), b"new cluster");
}

#[test]
fn a_reader_whose_calls_all_give_up_early_still_leaves_a_paused_leader() {
    let cluster = Cluster::start(3, &["8MiB"]);
    let reader = cluster.client().with_timeout(Duration::from_millis(80));
    let leader = &cluster.masters[cluster.leader()];
    leader.pause();
    leader.wait_until_paused();
    let read = || wait_until("an answer", || reader.exists(&["key"]) == [Ok(false)]);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(read);
            std::thread::sleep(Duration::from_millis(20));
        }
    });
}

#[test]
fn a_removal_whose_answer_was_lost_never_takes_a_later_put() {
    let cluster = Cluster::start_with(1, &["8MiB"], &["--writer-timeout", "2s"]);
    let (relay, writer) = (Relay::to(&cluster.address()), cluster.client());
    let remover = Client::connect(&Cluster::options_for(&relay.address, "tcp")).unwrap();
    remover.put("key", b"first").unwrap();

    relay.drop_answers();
    std::thread::scope(|scope| {
        let removal = scope.spawn(|| remover.remove(&["key"]).remove(0));
        wait_until("the removal", || writer.exists(&["key"]) == [Ok(false)]);
        relay.drop_requests();
        writer.put("key", b"second").unwrap();
        let outcome = removal.join().unwrap().map_err(|error| error.kind());
        assert!(matches!(outcome, Ok(true) | Err(kvmesh::ErrorKind::TimedOut)), "{outcome:?}");
    });
    assert_eq!(writer.get("key").unwrap(), b"second");
}
