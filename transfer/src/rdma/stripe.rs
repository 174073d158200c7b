//! One job, spread over the rails.
//!
//! The job borrows a connection on each rail and polls them on its own thread. Nobody else's work
//! is on them, so it can stop at any moment by destroying them.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use super::bounce::{Bounce, SLOTS};
use super::chain::{CHAIN_BYTES, Chain, Keys, Slice};
use super::initiator::{Connection, Initiator, Remote};
use super::pins::Pinned;
use super::rails::Need;
use super::topology::{Distance, Rail};
use super::verbs::Completion;
use crate::ErrorKind::{Fenced, NoTransport, Revoked, Stale};
use crate::batch::Direction;
use crate::link::Link;
use crate::message::Request;
use crate::patience::Patience;
use crate::region::Place;
use crate::seam::Job;
use crate::{Error, Result, Transport, gpu};

/// How often a job looks for further rails.
const RECRUIT_INTERVAL: Duration = Duration::from_millis(2);

/// How long a job that has another transport goes on trying rails that turn out to be dead.
const SEARCH_TIME: Duration = Duration::from_secs(2);

/// A job gives a rail up after this many broken connections with nothing moved in between.
const MAX_BREAKS: usize = 3;

/// Waits for a NIC: spinning at first, then sleeping for a small part of the time waited.
pub(super) struct Pace(Instant);

impl Pace {
    pub fn new() -> Self {
        Self(Instant::now())
    }

    pub fn wait(&self, patience: &Patience) -> Result<()> {
        let waited = self.0.elapsed();
        if waited < Duration::from_micros(200) {
            std::hint::spin_loop();
            return Ok(());
        }
        patience.idle()?;
        thread::sleep((waited / 8).min(Duration::from_millis(1)));
        Ok(())
    }
}

/// Gets the keys and one connection that a job like this one would use.
pub(super) fn warm(initiator: &Arc<Initiator>, link: &Link, job: &Job) -> Result<()> {
    let mut stripe = Stripe::new(initiator, link, job, Vec::new(), VecDeque::new())?;
    let pace = Pace::new();
    while stripe.lanes.is_empty() {
        stripe.recruit()?;
        pace.wait(job.patience)?;
    }
    Ok(())
}

/// # Safety
/// As for [`Path::carry`](crate::seam::Path::carry).
pub(super) unsafe fn carry(initiator: &Arc<Initiator>, link: &Link, job: &Job) -> Result<()> {
    let write = job.direction == Direction::Write;
    if write {
        // Packets of a write that was given up must not land on top of this one.
        initiator.close_far_ends(link, job.patience)?;
    }
    let (buffers, direct, staged) = sort(initiator, job);
    for (buffers, todo) in [(buffers, direct), (Vec::new(), staged)] {
        if todo.is_empty() {
            continue;
        }
        let mut stripe = Stripe::new(initiator, link, job, buffers, todo)?;
        // SAFETY: the caller's promise, and dropping the stripe ends all that it posted.
        let outcome = unsafe { stripe.run() };
        let in_doubt = write && stripe.in_doubt();
        drop(stripe);
        match outcome {
            Ok(()) => {}
            // The peer is answering, so the doubt can be ended. It must be, before the next
            // transport writes the same bytes.
            Err(error)
                if in_doubt && matches!(error.kind(), NoTransport | Stale | Fenced | Revoked) =>
            {
                initiator.close_far_ends(link, job.patience).map_err(|it| it.landing_if(true))?;
                return Err(error);
            }
            Err(error) => return Err(error.landing_if(in_doubt)),
        }
    }
    match job.place {
        Place::Gpu(device) if !write => gpu::flush_remote_writes(device),
        _ => Ok(()),
    }
}

