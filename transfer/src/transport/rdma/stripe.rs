//! Striping one job over the rails: choosing them, and replacing those that fail. The calling
//! thread posts and polls for all of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::backlog::Backlog;
use super::backoff::Backoff;
use super::initiator::{Initiator, silence_limit};
use super::lanes::{ActiveRail, LocalKeys, Turn, Work};
use super::rails::{Demand, Selection};
use super::remote::{RemoteKeys, RemoteRegion};
use super::topology::{Distance, Rail};
use super::verbs::Completion;
use super::width::Width;
use crate::ErrorKind::{Fenced, NoTransport, Revoked, Stale, TimedOut};
use crate::transport::{Context, Job, Part};
use crate::types::{Direction, Place};
use crate::{Error, Result, Transport, gpu};

/// How often a job looks for further rails.
const ACQUIRE_INTERVAL: Duration = Duration::from_millis(2);

/// For how many silence limits a job keeps trying rails that turn out to be dead, if it has a
/// transport to fall back on.
const SEARCH_LIMITS: u32 = 2;

/// How long a port of the peer's may take to register a region before jobs look for another.
const REGISTRATION_PATIENCE: Duration = Duration::from_millis(50);

/// A job excludes a rail after this many broken connections with no progress in between.
const MAX_BREAKS: usize = 3;

/// Gets the keys and one connection that a job like this one would use.
pub(super) fn warm(initiator: &Arc<Initiator>, context: &dyn Context, job: &Job) -> Result<()> {
    let regions = [initiator.regions.get(context, job.first_region().id, job.deadline)?];
    let mut stripe = StripedJob::new(initiator, context, job, &regions, Backlog::default())?;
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
    if job.direction == Direction::Write {
        // Late packets of an abandoned write must not land on top of this one.
        initiator.close_remote_ends(context, job.deadline)?;
    }
    // Regions on different NUMA nodes of the peer's have different nearest rails.
    let mut groups = Vec::<(Vec<Arc<RemoteRegion>>, Vec<Part>)>::new();
    for part in job.parts {
        let region = initiator.regions.get(context, part.region.id, job.deadline)?;
        match groups.iter_mut().find(|(regions, _)| regions[0].distances == region.distances) {
            Some((regions, parts)) => {
                regions.push(region);
                parts.push(*part);
            }
            None => groups.push((vec![region], vec![*part])),
        }
    }
    for (regions, parts) in &groups {
        let job = &Job { parts, bytes: parts.iter().map(|part| part.span.bytes).sum(), ..*job };
        let mut backlog = Backlog::new(parts.iter().map(|part| part.span));
        backlog.refill(&initiator.nics.registry);
        // SAFETY: guaranteed by the caller.
        unsafe {
            let unregistered = carry(initiator, context, job, regions, backlog)?;
            carry(initiator, context, job, regions, unregistered)?;
        }
    }
    match (job.place, job.direction) {
        (Place::Gpu(device), Direction::Read) => gpu::flush_remote_writes(device),
        _ => Ok(()),
    }
}

/// Moves the backlog's slices, and returns those that it left out for being unregistered.
///
/// # Safety
/// As for [`transfer`].
unsafe fn carry<'a>(
    initiator: &'a Arc<Initiator>,
    context: &'a dyn Context,
    job: &'a Job,
    regions: &'a [Arc<RemoteRegion>],
    mut backlog: Backlog<'a>,
) -> Result<Backlog<'a>> {
    if backlog.ready.is_empty() {
        return Ok(backlog.take_unregistered());
    }
    let mut stripe = StripedJob::new(initiator, context, job, regions, backlog)?;
    // SAFETY: guaranteed by the caller, and dropping the stripe ends all that it posted.
    let outcome = unsafe { stripe.run() }.map(|()| stripe.work.backlog.take_unregistered());
    let may_still_land = job.direction == Direction::Write && stripe.may_still_land();
    drop(stripe);
    outcome.or_else(|error| {
        if !may_still_land || !matches!(error.kind(), NoTransport | Stale | Fenced | Revoked) {
            return Err(error.landing_if(may_still_land));
        }
        // The peer is reachable, so have it destroy its queue pairs. Otherwise late packets could
        // overwrite what the next transport writes.
        initiator.close_remote_ends(context, job.deadline).map_err(|it| it.landing_if(true))?;
        Err(error)
    })
}

