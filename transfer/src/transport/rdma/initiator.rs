//! The calling end: its queue pairs to one peer, and its cache of that peer's keys.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use kvmesh_wire::RegionId;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::backoff::Backoff;
use super::chain::{Chain, Keys};
use super::fault;
use super::limits::Negotiated;
use super::message::{Accepted, RdmaRequest};
use super::nics::Nics;
use super::ports::SCRATCH_BYTES;
use super::rails::Rails;
use super::registration::RETRY_AFTER;
use super::topology::{Distance, Rail};
use super::verbs::{Completion, Key, QueuePair, Sge};
use crate::fence::FencingToken;
use crate::transport::Context;
use crate::types::Deadline;
use crate::{Error, ErrorKind, Result, Transport};

/// The most regions of the peer's whose keys are remembered.
const MAX_KNOWN_REGIONS: usize = 65_536;

/// The timeout for connecting in the background.
const BACKGROUND_TIME: Duration = Duration::from_secs(10);

pub(super) struct Initiator {
    pub nics: Arc<Nics>,
    pub rails: Mutex<Rails<RailConnection>>,
    /// Rotates the first rail, so that small jobs are spread over all rails.
    pub round_robin: AtomicUsize,
    remote_ports: usize,
    regions: DashMap<RegionId, Arc<RemoteRegion>>,
    next_number: AtomicU64,
    half_closed: HalfClosed,
}

/// The numbers of the connections that this end has destroyed, and whose queue pairs at the peer
/// may still exist.
type HalfClosed = Arc<Mutex<Vec<u64>>>;

/// One of the peer's regions.
pub(super) struct RemoteRegion {
    id: RegionId,
    /// From the region to each of the peer's ports. `keys` is indexed by port too.
    pub distances: Vec<Distance>,
    keys: Mutex<Vec<Option<CachedKeys>>>,
}

/// The peer's reply to a request for keys, and when it came.
type CachedKeys = (Result<Arc<Keys>>, Instant);

/// A connected queue pair on one rail.
pub(super) struct RailConnection {
    pub queue_pair: QueuePair,
    pub negotiated: Negotiated,
    /// The token that the peer admitted it under. Fencing that token destroys it.
    pub token: FencingToken,
    /// The local target of the reads that flush writes.
    pub sink: Key,
    _remote_end: RemoteEnd,
}

/// When dropped, queues the peer's queue pair for [`Initiator::close_remote_ends`].
struct RemoteEnd(u64, HalfClosed);

impl Drop for RemoteEnd {
    fn drop(&mut self) {
        self.1.lock().push(self.0);
    }
}

fn ask<R: DeserializeOwned>(
    context: &dyn Context,
    request: &RdmaRequest,
    deadline: &Deadline,
) -> Result<R> {
    match context.call(Transport::Rdma, request, deadline) {
        Err(error) if error.kind() == ErrorKind::NoTransport => Err(error.about("at the peer")),
        answer => answer.map(|(answer, _)| answer),
    }
}

impl RemoteRegion {
    pub fn keys(
        &self,
        context: &dyn Context,
        port: usize,
        deadline: &Deadline,
    ) -> Result<Arc<Keys>> {
        // Refusals are cached too, or each job would ask every port before falling back to tcp.
        if let Some((answer, at)) = &self.keys.lock()[port]
            && (answer.is_ok() || at.elapsed() < RETRY_AFTER)
        {
            return answer.clone();
        }
        let keys =
            ask(context, &RdmaRequest::Keys { port: port as u32, region: self.id }, deadline);
        if keys.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::NoTransport) {
            self.keys.lock()[port] = Some((keys.clone(), Instant::now()));
        }
        keys
    }
}

impl Initiator {
    pub fn new(nics: Arc<Nics>, rails: Vec<Rail>, remote_ports: usize) -> Arc<Self> {
        Arc::new(Self {
            nics,
            rails: Mutex::new(Rails::new(rails)),
            round_robin: AtomicUsize::new(fastrand::usize(..)),
            remote_ports,
            regions: DashMap::new(),
            next_number: AtomicU64::default(),
            half_closed: HalfClosed::default(),
        })
    }

    pub fn region(
        &self,
        context: &dyn Context,
        id: RegionId,
        deadline: &Deadline,
    ) -> Result<Arc<RemoteRegion>> {
        if let Some(known) = self.regions.get(&id) {
            return Ok(known.clone());
        }
        let mut distances: Vec<Distance> = ask(context, &RdmaRequest::Distances(id), deadline)?;
        distances.resize(self.remote_ports, Distance::Far);
        let remote = Arc::new(RemoteRegion {
            id,
            distances,
            keys: Mutex::new(vec![None; self.remote_ports]),
        });
        if self.regions.len() >= MAX_KNOWN_REGIONS {
            self.regions.clear();
        }
        self.regions.insert(id, remote.clone());
        Ok(remote)
    }

