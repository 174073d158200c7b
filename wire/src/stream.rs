//! A connection that may be encrypted, over a blocking or an async socket.

use std::io::{self, Read, Write};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::tls::Session;

/// The first byte of a TLS connection. Neither kvmesh's handshake nor HTTP begins with it.
pub const TLS_FIRST_BYTE: u8 = 0x16;

/// A socket, and its TLS session if it has one. Writes need no flush.
pub struct Stream<S> {
    /// The socket.
    pub socket: S,
    /// What encrypts it.
    pub tls: Option<Session>,
}

impl<S> Stream<S> {
    /// One without TLS.
    pub fn plain(socket: S) -> Self {
        Self { socket, tls: None }
    }

    /// The same connection, with its socket in another form.
    pub fn map<T>(self, convert: impl FnOnce(S) -> T) -> Stream<T> {
        Stream { socket: convert(self.socket), tls: self.tls }
    }
}

impl Stream<tokio::net::TcpStream> {
    /// The same connection outside the runtime, still non-blocking.
    pub fn into_std(self) -> io::Result<Stream<std::net::TcpStream>> {
        Ok(Stream { socket: self.socket.into_std()?, tls: self.tls })
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Stream<S> {
    /// Runs the TLS handshake of `session`, which then encrypts the stream.
    pub async fn start_tls(&mut self, session: Session) -> io::Result<()> {
        let (session, socket) = (self.tls.insert(session), &mut self.socket);
        std::future::poll_fn(|context| {
            pending_if_blocked(session.shake_hands(&mut Polled(socket, context)))
        })
        .await
    }
}

impl<S: Read + Write> Read for Stream<S> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(session) => session.read(&mut self.socket, bytes),
            None => self.socket.read(bytes),
        }
    }
}

impl<S: Write> Write for Stream<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(session) => session.write(&mut self.socket, bytes),
            None => self.socket.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Stream<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let Self { socket, tls } = self.get_mut();
        let Some(session) = tls else { return Pin::new(socket).poll_read(context, buffer) };
        let read = session.read_with(&mut Polled(socket, context), |bytes| {
            let taken = bytes.len().min(buffer.remaining());
            buffer.put_slice(&bytes[..taken]);
            taken
        });
        pending_if_blocked(read.map(drop))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Stream<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { socket, tls } = self.get_mut();
        match tls {
            Some(session) => pending_if_blocked(session.write(&mut Polled(socket, context), bytes)),
            None => Pin::new(socket).poll_write(context, bytes),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let Self { socket, tls } = self.get_mut();
        if let Some(session) = tls {
            ready!(pending_if_blocked(session.close(&mut Polled(socket, context))))?;
        }
        Pin::new(socket).poll_shutdown(context)
    }
}

/// An async socket as a non-blocking one. `WouldBlock` means that the task will be woken.
struct Polled<'a, 'b, S>(&'a mut S, &'a mut Context<'b>);

impl<S: AsyncRead + Unpin> Read for Polled<'_, '_, S> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let mut buffer = ReadBuf::new(bytes);
        blocked_if_pending(Pin::new(&mut *self.0).poll_read(self.1, &mut buffer))?;
        Ok(buffer.filled().len())
    }
}

impl<S: AsyncWrite + Unpin> Write for Polled<'_, '_, S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        blocked_if_pending(Pin::new(&mut *self.0).poll_write(self.1, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn blocked_if_pending<T>(poll: Poll<io::Result<T>>) -> io::Result<T> {
    match poll {
        Poll::Ready(result) => result,
        Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
    }
}

fn pending_if_blocked<T>(result: io::Result<T>) -> Poll<io::Result<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
        result => Poll::Ready(result),
    }
}

/// A blocking socket as an async one that is always ready, so that async code needs no second form.
pub(crate) struct Blocking<S>(pub S);

/// Runs a future that waits for nothing but [`Blocking`] sockets.
pub(crate) fn run_blocking<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => unreachable!("a blocking socket is always ready"),
    }
}

/// On a blocking socket, `WouldBlock` means that its timeout has passed.
fn finish<T>(mut call: impl FnMut() -> io::Result<T>) -> Poll<io::Result<T>> {
    loop {
        return Poll::Ready(match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Err(io::ErrorKind::TimedOut.into())
            }
            result => result,
        });
    }
}

impl<S: Read + Unpin> AsyncRead for Blocking<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        finish(|| self.0.read(buffer.initialize_unfilled()).map(|bytes| buffer.advance(bytes)))
    }
}

impl<S: Write + Unpin> AsyncWrite for Blocking<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        _: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        finish(|| self.0.write(bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
