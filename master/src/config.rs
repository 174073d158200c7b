//! How a master is set up.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;

use kvmesh_protocol::wire::{Address, TlsOptions, Trust};
use kvmesh_protocol::{MasterId, Member};

use crate::{MasterError, Settings};

/// The most masters in a group, learners included.
pub(crate) const MAX_MEMBERS: usize = 9;

/// Whether another process could connect to `address`.
pub(crate) fn is_dialable(address: &Address) -> bool {
    address.port() != 0 && !address.host().parse().is_ok_and(|ip: IpAddr| ip.is_unspecified())
}

/// What [`Master::start`](crate::Master::start) needs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MasterConfig {
    /// Where it listens for clients, stores and other masters. A lone master may ask for port 0.
    pub listen: Address,
    /// Its id in `peers`. An id belongs to one data directory for ever, so a master that has
    /// rejoined runs under the one in its directory.
    pub id: MasterId,
    /// The founding group, this master included; empty for a lone master. Once the data directory
    /// has a group, this only says where those members listen now.
    pub peers: Vec<Member>,
    /// Starts empty, and waits to be added to a running group.
    pub join: bool,
    /// Whether a master that finds its directory empty and its group running takes a new id and
    /// replaces the dead member at its address. Otherwise it stops.
    pub rejoin: bool,
    /// Whether a new cluster needs all of `peers` to answer, and not just most. Most of them being
    /// empty does not prove that there is no cluster.
    pub founding_needs_all: bool,
    /// Where the log and snapshots are kept. A lone master without one keeps nothing.
    pub data_dir: Option<PathBuf>,
    /// Where to serve metrics, health checks and the status page.
    pub http: Option<Address>,
    /// The cluster token, and whether it may listen beyond loopback without one.
    pub trust: Trust,
    /// The certificates that encrypt its connections.
    pub tls: TlsOptions,
    /// Whether HTTP callers need TLS, except for the health checks.
    pub http_tls: bool,
    /// Whether they need a credential or the token, with the same exception.
    pub http_auth: bool,
    /// The names of the transports that no store may offer.
    pub forbidden_transports: Vec<String>,
    /// Whether it busy-polls for 0.25 ms after a reply when it expects the next request at once.
    pub busy_poll: bool,
    /// Timeouts, policies and the cluster version cap.
    pub settings: Settings,
    /// A snapshot replaces the log on disk once that has this many bytes, and as many again for
    /// every 128 MiB of the last snapshot.
    pub snapshot_after_bytes: u64,
    /// How much of the log stays in memory for a member that is away. One that misses more is sent
    /// a snapshot.
    pub retained_log_bytes: u64,
}

impl MasterConfig {
    /// A lone master that keeps its catalog in memory.
    pub fn new(listen: Address) -> Self {
        Self {
            listen,
            id: 1,
            peers: Vec::new(),
            join: false,
            rejoin: false,
            founding_needs_all: false,
            data_dir: None,
            http: None,
            trust: Trust::default(),
            tls: TlsOptions::default(),
            http_tls: false,
            http_auth: false,
            forbidden_transports: Vec::new(),
            busy_poll: true,
            settings: Settings::default(),
            snapshot_after_bytes: 64 << 20,
            retained_log_bytes: 32 << 20,
        }
    }

    pub(crate) fn own_entry(&self) -> Option<&Member> {
        self.peers.iter().find(|peer| peer.id == self.id)
    }

    /// Whether it may run on the directory of master `id`, which was made under `configured_id`.
    /// Those differ once a master has rejoined.
    pub(crate) fn owns_directory(&self, id: MasterId, configured_id: Option<MasterId>) -> bool {
        let may_have_rejoined = !self.join && self.peers.len() > 1;
        id == self.id
            || (may_have_rejoined
                && configured_id == Some(self.id)
                && self.peers.iter().all(|peer| peer.id != id))
    }

    /// Goes by `id` from now on, and returns its entry in `peers`.
    pub(crate) fn take_id(&mut self, id: MasterId) -> Option<Member> {
        let before = std::mem::replace(&mut self.id, id);
        let own = self.peers.iter_mut().find(|peer| peer.id == before)?;
        own.id = id;
        Some(own.clone())
    }

    pub(crate) fn check(&self) -> Result<(), MasterError> {
        let refuse = |problem: String| Err(MasterError::Config(problem));
        if let Some(id) = self.trust.credential() {
            return refuse(format!(
                "denied: credential {id} may not run a master; give it the cluster token"
            ));
        }
        let (mut ids, mut addresses) = (BTreeSet::new(), BTreeSet::new());
        for Member { id, address } in &self.peers {
            if !ids.insert(*id) {
                return refuse(format!("--peers names master {id} twice; give each its own id"));
            }
            if !addresses.insert(address) {
                return refuse(format!("--peers names {address} twice; give each its own address"));
            }
            if !is_dialable(address) {
                return refuse(format!(
                    "--peers gives master {id} the address {address}, which nobody can connect \
                     to; name its host and port"
                ));
            }
        }
        if self.id == 0 || ids.contains(&0) {
            return refuse("a master cannot have id 0; count from 1".into());
        }
        if ids.len() > MAX_MEMBERS {
            return refuse(format!("a group has at most {MAX_MEMBERS} masters; use 3 or 5"));
        }
        if !self.join && !ids.is_empty() && !ids.contains(&self.id) {
            return refuse(format!(
                "--peers does not name this master, {}; correct --id, or pass --join to add it \
                 to a running group",
                self.id
            ));
        }
        if self.join || ids.len() > 1 {
            if self.data_dir.is_none() {
                return Err(MasterError::NeedsDataDir);
            }
            if self.listen.port() == 0 {
                return refuse("a member of a group needs a fixed port in --listen".into());
            }
        }
        Ok(())
    }
}
