//! The socket to the leader, shared by the background task and the threads that make calls.
//!
//! Handing a call to the background task and getting its answer back wakes two threads, which
//! roughly doubles a short round trip. So a caller writes its request itself, and one blocked
//! caller at a time reads the socket, delivering whatever answers arrive. The background task is
//! woken only for I/O that no caller is doing. It waits on an epoll instance that holds just this
//! socket, so that any thread can change what wakes it without waking it.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use kvmesh_protocol::Request;
use kvmesh_wire::frame::Splitter;
use kvmesh_wire::stream::Stream;
use kvmesh_wire::tls::{Session, Tls};
use parking_lot::{Mutex, MutexGuard};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::Notify;

use crate::calls::{Callback, Calls, RequestId};
use crate::error::RpcError;

/// With more calls open than this, the background task writes them, many in one system call.
const MAX_DIRECT_CALLS: usize = 4;
/// How long a caller reads the socket before it leaves that to the background task. While it reads,
/// it does not notice a timeout or a failover.
const DIRECT_READ_TIMEOUT: Duration = Duration::from_millis(10);
/// How long a caller busy-polls, as long as answers come within this time.
const BUSY_POLL_FOR: Duration = Duration::from_micros(500);
const READ_BYTES: usize = 64 << 10;
/// The most reads in a row by the background task, whose thread has other work too.
const READS_PER_TURN: usize = 16;
/// The events that always wake the background task.
const BASE_INTEREST: EventFlags = EventFlags::RDHUP.union(EventFlags::ET);

/// Encryption, and the ways to shorten a blocking call. By default none is used.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// What connections are encrypted with.
    pub tls: Option<Tls>,
    /// Callers use the socket on their own threads. Otherwise the background task does all I/O.
    pub direct_calls: bool,
    /// A caller that reads the socket busy-polls it briefly before it sleeps.
    pub busy_poll: bool,
}

pub(crate) struct Connection {
    state: Mutex<State>,
    /// Calls that found the state locked. Whoever locks it next opens them first.
    post: mpsc::Sender<Posted>,
    /// Readable when the socket has an event that the background task must handle.
    pub epoll: Arc<OwnedFd>,
    /// Tells the background task that it has work other than I/O.
    pub wake_driver: Notify,
    options: Options,
}

type Posted = (Arc<Request>, Instant, Callback);

#[derive(Default)]
struct State {
    calls: Calls,
    posted: Option<mpsc::Receiver<Posted>>,
    socket: Option<Socket>,
    /// A caller is reading the socket. No other thread may, or that caller could sleep on although
    /// its answer has been taken.
    caller_is_reading: bool,
    /// When that caller should have stopped. If it has not, it is not getting to run.
    caller_is_late_at: Option<Instant>,
    /// Some unanswered call has no thread that will read the socket for it.
    needs_reader: bool,
    /// The last answer that a caller read took longer than [`BUSY_POLL_FOR`].
    is_slow: bool,
    is_closed: bool,
}

struct Socket {
    stream: Arc<TcpStream>,
    tls: Option<Session>,
    /// Room for one read. It exceeds what TLS decrypts at a time, so no answer stays behind there,
    /// unseen by `poll`.
    scratch: Box<[u8]>,
    /// The start of a frame whose end has yet to arrive.
    received: BytesMut,
    interest: EventFlags,
}

