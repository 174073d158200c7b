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
use kvmesh_wire::admission::{Pending, Policy, Unproven};
use kvmesh_wire::handshake::{Greeted, Greeter, HandshakeError, Role};
use kvmesh_wire::stream::Stream;
use rustix::event::{PollFd, PollFlags};
use rustix::net::{RecvFlags, SendFlags};
use socket2::{SockAddr, Socket};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::fence::Rights;
use crate::sys::peer_watch::PeerWatch;
use crate::sys::socket::FramedSocket;

const TIMEOUT: Duration = Duration::from_secs(10);

/// A socket whose peer is an engine that has proved the token.
pub(super) struct Authenticated {
    pub socket: FramedSocket,
    pub watch: PeerWatch,
    pub incarnation: Incarnation,
    pub rights: Rights,
}

type Outcome = Result<(Stream<NonBlocking>, Greeted), HandshakeError>;

struct Handshake {
    socket: FramedSocket,
    watch: PeerWatch,
    exchange: Pin<Box<dyn Future<Output = Outcome>>>,
    from: Arc<str>,
    accepted: Instant,
    has_spoken: bool,
}

impl Unproven for Handshake {
    fn accepted(&self) -> Instant {
        self.accepted
    }

    fn has_spoken(&self) -> bool {
        self.has_spoken
    }
}

impl Handshake {
    /// A forked child may hold the socket too, so dropping it would not close it.
    fn close(self) {
        let _ = self.socket.socket.shutdown(Shutdown::Both);
    }
}

/// A Unix socket also holds a pidfd, so these take at most twice the policy's share.
pub(super) struct PendingHandshakes(Pending<Handshake>);

impl PendingHandshakes {
    pub fn new() -> Self {
        Self(Pending::new(Policy::HANDSHAKES))
    }

    /// The sockets to poll, in the order that [`Self::advance`] expects.
    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.0.sockets.iter().map(|it| PollFd::new(&it.socket.socket, PollFlags::IN))
    }

    /// If no socket can be added now, when one can.
    pub fn full_until(&self) -> Option<Instant> {
        self.0.full_until()
    }

    /// When the oldest handshake times out.
    pub fn next_timeout(&self) -> Option<Instant> {
        self.0.sockets.first().map(|oldest| oldest.accepted + TIMEOUT)
    }

    /// Returns whether a socket can be added, after evicting the oldest one past its grace period
    /// if that is needed.
    pub fn make_room(&mut self) -> bool {
        while self.full_until().is_some() {
            let Some(oldest) = self.0.evict() else { return false };
            oldest.close();
        }
        true
    }

    /// Call [`Self::make_room`] first.
    pub fn add(&mut self, socket: FramedSocket, from: &SockAddr, greeter: &Greeter) {
        let (greeter, io) = (greeter.clone(), NonBlocking(socket.socket.clone()));
        let same_host = socket.same_host;
        let exchange = async move {
            if same_host { greeter.accept_local(io).await } else { greeter.accept(io).await }
        };
        self.0.sockets.push(Handshake {
            watch: socket.watch(),
            socket,
            exchange: Box::pin(exchange),
            from: from.as_socket().map_or("this host".into(), |it| it.to_string().into()),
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
            let handshake = &mut self.0.sockets[at];
            handshake.has_spoken |= readable;
            match readable.then(|| handshake.exchange.as_mut().poll(&mut context)) {
                Some(Poll::Ready(Ok((stream, greeted)))) if greeted.role == Role::Engine => {
                    let Handshake { mut socket, watch, from, .. } = self.0.sockets.remove(at);
                    let Greeted { incarnation, caller: principal, read_only, .. } = greeted;
                    socket.tls = stream.tls;
                    let rights = Rights { principal, read_only, from };
                    done.push(Authenticated { socket, watch, incarnation, rights });
                }
                None | Some(Poll::Pending) if now < handshake.accepted + TIMEOUT => {}
                outcome => {
                    if let Some(Poll::Ready(Err(error))) = outcome
                        && !error.audit(&handshake.from)
                    {
                        tracing::debug!(%error, "a handshake failed");
                    }
                    self.0.sockets.remove(at).close();
                }
            }
        }
        done
    }
}

impl Drop for PendingHandshakes {
    fn drop(&mut self) {
        self.0.sockets.drain(..).for_each(Handshake::close);
    }
}

/// Lets the handshake run without a runtime. It registers no waker, since the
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
