//! This engine's side of every connection.

use std::sync::Arc;

use kvmesh_wire::ForkGuard;
use kvmesh_wire::handshake::Greeter;
use parking_lot::Mutex;

use super::notice::Notices;
use crate::fence::RegionTable;
use crate::transport::{Driver, ServedBytes, Started, Workers};
use crate::types::{Deadline, check_not_forked};
use crate::{Result, Transport, Transports};

/// The state that an engine's server, peers and regions share.
pub(crate) struct LocalEngine {
    pub greeter: Greeter,
    /// The transports that the configuration allows.
    pub transports: Transports,
    /// Every transport in order of preference, with its driver or the reason that it has none.
    pub drivers: Vec<(Transport, Started)>,
    /// Those that the cluster does not let it offer.
    pub forbidden: Mutex<Vec<Transport>>,
    pub regions: Arc<RegionTable>,
    pub served: Arc<ServedBytes>,
    pub notices: Notices,
    pub workers: Workers,
    pub fork: ForkGuard,
}

impl LocalEngine {
    pub fn running_drivers(&self) -> impl Iterator<Item = &dyn Driver> {
        self.drivers.iter().filter_map(|(_, driver)| driver.as_deref().ok())
    }

    pub fn is_forbidden(&self, transport: Transport) -> bool {
        self.forbidden.lock().contains(&transport)
    }

    pub fn check_open(&self) -> Result<()> {
        check_not_forked(self.fork)?;
        Deadline::while_open(&self.workers.closed).check()
    }
}
