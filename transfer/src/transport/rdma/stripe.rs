//! Striping one job over the rails.
//!
//! The job checks out a queue pair on each rail, and polls them on the calling thread. No other job
//! uses them meanwhile, so it can cancel at any moment by destroying them.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::backoff::Backoff;
use super::bounce::{BounceBuffer, SLOTS};
use super::chain::{CHAIN_BYTES, Chain, Keys, Slice};
use super::initiator::{Initiator, RailConnection, RemoteRegion};
use super::rails::Demand;
use super::registration::RegisteredRange;
use super::topology::{Distance, Rail};
use super::verbs::Completion;
use crate::ErrorKind::{Fenced, NoTransport, Revoked, Stale};
use crate::transport::{Context, Job};
use crate::types::{Direction, Place};
use crate::{Error, Result, Transport, gpu};

/// How often a job looks for further rails.
const ACQUIRE_INTERVAL: Duration = Duration::from_millis(2);

/// How long a job keeps trying rails that turn out to be dead, if it has a transport to fall back
/// on.
const SEARCH_TIME: Duration = Duration::from_secs(2);

/// A job excludes a rail after this many broken connections with no progress in between.
const MAX_BREAKS: usize = 3;

/// Gets the keys and one connection that a job like this one would use.
pub(super) fn warm(initiator: &Arc<Initiator>, context: &dyn Context, job: &Job) -> Result<()> {
    let mut stripe = StripedJob::new(initiator, context, job, Vec::new(), VecDeque::new())?;
    let backoff = Backoff::new();
    while stripe.active.is_empty() {
        stripe.acquire_rails()?;
        backoff.wait(job.deadline)?;
    }
    Ok(())
}

/// # Safety
/// As for [`Channel::transfer`](crate::transport::Channel::transfer).
pub(super) unsafe fn transfer(
    initiator: &Arc<Initiator>,
    context: &dyn Context,
    job: &Job,
) -> Result<()> {
    let write = job.direction == Direction::Write;
    if write {
        // Late packets of an abandoned write must not land on top of this one.
        initiator.close_remote_ends(context, job.deadline)?;
    }
    let (buffers, direct, staged) = sort(initiator, job);
    for (buffers, todo) in [(buffers, direct), (Vec::new(), staged)] {
        if todo.is_empty() {
            continue;
        }
        let mut stripe = StripedJob::new(initiator, context, job, buffers, todo)?;
        // SAFETY: guaranteed by the caller, and dropping the stripe ends all that it posted.
        let outcome = unsafe { stripe.run() };
        let may_still_land = write && stripe.may_still_land();
        drop(stripe);
        match outcome {
            Ok(()) => {}
            // The peer is reachable, so have it destroy its queue pairs. Otherwise late packets
            // could overwrite what the next transport writes.
            Err(error)
                if may_still_land
                    && matches!(error.kind(), NoTransport | Stale | Fenced | Revoked) =>
            {
                initiator
                    .close_remote_ends(context, job.deadline)
                    .map_err(|it| it.landing_if(true))?;
                return Err(error);
            }
            Err(error) => return Err(error.landing_if(may_still_land)),
        }
    }
    match job.place {
        Place::Gpu(device) if !write => gpu::flush_remote_writes(device),
        _ => Ok(()),
    }
}

/// Returns the registered ranges that the job uses, its slices within those, and its slices that
/// need a bounce buffer.
fn sort(
    initiator: &Initiator,
    job: &Job,
) -> (Vec<Arc<RegisteredRange>>, VecDeque<Slice>, VecDeque<Slice>) {
    let registry = initiator.nics.registry.read();
    let (mut buffers, mut indices) = (Vec::<Arc<RegisteredRange>>::new(), HashMap::new());
    let (mut direct, mut staged, mut buffer) = (VecDeque::new(), VecDeque::new(), 0);
    for piece in job.span().iter() {
        let (address, offset, length) = (piece.local, piece.remote, piece.length as usize);
        if !buffers.get(buffer).is_some_and(|last| last.holds(address, piece.length)) {
            let Some(found) = registry.find(address, piece.length) else {
                staged.push_back(Slice { buffer: 0, address, offset, length });
                continue;
            };
            buffer = *indices.entry(Arc::as_ptr(found)).or_insert_with(|| {
                buffers.push(found.clone());
                buffers.len() - 1
            });
        }
        direct.push_back(Slice { buffer, address, offset, length });
    }
    (buffers, direct, staged)
}

