//! The `tcp` transport: a pool of sockets, each answering its requests in order.
//!
//! ```text
//! write:  header, bytes ->        read:  header ->
//!                <- status                      <- status, bytes
//! ```
//!
//! A write's status is sent once its last byte is in the region. Both ends do vectored I/O directly
//! to and from host memory.
//!
//! Without TLS, the listener serves large reads with `sendfile`, which saves a copy. The kernel may read
//! the pages after the region has been retired, so the caller confirms afterwards that it still has
//! access. Writes are always copied into the socket, since the caller may reuse its memory as soon
//! as a cancelled call returns.

use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use kvmesh_wire::{RegionId, frame};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use socket2::Socket;

use super::{Caller, Channel, Context, Driver, Job, Part, ServedBytes, Service};
use crate::fence::{Access, AccessRequest, FencingToken, Refusal};
use crate::sys::socket::FramedSocket;
use crate::sys::threads::cores;
use crate::types::{Deadline, Direction, Place, Sharing, Span, joined};
use crate::{Error, ErrorKind, Result, gpu};

/// The most streams that one job is spread over.
const MAX_STREAMS: usize = 8;

/// Once one peer has this many streams in use, further jobs to it take no workers. So a slow peer
/// cannot occupy the pool that all peers share.
const MAX_BUSY_STREAMS: u64 = 16;

/// A further stream is worth waking a thread for only with at least this much to carry.
const MIN_STREAM_BYTES: u64 = 512 << 10;

/// Bounds on one request, and so on the bytes that a refused write wastes.
const MAX_REQUEST_BYTES: u64 = 256 << 20;
const MAX_REQUEST_PIECES: usize = 1 << 16;

/// A request names one region, so those of a job are pipelined. The ones that are sent ahead, and
/// their statuses, must fit in the sockets' buffers, or both ends would block in sending.
const MAX_PIPELINED_REQUESTS: usize = 32;
const MAX_PIPELINED_READ_PIECES: usize = 512;

/// `sendfile` costs a confirming round trip for each job and a system call for each extent, so it
/// is used only from these sizes on.
const MIN_SENDFILE_JOB_BYTES: u64 = 1 << 20;
const MIN_SENDFILE_EXTENT_BYTES: u64 = 32 << 10;

/// Each idle stream costs the peer a descriptor, and may cost it a thread.
const MAX_IDLE_STREAMS: usize = 64;
const MAX_IDLE_TIME: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    direction: Direction,
    region: RegionId,
    token: FencingToken,
    /// Whether the caller will confirm its access after this read, as `sendfile` requires.
    may_sendfile: bool,
    /// Offsets and lengths in the region.
    extents: SmallVec<[(u64, u64); 2]>,
}

pub(crate) type Status = Result<(), Refusal>;

pub(crate) struct Tcp;

impl Driver for Tcp {
    fn channel(&self, _offer: &[u8], _same_host: bool) -> Result<Box<dyn Channel>, String> {
        Ok(Box::new(SocketPool {
            idle: Mutex::default(),
            streams: cores().min(MAX_STREAMS) as u64,
            busy_streams: AtomicU64::new(0),
        }))
    }

    fn service(&self, caller: Caller) -> Option<Box<dyn Service>> {
        Some(Box::new(TcpService { caller, access: None }))
    }
}

struct SocketPool {
    /// The most recently used one last.
    idle: Mutex<Vec<(FramedSocket, Instant)>>,
    streams: u64,
    busy_streams: AtomicU64,
}

impl SocketPool {
    fn take(&self, context: &dyn Context, deadline: &Deadline) -> Result<FramedSocket> {
        while let Some((stream, _)) = { self.idle.lock().pop() } {
            if !stream.watch().has_hung_up() {
                return Ok(stream);
            }
        }
        context.open_stream(deadline)
    }

    fn put_back(&self, stream: FramedSocket) {
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE_STREAMS {
            idle.push((stream, Instant::now()));
        }
    }

    /// # Safety
    /// As for [`Channel::transfer`].
    unsafe fn request(&self, context: &dyn Context, job: &Job, parts: &[Part]) -> Result<()> {
        let mut stream = self.take(context, job.deadline)?;
        job.deadline.check()?;
        // SAFETY: guaranteed by the caller.
        match unsafe { exchange(&mut stream, job, parts) } {
            Ok(status) => {
                self.put_back(stream);
                Ok(status?)
            }
            Err(error) => {
                stream.abort();
                Err(error.landing_if(job.direction == Direction::Write))
            }
        }
    }
}

