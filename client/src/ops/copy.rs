//! Moving the bytes of a batch: one share for each segment that it touches.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use kvmesh_protocol::{Extent, Route, pair_runs};
use kvmesh_transfer::{Memory, Piece, Transport};
use tracing::debug_span;

use super::call::Call;
use super::share::{Direction, Failure, Moved, Share};
use crate::buffer::Spans;
use crate::{Error, Result};

/// Waking a worker costs about one round trip, so a small batch visits its few stores in turn.
const PARALLEL_FROM_BYTES: u64 = 1 << 20;
const PARALLEL_FROM_SEGMENTS: usize = 4;
const JOINED_BYTES: u64 = 8 << 20;
const MAX_THREADS: usize = 8;

/// What became of a plan's replicas.
pub(crate) struct Outcomes(Vec<(Moved, u64)>);

/// A replica whose bytes did not all move.
pub(crate) struct Missed<'a> {
    pub failure: &'a Failure,
    pub may_still_land: bool,
}

impl Outcomes {
    /// What carried the next replica on `route`, which had this many `bytes`. Ask for the replicas
    /// in the order in which they were added.
    pub fn next(&mut self, route: u32, bytes: u64) -> Result<Option<Transport>, Missed<'_>> {
        let (moved, asked) = &mut self.0[route as usize];
        let start = std::mem::replace(asked, *asked + bytes);
        match &moved.failure {
            _ if bytes == 0 => Ok(None),
            Some(failure) if *asked > moved.arrived_bytes => {
                let may_still_land = failure.error.may_still_land() && start < failure.begun_bytes;
                Err(Missed { failure, may_still_land })
            }
            _ => Ok(moved.transport),
        }
    }

    /// The failure on each route, if it had one.
    pub fn failures(&self) -> impl Iterator<Item = Option<&Failure>> {
        self.0.iter().map(|(moved, _)| moved.failure.as_ref())
    }
}

/// The pieces of a batch, in one share for each segment that it touches.
pub(crate) struct CopyPlan<'r> {
    routes: &'r [Route],
    shares: Vec<Share>,
    /// The initial capacity of each share, because reallocating would cost as much as filling it.
    pieces_each: usize,
}

impl<'r> CopyPlan<'r> {
    /// An empty plan, with room for about this many `pieces`.
    pub fn new(routes: &'r [Route], pieces: usize) -> Self {
        let shares = routes.iter().map(|_| Share::default()).collect();
        Self { routes, shares, pieces_each: pieces / routes.len().max(1) }
    }

    /// Pairs `ranges` of a replica, one after the other, with the caller's memory.
    pub fn add(
        &mut self,
        route: u32,
        extents: &[Extent],
        ranges: &[Range<u64>],
        spans: &Spans,
    ) -> Result<()> {
        let share = self.shares.get_mut(route as usize).ok_or(Error::PROTOCOL)?;
        if share.pieces.is_empty() {
            share.pieces.reserve(self.pieces_each);
        }
        let before = share.bytes;
        share.follows_stream |= !spans.is_staging;
        let mut remote = ranges.iter().flat_map(|range| Extent::runs(extents, range.clone()));
        match (remote.next(), remote.next()) {
            (Some(only), None) if !spans.is_staging => add_to_one_run(share, &spans.runs, only),
            (first, second) => {
                let remote = first.into_iter().chain(second).chain(remote);
                for (local, remote, length) in pair_runs(spans.runs.iter().copied(), remote) {
                    match share.pieces.last_mut() {
                        Some(last) if spans.is_staging && continues(last, local, remote) => {
                            last.length += length;
                        }
                        _ => share.pieces.push(Piece { local, remote, length }),
                    }
                    share.bytes += length;
                }
            }
        }
        share.memory = match share.memory {
            Some(memory) if memory != spans.memory => Some(Memory::Detect),
            _ => Some(spans.memory),
        };
        // Extents that are too short would leave part of the object uncopied.
        let wanted: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        if share.bytes - before == wanted { Ok(()) } else { Err(Error::PROTOCOL) }
    }

    /// Says that the caller's CUDA stream has been waited for.
    pub fn skip_stream(&mut self) {
        self.shares.iter_mut().for_each(|share| share.follows_stream = false);
    }

    /// Moves the bytes. A store that proves slow is given up if its route `may_be_abandoned`.
    ///
    /// The buffers whose spans were added must outlive this call, and be targets if it reads.
    pub fn run(
        &self,
        call: &Call,
        direction: Direction,
        may_be_abandoned: impl Fn(&Route) -> bool + Sync,
    ) -> Outcomes {
        let span = debug_span!("copy");
        let _entered = span.enter();
        let outcomes: Vec<_> = self.shares.iter().map(|_| OnceLock::new()).collect();
        let busy: Vec<_> = (0..self.shares.len()).filter(|&at| self.shares[at].bytes > 0).collect();
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(&at) = busy.get(next.fetch_add(1, Ordering::Relaxed)) {
                // Named as the parent, because this may run on another thread.
                let (route, share) = (&self.routes[at], &self.shares[at]);
                let (store, bytes) = (&route.address, share.bytes);
                let _span = debug_span!(parent: &span, "transfer", %store, bytes).entered();
                outcomes[at]
                    .get_or_init(|| share.run(call, route, direction, may_be_abandoned(route)));
            }
        };
        let bytes: u64 = self.shares.iter().map(|share| share.bytes).sum();
        // A store that is waited for however slow it is must not hold up the others.
        let worth_threads = bytes >= PARALLEL_FROM_BYTES
            || busy.len() >= PARALLEL_FROM_SEGMENTS
            || !busy.iter().all(|&at| may_be_abandoned(&self.routes[at]));
        call.run_parallel(if worth_threads { busy.len().min(MAX_THREADS) } else { 1 }, &work);
        Outcomes(outcomes.into_iter().map(|it| (it.into_inner().unwrap_or_default(), 0)).collect())
    }
}

/// Whether a piece can be added to the one before it, which is worth it up to the size at which a
/// GPU's copy engine reaches its full rate.
fn continues(last: &Piece, local: u64, remote: u64) -> bool {
    (last.local + last.length, last.remote.wrapping_add(last.length)) == (local, remote)
        && last.length < JOINED_BYTES
}

/// The usual case, at a fraction of the cost of [`pair_runs`].
fn add_to_one_run(share: &mut Share, locals: &[(u64, u64)], (start, bytes): (u64, u64)) {
    let mut done = 0;
    for &(local, length) in locals {
        let length = length.min(bytes - done);
        if length > 0 {
            share.pieces.push(Piece { local, remote: start.saturating_add(done), length });
            done += length;
        }
    }
    share.bytes += done;
}
