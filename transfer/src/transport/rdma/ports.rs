//! The ports that an engine uses.

use std::cell::UnsafeCell;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::host::kernel_devices;
use super::options::Options;
use super::topology::{Distance, Location, Network};
use super::verbs::{Device, Key, MemoryRegion, Permission, PortState, Route, Source};
use super::{Gid, fault};
use crate::{Error, Result};

/// One packet at the largest MTU.
pub(super) const SCRATCH_BYTES: u32 = 4096;

pub(super) struct Port {
    pub device: Arc<Device>,
    pub number: u8,
    scratch: Mutex<Option<Scratch>>,
    location: Location,
    pub gid_index: Option<u8>,
}

/// A port that can send now.
pub(super) struct Ready {
    pub state: PortState,
    pub route: Route,
}

impl Port {
    pub fn new(device: Arc<Device>, number: u8, location: Location, options: &Options) -> Self {
        Self { device, number, scratch: Mutex::default(), location, gid_index: options.gid_index }
    }

    pub fn name(&self) -> String {
        format!("{}:{}", self.device.name, self.number)
    }

    pub fn is_active(&self) -> bool {
        self.device.is_active(self.number)
    }

    /// Queries the port each time, since its GID indices change when its interface goes down and
    /// up.
    pub fn ready(&self) -> Result<Ready> {
        let unusable = |why| Error::declined(format_args!("cannot use {}: {why}", self.name()));
        let state = self.device.port(self.number)?;
        if !state.active {
            let suspect = if state.infiniband { "the subnet manager" } else { "its interface" };
            return Err(unusable(format!("it is down; check its cable and {suspect}")));
        }
        let (gid, _) = Gid::choose(&state.gids, self.gid_index).map_err(unusable)?;
        let needs_grh = !state.infiniband || state.requires_grh || self.gid_index.is_some();
        Ok(Ready { state, route: Route { gid, needs_grh } })
    }

    /// The local and remote keys of the [`Scratch`] page.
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
            gid: self.ready().ok().map(|ready| ready.route.gid.address),
        }
    }
}

/// The distance from `location` to each of `ports`.
pub(super) fn distances(ports: &[Port], location: &Location) -> Arc<[Distance]> {
    ports.iter().map(|port| location.distance_to(&port.location)).collect()
}

/// The ports that `options` select, sorted by name, and the errors that excluded others. Ports that
/// are down are included, since they may come up.
pub(super) fn open(options: &Options) -> (Vec<Port>, Vec<Error>) {
    let present = kernel_devices();
    let selected = |name: &str| {
        let mut named = options.devices.iter();
        options.devices.is_empty() || named.any(|entry| entry.split(':').next() == Some(name))
    };
    let (mut ports, mut faults) = (Vec::new(), Vec::new());
    let opened = if present.is_empty() {
        Ok(Vec::new())
    } else {
        Device::open_all(selected, options.relaxed_ordering)
    };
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
    let location = Location::of_device(&directory);
    let port = |number| Port::new(device.clone(), number, location.clone(), options);
    let selected = |port: &Port| {
        options.devices.is_empty() || options.devices.iter().any(|entry| names(entry, port))
    };
    device.port_numbers().map(port).filter(selected).collect()
}

/// A registered page whose contents do not matter. Probes use it, and so do the reads that flush
/// writes.
struct Scratch {
    // Fields drop in order.
    region: MemoryRegion,
    _page: Box<Page>,
}

#[repr(align(4096))]
struct Page(UnsafeCell<[u8; SCRATCH_BYTES as usize]>);

impl Scratch {
    fn new(device: &Arc<Device>) -> Result<Self> {
        let page = Box::new(Page(UnsafeCell::new([0; _])));
        let (start, length) = (page.0.get() as u64, SCRATCH_BYTES.into());
        // SAFETY: the page outlives the region, and we never look at it.
        unsafe { MemoryRegion::register(device, start, length, Source::Address, Permission::Peers) }
            .map(|region| Self { region, _page: page })
            .map_err(|error| fault::host_registration(&device.name, length, &error))
    }
}
