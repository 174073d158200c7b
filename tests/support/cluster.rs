//! Masters and stores, each a process of the real command.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use kvmesh::{Client, ClientOptions, MasterRole, Status, StoreState};
use tempfile::TempDir;

use super::{PATIENCE, Process, kvmesh, wait_for};

/// An address that stays free across restarts: the IP is this process's own part of the loopback
/// range, and the port lies below those that the kernel hands out.
pub fn free_address() -> String {
    static NEXT_PORT: AtomicU16 = AtomicU16::new(20_000);
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    format!("127.{}.{middle}.{low}:{}", 64 + high, NEXT_PORT.fetch_add(1, Ordering::Relaxed))
}

/// Master `n` has the id `n + 1`. Each has a data directory.
pub struct Cluster {
    pub stores: Vec<Process>,
    pub masters: Vec<Process>,
    pub master_addresses: Vec<String>,
    pub store_addresses: Vec<String>,
    master_flags: Vec<String>,
    pub directory: TempDir,
}

impl Cluster {
    /// Starts masters, and a store for each size in `stores`, on hosts `host-0`, `host-1`, ...
    pub fn start(masters: usize, stores: &[&str]) -> Self {
        Self::start_with(masters, stores, &[])
    }

    pub fn start_with(masters: usize, stores: &[&str], master_flags: &[&str]) -> Self {
        let mut cluster = Self {
            stores: Vec::new(),
            masters: Vec::new(),
            master_addresses: (0..masters).map(|_| free_address()).collect(),
            store_addresses: Vec::new(),
            master_flags: master_flags.iter().map(|flag| flag.to_string()).collect(),
            directory: TempDir::new().unwrap(),
        };
        cluster.masters = (0..masters).map(|n| cluster.spawn_master(n)).collect();
        for memory in stores {
            cluster.add_store(&["--memory", memory]);
        }
        cluster
    }

    pub fn data_dir(&self, master: usize) -> PathBuf {
        self.directory.path().join(format!("master-{}", master + 1))
    }

    /// The command that runs master `n`.
    pub fn master_command(&self, n: usize) -> Command {
        let mut command = kvmesh();
        command.args(["master", "--listen", &self.master_addresses[n], "--data-dir"]);
        command.arg(self.data_dir(n)).args(&self.master_flags);
        if self.master_addresses.len() > 1 {
            let peers = self.master_addresses.iter().zip(1..).map(|(at, id)| format!("{id}={at}"));
            command.args(["--id", &(n + 1).to_string()]);
            command.args(["--peers", &peers.collect::<Vec<_>>().join(",")]);
        }
        command
    }

    fn spawn_master(&self, n: usize) -> Process {
        let master = Process::spawn(&mut self.master_command(n));
        master.ready();
        master
    }

    /// Kills master `n` if it runs, and starts it again on its data directory.
    pub fn restart_master(&mut self, n: usize) {
        self.masters[n].kill();
        self.masters[n] = self.spawn_master(n);
    }

    /// Starts a store with these flags, waits until it has joined, and returns its index.
    pub fn add_store(&mut self, flags: &[&str]) -> usize {
        let index = self.stores.len();
        let mut command = self.command();
        command.arg("store").env("KVMESH_HOST", format!("host-{index}")).args(flags);
        let store = Process::spawn(&mut command);
        self.store_addresses.push(store.ready());
        self.stores.push(store);
        index
    }

    /// The value for `--master`.
    pub fn address(&self) -> String {
        self.master_addresses.join(",")
    }

    /// The `kvmesh` command, pointed at this cluster.
    pub fn command(&self) -> Command {
        let mut command = kvmesh();
        command.env("KVMESH_MASTER", self.address());
        command
    }

    /// Patient options for the masters at `address`, restricted to `transports`.
    pub fn options_for(address: &str, transports: &str) -> ClientOptions {
        let mut options = ClientOptions::default();
        options.masters = address.parse().unwrap();
        options.transports = transports.parse().unwrap();
        (options.timeout, options.connect_timeout, options.hold) = (PATIENCE, PATIENCE, PATIENCE);
        options
    }

    pub fn client(&self) -> Client {
        self.client_over("shm,tcp")
    }

    pub fn client_over(&self, transports: &str) -> Client {
        Client::connect(&Self::options_for(&self.address(), transports)).unwrap()
    }

    pub fn status(&self) -> Status {
        self.client().admin().status().unwrap()
    }

    /// Waits until the status satisfies `wanted`.
    #[track_caller]
    pub fn wait_for_status(&self, what: &str, wanted: impl Fn(&Status) -> bool) -> Status {
        let client = self.client();
        wait_for(what, || client.admin().status().ok().filter(&wanted))
    }

    /// Waits until every master answers and exactly `stores` stores are members, all up.
    #[track_caller]
    pub fn wait_until_healthy(&self, stores: usize) -> Status {
        self.wait_for_status("a healthy cluster", |status| {
            let all_up = status.stores.iter().all(|store| store.state == StoreState::Up);
            // Not `healthy`, which stays false while a store that the test killed is away.
            let all_answer = status.masters.iter().all(|it| it.role != MasterRole::Unreachable);
            all_answer && all_up && status.stores.len() == stores
        })
    }

    /// The index of the master that leads.
    pub fn leader(&self) -> usize {
        let masters = self.status().masters;
        masters.iter().find(|master| master.role == MasterRole::Leader).unwrap().id as usize - 1
    }
}
