//! Stores and masters inside the caller's process.

use std::mem::ManuallyDrop;
use std::net::{Ipv4Addr, SocketAddr};

use kvmesh_client::EmbeddedStore;
use kvmesh_master::{Master, MasterConfig};
use kvmesh_wire::ForkGuard;

use crate::{Address, Client, ClientOptions, Error, ErrorKind, Result, Store, StoreConfig};

fn cannot_start(cause: impl ToString) -> Error {
    Error::new(ErrorKind::Invalid, cause)
}

struct ClientsStore {
    _store: Store,
    address: Address,
}

impl EmbeddedStore for ClientsStore {
    fn address(&self) -> &Address {
        &self.address
    }
}

/// Connects a client that also lends memory, until it closes. Its first copies go to its own store,
/// whose address is returned with it.
pub fn connect_lending(options: &ClientOptions, store: StoreConfig) -> Result<(Client, Address)> {
    // Connecting first reports a wrong address or token before any memory is set aside.
    let client = Client::connect(options)?;
    let store = Store::start(store).map_err(cannot_start)?;
    let address = store.wait_until_joined(options.timeout).map_err(cannot_start)?;
    client.attach(ClientsStore { _store: store, address: address.clone() });
    Ok((client, address))
}

/// A master and a store in this process, on free loopback ports, with nothing kept on disk.
/// Dropping it stops both.
pub struct LocalCluster {
    address: Address,
    /// The store comes first, so that it leaves before the master stops.
    servers: Option<(Store, Master)>,
    fork: ForkGuard,
}

impl LocalCluster {
    /// Starts a cluster that has `memory` bytes and needs no token.
    pub fn start(memory: u64) -> Result<Self> {
        Self::start_with(memory, &ClientOptions::default())
    }

    /// Starts a cluster that has `memory` bytes, with the token, certificates and host name of `options`.
    pub fn start_with(memory: u64, options: &ClientOptions) -> Result<Self> {
        let mut config = MasterConfig::new(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into());
        (config.trust, config.busy_poll) = (options.trust.clone(), options.busy_poll);
        config.tls = options.tls.clone();
        let master = Master::start(config).map_err(cannot_start)?;
        let address = master.address();
        let mut config = StoreConfig::new(address.clone().into(), memory);
        (config.trust, config.host) = (options.trust.clone(), options.host.clone());
        config.tls = options.tls.clone();
        // It has no settings, so one value must be able to fill it on any host.
        config.numa = Some(false);
        let store = Store::start(config).map_err(cannot_start)?;
        store.wait_until_joined(options.timeout).map_err(cannot_start)?;
        Ok(Self { address, servers: Some((store, master)), fork: ForkGuard::new() })
    }

    /// Where the master listens. Other processes on this host can use it too.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The default options, pointed at this cluster.
    pub fn client_options(&self) -> ClientOptions {
        let mut options = ClientOptions::default();
        options.masters = self.address.clone().into();
        options
    }
}

impl Drop for LocalCluster {
    fn drop(&mut self) {
        // After a fork the threads are gone, and the cluster is still the parent's.
        if self.fork.is_inherited() {
            let _ = ManuallyDrop::new(self.servers.take());
        }
    }
}
