//! Posting one job's chains on one rail, and reaping their completions.
//!
//! A *lane* is a queue pair that the job has checked out. No other job uses it meanwhile, so the
//! job can cancel at any moment by destroying it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::backlog::Backlog;
use super::bounce::{BounceBuffer, SLOTS};
use super::chain::{CHAIN_BYTES, Chain, Keys, Slice};
use super::initiator::RailConnection;
use super::nics::Nics;
use super::topology::Rail;
use super::verbs::{Completion, Sge};
use crate::transport::{Context, Job};
use crate::types::{Direction, Place};
use crate::{Error, ErrorKind, Result, Transport};

/// What the rails of one job share.
pub(super) struct Work<'a> {
    pub nics: &'a Nics,
    pub context: &'a dyn Context,
    pub job: &'a Job<'a>,
    pub backlog: Backlog<'a>,
    /// Every chain is built here in turn.
    chain: Chain,
    bounce: Option<BounceBuffer>,
    free_slots: Vec<usize>,
}

/// The keys with which a port reaches the job's local memory.
#[derive(Default)]
pub(super) struct LocalKeys {
    /// Of the first few of the backlog's buffers.
    direct: Vec<Arc<Keys>>,
    /// The bounce buffer's, if the bytes go through it.
    staged: Option<Arc<Keys>>,
    needs_probe: bool,
}

impl<'a> Work<'a> {
    pub fn new(
        nics: &'a Nics,
        context: &'a dyn Context,
        job: &'a Job,
        backlog: Backlog<'a>,
    ) -> Self {
        let (chain, free_slots) = (Chain::default(), Vec::new());
        Self { nics, context, job, backlog, chain, bounce: None, free_slots }
    }

    pub fn bounce(&mut self) -> Result<&BounceBuffer> {
        match &mut self.bounce {
            Some(bounce) => Ok(bounce),
            vacant => {
                self.free_slots.extend(0..SLOTS);
                Ok(vacant.insert(self.nics.borrow_bounce(self.job.place)?))
            }
        }
    }

    /// Brings `keys` up to date with the backlog's buffers, or else makes them the bounce buffer's.
    /// Returns false, with keys that must not be used, if `port` is still registering a buffer and
    /// the job `can_wait` for that.
    pub fn update_keys(
        &mut self,
        port: usize,
        keys: &mut LocalKeys,
        can_wait: bool,
    ) -> Result<bool> {
        let unexpected = match self.add_direct_keys(port, keys) {
            Ok(true) if !keys.direct.is_empty() => {
                keys.staged = None;
                return Ok(true);
            }
            Ok(true) if self.job.place == Place::Host || self.job.bytes == 0 => None,
            Ok(true) => Some("the GPU memory is neither registered nor prepared".to_owned()),
            Ok(false) if can_wait => return Ok(false),
            Ok(false) => Some(format!("{} had yet to register it", self.nics.ports[port].name())),
            Err(error) if error.kind() == ErrorKind::NoTransport => Some(error.to_string()),
            Err(error) => return Err(error),
        };
        if keys.staged.is_none() {
            let (device, deadline) = (&self.nics.ports[port].device, self.job.deadline);
            keys.staged = Some(self.bounce()?.range.keys(device, deadline)?.local);
            unexpected.inspect(|why| self.report_staging(why));
        }
        Ok(true)
    }

    /// Returns whether every buffer has keys now.
    fn add_direct_keys(&self, port: usize, keys: &mut LocalKeys) -> Result<bool> {
        keys.needs_probe = self.nics.direct.needs_probe(self.job.place, port)?;
        let mut are_ready = true;
        // All are asked for, so that all start to be registered.
        for buffer in &self.backlog.buffers[keys.direct.len()..] {
            match self.nics.keys_if_ready(buffer, port)? {
                Some(pair) if are_ready => keys.direct.push(pair.local),
                _ => are_ready = false,
            }
        }
        Ok(are_ready)
    }

    fn report_staging(&self, why: &str) {
        let reason = format!("staged through host memory: {why}");
        if self.context.note_degraded(Transport::Rdma, reason.clone()) {
            tracing::warn!(peer = %self.context.address(), "RDMA transfers are {reason}");
        }
    }
}