    pub fn forget(&self, region: RegionId) {
        self.regions.remove(&region);
    }

    /// Returns once nothing can land through any connection that this end has destroyed.
    pub fn close_remote_ends(&self, context: &dyn Context, deadline: &Deadline) -> Result<()> {
        // They stay listed until the peer has answered, so that other jobs wait too.
        let numbers = self.half_closed.lock().clone();
        if !numbers.is_empty() {
            ask::<()>(context, &RdmaRequest::Close(numbers.clone()), deadline)?;
            self.half_closed.lock().retain(|number| !numbers.contains(number));
        }
        Ok(())
    }

    /// Adds an idle connection to `rail`. If the rail is at fault, it is marked as down and the
    /// result is false; other failures are errors. Call it after [`Rails::begin_connecting`].
    pub fn connect(
        &self,
        context: &dyn Context,
        rail: Rail,
        token: FencingToken,
        deadline: &Deadline,
    ) -> Result<bool> {
        let made = self
            .close_remote_ends(context, deadline)
            .and_then(|()| self.dial(context, rail, token, deadline));
        let (port, mut rails) = (self.nics.ports[rail.local].name(), self.rails.lock());
        let (connection, outcome) = match made {
            Ok(connection) => (Some(connection), Ok(true)),
            Err(error) if error.kind() == ErrorKind::NoTransport => {
                if rails.unreachable(rail, Instant::now(), error.clone()) {
                    tracing::warn!(peer = %context.address(), port, %error, "an RDMA rail is unusable");
                }
                (None, Ok(false))
            }
            Err(error) => (None, Err(error)),
        };
        if rails.end_connecting(rail, connection) {
            tracing::info!(peer = %context.address(), port, "an RDMA rail is back");
        }
        outcome
    }

    /// [`Self::connect`] on another thread, since a dead rail takes up to a second to fail.
    pub fn connect_in_background(
        self: &Arc<Self>,
        context: &dyn Context,
        rail: Rail,
        token: FencingToken,
    ) {
        let (initiator, shared) = (self.clone(), context.to_shared());
        let spawned = context.workers().threads.spawn("rail", move || {
            let deadline =
                Deadline::until(Instant::now() + BACKGROUND_TIME, &shared.workers().closed);
            // A job that is left with no connection makes its own, and meets the same error.
            let _ = initiator.connect(&*shared, rail, token, &deadline);
        });
        if spawned.is_err() {
            self.rails.lock().end_connecting(rail, None);
        }
    }

    fn dial(
        &self,
        context: &dyn Context,
        rail: Rail,
        token: FencingToken,
        deadline: &Deadline,
    ) -> Result<RailConnection> {
        let port = &self.nics.ports[rail.local];
        let (ready, (sink, _)) = (port.ready()?, port.scratch()?);
        let limits = ready.state.limits;
        let failed = |error| fault::verb(&port.name(), "connect", &error);
        // The size of our queues depends on our own limits alone.
        let ours = Negotiated::between(&limits, &limits)?;
        let queue_pair = QueuePair::initiator(&port.device, port.number, &ours).map_err(failed)?;
        let endpoint = queue_pair.endpoint(ready.gid.address, ready.state.lid, limits);
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        let _remote_end = RemoteEnd(number, self.half_closed.clone());
        let request = RdmaRequest::Connect { port: rail.remote as u32, number, token, endpoint };
        let Accepted { endpoint: peer, scratch } = ask(context, &request, deadline)?;
        let negotiated = Negotiated::between(&limits, &peer.limits)?;
        queue_pair
            .connect(&peer, &negotiated, ready.route_from, self.nics.traffic_class)
            .map_err(failed)?;
        let mut connection = RailConnection { queue_pair, negotiated, token, sink, _remote_end };

        // Probe with a full packet each way, which also detects a switch whose MTU is smaller than
        // the ports'.
        let length = SCRATCH_BYTES.min(negotiated.mtu_bytes).min(negotiated.message_bytes);
        let mut probe = Chain::default();
        for write in [true, false] {
            probe.push(write, Sge { addr: sink.address, length, lkey: sink.key }, scratch);
        }
        // SAFETY: the scratch page is the NIC's to use, and its port outlives the connection.
        unsafe { connection.queue_pair.post(&probe.requests, &probe.sges) }.map_err(failed)?;
        let backoff = Backoff::new();
        loop {
            match connection.queue_pair.poll() {
                None => backoff.wait(deadline)?,
                Some(Completion::Done) => return Ok(connection),
                Some(_) => break,
            }
        }
        // From here a fence looks like a dead rail, so rule that out first.
        context.check_access(None, token, deadline)?;
        Err(Error::declined(format_args!(
            "packets of {length} bytes from {} ({}) do not reach {}; check the route, the \
             switches' MTU and UDP port 4791, or choose ports with KVMESH_RDMA_DEVICES",
            port.name(),
            ready.gid.address.to_canonical(),
            peer.gid.to_canonical()
        )))
    }
}
