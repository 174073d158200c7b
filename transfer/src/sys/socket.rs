//! Blocking TCP and Unix sockets that carry frames, raw bytes and file descriptors.
//!
//! Their send and receive timeouts are [`POLL_INTERVAL`], so that every wait checks its
//! [`Deadline`].

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use kvmesh_wire::frame::{self, MAX_FRAME_BYTES};
use kvmesh_wire::resolver::Lookup;
use kvmesh_wire::tls::Session;
use kvmesh_wire::{Address, Incarnation, codec};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};

use super::memcpy::{self, Run};
use super::peer_watch::PeerWatch;
use super::socket_dir::SocketDir;
use super::socket_io::{Ranges, Raw, retry_io, vectored};
use super::tls;
use crate::types::{Deadline, POLL_INTERVAL};
use crate::{Error, Result};

/// The most file descriptors in one message.
pub(crate) const MAX_DESCRIPTORS: usize = 64;

/// One read of this size takes a header together with a small payload.
const BUFFER_BYTES: usize = 8 << 10;

/// How long a host may leave packets unanswered before its connections count as broken.
const DEAD_PEER_TIMEOUT: Duration = Duration::from_secs(10);

const MAX_UNSENT_LOOPBACK_BYTES: u32 = 256 << 10;

const LENGTH_BYTES: usize = 4;

/// The abstract Unix socket on which an engine listens for processes on its own host.
pub(crate) fn host_socket_name(incarnation: Incarnation) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0kvmesh-{incarnation}"))
}

pub(crate) struct FramedSocket {
    pub socket: Arc<Socket>,
    pub same_host: bool,
    /// What encrypts a TCP socket, from the end of its handshake.
    pub tls: Option<Session>,
    buffer: Vec<u8>,
    /// The part of `buffer` that has been received and not yet consumed.
    unread: std::ops::Range<usize>,
    descriptors: Vec<OwnedFd>,
    descriptors_lost: bool,
}

impl FramedSocket {
    pub fn new(socket: Socket, peer: &SockAddr) -> io::Result<Self> {
        let same_host = peer.domain() == Domain::UNIX;
        if peer.as_socket().is_some_and(|peer| peer.ip().to_canonical().is_loopback()) {
            // Loopback has no congestion, so pacing such as BBR's only costs time, and a long send
            // queue pushes its bytes out of the CPU cache. Both settings are optional.
            let _ = socket.set_tcp_congestion(b"reno");
            let _ = socket.set_tcp_notsent_lowat(MAX_UNSENT_LOOPBACK_BYTES);
        }
        socket.set_read_timeout(Some(POLL_INTERVAL))?;
        socket.set_write_timeout(Some(POLL_INTERVAL))?;
        if !same_host {
            socket.set_tcp_nodelay(true)?;
            let probes = TcpKeepalive::new()
                .with_time(DEAD_PEER_TIMEOUT)
                .with_interval(DEAD_PEER_TIMEOUT / 5);
            socket.set_tcp_keepalive(&probes.with_retries(5))?;
        }
        let (socket, buffer) = (Arc::new(socket), vec![0; BUFFER_BYTES]);
        Ok(Self {
            socket,
            same_host,
            tls: None,
            buffer,
            unread: 0..0,
            descriptors: Vec::new(),
            descriptors_lost: false,
        })
    }

    /// Connects to the first of the address's IP addresses that accepts.
    pub fn dial(address: &Address, deadline: &Deadline) -> Result<Self> {
        let mut outcome = Err(io::Error::from(io::ErrorKind::AddrNotAvailable).into());
        for target in resolve(address, deadline)? {
            deadline.check()?;
            outcome = Self::connect(&target.into(), deadline).map_err(Error::from);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Connects to `incarnation` if it runs on this host.
    pub fn dial_host(incarnation: Incarnation, deadline: &Deadline) -> Result<Option<Self>> {
        let connect = |address: &SockAddr| Self::connect(address, deadline);
        match connect(&host_socket_name(incarnation)?) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                Ok(SocketDir::from_env()
                    .map_or(Ok(None), |folder| folder.dial(incarnation, connect))?)
            }
            other => Ok(Some(other?)),
        }
    }

    fn connect(target: &SockAddr, deadline: &Deadline) -> io::Result<Self> {
        let stream = Self::new(Socket::new(target.domain(), Type::STREAM, None)?, target)?;
        // The send timeout interrupts `connect`, and calling it again resumes the attempt.
        while let Err(error) = stream.socket.connect(target) {
            match error.raw_os_error() {
                Some(libc::EISCONN) => break,
                Some(libc::EINPROGRESS | libc::EALREADY | libc::EAGAIN | libc::EINTR) => {
                    deadline.check_stall().map_err(io::Error::other)?;
                }
                _ => return Err(error),
            }
        }
        Ok(stream)
    }

