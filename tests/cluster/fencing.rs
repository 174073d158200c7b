//! Readers and writers that stop in mid-copy never cause a wrong byte.

use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use kvmesh::{Cancel, Client, ErrorKind, Get, Memory, PutOptions, Status, StoreStatus, Target};
use rustix::process::{Signal, getpid, kill_process};

use crate::support::*;

const LARGE: usize = 48 * MIB;
const IMPATIENT: &[&str] = &["--writer-timeout", "2s"];

fn store(status: &Status) -> &StoreStatus {
    &status.stores[0]
}

fn connect(role: &[String]) -> Client {
    Client::connect(&Cluster::options_for(&role[0], &role[1])).unwrap()
}

/// Gets `victim`, and stops this process as soon as the first byte has arrived.
#[allow(unsafe_code)]
fn read_and_stop_midway(client: &Client, kind: &str) {
    let expected = value("victim", 0, LARGE);
    let (first, mut rest) = (AtomicU8::new(0xEE), vec![0; LARGE - 1]);
    let pieces = [(first.as_ptr() as u64, 1), (rest.as_mut_ptr() as u64, rest.len() as u64)];
    // SAFETY: both outlive the get, and meanwhile only the atomic is read.
    let mut get = Get::new("victim", unsafe { Target::from_raw(pieces, Memory::Host) });
    match kind {
        "ranges" => get = get.ranges([0..100, 100..LARGE as u64]),
        "cached" => assert_eq!(client.lookup(&["victim"]).unwrap().prefix(), 1),
        _ => {}
    }
    let result = std::thread::scope(|scope| {
        scope.spawn(|| {
            while first.load(Ordering::Relaxed) == 0xEE {
                std::thread::yield_now();
            }
            kill_process(getpid(), Signal::STOP).unwrap();
        });
        client.get_batch(&mut [get]).remove(0)
    });
    let outcome = match result {
        Ok(_) if first.into_inner() == expected[0] && rest == expected[1..] => "right".to_owned(),
        Ok(_) => "wrong bytes".to_owned(),
        Err(error) => format!("{:?}", error.kind()),
    };
    println!("outcome {outcome}");
}

#[test]
fn a_reader_paused_while_its_object_is_overwritten_gets_a_miss() {
    if let Some(role) = child_role() {
        return read_and_stop_midway(&connect(&role), &role[2]);
    }
    let cluster = Cluster::start(1, &["48MiB"]);
    let client = cluster.client();
    for how in ["shm whole", "shm ranges", "shm cached", "tcp whole", "tcp ranges", "tcp cached"] {
        // On a busy machine the get may be over before the pause, and then proves nothing.
        wait_until("a reader that is caught in mid-get", || {
            put_all(&client, &["victim".to_owned()], LARGE, &PutOptions::default());
            let reader = spawn_child(&[], &format!("{} {how}", cluster.address()));
            reader.wait_until_paused();
            client.remove(&["victim"]);
            put_all(&client, &["usurper".to_owned()], LARGE, &PutOptions::default());
            reader.resume();
            let outcome = reader.line("outcome ");
            assert!(outcome == "right" || outcome == "NotFound", "{how}: {outcome}");
            outcome == "NotFound"
        });
    }
}

fn write_forever(client: &Client, key: &str, size: usize) {
    let bytes = value(key, 0, size);
    loop {
        match client.replace(key, &bytes) {
            Ok(_) => println!("stored"),
            // One test fills the pool with pins for a while.
            Err(error) => assert_eq!(error.kind(), kvmesh::ErrorKind::NoSpace, "{error}"),
        }
    }
}

/// Pauses `writer` at a moment when it has space reserved.
fn pause_in_mid_put(writer: &Process, client: &Client) {
    writer.line("stored");
    wait_until("a writer that is caught in mid-put", || {
        writer.resume();
        std::thread::sleep(Duration::from_millis(3));
        writer.pause();
        std::thread::sleep(Duration::from_millis(20));
        store(&client.admin().status().unwrap()).reserved_bytes > 0
    });
}

