//! The listening end of a link. It sets connections up and hands out keys; the NIC does the rest.

use std::collections::HashMap;
use std::sync::Arc;

use kvmesh_wire::{RegionId, codec};
use parking_lot::Mutex;

use super::driver::Host;
use super::fault;
use super::limits::Terms;
use super::message::{Accepted, Ask};
use super::pins::Pinned;
use super::ports::Port;
use super::verbs::{Endpoint, QueuePair};
use crate::keeper::{Access, Admission, Claim, Ticket};
use crate::message::Refusal;
use crate::patience::Patience;
use crate::seam::{Answer, Caller, Service};

/// The most queue pairs that one caller may hold.
const MAX_CONNECTIONS: usize = 1024;

pub(super) struct Target {
    host: Arc<Host>,
    caller: Caller,
    connections: HashMap<u64, Served>,
}

/// A queue pair that the keeper can destroy. That needs nothing of the caller, so it fences a
/// paused writer too.
struct Fence(Mutex<Option<QueuePair>>);

impl Access for Fence {
    fn cut(&self) -> bool {
        // Assigning destroys it under the lock, so a concurrent cut does not report too early.
        *self.0.lock() = None;
        true
    }
}

struct Served {
    fence: Arc<Fence>,
    _admission: Admission,
}

impl Drop for Served {
    /// The queue pair must be gone before the keeper forgets it.
    fn drop(&mut self) {
        self.fence.cut();
    }
}

impl Target {
    pub fn new(host: Arc<Host>, caller: Caller) -> Self {
        Self { host, caller, connections: HashMap::new() }
    }

    fn port(&self, index: u32) -> Result<&Port, Refusal> {
        let missing = || Refusal::Invalid(format!("RDMA port {index} was never offered"));
        self.host.ports.get(index as usize).ok_or_else(missing)
    }

    fn region(&self, id: RegionId) -> Result<Arc<Pinned>, Refusal> {
        self.host.table.read().regions.get(&id).cloned().ok_or(Refusal::Gone)
    }

    fn accept(
        &self,
        port: &Port,
        ticket: Ticket,
        peer: &Endpoint,
    ) -> Result<(Served, Accepted), Refusal> {
        let claim = Claim { caller: self.caller.incarnation, region: None, ticket };
        self.caller.keeper.check(&claim)?;
        if self.connections.len() >= MAX_CONNECTIONS {
            return Err(Refusal::Declined(format!(
                "a link may have {MAX_CONNECTIONS} queue pairs"
            )));
        }
        let (ready, (_, scratch)) = (port.ready()?, port.scratch()?);
        let terms = Terms::between(&peer.limits, &ready.state.limits)?;
        let failed = |error| fault::verb(&port.name(), "accept a connection", &error);
        let queue_pair = QueuePair::target(&port.device, port.number).map_err(failed)?;
        let endpoint = queue_pair.endpoint(ready.gid.address, ready.state.lid, ready.state.limits);
        queue_pair
            .connect(peer, &terms, ready.route_from, self.host.traffic_class)
            .map_err(failed)?;
        // The caller learns its number only after this, so it cannot write before it is admitted.
        let fence = Arc::new(Fence(Mutex::new(Some(queue_pair))));
        let _admission = self.caller.keeper.admit(claim, fence.clone())?;
        Ok((Served { fence, _admission }, Accepted { endpoint, scratch }))
    }
}

impl Service for Target {
    fn answer(&mut self, request: &[u8]) -> Result<Answer, Refusal> {
        match codec::decode(request)? {
            Ask::Connect { port, number, ticket, endpoint } => {
                let (served, accepted) = self.accept(self.port(port)?, ticket, &endpoint)?;
                self.connections.insert(number, served);
                Ok(Answer::of(&accepted))
            }
            Ask::Close(numbers) => {
                numbers.iter().for_each(|number| drop(self.connections.remove(number)));
                Ok(Answer::of(&()))
            }
            Ask::Distances(region) => Ok(Answer::of(&self.region(region)?.distances)),
            Ask::Keys { port, region } => {
                let keys =
                    self.region(region)?.keys(&self.port(port)?.device, &Patience::default());
                self.caller.keeper.entry(region)?;
                Ok(Answer::of(&keys?.remote))
            }
        }
    }
}
