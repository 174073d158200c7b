//! Servers at the limits of their descriptors and memory.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvmesh::{Client, PutOptions, Store, StoreConfig, Trust};
use kvmesh_master::{Master, MasterConfig};
use kvmesh_protocol::{Call, List, Request};
use kvmesh_wire::handshake::{Greeter, Role};
use kvmesh_wire::{Incarnation, frame};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};

use crate::support::*;

fn limit_descriptors(process: &Process, most: u64) {
    let limit = Rlimit { current: Some(most), maximum: Some(most) };
    prlimit(Pid::from_raw(process.id() as i32), Resource::Nofile, limit).unwrap();
}

fn raise_own_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

/// How many entries it has in `fd` or `task`.
fn count(process: &Process, what: &str) -> usize {
    fs::read_dir(format!("/proc/{}/{what}", process.id())).unwrap().count()
}

fn greeted(address: &str, role: Role) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    Greeter::new(Trust::default(), role, Incarnation::mint()).call(&mut stream).unwrap();
    stream
}

fn is_healthy(http: &str) -> bool {
    let (mut stream, mut answer) = (TcpStream::connect(http).unwrap(), String::new());
    _ = stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n");
    _ = stream.read_to_string(&mut answer);
    answer.contains(" 200 ")
}

/// Runs a master, a store and both their HTTP servers, and keeps opening files beside them.
fn embedding_program(addresses: &[String]) {
    let [master, master_http, store, store_http] =
        [0, 1, 2, 3].map(|n| addresses[n].parse().unwrap());
    let mut config = MasterConfig::new(master);
    (config.http, config.data_dir) = (Some(master_http), Some(addresses[4].clone().into()));
    // Snapshots and new log files need descriptors too.
    config.snapshot_after_bytes = 1000;
    let master = Master::start(config).unwrap();
    let mut config = StoreConfig::new(master.address().into(), 8 << 20);
    (config.listen, config.http) = (store, Some(store_http));
    let store = Store::start(config).unwrap();
    store.wait_until_joined(PATIENCE).unwrap();
    println!("embedded: ready");
    loop {
        let files: Vec<_> = (0..16).map(|_| File::open("/proc/self/status").unwrap()).collect();
        assert!(master.failure().is_none(), "{:?}", master.failure());
        drop(files);
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The program, its addresses, and its master's data directory.
fn start_embedded(descriptors: u64) -> (Process, [String; 4], tempfile::TempDir) {
    raise_own_limit();
    let (addresses, directory) = ([(); 4].map(|()| free_address()), tempfile::tempdir().unwrap());
    let program =
        spawn_child(&[], &format!("{} {}", addresses.join(" "), directory.path().display()));
    program.line("embedded: ");
    limit_descriptors(&program, descriptors);
    (program, addresses, directory)
}

#[test]
fn idle_strangers_cost_no_thread_and_a_share_of_the_descriptors() {
    if let Some(addresses) = child_role() {
        return embedding_program(&addresses);
    }
    let (mut program, addresses, _directory) = start_embedded(1024);
    let [master, master_http, store, store_http] = &addresses;
    let (threads, descriptors) = (count(&program, "task"), count(&program, "fd"));
    let mut strangers = Vec::new();
    for (address, flood) in [(master, 1100), (store, 1100), (master_http, 120), (store_http, 120)] {
        strangers.extend((0..flood).map(|_| TcpStream::connect(address).unwrap()));
    }
    // Each of these is accepted only after the strangers before it.
    wait_until("the health checks pass", || is_healthy(master_http) && is_healthy(store_http));
    drop([greeted(master, Role::Probe), greeted(store, Role::Probe)]);
    assert!(count(&program, "task") <= threads + 2);
    assert!(count(&program, "fd") <= descriptors + 1024 / 4 + 32);

    let client = Client::connect(&Cluster::options_for(master, "tcp")).unwrap();
    put_all(&client, &keys("key", 100), KIB, &PutOptions::default());
    assert_stored(&client, &keys("key", 100), KIB);
    assert_eq!(program.exited(), None);
}

#[test]
fn callers_with_the_token_leave_descriptors_for_the_log_and_the_program() {
    if let Some(addresses) = child_role() {
        return embedding_program(&addresses);
    }
    let (mut program, [master, _, store, _], _directory) = start_embedded(512);
    let mut options = Cluster::options_for(&master, "tcp");
    let client = Client::connect(&options).unwrap();
    client.put("first", b"opens the connections").unwrap();
    let crowd: Vec<_> = (0..300)
        .flat_map(|_| [greeted(&master, Role::Client), greeted(&store, Role::Engine)])
        .collect();
    assert!(count(&program, "fd") < 512 - 48);
    for key in keys("key", 50) {
        client.put(&key, value(&key, 0, KIB)).unwrap();
    }
    assert_stored(&client, &keys("key", 50), KIB);

    // A descriptor that the program has just closed may still let one in.
    options.connect_timeout = Duration::from_millis(500);
    let mut admitted = Vec::new();
    wait_until("a refusal that names the cause", || match Client::connect(&options) {
        Ok(client) => (admitted.push(client), false).1,
        Err(error) => error.to_string().contains("512 open files; raise `ulimit -n`"),
    });
    drop(crowd);
    options.connect_timeout = PATIENCE;
    assert_stored(&Client::connect(&options).unwrap(), &keys("key", 50), KIB);
    assert_eq!(program.exited(), None);
}

#[test]
fn answers_that_wait_for_paused_followers_take_bounded_memory() {
    let cluster = Cluster::start(3, &["8MiB"]);
    let (client, keys) = (cluster.client(), keys(&"long".repeat(250), 4096));
    put_all(&client, &keys, 64, &PutOptions::default());
    let list = List {
        namespace: client.namespace().into(),
        prefix: String::new(),
        cursor: 0,
        with_away: Default::default(),
    };
    let (request, mut calls) = (Arc::new(Request::List(list)), Vec::new());
    (1..=100)
        .for_each(|id| frame::append(&Call { id, request: request.clone() }, &mut calls).unwrap());
    let leader = cluster.leader();
    let mut stream = greeted(&cluster.master_addresses[leader], Role::Client);
    let (process, before) = (&cluster.masters[leader], cluster.masters[leader].private_memory());

    let followers = || cluster.masters.iter().filter(|master| master.id() != process.id());
    followers().for_each(|follower| follower.signal(rustix::process::Signal::STOP));
    stream.write_all(&calls).unwrap();
    let (until, mut most) = (Instant::now() + Duration::from_secs(1), before);
    while Instant::now() < until {
        most = most.max(process.private_memory());
        std::thread::sleep(Duration::from_millis(5));
    }
    // A page has 4 MiB, and is there twice while it is encoded.
    assert!(most - before < 32 * MIB, "the leader grew by {} MiB", (most - before) / MIB);
    followers().for_each(Process::resume);
    for _ in 0..100 {
        frame::read::<kvmesh_protocol::Reply>(&mut stream).unwrap();
    }
}