/// The pinned ranges that the job uses, its slices in those, and its other slices.
fn sort(initiator: &Initiator, job: &Job) -> (Vec<Arc<Pinned>>, VecDeque<Slice>, VecDeque<Slice>) {
    let table = initiator.host.table.read();
    let (mut buffers, mut indices) = (Vec::<Arc<Pinned>>::new(), HashMap::new());
    let (mut direct, mut staged, mut buffer) = (VecDeque::new(), VecDeque::new(), 0);
    for piece in job.span().iter() {
        let (address, offset, length) = (piece.local, piece.remote, piece.length as usize);
        if !buffers.get(buffer).is_some_and(|last| last.holds(address, piece.length)) {
            let Some(found) = table.find(address, piece.length) else {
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

struct Stripe<'a> {
    initiator: &'a Arc<Initiator>,
    link: &'a Link,
    job: &'a Job<'a>,
    remote: Arc<Remote>,
    /// The pinned ranges that the slices are in, or none if they are in none.
    buffers: Vec<Arc<Pinned>>,
    distances: Arc<[Distance]>,
    todo: VecDeque<Slice>,
    lanes: Vec<Lane>,
    bounce: Option<Bounce>,
    free_slots: Vec<usize>,
    began: Instant,
    /// Since when it has had no lane.
    searching: Instant,
    /// The rail of each connection that has broken since a chain last ended well.
    breaks: Vec<Rail>,
    /// Ordered, so that each job gives the same reason and the log has it once.
    barred: BTreeMap<Barred, Error>,
    /// Whether a broken connection's far end may still exist.
    unfenced: bool,
}

/// What a job has given up on.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Barred {
    LocalPort(usize),
    RemotePort(usize),
    Rail(Rail),
}

/// A borrowed connection.
struct Lane {
    rail: Rail,
    connection: Connection,
    reach: Reach,
    /// The slices of each chain, and the slot that they pass through.
    in_flight: VecDeque<(Vec<Slice>, Option<usize>)>,
}

/// The keys with which a rail reaches the job's memory.
struct Reach {
    remote: Arc<Keys>,
    /// Of each buffer, or of the bounce buffer if `staged`.
    local: Vec<Arc<Keys>>,
    staged: bool,
}

impl<'a> Stripe<'a> {
    fn new(
        initiator: &'a Arc<Initiator>,
        link: &'a Link,
        job: &'a Job<'a>,
        buffers: Vec<Arc<Pinned>>,
        todo: VecDeque<Slice>,
    ) -> Result<Self> {
        let remote = initiator.region(link, job.region.id, job.patience)?;
        let (distances, bounce) = match buffers.first() {
            Some(first) => (first.distances.clone(), None),
            None => {
                let bounce = initiator.host.borrow_bounce(job.place)?;
                (bounce.distances.clone(), Some(bounce))
            }
        };
        let began = Instant::now();
        Ok(Self {
            initiator,
            link,
            job,
            remote,
            buffers,
            distances,
            todo,
            lanes: Vec::new(),
            bounce,
            free_slots: (0..SLOTS).collect(),
            began,
            searching: began,
            breaks: Vec::new(),
            barred: BTreeMap::new(),
            unfenced: false,
        })
    }

    /// # Safety
    /// The slices' local memory is valid for the job's direction until `self` is dropped.
    unsafe fn run(&mut self) -> Result<()> {
        let (mut pace, mut recruited) = (Pace::new(), self.began);
        while !self.todo.is_empty() || self.is_busy() {
            if self.lanes.is_empty()
                || !self.todo.is_empty() && recruited.elapsed() > RECRUIT_INTERVAL
            {
                self.recruit()?;
                recruited = Instant::now();
            }
            self.job.patience.check()?;
            let mut moved = false;
            for at in (0..self.lanes.len()).rev() {
                // SAFETY: the caller's promise.
                match unsafe { self.step(at) }? {
                    Ok(stepped) => moved |= stepped,
                    Err(ending) => self.recover(at, ending)?,
                }
            }
            if moved {
                pace = Pace::new();
            } else {
                pace.wait(self.job.patience)?;
            }
        }
        Ok(())
    }

    /// Ends at most one chain on a lane and posts at most one, so that lanes take turns and a
    /// faster rail gets more. Says whether it did either, or how the connection broke.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn step(&mut self, at: usize) -> Result<Result<bool, Completion>> {
        let (lane, direction) = (&mut self.lanes[at], self.job.direction);
        let write = direction == Direction::Write;
        let ended =
            if lane.in_flight.is_empty() { None } else { lane.connection.queue_pair.poll() };
        if let Some(ending) = ended.filter(|ending| *ending != Completion::Done) {
            return Ok(Err(ending));
        }
        if let Some((slices, slot)) = ended.and_then(|_| lane.in_flight.pop_front()) {
            if let Some((bounce, slot)) = self.bounce.as_ref().zip(slot).filter(|_| !write) {
                // SAFETY: the caller's promise, and the chain has ended.
                unsafe { bounce.copy(slot, &slices, direction) }?;
            }
            self.free_slots.extend(slot);
            self.breaks.clear();
            self.job.patience.progress();
        }

        let (Connection { queue_pair, terms, sink, .. }, reach) =
            (&mut lane.connection, &lane.reach);
        let full = lane.in_flight.len() == terms.chains_in_flight();
        if full || self.todo.is_empty() || reach.staged && self.free_slots.is_empty() {
            return Ok(Ok(ended.is_some()));
        }
        let slot = reach.staged.then(|| self.free_slots.remove(0));
        let local = |slice: &Slice, packed: usize| match slot {
            Some(slot) => reach.local[0].at((slot * CHAIN_BYTES + packed) as u64),
            None => reach.local[slice.buffer].at(slice.address - self.buffers[slice.buffer].start),
        };
        let chain = Chain::cut(&mut self.todo, write, terms, *sink, local, &reach.remote)
            .ok_or_else(|| Error::declined("the peer's keys do not cover its region"))?;
        if let Some((bounce, slot)) = self.bounce.as_ref().zip(slot).filter(|_| write) {
            // SAFETY: the caller's promise, and the slot was free.
            unsafe { bounce.copy(slot, &chain.slices, direction) }?;
        }
        lane.in_flight.push_back((chain.slices, slot));
        // SAFETY: the caller's promise. A lane with chains in flight is destroyed, never given
        // back, and that happens before the bounce buffer is reused.
        let posted = unsafe { queue_pair.post(&chain.requests, &chain.sges) };
        Ok(posted.map(|()| true).map_err(|_| Completion::Failed("the device refused a request")))
    }

    /// Fences both ends of a broken lane. Only then may its chains be sent again, since a late
    /// packet could otherwise land after the job has ended.
    fn recover(&mut self, at: usize, ending: Completion) -> Result<()> {
        let Lane { rail, connection, in_flight, .. } = self.lanes.swap_remove(at);
        drop(connection);
        self.initiator.rails.lock().take_back(rail, None);
        for (slices, slot) in in_flight {
            self.todo.extend(slices);
            self.free_slots.extend(slot);
        }
        let Job { region, ticket, patience, .. } = *self.job;
        // The wait for the NIC's verdict is not the peer's stall.
        patience.progress();
        self.unfenced = true;
        self.initiator.close_far_ends(self.link, patience)?;
        self.unfenced = false;
        let admitted = self.link.request::<()>(&Request::Check(Some(region.id), ticket), patience);
        admitted.inspect_err(|_| self.initiator.forget(region.id))?;

        let port = self.initiator.host.ports[rail.local].name();
        let cause = if let Completion::Failed(cause) = ending { cause } else { "access denied" };
        let error = Error::declined(format_args!(
            "the connection from {port} broke ({cause}); check its link and the peer's"
        ));
        if self.initiator.rails.lock().broke(rail, Instant::now(), error.clone()) {
            tracing::warn!(peer = %self.link.address, port, cause, "dropped an RDMA rail");
        }
        self.breaks.push(rail);
        if self.breaks.iter().filter(|broken| **broken == rail).count() >= MAX_BREAKS {
            self.barred.insert(Barred::Rail(rail), error);
        }
        self.searching = Instant::now();
        Ok(())
    }

    /// Borrows as many connections as the work left can use, and has missing ones made. It waits
    /// for one only if the job has none.
    fn recruit(&mut self) -> Result<()> {
        let (initiator, link, job) = (self.initiator, self.link, self.job);
        let insists = link.paths.last().is_some_and(|(last, _)| *last == Transport::Rdma);
        let need = Need {
            local: &self.distances,
            remote: &self.remote.distances,
            allowed: &|rail| {
                [Barred::LocalPort(rail.local), Barred::RemotePort(rail.remote), Barred::Rail(rail)]
                    .iter()
                    .all(|part| !self.barred.contains_key(part))
            },
            insists_since: insists.then_some(self.began),
        };
        let mut plan = initiator.rails.lock().plan(Instant::now(), &need);
        let mut background = plan.retry;
        let mut missing = Vec::new();
        let wanted = (job.bytes as usize).div_ceil(CHAIN_BYTES).max(1);
        let turn = initiator.turn.fetch_add(1, Ordering::Relaxed).checked_rem(plan.usable.len());
        plan.usable.rotate_left(turn.unwrap_or(0));
        for &rail in &plan.usable {
            if self.lanes.len() >= wanted || self.lanes.iter().any(|lane| lane.rail == rail) {
                continue;
            }
            let Some(reach) = self.reach(rail)? else { continue };
            match initiator.rails.lock().lend(rail, |it| it.ticket == job.ticket) {
                Some(connection) => {
                    self.lanes.push(Lane { rail, connection, reach, in_flight: VecDeque::new() });
                }
                None => missing.push(rail),
            }
        }
        missing.truncate(wanted.saturating_sub(self.lanes.len()));
        let urgent = missing.pop_if(|_| self.lanes.is_empty());
        background.extend(missing);
        let begin = |rail: &Rail| initiator.rails.lock().begin_connecting(*rail);
        for rail in background.into_iter().filter(begin) {
            initiator.connect_in_background(link, rail, job.ticket);
        }
        let trouble = || initiator.rails.lock().trouble.clone();
        if self.lanes.is_empty() && plan.usable.is_empty() {
            let cause = self.barred.values().next().cloned().or_else(trouble);
            return Err(cause.unwrap_or_else(|| Error::declined("no rail is up")));
        }
        if let Some(rail) = urgent.filter(begin) {
            let connected = initiator.connect(link, rail, job.ticket, job.patience)?;
            job.patience.progress();
            if !connected && !insists && self.searching.elapsed() > SEARCH_TIME {
                return trouble().map_or(Ok(()), Err);
            }
        }
        Ok(())
    }

    /// The keys for `rail`, unless one of its ports cannot reach the memory, which bars that port.
    fn reach(&mut self, rail: Rail) -> Result<Option<Reach>> {
        let remote = self.remote.keys(self.link, rail.remote, self.job.patience);
        let (suspect, reach) = match remote {
            Ok(remote) => (Barred::LocalPort(rail.local), self.reach_from(rail.local, remote)),
            Err(error) => (Barred::RemotePort(rail.remote), Err(error)),
        };
        match reach {
            Err(error) if error.kind() == NoTransport => {
                self.barred.insert(suspect, error);
                Ok(None)
            }
            reach => reach.map(Some),
        }
    }

    fn reach_from(&mut self, port: usize, remote: Arc<Keys>) -> Result<Reach> {
        let (host, patience) = (&self.initiator.host, self.job.patience);
        let keys = |pinned: &Pinned| Ok(pinned.keys(&host.ports[port].device, patience)?.local);
        let surprise = match self.buffers.iter().map(|it| keys(it)).collect::<Result<Vec<_>>>() {
            Ok(local) if !local.is_empty() => return Ok(Reach { remote, local, staged: false }),
            Ok(_) if self.job.place == Place::Host || self.job.bytes == 0 => None,
            Ok(_) => Some("the GPU memory is neither registered nor prepared".to_owned()),
            Err(error) if error.kind() == NoTransport => Some(error.to_string()),
            Err(error) => return Err(error),
        };
        let bounce = match &mut self.bounce {
            Some(bounce) => bounce,
            vacant => vacant.insert(host.borrow_bounce(self.job.place)?),
        };
        let local = vec![keys(&bounce.pinned)?];
        surprise.inspect(|why| self.report_staging(why));
        Ok(Reach { remote, local, staged: true })
    }

    fn report_staging(&self, why: &str) {
        let reason = format!("staged through host memory: {why}");
        if self.link.reasons.lock().insert(Transport::Rdma, reason.clone().into()).is_none() {
            tracing::warn!(peer = %self.link.address, "RDMA transfers are {reason}");
        }
    }

    fn is_busy(&self) -> bool {
        self.lanes.iter().any(|lane| !lane.in_flight.is_empty())
    }

    /// Whether packets that were sent might yet arrive.
    fn in_doubt(&self) -> bool {
        self.unfenced || self.is_busy()
    }
}

impl Drop for Stripe<'_> {
    fn drop(&mut self) {
        for Lane { rail, connection, in_flight, .. } in self.lanes.drain(..) {
            let idle = Some(connection).filter(|_| in_flight.is_empty());
            self.initiator.rails.lock().take_back(rail, idle);
        }
        if let Some(bounce) = self.bounce.take() {
            self.initiator.host.return_bounce(bounce);
        }
    }
}