    /// From now on a wait ends only when the peer acts or the socket is shut down.
    pub fn clear_timeouts(&self) -> io::Result<()> {
        self.socket.set_read_timeout(None)?;
        self.socket.set_write_timeout(None)
    }

    /// Breaks the connection if sent data stays unacknowledged (`TCP_USER_TIMEOUT`). This suits
    /// only small messages, which the kernel of a paused peer still acknowledges.
    pub fn set_user_timeout(&self) -> io::Result<()> {
        self.socket.set_tcp_user_timeout(Some(DEAD_PEER_TIMEOUT))
    }

    /// Resets the connection, discarding what the kernel has not sent yet.
    pub fn abort(self) {
        let _ = self.socket.set_linger(Some(Duration::ZERO));
    }

    /// Call this before the handshake: its success then proves that the peer's process id had not
    /// been reused.
    pub fn watch(&self) -> PeerWatch {
        PeerWatch::new(&self.socket, self.same_host)
    }

    pub fn with_deadline<'a>(&'a mut self, deadline: &'a Deadline<'a>) -> impl Read + Write + 'a {
        WithDeadline(self, deadline)
    }

    pub fn send(&mut self, message: &impl Serialize, deadline: &Deadline) -> Result<()> {
        Ok(frame::write(&mut self.with_deadline(deadline), message)?)
    }

    pub fn send_with<T: Serialize>(
        &mut self,
        message: &T,
        descriptors: &[OwnedFd],
        deadline: &Deadline,
    ) -> Result<()> {
        if descriptors.is_empty() {
            return self.send(message, deadline);
        }
        let mut bytes = Vec::new();
        frame::append(message, &mut bytes)?;
        let borrowed: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut extra = SendAncillaryBuffer::new(&mut space);
        extra.push(SendAncillaryMessage::ScmRights(&borrowed));
        let sent = retry_io(deadline, || {
            let vectors = [IoSlice::new(&bytes)];
            Ok(rustix::net::sendmsg(&self.socket, &vectors, &mut extra, SendFlags::NOSIGNAL)?)
        })?;
        Ok(self.with_deadline(deadline).write_all(&bytes[sent..])?)
    }

    /// Receives one frame. After a timeout, a later call resumes the same frame.
    pub fn receive<T: DeserializeOwned>(&mut self, deadline: &Deadline) -> Result<T> {
        self.fill(LENGTH_BYTES, deadline)?;
        let length =
            u32::from_le_bytes(std::array::from_fn(|at| self.buffer[self.unread.start + at]));
        if length as usize > MAX_FRAME_BYTES {
            return Err(io::Error::other("it sent a frame over the limit of 64 MiB").into());
        }
        self.fill(LENGTH_BYTES + length as usize, deadline)?;
        let frame = self.consume(LENGTH_BYTES + length as usize);
        Ok(codec::decode(&frame[LENGTH_BYTES..]).map_err(io::Error::from)?)
    }

    /// Whether bytes have been received ahead of the frames taken so far.
    pub fn has_unread(&self) -> bool {
        !self.unread.is_empty() || self.tls.as_ref().is_some_and(Session::has_unread)
    }

    /// The descriptors that came with the frames received so far.
    pub fn take_descriptors(&mut self) -> Result<Vec<OwnedFd>> {
        let descriptors = std::mem::take(&mut self.descriptors);
        if std::mem::take(&mut self.descriptors_lost) {
            return Err(io::Error::from_raw_os_error(libc::EMFILE).into());
        }
        Ok(descriptors)
    }

    /// Sends `(address, length)` ranges of host memory.
    ///
    /// # Safety
    /// The ranges are readable.
    pub unsafe fn send_ranges(&mut self, ranges: impl Ranges, deadline: &Deadline) -> Result<()> {
        if let Some(session) = &mut self.tls {
            // SAFETY: guaranteed by the caller.
            return unsafe { tls::send_ranges(session, &self.socket, ranges, deadline) };
        }
        let socket = self.socket.as_raw_fd();
        // SAFETY: guaranteed by the caller.
        vectored(ranges, deadline, |header| unsafe {
            libc::sendmsg(socket, header, libc::MSG_NOSIGNAL)
        })
    }

    /// Fills `(address, length)` ranges of host memory.
    ///
    /// # Safety
    /// The ranges are writable.
    pub unsafe fn receive_ranges(
        &mut self,
        mut ranges: impl Ranges,
        deadline: &Deadline,
    ) -> Result<()> {
        let mut rest = None;
        while !self.unread.is_empty() {
            let Some((address, length)) = ranges.next() else { return Ok(()) };
            let bytes = self.consume(self.unread.len().min(length as usize));
            let run = Run { from: bytes.as_ptr() as u64, to: address, length: bytes.len() as u64 };
            // SAFETY: guaranteed by the caller. Other threads may use these bytes meanwhile, which
            // `ptr::copy` would not allow.
            unsafe { memcpy::cached(std::iter::once(run)) };
            rest = Some((address + bytes.len() as u64, length - bytes.len() as u64));
        }
        let (socket, ranges) = (self.socket.as_raw_fd(), rest.into_iter().chain(ranges));
        if let Some(session) = &mut self.tls {
            // SAFETY: guaranteed by the caller.
            return unsafe { tls::receive_ranges(session, &self.socket, ranges, deadline) };
        }
        // SAFETY: guaranteed by the caller.
        vectored(ranges, deadline, |header| unsafe { libc::recvmsg(socket, header, 0) })
    }

    /// Sends `(offset, length)` extents of a file without copying them. The kernel reads the pages
    /// when it transmits them, which may be after this returns. It blocks SIGPIPE on the calling
    /// thread, which must be one of the engine's. It bypasses TLS, so the socket must have none.
    pub fn sendfile(&mut self, file: BorrowedFd, extents: &[(u64, u64)]) -> Result<()> {
        assert!(self.tls.is_none(), "sendfile would send in the clear");
        // SAFETY: the set is initialised before use. `sendfile` has no flag against SIGPIPE, and a
        // signal that stays blocked ends with its thread.
        unsafe {
            let mut signals = MaybeUninit::uninit();
            libc::sigemptyset(signals.as_mut_ptr());
            libc::sigaddset(signals.as_mut_ptr(), libc::SIGPIPE);
            libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), std::ptr::null_mut());
        }
        for &(mut offset, length) in extents {
            let end = offset + length;
            while offset < end {
                let left = (end - offset) as usize;
                retry_io(&Deadline::default(), || {
                    Ok(rustix::fs::sendfile(&self.socket, file, Some(&mut offset), left)?)
                })?;
            }
        }
        Ok(())
    }

    /// Receives and discards `bytes`.
    pub fn skip(&mut self, bytes: u64, deadline: &Deadline) -> Result<()> {
        io::copy(&mut self.with_deadline(deadline).take(bytes), &mut io::sink())?;
        Ok(())
    }

    fn consume(&mut self, bytes: usize) -> &[u8] {
        self.unread.start += bytes;
        &self.buffer[self.unread.start - bytes..self.unread.start]
    }

    /// Receives until `wanted` bytes are unread. The buffer grows only as they really arrive.
    fn fill(&mut self, wanted: usize, deadline: &Deadline) -> Result<()> {
        if self.unread.len() < wanted {
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        while self.unread.len() < wanted {
            let size = wanted.min(2 * self.unread.end).max(BUFFER_BYTES);
            self.buffer.resize(size, 0);
            if let Some(session) = &mut self.tls {
                let room = &mut self.buffer[self.unread.end..];
                self.unread.end +=
                    retry_io(deadline, || session.read(&mut Raw(&self.socket), room))?;
                continue;
            }
            let mut space =
                [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
            let mut extra = RecvAncillaryBuffer::new(&mut space);
            self.unread.end += retry_io(deadline, || {
                let vectors = &mut [IoSliceMut::new(&mut self.buffer[self.unread.end..])];
                let flags = RecvFlags::CMSG_CLOEXEC;
                let received = rustix::net::recvmsg(&self.socket, vectors, &mut extra, flags)?;
                self.descriptors_lost |= received.flags.contains(ReturnFlags::CTRUNC);
                Ok(received.bytes)
            })?;
            for message in extra.drain() {
                if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                    self.descriptors.extend(descriptors);
                    self.descriptors.truncate(MAX_DESCRIPTORS);
                }
            }
        }
        Ok(())
    }
}

fn resolve(address: &Address, deadline: &Deadline) -> Result<Vec<SocketAddr>> {
    let lookup = Lookup::start(address);
    while !lookup.wait(POLL_INTERVAL) {
        let host = address.host();
        let named = |error: Error| error.about(format_args!("cannot resolve {host}"));
        deadline.check_stall().map_err(named)?;
    }
    Ok(lookup.finish(Duration::ZERO)?)
}

struct WithDeadline<'a>(&'a mut FramedSocket, &'a Deadline<'a>);

impl Read for WithDeadline<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.1.check().and_then(|()| self.0.fill(1, self.1)).map_err(io::Error::other)?;
        self.0.consume(bytes.len().min(self.0.unread.len())).read(bytes)
    }
}

impl Write for WithDeadline<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let FramedSocket { socket, tls, .. } = &mut *self.0;
        let write = || match tls {
            Some(session) => session.write(&mut Raw(socket), bytes),
            None => Raw(socket).write(bytes),
        };
        retry_io(self.1, write).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