impl Channel for SocketPool {
    fn warm(&self, context: &dyn Context, job: &Job) -> Result<()> {
        self.take(context, job.deadline).map(|stream| self.put_back(stream))
    }

    unsafe fn transfer(&self, context: &dyn Context, job: &Job) -> Result<()> {
        let spare = MAX_BUSY_STREAMS.saturating_sub(self.busy_streams.load(Ordering::Relaxed));
        let streams = (job.bytes / MIN_STREAM_BYTES).min(self.streams).min(spare).max(1);
        let shares = Part::split(job.parts, job.bytes.div_ceil(streams), usize::MAX);
        let carry = |share: usize| {
            let requests = Part::split(&shares[share], MAX_REQUEST_BYTES, MAX_REQUEST_PIECES);
            // SAFETY: guaranteed by the caller.
            requests.iter().try_for_each(|parts| unsafe { self.request(context, job, parts) })
        };
        self.busy_streams.fetch_add(streams, Ordering::Relaxed);
        let poll = || drop(job.deadline.check());
        let outcome = context.workers().streams.run_polling(shares.len(), &carry, &poll);
        self.busy_streams.fetch_sub(streams, Ordering::Relaxed);
        outcome.map_err(|error| match error.kind() {
            ErrorKind::Unreachable => context.explain(error, job),
            _ => error,
        })?;
        if may_sendfile(job) {
            context.check_job(job)?;
        }
        Ok(())
    }

    fn maintain(&self, _context: &dyn Context) {
        self.idle.lock().retain(|(_, since)| since.elapsed() < MAX_IDLE_TIME);
    }
}

fn may_sendfile(job: &Job) -> bool {
    job.direction == Direction::Read
        && job.first_region().sharing == Sharing::Memfd
        && job.bytes >= MIN_SENDFILE_JOB_BYTES
}

/// # Safety
/// As for [`Channel::transfer`].
unsafe fn exchange(stream: &mut FramedSocket, job: &Job, parts: &[Part]) -> Result<Status> {
    let is_read = job.direction == Direction::Read;
    let fit = |ahead: &[Part]| {
        let pieces = ahead.iter().filter(|_| is_read).map(|part| part.span.piece_count());
        ahead.len() < MAX_PIPELINED_REQUESTS && pieces.sum::<usize>() <= MAX_PIPELINED_READ_PIECES
    };
    let (mut asked, mut first_refusal) = (0, Ok(()));
    for (next, part) in parts.iter().enumerate() {
        while asked < parts.len() && fit(&parts[next + 1..asked + 1]) {
            // SAFETY: guaranteed by the caller.
            unsafe { ask(stream, job, parts[asked])? };
            asked += 1;
        }
        let status: Status = stream.receive(job.deadline)?;
        if is_read && status.is_ok() {
            // SAFETY: guaranteed by the caller.
            unsafe { receive(stream, part.span, job.place, job.deadline)? };
        }
        first_refusal = first_refusal.and(status);
    }
    Ok(first_refusal)
}

/// # Safety
/// As for [`Channel::transfer`].
unsafe fn ask(stream: &mut FramedSocket, job: &Job, Part { region, span }: Part) -> Result<()> {
    let extents = joined(span.iter().map(|piece| (piece.remote, piece.length))).collect();
    let header = Header {
        direction: job.direction,
        region: region.id,
        token: job.token,
        may_sendfile: may_sendfile(job),
        extents,
    };
    if job.direction == Direction::Write {
        // SAFETY: guaranteed by the caller.
        return unsafe { send(stream, &header, span, job.place, job.deadline) };
    }
    stream.send(&header, job.deadline)
}

