//! Three masters, three stores and four clients on seven hosts, and the faults done to them.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use fastrand::Rng;
use kvmesh::{Client, MasterRole, Status, StoreState};

use crate::availability;
use crate::faults::{Fault, Harm};
use crate::ledger::Ledger;
use crate::support::network::{Host, master_addresses};
use crate::support::*;

/// Nodes are numbered in this order. A client shares each store's host, and reaches it over `shm`;
/// the last client has a host to itself.
pub const MASTERS: std::ops::Range<usize> = 0..3;
pub const STORES: std::ops::Range<usize> = 3..6;
pub const CLIENTS: std::ops::Range<usize> = 6..10;
pub const HOSTS: [usize; 10] = [0, 1, 2, 3, 4, 5, 3, 4, 5, 6];

/// A fault may or may not outlast these timeouts. They outlast the 2 s after which a caller that is
/// cut from the leader goes through a follower.
const MASTER_FLAGS: &[&str] = &["--writer-timeout=4s", "--lost-after=4s", "--snapshot-every=1MiB"];
const FAULT_MILLIS: std::ops::Range<u64> = 200..7500;

const SLOW_MEGABITS_PER_SECOND: u64 = 5;

pub struct World {
    nodes: Vec<Process>,
    hosts: Vec<Host>,
    auditor: Client,
    pub ledger: Ledger,
    /// A planted bug: a restarted store forgets its writers, and so frees their extents unfenced.
    pub erases_fence_words: bool,
    /// Gives each client process its own seed.
    started: u64,
}

fn memory_dir(store: usize) -> String {
    format!("/run/memory-{store}")
}

/// They fill the last 2 MiB of the memory file, but for a header of 4 KiB.
fn erase_fence_words(store: usize) {
    let file = File::options().write(true).open(memory_dir(store) + "/kvmesh-memory").unwrap();
    let zeros = vec![0; 2 * MIB - 4 * KIB];
    file.write_all_at(&zeros, file.metadata().unwrap().len() - zeros.len() as u64).unwrap();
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
            erases_fence_words: false,
            started: seed << 20,
        };
        world.nodes = (0..CLIENTS.end).map(|node| world.spawn(node)).collect();
        world.recover();
        world
    }

    fn spawn(&mut self, node: usize) -> Process {
        let (host, masters) = (&self.hosts[HOSTS[node]], &self.hosts[MASTERS]);
        if MASTERS.contains(&node) {
            return host.start_master(masters, MASTER_FLAGS);
        } else if STORES.contains(&node) {
            return host
                .start_store(masters, &["--memory=12MiB", "--memory-dir", &memory_dir(node)]);
        }
        self.spawn_client("worker", node)
    }

    /// Starts a client in this role on the host of `node`.
    fn spawn_client(&mut self, role: &str, node: usize) -> Process {
        self.started += 1;
        let (host, masters) = (&self.hosts[HOSTS[node]], master_addresses(&self.hosts[MASTERS]));
        spawn_child(&host.wrapper(), &format!("{role} {masters} {} {}", host.name, self.started))
    }

    pub fn inflict(&mut self, fault: Fault, random: &mut Rng) {
        let masters = self.auditor.admin().status().unwrap().masters;
        let leader = masters.iter().position(|master| master.role == MasterRole::Leader).unwrap();
        let (nodes, began) = (fault.choose_nodes(leader, random), availability::now());
        let duration = Duration::from_millis(random.u64(FAULT_MILLIS));
        eprintln!("  on nodes {nodes:?} for {duration:?}");
        match fault.0 {
            Harm::KillUnderWriter => self.kill_under_writer(nodes[0], duration),
            harm => self.harm_for(harm, &nodes, duration),
        }
        self.recover();
        self.ledger.availability.record_fault(began, fault.impaired_paths(&nodes));
    }

    fn harm_for(&mut self, harm: Harm, nodes: &[usize], duration: Duration) {
        for &node in nodes {
            let host = &self.hosts[HOSTS[node]];
            match harm {
                Harm::Kill | Harm::KillUnderWriter => self.nodes[node].kill(),
                Harm::Stop => assert!(self.nodes[node].terminate().success()),
                Harm::Pause => self.nodes[node].pause(),
                Harm::CutOff => host.unplug(),
                Harm::Slow => host.limit_rate(SLOW_MEGABITS_PER_SECOND),
                Harm::CutPair if node == nodes[0] => host.cut_from(&self.hosts[HOSTS[nodes[1]]]),
                Harm::CutPair => {}
            }
        }
        std::thread::sleep(duration);
        self.read_reports();
        for &node in nodes {
            let host = &self.hosts[HOSTS[node]];
            match harm {
                Harm::Kill | Harm::KillUnderWriter | Harm::Stop => self.restart(node),
                Harm::Pause => self.nodes[node].resume(),
                Harm::CutOff => host.plug_in(),
                Harm::Slow => host.unlimit_rate(),
                Harm::CutPair if node == nodes[0] => {
                    host.reconnect_to(&self.hosts[HOSTS[nodes[1]]])
                }
                Harm::CutPair => {}
            }
        }
    }

    fn restart(&mut self, node: usize) {
        if self.erases_fence_words && STORES.contains(&node) {
            erase_fence_words(node);
        }
        self.nodes[node] = self.spawn(node);
    }

    /// The writer goes on only after the others have had time to fill any space that was freed.
    fn kill_under_writer(&mut self, store: usize, duration: Duration) {
        let mut writer = self.spawn_client("stalled", store);
        wait_until("the writer to stop or end", || writer.is_paused() || writer.exited().is_some());
        self.harm_for(Harm::Kill, &[store], duration);
        std::thread::sleep(Duration::from_secs(3));
        if writer.exited().is_none() {
            writer.resume();
            self.ledger.stalled_writers += 1;
        }
        assert!(writer.wait().success());
    }

    fn read_reports(&mut self) {
        for client in CLIENTS {
            self.nodes[client].new_lines().iter().for_each(|line| self.ledger.record(client, line));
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