impl Connection {
    pub fn new(options: Options) -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let (post, posted) = mpsc::channel();
        let state = Mutex::new(State { posted: Some(posted), ..State::default() });
        Ok(Self { state, post, epoll, wake_driver: Notify::new(), options })
    }

    /// Changes the state, and then acts on the change. Callbacks run once the lock is released.
    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        self.update_locked(self.state.lock(), change)
    }

    fn update_locked<R>(
        &self,
        mut state: MutexGuard<State>,
        change: impl FnOnce(&mut State) -> R,
    ) -> R {
        let (next_tick, had_view) = (state.calls.next_tick(), state.calls.view.is_some());
        while let Some(call) = state.posted.as_ref().and_then(|posted| posted.try_recv().ok()) {
            self.open(&mut state, call, false);
        }
        let result = change(&mut state);
        state.needs_reader &= state.calls.awaits_reply();
        if state.update_interest(&self.epoll).is_err() {
            state.calls.disconnect();
        }
        let is_lost = state.calls.detector().is_none() && state.close_socket(&self.epoll);
        let has_news =
            state.calls.next_tick() != next_tick || (state.calls.view.is_some() && !had_view);
        let finished = std::mem::take(&mut state.calls.finished);
        drop(state);
        if is_lost || has_news {
            self.wake_driver.notify_one();
        }
        finished.into_iter().for_each(|(done, answer)| done(answer));
        result
    }

    /// Gives the background task the state machine.
    pub fn with_calls<R>(&self, work: impl FnOnce(&mut Calls) -> R) -> R {
        self.update(|state| {
            let result = work(&mut state.calls);
            state.needs_reader |= state.calls.detector().is_some_and(|it| it.awaits_ping());
            result
        })
    }

    /// Opens a call, for which the caller means to call [`Self::read_answer`].
    pub fn send(&self, request: Arc<Request>, deadline: Instant, done: Callback) -> RequestId {
        self.update(|state| self.open(state, (request, deadline, done), true))
    }

    /// Opens a call that nobody blocks on. It never waits for the lock, whose holder may be coding
    /// a large message, because destructors and async tasks call it.
    pub fn post(&self, request: Arc<Request>, deadline: Instant, done: Callback) {
        let call = (request, deadline, done);
        match self.state.try_lock() {
            Some(state) => _ = self.update_locked(state, |state| self.open(state, call, false)),
            None => {
                _ = self.post.send(call);
                self.wake_driver.notify_one();
            }
        }
    }

    fn open(&self, state: &mut State, call: Posted, will_wait: bool) -> RequestId {
        let (request, deadline, done) = call;
        let id = state.calls.open(request, deadline, done, Instant::now());
        state.needs_reader |= !(will_wait && self.options.direct_calls);
        if state.is_closed {
            state.calls.fail_all(&RpcError::Closed);
        } else if self.options.direct_calls && state.calls.open_count() <= MAX_DIRECT_CALLS {
            state.write();
        }
        id
    }

    /// Reads the socket on this thread until call `id` has ended. It returns sooner if that takes
    /// long or another caller is reading, and the call is then some other thread's to finish.
    pub fn read_answer(&self, id: RequestId) {
        let reading = self.update(|state| {
            let may_read = self.options.direct_calls && !state.caller_is_reading;
            let socket = state.socket.as_ref().filter(|_| may_read && state.calls.is_open(id));
            if socket.is_some() {
                state.caller_is_reading = true;
                state.caller_is_late_at = Some(Instant::now() + 2 * DIRECT_READ_TIMEOUT);
            }
            state.needs_reader |= socket.is_none() && state.calls.is_open(id);
            socket.map(|socket| (socket.stream.clone(), state.is_slow))
        });
        let Some((stream, is_slow)) = reading else { return };
        let (began, busy_polls) = (Instant::now(), self.options.busy_poll && !is_slow);
        loop {
            if !busy_polls || began.elapsed() >= BUSY_POLL_FOR {
                is_readable_within(&stream, DIRECT_READ_TIMEOUT.saturating_sub(began.elapsed()));
            } else if !is_readable_within(&stream, Duration::ZERO) {
                std::thread::yield_now();
                continue;
            }
            let goes_on = self.update(|state| {
                state.read();
                let is_current =
                    state.socket.as_ref().is_some_and(|it| Arc::ptr_eq(&it.stream, &stream));
                let (is_open, waited) = (state.calls.is_open(id), began.elapsed());
                state.is_slow = waited >= BUSY_POLL_FOR;
                state.caller_is_reading = is_open && is_current && waited < DIRECT_READ_TIMEOUT;
                state.needs_reader |= is_open && !state.caller_is_reading;
                state.caller_is_reading
            });
            if !goes_on {
                return;
            }
        }
    }

    /// Does the background task's share of the I/O, without blocking.
    pub fn drive(&self) {
        let mut events = Vec::with_capacity(1);
        _ = epoll::wait(
            &self.epoll,
            rustix::buffer::spare_capacity(&mut events),
            Some(&Timespec::default()),
        );
        let has_ended = events.iter().any(|event| { event.flags }.contains(EventFlags::RDHUP));
        self.update(State::write);
        // At the end of the stream a reading caller wakes anyway.
        let read = |state: &mut State| {
            let is_late = || state.caller_is_late_at <= Some(Instant::now());
            (has_ended || !state.caller_is_reading || is_late()) && state.read()
        };
        if (0..READS_PER_TURN).all(|_| self.update(read)) {
            self.wake_driver.notify_one();
        }
    }

    /// Switches to `stream`, a non-blocking connection to a leader that speaks protocol `version`.
    pub fn replace_socket(&self, stream: Stream<TcpStream>, version: u16) {
        let Stream { socket: stream, tls } = stream;
        self.update(|state| {
            state.close_socket(&self.epoll);
            state.calls.disconnect();
            if epoll::add(&self.epoll, &stream, EventData::new_u64(0), BASE_INTEREST).is_ok() {
                let (stream, scratch) = (Arc::new(stream), vec![0; READ_BYTES].into());
                let received = BytesMut::new();
                state.socket =
                    Some(Socket { stream, tls, scratch, received, interest: BASE_INTEREST });
                state.calls.connect(version, Instant::now());
                state.needs_reader = true;
            }
        });
    }

    /// Fails all calls, now and from now on.
    pub fn close(&self) {
        self.update(|state| {
            // With the receiver gone, a call that is posted from now on is dropped at once.
            (state.is_closed, state.posted) = (true, None);
            state.calls.disconnect();
            state.calls.fail_all(&RpcError::Closed);
        });
    }
}

