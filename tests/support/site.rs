//! A lone master, stores and clients, each on a host of its own. It needs a sandbox.

use kvmesh::{BadLink, Client, ClusterStatus, LinkFault, PutOptions};

use super::network::{self, Host};
use super::{Process, wait_for};

const CLIENT_HOSTS: usize = 2;

/// Flags for a test that is not about silence, which a busy machine can cause.
pub const PATIENT: &[&str] = &["--suspect-after=30s", "--lost-after=120s"];

pub struct Site {
    pub stores: Vec<Process>,
    _master: Process,
    hosts: Vec<Host>,
    client_hosts: usize,
}

impl Site {
    pub fn start(stores: usize, memory: &str, master_flags: &[&str]) -> Self {
        Self::with_client_hosts(CLIENT_HOSTS, stores, memory, master_flags)
    }

    pub fn with_client_hosts(
        client_hosts: usize,
        stores: usize,
        memory: &str,
        master_flags: &[&str],
    ) -> Self {
        let hosts = network::hosts(1 + client_hosts + stores);
        let (masters, store_hosts) = (&hosts[..1], &hosts[1 + client_hosts..]);
        let _master = masters[0].start_master(masters, master_flags);
        let start = |host: &Host| host.start_store(masters, &["--memory", memory]);
        Self { stores: store_hosts.iter().map(start).collect(), _master, hosts, client_hosts }
    }

    pub fn masters(&self) -> &[Host] {
        &self.hosts[..1]
    }

    pub fn client_host(&self, n: usize) -> &Host {
        &self.hosts[1..][..self.client_hosts][n]
    }

    pub fn store_host(&self, n: usize) -> &Host {
        &self.hosts[1 + self.client_hosts + n]
    }

    /// Runs `work` on client host `n`, with a new client.
    pub fn with_client<T>(&self, n: usize, work: impl FnOnce(&Client) -> T) -> T {
        let mut options = network::client_options(self.masters());
        options.host = self.client_host(n).name.clone();
        self.client_host(n).enter(|| work(&Client::connect(&options).unwrap()))
    }

    /// Options that ask for store `n`.
    pub fn near(&self, n: usize) -> PutOptions {
        let mut options = PutOptions::default();
        options.near = Some(self.store_host(n).name.clone());
        options
    }

    /// Waits until the bad links are exactly those from the first client host to these stores.
    #[track_caller]
    pub fn wait_for_bad_links(
        &self,
        client: &Client,
        fault: LinkFault,
        stores: impl IntoIterator<Item = usize>,
    ) -> ClusterStatus {
        let stores: Vec<_> = stores.into_iter().collect();
        wait_for("the bad links", || {
            let cluster = client.admin().cluster_status().unwrap();
            let is_expected = |(link, &store): (&BadLink, &usize)| {
                (&link.host, link.fault) == (&self.client_host(0).name, fault)
                    && link.store == cluster.status.stores[store].id
            };
            let links = &cluster.bad_links;
            let matches = links.len() == stores.len() && links.iter().zip(&stores).all(is_expected);
            matches.then_some(cluster)
        })
    }

    /// What a command prints on the second client host.
    pub fn output_of(&self, arguments: &[&str]) -> String {
        let output = self.client_host(1).kvmesh(self.masters()).args(arguments).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    }
}