struct StripedJob<'a> {
    initiator: &'a Arc<Initiator>,
    regions: &'a [Arc<RemoteRegion>],
    /// From the local memory to each port.
    distances: Arc<[Distance]>,
    width: Width,
    active: Vec<ActiveRail>,
    work: Work<'a>,
    silence_limit: Duration,
    /// Below the stall timeout, which would end the call with other rails and transports untried.
    longest_silence: Duration,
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
    /// A port of the peer's, until the job next looks for rails.
    Registering(usize),
    LocalPort(usize),
    RemotePort(usize),
    Rail(Rail),
}

impl<'a> StripedJob<'a> {
    fn new(
        initiator: &'a Arc<Initiator>,
        context: &'a dyn Context,
        job: &'a Job<'a>,
        regions: &'a [Arc<RemoteRegion>],
        backlog: Backlog<'a>,
    ) -> Result<Self> {
        let mut work = Work::new(&initiator.nics, context, job, backlog);
        let distances = match work.backlog.buffers.first() {
            Some(first) => first.distances.clone(),
            None => work.bounce()?.range.distances.clone(),
        };
        let (began, (_, stall)) = (Instant::now(), job.deadline.limits());
        Ok(Self {
            initiator,
            regions,
            distances,
            width: Width::of(job, initiator.nics.options.queue_pairs),
            active: Vec::new(),
            work,
            silence_limit: silence_limit(job.deadline),
            longest_silence: stall.map_or(Duration::MAX, |stall| stall / 4 * 3),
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
        let deadline = self.work.job.deadline;
        while !self.work.backlog.ready.is_empty() || self.is_busy() {
            // Read before polling, so that time in which this thread did not run is no silence.
            let now = Instant::now();
            if self.active.is_empty()
                || !self.work.backlog.ready.is_empty() && now - acquired > ACQUIRE_INTERVAL
            {
                self.acquire_rails()?;
                acquired = Instant::now();
            }
            deadline.check()?;
            let mut moved = false;
            for at in (0..self.active.len()).rev() {
                // SAFETY: guaranteed by the caller.
                match unsafe { self.active[at].take_turn(&mut self.work, &mut self.breaks) }? {
                    Turn::Moved => moved = true,
                    Turn::Broke(ending) => self.recover(at, ending)?,
                    Turn::Idle if self.is_silent(&self.active[at], now) => {
                        self.recover(at, Completion::Failed("it fell silent"))?;
                    }
                    Turn::Idle => {}
                }
            }
            if moved {
                backoff = Backoff::new();
            } else {
                backoff.wait(deadline)?;
            }
        }
        Ok(())
    }

    /// A rail that broke and then passed its probe may be merely slow, so it gets longer each time.
    fn is_silent(&self, active: &ActiveRail, now: Instant) -> bool {
        let limit = self.silence_limit * (1 << self.breaks_of(active.rail));
        let limit = limit.min(self.longest_silence);
        active.silent_since().is_some_and(|since| now - since > limit)
    }

    fn breaks_of(&self, rail: Rail) -> usize {
        self.breaks.iter().filter(|broken| **broken == rail).count()
    }

    /// Destroys both ends of a rail's connections, and queues their chains again. They may be
    /// resent only after that, or a late packet could land after the job has ended.
    fn recover(&mut self, at: usize, ending: Completion) -> Result<()> {
        let (initiator, Work { context, job, nics, .. }) = (self.initiator, &self.work);
        let (context, job, nics) = (*context, *job, *nics);
        let active = self.active.swap_remove(at);
        let (rail, was_staged, probing) =
            (active.rail, active.is_staged(), active.probing_connection_made_at());
        self.check_in(active);
        // The wait for the rail must not count towards the stall timeout.
        job.deadline.note_progress();
        self.remote_end_open = true;
        initiator.close_remote_ends(context, job.deadline)?;
        self.remote_end_open = false;
        let forget = |_: &Error| self.regions.iter().for_each(|it| initiator.regions.forget(it));
        context.check_job(job).inspect_err(forget)?;

        let (port, cause) = (nics.ports[rail.local].name(), ending.describe());
        let error = Error::declined(format_args!(
            "the connection from {port} broke ({cause}); check its link and the peer's"
        ));
        match ending {
            // Memory that was released under the job is staged from now on, and nothing is at
            // fault.
            Completion::LocalFault
                if self.work.backlog.buffers.iter().any(|it| it.is_released()) => {}
            Completion::LocalFault if !was_staged => {
                nics.direct.note_failure(job.place, rail.local, &port);
            }
            Completion::Denied => {
                let error = Error::declined(
                    "the peer's NIC has registered the region but cannot access it; on that host, \
                     check ACS on the PCIe switches and the IOMMU's mode",
                );
                self.regions.iter().for_each(|region| region.refuse(rail.remote, error.clone()));
            }
            _ => {
                if let Some(made_at) = probing {
                    nics.direct.note_unanswered(job.place, rail.local, &port, made_at);
                }
                if initiator.rails.lock().broke(rail, Instant::now(), error.clone()) {
                    tracing::warn!(peer = %context.address(), port, cause, "dropped an RDMA rail");
                }
            }
        }
        self.breaks.push(rail);
        if self.breaks_of(rail) >= MAX_BREAKS {
            self.excluded.insert(Excluded::Rail(rail), error);
        }
        self.searching = Instant::now();
        Ok(())
    }

    fn check_in(&mut self, active: ActiveRail) {
        let rail = active.rail;
        for idle in active.release(&mut self.work) {
            self.initiator.rails.lock().check_in(rail, idle);
        }
    }

    fn plan(&self) -> Selection {
        let has_fallback = self.work.context.has_fallback(Transport::Rdma);
        let demand = Demand {
            local: &self.distances,
            remote: &self.regions[0].distances,
            allowed: &|rail| {
                [
                    Excluded::Registering(rail.remote),
                    Excluded::LocalPort(rail.local),
                    Excluded::RemotePort(rail.remote),
                    Excluded::Rail(rail),
                ]
                .iter()
                .all(|part| !self.excluded.contains_key(part))
            },
            avoid_crossed: self.work.nics.crossing.is_avoided(),
            no_fallback_since: (!has_fallback).then_some(self.began),
        };
        self.initiator.rails.lock().plan(Instant::now(), &demand)
    }

    /// Checks out as many connections as the job can use, and starts to make those that are
    /// missing. It blocks on one only if the job has none.
    fn acquire_rails(&mut self) -> Result<()> {
        let (initiator, crossing) = (self.initiator, &self.work.nics.crossing);
        for active in self.active.iter_mut().filter(|active| active.is_staged()) {
            self.work.update_keys(active.rail.local, &mut active.local, false)?;
        }
        self.excluded.retain(|part, _| !matches!(part, Excluded::Registering(_)));
        let (mut plan, mut missing) = loop {
            let (mut plan, exclusions) = (self.plan(), self.excluded.len());
            let first = initiator.round_robin.fetch_add(1, Ordering::Relaxed);
            let first = first.checked_rem(plan.usable.len()).unwrap_or(0);
            plan.usable.rotate_left(first);
            let missing = self.check_out_first_lanes(&plan.usable)?;
            if self.excluded.len() == exclusions {
                break (plan, missing);
            }
        };
        let urgent = missing.pop_if(|_| self.active.is_empty());
        missing.append(&mut plan.retry);
        missing.extend(self.check_out_further_lanes(plan.usable.len()));
        missing.extend(crossing.take_recheck(Instant::now(), |it| initiator.rails.lock().has(it)));
        missing.into_iter().for_each(|rail| self.connect_in_background(rail));
        match urgent {
            Some(rail) => self.connect(rail),
            None if self.active.is_empty() && plan.usable.is_empty() => self.give_up(),
            None => Ok(()),
        }
    }

    /// Starts on those of `rails` that have an idle connection, and returns the others that the job
    /// could use.
    fn check_out_first_lanes(&mut self, rails: &[Rail]) -> Result<Vec<Rail>> {
        let (mut missing, token) = (Vec::new(), self.work.job.token);
        for &rail in rails {
            if self.active.len() >= self.width.chains
                || self.active.iter().any(|it| it.rail == rail)
            {
                continue;
            }
            let Some(mut active) = self.with_keys(rail)? else { continue };
            match self.initiator.rails.lock().check_out(rail, |it| it.token == token) {
                Some(connection) => {
                    active.add_lane(connection);
                    self.active.push(active);
                }
                None => missing.push(rail),
            }
        }
        missing.truncate(self.width.chains.saturating_sub(self.active.len()));
        Ok(missing)
    }

    /// Widens the active rails, and returns those that could use another connection.
    fn check_out_further_lanes(&mut self, usable_rails: usize) -> Vec<Rail> {
        let wanted = (self.width.chains / usable_rails.max(1)).min(self.width.lanes_per_rail);
        let (mut missing, token) = (Vec::new(), self.work.job.token);
        for active in &mut self.active {
            let mut rails = self.initiator.rails.lock();
            while active.lanes() < wanted && rails.has_spare_room(active.rail) {
                let Some(connection) = rails.check_out(active.rail, |it| it.token == token) else {
                    missing.push(active.rail);
                    break;
                };
                active.add_lane(connection);
            }
        }
        missing
    }

    /// `rail` with no lane yet, if it has keys at both ends. A port that cannot reach the memory is
    /// excluded.
    fn with_keys(&mut self, rail: Rail) -> Result<Option<ActiveRail>> {
        let (context, deadline) = (self.work.context, self.work.job.deadline);
        let mut local = LocalKeys::default();
        let (suspect, error) =
            match self.initiator.regions.keys(context, self.regions, rail.remote, deadline) {
                Ok(RemoteKeys::Ready(remote)) => {
                    match self.work.update_keys(rail.local, &mut local, !self.active.is_empty()) {
                        Ok(is_ready) => {
                            return Ok(is_ready.then(|| ActiveRail::new(rail, local, remote)));
                        }
                        Err(error) => (Excluded::LocalPort(rail.local), error),
                    }
                }
                Ok(RemoteKeys::RegisteringSince(since))
                    if since.elapsed() < REGISTRATION_PATIENCE =>
                {
                    self.note_peer_is_busy();
                    return Ok(None);
                }
                Ok(RemoteKeys::RegisteringSince(_)) => {
                    let text =
                        "the peer is still registering the region with the NICs that reach it";
                    (Excluded::Registering(rail.remote), Error::declined(text))
                }
                Err(error) => (Excluded::RemotePort(rail.remote), error),
            };
        if error.kind() != NoTransport {
            return Err(error);
        }
        self.excluded.insert(suspect, error);
        Ok(None)
    }

    /// A peer that answers that it is registering has not stalled.
    fn note_peer_is_busy(&self) {
        if self.active.is_empty() {
            self.work.job.deadline.note_progress();
        }
    }

    /// Declines the job, unless a wait for the peer's registration is all that is left to it.
    fn give_up(&self) -> Result<()> {
        let cause = match self.excluded.first_key_value() {
            Some((Excluded::Registering(_), _))
                if !self.work.context.has_fallback(Transport::Rdma) =>
            {
                self.note_peer_is_busy();
                return Ok(());
            }
            Some((_, error)) => Some(error.clone()),
            None => self.initiator.rails.lock().first_error.clone(),
        };
        Err(cause.unwrap_or_else(|| Error::declined("no rail is up")))
    }

    fn connect(&self, rail: Rail) -> Result<()> {
        let (initiator, Work { context, job, .. }) = (self.initiator, &self.work);
        if !initiator.rails.lock().begin_connecting(rail, true) {
            return Ok(());
        }
        let connected =
            initiator.connect(*context, rail, job.token, self.silence_limit, job.deadline);
        // Calls that end before their probes would otherwise all try the same dead rail.
        if connected.as_ref().is_err_and(|error| error.kind() == TimedOut) {
            self.connect_in_background(rail);
        }
        job.deadline.note_progress();
        let has_searched = self.searching.elapsed() > SEARCH_LIMITS * self.silence_limit;
        if !connected? && has_searched && context.has_fallback(Transport::Rdma) {
            return initiator.rails.lock().first_error.clone().map_or(Ok(()), Err);
        }
        Ok(())
    }

    fn connect_in_background(&self, rail: Rail) {
        let Work { context, job, .. } = self.work;
        if self.initiator.rails.lock().begin_connecting(rail, false) {
            self.initiator.connect_in_background(context, rail, job.token, self.silence_limit);
        }
    }

    fn is_busy(&self) -> bool {
        self.active.iter().any(ActiveRail::is_busy)
    }

    /// Whether packets that were sent might yet arrive.
    fn may_still_land(&self) -> bool {
        self.remote_end_open || self.is_busy()
    }
}

impl Drop for StripedJob<'_> {
    fn drop(&mut self) {
        while let Some(active) = self.active.pop() {
            self.check_in(active);
        }
    }
}