impl Drop for Work<'_> {
    fn drop(&mut self) {
        if let Some(bounce) = self.bounce.take() {
            self.nics.return_bounce(bounce);
        }
    }
}

struct Lane {
    connection: RailConnection,
    in_flight: VecDeque<Posted>,
    /// Those of all the chains in flight, kept for resending.
    slices: VecDeque<Slice>,
}

/// A chain in flight. One with no slices is a probe of direct access.
#[derive(Default)]
struct Posted {
    slices: usize,
    bytes: usize,
    /// Its slot in the bounce buffer.
    slot: Option<usize>,
}

/// A rail with the connections that one job has checked out on it.
pub(super) struct ActiveRail {
    pub rail: Rail,
    lanes: Vec<Lane>,
    pub local: LocalKeys,
    /// By the index of the region.
    remote: Vec<Arc<Keys>>,
    /// When a chain last completed, or was posted with none in flight.
    heard_at: Instant,
}

/// What one turn on a rail came to.
pub(super) enum Turn {
    Idle,
    Moved,
    Broke(Completion),
}

impl ActiveRail {
    pub fn new(rail: Rail, local: LocalKeys, remote: Vec<Arc<Keys>>) -> Self {
        Self { rail, lanes: Vec::new(), local, remote, heard_at: Instant::now() }
    }

    pub fn add_lane(&mut self, connection: RailConnection) {
        self.lanes.push(Lane { connection, in_flight: VecDeque::new(), slices: VecDeque::new() });
    }

    pub fn lanes(&self) -> usize {
        self.lanes.len()
    }

    pub fn is_busy(&self) -> bool {
        self.lanes.iter().any(|lane| !lane.in_flight.is_empty())
    }

    pub fn is_staged(&self) -> bool {
        self.local.staged.is_some()
    }

    /// When the newest of the connections that are waiting for a probe was made.
    pub fn probing_connection_made_at(&self) -> Option<Instant> {
        let is_probing = |lane: &&Lane| lane.in_flight.front().is_some_and(|it| it.slices == 0);
        self.lanes.iter().filter(is_probing).map(|lane| lane.connection.made_at).max()
    }

    /// Since when chains have been in flight with no completion.
    pub fn silent_since(&self) -> Option<Instant> {
        self.is_busy().then_some(self.heard_at)
    }

    /// For each lane, its connection if that is idle. The others are destroyed, and then their
    /// slices go back to the backlog.
    pub fn release(self, work: &mut Work) -> impl Iterator<Item = Option<RailConnection>> {
        self.lanes.into_iter().map(|Lane { connection, in_flight, slices }| {
            let idle = Some(connection).filter(|_| in_flight.is_empty());
            work.backlog.ready.extend(slices);
            work.free_slots.extend(in_flight.iter().filter_map(|posted| posted.slot));
            idle
        })
    }

    /// Completes at most one chain on each lane and posts at most one, so that lanes take turns and
    /// a faster one gets more. `breaks` is cleared if bytes have landed.
    ///
    /// # Safety
    /// The slices' local memory is valid for the job's direction until the rail is released.
    pub unsafe fn take_turn(&mut self, work: &mut Work, breaks: &mut Vec<Rail>) -> Result<Turn> {
        let was_busy = self.is_busy();
        let (mut has_reaped, mut has_posted) = (false, false);
        for at in 0..self.lanes.len() {
            let lane = &mut self.lanes[at];
            match (!lane.in_flight.is_empty()).then(|| lane.connection.queue_pair.poll()).flatten()
            {
                None => {}
                Some(Completion::Done) => {
                    // SAFETY: guaranteed by the caller.
                    if unsafe { self.reap(at, work) }? > 0 {
                        breaks.clear();
                    }
                    has_reaped = true;
                }
                Some(ending) => return Ok(Turn::Broke(ending)),
            }
            // SAFETY: guaranteed by the caller.
            match unsafe { self.post(at, work) }? {
                Turn::Idle => {}
                Turn::Moved => has_posted = true,
                broke => return Ok(broke),
            }
        }
        if !has_reaped && !has_posted {
            return Ok(Turn::Idle);
        }
        if has_reaped || !was_busy {
            self.heard_at = Instant::now();
        }
        Ok(Turn::Moved)
    }

