//! One engine's ports and registered memory.

use std::sync::Arc;

use kvmesh_wire::codec;
use parking_lot::{Mutex, RwLock};

use super::bounce::Bounce;
use super::initiator::Initiator;
use super::options::Options;
use super::pins::{Pinned, Table};
use super::ports::{self, Port};
use super::target::Target;
use super::topology::{Network, possible_rails};
use super::verbs::Access;
use crate::patience::Patience;
use crate::region::{Entry, Place};
use crate::seam::{Caller, Driver, Path, Preparation, Service, Started};
use crate::{RegionInfo, Result};

/// The most ports that an engine uses, or believes of a peer.
const MAX_PORTS: usize = 64;

const MAX_IDLE_BOUNCES: usize = 32;

pub(super) struct Host {
    pub ports: Vec<Port>,
    pub traffic_class: u8,
    pub table: RwLock<Table>,
    bounces: Mutex<Vec<Bounce>>,
}

impl Host {
    pub fn borrow_bounce(&self, place: Place) -> Result<Bounce> {
        let mut idle = self.bounces.lock();
        let found = idle.iter().rposition(|it| it.place == place).map(|at| idle.swap_remove(at));
        drop(idle);
        found.map_or_else(|| Bounce::new(&self.ports, place), Ok)
    }

    pub fn return_bounce(&self, bounce: Bounce) {
        let mut idle = self.bounces.lock();
        if idle.len() < MAX_IDLE_BOUNCES {
            idle.push(bounce);
        }
    }

    fn networks(&self) -> Vec<Network> {
        self.ports.iter().map(Port::network).collect()
    }
}

/// Opens the ports in `devices`, or else those that the environment selects.
pub(crate) fn start(devices: Option<&str>) -> Started {
    let warn = |error: &crate::Error| tracing::warn!("RDMA: {error}");
    let mut options = Options::from_env().inspect_err(warn).map_err(|error| error.to_string())?;
    if let Some(devices) = devices {
        options = options.with_devices(devices);
    }
    let (mut ports, faults) = ports::open(&options);
    faults.iter().for_each(warn);
    if ports.is_empty() {
        return Err(faults
            .first()
            .map_or("this host has no RDMA device".into(), |it| it.to_string()));
    }
    ports.truncate(MAX_PORTS);
    let traffic_class = options.traffic_class;
    let host = Host { ports, traffic_class, table: RwLock::default(), bounces: Mutex::default() };
    Ok(Box::new(Rdma(Arc::new(host))))
}

struct Rdma(Arc<Host>);

impl Driver for Rdma {
    fn offer(&self) -> Vec<u8> {
        codec::encode(&self.0.networks())
    }

    fn path(&self, offer: &[u8], _same_host: bool) -> Result<Box<dyn Path>, String> {
        let mut theirs: Vec<Network> = codec::decode(offer).map_err(|error| error.to_string())?;
        theirs.truncate(MAX_PORTS);
        let ours = self.0.networks();
        for (side, networks) in [("this host", &ours), ("the peer", &theirs)] {
            if networks.iter().all(|network| network.gid.is_none()) {
                return Err(format!("no RDMA port of {side} is up; run `kvmesh doctor` there"));
            }
        }
        let rails = possible_rails(&ours, &theirs);
        if rails.is_empty() {
            return Err("one host has only InfiniBand and the other only RoCE".into());
        }
        Ok(Box::new(Initiator::new(self.0.clone(), rails, theirs.len())))
    }

    fn service(&self, caller: Caller) -> Option<Box<dyn Service>> {
        Some(Box::new(Target::new(self.0.clone(), caller)))
    }

    /// Registers nothing yet, so that memory which never crosses a NIC is never pinned.
    fn prepare(&self, address: u64, length: u64, place: Place) -> Result<Option<Preparation>> {
        // SAFETY: the engine's caller keeps the memory until the preparation is dropped.
        let pinned = unsafe { Pinned::new(&self.0.ports, address, length, place, Access::Local) };
        let prepared = Prepared { host: self.0.clone(), pinned: Arc::new(pinned) };
        self.0.table.write().prepared.insert(prepared.key(), prepared.pinned.clone());
        Ok(Some(Box::new(prepared)))
    }

    /// Registers with the nearest ports now: a peer's first call should not wait for that, and a
    /// low limit should show at start-up.
    fn expose(&self, region: &RegionInfo) {
        let RegionInfo { id, address, length, place, .. } = *region;
        // SAFETY: a region's memory is kept, and is its peers' to write, until `retire`.
        let pinned = unsafe { Pinned::new(&self.0.ports, address, length, place, Access::Peers) };
        let up = self.0.ports.iter().zip(pinned.distances.iter());
        let up: Vec<_> = up.filter(|(port, _)| port.is_active()).collect();
        let least = up.iter().map(|(_, distance)| *distance).min();
        let mut nearest = up.iter().filter(|(_, distance)| Some(*distance) == least);
        let register = |port: &Port| pinned.keys(&port.device, &Patience::default()).map(drop);
        if let Err(error) = nearest.try_for_each(|(port, _)| register(port)) {
            tracing::warn!("RDMA: {error}");
        }
        let (pinned, mut table) = (Arc::new(pinned), self.0.table.write());
        table.regions_by_start.insert(address, pinned.clone());
        table.regions.insert(id, pinned);
    }

    fn retire(&self, region: &Entry) {
        let Some(pinned) = self.0.table.read().regions.get(&region.info.id).cloned() else {
            return;
        };
        // It stays listed until this is done, so that a concurrent call waits too.
        pinned.release();
        let mut table = self.0.table.write();
        table.regions.remove(&region.info.id);
        if table.regions_by_start.get(&pinned.start).is_some_and(|it| Arc::ptr_eq(it, &pinned)) {
            table.regions_by_start.remove(&pinned.start);
        }
    }

    fn close(&self) {
        self.0.bounces.lock().clear();
    }
}

struct Prepared {
    host: Arc<Host>,
    pinned: Arc<Pinned>,
}

impl Prepared {
    fn key(&self) -> (u64, usize) {
        (self.pinned.start, Arc::as_ptr(&self.pinned) as usize)
    }
}

impl Drop for Prepared {
    fn drop(&mut self) {
        self.host.table.write().prepared.remove(&self.key());
        self.pinned.release();
    }
}