/// Sends `message` and then the local side of `span`, in one system call where they fit.
///
/// # Safety
/// The span's local ranges are readable memory in `place`.
unsafe fn send(
    stream: &mut FramedSocket,
    message: &impl Serialize,
    span: Span,
    place: Place,
    deadline: &Deadline,
) -> Result<()> {
    let mut framed = Vec::with_capacity(128);
    frame::append(message, &mut framed)?;
    let mut head = Some((framed.as_ptr() as u64, framed.len() as u64));
    // SAFETY: the caller's promise covers the span; `framed` and the staged bytes are alive.
    unsafe {
        match place {
            Place::Gpu(device) if span.bytes > 0 => gpu::stage_out(device, span, |staged| {
                stream.send_ranges(head.take().into_iter().chain([staged]), deadline)
            }),
            _ => stream.send_ranges(head.into_iter().chain(local_ranges(span)), deadline),
        }
    }
}

/// # Safety
/// The span's local ranges are writable memory in `place`.
unsafe fn receive(
    stream: &mut FramedSocket,
    span: Span,
    place: Place,
    deadline: &Deadline,
) -> Result<()> {
    // SAFETY: the caller's promise covers the span, and the staging memory is alive.
    unsafe {
        match place {
            Place::Host => stream.receive_ranges(local_ranges(span), deadline),
            Place::Gpu(device) => gpu::stage_in(device, span, |staging| {
                deadline
                    .check()
                    .and_then(|()| stream.receive_ranges([staging].into_iter(), deadline))
            }),
        }
    }
}

fn local_ranges(span: Span) -> impl Iterator<Item = (u64, u64)> {
    joined(span.iter().map(|piece| (piece.local, piece.length)))
}

/// A socket in mid-request. Shutting it down wakes its thread, and the access ends when that thread
/// drops the admission.
struct ActiveStream(Arc<Socket>);

impl Access for ActiveStream {
    fn abort(&self) -> bool {
        let _ = self.0.shutdown(Shutdown::Both);
        false
    }
}

struct TcpService {
    caller: Caller,
    access: Option<Arc<ActiveStream>>,
}

impl Service for TcpService {
    fn serve_request(&mut self, stream: &mut FramedSocket) -> Result<()> {
        let access =
            self.access.get_or_insert_with(|| Arc::new(ActiveStream(stream.socket.clone())));
        let (caller, deadline) = (&self.caller, Deadline::default());
        let Header { direction, region, token, may_sendfile, extents } =
            stream.receive(&deadline)?;
        let bytes = extents.iter().fold(0, |sum, (_, length)| length.saturating_add(sum));
        if bytes > MAX_REQUEST_BYTES {
            return Err(Error::invalid("a request is over the limit"));
        }
        let request = AccessRequest { caller: caller.incarnation, region: Some(region), token };
        let allowed = caller.rights.check(direction == Direction::Write, "write over tcp");
        let admitted = allowed.and_then(|()| {
            let admission = caller.regions.admit(request, access.clone())?;
            let entry = caller.regions.entry(region)?;
            Ok((admission, entry.info.pieces(&extents, bytes)?.0, entry))
        });
        if admitted.is_ok() {
            let ServedBytes { read, written } = &*caller.served;
            let total = if direction == Direction::Read { read } else { written };
            total.fetch_add(bytes, std::sync::atomic::Ordering::Relaxed);
        }
        match (admitted, direction) {
            (Ok((_admission, pieces, entry)), Direction::Read) => {
                let (span, place) = (Span::new(&pieces, bytes), entry.info.place);
                let worthwhile = may_sendfile
                    && stream.tls.is_none()
                    && bytes >= extents.len() as u64 * MIN_SENDFILE_EXTENT_BYTES;
                if let (true, Some(file)) = (worthwhile, entry.backing.file()) {
                    stream.send(&Status::Ok(()), &deadline)?;
                    return stream.sendfile(file, &extents);
                }
                // SAFETY: the pieces lie in the region, which stays while it is admitted.
                unsafe { send(stream, &Status::Ok(()), span, place, &deadline)? };
            }
            (Ok((admission, pieces, entry)), Direction::Write) => {
                // SAFETY: as above.
                unsafe { receive(stream, Span::new(&pieces, bytes), entry.info.place, &deadline)? };
                drop(admission);
                stream.send(&Status::Ok(()), &deadline)?;
            }
            (Err(refusal), _) => {
                stream.skip(if direction == Direction::Write { bytes } else { 0 }, &deadline)?;
                stream.send(&Status::Err(refusal), &deadline)?;
            }
        }
        Ok(())
    }
}
