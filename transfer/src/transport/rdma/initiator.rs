//! The calling end: its queue pairs to one peer.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::backoff::Backoff;
use super::chain::Chain;
use super::fault;
use super::limits::Negotiated;
use super::message::{Accepted, RdmaRequest};
use super::nics::Nics;
use super::ports::SCRATCH_BYTES;
use super::rails::Rails;
use super::remote::{RemoteRegions, ask};
use super::topology::{Network, Rail};
use super::verbs::{Completion, Key, QueuePair, Sge};
use crate::fence::FencingToken;
use crate::transport::Context;
use crate::types::Deadline;
use crate::{Error, ErrorKind, Result};

/// The timeout for connecting in the background.
const BACKGROUND_TIME: Duration = Duration::from_secs(10);

const SHORTEST_SILENCE: Duration = Duration::from_millis(100);
const LONGEST_SILENCE: Duration = Duration::from_secs(1);

/// How long a rail may go without a completion before it counts as dead. The NIC's own verdict can
/// take many seconds, and a call that gives up first would leave the rail in use.
pub(super) fn silence_limit(deadline: &Deadline) -> Duration {
    let (left, stall) = deadline.limits();
    let limit =
        left.map_or(LONGEST_SILENCE, |it| (it / 3).clamp(SHORTEST_SILENCE, LONGEST_SILENCE));
    stall.map_or(limit, |stall| limit.min(stall / 2))
}

pub(super) struct Initiator {
    pub nics: Arc<Nics>,
    pub rails: Mutex<Rails<RailConnection>>,
    /// Rotates the first rail, so that small jobs are spread over all rails.
    pub round_robin: AtomicUsize,
    pub regions: RemoteRegions,
    /// The peer's ports, as it offered them.
    networks: Vec<Network>,
    next_number: AtomicU64,
    half_closed: HalfClosed,
}

/// The numbers of the connections that this end has destroyed, and whose queue pairs at the peer
/// may still exist.
type HalfClosed = Arc<Mutex<Vec<u64>>>;

/// A connected queue pair on one rail.
pub(super) struct RailConnection {
    pub queue_pair: QueuePair,
    pub negotiated: Negotiated,
    /// The token that the peer admitted it under. Fencing that token destroys it.
    pub token: FencingToken,
    /// The local target of the reads that flush writes.
    pub sink: Key,
    /// The peer's scratch page.
    pub scratch: Key,
    /// The rail has worked at some moment since.
    pub made_at: Instant,
    _remote_end: RemoteEnd,
}

/// When dropped, queues the peer's queue pair for [`Initiator::close_remote_ends`].
struct RemoteEnd(u64, HalfClosed);

impl Drop for RemoteEnd {
    fn drop(&mut self) {
        self.1.lock().push(self.0);
    }
}

impl Initiator {
    pub fn new(nics: Arc<Nics>, rails: Vec<Rail>, networks: Vec<Network>) -> Arc<Self> {
        Arc::new(Self {
            nics,
            rails: Mutex::new(Rails::new(rails)),
            round_robin: AtomicUsize::new(fastrand::usize(..)),
            regions: RemoteRegions::new(networks.len()),
            networks,
            next_number: AtomicU64::default(),
            half_closed: HalfClosed::default(),
        })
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
        silence_limit: Duration,
        deadline: &Deadline,
    ) -> Result<bool> {
        let made = self
            .close_remote_ends(context, deadline)
            .and_then(|()| self.dial(context, rail, token, silence_limit, deadline));
        match &made {
            Err(error) if error.kind() != ErrorKind::NoTransport => {}
            made => self.note_crossing(rail, made.is_ok()),
        }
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

    /// A port that is down says nothing about the network.
    fn note_crossing(&self, rail: Rail, has_worked: bool) {
        if rail.is_crossed
            && self.networks[rail.remote].gid.is_some()
            && self.nics.ports[rail.local].is_active()
            && self.nics.crossing.note(rail, has_worked, Instant::now())
        {
            tracing::warn!(
                "RDMA ports on different rails do not reach each other, so those on the same rail \
                 are preferred; set KVMESH_RDMA_PAIRING=same-rail if the rails are isolated"
            );
        }
    }

    /// [`Self::connect`] on another thread, since a dead rail takes up to a second to fail.
    pub fn connect_in_background(
        self: &Arc<Self>,
        context: &dyn Context,
        rail: Rail,
        token: FencingToken,
        silence_limit: Duration,
    ) {
        let (initiator, shared) = (self.clone(), context.to_shared());
        let spawned = context.workers().threads.spawn("rail", move || {
            let deadline =
                Deadline::until(Instant::now() + BACKGROUND_TIME, &shared.workers().closed);
            // A job that is left with no connection makes its own, and meets the same error.
            let _ = initiator.connect(&*shared, rail, token, silence_limit, &deadline);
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
        silence_limit: Duration,
        deadline: &Deadline,
    ) -> Result<RailConnection> {
        let port = &self.nics.ports[rail.local];
        let (ready, (sink, _)) = (port.ready()?, port.scratch()?);
        let limits = ready.state.limits;
        let failed = |error| fault::verb(&port.name(), "connect", &error);
        // The size of our queues depends on our own limits alone.
        let ours = Negotiated::between(&limits, &limits)?;
        let queue_pair = QueuePair::initiator(&port.device, port.number, &ours).map_err(failed)?;
        let endpoint = queue_pair.endpoint(&ready.state, &ready.route);
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        let _remote_end = RemoteEnd(number, self.half_closed.clone());
        let request = RdmaRequest::Connect { port: rail.remote as u32, number, token, endpoint };
        let Accepted { endpoint: peer, scratch } = ask(context, &request, deadline)?;
        let negotiated = Negotiated::between(&limits, &peer.limits)?;
        queue_pair.connect(&peer, &negotiated, &ready.route, &self.nics.options).map_err(failed)?;
        let made_at = Instant::now();
        let mut connection =
            RailConnection { queue_pair, negotiated, token, sink, scratch, made_at, _remote_end };

        // Probe with a full packet each way, which also detects a switch whose MTU is smaller than
        // the ports'.
        let length = SCRATCH_BYTES.min(negotiated.mtu_bytes).min(negotiated.message_bytes);
        let mut probe = Chain::default();
        for write in [true, false] {
            probe.push(write, Sge { addr: sink.address, length, lkey: sink.key }, scratch);
        }
        // SAFETY: the scratch page is the NIC's to use, and its port outlives the connection.
        unsafe { connection.queue_pair.post(&probe.requests, &probe.sges) }.map_err(failed)?;
        let (backoff, posted_at) = (Backoff::new(), Instant::now());
        deadline.note_progress();
        loop {
            // Read before polling, so that time in which this thread did not run is no silence.
            let is_overdue = posted_at.elapsed() > silence_limit;
            match connection.queue_pair.poll() {
                None if !is_overdue => backoff.wait(deadline)?,
                Some(Completion::Done) => return Ok(connection),
                _ => break,
            }
        }
        deadline.note_progress();
        // From here a fence looks like a dead rail, so rule that out first.
        context.check_access(None, token, deadline)?;
        Err(Error::declined(format_args!(
            "packets of {length} bytes from {} ({}) do not reach {}; check the route, the \
             switches' MTU and UDP port 4791, or choose ports with KVMESH_RDMA_DEVICES",
            port.name(),
            ready.route.gid.address.to_canonical(),
            peer.gid.to_canonical()
        )))
    }
}