    /// Retires the lane's oldest chain, and returns its bytes.
    ///
    /// # Safety
    /// As for [`Self::take_turn`], and that chain has completed.
    unsafe fn reap(&mut self, at: usize, work: &mut Work) -> Result<usize> {
        let (lane, job) = (&mut self.lanes[at], work.job);
        let Posted { slices, bytes, slot } = lane.in_flight.pop_front().unwrap_or_default();
        if slices == 0 {
            work.nics.direct.note_success(job.place, self.rail.local);
            self.local.needs_probe = false;
        }
        if let (Some(bounce), Some(slot), Direction::Read) = (&work.bounce, slot, job.direction) {
            // SAFETY: guaranteed by the caller.
            unsafe { bounce.copy(slot, lane.slices.range(..slices), job.direction) }?;
        }
        lane.slices.drain(..slices);
        work.free_slots.extend(slot);
        job.deadline.note_moved(bytes);
        Ok(bytes)
    }

    /// # Safety
    /// As for [`Self::take_turn`].
    unsafe fn post(&mut self, at: usize, work: &mut Work) -> Result<Turn> {
        let lane = &mut self.lanes[at];
        let is_full = lane.in_flight.len() == lane.connection.negotiated.chains_in_flight();
        if is_full || work.backlog.ready.is_empty() {
            return Ok(Turn::Idle);
        }
        if self.local.staged.is_none() && self.local.direct.len() < work.backlog.buffers.len() {
            work.update_keys(self.rail.local, &mut self.local, false)?;
        }
        let Work { job, backlog, chain, bounce, free_slots, .. } = work;
        let RailConnection { queue_pair, negotiated, sink, scratch, .. } = &mut lane.connection;
        let (write, LocalKeys { direct, staged, needs_probe }) =
            (job.direction == Direction::Write, &self.local);
        let uncovered = || Error::declined("the peer's keys do not cover its region");
        let slot = match staged {
            Some(_) if free_slots.is_empty() => return Ok(Turn::Idle),
            Some(_) => Some(free_slots.remove(0)),
            None => None,
        };
        let local = |slice: &Slice, packed: usize| match staged.as_ref().zip(slot) {
            Some((keys, slot)) => keys.at((slot * CHAIN_BYTES + packed) as u64),
            None => {
                let buffer = slice.buffer as usize;
                direct[buffer].at(slice.address - backlog.buffers[buffer].start)
            }
        };
        chain.clear();
        // Staged chains may be in flight, and prove nothing about direct access.
        if *needs_probe && slot.is_none() && lane.in_flight.iter().all(|it| it.slices > 0) {
            // Whatever the job's direction, the NIC reads: a write that is lost on PCIe raises no
            // error.
            let (first, _) = local(&backlog.ready[0], 0).ok_or_else(uncovered)?;
            chain.push(true, Sge { addr: first.address, length: 1, lkey: first.key }, *scratch);
        } else {
            let remote = |slice: &Slice| self.remote[slice.region as usize].at(slice.offset);
            chain
                .cut(&mut backlog.ready, write, negotiated, *sink, local, remote)
                .ok_or_else(uncovered)?;
        }
        if let Some((bounce, slot)) = bounce.as_ref().zip(slot).filter(|_| write) {
            // SAFETY: guaranteed by the caller, and the slot was free.
            unsafe { bounce.copy(slot, chain.slices.iter(), job.direction) }?;
        }
        lane.slices.extend(&chain.slices);
        lane.in_flight.push_back(Posted { slices: chain.slices.len(), bytes: chain.bytes, slot });
        // SAFETY: guaranteed by the caller. A queue pair with chains in flight is destroyed, not
        // checked in, and that happens before the bounce buffer is reused.
        if unsafe { queue_pair.post(&chain.requests, &chain.sges) }.is_err() {
            return Ok(Turn::Broke(Completion::Failed("the device refused a request")));
        }
        backlog.refill(&work.nics.registry);
        Ok(Turn::Moved)
    }
}
