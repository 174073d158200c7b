//! Moving one segment's share of a batch, and what that shows of its store.
//!
//! A transfer succeeds or fails whole. So a share that would take a good part of the time left is
//! moved in slices, and those that ended before a failure or the deadline count.

use std::time::{Duration, Instant};

use kvmesh_protocol::Route;
use kvmesh_protocol::wire::Epoch;
use kvmesh_transfer::{self as transfer, Batch, Memory, Piece, Transport};

use super::call::Call;
use super::pace::Pace;
use crate::session::{ANSWER_WITHIN, Flow, Standing};
use crate::{Error, ErrorKind};

/// A store that makes no progress for a third of the call's time, within these bounds, is given up.
const SHORTEST_STALL: Duration = Duration::from_millis(100);
const LONGEST_STALL: Duration = Duration::from_secs(2);
/// A store that is known to be unreachable is still tried this long, as it may just have healed.
const UNREACHABLE_STALL: Duration = Duration::from_millis(250);
/// A slice should take this part of the time left. Each costs a round trip, hence the two bounds.
const SLICE_DIVISOR: u32 = 32;
const SHORTEST_SLICE: Duration = Duration::from_millis(20);
const SMALLEST_SLICE_BYTES: u64 = 1 << 20;

/// Whether to read or write. A write names its epoch.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Read,
    Write(Epoch),
}

#[derive(Default)]
pub(super) struct Share {
    pub pieces: Vec<Piece>,
    pub bytes: u64,
    pub memory: Option<Memory>,
    /// Whether it must wait for the caller's CUDA stream, which staging memory need not.
    pub follows_stream: bool,
}

/// What became of a share.
#[derive(Default)]
pub(super) struct Moved {
    pub transport: Option<Transport>,
    /// This many bytes from its start are at their destination.
    pub arrived_bytes: u64,
    pub failure: Option<Failure>,
}

pub(crate) struct Failure {
    pub error: transfer::Error,
    pub cause: Cause,
    /// No byte past this many from the share's start was touched.
    pub(super) begun_bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cause {
    /// The store was given up for being slow.
    Abandoned,
    /// The store was known to be unreachable, and still is.
    StillUnreachable,
    Other,
}

impl Failure {
    /// Whether trying the same store again is pointless.
    pub fn is_permanent(&self) -> bool {
        use transfer::ErrorKind::{Denied, Device, Invalid, NoTransport};
        self.cause == Cause::StillUnreachable
            || matches!(self.error.kind(), Invalid | NoTransport | Denied | Device)
    }

    pub fn to_error(&self) -> Error {
        if self.cause != Cause::StillUnreachable || self.error.kind() == transfer::ErrorKind::Denied
        {
            return self.error.clone().into();
        }
        let advice = "`kvmesh doctor` on this host tests each store";
        let text =
            format!("this client cannot reach a store that it needs ({}); {advice}", self.error);
        Error::new(ErrorKind::Transfer, text)
    }
}

impl Share {
    #[allow(unsafe_code)]
    pub fn run(
        &self,
        call: &Call,
        route: &Route,
        direction: Direction,
        may_abandon: bool,
    ) -> Moved {
        let (links, timeout) = (&call.session.links, call.handle.timeout);
        let flow = if matches!(direction, Direction::Read) { Flow::Read } else { Flow::Write };
        let pace = Pace::new(links, route, flow, timeout, may_abandon);
        let is_unreachable = || links.health.lock().standing(route.store) == Standing::Unreachable;
        let was_unreachable = is_unreachable();
        let longest = if was_unreachable { UNREACHABLE_STALL } else { LONGEST_STALL };
        let stall = (timeout / 3).clamp(SHORTEST_STALL, longest);
        let goes_on = |bytes| pace.goes_on(bytes);
        let mut batch = self.batch(call, route, direction);
        batch.stall = Some(stall);
        batch.observe(&goes_on);
        let peer = call.session.engine.peer(&route.address, Some(route.incarnation));

        let (mut moved, mut rest) = (Moved::default(), &self.pieces[..]);
        while !rest.is_empty() {
            let (count, bytes) =
                next_slice(call, route, flow, rest, self.bytes - moved.arrived_bytes);
            let slice = rest.split_off(..count).expect("a slice is part of the rest");
            let is_first_of_several = moved.transport.is_none() && !rest.is_empty();
            // SAFETY: every piece lies within a `Source` (for a write) or a `Target` (for a read)
            // that the running put or get borrows, and those types guarantee their memory. Nothing
            // touches the pieces once `transfer` has returned.
            let mut transfer = || unsafe {
                if is_first_of_several {
                    peer.wait_for_stream(&mut batch)?;
                }
                let started = Instant::now();
                Ok((peer.transfer(&batch.slice(slice))?, started.elapsed()))
            };
            match transfer() {
                Ok((transport, took)) => {
                    pace.note_success(bytes, took, transport);
                    match flow {
                        Flow::Read => call.session.counters.count_read(transport, bytes),
                        Flow::Write => call.session.counters.count_written(transport, bytes),
                    }
                    moved.transport = Some(transport);
                    moved.arrived_bytes += bytes;
                }
                Err(error) => {
                    // A probe may have reached the store meanwhile.
                    let is_still_unreachable = was_unreachable && is_unreachable();
                    let cause = match blame(call, route, &error, stall, &pace) {
                        true if is_still_unreachable => Cause::StillUnreachable,
                        false if pace.is_abandoned() => Cause::Abandoned,
                        _ => Cause::Other,
                    };
                    let begun_bytes = moved.arrived_bytes + bytes;
                    return Moved { failure: Some(Failure { error, cause, begun_bytes }), ..moved };
                }
            }
        }
        moved
    }

