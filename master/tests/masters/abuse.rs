//! Callers that send garbage, too much, or read too little. Everyone else must still be served.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use kvmesh_master::Master;
use kvmesh_protocol::wire::handshake::Role;
use kvmesh_protocol::wire::{Trust, codec, frame};
use kvmesh_protocol::*;

use crate::support::*;

const KEYS: u64 = 1000;

fn serving() -> (Master, Caller) {
    let master = Master::start(config(None)).unwrap();
    let mut caller = Caller::of(&master);
    caller.add_store();
    caller.put(0..KEYS);
    (master, caller)
}

fn assert_unharmed(master: &Master) {
    assert!(master.failure().is_none(), "{:?}", master.failure());
    Caller::of(master).assert_has(0..KEYS);
}

fn assert_hung_up(stream: &mut TcpStream) {
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    let ended = stream.read_to_end(&mut Vec::new());
    assert!(!ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
}

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

fn noise(random: &mut fastrand::Rng, length: usize) -> Vec<u8> {
    (0..length).map(|_| random.u8(..)).collect()
}

#[test]
fn garbage_in_place_of_a_handshake_is_hung_up_on() {
    let ((master, _), mut random) = (serving(), fastrand::Rng::with_seed(1));
    let starts: [&[u8]; 4] =
        [b"", b"GET / HTTP/1.1\r\n", b"kvmesh", b"kvmesh\x01\0\x01\0\0\0\x02\0"];
    for start in starts.iter().cycle().take(200) {
        let mut stream = TcpStream::connect(master.address().to_string()).unwrap();
        stream.write_all(&[start, &noise(&mut random, 100)[..]].concat()).unwrap();
        assert_hung_up(&mut stream);
    }
    assert_unharmed(&master);
}

#[test]
fn garbage_in_place_of_an_introduction_is_hung_up_on() {
    let ((master, _), mut random) = (serving(), fastrand::Rng::with_seed(2));
    for length in 0..200 {
        let mut connection =
            Connection::open(&master.address(), Trust::default(), Role::Master).unwrap();
        connection.0.write_all(&framed(&noise(&mut random, length))).unwrap();
        assert_hung_up(&mut connection.0);
    }
    assert_unharmed(&master);
}

#[test]
fn mutated_requests_are_all_answered() {
    let ((master, mut caller), mut random) = (serving(), fastrand::Rng::with_seed(3));
    let Response::Epoch(epoch) = caller.call(Request::OpenEpoch) else { panic!("no epoch") };
    let member = caller.add_store();
    let (namespace, keys) = (String::from("fuzzed"), Keys::from_iter(["a", "b"]));
    let (mut connection, mut refused) = (Connection::to(&master), 0);
    for sequence in 1..3000 {
        let Response::Epoch(epoch) = connection.call(Request::OpenEpoch).unwrap() else { panic!() };
        let id = WriteId { epoch, sequence, settled_below: sequence };
        let (namespace, keys) = (namespace.clone(), keys.clone());
        let edit = Edit::Expire(Some(Duration::from_secs(1)));
        let replicas = vec![(0, ReplicaId { shard: 0, term: 2, serial: 1 })];
        let request = match sequence % 9 {
            0 => reserve(id, &[KEYS + sequence]),
            1 => Request::Commit(Commit { id, landings: vec![Landing::Landed] }),
            2 => Request::Edit(EditKeys { id, namespace, keys, edit }),
            3 => locate(0..1),
            4 => Request::Confirm(Confirm { cluster: member.cluster, replicas }),
            5 => Request::List(List {
                namespace,
                prefix: String::new(),
                cursor: sequence,
                with_away: true.into(),
            }),
            6 => Request::Stat { namespace, keys },
            7 => Request::ChangeNamespace(namespace, NamespaceChange::Quota(Some(sequence))),
            _ => Request::CheckDisk(CheckDisk { member, disk: DiskId(1), replicas: vec![] }),
        };
        let mut body = codec::encode(&Call { id: 7, request: Arc::new(request) });
        // The kind of request stays, because some kinds make the master connect to an address.
        for _ in 0..random.usize(1..4) {
            let at = random.usize(2..body.len());
            match random.u8(..4) {
                0 => body.insert(at, random.u8(..)),
                1 => _ = body.splice(at..=at, [253, 255, 255, 255, 255, 255, 255, 255, 255]),
                _ => body[at] ^= 1 << random.u8(..8),
            }
        }
        connection.0.write_all(&framed(&body)).unwrap();
        let reply = connection.receive().unwrap();
        assert_eq!(reply.id, 7);
        refused += usize::from(matches!(reply.response, Response::Refused(_)));
        connection
            .call(Request::EndEpoch(KeepEpoch { epoch, settled_below: sequence + 1 }))
            .unwrap();
    }
    assert!((100..2900).contains(&refused), "{refused} refusals test only one side");
    assert_eq!(
        caller.call(Request::KeepEpoch(KeepEpoch { epoch, settled_below: 0 })),
        Response::Done
    );
    assert_unharmed(&master);
}

#[test]
fn oversized_frames_are_refused() {
    let (master, _) = serving();
    let mut connection = Connection::to(&master);
    let response =
        connection.call(Request::Stat { namespace: "n".repeat(17 << 20), keys: Keys::default() });
    assert!(
        matches!(response, Ok(Response::Refused(Refusal::Invalid(it))) if it.contains("16 MiB"))
    );
    connection.0.write_all(&(frame::MAX_FRAME_BYTES as u32 + 1).to_le_bytes()).unwrap();
    assert_hung_up(&mut connection.0);
    assert_unharmed(&master);
}

#[test]
fn unfinished_large_frames_share_a_bounded_amount_of_memory() {
    let (master, _) = serving();
    let (header, most) = ((64u32 << 20).to_le_bytes(), vec![0; 63 << 20]);
    let mut connections: Vec<_> = (0..6).map(|_| Connection::to(&master)).collect();
    let send = |connection: &mut Connection| {
        connection.0.write_all(&header).and_then(|()| connection.0.write_all(&most))
    };
    assert!(connections.iter_mut().map(send).any(|sent| sent.is_err()));
    Caller::of(&master).assert_has(0..10);
    drop(connections);
    assert_unharmed(&master);
}

#[test]
fn a_caller_that_reads_nothing_is_no_longer_read() {
    let (master, _) = serving();
    let mut connection = Connection::to(&master);
    connection.0.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    let sent = (0..100_000).take_while(|id| connection.send(*id, locate(0..200)).is_ok()).count();
    assert!(sent < 100_000);
    assert_unharmed(&master);
}

#[test]
fn a_flood_of_silent_connections_keeps_nobody_out() {
    let (master, mut caller) = serving();
    let mut limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    limit.current = limit.maximum;
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    let count = (limit.maximum.unwrap_or(u64::MAX) / 4).min(3000);
    let connect = |_| TcpStream::connect(master.address().to_string()).unwrap();
    let mut flood: Vec<_> = (0..count).map(connect).collect();
    caller.put(KEYS..KEYS + 10);
    assert_unharmed(&master);
    assert_hung_up(&mut flood[0]);
}
