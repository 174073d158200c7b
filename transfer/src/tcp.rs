//! The `tcp` transport: pooled streams, each carrying one request at a time.
//!
//! ```text
//! write:  header, bytes ->        read:  header ->
//!                <- verdict                     <- verdict, bytes
//! ```
//!
//! A write's verdict follows its last byte into the region. Each end does its I/O straight to and
//! from host memory, on the thread that asked or on the stream's own.
//!
//! For a large read the listener lends the socket the region's pages, which saves it a copy. They
//! are then read after it has stopped watching, so the caller ends by asking whether it would still
//! be admitted. A writer never lends: its memory must be free once its call has returned.

use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvmesh_wire::{RegionId, frame};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use socket2::Socket;

use crate::batch::Direction;
use crate::keeper::{Access, Claim, Ticket};
use crate::link::Link;
use crate::message::{Refusal, Request};
use crate::patience::Patience;
use crate::region::{Backing, Place, Sharing};
use crate::seam::{Caller, Driver, Job, Path};
use crate::span::{Span, joined};
use crate::stream::Stream;
use crate::threads::cores;
use crate::{Error, ErrorKind, Piece, Result, copy, gpu};

/// The most streams that one job is spread over.
const MAX_LANES: usize = 8;

/// A further stream pays for its thread's wake-up only with this much to carry.
const MIN_LANE_BYTES: u64 = 512 << 10;

/// Bounds on one request, and so on what a refused write sends in vain.
const MAX_REQUEST_BYTES: u64 = 256 << 20;
const MAX_REQUEST_PIECES: usize = 1 << 16;

/// Lending pays for its closing round trip from this size of job, and for a system call each from
/// this size of extent.
const MIN_LENT_JOB_BYTES: u64 = 1 << 20;
const MIN_LENT_EXTENT_BYTES: u64 = 32 << 10;

/// Small enough for any core's cache, and for the allocator to keep between requests.
const RELAY_BYTES: u64 = 120 << 10;

/// Each idle stream costs the peer a thread.
const MAX_IDLE_STREAMS: usize = 64;
const MAX_IDLE_TIME: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    direction: Direction,
    region: RegionId,
    ticket: Ticket,
    /// Whether the caller will confirm this read.
    may_lend: bool,
    /// Offsets and lengths in the region.
    extents: SmallVec<[(u64, u64); 2]>,
}

pub(crate) type Verdict = Result<(), Refusal>;

pub(crate) struct Tcp;

impl Driver for Tcp {
    fn path(&self, _offer: &[u8], _same_host: bool) -> Result<Box<dyn Path>, String> {
        Ok(Box::new(Pool { idle: Mutex::default(), lanes: cores().min(MAX_LANES) as u64 }))
    }
}

struct Pool {
    /// The most recently used one last.
    idle: Mutex<Vec<(Stream, Instant)>>,
    lanes: u64,
}

impl Pool {
    fn take(&self, link: &Link, patience: &Patience) -> Result<Stream> {
        while let Some((stream, _)) = { self.idle.lock().pop() } {
            if !stream.watch().has_hung_up() {
                return Ok(stream);
            }
        }
        link.dial_stream(patience)
    }

    fn put_back(&self, stream: Stream) {
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE_STREAMS {
            idle.push((stream, Instant::now()));
        }
    }

    /// # Safety
    /// As for [`Path::carry`].
    unsafe fn request(&self, link: &Link, job: &Job, span: Span) -> Result<()> {
        let mut stream = self.take(link, job.patience)?;
        job.patience.check()?;
        // SAFETY: the caller's promise.
        match unsafe { exchange(&mut stream, job, span) } {
            Ok(verdict) => {
                self.put_back(stream);
                Ok(verdict?)
            }
            Err(error) => {
                stream.abort();
                Err(error.landing_if(job.direction == Direction::Write))
            }
        }
    }
}

impl Path for Pool {
    fn warm(&self, link: &Link, job: &Job) -> Result<()> {
        self.take(link, job.patience).map(|stream| self.put_back(stream))
    }

    unsafe fn carry(&self, link: &Link, job: &Job) -> Result<()> {
        let lanes = (job.bytes / MIN_LANE_BYTES).clamp(1, self.lanes);
        let shares = job.span().split(job.bytes.div_ceil(lanes), usize::MAX);
        let outcome = link.core.senders.run(shares.len(), &|lane| {
            let requests = shares[lane].split(MAX_REQUEST_BYTES, MAX_REQUEST_PIECES);
            // SAFETY: the caller's promise.
            requests.into_iter().try_for_each(|span| unsafe { self.request(link, job, span) })
        });
        outcome.map_err(|error| match error.kind() {
            ErrorKind::Unreachable => link.explain(error, job.region.id, job.ticket, job.patience),
            _ => error,
        })?;
        if may_lend(job) {
            link.request::<()>(&Request::Check(Some(job.region.id), job.ticket), job.patience)?;
        }
        Ok(())
    }

    fn tend(&self, _link: &Link) {
        self.idle.lock().retain(|(_, since)| since.elapsed() < MAX_IDLE_TIME);
    }
}

fn may_lend(job: &Job) -> bool {
    job.direction == Direction::Read
        && job.region.sharing == Sharing::Memfd
        && job.bytes >= MIN_LENT_JOB_BYTES
}

