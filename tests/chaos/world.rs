//! Three masters, three stores and four clients on seven hosts, and the faults done to them.

use std::time::Duration;

use fastrand::Rng;
use kvmesh::{Client, MasterRole, Status, StoreState};

use crate::ledger::Ledger;
use crate::support::network::Host;
use crate::support::*;

/// Nodes are numbered in this order. A client shares each store's host, and reaches it over `shm`;
/// the last client has a host to itself.
const MASTERS: std::ops::Range<usize> = 0..3;
const STORES: std::ops::Range<usize> = 3..6;
const CLIENTS: std::ops::Range<usize> = 6..10;
const HOSTS: [usize; 10] = [0, 1, 2, 3, 4, 5, 3, 4, 5, 6];

/// A fault may or may not outlast these timeouts.
const MASTER_FLAGS: &[&str] = &["--writer-timeout=2s", "--lost-after=4s", "--snapshot-every=1MiB"];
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
    auditor: Client,
    ledger: Ledger,
    /// Gives each client process its own seed.
    started: u64,
}

impl World {
    pub fn start(seed: u64) -> Self {
        let hosts = network::hosts(7);
        let options = network::client_options(&hosts[MASTERS]);
        let mut world = Self {
            nodes: Vec::new(),
            hosts,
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
        let (host, masters) = (&self.hosts[HOSTS[node]], &self.hosts[MASTERS]);
        if MASTERS.contains(&node) {
            return host.start_master(masters, MASTER_FLAGS);
        } else if STORES.contains(&node) {
            return host.start_store(masters, &["--memory=12MiB"]);
        }
        self.started += 1;
        let masters = network::master_addresses(masters);
        spawn_child(&host.wrapper(), &format!("worker {masters} {} {}", host.name, self.started))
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