struct StripedJob<'a> {
    initiator: &'a Arc<Initiator>,
    context: &'a dyn Context,
    job: &'a Job<'a>,
    remote: Arc<RemoteRegion>,
    /// The registered ranges that hold the slices. Empty if they go through the bounce buffer.
    buffers: Vec<Arc<RegisteredRange>>,
    distances: Arc<[Distance]>,
    todo: VecDeque<Slice>,
    active: Vec<ActiveRail>,
    bounce: Option<BounceBuffer>,
    free_slots: Vec<usize>,
    began: Instant,
    /// When the search for a working rail began.
    searching: Instant,
    /// The rail of each connection that has broken since a chain last completed.
    breaks: Vec<Rail>,
    /// Sorted, so that every job reports the same reason and it is logged only once.
    excluded: BTreeMap<Excluded, Error>,
    /// Whether the peer may still have the queue pair of a broken connection.
    remote_end_open: bool,
}

/// A port or rail that this job will not use.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Excluded {
    LocalPort(usize),
    RemotePort(usize),
    Rail(Rail),
}

/// A rail with the connection that this job has checked out on it.
struct ActiveRail {
    rail: Rail,
    connection: RailConnection,
    keys: RailKeys,
    /// The slices of each posted chain, and its slot in the bounce buffer.
    in_flight: VecDeque<(Vec<Slice>, Option<usize>)>,
}

/// The keys with which a rail reaches the job's memory.
struct RailKeys {
    remote: Arc<Keys>,
    /// Of each buffer, or of the bounce buffer if `staged`.
    local: Vec<Arc<Keys>>,
    staged: bool,
}

impl<'a> StripedJob<'a> {
    fn new(
        initiator: &'a Arc<Initiator>,
        context: &'a dyn Context,
        job: &'a Job<'a>,
        buffers: Vec<Arc<RegisteredRange>>,
        todo: VecDeque<Slice>,
    ) -> Result<Self> {
        let remote = initiator.region(context, job.region.id, job.deadline)?;
        let (distances, bounce) = match buffers.first() {
            Some(first) => (first.distances.clone(), None),
            None => {
                let bounce = initiator.nics.borrow_bounce(job.place)?;
                (bounce.distances.clone(), Some(bounce))
            }
        };
        let began = Instant::now();
        Ok(Self {
            initiator,
            context,
            job,
            remote,
            buffers,
            distances,
            todo,
            active: Vec::new(),
            bounce,
            free_slots: (0..SLOTS).collect(),
            began,
            searching: began,
            breaks: Vec::new(),
            excluded: BTreeMap::new(),
            remote_end_open: false,
        })
    }

    /// # Safety
    /// The slices' local memory is valid for the job's direction until `self` is dropped.
    unsafe fn run(&mut self) -> Result<()> {
        let (mut backoff, mut acquired) = (Backoff::new(), self.began);
        while !self.todo.is_empty() || self.is_busy() {
            if self.active.is_empty()
                || !self.todo.is_empty() && acquired.elapsed() > ACQUIRE_INTERVAL
            {
                self.acquire_rails()?;
                acquired = Instant::now();
            }
            self.job.deadline.check()?;
            let mut moved = false;
            for at in (0..self.active.len()).rev() {
                // SAFETY: guaranteed by the caller.
                match unsafe { self.step(at) }? {
                    Ok(stepped) => moved |= stepped,
                    Err(ending) => self.recover(at, ending)?,
                }
            }
            if moved {
                backoff = Backoff::new();
            } else {
                backoff.wait(self.job.deadline)?;
            }
        }
        Ok(())
    }

    /// Completes at most one chain on a rail and posts at most one, so that rails take turns and a
    /// faster one gets more. Returns whether it did either, or how the connection broke.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn step(&mut self, at: usize) -> Result<Result<bool, Completion>> {
        let (active, direction) = (&mut self.active[at], self.job.direction);
        let write = direction == Direction::Write;
        let ended =
            if active.in_flight.is_empty() { None } else { active.connection.queue_pair.poll() };
        if let Some(ending) = ended.filter(|ending| *ending != Completion::Done) {
            return Ok(Err(ending));
        }
        if let Some((slices, slot)) = ended.and_then(|_| active.in_flight.pop_front()) {
            if let Some((bounce, slot)) = self.bounce.as_ref().zip(slot).filter(|_| !write) {
                // SAFETY: guaranteed by the caller, and the chain has ended.
                unsafe { bounce.copy(slot, &slices, direction) }?;
            }
            self.free_slots.extend(slot);
            self.breaks.clear();
            self.job.deadline.note_moved(slices.iter().map(|slice| slice.length).sum());
        }

