//! The state that all of an engine's RDMA connections share.

use parking_lot::{Mutex, RwLock};

use super::bounce::BounceBuffer;
use super::ports::Port;
use super::registration::Registry;
use super::topology::Network;
use crate::Result;
use crate::types::Place;

const MAX_IDLE_BOUNCES: usize = 32;

pub(super) struct Nics {
    pub ports: Vec<Port>,
    pub traffic_class: u8,
    pub registry: RwLock<Registry>,
    bounces: Mutex<Vec<BounceBuffer>>,
}

impl Nics {
    pub fn new(ports: Vec<Port>, traffic_class: u8) -> Self {
        Self { ports, traffic_class, registry: RwLock::default(), bounces: Mutex::default() }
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

    pub fn free_bounces(&self) {
        self.bounces.lock().clear();
    }

    pub fn networks(&self) -> Vec<Network> {
        self.ports.iter().map(Port::network).collect()
    }
}
