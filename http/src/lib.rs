//! The HTTP server on which masters and stores offer metrics and health checks. This crate is
//! internal to kvmesh.

mod guard;
mod listener;
pub mod metrics;

use std::io;
use std::thread::{self, JoinHandle};

use axum::Router;
use axum::middleware::from_fn_with_state;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use self::guard::Peer;
pub use self::guard::{Guard, Viewer};
use self::listener::HttpListener;

/// A server on a thread of its own, so that HTTP callers, who need prove no token, cannot take time from
/// the cluster's work. Dropping it closes the port.
pub struct HttpServer {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl HttpServer {
    /// Serves `routes` on `listener`.
    pub fn start(
        listener: std::net::TcpListener,
        routes: Router,
        guard: Guard,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let (stop, stopped) = oneshot::channel();
        let (started, outcome) = std::sync::mpsc::channel();
        // The runtime is made on the new thread: dropping one inside the caller's would panic.
        let serve = move || -> io::Result<()> {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(async {
                let listener = TcpListener::from_std(listener)?;
                let listener = HttpListener::start(listener, guard.tls.clone())?;
                let routes = routes.layer(from_fn_with_state(guard, guard::check));
                let routes = routes.into_make_service_with_connect_info::<Peer>();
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
