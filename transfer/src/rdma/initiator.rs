//! The calling end of a link: its connections, and what it knows of the peer's regions.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use kvmesh_wire::RegionId;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::chain::{Chain, Keys};
use super::driver::Host;
use super::fault;
use super::limits::Terms;
use super::message::{Accepted, Ask};
use super::pins::{RETRY_AFTER, SCRATCH_BYTES};
use super::rails::Rails;
use super::stripe::{self, Pace};
use super::topology::{Distance, Rail};
use super::verbs::{Completion, Key, QueuePair, Sge};
use crate::keeper::Ticket;
use crate::link::Link;
use crate::message::Request;
use crate::patience::Patience;
use crate::seam::{Job, Path};
use crate::{Error, ErrorKind, Result, Transport};

/// The most regions of the peer's whose keys are remembered.
const MAX_KNOWN_REGIONS: usize = 65_536;

/// How long a connection that no job waits for may take to make.
const BACKGROUND_TIME: Duration = Duration::from_secs(10);

pub(super) struct Initiator {
    pub host: Arc<Host>,
    pub rails: Mutex<Rails<Connection>>,
    /// Spreads jobs that need few rails over all of them.
    pub turn: AtomicUsize,
    remote_ports: usize,
    regions: DashMap<RegionId, Arc<Remote>>,
    next_number: AtomicU64,
    half_closed: HalfClosed,
}

/// The numbers of connections whose far ends may still exist.
type HalfClosed = Arc<Mutex<Vec<u64>>>;

/// One of the peer's regions.
pub(super) struct Remote {
    id: RegionId,
    /// To each of the peer's ports, as are the keys.
    pub distances: Vec<Distance>,
    keys: Mutex<Vec<Option<Answered>>>,
}

/// Keys or the refusal of them, and when that came.
type Answered = (Result<Arc<Keys>>, Instant);

pub(super) struct Connection {
    pub queue_pair: QueuePair,
    pub terms: Terms,
    /// What the peer admitted it under, and fences it by.
    pub ticket: Ticket,
    /// Where reads go whose bytes do not matter.
    pub sink: Key,
    _far_end: FarEnd,
}

struct FarEnd(u64, HalfClosed);

impl Drop for FarEnd {
    fn drop(&mut self) {
        self.1.lock().push(self.0);
    }
}

fn ask<R: DeserializeOwned>(link: &Link, ask: &Ask, patience: &Patience) -> Result<R> {
    match link.ask(Transport::Rdma, ask, patience) {
        Err(error) if error.kind() == ErrorKind::NoTransport => Err(error.about("at the peer")),
        answer => answer.map(|(answer, _)| answer),
    }
}

impl Remote {
    pub fn keys(&self, link: &Link, port: usize, patience: &Patience) -> Result<Arc<Keys>> {
        // A refusal is remembered too, or each job would ask at every port on its way to tcp.
        if let Some((answer, at)) = &self.keys.lock()[port]
            && (answer.is_ok() || at.elapsed() < RETRY_AFTER)
        {
            return answer.clone();
        }
        let keys = ask(link, &Ask::Keys { port: port as u32, region: self.id }, patience);
        if keys.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::NoTransport) {
            self.keys.lock()[port] = Some((keys.clone(), Instant::now()));
        }
        keys
    }
}

impl Initiator {
    pub fn new(host: Arc<Host>, rails: Vec<Rail>, remote_ports: usize) -> Arc<Self> {
        Arc::new(Self {
            host,
            rails: Mutex::new(Rails::new(rails)),
            turn: AtomicUsize::new(fastrand::usize(..)),
            remote_ports,
            regions: DashMap::new(),
            next_number: AtomicU64::default(),
            half_closed: HalfClosed::default(),
        })
    }

