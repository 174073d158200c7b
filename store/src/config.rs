//! What a store lends, and where it is found.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use kvmesh_protocol::wire::{Address, Addresses, TlsOptions, Trust, host_name};
use kvmesh_protocol::{TEAM_LABEL, limits, parse_prefix};
use kvmesh_transfer::Transports;

use crate::StoreError;

/// A store's settings. Start from [`StoreConfig::new`], and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoreConfig {
    /// Some of the masters; the store learns the others.
    pub masters: Addresses,
    /// The bytes of host memory to lend.
    pub memory: u64,
    /// A directory on tmpfs or hugetlbfs in which that memory outlives the store, so that the next
    /// store there serves its objects again: none by default.
    pub memory_dir: Option<PathBuf>,
    /// Whether that memory is lent as one segment for each NUMA node, with its pages bound there.
    /// An object must fit one segment. By default it is, if each node gets 1 GiB and binding works;
    /// `Some(true)` splits any size, and fails where binding does not work.
    pub numa: Option<bool>,
    /// The bytes to lend of each GPU, by device number.
    pub gpus: BTreeMap<u32, u64>,
    /// The bytes to lend in each directory, for objects that have grown cold in its memory.
    pub disks: BTreeMap<PathBuf, u64>,
    /// Where to listen: a free port on loopback by default.
    pub listen: Address,
    /// Where others reach it. By default that is `listen` or, if that names every interface, the
    /// interface that leads to the masters.
    pub advertise: Option<Address>,
    /// Where to serve `/metrics`, `/healthz` and `/readyz`: nowhere by default.
    pub http: Option<Address>,
    /// Its failure domain: the host name by default.
    pub host: String,
    /// Wider failure domains, `rack` and `zone`, and any other labels.
    pub labels: BTreeMap<String, String>,
    /// The prefix of namespaces that it is dedicated to: none by default, so that all teams share it.
    pub team: Option<String>,
    /// The cluster token, or for a dedicated store its team's credential.
    pub trust: Trust,
    /// The certificates that encrypt its TCP connections: none by default.
    pub tls: TlsOptions,
    /// Whether `/metrics` needs TLS.
    pub http_tls: bool,
    /// Whether `/metrics` needs a credential that the store admits, or the token.
    pub http_auth: bool,
    /// The transports that it offers.
    pub transports: Transports,
}

impl StoreConfig {
    /// A store on loopback that lends `memory` bytes.
    pub fn new(masters: Addresses, memory: u64) -> Self {
        Self {
            masters,
            memory,
            memory_dir: None,
            numa: None,
            gpus: BTreeMap::new(),
            disks: BTreeMap::new(),
            listen: SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into(),
            advertise: None,
            http: None,
            host: host_name(),
            labels: BTreeMap::new(),
            team: None,
            trust: Trust::default(),
            tls: TlsOptions::default(),
            http_tls: false,
            http_auth: false,
            transports: Transports::default(),
        }
    }

    /// Brings `team` into its one written form, and shows it among the labels.
    pub(crate) fn label_team(&mut self) -> Result<(), StoreError> {
        if self.labels.contains_key(TEAM_LABEL) {
            return Err(StoreError::new(format!(
                "the label {TEAM_LABEL} is reserved; pass --team"
            )));
        }
        if let Some(team) = &mut self.team {
            *team = parse_prefix(team).map_err(StoreError::new)?.to_owned();
            self.labels.insert(TEAM_LABEL.into(), team.clone());
        }
        Ok(())
    }

    pub(crate) fn check(&self) -> Result<(), StoreError> {
        if self.memory == 0 && self.gpus.values().all(|bytes| *bytes == 0) {
            return Err(StoreError::new("a store must lend some memory; set --memory or --gpu"));
        }
        if self.memory == 0 && self.memory_dir.is_some() {
            return Err(StoreError::new("--memory-dir keeps host memory only; set --memory too"));
        }
        crate::cgroup::check_fits(self.memory, self.memory_dir.as_deref())?;
        limits::check_name("host", &self.host).map_err(StoreError::new)
    }
}
