//! What each call does when all is well.

use std::time::Duration;

use kvmesh::{
    Absence, Client, ErrorKind, Get, Put, PutOptions, Source, StoreConfig, Target, Transport,
};

use crate::support::*;

const TRANSPORTS: [Transport; 2] = [Transport::Shm, Transport::Tcp];

#[test]
fn values_of_every_size_cross_between_transports() {
    let cluster = Cluster::start(1, &["64MiB"]);
    for (writer, reader) in [(Transport::Shm, Transport::Tcp), (Transport::Tcp, Transport::Shm)] {
        let [writing, reading] = [writer, reader].map(|by| cluster.client_over(&by.to_string()));
        for size in [0, 1, 63, 4096, 4097, MIB + 3, 9 * MIB] {
            let key = format!("{writer}/{size}");
            let (bytes, mut buffer) = (value(&key, 0, size), vec![0xEE; size + 5]);
            let stored = writing.put(&key, &bytes).unwrap();
            let fetched = reading.get_into(&key, &mut buffer).unwrap();
            assert!(buffer[..size] == bytes && buffer[size..] == [0xEE; 5], "{key}");
            assert_eq!((fetched.bytes, fetched.size), (size as u64, size as u64));
            let carriers = (size > 0).then_some((writer, reader)).unzip();
            assert_eq!((stored.transport, fetched.transport), carriers);
        }
        let (written, read) = (writing.metrics(), reading.metrics());
        assert_eq!((written.puts.succeeded, read.gets.succeeded), (7, 7));
        assert_eq!(written.transports[&writer].written, read.transports[&reader].read);
        drop(writing);
        cluster.wait_for_status("the leader to hear of them", |status| {
            let reported = status.counters.get(&format!("written_bytes_{writer}"));
            reported == Some(&written.transports[&writer].written)
        });
    }
}