        let (RailConnection { queue_pair, negotiated, sink, .. }, keys) =
            (&mut active.connection, &active.keys);
        let full = active.in_flight.len() == negotiated.chains_in_flight();
        if full || self.todo.is_empty() || keys.staged && self.free_slots.is_empty() {
            return Ok(Ok(ended.is_some()));
        }
        let slot = keys.staged.then(|| self.free_slots.remove(0));
        let local = |slice: &Slice, packed: usize| match slot {
            Some(slot) => keys.local[0].at((slot * CHAIN_BYTES + packed) as u64),
            None => keys.local[slice.buffer].at(slice.address - self.buffers[slice.buffer].start),
        };
        let chain = Chain::cut(&mut self.todo, write, negotiated, *sink, local, &keys.remote)
            .ok_or_else(|| Error::declined("the peer's keys do not cover its region"))?;
        if let Some((bounce, slot)) = self.bounce.as_ref().zip(slot).filter(|_| write) {
            // SAFETY: guaranteed by the caller, and the slot was free.
            unsafe { bounce.copy(slot, &chain.slices, direction) }?;
        }
        active.in_flight.push_back((chain.slices, slot));
        // SAFETY: guaranteed by the caller. A queue pair with chains in flight is destroyed, not
        // checked in, and that happens before the bounce buffer is reused.
        let posted = unsafe { queue_pair.post(&chain.requests, &chain.sges) };
        Ok(posted.map(|()| true).map_err(|_| Completion::Failed("the device refused a request")))
    }

    /// Destroys both ends of a broken connection, and queues its chains again. They may be resent
    /// only after that, or a late packet could land after the job has ended.
    fn recover(&mut self, at: usize, ending: Completion) -> Result<()> {
        let ActiveRail { rail, connection, in_flight, .. } = self.active.swap_remove(at);
        drop(connection);
        self.initiator.rails.lock().check_in(rail, None);
        for (slices, slot) in in_flight {
            self.todo.extend(slices);
            self.free_slots.extend(slot);
        }
        let Job { region, token, deadline, .. } = *self.job;
        // The NIC's retry timeout must not count towards the stall timeout.
        deadline.note_progress();
        self.remote_end_open = true;
        self.initiator.close_remote_ends(self.context, deadline)?;
        self.remote_end_open = false;
        let admitted = self.context.check_access(Some(region.id), token, deadline);
        admitted.inspect_err(|_| self.initiator.forget(region.id))?;

        let port = self.initiator.nics.ports[rail.local].name();
        let cause = if let Completion::Failed(cause) = ending { cause } else { "access denied" };
        let error = Error::declined(format_args!(
            "the connection from {port} broke ({cause}); check its link and the peer's"
        ));
        if self.initiator.rails.lock().broke(rail, Instant::now(), error.clone()) {
            tracing::warn!(peer = %self.context.address(), port, cause, "dropped an RDMA rail");
        }
        self.breaks.push(rail);
        if self.breaks.iter().filter(|broken| **broken == rail).count() >= MAX_BREAKS {
            self.excluded.insert(Excluded::Rail(rail), error);
        }
        self.searching = Instant::now();
        Ok(())
    }

    /// Checks out as many connections as the job can use, and starts to make those that are
    /// missing. It blocks on one only if the job has none.
    fn acquire_rails(&mut self) -> Result<()> {
        let (initiator, context, job) = (self.initiator, self.context, self.job);
        let no_fallback = !context.has_fallback(Transport::Rdma);
        let demand = Demand {
            local: &self.distances,
            remote: &self.remote.distances,
            allowed: &|rail| {
                [
                    Excluded::LocalPort(rail.local),
                    Excluded::RemotePort(rail.remote),
                    Excluded::Rail(rail),
                ]
                .iter()
                .all(|part| !self.excluded.contains_key(part))
            },
            no_fallback_since: no_fallback.then_some(self.began),
        };
        let mut plan = initiator.rails.lock().plan(Instant::now(), &demand);
        let mut background = plan.retry;
        let mut missing = Vec::new();
        let wanted = (job.bytes as usize).div_ceil(CHAIN_BYTES).max(1);
        let first =
            initiator.round_robin.fetch_add(1, Ordering::Relaxed).checked_rem(plan.usable.len());
        plan.usable.rotate_left(first.unwrap_or(0));
        for &rail in &plan.usable {
            if self.active.len() >= wanted || self.active.iter().any(|it| it.rail == rail) {
                continue;
            }
            let Some(keys) = self.keys_for(rail)? else { continue };
            match initiator.rails.lock().check_out(rail, |it| it.token == job.token) {
                Some(connection) => {
                    self.active.push(ActiveRail {
                        rail,
                        connection,
                        keys,
                        in_flight: VecDeque::new(),
                    });
                }
                None => missing.push(rail),
            }
        }
        missing.truncate(wanted.saturating_sub(self.active.len()));
        let urgent = missing.pop_if(|_| self.active.is_empty());
        background.extend(missing);
        let begin = |rail: &Rail| initiator.rails.lock().begin_connecting(*rail);
        for rail in background.into_iter().filter(begin) {
            initiator.connect_in_background(context, rail, job.token);
        }
        let first_error = || initiator.rails.lock().first_error.clone();
        if self.active.is_empty() && plan.usable.is_empty() {
            let cause = self.excluded.values().next().cloned().or_else(first_error);
            return Err(cause.unwrap_or_else(|| Error::declined("no rail is up")));
        }
        if let Some(rail) = urgent.filter(begin) {
            let connected = initiator.connect(context, rail, job.token, job.deadline)?;
            job.deadline.note_progress();
            if !connected && !no_fallback && self.searching.elapsed() > SEARCH_TIME {
                return first_error().map_or(Ok(()), Err);
            }
        }
        Ok(())
    }

    /// The keys for `rail`. If one of its ports cannot reach the memory, that port is excluded
    /// instead.
    fn keys_for(&mut self, rail: Rail) -> Result<Option<RailKeys>> {
        let remote = self.remote.keys(self.context, rail.remote, self.job.deadline);
        let (suspect, keys) = match remote {
            Ok(remote) => (Excluded::LocalPort(rail.local), self.keys_from(rail.local, remote)),
            Err(error) => (Excluded::RemotePort(rail.remote), Err(error)),
        };
        match keys {
            Err(error) if error.kind() == NoTransport => {
                self.excluded.insert(suspect, error);
                Ok(None)
            }
            keys => keys.map(Some),
        }
    }

    fn keys_from(&mut self, port: usize, remote: Arc<Keys>) -> Result<RailKeys> {
        let (nics, deadline) = (&self.initiator.nics, self.job.deadline);
        let keys =
            |range: &RegisteredRange| Ok(range.keys(&nics.ports[port].device, deadline)?.local);
        let unexpected = match self.buffers.iter().map(|it| keys(it)).collect::<Result<Vec<_>>>() {
            Ok(local) if !local.is_empty() => return Ok(RailKeys { remote, local, staged: false }),
            Ok(_) if self.job.place == Place::Host || self.job.bytes == 0 => None,
            Ok(_) => Some("the GPU memory is neither registered nor prepared".to_owned()),
            Err(error) if error.kind() == NoTransport => Some(error.to_string()),
            Err(error) => return Err(error),
        };
        let bounce = match &mut self.bounce {
            Some(bounce) => bounce,
            vacant => vacant.insert(nics.borrow_bounce(self.job.place)?),
        };
        let local = vec![keys(&bounce.range)?];
        unexpected.inspect(|why| self.report_staging(why));
        Ok(RailKeys { remote, local, staged: true })
    }

    fn report_staging(&self, why: &str) {
        let reason = format!("staged through host memory: {why}");
        if self.context.note_degraded(Transport::Rdma, reason.clone()) {
            tracing::warn!(peer = %self.context.address(), "RDMA transfers are {reason}");
        }
    }

    fn is_busy(&self) -> bool {
        self.active.iter().any(|active| !active.in_flight.is_empty())
    }

    /// Whether packets that were sent might yet arrive.
    fn may_still_land(&self) -> bool {
        self.remote_end_open || self.is_busy()
    }
}

impl Drop for StripedJob<'_> {
    fn drop(&mut self) {
        for ActiveRail { rail, connection, in_flight, .. } in self.active.drain(..) {
            let idle = Some(connection).filter(|_| in_flight.is_empty());
            self.initiator.rails.lock().check_in(rail, idle);
        }
        if let Some(bounce) = self.bounce.take() {
            self.initiator.nics.return_bounce(bounce);
        }
    }
}