#[test]
fn a_writer_paused_until_it_is_given_up_harms_no_other_key() {
    if let Some(role) = child_role() {
        return write_forever(&connect(&role), "slow", LARGE);
    }
    for transport in ["shm", "tcp"] {
        let cluster = Cluster::start_with(1, &["128MiB"], IMPATIENT);
        let client = cluster.client();
        let writer = spawn_child(&[], &format!("{} {transport}", cluster.address()));
        pause_in_mid_put(&writer, &client);
        cluster.wait_for_status("the writer to be given up", |s| store(s).reserved_bytes == 0);
        if transport == "tcp" {
            cluster.wait_for_status("the fence", |s| store(s).quarantined_bytes == 0);
        }

        // The key is free at once, and every byte that the master offers gets a new owner.
        client.remove(&["slow"]);
        assert!(client.put("slow", b"taken over").unwrap().written);
        client.remove(&["slow"]);
        let free = 128 - store(&cluster.status()).quarantined_bytes as usize / MIB;
        let (others, mut pinned) = (keys("other", free), PutOptions::default());
        pinned.pin = kvmesh::Pin::Hard;
        put_all(&client, &others, MIB, &pinned);

        writer.new_lines();
        writer.resume();
        cluster.wait_for_status("the fence", |status| store(status).quarantined_bytes == 0);
        std::thread::sleep(Duration::from_millis(500));
        assert_stored(&client, &others, MIB);
        // Given room, the writer carries on under a new epoch.
        client.remove(&others);
        writer.line("stored");
        // A replace that began in the full pool has evicted the object before it.
        wait_until("the writer's key", || client.exists(&["slow"]) == [Ok(true)]);
        assert_stored(&client, &["slow".to_owned()], LARGE);
    }
}

#[test]
fn writers_killed_in_mid_put_give_back_their_keys_and_space() {
    const SIZE: usize = 2 * MIB;
    if let Some(role) = child_role() {
        return write_forever(&connect(&role), &role[2], SIZE);
    }
    let cluster = Cluster::start(1, &["512MiB"]);
    let (client, keys) = (cluster.client(), keys("doomed", 100));
    let mut caught = 0;
    for wave in keys.chunks(4) {
        let writers = wave.iter().zip(["shm", "tcp"].iter().cycle()).map(|(key, transport)| {
            spawn_child(&[], &format!("{} {transport} {key}", cluster.address()))
        });
        let writers: Vec<_> = writers.collect();
        writers.iter().for_each(|writer| drop(writer.line("stored")));
        drop(writers);
        caught = caught.max(store(&client.admin().status().unwrap()).reserved_bytes);
    }
    assert!(caught > 0, "no writer died in mid-put");

    client.remove(&keys);
    cluster.wait_for_status("the space", |status| store(status).used_bytes == status.object_bytes);
    put_all(&client, &keys, SIZE, &PutOptions::default());
    assert_stored(&client, &keys, SIZE);
}

#[test]
fn a_get_that_timed_out_never_touches_its_buffer_again() {
    let cluster = Cluster::start(1, &["64MiB"]);
    let (client, key) = (cluster.client_over("tcp"), ["key".to_owned()]);
    put_all(&client, &key, LARGE, &PutOptions::default());
    cluster.stores[0].pause();

    let mut buffer = vec![0; LARGE];
    let result = client.with_timeout(Duration::from_millis(300)).get_into("key", &mut buffer);
    assert_eq!(result.unwrap_err().kind(), ErrorKind::TimedOut);
    buffer.fill(0x5A);
    cluster.stores[0].resume();
    assert_stored(&client, &key, LARGE);
    assert!(buffer == vec![0x5A; LARGE]);
}

#[test]
fn a_put_to_a_paused_store_is_not_acknowledged_until_it_lands() {
    let cluster = Cluster::start(1, &["8MiB"]);
    let client = cluster.client_over("tcp");
    client.put("warm", b"up").unwrap();
    cluster.stores[0].pause();
    std::thread::scope(|scope| {
        let put = scope.spawn(|| client.put("key", b"fits any socket buffer"));
        std::thread::sleep(Duration::from_millis(700));
        let (finished, exists) = (put.is_finished(), client.exists(&["key"]));
        cluster.stores[0].resume();
        assert_eq!((finished, exists), (false, vec![Ok(false)]));
        put.join().unwrap().unwrap();
    });
    assert_eq!(client.get("key").unwrap(), b"fits any socket buffer");
}

#[test]
fn a_cancelled_put_never_stores_what_its_source_holds_later() {
    let cluster = Cluster::start(1, &["64MiB"]);
    let (client, cancel) = (cluster.client_over("tcp"), Cancel::default());
    client.put("warm", b"up").unwrap();
    cluster.stores[0].pause();

    let mut source = value("key", 0, LARGE);
    std::thread::scope(|scope| {
        let put = scope.spawn(|| client.with_cancel(cancel.clone()).put("key", &source));
        std::thread::sleep(Duration::from_millis(300));
        cancel.cancel();
        assert_eq!(put.join().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
    });
    source.fill(0xBD);
    cluster.stores[0].resume();

    cluster.wait_for_status("the space", |status| store(status).used_bytes < MIB as u64);
    assert_eq!(client.exists(&["key"]), [Ok(false)]);
    assert!(client.put("key", &source).unwrap().written);
}
