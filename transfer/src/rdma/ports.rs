//! The ports that an engine uses.

use std::path::Path;
use std::sync::Arc;

use kvmesh_wire::Size;
use parking_lot::Mutex;

use super::Gid;
use super::fault::RAISE_LOCKED_MEMORY;
use super::options::Options;
use super::pins::Scratch;
use super::report::{PortReport, Report, kernel_devices};
use super::topology::{Distance, Network, Site};
use super::verbs::{Device, Key, PortState};
use crate::{Error, Result};

/// Below this, no useful amount of KV cache can be registered.
const LEAST_USEFUL_LOCKED_BYTES: u64 = 1 << 30;

pub(super) struct Port {
    pub device: Arc<Device>,
    pub number: u8,
    scratch: Mutex<Option<Scratch>>,
    site: Site,
    gid_index: Option<u8>,
}

/// A port that can send now.
pub(super) struct Ready {
    pub state: PortState,
    pub gid: Gid,
    /// The GID to put in packets, if they need one.
    pub route_from: Option<u8>,
}

impl Port {
    pub fn name(&self) -> String {
        format!("{}:{}", self.device.name, self.number)
    }

    pub fn is_active(&self) -> bool {
        self.device.is_active(self.number)
    }

    /// Asks the port afresh: its GIDs move when its interface goes down and up.
    pub fn ready(&self) -> Result<Ready> {
        let unusable = |why| Error::declined(format_args!("cannot use {}: {why}", self.name()));
        let state = self.device.port(self.number)?;
        if !state.active {
            let suspect = if state.infiniband { "the subnet manager" } else { "its interface" };
            return Err(unusable(format!("it is down; check its cable and {suspect}")));
        }
        let (gid, _) = Gid::choose(&state.gids, self.gid_index).map_err(unusable)?;
        let route_from = if state.infiniband { self.gid_index } else { Some(gid.index) };
        Ok(Ready { state, gid, route_from })
    }

    /// The local and remote keys of a page that holds nothing.
    pub fn scratch(&self) -> Result<(Key, Key)> {
        let mut scratch = self.scratch.lock();
        let scratch = match &mut *scratch {
            Some(scratch) => scratch,
            vacant => vacant.insert(Scratch::new(&self.device)?),
        };
        Ok((scratch.region.local, scratch.region.remote))
    }

    pub fn network(&self) -> Network {
        Network {
            infiniband: self.device.port(self.number).is_ok_and(|state| state.infiniband),
            gid: self.ready().ok().map(|ready| ready.gid.address),
        }
    }

    fn report(&self) -> Result<PortReport> {
        let state = self.device.port(self.number)?;
        let choice = Gid::choose(&state.gids, self.gid_index);
        Ok(PortReport {
            device: self.device.name.clone(),
            port: self.number,
            link_layer: if state.infiniband { "InfiniBand" } else { "Ethernet" },
            active: state.active,
            mtu: state.limits.mtu_bytes,
            chosen_gid: choice.as_ref().ok().map(|(gid, _)| *gid),
            reason: choice.map_or_else(|why| why, |(_, why)| why.to_owned()),
            gids: state.gids,
        })
    }
}

/// The distance from `site` to each of `ports`.
pub(super) fn distances(ports: &[Port], site: &Site) -> Arc<[Distance]> {
    ports.iter().map(|port| site.distance_to(&port.site)).collect()
}

/// The ports that `options` select, in the order of their names, and what kept others out. Ports
/// that are down are included, since they may come up.
pub(super) fn open(options: &Options) -> (Vec<Port>, Vec<Error>) {
    let present = kernel_devices();
    let selected = |name: &str| {
        let mut named = options.devices.iter();
        options.devices.is_empty() || named.any(|entry| entry.split(':').next() == Some(name))
    };
    let (mut ports, mut faults) = (Vec::new(), Vec::new());
    let opened = if present.is_empty() { Ok(Vec::new()) } else { Device::open_all(selected) };
    for device in opened.unwrap_or_else(|fault| vec![Err(fault)]) {
        match device {
            Ok(device) => ports.extend(ports_of(&device, options)),
            Err(fault) => faults.push(fault),
        }
    }
    ports.sort_by_key(Port::name);
    if !faults.is_empty() {
        return (ports, faults);
    }
    if ports.is_empty() && present.iter().any(|name| selected(name) && is_whole(name, options)) {
        faults.push(Error::declined(format_args!(
            "the kernel has RDMA devices ({}) that the verbs library cannot see; install their \
             provider (ibverbs-providers), and give a container `--device /dev/infiniband`",
            present.join(", ")
        )));
        return (ports, faults);
    }
    let unmatched = options.devices.iter().filter(|entry| !ports.iter().any(|p| names(entry, p)));
    faults.extend(unmatched.map(|entry| {
        Error::declined(format_args!(
            "there is no RDMA port {entry:?}; set KVMESH_RDMA_DEVICES to NAME or NAME:PORT, with \
             names from {present:?}"
        ))
    }));
    (ports, faults)
}

/// Whether all ports of the device are selected, so that finding none is not the user's mistake.
fn is_whole(device: &str, options: &Options) -> bool {
    options.devices.is_empty() || options.devices.iter().any(|entry| entry == device)
}

fn names(entry: &str, port: &Port) -> bool {
    entry == port.device.name || entry == port.name()
}

fn ports_of(device: &Arc<Device>, options: &Options) -> Vec<Port> {
    let directory = Path::new("/sys/class/infiniband").join(&device.name).join("device");
    let site = Site::of_device(&directory);
    let port = |number| Port {
        device: device.clone(),
        number,
        scratch: Mutex::default(),
        site: site.clone(),
        gid_index: options.gid_index,
    };
    let selected = |port: &Port| {
        options.devices.is_empty() || options.devices.iter().any(|entry| names(entry, port))
    };
    device.port_numbers().map(port).filter(selected).collect()
}

/// Adds the ports to `report`, with what is wrong with them.
pub(super) fn examine(report: &mut Report) {
    let options = match Options::from_env() {
        Ok(options) => options,
        Err(error) => return report.faults.push(error.to_string()),
    };
    let (ports, mut faults) = open(&options);
    for port in &ports {
        match port.report() {
            Ok(found) => {
                // A port with no cable is a fault only if it was asked for.
                if found.active || !options.devices.is_empty() {
                    faults.extend(port.ready().err());
                }
                report.ports.push(found);
            }
            Err(fault) => faults.push(fault),
        }
    }
    report.faults.extend(faults.iter().map(Error::to_string));
    if let Some(limit) = report.locked_memory_limit
        && limit < LEAST_USEFUL_LOCKED_BYTES
        && report.ports.iter().any(|port| port.active)
    {
        report.faults.push(format!(
            "the locked-memory limit is {}, and RDMA pins all the memory that it moves; \
             {RAISE_LOCKED_MEMORY}",
            Size(limit)
        ));
    }
}
