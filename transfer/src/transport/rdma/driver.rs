//! The transport's entry points: opening the ports, and tracking the engine's memory.

use std::sync::Arc;

use kvmesh_wire::codec;

use super::host::locked_memory_limit;
use super::initiator::Initiator;
use super::nics::Nics;
use super::options::{Options, Pairing};
use super::ports;
use super::registration::{RegisteredRange, locate};
use super::stripe;
use super::target::Target;
use super::topology::{Network, possible_rails};
use super::verbs::Permission;
use crate::transport::{Caller, Channel, Context, Driver, Job, Preparation, Service, Started};
use crate::types::Place;
use crate::{RegionInfo, Result};

/// The most ports that an engine uses, or accepts in a peer's offer.
const MAX_PORTS: usize = 64;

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
    Ok(Box::new(Rdma(Arc::new(Nics::new(ports, options, Box::new(locate))))))
}

pub(super) struct Rdma(pub Arc<Nics>);

impl Driver for Rdma {
    fn offer(&self) -> Vec<u8> {
        codec::encode(&self.0.networks())
    }

    fn channel(&self, offer: &[u8], _same_host: bool) -> Result<Box<dyn Channel>, String> {
        let mut theirs: Vec<Network> = codec::decode(offer).map_err(|error| error.to_string())?;
        theirs.truncate(MAX_PORTS);
        let ours = self.0.networks();
        for (side, networks) in [("this host", &ours), ("the peer", &theirs)] {
            if networks.iter().all(|network| network.gid.is_none()) {
                return Err(format!("no RDMA port of {side} is up; run `kvmesh doctor` there"));
            }
        }
        let mut rails = possible_rails(&ours, &theirs);
        rails.retain(|rail| !rail.is_crossed || self.0.options.pairing != Pairing::SameRail);
        if rails.is_empty() {
            return Err("one host has only InfiniBand and the other only RoCE".into());
        }
        Ok(Box::new(Initiator::new(self.0.clone(), rails, theirs)))
    }

    fn service(&self, caller: Caller) -> Option<Box<dyn Service>> {
        Some(Box::new(Target::new(self.0.clone(), caller)))
    }

    fn prepare(&self, address: u64, length: u64, place: Place) -> Result<Option<Preparation>> {
        // SAFETY: the engine's caller keeps the memory until the preparation is dropped.
        let range = unsafe { self.0.new_range(address, length, place, Permission::Local) };
        let prepared = PreparedRange { nics: self.0.clone(), range };
        self.0.registry.write().prepared.insert(prepared.key(), prepared.range.clone());
        Ok(Some(Box::new(prepared)))
    }

    fn pin(&self, address: u64, length: u64) {
        let range = self.0.registry.read().find(address, length).cloned();
        range.inspect(|range| self.0.register_nearest(range));
    }

    /// Registers with the nearest ports now: a peer's first call should not wait for that, and a
    /// low locked-memory limit should show at start-up.
    fn expose(&self, region: &RegionInfo) {
        let RegionInfo { id, address, length, place, .. } = *region;
        // SAFETY: a region's memory is kept, and is its peers' to write, until `retire`.
        let range = unsafe { self.0.new_range(address, length, place, Permission::Peers) };
        self.0.register_nearest(&range);
        // The other ports serve failover and isolated rails. Each counts against a limit on locked
        // memory, so with one they wait until a peer asks.
        if place == Place::Host && locked_memory_limit().is_none() {
            let up = (0..self.0.ports.len()).filter(|&port| self.0.ports[port].is_active());
            up.for_each(|port| drop(self.0.keys_if_ready(&range, port)));
        }
        let mut registry = self.0.registry.write();
        registry.regions_by_start.insert(address, range.clone());
        registry.regions.insert(id, range);
    }

    fn retire(&self, region: &RegionInfo) {
        let Some(range) = self.0.registry.read().regions.get(&region.id).cloned() else {
            return;
        };
        // It stays listed until this is done, so that a concurrent call waits too.
        range.release();
        let mut registry = self.0.registry.write();
        registry.regions.remove(&region.id);
        if registry.regions_by_start.get(&range.start).is_some_and(|it| Arc::ptr_eq(it, &range)) {
            registry.regions_by_start.remove(&range.start);
        }
    }

    fn close(&self) {
        self.0.close();
    }
}

impl Channel for Arc<Initiator> {
    fn warm(&self, context: &dyn Context, job: &Job) -> Result<()> {
        stripe::warm(self, context, job)
    }

    unsafe fn transfer(&self, context: &dyn Context, job: &Job) -> Result<()> {
        // SAFETY: guaranteed by the caller.
        unsafe { stripe::transfer(self, context, job) }
    }
}

struct PreparedRange {
    nics: Arc<Nics>,
    range: Arc<RegisteredRange>,
}

impl PreparedRange {
    fn key(&self) -> (u64, usize) {
        (self.range.start, Arc::as_ptr(&self.range) as usize)
    }
}

impl Drop for PreparedRange {
    fn drop(&mut self) {
        self.nics.registry.write().prepared.remove(&self.key());
        self.range.release();
    }
}
