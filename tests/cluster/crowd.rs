//! A store under thousands of clients at once.
//!
//! That many real clients would need tens of thousands of threads on the store's own machine. These
//! open the same sockets and send the same bytes, which protocol 1 has frozen, from one thread.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use kvmesh::Trust;
use kvmesh_wire::handshake::{Greeter, Role};
use kvmesh_wire::{Epoch, Incarnation, RegionId, frame};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;

const CLIENTS: usize = 4000;
const STREAMS_EACH: usize = 2;
const BYTES: usize = 4 * KIB;

/// The variants of a socket's first frame, and of a request's direction.
const CONTROL: u8 = 0;
const STREAM: u8 = 1;
const READ: u8 = 0;
const WRITE: u8 = 1;

fn open(address: &str, client: &Greeter, opening: u8) -> TcpStream {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.set_nodelay(true).unwrap();
    client.call(&mut socket).unwrap();
    frame::write(&mut socket, &opening).unwrap();
    socket
}

/// Asks for the part of the region that belongs to stream `number`.
fn request(stream: &mut TcpStream, direction: u8, region: RegionId, number: usize) {
    let (token, extents) = ((None::<Epoch>, 0u64), vec![(number * BYTES, BYTES)]);
    frame::write(stream, &(direction, region, token, false, extents)).unwrap();
}

fn assert_granted(stream: &mut TcpStream) {
    assert_eq!(frame::read::<Result<(), ()>>(stream).unwrap(), Ok(()));
}

#[test]
#[ignore = "needs a limit of 16,384 open files"]
fn a_store_serves_four_thousand_busy_tcp_clients() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let cluster = Cluster::start(1, &["64MiB"]);
    let (address, real) = (&cluster.store_addresses[0], cluster.client_over("tcp"));
    let peer = real.engine().unwrap().peer(&address.parse().unwrap(), None);
    let region = peer.regions(Instant::now() + PATIENCE).unwrap()[0].id;

    let (mut controls, mut streams) = (Vec::new(), Vec::new());
    for _ in 0..CLIENTS {
        let client = Greeter::new(Trust::default(), Role::Engine, Incarnation::mint());
        controls.push(open(address, &client, CONTROL));
        streams.extend((0..STREAMS_EACH).map(|_| open(address, &client, STREAM)));
    }
    for round in 0..3 {
        // Every stream has a request open before the first answer is read.
        let sent = |number: usize| value(&number.to_string(), round, BYTES);
        for (number, stream) in streams.iter_mut().enumerate() {
            request(stream, WRITE, region, number);
            stream.write_all(&sent(number)).unwrap();
        }
        streams.iter_mut().for_each(assert_granted);
        streams.iter_mut().enumerate().for_each(|(at, stream)| request(stream, READ, region, at));
        for (number, stream) in streams.iter_mut().enumerate() {
            let mut received = [0; BYTES];
            assert_granted(stream);
            stream.read_exact(&mut received).unwrap();
            assert!(received[..] == sent(number), "stream {number} read wrong bytes");
        }
    }
    let threads = std::fs::read_dir(format!("/proc/{}/task", cluster.stores[0].id())).unwrap();
    let threads = threads.count();
    println!("{CLIENTS} clients with {STREAMS_EACH} streams each: the store has {threads} threads");
    assert!(threads < CLIENTS + 2100, "most streams should share threads");

    // A real client's streams share threads too, now.
    put_all(&real, &keys("late", 4), 2 * MIB, &Default::default());
    assert_stored(&real, &keys("late", 4), 2 * MIB);
}
