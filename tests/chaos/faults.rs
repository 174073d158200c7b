//! The kinds of fault, and what each takes away from the clients.

use fastrand::Rng;

use crate::availability::Path;
use crate::world::{CLIENTS, HOSTS, MASTERS, STORES};

#[derive(Clone, Copy, Debug)]
pub enum Victim {
    Leader,
    AnyMaster,
    AllMasters,
    Store,
    Client,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Harm {
    Kill,
    /// SIGTERM, as in an upgrade.
    Stop,
    Pause,
    /// Its host reaches no other.
    CutOff,
    /// Its host's link is slow.
    Slow,
    /// The hosts of two victims cannot reach each other.
    CutPair,
    /// A store is killed, and comes back while one of its writers is stopped in mid-copy.
    KillUnderWriter,
}

#[derive(Clone, Copy, Debug)]
pub struct Fault(pub Harm, pub &'static [Victim]);

pub fn every_kind() -> Vec<Fault> {
    use Harm::*;
    use Victim::*;
    let victims: [&[Victim]; _] = [&[Leader], &[AnyMaster], &[AllMasters], &[Store], &[Client]];
    let mut faults = [Kill, Pause, CutOff].map(|harm| victims.map(|who| Fault(harm, who))).concat();
    faults.extend([
        Fault(Stop, &[Store]),
        Fault(KillUnderWriter, &[Store]),
        Fault(Slow, &[Store]),
        Fault(Slow, &[Client]),
        Fault(CutPair, &[Client, Store]),
        Fault(CutPair, &[Client, Leader]),
        Fault(CutPair, &[Store, Leader]),
    ]);
    faults
}

impl Fault {
    /// The nodes to harm. Those of a pair are on different hosts.
    pub fn choose_nodes(self, leader: usize, random: &mut Rng) -> Vec<usize> {
        let mut choose = |victim: &Victim| match victim {
            Victim::Leader => vec![leader],
            Victim::AnyMaster => vec![random.usize(MASTERS)],
            Victim::AllMasters => MASTERS.collect(),
            Victim::Store => vec![random.usize(STORES)],
            Victim::Client => vec![random.usize(CLIENTS)],
        };
        loop {
            let nodes: Vec<_> = self.1.iter().flat_map(&mut choose).collect();
            if nodes.len() == 1 || HOSTS[nodes[0]] != HOSTS[nodes[1]] {
                return nodes;
            }
        }
    }

    /// The paths that cannot be relied on while it lasts. A minority of masters takes none away, and
    /// nor does a cut from the leader, which the followers bridge.
    pub fn impaired_paths(self, nodes: &[usize]) -> Vec<Path> {
        let hosts: Vec<_> = nodes.iter().map(|&node| HOSTS[node]).collect();
        let is_impaired = |&(client, store): &Path| {
            let on_harmed_host = [client, store].map(|node| hosts.contains(&HOSTS[node]));
            match self.0 {
                _ if nodes.len() == MASTERS.len() => true,
                Harm::CutPair => on_harmed_host == [true; 2] && HOSTS[client] != HOSTS[store],
                Harm::CutOff | Harm::Slow => on_harmed_host.contains(&true),
                _ => nodes.contains(&client) || nodes.contains(&store),
            }
        };
        let paths = CLIENTS.flat_map(|client| STORES.map(move |store| (client, store)));
        paths.filter(is_impaired).collect()
    }
}
