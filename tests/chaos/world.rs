//! Three masters, three stores and four clients on seven hosts, and the faults done to them.

use std::process::Command;
use std::time::Duration;

use fastrand::Rng;
use kvmesh::{Client, MasterRole, Status, StoreState, Token};
use tempfile::TempDir;

use crate::ledger::Ledger;
use crate::network::{self, Host};
use crate::support::*;

pub const TOKEN: &str = "chaos";

/// Nodes are numbered in this order. A client shares each store's host, and reaches it over `shm`;
/// the last client has a host to itself.
const MASTERS: std::ops::Range<usize> = 0..3;
const STORES: std::ops::Range<usize> = 3..6;
const CLIENTS: std::ops::Range<usize> = 6..10;
const HOSTS: [usize; 10] = [0, 1, 2, 3, 4, 5, 3, 4, 5, 6];

/// A fault may or may not outlast these.
const LIMITS: [&str; 4] = ["--writer-timeout", "2s", "--lost-after", "4s"];
const FAULT_MILLIS: std::ops::Range<u64> = 200..5500;

#[derive(Clone, Copy, Debug)]
pub enum Victim {
    Leader,
    AnyMaster,
    AllMasters,
    Store,
    Client,
}

#[derive(Clone, Copy, Debug)]
pub enum Harm {
    Kill,
    Pause,
    CutOff,
}

pub struct World {
    nodes: Vec<Process>,
    hosts: Vec<Host>,
    directory: TempDir,
    auditor: Client,
    ledger: Ledger,
    /// Gives each client process its own seed.
    started: u64,
}

fn master_addresses(hosts: &[Host]) -> Vec<String> {
    hosts[MASTERS].iter().map(|host| format!("{}:7460", host.ip)).collect()
}

impl World {
    pub fn start(seed: u64) -> Self {
        let hosts = network::hosts(7);
        let mut options = Cluster::options_for(&master_addresses(&hosts).join(","), "tcp");
        options.trust.token = Token::new(TOKEN);
        let mut world = Self {
            nodes: Vec::new(),
            hosts,
            directory: TempDir::new().unwrap(),
            auditor: Client::unconnected(&options).unwrap(),
            ledger: Ledger::default(),
            started: seed << 20,
        };
        world.nodes = (0..CLIENTS.end).map(|node| world.spawn(node)).collect();
        world.recover();
        world
    }

    pub fn faults() -> Vec<(Harm, Victim)> {
        use Victim::*;
        let victims = [Leader, AnyMaster, AllMasters, Store, Client];
        [Harm::Kill, Harm::Pause, Harm::CutOff].map(|harm| victims.map(|who| (harm, who))).concat()
    }

    fn spawn(&mut self, node: usize) -> Process {
        let (host, masters) = (&self.hosts[HOSTS[node]], master_addresses(&self.hosts));
        if CLIENTS.contains(&node) {
            self.started += 1;
            let role = format!("{} shm,tcp {} {}", masters.join(","), host.ip, self.started);
            return spawn_child(&host.wrapper(), &role);
        }
        let mut command = Command::new("env");
        command.args(host.wrapper()).arg(kvmesh().get_program()).env("KVMESH_TOKEN", TOKEN);
        if MASTERS.contains(&node) {
            let peers: Vec<_> =
                masters.iter().zip(1..).map(|(at, id)| format!("{id}={at}")).collect();
            command.args(["master", "--listen", &masters[node], "--peers", &peers.join(",")]);
            command
                .args(["--id", &(node + 1).to_string(), "--snapshot-every", "1MiB"])
                .args(LIMITS);
            command.arg("--data-dir").arg(self.directory.path().join(node.to_string()));
        } else {
            command.args(["store", "--memory", "12MiB", "--listen", "0.0.0.0:7470"]);
            command.args(["--master", &masters.join(","), "--host", &host.ip]);
        }
        let server = Process::spawn(&mut command);
        server.ready();
        server
    }

    pub fn inflict(&mut self, (harm, victim): (Harm, Victim), random: &mut Rng) {
        let victims = match victim {
            Victim::Leader => {
                let masters = self.auditor.admin().status().unwrap().masters;
                Vec::from_iter(masters.iter().position(|master| master.role == MasterRole::Leader))
            }
            Victim::AnyMaster => vec![random.usize(MASTERS)],
            Victim::AllMasters => MASTERS.collect(),
            Victim::Store => vec![random.usize(STORES)],
            Victim::Client => vec![random.usize(CLIENTS)],
        };
        for &node in &victims {
            match harm {
                Harm::Kill => self.nodes[node].kill(),
                Harm::Pause => self.nodes[node].pause(),
                Harm::CutOff => self.hosts[HOSTS[node]].unplug(),
            }
        }
        std::thread::sleep(Duration::from_millis(random.u64(FAULT_MILLIS)));
        self.read_reports();
        for &node in &victims {
            match harm {
                Harm::Kill => self.nodes[node] = self.spawn(node),
                Harm::Pause => self.nodes[node].resume(),
                Harm::CutOff => self.hosts[HOSTS[node]].plug_in(),
            }
        }
        self.recover();
    }

    fn read_reports(&mut self) {
        for line in self.nodes[CLIENTS].iter().flat_map(Process::new_lines) {
            self.ledger.record(&line);
        }
    }

    fn wait_for(&self, what: &str, wanted: impl Fn(&Status) -> bool) -> Status {
        wait_for(what, || self.auditor.admin().status().ok().filter(&wanted))
    }

    /// Waits until every node is back and every object has its replicas, and audits the ledger.
    fn recover(&mut self) {
        self.wait_for("the cluster to heal", |status| {
            let up = status.stores.iter().filter(|store| store.state == StoreState::Up);
            status.healthy && up.count() == STORES.len() && status.under_replicated == 0
        });
        wait_until("a first acknowledgement", || {
            self.read_reports();
            self.ledger.has_acknowledged()
        });
        self.ledger.audit(&self.auditor);
        for node in &mut self.nodes {
            assert!(node.exited().is_none() && !node.log().contains("panicked"));
        }
    }

    /// Kills the clients, and checks that all their space comes back.
    pub fn finish(mut self) -> Ledger {
        self.nodes[CLIENTS].iter_mut().for_each(Process::kill);
        self.wait_for("reservations and quarantines to end", |status| {
            status.stores.iter().all(|store| store.reserved_bytes + store.quarantined_bytes == 0)
        });
        self.read_reports();
        self.ledger.audit(&self.auditor);
        self.auditor.clear().unwrap();
        self.wait_for("an empty pool", |status| status.stores.iter().all(|s| s.used_bytes == 0));
        self.ledger
    }
}
