//! An async TCP listener that keeps its [`Pending`] sockets within their share.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use rustix::net::{RecvFlags, Shutdown};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout_at};

use super::{Pending, Policy, Unproven};

/// The pause after a failed accept, which most likely found no free descriptor.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
/// How long the next accept waits for an evicted socket's task to close it.
const CLOSE_WITHIN: Duration = Duration::from_secs(1);

/// A listener for a single-threaded runtime, on which its streams must stay too.
pub struct Listener {
    listener: TcpListener,
    pending: Pending<Entry>,
    /// Notified when a stream stops being pending.
    released: Arc<Notify>,
    is_failing: bool,
}

struct Socket {
    stream: TcpStream,
    has_spoken: AtomicBool,
}

struct Entry {
    socket: Weak<Socket>,
    accepted: Instant,
}

impl Unproven for Entry {
    fn accepted(&self) -> Instant {
        self.accepted
    }

    fn has_spoken(&self) -> bool {
        self.socket.upgrade().is_some_and(|socket| socket.has_spoken.load(Ordering::Relaxed))
    }
}

impl Listener {
    /// Accepts from `listener` under `policy`.
    pub fn new(listener: TcpListener, policy: Policy) -> Self {
        Self {
            listener,
            pending: Pending::new(policy),
            released: Arc::default(),
            is_failing: false,
        }
    }

    /// Where it listens.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// The next connection, once there is room for it.
    pub async fn accept(&mut self) -> (PendingStream, SocketAddr) {
        let (stream, from) = loop {
            match self.listener.accept().await {
                Ok(accepted) => break accepted,
                Err(_) if self.is_failing => {}
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}; see `ulimit -n`")
                }
            }
            self.is_failing = true;
            sleep(ACCEPT_PAUSE).await;
        };
        self.is_failing = false;
        self.make_room().await;
        // Its task may not run for a while, and it must not be taken for silent meanwhile.
        let peeked = rustix::net::recv(&stream, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        let socket = Arc::new(Socket { stream, has_spoken: peeked.is_ok().into() });
        let entry = Entry { socket: Arc::downgrade(&socket), accepted: Instant::now() };
        self.pending.sockets.push(entry);
        (PendingStream { socket, _released: NotifyOnDrop(self.released.clone()) }, from)
    }

    async fn make_room(&mut self) {
        loop {
            let released = self.released.notified();
            self.pending.sockets.retain(|entry| entry.socket.strong_count() > 0);
            let Some(mut until) = self.pending.full_until() else { return };
            // Its task sees the end of the stream, and drops it.
            if let Some(evicted) = self.pending.evict().and_then(|entry| entry.socket.upgrade()) {
                _ = rustix::net::shutdown(&evicted.stream, Shutdown::Both);
                until = Instant::now() + CLOSE_WITHIN;
            }
            _ = timeout_at(until.into(), released).await;
        }
    }
}

/// A connection that its [`Listener`] may shut down to make room for a newer one.
pub struct PendingStream {
    socket: Arc<Socket>,
    _released: NotifyOnDrop,
}

struct NotifyOnDrop(Arc<Notify>);

impl Drop for NotifyOnDrop {
    fn drop(&mut self) {
        self.0.notify_waiters();
    }
}

impl PendingStream {
    /// The socket, to set options on.
    pub fn socket(&self) -> &TcpStream {
        &self.socket.stream
    }

    /// Takes it out of the pending ones, because its peer has proved the token.
    pub fn admit(self) -> TcpStream {
        Arc::into_inner(self.socket).expect("the listener shares this thread").stream
    }
}

impl AsyncRead for PendingStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.socket().poll_read_ready(context))?;
            match self.socket().try_read_buf(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => {
                    self.socket.has_spoken.store(true, Ordering::Relaxed);
                    return Poll::Ready(read.map(drop));
                }
            }
        }
    }
}

impl AsyncWrite for PendingStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.socket().poll_write_ready(context))?;
            match self.socket().try_write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                written => return Poll::Ready(written),
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(rustix::net::shutdown(self.socket(), Shutdown::Write)?))
    }
}
