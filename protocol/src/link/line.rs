//! Further connections to the leader, each used by one thread at a time.
//!
//! A request that goes through the link's thread wakes two threads more than one that its caller
//! sends and reads itself, which doubles a short round trip. Lines are only that shortcut: they
//! follow no leader, and whatever they leave unanswered goes through the link.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use kvmesh_wire::{codec, frame};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{Call, Reply, Request};

/// Beyond this many threads at once, sharing the link's writes pays better.
const MAX_LINES: usize = 4;
/// A line is opened for calls that follow each other this closely, and closed after this long unused.
const BUSY_WITHIN: Duration = Duration::from_secs(1);
const IDLE_FOR: Duration = Duration::from_secs(10);
/// The pause after a leader has declined a line.
const DECLINED_FOR: Duration = Duration::from_secs(10);

/// An answer that comes within this time is awaited awake, since waking takes a good part of it.
const SPIN: Duration = Duration::from_micros(500);
const READ_BYTES: usize = 32 << 10;
/// A buffer that grew past this is not kept.
const KEPT_BYTES: usize = 256 << 10;

pub(super) struct Line {
    socket: TcpStream,
    generation: u64,
    /// Counts the lines that exist.
    _seat: Arc<()>,
    unsent: Vec<u8>,
    /// Of which the first `received` bytes have arrived.
    inbox: Vec<u8>,
    received: usize,
    last_id: u64,
    is_quick: bool,
}

impl Line {
    /// Sends as much as the socket takes now, and returns the id of the reply.
    pub fn send(&mut self, request: Arc<Request>) -> io::Result<u64> {
        self.last_id += 1;
        frame::append(&Call { id: self.last_id, request }, &mut self.unsent)?;
        self.flush().map(|()| self.last_id)
    }

    /// The next reply, if one comes within `patience`.
    pub fn receive(&mut self, patience: Duration) -> io::Result<Option<Reply>> {
        let began = Instant::now();
        let spin = if self.is_quick { SPIN } else { Duration::ZERO };
        loop {
            let reply = self.try_receive()?;
            let waited = began.elapsed();
            if reply.is_some() || waited >= patience {
                self.is_quick = waited < SPIN;
                return Ok(reply);
            }
            if waited < spin {
                std::thread::yield_now();
            } else {
                self.sleep(patience - waited)?;
            }
        }
    }

    fn try_receive(&mut self) -> io::Result<Option<Reply>> {
        self.flush()?;
        loop {
            if let Some((body, length)) = frame::first(&self.inbox[..self.received])? {
                let reply = codec::decode(body)?;
                self.inbox.copy_within(length..self.received, 0);
                self.received -= length;
                return Ok(Some(reply));
            }
            if self.received == self.inbox.len() {
                self.inbox.resize(READ_BYTES.max(2 * self.received), 0);
            }
            match moved(self.socket.read(&mut self.inbox[self.received..]))? {
                0 => return Ok(None),
                bytes => self.received += bytes,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        if !self.unsent.is_empty() {
            let bytes = moved(self.socket.write(&self.unsent))?;
            self.unsent.drain(..bytes);
        }
        Ok(())
    }

    fn sleep(&self, longest: Duration) -> io::Result<()> {
        let writable = if self.unsent.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
        let longest = Timespec::try_from(longest).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&self.socket, PollFlags::IN | writable)], Some(&longest)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

/// The bytes that a call on a non-blocking socket moved. Its end is an error.
fn moved(outcome: io::Result<usize>) -> io::Result<usize> {
    match outcome {
        Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
        other => other,
    }
}

/// A link's lines between uses.
#[derive(Default)]
pub(super) struct Lines {
    /// Changes whenever the link lets go of a leader, and so before it hears from a later one.
    generation: AtomicU64,
    seats: Arc<()>,
    pool: Mutex<Pool>,
}

#[derive(Default)]
struct Pool {
    /// Each with when it was last used.
    idle: Vec<(Line, Instant)>,
    missed_at: Option<Instant>,
    /// No line is asked for until then.
    quiet_until: Option<Instant>,
}

/// Why a caller gets no line.
#[derive(PartialEq)]
pub(super) enum Lack {
    NotWorthOne,
    /// The caller should ask the link to open one.
    OneIsWanted,
}

impl Lines {
    pub fn take(&self) -> Result<Line, Lack> {
        let mut pool = self.pool.lock();
        if let Some((line, _)) = pool.idle.pop() {
            return Ok(line);
        }
        let now = Instant::now();
        let is_busy = pool.missed_at.replace(now).is_some_and(|at| now - at < BUSY_WITHIN);
        let has_room = Arc::strong_count(&self.seats) <= MAX_LINES;
        if !is_busy || !has_room || pool.quiet_until.is_some_and(|until| now < until) {
            return Err(Lack::NotWorthOne);
        }
        pool.quiet_until = Some(now + DECLINED_FOR);
        Err(Lack::OneIsWanted)
    }

    /// Takes back a line on which nothing is unanswered.
    pub fn put_back(&self, mut line: Line) {
        line.unsent.shrink_to(KEPT_BYTES);
        if line.inbox.len() > KEPT_BYTES {
            line.inbox = Vec::new();
        }
        let mut pool = self.pool.lock();
        if self.is_current(&line) && line.received == 0 {
            pool.idle.push((line, Instant::now()));
        }
    }

    /// Adds a non-blocking connection to the leader that the link has now.
    pub fn add(&self, socket: TcpStream) {
        self.pool.lock().quiet_until = None;
        self.put_back(Line {
            socket,
            generation: self.generation.load(Ordering::SeqCst),
            _seat: self.seats.clone(),
            unsent: Vec::new(),
            inbox: Vec::new(),
            received: 0,
            last_id: super::search::VIEW_CALL,
            is_quick: true,
        });
    }

    pub fn is_current(&self, line: &Line) -> bool {
        line.generation == self.generation.load(Ordering::SeqCst)
    }

    /// Closes the idle lines, and outdates those in use.
    pub fn outdate(&self) {
        let mut pool = self.pool.lock();
        self.generation.fetch_add(1, Ordering::SeqCst);
        *pool = Pool::default();
    }

    pub fn close_unused(&self) {
        self.pool.lock().idle.retain(|(_, used_at)| used_at.elapsed() < IDLE_FOR);
    }
}
