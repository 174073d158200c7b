//! Mistakes get an error that names them, and harm nothing.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

use kvmesh::{Client, Error, ErrorKind, Get, Put, PutOptions, Source, Token, Trust};
use kvmesh_wire::Incarnation;
use kvmesh_wire::handshake::{Greeter, Role, Versions};

use crate::support::*;

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, kind: ErrorKind, words: &[&str]) {
    let error = result.err().expect("it should have been refused");
    assert_eq!(error.kind(), kind, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
}

#[test]
fn a_bad_key_or_size_fails_alone_in_its_batch() {
    let cluster = Cluster::start(1, &["4MiB"]);
    let (client, long, huge) = (cluster.client(), "k".repeat(1025), vec![0; 5 * MIB]);
    client.put("earlier", b"kept").unwrap();
    let puts = [
        Put::new("", b"x"),
        Put::new(&long, b"x"),
        Put::new(&long[1..], b"fine"),
        Put::new("huge", &huge),
    ];
    let mut results = client.put_batch(&puts, &PutOptions::default()).into_iter();
    assert_refused(results.next().unwrap(), ErrorKind::Invalid, &["empty"]);
    assert_refused(results.next().unwrap(), ErrorKind::Invalid, &["1025", "1024"]);
    assert!(results.next().unwrap().is_ok());
    assert_refused(results.next().unwrap(), ErrorKind::NoSpace, &["5242880", "--memory"]);

    let exists = client.exists(&["earlier", "", &long[1..]]);
    assert!(exists[0] == Ok(true) && exists[1].is_err() && exists[2] == Ok(true));
    assert_refused(client.lookup(&["earlier", ""]), ErrorKind::Invalid, &["empty"]);
}

#[test]
fn a_short_buffer_or_wrong_range_is_left_untouched() {
    let cluster = Cluster::start(1, &["4MiB"]);
    let (client, mut buffer) = (cluster.client(), [9; 4]);
    client.put("key", b"12345").unwrap();
    assert_refused(client.get_into("key", &mut buffer), ErrorKind::BufferTooSmall, &["4", "5"]);
    let past_the_end = Get::new("key", &mut buffer).ranges([0..1, 4..6]);
    assert_refused(client.get_batch(&mut [past_the_end]).remove(0), ErrorKind::Invalid, &["4..6"]);
    assert_eq!(buffer, [9; 4]);
}

#[test]
fn calls_past_the_stated_limits_are_refused() {
    let cluster = Cluster::start(1, &["4MiB"]);
    let client = cluster.client();
    assert_refused(client.exists(&vec!["key"; 131_073]).remove(0), ErrorKind::Invalid, &["131072"]);
    let pieces = Source::gather(std::iter::repeat_n(&b"x"[..], 1_048_577));
    assert_refused(client.put("key", pieces), ErrorKind::Invalid, &["1048576"]);
    assert!(client.exists(&vec!["k".repeat(1024); 131_072]).iter().all(|r| *r == Ok(false)));
}

#[test]
fn a_put_that_cannot_have_its_replicas_says_so() {
    let cluster = Cluster::start(1, &["4MiB"]);
    let client = cluster.client();
    let put = |replicas| {
        client
            .put_batch(&[Put::new("key", b"x")], &PutOptions::default().replicas(replicas))
            .remove(0)
    };
    assert_refused(put(0), ErrorKind::Invalid, &["0 replicas"]);
    assert_refused(put(2), ErrorKind::NoSpace, &["2 replica", "kvmesh store"]);
    assert_eq!(client.exists(&["key"]), [Ok(false)]);
}

#[test]
fn a_required_transport_is_never_swapped_for_another() {
    let cluster = Cluster::start(1, &["4MiB"]);
    cluster.client().put("key", b"x").unwrap();
    let client = cluster.client_over("nvlink");
    assert_refused(client.get("key"), ErrorKind::Transfer, &["nvlink"]);
    assert_refused(client.put("other", b"x"), ErrorKind::Transfer, &["nvlink"]);
    assert!(cluster.client().put("other", b"x").unwrap().written);
}

#[test]
fn a_wrong_address_or_token_is_named() {
    let cluster = Cluster::start(1, &["4MiB"]);
    let nobody = free_address();
    let mut options = Cluster::options_for(&nobody, "tcp");
    options.connect_timeout = Duration::from_millis(300);
    assert_refused(Client::connect(&options), ErrorKind::Unavailable, &[&nobody, "kvmesh up"]);

    let options = Cluster::options_for(&cluster.store_addresses[0], "tcp");
    assert_refused(Client::connect(&options), ErrorKind::Denied, &["is a store"]);

    let mut options = Cluster::options_for(&cluster.address(), "tcp");
    options.trust.token = Token::new("wrong");
    assert_refused(Client::connect(&options), ErrorKind::Denied, &["KVMESH_TOKEN"]);
}

#[test]
fn incompatible_versions_are_both_named() {
    let mut later = Greeter::new(Trust::default(), Role::Master, Incarnation::mint());
    later.versions = Versions { oldest: 7, newest: 9 };
    let both = ["versions 1 to 3", "versions 7 to 9"];

    let cluster = Cluster::start(1, &[]);
    let error = later.call(&mut TcpStream::connect(cluster.address()).unwrap()).unwrap_err();
    assert!(both.iter().all(|version| error.to_string().contains(version)), "{error}");

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let options = Cluster::options_for(&listener.local_addr().unwrap().to_string(), "tcp");
    std::thread::spawn(move || {
        for caller in listener.incoming().take(100) {
            later.answer(&mut caller.unwrap()).unwrap_err();
        }
    });
    assert_refused(Client::connect(&options), ErrorKind::Denied, &both);
}

#[test]
fn garbage_on_a_port_gets_the_sender_dropped_and_nobody_else() {
    let cluster = Cluster::start(1, &["4MiB"]);
    let (client, mut random) = (cluster.client_over("tcp"), fastrand::Rng::with_seed(7));
    client.put("key", b"kept").unwrap();
    for (address, role) in
        [(cluster.address(), Role::Client), (cluster.store_addresses[0].clone(), Role::Engine)]
    {
        for attempt in 0..40 {
            let mut socket = TcpStream::connect(&address).unwrap();
            let mut garbage = vec![0; random.usize(64..4096)];
            random.fill(&mut garbage);
            if attempt % 2 == 0 {
                Greeter::new(Trust::default(), role, Incarnation::mint())
                    .call(&mut socket)
                    .unwrap();
                let length = garbage.len() as u32 - 4;
                garbage[..4].copy_from_slice(&length.to_le_bytes());
            }
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            let sent = socket.write_all(&garbage).and_then(|()| socket.shutdown(Shutdown::Write));
            let ended = sent.and_then(|()| socket.read_to_end(&mut Vec::new()));
            assert!(!ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
        }
    }
    assert_eq!(client.get("key").unwrap(), b"kept");
    for server in cluster.masters.iter().chain(&cluster.stores) {
        assert!(!server.log().contains("panicked"));
    }
}
