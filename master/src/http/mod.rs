//! Metrics, health checks and the status page. All are read-only, and none shows a key or a value.
//!
//! They have a thread of their own and share one recent report, so callers that have proved no
//! token cannot take time from those that have.

mod exposition;

use std::collections::VecDeque;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use actix::Addr;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use kvmesh_protocol::wire::Trust;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, oneshot};
use tokio::time::{Instant, timeout};

use crate::MasterError;
use crate::server::{Report, Server, report};

/// The oldest connection gives way beyond it.
const MAX_CONNECTIONS: usize = 64;
const REPORT_LIFETIME: Duration = Duration::from_millis(100);
/// A serving thread that takes longer to answer is unhealthy.
const REPORT_TIME: Duration = Duration::from_secs(5);

type Unavailable = (StatusCode, &'static str);

/// The HTTP thread. Dropping it closes the port.
pub(crate) struct Http {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Http {
    pub fn start(
        listener: std::net::TcpListener,
        server: Addr<Server>,
        trust: Trust,
    ) -> Result<Self, MasterError> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(MasterError::internal)?;
        let listener = {
            let _inside = runtime.enter();
            TcpListener::from_std(listener).map_err(MasterError::internal)?
        };
        let source = Source { server, trust, latest: Mutex::new(None) };
        let serving = axum::serve(Door::from(listener), routes(source));
        let (stop, stopped) = oneshot::channel();
        let serve = move || {
            runtime.spawn(serving.into_future());
            _ = runtime.block_on(stopped);
        };
        let thread = thread::Builder::new().name("kvmesh-http".into()).spawn(serve);
        Ok(Self { stop: Some(stop), thread: Some(thread.map_err(MasterError::internal)?) })
    }
}

impl Drop for Http {
    fn drop(&mut self) {
        self.stop = None;
        _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Keeps idle connections from using up the descriptors that clients need.
pub struct Door {
    listener: TcpListener,
    open: VecDeque<std::net::TcpStream>,
}

impl From<TcpListener> for Door {
    fn from(listener: TcpListener) -> Self {
        Self { listener, open: VecDeque::new() }
    }
}

impl axum::serve::Listener for Door {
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

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

struct Source {
    server: Addr<Server>,
    trust: Trust,
    latest: Mutex<Option<(Instant, Arc<Report>)>>,
}

impl Source {
    async fn report(&self) -> Result<Arc<Report>, Unavailable> {
        let fetch = async {
            let mut latest = self.latest.lock().await;
            latest.take_if(|(at, _)| at.elapsed() > REPORT_LIFETIME);
            if latest.is_none() {
                let report = self.server.send(report::Ask).await.ok()?;
                *latest = Some((Instant::now(), Arc::new(report)));
            }
            latest.as_ref().map(|(_, report)| report.clone())
        };
        let report = timeout(REPORT_TIME, fetch).await.ok().flatten();
        report.ok_or((StatusCode::SERVICE_UNAVAILABLE, "the master does not answer\n"))
    }
}

fn routes(source: Source) -> Router {
    let asset = |kind: &'static str, text: &'static str| {
        let policy = "default-src 'self'; img-src data:";
        get(move || async move {
            ([(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, policy)], text)
        })
    };
    Router::new()
        .route("/", asset("text/html; charset=utf-8", include_str!("page.html")))
        .route("/page.css", asset("text/css", include_str!("page.css")))
        .route("/page.js", asset("text/javascript; charset=utf-8", include_str!("page.js")))
        .route("/status.json", get(status))
        .route("/metrics", get(metrics))
        .route("/healthz", get(health))
        .route("/readyz", get(readiness))
        .with_state(Arc::new(source))
}

async fn health(State(source): State<Arc<Source>>) -> Result<&'static str, Unavailable> {
    source.report().await.map(|_| "ok\n")
}

async fn readiness(State(source): State<Arc<Source>>) -> Result<&'static str, Unavailable> {
    let report = source.report().await?;
    report.health.not_ready.map_or(Ok("ready\n"), |why| Err((StatusCode::SERVICE_UNAVAILABLE, why)))
}

async fn metrics(State(source): State<Arc<Source>>) -> Result<impl IntoResponse, Unavailable> {
    let text = exposition::render(&*source.report().await?);
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(header::CONTENT_TYPE, kind)], text))
}

/// What the page shows. A follower asks its leader, so that any master's page tells all.
async fn status(State(source): State<Arc<Source>>) -> Result<impl IntoResponse, Unavailable> {
    let report = source.report().await?;
    let cluster = report.cluster_status(&source.trust).await;
    let body = serde_json::json!({ "master": report.view, "cluster": cluster });
    Ok(([(header::CACHE_CONTROL, "no-store")], Json(body)))
}