    pub fn region(&self, link: &Link, id: RegionId, patience: &Patience) -> Result<Arc<Remote>> {
        if let Some(known) = self.regions.get(&id) {
            return Ok(known.clone());
        }
        let mut distances: Vec<Distance> = ask(link, &Ask::Distances(id), patience)?;
        distances.resize(self.remote_ports, Distance::Far);
        let remote =
            Arc::new(Remote { id, distances, keys: Mutex::new(vec![None; self.remote_ports]) });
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
    pub fn close_far_ends(&self, link: &Link, patience: &Patience) -> Result<()> {
        // They stay listed until the peer has answered, so that other jobs wait too.
        let numbers = self.half_closed.lock().clone();
        if !numbers.is_empty() {
            ask::<()>(link, &Ask::Close(numbers.clone()), patience)?;
            self.half_closed.lock().retain(|number| !numbers.contains(number));
        }
        Ok(())
    }

    /// Adds an idle connection to `rail`, or drops the rail and returns false. Fails only for what
    /// is not the rail's fault. Follows [`Rails::begin_connecting`].
    pub fn connect(
        &self,
        link: &Link,
        rail: Rail,
        ticket: Ticket,
        wait: &Patience,
    ) -> Result<bool> {
        let made =
            self.close_far_ends(link, wait).and_then(|()| self.dial(link, rail, ticket, wait));
        let (port, mut rails) = (self.host.ports[rail.local].name(), self.rails.lock());
        let (connection, outcome) = match made {
            Ok(connection) => (Some(connection), Ok(true)),
            Err(error) if error.kind() == ErrorKind::NoTransport => {
                if rails.unreachable(rail, Instant::now(), error.clone()) {
                    tracing::warn!(peer = %link.address, port, %error, "an RDMA rail is unusable");
                }
                (None, Ok(false))
            }
            Err(error) => (None, Err(error)),
        };
        if rails.end_connecting(rail, connection) {
            tracing::info!(peer = %link.address, port, "an RDMA rail is back");
        }
        outcome
    }

    /// [`Self::connect`] on another thread, since a dead rail takes up to a second to say so.
    pub fn connect_in_background(self: &Arc<Self>, link: &Link, rail: Rail, ticket: Ticket) {
        let (initiator, shared) =
            (self.clone(), link.this.upgrade().expect("a call holds its link"));
        let spawned = link.core.threads.spawn("rail", move || {
            let patience = Patience::until(Instant::now() + BACKGROUND_TIME, &shared.core.closed);
            // A job that is left with no connection makes its own, and meets the same error.
            let _ = initiator.connect(&shared, rail, ticket, &patience);
        });
        if spawned.is_err() {
            self.rails.lock().end_connecting(rail, None);
        }
    }

    fn dial(&self, link: &Link, rail: Rail, ticket: Ticket, wait: &Patience) -> Result<Connection> {
        let port = &self.host.ports[rail.local];
        let (ready, (sink, _)) = (port.ready()?, port.scratch()?);
        let limits = ready.state.limits;
        let failed = |error| fault::verb(&port.name(), "connect", &error);
        // The size of our queues depends on our own limits alone.
        let ours = Terms::between(&limits, &limits)?;
        let queue_pair = QueuePair::initiator(&port.device, port.number, &ours).map_err(failed)?;
        let endpoint = queue_pair.endpoint(ready.gid.address, ready.state.lid, limits);
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        let _far_end = FarEnd(number, self.half_closed.clone());
        let request = Ask::Connect { port: rail.remote as u32, number, ticket, endpoint };
        let Accepted { endpoint: peer, scratch } = ask(link, &request, wait)?;
        let terms = Terms::between(&limits, &peer.limits)?;
        queue_pair
            .connect(&peer, &terms, ready.route_from, self.host.traffic_class)
            .map_err(failed)?;
        let mut connection = Connection { queue_pair, terms, ticket, sink, _far_end };

        // A full packet each way also finds a switch whose MTU is smaller than the ports'.
        let length = SCRATCH_BYTES.min(terms.mtu_bytes).min(terms.message_bytes);
        let mut probe = Chain::default();
        for write in [true, false] {
            probe.push(write, Sge { addr: sink.address, length, lkey: sink.key }, scratch);
        }
        // SAFETY: the scratch page is the NIC's to use, and its port outlives the connection.
        unsafe { connection.queue_pair.post(&probe.requests, &probe.sges) }.map_err(failed)?;
        let pace = Pace::new();
        loop {
            match connection.queue_pair.poll() {
                None => pace.wait(wait)?,
                Some(Completion::Done) => return Ok(connection),
                Some(_) => break,
            }
        }
        // A fence looks like a dead rail from here.
        link.request::<()>(&Request::Check(None, ticket), wait)?;
        Err(Error::declined(format_args!(
            "packets of {length} bytes from {} ({}) do not reach {}; check the route, the \
             switches' MTU and UDP port 4791, or choose ports with KVMESH_RDMA_DEVICES",
            port.name(),
            ready.gid.address.to_canonical(),
            peer.gid.to_canonical()
        )))
    }
}

impl Path for Arc<Initiator> {
    fn warm(&self, link: &Link, job: &Job) -> Result<()> {
        stripe::warm(self, link, job)
    }

    unsafe fn carry(&self, link: &Link, job: &Job) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { stripe::carry(self, link, job) }
    }
}