impl State {
    /// Writes as much as the socket takes.
    fn write(&mut self) {
        let Some(Socket { stream, tls, .. }) = &mut self.socket else { return };
        while let unsent @ [_, ..] = self.calls.unsent() {
            let written = match tls {
                Some(session) => session.write(&mut &**stream, unsent),
                None => (&**stream).write(unsent),
            };
            match written {
                Ok(bytes @ 1..) => self.calls.note_sent(bytes),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                _ => self.calls.disconnect(),
            }
        }
    }

    /// Reads once, and returns whether there may be more.
    fn read(&mut self) -> bool {
        let Some(Socket { stream, tls, scratch, received, .. }) = &mut self.socket else {
            return false;
        };
        let read = match tls {
            Some(session) => session.read(&mut &**stream, scratch),
            None => (&**stream).read(scratch),
        };
        let outcome = read.and_then(|bytes| {
            received.extend_from_slice(&scratch[..bytes]);
            let now = Instant::now();
            while let Some(frame) = Splitter.decode(received)? {
                self.calls.receive(&frame, now);
                // A large answer's buffer is not kept.
                if frame.len() > READ_BYTES {
                    *received = received[..].into();
                }
            }
            Ok(bytes)
        });
        match outcome {
            Ok(1..) => return true,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => self.calls.disconnect(),
        }
        false
    }

    /// Has the background task woken for exactly the I/O that is left to it.
    fn update_interest(&mut self, epoll: &OwnedFd) -> io::Result<()> {
        let Some(socket) = &mut self.socket else { return Ok(()) };
        let mut interest = BASE_INTEREST;
        interest.set(EventFlags::IN, self.needs_reader && !self.caller_is_reading);
        interest.set(EventFlags::OUT, !self.calls.unsent().is_empty());
        if std::mem::replace(&mut socket.interest, interest) != interest {
            epoll::modify(epoll, &socket.stream, EventData::new_u64(0), interest)?;
        }
        Ok(())
    }

    /// Returns whether there was a socket. Dropping it would not be enough, because a reading
    /// caller or a forked child may hold it open.
    fn close_socket(&mut self, epoll: &OwnedFd) -> bool {
        let Some(Socket { stream, .. }) = self.socket.take() else { return false };
        _ = epoll::delete(epoll, &stream);
        _ = stream.shutdown(Shutdown::Both);
        true
    }
}

/// An error counts as readable, because the read that follows will show it.
fn is_readable_within(stream: &TcpStream, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).unwrap_or_default();
    poll(&mut [PollFd::new(stream, PollFlags::IN)], Some(&timeout)) != Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_posted_call_does_not_wait_for_the_lock_and_keeps_its_place() {
        let connection = Connection::new(Options::default()).unwrap();
        let (deadline, (ended, order)) =
            (Instant::now() + Duration::from_secs(60), mpsc::channel());
        let done = |name: &'static str| -> Callback {
            let ended = ended.clone();
            Box::new(move |_| ended.send(name).unwrap())
        };
        connection.with_calls(|_| connection.post(Request::Status.into(), deadline, done("first")));
        connection.send(Request::Status.into(), deadline, done("second"));
        connection.close();
        assert_eq!(order.try_iter().collect::<Vec<_>>(), ["first", "second"]);
    }
}