/// # Safety
/// As for [`Path::carry`].
unsafe fn exchange(stream: &mut Stream, job: &Job, span: Span) -> Result<Verdict> {
    let extents = joined(span.iter().map(|piece| (piece.remote, piece.length))).collect();
    let header = Header {
        direction: job.direction,
        region: job.region.id,
        ticket: job.ticket,
        may_lend: may_lend(job),
        extents,
    };
    if job.direction == Direction::Write {
        // SAFETY: the caller's promise.
        unsafe { send(stream, &header, span, job.place, job.patience)? };
        return stream.receive(job.patience);
    }
    stream.send(&header, job.patience)?;
    let verdict: Verdict = stream.receive(job.patience)?;
    let awkward = |piece: Piece| copy::is_slow_in_kernel(piece.remote, piece.local);
    let relayed =
        header.may_lend && job.place == Place::Host && span.iter().next().is_some_and(awkward);
    // SAFETY: the caller's promise.
    unsafe {
        match verdict {
            Ok(()) if relayed => relay(stream, span, job.patience)?,
            Ok(()) => receive(stream, span, job.place, job.patience)?,
            Err(_) => {}
        }
    }
    Ok(verdict)
}

/// Receives by way of an aligned buffer that stays in the cache.
///
/// # Safety
/// The span's local ranges are writable host memory.
unsafe fn relay(stream: &mut Stream, span: Span, patience: &Patience) -> Result<()> {
    const ALIGNMENT: u64 = 64;
    let mut buffer = Vec::<u8>::with_capacity((RELAY_BYTES + ALIGNMENT) as usize);
    let start = (buffer.as_mut_ptr() as u64).next_multiple_of(ALIGNMENT);
    for part in span.split(RELAY_BYTES, usize::MAX) {
        patience.check()?;
        // SAFETY: the caller's promise, and the part fits the buffer, which is filled first.
        unsafe {
            stream.receive_ranges([(start, part.bytes)].into_iter(), patience)?;
            copy::streaming(copy::packing(part, start, Direction::Read));
        }
    }
    Ok(())
}

/// Sends `message` and then the local side of `span`, in one system call where they fit.
///
/// # Safety
/// The span's local ranges are readable memory in `place`.
unsafe fn send(
    stream: &mut Stream,
    message: &impl Serialize,
    span: Span,
    place: Place,
    patience: &Patience,
) -> Result<()> {
    let mut framed = Vec::with_capacity(128);
    frame::append(message, &mut framed)?;
    let mut head = Some((framed.as_ptr() as u64, framed.len() as u64));
    // SAFETY: the caller's promise covers the span; `framed` and the staged bytes are alive.
    unsafe {
        match place {
            Place::Gpu(device) if span.bytes > 0 => gpu::stage_out(device, span, |staged| {
                stream.send_ranges(head.take().into_iter().chain([staged]), patience)
            }),
            _ => stream.send_ranges(head.into_iter().chain(local_ranges(span)), patience),
        }
    }
}

/// # Safety
/// The span's local ranges are writable memory in `place`.
unsafe fn receive(stream: &mut Stream, span: Span, place: Place, wait: &Patience) -> Result<()> {
    // SAFETY: the caller's promise covers the span, and the staging memory is alive.
    unsafe {
        match place {
            Place::Host => stream.receive_ranges(local_ranges(span), wait),
            Place::Gpu(device) => gpu::stage_in(device, span, |staging| {
                wait.check().and_then(|()| stream.receive_ranges([staging].into_iter(), wait))
            }),
        }
    }
}

fn local_ranges(span: Span) -> impl Iterator<Item = (u64, u64)> {
    joined(span.iter().map(|piece| (piece.local, piece.length)))
}

/// A stream in mid-request. It has ended only when its thread lets go of the admission.
struct Serving(Arc<Socket>);

impl Access for Serving {
    fn cut(&self) -> bool {
        let _ = self.0.shutdown(Shutdown::Both);
        false
    }
}

/// Serves one stream until it ends.
pub(crate) fn serve(stream: &mut Stream, caller: &Caller) -> Result<()> {
    let (access, patience) = (Arc::new(Serving(stream.socket.clone())), Patience::default());
    loop {
        let Header { direction, region, ticket, may_lend, extents } = stream.receive(&patience)?;
        let bytes = extents.iter().fold(0, |sum, (_, length)| length.saturating_add(sum));
        if bytes > MAX_REQUEST_BYTES {
            return Err(Error::invalid("a request is over the limit"));
        }
        let claim = Claim { caller: caller.incarnation, region: Some(region), ticket };
        let admitted = caller.keeper.admit(claim, access.clone()).and_then(|admission| {
            let entry = caller.keeper.entry(region)?;
            Ok((admission, entry.info.pieces(&extents, bytes)?.0, entry))
        });
        match (admitted, direction) {
            (Ok((_admission, pieces, entry)), Direction::Read) => {
                let (span, place) = (Span::new(&pieces, bytes), entry.info.place);
                let worthwhile = may_lend && bytes >= extents.len() as u64 * MIN_LENT_EXTENT_BYTES;
                if let (true, Backing::Host(memory)) = (worthwhile, &entry.backing) {
                    stream.send(&Verdict::Ok(()), &patience)?;
                    stream.lend(memory.as_fd(), &extents)?;
                    continue;
                }
                // SAFETY: the pieces lie in the region, which stays while it is admitted.
                unsafe { send(stream, &Verdict::Ok(()), span, place, &patience)? };
            }
            (Ok((admission, pieces, entry)), Direction::Write) => {
                // SAFETY: as above.
                unsafe { receive(stream, Span::new(&pieces, bytes), entry.info.place, &patience)? };
                drop(admission);
                stream.send(&Verdict::Ok(()), &patience)?;
            }
            (Err(refusal), _) => {
                stream.skip(if direction == Direction::Write { bytes } else { 0 }, &patience)?;
                stream.send(&Verdict::Err(refusal), &patience)?;
            }
        }
    }
}
