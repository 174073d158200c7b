//! A store under thousands of clients at once.

use std::sync::Barrier;
use std::time::Instant;

use kvmesh::Address;
use kvmesh::transfer::{Batch, Engine, EngineConfig, Piece};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;

const CLIENTS: usize = 4000;
const BYTES: usize = 16 * KIB;
const ROUNDS: u64 = 4;

/// Each client is a transfer engine of its own, which is all that a store sees of one. It writes and
/// reads back its own part of the store's memory.
#[test]
#[ignore = "needs 12,000 open files and 16,000 threads"]
fn a_store_serves_four_thousand_busy_tcp_clients() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let cluster = Cluster::start_with(1, &["64MiB"], &["--lost-after=10m"]);
    let address: Address = cluster.store_addresses[0].parse().unwrap();
    let together = Barrier::new(CLIENTS + 1);
    let client = |number: usize| {
        let mut config = EngineConfig::default();
        config.transports = "tcp".parse().unwrap();
        let (engine, deadline) = (Engine::start(config).unwrap(), Instant::now() + 3 * PATIENCE);
        let (peer, local) = (engine.peer(&address, None), engine.allocate(BYTES as u64).unwrap());
        let remote = peer.regions(deadline).unwrap()[0].id;
        let (local_at, remote_at) = (local.address(), (number * BYTES) as u64);
        let pieces = [Piece { local: local_at, remote: remote_at, length: BYTES as u64 }];
        #[allow(unsafe_code)]
        // SAFETY: the piece lies in `local`, which outlives each call.
        let transfer = |batch: Batch| unsafe { peer.transfer(&batch) }.unwrap();
        for round in 0..ROUNDS {
            let (sent, mut received) = (value(&number.to_string(), round, BYTES), vec![0; BYTES]);
            local.write(0, &sent).unwrap();
            transfer(Batch::write(remote, &pieces, deadline));
            local.write(0, &received).unwrap();
            transfer(Batch::read(remote, &pieces, deadline));
            local.read(0, &mut received).unwrap();
            assert!(received == sent, "client {number} read wrong bytes");
        }
        (engine, peer)
    };
    let count = |what: &str| {
        std::fs::read_dir(format!("/proc/{}/{what}", cluster.stores[0].id())).unwrap().count()
    };
    std::thread::scope(|scope| {
        let start = |number| {
            let together = &together;
            let run = move || {
                together.wait();
                client(number)
            };
            std::thread::Builder::new().stack_size(512 * KIB).spawn_scoped(scope, run).unwrap()
        };
        let clients: Vec<_> = (0..CLIENTS).map(start).collect();
        together.wait();
        let _connected: Vec<_> = clients.into_iter().map(|it| it.join().unwrap()).collect();
        let (sockets, threads) = (count("fd"), count("task"));
        println!("{CLIENTS} clients: the store has {sockets} descriptors and {threads} threads");
        assert!(threads < CLIENTS + 2100, "most streams should share threads");
    });
    cluster.wait_until_healthy(1);
}