#[test]
fn the_first_put_wins_until_it_is_replaced_or_removed() {
    let cluster = Cluster::start(1, &["8MiB"]);
    let client = cluster.client();
    assert!(client.put("key", b"first").unwrap().written);
    assert!(!client.put("key", b"second").unwrap().written);
    assert_eq!(client.get("key").unwrap(), b"first");
    assert!(client.replace("key", b"third, longer").unwrap().written);
    assert_eq!(client.get("key").unwrap(), b"third, longer");
    assert_eq!(client.remove(&["key", "other"]), [Ok(true), Ok(false)]);
    assert_eq!(client.get("key").unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(client.stat(&["key"]), [Ok(Err(Absence::Removed))]);
    assert_eq!(cluster.status().stores[0].used_bytes, 0);
}

#[test]
fn one_batch_may_name_a_key_twice() {
    let cluster = Cluster::start(1, &["8MiB"]);
    let client = cluster.client();
    let puts = || [Put::new("key", b"one"), Put::new("key", b"two")];
    let results = client.put_batch(&puts(), &PutOptions::default());
    assert_eq!(
        results.iter().map(|r| r.as_ref().unwrap().written).collect::<Vec<_>>(),
        [true, false]
    );
    assert_eq!(client.get_values(&["key", "key"]), [Ok(b"one".to_vec()), Ok(b"one".to_vec())]);
    assert!(client.put_batch(&puts(), &PutOptions::default().replace()).iter().all(Result::is_ok));
    assert_eq!(client.get("key").unwrap(), b"two");
}

#[test]
fn a_key_that_is_repeated_thousands_of_times_takes_few_rounds() {
    let cluster = Cluster::start(1, &["8MiB"]);
    let (client, huge) = (cluster.client(), vec![0; 9 * MIB]);
    let logged = || client.admin().status().unwrap().masters[0].log_index;
    for (key, options, kept) in
        [("first", PutOptions::default(), 0), ("last", PutOptions::default().replace(), 2999)]
    {
        let mut puts: Vec<_> = (0..3000).map(|n| Put::new(key, value(key, n, 64))).collect();
        puts.extend((0..100).filter(|_| options.replace).map(|_| Put::new(key, &huge)));
        let before = logged();
        let results = client.put_batch(&puts, &options);
        assert!(results[..3000].iter().all(Result::is_ok));
        assert!(results[3000..].iter().all(Result::is_err));
        assert!(logged() - before < 50, "{} log entries", logged() - before);

        let repeated = vec![key; 3000];
        assert_eq!(client.lookup(&repeated).unwrap().prefix(), 3000);
        assert!(client.get_values(&repeated).iter().all(|it| *it == Ok(value(key, kept, 64))));
        assert_eq!(client.remove(&repeated).iter().filter(|it| **it == Ok(true)).count(), 1);
    }
}

#[test]
fn pieces_and_ranges_are_cut_independently() {
    let cluster = Cluster::start(1, &["16MiB"]);
    for transport in TRANSPORTS {
        let (client, key) = (cluster.client_over(&transport.to_string()), transport.to_string());
        let bytes = value(&key, 0, 4096 * 1000);
        client.put(&key, Source::gather(bytes.chunks(1000))).unwrap();

        let mut whole = vec![0; bytes.len()];
        client.get_into(&key, Target::scatter(whole.chunks_mut(777))).unwrap();
        assert!(whole == bytes);

        let mut part = vec![0; 70_010];
        let ranges = [2_000_000..2_070_000, 9..9, 5..15];
        let get = Get::new(&key, Target::scatter(part.chunks_mut(333))).ranges(ranges);
        assert_eq!(client.get_batch(&mut [get])[0].as_ref().unwrap().bytes, 70_010);
        assert!(part == [&bytes[2_000_000..2_070_000], &bytes[5..15]].concat());
    }
}

#[test]
fn a_lookup_finds_the_unbroken_prefix_of_a_long_prompt() {
    let cluster = Cluster::start(1, &["64MiB"]);
    let (client, keys) = (cluster.client(), keys("block", 10_000));
    put_all(&client, &keys, 100, &PutOptions::default());
    client.remove(&keys[9000..9001]);

    let lookup = client.lookup(&keys).unwrap();
    assert_eq!((lookup.prefix(), lookup.sizes()[0], lookup.sizes()[9001]), (9000, Some(100), None));
    assert_stored(&client, &keys[..9000], 100);
    assert_eq!(client.lookup_all(&keys).unwrap().sizes().iter().flatten().count(), 9999);
    assert_eq!(client.exists(&keys[8999..9002]), [Ok(true), Ok(false), Ok(true)]);
}

#[test]
fn a_get_after_a_lookup_sees_what_changed_in_between() {
    let cluster = Cluster::start(1, &["8MiB"]);
    let (reader, writer) = (cluster.client(), cluster.client());
    writer.put("shrinks", b"too long for the buffer").unwrap();
    writer.put("changes", b"old").unwrap();
    writer.put("goes", b"old").unwrap();
    assert_eq!(reader.lookup(&["shrinks", "changes", "goes"]).unwrap().prefix(), 3);
    writer.remove(&["goes"]);
    writer.replace("shrinks", b"new").unwrap();
    writer.replace("changes", b"new").unwrap();
    for key in ["shrinks", "changes"] {
        let mut buffer = [0; 3];
        reader.get_into(key, &mut buffer).unwrap();
        assert_eq!(&buffer, b"new");
    }
    assert_eq!(reader.get("goes").unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_hold_keeps_its_hits_until_it_is_released_or_lapses() {
    let cluster = Cluster::start(1, &["8MiB"]);
    let (client, held) = (cluster.client(), keys("held", 4));
    let is_held = || client.stat(&held)[0].clone().unwrap().unwrap().held;
    put_all(&client, &held, 64 * KIB, &PutOptions::default());

    let lookup = client.lookup(&held).unwrap();
    put_all(&client, &keys("flood", 400), 64 * KIB, &PutOptions::default());
    assert_stored(&client, &held, 64 * KIB);
    assert_eq!(client.remove_unheld(&held)[0].as_ref().unwrap_err().kind(), ErrorKind::Held);
    drop(lookup);
    assert!(!is_held());

    client.with_hold(Duration::from_millis(300)).lookup(&held).unwrap().detach();
    wait_until("the hold to lapse", || !is_held());
}

#[test]
fn namespaces_are_listed_and_cleared_apart() {
    let cluster = Cluster::start(1, &["64MiB"]);
    let (ours, theirs) = (cluster.client(), cluster.client().with_namespace("other"));
    let mut names = keys("a", 6000);
    put_all(&ours, &names, 8, &PutOptions::default());
    ours.put("b", b"ours").unwrap();
    theirs.put("b", b"theirs").unwrap();

    let mut listed: Vec<_> = ours.list("a/").map(|entry| entry.unwrap().key).collect();
    listed.sort();
    names.sort();
    assert_eq!(listed, names);
    assert_eq!(ours.clear(), Ok(6001));
    assert_eq!((ours.list("").count(), ours.exists(&["b"])), (0, vec![Ok(false)]));
    assert_eq!(theirs.get("b").unwrap(), b"theirs");
}

#[test]
fn replicas_go_to_different_hosts_and_the_first_to_the_writers() {
    let cluster = Cluster::start(1, &["8MiB"; 3]);
    let mut options = Cluster::options_for(&cluster.address(), "shm,tcp");
    options.host = "host-1".to_owned();
    let client = Client::connect(&options).unwrap();
    for replicas in 1..=3 {
        let key = [format!("copies/{replicas}")];
        put_all(&client, &key, KIB, &PutOptions::default().replicas(replicas));
        let info = client.stat(&key).remove(0).unwrap().unwrap();
        let hosts: std::collections::BTreeSet<_> = info.replicas.iter().map(|r| &*r.host).collect();
        assert!(hosts.len() == usize::from(replicas) && hosts.contains("host-1"), "{hosts:?}");
    }
}

#[test]
fn siblings_of_a_group_are_evicted_together() {
    let cluster = Cluster::start(1, &["4MiB"]);
    let (client, bytes) = (cluster.client(), vec![7; 100 * KIB]);
    let pair = |page: usize| ["k", "v"].map(|half| format!("{page}/{half}"));
    for page in 0..60usize {
        let parent = page.checked_sub(1).map(|before| format!("{before}/k"));
        let puts = pair(page)
            .map(|key| Put::new(key, &bytes).group(page.to_string()).parent(parent.as_deref()));
        assert!(client.put_batch(&puts, &PutOptions::default()).iter().all(Result::is_ok));
    }
    let present: Vec<_> = (0..60).map(|page| client.exists(&pair(page))).collect();
    assert!(present.iter().all(|halves| halves[0] == halves[1]), "{present:?}");
    assert!(present.iter().any(|halves| halves[0] == Ok(false)));
}

#[test]
fn a_client_lends_memory_until_it_closes() {
    let cluster = Cluster::start(1, &[]);
    let options = Cluster::options_for(&cluster.address(), "shm,tcp");
    let store = StoreConfig::new(options.masters.clone(), 8 << 20);
    let (lender, address) = kvmesh::connect_lending(&options, store).unwrap();
    lender.put("key", b"lent").unwrap();
    assert_eq!(cluster.client_over("tcp").get("key").unwrap(), b"lent");
    assert_eq!(cluster.status().stores[0].address, address);

    lender.close();
    assert_eq!(lender.get("key").unwrap_err().kind(), ErrorKind::Closed);
    cluster.wait_for_status("the store to leave", |status| status.stores.is_empty());
}

#[test]
fn racing_writers_of_one_key_all_find_it_readable() {
    let cluster = Cluster::start(1, &["64MiB"]);
    let clients = TRANSPORTS.map(|transport| cluster.client_over(&transport.to_string()));
    let race = |version: u64| {
        let client = &clients[version as usize % 2];
        let wins = keys("raced", 20).into_iter().filter(|key| {
            let stored = client.put(key, value(key, version, MIB)).unwrap();
            assert!(is_a_version(key, &client.get(key).unwrap()));
            stored.written
        });
        wins.count()
    };
    let wins: usize = std::thread::scope(|scope| {
        let racers: Vec<_> = (0..8).map(|version| scope.spawn(move || race(version))).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).sum()
    });
    assert_eq!(wins, 20);
}

#[test]
#[ignore = "needs 10 GB of memory: scripts/test runs it where there is that much"]
fn a_value_over_four_gibibytes_works_on_both_transports() {
    const SIZE: usize = (4 << 30) + 12_345;
    let mut cluster = Cluster::start(1, &[]);
    cluster.add_store(&["--memory", "4100MiB", "--numa=false"]);
    // A stretch whose length divides no power of two shows any offset that wraps at 32 bits.
    let stretch = value("huge", 0, 50_000_017);
    let source = || {
        let starts = (0..SIZE).step_by(stretch.len());
        Source::gather(starts.map(|start| &stretch[..stretch.len().min(SIZE - start)]))
    };
    let mut buffer = vec![0; SIZE];
    for (writer, reader) in [("shm", "tcp"), ("tcp", "shm")] {
        let [writer, reader] = [writer, reader].map(|by| cluster.client_over(by));
        writer.with_timeout(10 * PATIENCE).put("huge", source()).unwrap();
        let fetched = reader.with_timeout(10 * PATIENCE).get_into("huge", &mut buffer).unwrap();
        assert_eq!(fetched.bytes, SIZE as u64);
        assert!(buffer.chunks(stretch.len()).all(|part| part == &stretch[..part.len()]));
        buffer.fill(0);
        writer.remove(&["huge"]);
    }
}

#[test]
fn an_embedded_store_serves_http_until_it_stops() {
    use std::io::{Read, Write};

    let cluster = Cluster::start(1, &[]);
    let mut config = kvmesh::StoreConfig::new(cluster.address().parse().unwrap(), 1 << 20);
    config.http = Some("127.0.0.1:0".parse().unwrap());
    let store = kvmesh::Store::start(config).unwrap();
    store.wait_until_joined(Duration::from_secs(60)).unwrap();
    let mut stream =
        std::net::TcpStream::connect(store.http_address().unwrap().to_string()).unwrap();
    let mut idle = std::net::TcpStream::connect(stream.peer_addr().unwrap()).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut metrics = [0; 4096];
    let mut text = String::new();
    while !text.contains("# EOF") {
        let bytes = stream.read(&mut metrics).unwrap();
        assert!(bytes > 0, "{text}");
        text += std::str::from_utf8(&metrics[..bytes]).unwrap();
    }
    assert!(text.contains("kvmesh_store_joined 1"), "{text}");
    drop(store);
    assert!(!matches!(idle.read(&mut metrics), Ok(1..)));
}
