//! Registering memory with NICs.
//!
//! Memory is registered only while its owner has promised to keep it allocated: as a region, or
//! through `Engine::prepare`. So no registration can outlive its pages. All other memory is copied
//! through a [`BounceBuffer`](super::bounce::BounceBuffer).

use std::collections::{BTreeMap, HashMap};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvmesh_wire::{RegionId, Size};
use parking_lot::Mutex;

use super::chain::Keys;
use super::fault;
use super::ports::{Port, distances};
use super::topology::{Distance, Location};
use super::verbs::{Device, Key, MemoryRegion, Permission, Source};
use crate::types::{Deadline, Place};
use crate::{Error, Result, gpu};

/// Smaller chunks fit every NIC's tables, and let a deadline interrupt a large registration.
const WANTED_CHUNK_BYTES: u64 = 1 << 30;

/// How long a failed registration is remembered, since failing can take as long as succeeding.
pub(super) const RETRY_AFTER: Duration = Duration::from_secs(30);

/// Prepared ranges may overlap. A look-up tries at most this many of those that start below the
/// address.
const MAX_NESTING: usize = 16;

/// A range of memory, registered with each device when that first needs it.
pub(super) struct RegisteredRange {
    pub start: u64,
    pub length: u64,
    /// From each port.
    pub distances: Arc<[Distance]>,
    place: Place,
    access: Permission,
    /// By device name. `None` once released.
    devices: Mutex<Option<HashMap<String, Registration>>>,
}

/// A range's lkeys and rkeys on one device. They do not keep it registered: once it is released, a
/// request that uses them fails.
#[derive(Clone)]
pub(super) struct KeyPair {
    pub local: Arc<Keys>,
    pub remote: Arc<Keys>,
}

#[derive(Default)]
struct Registration {
    chunks: Vec<MemoryRegion>,
    keys: Option<KeyPair>,
    failed: Option<(Instant, Error)>,
}

impl RegisteredRange {
    /// # Safety
    /// The range stays allocated until the result is released or dropped, and peers may write to it
    /// if `access` says so.
    pub unsafe fn new(
        ports: &[Port],
        start: u64,
        length: u64,
        place: Place,
        access: Permission,
    ) -> Self {
        let location = match place {
            Place::Host => Location::of_host_memory(start, length),
            Place::Gpu(device) => location_of_gpu(device),
        };
        let (distances, devices) = (distances(ports, &location), Mutex::new(Some(HashMap::new())));
        Self { start, length, distances, place, access, devices }
    }

    pub fn holds(&self, address: u64, length: u64) -> bool {
        address >= self.start && address + length <= self.start + self.length
    }

    /// Registers the range if need be. What was done before a timeout is kept for the next call.
    pub fn keys(&self, device: &Arc<Device>, deadline: &Deadline) -> Result<KeyPair> {
        loop {
            if let Some(keys) = self.advance(device, deadline)? {
                return Ok(keys);
            }
            // This may run the caller's code, which may be waiting to release the range, so the
            // lock is not held here.
            deadline.note_progress();
            deadline.check()?;
        }
    }

    /// Registers at most one more chunk, and returns the keys once there are all.
    fn advance(&self, device: &Arc<Device>, deadline: &Deadline) -> Result<Option<KeyPair>> {
        let mut devices = deadline.lock_local(&self.devices)?;
        let devices = devices.as_mut().ok_or_else(|| Error::declined("the memory was released"))?;
        if let Some(keys) = devices.get(&device.name).and_then(|known| known.keys.clone()) {
            return Ok(Some(keys));
        }
        let registration = devices.entry(device.name.clone()).or_default();
        if let Some((at, error)) = &registration.failed
            && at.elapsed() < RETRY_AFTER
        {
            return Err(error.clone());
        }
        let chunk_bytes = chunk_bytes(device.max_region_bytes());
        let offset = registration.chunks.len() as u64 * chunk_bytes;
        match self.register(device, offset, chunk_bytes.min(self.length - offset)) {
            Ok(chunk) => registration.chunks.push(chunk),
            Err(error) => {
                registration.chunks.clear();
                registration.failed = Some((Instant::now(), error.clone()));
                return Err(error);
            }
        }
        if offset + chunk_bytes < self.length {
            return Ok(None);
        }
        let keys = |side: fn(&MemoryRegion) -> Key| {
            Arc::new(Keys { chunk_bytes, chunks: registration.chunks.iter().map(side).collect() })
        };
        let keys = KeyPair { local: keys(|chunk| chunk.local), remote: keys(|chunk| chunk.remote) };
        Ok(Some(registration.keys.insert(keys).clone()))
    }

    /// Returns once no NIC can touch the range.
    pub fn release(&self) {
        // Assigning drops the regions under the lock, so a second caller waits for the first.
        *self.devices.lock() = None;
    }

    fn register(&self, device: &Arc<Device>, offset: u64, length: u64) -> Result<MemoryRegion> {
        let start = self.start + offset;
        // SAFETY: by the contract of `new`, since the region is dropped on release.
        let register =
            |source| unsafe { MemoryRegion::register(device, start, length, source, self.access) };
        let Place::Gpu(gpu) = self.place else {
            let explain = |error| fault::host_registration(&device.name, self.length, &error);
            return register(Source::Address).map_err(explain);
        };
        let exported = gpu::dma_buf(gpu, start, length);
        let by_dma_buf = exported.as_ref().map_err(Error::to_string).and_then(|(file, offset)| {
            register(Source::DmaBuf { file: file.as_fd(), offset: *offset })
                .map_err(|error| error.to_string())
        });
        by_dma_buf.or_else(|dma_buf| {
            register(Source::Address).map_err(|peermem| {
                Error::declined(format_args!(
                    "{} cannot reach {} on GPU {gpu} by dma-buf ({dma_buf}) or by peermem \
                     ({peermem}); use NVIDIA's open kernel driver on Linux 5.12 or later, or run \
                     `modprobe nvidia-peermem`",
                    device.name,
                    Size(self.length)
                ))
            })
        })
    }
}

pub(super) fn location_of_gpu(device: u32) -> Location {
    let location =
        |address: String| Location::of_device(&Path::new("/sys/bus/pci/devices").join(address));
    gpu::pci_address(device).map(location).unwrap_or_default()
}

/// A power of two, so that chunks begin at the same offset in their pages.
fn chunk_bytes(device_limit: u64) -> u64 {
    1 << device_limit.clamp(1, WANTED_CHUNK_BYTES).ilog2()
}

/// An engine's registered ranges.
#[derive(Default)]
pub(super) struct Registry {
    pub regions: HashMap<RegionId, Arc<RegisteredRange>>,
    /// The same, by start. They never overlap.
    pub regions_by_start: BTreeMap<u64, Arc<RegisteredRange>>,
    /// By start, and a number that tells equal starts apart.
    pub prepared: BTreeMap<(u64, usize), Arc<RegisteredRange>>,
}

impl Registry {
    /// The range that holds these bytes. A region is preferred, being registered already.
    pub fn find(&self, address: u64, length: u64) -> Option<&Arc<RegisteredRange>> {
        let region = self.regions_by_start.range(..=address).next_back().map(|(_, it)| it);
        let prepared = self.prepared.range(..=(address, usize::MAX)).rev().map(|(_, it)| it);
        region.into_iter().chain(prepared.take(MAX_NESTING)).find(|it| it.holds(address, length))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_fit_the_largest_region_that_the_device_takes() {
        assert_eq!(chunk_bytes(u64::MAX), 1 << 30);
        assert_eq!(chunk_bytes((1 << 28) - 1), 1 << 27);
    }
}
