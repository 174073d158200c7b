//! The state that all of an engine's RDMA connections share.

use std::sync::Arc;
use std::thread;

use parking_lot::{Mutex, RwLock};

use super::bounce::BounceBuffer;
use super::crossing::Crossing;
use super::gpudirect::DirectAccess;
use super::options::{GpuDirect, Options};
use super::ports::Port;
use super::registrar::Registrar;
use super::registration::{KeyPair, RegisteredRange, Registry};
use super::topology::{Location, Network};
use super::verbs::Permission;
use crate::types::{Deadline, Place};
use crate::{Error, Result};

const MAX_IDLE_BOUNCES: usize = 32;

/// Finds memory from its start, length and place. Tests put it in a described machine.
pub(super) type Locate = Box<dyn Fn(u64, u64, Place) -> Location + Send + Sync>;

pub(super) struct Nics {
    pub ports: Vec<Port>,
    pub options: Options,
    pub registry: RwLock<Registry>,
    pub crossing: Crossing,
    pub direct: DirectAccess,
    locate: Locate,
    registrar: Registrar,
    bounces: Mutex<Vec<BounceBuffer>>,
}

impl Nics {
    pub fn new(ports: Vec<Port>, options: Options, locate: Locate) -> Self {
        Self {
            ports,
            crossing: Crossing::new(options.pairing),
            options,
            registry: RwLock::default(),
            direct: DirectAccess::default(),
            locate,
            registrar: Registrar::new(),
            bounces: Mutex::default(),
        }
    }

    /// # Safety
    /// As for [`RegisteredRange::new`].
    pub unsafe fn new_range(
        &self,
        start: u64,
        length: u64,
        place: Place,
        access: Permission,
    ) -> Arc<RegisteredRange> {
        let location = (self.locate)(start, length, place);
        // SAFETY: guaranteed by the caller.
        Arc::new(unsafe {
            RegisteredRange::new(&self.ports, start, length, place, &location, access)
        })
    }

    /// Declines if the settings keep `port` away from the range's memory.
    pub fn check_allowed(&self, range: &RegisteredRange, port: usize) -> Result<()> {
        let (level, Some(gpu)) = (self.options.gpudirect, range.place.gpu()) else { return Ok(()) };
        if level.allows(range.distances[port], range.least_distance) {
            return Ok(());
        }
        Err(Error::declined(match level {
            GpuDirect::Off => "KVMESH_RDMA_GPUDIRECT is off".to_owned(),
            _ => format!(
                "{} is too far from GPU {gpu} for GPUDirect; KVMESH_RDMA_GPUDIRECT=any allows it",
                self.ports[port].name()
            ),
        }))
    }

    /// The range's keys on `port`. If it has none yet, it is being registered in the background.
    pub fn keys_if_ready(
        &self,
        range: &Arc<RegisteredRange>,
        port: usize,
    ) -> Result<Option<KeyPair>> {
        self.check_allowed(range, port)?;
        let device = &self.ports[port].device;
        let keys = range.keys_now(device)?;
        if keys.is_none() {
            self.registrar.request(range, device);
        }
        Ok(keys)
    }

    /// Registers the range with its nearest ports, all at once. A failure is logged, since other
    /// ports or transports may serve.
    pub fn register_nearest(&self, range: &RegisteredRange) {
        let is_nearest = |&port: &usize| {
            range.distances[port] == range.least_distance
                && self.ports[port].is_active()
                && self.check_allowed(range, port).is_ok()
        };
        let register = |port: usize| range.keys(&self.ports[port].device, &Deadline::default());
        let nearest: Vec<_> = (0..self.ports.len()).filter(is_nearest).collect();
        let failure = thread::scope(|scope| {
            for &port in nearest.iter().skip(1) {
                // This thread goes through them all, and does the work where none could be started.
                let builder = thread::Builder::new().name("kvmesh-register".into());
                let _ = builder.spawn_scoped(scope, move || register(port));
            }
            nearest.iter().find_map(|&port| register(port).err())
        });
        if let Some(error) = failure {
            tracing::warn!("RDMA: {error}");
        }
    }

    pub fn borrow_bounce(&self, place: Place) -> Result<BounceBuffer> {
        let mut idle = self.bounces.lock();
        let found = idle.iter().rposition(|it| it.place == place).map(|at| idle.swap_remove(at));
        drop(idle);
        found.map_or_else(|| BounceBuffer::new(&self.ports, place), Ok)
    }

    pub fn return_bounce(&self, bounce: BounceBuffer) {
        let mut idle = self.bounces.lock();
        if idle.len() < MAX_IDLE_BOUNCES {
            idle.push(bounce);
        }
    }

    pub fn close(&self) {
        self.registrar.close();
        self.bounces.lock().clear();
    }

    pub fn networks(&self) -> Vec<Network> {
        self.ports.iter().map(Port::network).collect()
    }
}
