//! The listening end. It creates queue pairs and hands out keys; the NIC moves the bytes.

use std::collections::HashMap;
use std::sync::Arc;

use kvmesh_wire::{RegionId, codec};
use parking_lot::Mutex;

use super::fault;
use super::limits::Negotiated;
use super::message::{Accepted, KeysIfReady, MAX_ASKED_REGIONS, RdmaRequest};
use super::nics::Nics;
use super::ports::Port;
use super::registration::RegisteredRange;
use super::verbs::{Endpoint, QueuePair};
use crate::fence::{Access, AccessRequest, Admission, FencingToken, Refusal};
use crate::transport::{Caller, Reply, Service};
use crate::types::Deadline;

/// The most queue pairs that one caller may hold.
const MAX_CONNECTIONS: usize = 1024;

pub(super) struct Target {
    nics: Arc<Nics>,
    caller: Caller,
    connections: HashMap<u64, Served>,
}

/// A queue pair that a fence can destroy. That needs no help from the caller, so it works on a
/// paused writer too.
struct ServedQueuePair(Mutex<Option<QueuePair>>);

impl Access for ServedQueuePair {
    fn abort(&self) -> bool {
        // Assigning destroys it under the lock, so a concurrent call cannot return too early.
        *self.0.lock() = None;
        true
    }
}

struct Served {
    queue_pair: Arc<ServedQueuePair>,
    _admission: Admission,
}

impl Drop for Served {
    /// The queue pair must be gone before the region table forgets it.
    fn drop(&mut self) {
        self.queue_pair.abort();
    }
}

impl Target {
    pub fn new(nics: Arc<Nics>, caller: Caller) -> Self {
        Self { nics, caller, connections: HashMap::new() }
    }

    fn port(&self, index: u32) -> Result<&Port, Refusal> {
        let missing = || Refusal::Invalid(format!("RDMA port {index} was never offered"));
        self.nics.ports.get(index as usize).ok_or_else(missing)
    }

    fn region(&self, id: RegionId) -> Result<Arc<RegisteredRange>, Refusal> {
        self.nics.registry.read().regions.get(&id).cloned().ok_or(Refusal::Gone)
    }

    fn keys_if_ready(&self, id: RegionId, port: usize) -> KeysIfReady {
        let keys = self.nics.keys_if_ready(&self.region(id)?, port);
        self.caller.regions.entry(id)?;
        Ok(keys?.map(|keys| (*keys.remote).clone()))
    }

    fn accept(
        &self,
        port: &Port,
        token: FencingToken,
        peer: &Endpoint,
    ) -> Result<(Served, Accepted), Refusal> {
        let request = AccessRequest { caller: self.caller.incarnation, region: None, token };
        self.caller.regions.check(&request)?;
        if self.connections.len() >= MAX_CONNECTIONS {
            return Err(Refusal::Declined(format!(
                "a connection may have {MAX_CONNECTIONS} queue pairs"
            )));
        }
        let (ready, (_, scratch)) = (port.ready()?, port.scratch()?);
        let negotiated = Negotiated::between(&peer.limits, &ready.state.limits)?;
        let failed = |error| fault::verb(&port.name(), "accept a connection", &error);
        let queue_pair = QueuePair::target(&port.device, port.number).map_err(failed)?;
        let endpoint = queue_pair.endpoint(&ready.state, &ready.route);
        queue_pair.connect(peer, &negotiated, &ready.route, &self.nics.options).map_err(failed)?;
        // The caller learns its number only after this, so it cannot write before it is admitted.
        let queue_pair = Arc::new(ServedQueuePair(Mutex::new(Some(queue_pair))));
        let _admission = self.caller.regions.admit(request, queue_pair.clone())?;
        Ok((Served { queue_pair, _admission }, Accepted { endpoint, scratch }))
    }
}

impl Service for Target {
    fn answer(&mut self, request: &[u8]) -> Result<Reply, Refusal> {
        match codec::decode(request)? {
            RdmaRequest::Connect { port, number, token, endpoint } => {
                let (served, accepted) = self.accept(self.port(port)?, token, &endpoint)?;
                self.connections.insert(number, served);
                Ok(Reply::of(&accepted))
            }
            RdmaRequest::Close(numbers) => {
                numbers.iter().for_each(|number| drop(self.connections.remove(number)));
                Ok(Reply::of(&()))
            }
            RdmaRequest::Distances(region) => Ok(Reply::of(&self.region(region)?.distances)),
            RdmaRequest::Keys { port, region } => {
                let (range, device) = (self.region(region)?, &self.port(port)?.device);
                self.nics.check_allowed(&range, port as usize)?;
                let keys = range.keys(device, &Deadline::default());
                self.caller.regions.entry(region)?;
                Ok(Reply::of(&keys?.remote))
            }
            RdmaRequest::KeysIfReady { port, regions } => {
                self.port(port)?;
                let asked = regions.into_iter().take(MAX_ASKED_REGIONS);
                Ok(Reply::of(
                    &asked.map(|it| self.keys_if_ready(it, port as usize)).collect::<Vec<_>>(),
                ))
            }
        }
    }
}
