//! The HTTP server on which masters and stores offer metrics and health checks. This crate is
//! internal to kvmesh.

use std::collections::VecDeque;
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::thread::{self, JoinHandle};

use axum::Router;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

/// The content type of `/metrics`.
pub const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Beyond this many connections, the oldest is closed.
const MAX_CONNECTIONS: usize = 64;

/// A server on a thread of its own, so that HTTP callers, who prove no token, cannot take time from
/// the cluster's work. Dropping it closes the port.
pub struct HttpServer {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl HttpServer {
    /// Serves `routes` on `listener`.
    pub fn start(listener: std::net::TcpListener, routes: Router) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let (stop, stopped) = oneshot::channel();
        let (started, outcome) = std::sync::mpsc::channel();
        // The runtime is made on the new thread: dropping one inside the caller's would panic.
        let serve = move || -> io::Result<()> {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(async {
                let listener = TcpListener::from_std(listener)?;
                let listener = BoundedListener { listener, open: VecDeque::new() };
                tokio::spawn(axum::serve(listener, routes).into_future());
                _ = started.send(());
                _ = stopped.await;
                Ok(())
            })
        };
        let thread = thread::Builder::new().name("kvmesh-http".into()).spawn(serve)?;
        if outcome.recv().is_err() {
            let failure = thread.join().ok().and_then(Result::err);
            return Err(failure.unwrap_or_else(|| io::Error::other("the HTTP thread panicked")));
        }
        Ok(Self { stop: Some(stop), thread: Some(thread) })
    }
}

impl Drop for HttpServer {
    fn drop(&mut self) {
        self.stop = None;
        _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Keeps idle HTTP connections from using up the descriptors that clients need.
struct BoundedListener {
    listener: TcpListener,
    open: VecDeque<std::net::TcpStream>,
}

impl axum::serve::Listener for BoundedListener {
    type Io = TcpStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (TcpStream, SocketAddr) {
        loop {
            let (stream, from) = axum::serve::Listener::accept(&mut self.listener).await;
            if self.open.len() == MAX_CONNECTIONS {
                _ = self.open.pop_front().map(|oldest| oldest.shutdown(Shutdown::Both));
            }
            if let Ok(handle) = stream.as_fd().try_clone_to_owned() {
                self.open.push_back(handle.into());
                return (stream, from);
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}