    fn batch<'a>(&'a self, call: &'a Call, route: &Route, direction: Direction) -> Batch<'a> {
        let mut batch = match direction {
            Direction::Read => Batch::read(route.region, &self.pieces, call.copy_deadline),
            Direction::Write(epoch) => {
                let mut batch = Batch::write(route.region, &self.pieces, call.copy_deadline);
                batch.epoch = Some(epoch);
                batch
            }
        };
        batch.memory = self.memory.unwrap_or_default();
        batch.stream = call.handle.stream;
        batch.cancel = call.handle.cancel.as_ref();
        if !self.follows_stream {
            batch.skip_stream();
        }
        batch
    }
}

/// How many of the `rest` of the pieces, which have this many `bytes`, to move next, and their bytes.
fn next_slice(call: &Call, route: &Route, flow: Flow, rest: &[Piece], bytes: u64) -> (usize, u64) {
    if bytes <= SMALLEST_SLICE_BYTES {
        return (rest.len(), bytes);
    }
    // Where the rate is unknown, the smallest slice measures it.
    let rate = call.session.links.health.lock().rate(route.store, flow).unwrap_or(0.0);
    let left = call.copy_deadline.saturating_duration_since(Instant::now());
    let time = (left / SLICE_DIVISOR).max(SHORTEST_SLICE);
    let wanted = ((rate * time.as_secs_f64()) as u64).max(SMALLEST_SLICE_BYTES);
    if bytes <= wanted {
        return (rest.len(), bytes);
    }
    let mut taken = 0;
    let fits = |piece: &&Piece| {
        let fits = taken == 0 || taken + piece.length <= wanted;
        taken += if fits { piece.length } else { 0 };
        fits
    };
    (rest.iter().take_while(fits).count(), taken)
}

/// Lowers the store's standing as far as the failure shows. Returns whether it did not answer.
fn blame(
    call: &Call,
    route: &Route,
    error: &transfer::Error,
    stall: Duration,
    pace: &Pace,
) -> bool {
    use transfer::ErrorKind::{Denied, TimedOut, Unreachable};
    tracing::debug!(store = %route.address, %error, "a transfer failed");
    if pace.is_abandoned() || call.check_may_copy().is_err() {
        pace.note_unfinished();
        return false;
    }
    let standing = match error.kind() {
        TimedOut if stall >= ANSWER_WITHIN => Standing::Unreachable,
        TimedOut | Unreachable | Denied => Standing::Doubtful,
        _ => return false,
    };
    call.session.links.health.lock().note_trouble(route.into(), standing, Instant::now());
    call.session.links.start_probes();
    true
}
