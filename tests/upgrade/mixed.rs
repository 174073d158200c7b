//! A cluster in which each process is of the release or of the checkout.

use std::path::{Path, PathBuf};
use std::process::Command;

use kvmesh::{Client, MasterRole};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Cluster, Process, free_address, kvmesh, wait_until};

/// Long, so that on a busy machine only the test takes members away.
const TIMEOUTS: [&str; 3] = ["--suspect-after=30s", "--lost-after=60s", "--writer-timeout=60s"];

#[derive(Clone, Copy, Debug)]
pub enum Build {
    /// The last release.
    Old,
    /// The checkout.
    New,
}

impl Build {
    fn directory(self) -> PathBuf {
        let old = || std::env::var_os("TEST_RELEASE_PROGRAMS").expect("run scripts/test-upgrade");
        match self {
            Self::Old => old().into(),
            Self::New => Path::new(kvmesh().get_program()).parent().unwrap().into(),
        }
    }

    fn command(self, program: &str) -> Command {
        let mut command = Command::new(self.directory().join(program));
        command.env_clear().env("KVMESH_LOG", "warn,kvmesh_master=info");
        command
    }
}

/// Master `n` has the id `n + 1`, and store `n` is on `host-n`.
pub struct Mixed {
    pub masters: Vec<Process>,
    pub stores: Vec<Process>,
    loads: Vec<Process>,
    addresses: Vec<String>,
    store_flags: Vec<String>,
    directory: TempDir,
}

impl Mixed {
    /// Starts masters and stores of the release. Each store has `memory`, and a disk.
    pub fn start(masters: usize, stores: usize, memory: &str) -> Self {
        let mut cluster = Self {
            masters: Vec::new(),
            stores: Vec::new(),
            loads: Vec::new(),
            addresses: (0..masters).map(|_| free_address()).collect(),
            store_flags: vec![format!("--memory={memory}"), "--disk=disk=32MiB".into()],
            directory: TempDir::new().unwrap(),
        };
        cluster.masters = (0..masters).map(|n| cluster.spawn_master(n, Build::Old, &[])).collect();
        cluster.stores = (0..stores).map(|n| cluster.spawn_store(n, Build::Old)).collect();
        cluster.wait_until_healthy();
        cluster
    }

    pub fn client(&self) -> Client {
        Client::connect(&Cluster::options_for(&self.addresses.join(","), "shm,tcp")).unwrap()
    }

    /// Gives the stores that start from now on a memory directory, which only one can have.
    pub fn keep_memory_in(&mut self, directory: &Path) {
        self.store_flags.push(format!("--memory-dir={}", directory.display()));
    }

    /// A server's command, in the directory that it keeps across restarts.
    fn server(&self, build: Build, role: &str, n: usize) -> Command {
        let directory = self.directory.path().join(format!("{role}-{n}"));
        std::fs::create_dir_all(&directory).unwrap();
        let mut command = build.command("kvmesh");
        command.current_dir(directory).arg(role);
        command
    }

    pub fn spawn_master(&self, n: usize, build: Build, flags: &[&str]) -> Process {
        let peers = self.addresses.iter().zip(1..).map(|(address, id)| format!("{id}={address}"));
        let mut command = self.server(build, "master", n);
        command.args([
            "--id",
            &(n + 1).to_string(),
            "--peers",
            &peers.collect::<Vec<_>>().join(","),
        ]);
        command.args(["--data-dir=data", "--snapshot-every=16KiB"]).args(TIMEOUTS).args(flags);
        Process::spawn(&mut command)
    }

    fn spawn_store(&self, n: usize, build: Build) -> Process {
        let mut command = self.server(build, "store", n);
        command.args(["--master", &self.addresses.join(","), "--host", &format!("host-{n}")]);
        let store = Process::spawn(command.args(&self.store_flags));
        store.ready();
        store
    }

    /// Runs a command that must succeed, and returns its report.
    #[track_caller]
    pub fn run(&self, build: Build, words: &[&str]) -> Value {
        let mut command = build.command("kvmesh");
        command.args(words).args([
            "--json",
            "--timeout=60s",
            "--master",
            &self.addresses.join(","),
        ]);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{command:?}: {output:?}");
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// Starts a client of each build on each transport.
    pub fn start_loads(&mut self) {
        let kinds = [Build::Old, Build::New].map(|build| [(build, "shm"), (build, "tcp")]).concat();
        let names: Vec<_> = kinds.iter().map(|(build, by)| format!("{build:?}-{by}")).collect();
        for ((build, transport), name) in kinds.into_iter().zip(&names) {
            let mut command = build.command("examples/upgrade-load");
            command.args([&self.addresses.join(","), transport, name]).args(&names);
            self.loads.push(Process::spawn(&mut command));
        }
        self.await_rounds(1);
    }

    /// Waits until every client has finished `rounds` more. One that failed has exited, and fails
    /// this.
    #[track_caller]
    pub fn await_rounds(&self, rounds: usize) {
        self.loads.iter().for_each(|load| drop(load.new_lines()));
        for load in &self.loads {
            (0..rounds).for_each(|_| drop(load.line("round")));
        }
    }

    /// Also waits until every client has read every other's keys.
    #[track_caller]
    pub fn wait_until_healthy(&self) {
        let client = self.client();
        wait_until("a healthy cluster", || {
            let status = client.admin().status().unwrap();
            status.healthy && status.stores.len() == self.stores.len()
        });
        self.await_rounds(self.loads.len() + 1);
    }

    pub fn leader(&self) -> usize {
        let masters = self.client().admin().status().unwrap().masters;
        masters.iter().find(|master| master.role == MasterRole::Leader).unwrap().id as usize - 1
    }

    /// Makes master `n` the leader, by the release's command.
    pub fn lead(&self, n: usize) {
        self.run(Build::Old, &["member", "transfer", &(n + 1).to_string()]);
        self.wait_until_healthy();
    }

    pub fn stop_master(&mut self, n: usize) {
        assert!(self.masters[n].terminate().success());
    }

    pub fn start_master(&mut self, n: usize, build: Build, flags: &[&str]) {
        self.masters[n] = self.spawn_master(n, build, flags);
        self.masters[n].ready();
        self.wait_until_healthy();
    }

    pub fn restart_master(&mut self, n: usize, build: Build, flags: &[&str]) {
        self.stop_master(n);
        self.start_master(n, build, flags);
    }

    /// Restarts a store on its disk. What was only in its memory is lost, unless it was drained.
    pub fn restart_store(&mut self, n: usize, build: Build) {
        assert!(self.stores[n].terminate().success());
        self.stores[n] = self.spawn_store(n, build);
        self.wait_until_healthy();
    }

    pub fn drain_and_restart_store(&mut self, n: usize, build: Build) {
        self.run(build, &["node", "drain", &format!("host-{n}")]);
        self.restart_store(n, build);
    }
}
