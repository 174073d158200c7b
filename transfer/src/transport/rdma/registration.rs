//! Registering memory with NICs.
//!
//! Memory is registered only while its owner has promised to keep it allocated: as a region, or
//! through `Engine::prepare`. So no registration can outlive its pages. All other memory is copied
//! through a [`BounceBuffer`](super::bounce::BounceBuffer).

use std::collections::{BTreeMap, HashMap};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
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

/// A range of memory, and its registration with each device.
pub(super) struct RegisteredRange {
    pub start: u64,
    pub length: u64,
    pub place: Place,
    /// From each port.
    pub distances: Arc<[Distance]>,
    /// The least of those, among the ports that were up when it was made.
    pub least_distance: Distance,
    access: Permission,
    /// By device index. Each has its own lock, so that devices register in parallel.
    devices: Vec<Registration>,
    is_released: AtomicBool,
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
    /// Locked while a chunk is being registered.
    chunks: Mutex<Vec<MemoryRegion>>,
    keys: OnceLock<KeyPair>,
    failed: Mutex<Option<(Instant, Error)>>,
    is_queued: AtomicBool,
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
        location: &Location,
        access: Permission,
    ) -> Self {
        let distances = distances(ports, location);
        let up = ports.iter().zip(distances.iter()).filter(|(port, _)| port.is_active());
        let least_distance = up.map(|(_, distance)| *distance).min().unwrap_or(Distance::Far);
        let count = ports.iter().map(|port| port.device.index + 1).max().unwrap_or(0);
        let devices = (0..count).map(|_| Registration::default()).collect();
        let is_released = AtomicBool::new(false);
        Self { start, length, place, distances, least_distance, access, devices, is_released }
    }

    pub fn holds(&self, address: u64, length: u64) -> bool {
        address >= self.start && address + length <= self.start + self.length
    }

    pub fn is_released(&self) -> bool {
        self.is_released.load(Ordering::SeqCst)
    }

    /// The keys if it is registered, or the error if that has failed lately. It never waits.
    pub fn keys_now(&self, device: &Device) -> Result<Option<KeyPair>> {
        if self.is_released() {
            return Err(Error::declined("the memory was released"));
        }
        let registration = &self.devices[device.index];
        if let Some(keys) = registration.keys.get() {
            return Ok(Some(keys.clone()));
        }
        match &*registration.failed.lock() {
            Some((at, error)) if at.elapsed() < RETRY_AFTER => Err(error.clone()),
            _ => Ok(None),
        }
    }

    /// Registers the range if need be. What was done before a timeout is kept for the next call.
    pub fn keys(&self, device: &Arc<Device>, deadline: &Deadline) -> Result<KeyPair> {
        let mut keys = self.keys_now(device)?;
        loop {
            if let Some(keys) = keys {
                return Ok(keys);
            }
            // This may run the caller's code, which may be waiting to release the range, so no lock
            // is held here.
            deadline.check()?;
            keys = self.advance(device, deadline)?;
            deadline.note_progress();
        }
    }

    /// Registers at most one more chunk, and returns the keys once there are all.
    pub fn advance(&self, device: &Arc<Device>, deadline: &Deadline) -> Result<Option<KeyPair>> {
        let registration = &self.devices[device.index];
        let mut chunks = deadline.lock_local(&registration.chunks)?;
        // Under the lock, so that no chunk is added after a release.
        if let Some(keys) = self.keys_now(device)? {
            return Ok(Some(keys));
        }
        let chunk_bytes = chunk_bytes(device.max_region_bytes());
        let offset = chunks.len() as u64 * chunk_bytes;
        match self.register(device, offset, chunk_bytes.min(self.length - offset)) {
            Ok(chunk) => chunks.push(chunk),
            Err(error) => {
                chunks.clear();
                self.fail(device, &error);
                return Err(error);
            }
        }
        if offset + chunk_bytes < self.length {
            return Ok(None);
        }
        let keys = |side: fn(&MemoryRegion) -> Key| {
            Arc::new(Keys { chunk_bytes, chunks: chunks.iter().map(side).collect() })
        };
        let keys = KeyPair { local: keys(|chunk| chunk.local), remote: keys(|chunk| chunk.remote) };
        Ok(Some(registration.keys.get_or_init(|| keys).clone()))
    }

    /// Returns false if it is queued for background registration already.
    pub fn mark_queued(&self, device: &Device) -> bool {
        !self.devices[device.index].is_queued.swap(true, Ordering::SeqCst)
    }

    /// Remembers why it is not registered. After [`RETRY_AFTER`] it can be queued again.
    pub fn fail(&self, device: &Device, error: &Error) {
        let registration = &self.devices[device.index];
        *registration.failed.lock() = Some((Instant::now(), Error::declined(error)));
        registration.is_queued.store(false, Ordering::SeqCst);
    }

    /// Returns once no NIC can touch the range.
    pub fn release(&self) {
        self.is_released.store(true, Ordering::SeqCst);
        // The regions are dropped under the lock, so a second caller waits for the first.
        self.devices.iter().for_each(|registration| registration.chunks.lock().clear());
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

pub(super) fn locate(start: u64, length: u64, place: Place) -> Location {
    place.gpu().map_or_else(|| Location::of_host_memory(start, length), location_of_gpu)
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
