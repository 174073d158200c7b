//! Metrics, health checks and the status page. All are read-only, and none shows a key or a value.
//!
//! They have a thread of their own and share one recent report, so callers that have proved no
//! token cannot take time from those that have.

mod exposition;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use actix::Addr;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Extension, Json, Router};
use kvmesh_http::{Guard, HttpServer, Viewer};
use kvmesh_protocol::wire::handshake::Greeter;
use kvmesh_protocol::{Status, StoreState};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::server::{Report, Server, report};
use crate::{MasterConfig, MasterError};

const REPORT_LIFETIME: Duration = Duration::from_millis(100);
/// A serving thread that takes longer to answer is unhealthy.
const REPORT_TIME: Duration = Duration::from_secs(5);

type Unavailable = (StatusCode, &'static str);

pub(crate) fn guard(config: &MasterConfig, greeter: &Greeter) -> Result<Guard, &'static str> {
    let (mut guard, keyring) = (Guard::default(), greeter.keyring.clone());
    if config.http_tls {
        guard.require_tls(greeter.tls.clone())?;
    }
    if config.http_auth {
        guard.require_secret(&config.trust, move |trust, secret| {
            keyring.get()?.identify(trust, secret)
        })?;
    }
    Ok(guard)
}

/// Starts the HTTP thread. Dropping the result closes the port.
pub(crate) fn serve(
    listener: TcpListener,
    server: Addr<Server>,
    greeter: Greeter,
    guard: Guard,
) -> Result<HttpServer, MasterError> {
    let source = Source { server, greeter, latest: Mutex::new(None) };
    HttpServer::start(listener, routes(source), guard).map_err(MasterError::internal)
}

struct Source {
    server: Addr<Server>,
    greeter: Greeter,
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

    /// The cluster's status, as far as `viewer` may see it.
    async fn status(&self, report: &Report, viewer: Viewer) -> Option<Status> {
        let prefix = prefix_of(report, viewer).ok()?;
        let mut status = report.cluster_status(&self.greeter).await?.clone();
        prefix.iter().for_each(|prefix| status.restrict_to(prefix));
        Some(status)
    }
}

/// `None` for a viewer who may see everything.
fn prefix_of(report: &Report, Viewer(credential): Viewer) -> Result<Option<&str>, Unavailable> {
    let unknown = (StatusCode::SERVICE_UNAVAILABLE, "the credential is not known here yet\n");
    credential.map(|id| report.prefix_of(id).ok_or(unknown)).transpose()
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
        .route("/get_all_segments", get(segments))
        .with_state(Arc::new(source))
}

async fn health(State(source): State<Arc<Source>>) -> Result<&'static str, Unavailable> {
    source.report().await.map(|_| "ok\n")
}

async fn readiness(State(source): State<Arc<Source>>) -> Result<&'static str, Unavailable> {
    let report = source.report().await?;
    report.health.not_ready.map_or(Ok("ready\n"), |why| Err((StatusCode::SERVICE_UNAVAILABLE, why)))
}

async fn metrics(
    State(source): State<Arc<Source>>,
    Extension(viewer): Extension<Viewer>,
    request: HeaderMap,
) -> Result<impl IntoResponse, Unavailable> {
    let report = source.report().await?;
    Ok(kvmesh_http::metrics::respond(
        &request,
        &exposition::registry(&report, prefix_of(&report, viewer)?),
    ))
}

/// What the page shows. A follower asks its leader, so that any master's page tells all.
async fn status(
    State(source): State<Arc<Source>>,
    Extension(viewer): Extension<Viewer>,
) -> Result<impl IntoResponse, Unavailable> {
    let report = source.report().await?;
    let cluster = source.status(&report, viewer).await;
    let body = serde_json::json!({ "master": report.view, "cluster": cluster });
    Ok(([(header::CACHE_CONTROL, "no-store")], Json(body)))
}

/// The addresses of the stores that take writes, one a line, under Mooncake's route. SGLang takes
/// any text for "ready", so a failure has none.
async fn segments(
    State(source): State<Arc<Source>>,
    Extension(viewer): Extension<Viewer>,
) -> Result<String, StatusCode> {
    let report = source.report().await.map_err(|(code, _)| code)?;
    let status = source.status(&report, viewer).await;
    let stores = status.ok_or(StatusCode::SERVICE_UNAVAILABLE)?.stores.into_iter();
    let up = stores.filter(|store| store.state == StoreState::Up);
    Ok(up.map(|store| format!("{}\n", store.address)).collect())
}
