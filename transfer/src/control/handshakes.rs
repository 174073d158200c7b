//! Accepted sockets that have not proved the cluster token yet.
//!
//! Anyone who can reach the port can open these, so they get no thread, and only a small share of
//! the process's file descriptors. The accepting thread drives their handshakes without blocking.

use std::io;
use std::net::Shutdown;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker};
use std::time::{Duration, Instant};

use kvmesh_wire::Incarnation;
use kvmesh_wire::handshake::{Greeted, Greeter, HandshakeError, Role};
use rustix::event::{PollFd, PollFlags};
use rustix::net::{RecvFlags, SendFlags};
use rustix::process::{Resource, getrlimit};
use socket2::Socket;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::sys::peer_watch::PeerWatch;
use crate::sys::socket::FramedSocket;

const TIMEOUT: Duration = Duration::from_secs(10);

/// One handshake may be pending for every this many descriptors of `RLIMIT_NOFILE`. A Unix socket
/// also holds a pidfd, so together they take at most an eighth.
const DESCRIPTORS_PER_HANDSHAKE: u64 = 16;
const MAX_PENDING: u64 = 1024;

/// How old a handshake must be before it is dropped to make room. Meanwhile new sockets wait in the
/// listen backlog, so a burst of honest peers do not evict each other. An honest peer sends its
/// hello at once, so a socket that has sent nothing gets less time, though enough for one
/// retransmission. Longer times would keep honest peers waiting behind a flood.
const GRACE_IF_SILENT: Duration = Duration::from_millis(300);
const GRACE: Duration = Duration::from_secs(1);

/// A socket whose peer is an engine that has proved the token.
pub(super) struct Authenticated {
    pub socket: FramedSocket,
    pub watch: PeerWatch,
    pub incarnation: Incarnation,
}

struct Handshake {
    socket: FramedSocket,
    watch: PeerWatch,
    exchange: Pin<Box<dyn Future<Output = Result<Greeted, HandshakeError>>>>,
    accepted: Instant,
    has_spoken: bool,
}

impl Handshake {
    fn evictable_at(&self) -> Instant {
        self.accepted + if self.has_spoken { GRACE } else { GRACE_IF_SILENT }
    }

    /// A forked child may hold the socket too, so dropping it would not close it.
    fn close(self) {
        let _ = self.socket.socket.shutdown(Shutdown::Both);
    }
}

#[derive(Default)]
pub(super) struct PendingHandshakes {
    /// Oldest first.
    pending: Vec<Handshake>,
    /// Whether an eviction has been logged since none were pending.
    warned: bool,
}

impl PendingHandshakes {
    /// The sockets to poll, in the order that [`Self::advance`] expects.
    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.pending.iter().map(|it| PollFd::new(&it.socket.socket, PollFlags::IN))
    }

    /// If no socket can be added now, when one can.
    pub fn full_until(&self) -> Option<Instant> {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        if (self.pending.len() as u64) < (limit / DESCRIPTORS_PER_HANDSHAKE).clamp(1, MAX_PENDING) {
            return None;
        }
        self.pending.iter().map(Handshake::evictable_at).min()
    }

    /// When the oldest handshake times out.
    pub fn next_timeout(&self) -> Option<Instant> {
        self.pending.first().map(|oldest| oldest.accepted + TIMEOUT)
    }

    /// Returns whether a socket can be added, after evicting the oldest one past its grace period
    /// if that is needed.
    pub fn make_room(&mut self) -> bool {
        let now = Instant::now();
        while self.full_until().is_some() {
            let Some(oldest) = self.pending.iter().position(|it| it.evictable_at() <= now) else {
                return false;
            };
            if !std::mem::replace(&mut self.warned, true) {
                tracing::warn!(
                    pending = self.pending.len(),
                    "dropping the oldest connections that have not proved the token; find what \
                     opens them, or raise `ulimit -n`"
                );
            }
            self.pending.remove(oldest).close();
        }
        true
    }

    /// Call [`Self::make_room`] first.
    pub fn add(&mut self, socket: FramedSocket, greeter: &Greeter) {
        let (greeter, mut io) = (greeter.clone(), NonBlocking(socket.socket.clone()));
        self.pending.push(Handshake {
            watch: socket.watch(),
            socket,
            exchange: Box::pin(async move { greeter.answer_async(&mut io).await }),
            accepted: Instant::now(),
            has_spoken: false,
        });
    }

    /// Continues the handshakes whose sockets are `readable`, drops those that failed or timed out,
    /// and returns those that succeeded.
    pub fn advance(&mut self, readable: &[bool]) -> Vec<Authenticated> {
        let (mut context, mut done) = (task::Context::from_waker(Waker::noop()), Vec::new());
        let now = Instant::now();
        for (at, readable) in readable.iter().enumerate().rev() {
            let handshake = &mut self.pending[at];
            handshake.has_spoken |= readable;
            match readable.then(|| handshake.exchange.as_mut().poll(&mut context)) {
                Some(Poll::Ready(Ok(Greeted { role: Role::Engine, incarnation, .. }))) => {
                    let Handshake { socket, watch, .. } = self.pending.remove(at);
                    done.push(Authenticated { socket, watch, incarnation });
                }
                None | Some(Poll::Pending) if now < handshake.accepted + TIMEOUT => {}
                outcome => {
                    tracing::debug!(?outcome, "a handshake ended without an engine");
                    self.pending.remove(at).close();
                }
            }
        }
        self.warned &= !self.pending.is_empty();
        done
    }
}

impl Drop for PendingHandshakes {
    fn drop(&mut self) {
        self.pending.drain(..).for_each(Handshake::close);
    }
}

/// Lets the async form of the handshake run without a runtime. It registers no waker, since the
/// accepting thread polls the socket itself.
struct NonBlocking(Arc<Socket>);

impl AsyncRead for NonBlocking {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut task::Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        match rustix::net::recv(&self.0, buffer.initialize_unfilled(), RecvFlags::DONTWAIT) {
            Err(rustix::io::Errno::AGAIN) => Poll::Pending,
            Err(error) => Poll::Ready(Err(error.into())),
            Ok((bytes, _)) => {
                buffer.advance(bytes);
                Poll::Ready(Ok(()))
            }
        }
    }
}

impl AsyncWrite for NonBlocking {
    /// A handshake is far smaller than a new socket's send buffer, so a full one is an error.
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut task::Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        Poll::Ready(rustix::net::send(&self.0, bytes, flags).map_err(io::Error::from))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut task::Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut task::Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
