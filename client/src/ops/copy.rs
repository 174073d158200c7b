//! Moving the bytes of a batch: one transfer for each segment that it touches.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use kvmesh_protocol::wire::Epoch;
use kvmesh_protocol::{Extent, Route, pair_runs};
use kvmesh_transfer::{self as transfer, Batch, Memory, Piece, Transport};
use tracing::debug_span;

use super::call::Call;
use crate::buffer::Spans;
use crate::{Error, Result};

/// A store that makes no progress for a third of the call's time, within these bounds, is given up
/// for another replica.
const SHORTEST_STALL: Duration = Duration::from_millis(100);
const LONGEST_STALL: Duration = Duration::from_secs(2);
/// Waking a worker costs about one round trip, so a small batch visits its few stores in turn.
const PARALLEL_FROM_BYTES: u64 = 1 << 20;
const PARALLEL_FROM_SEGMENTS: usize = 4;
const MAX_THREADS: usize = 8;
/// `cudaStreamPerThread`. On a worker it would name that worker's stream, and not the caller's.
const PER_THREAD_STREAM: u64 = 2;

/// What became of one segment's share.
pub(crate) type Moved = Result<Transport, transfer::Error>;

/// Whether to read or write. A write names its epoch.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Read,
    Write(Epoch),
}

#[derive(Default)]
struct Share {
    pieces: Vec<Piece>,
    bytes: u64,
    memory: Option<Memory>,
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
        let mut remote = ranges.iter().flat_map(|range| Extent::runs(extents, range.clone()));
        match (remote.next(), remote.next()) {
            (Some(only), None) => share.add_to_one_run(&spans.runs, only),
            (first, second) => {
                let remote = first.into_iter().chain(second).chain(remote);
                for (local, remote, length) in pair_runs(spans.runs.iter().copied(), remote) {
                    share.pieces.push(Piece { local, remote, length });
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

    /// Moves the bytes, and returns an outcome for each route that had any.
    ///
    /// The buffers whose spans were added must outlive this call, and be targets if it reads.
    pub fn run(&self, call: &Call, direction: Direction) -> Vec<Option<Moved>> {
        let span = debug_span!("copy");
        let _entered = span.enter();
        let outcomes: Vec<_> = self.shares.iter().map(|_| OnceLock::new()).collect();
        let busy: Vec<_> = (0..self.shares.len()).filter(|&at| self.shares[at].bytes > 0).collect();
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(&at) = busy.get(next.fetch_add(1, Ordering::Relaxed)) {
                // Named as the parent, because this may run on another thread.
                let (store, bytes) = (&self.routes[at].address, self.shares[at].bytes);
                let _span = debug_span!(parent: &span, "transfer", %store, bytes).entered();
                outcomes[at].get_or_init(|| self.shares[at].run(call, &self.routes[at], direction));
            }
        };
        let bytes: u64 = self.shares.iter().map(|share| share.bytes).sum();
        let worth_threads = bytes >= PARALLEL_FROM_BYTES || busy.len() >= PARALLEL_FROM_SEGMENTS;
        let may_use_threads = call.handle.stream != PER_THREAD_STREAM;
        let threads =
            if worth_threads && may_use_threads { busy.len().min(MAX_THREADS) } else { 1 };
        call.session.engine.run_parallel(threads, &work);
        outcomes.into_iter().map(OnceLock::into_inner).collect()
    }
}

impl Share {
    /// The usual case, at a fraction of the cost of [`pair_runs`].
    fn add_to_one_run(&mut self, locals: &[(u64, u64)], (start, bytes): (u64, u64)) {
        let mut done = 0;
        for &(local, length) in locals {
            let length = length.min(bytes - done);
            if length > 0 {
                self.pieces.push(Piece { local, remote: start.saturating_add(done), length });
                done += length;
            }
        }
        self.bytes += done;
    }

    #[allow(unsafe_code)]
    fn run(&self, call: &Call, route: &Route, direction: Direction) -> Moved {
        let mut batch = match direction {
            Direction::Read => Batch::read(route.region, &self.pieces, call.deadline),
            Direction::Write(epoch) => {
                let mut batch = Batch::write(route.region, &self.pieces, call.deadline);
                batch.epoch = Some(epoch);
                batch
            }
        };
        batch.memory = self.memory.unwrap_or_default();
        batch.stream = call.handle.stream;
        batch.stall = Some((call.handle.timeout / 3).clamp(SHORTEST_STALL, LONGEST_STALL));
        batch.cancel = call.handle.cancel.as_ref();
        let peer = call.session.engine.peer(&route.address, Some(route.incarnation));
        // SAFETY: every piece lies within a `Source` (for a write) or a `Target` (for a read) that
        // the running put or get borrows, and those types guarantee their memory. Nothing touches
        // the pieces once `transfer` has returned.
        let moved = unsafe { peer.transfer(&batch) };
        match &moved {
            Ok(transport) => match direction {
                Direction::Read => call.session.counters.count_read(*transport, self.bytes),
                Direction::Write(_) => call.session.counters.count_written(*transport, self.bytes),
            },
            Err(error) if is_the_stores_fault(error) && call.check().is_ok() => {
                tracing::debug!(store = %route.address, %error, "a transfer failed");
                call.session.report_unreachable(route.store);
            }
            Err(_) => {}
        }
        moved
    }
}

fn is_the_stores_fault(error: &transfer::Error) -> bool {
    use transfer::ErrorKind::{Denied, TimedOut, Unreachable};
    matches!(error.kind(), Unreachable | TimedOut | Denied)
}

/// Whether trying the same store again is pointless.
pub(crate) fn is_permanent(error: &transfer::Error) -> bool {
    use transfer::ErrorKind::{Denied, Device, Invalid, NoTransport};
    matches!(error.kind(), Invalid | NoTransport | Denied | Device)
}
