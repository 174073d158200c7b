//! A store's metrics and health checks.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use kvmesh_http::metrics::{Metrics, label, respond};
use kvmesh_http::{Guard, HttpServer};
use kvmesh_protocol::Tier;
use kvmesh_protocol::wire::Address;
use kvmesh_protocol::wire::tls::Tls;
use prometheus_client::registry::Registry;

use crate::config::StoreConfig;
use crate::error::StoreError;
use crate::status::StatusWatch;

/// Starts serving, and returns the server with `address` as it was bound.
pub(crate) fn serve(
    address: &Address,
    config: &StoreConfig,
    tls: Option<Tls>,
    status: Arc<StatusWatch>,
) -> Result<(HttpServer, Address), StoreError> {
    let guard = guard(config, tls, status.clone()).map_err(StoreError::new)?;
    let failed = |cause: std::io::Error| {
        StoreError::new(format!(
            "cannot serve --http on {address}; choose another address: {cause}"
        ))
    };
    let sockets = address.resolve().map_err(failed)?;
    sockets.iter().try_for_each(|it| config.trust.check_listen(*it)).map_err(StoreError::new)?;
    let listener = TcpListener::bind(&*sockets).map_err(failed)?;
    let bound = address.with_port(listener.local_addr().map_err(failed)?.port());
    Ok((HttpServer::start(listener, routes(config, status), guard).map_err(failed)?, bound))
}

fn guard(
    config: &StoreConfig,
    tls: Option<Tls>,
    status: Arc<StatusWatch>,
) -> Result<Guard, &'static str> {
    let mut guard = Guard::default();
    if config.http_tls {
        guard.require_tls(tls)?;
    }
    if config.http_auth {
        guard.require_secret(&config.trust, move |trust, secret| {
            let engine = status.counters.engine.get()?;
            engine.keyring().unwrap_or_default().identify_at_store(
                engine.incarnation(),
                trust,
                secret,
            )
        })?;
    }
    Ok(guard)
}

fn routes(config: &StoreConfig, status: Arc<StatusWatch>) -> Router {
    let (gpus, disks) = (config.gpus.values().sum(), config.disks.values().sum());
    let lent = [(Tier::Dram, config.memory), (Tier::Gpu, gpus), (Tier::Disk, disks)];
    let (alive, ready) = (status.clone(), status.clone());
    let metrics = move |request: HeaderMap| {
        let mut registry = Registry::with_prefix("kvmesh_store");
        let mut metrics = Metrics(&mut registry);
        let lent = lent.map(|(tier, bytes)| (vec![label("tier", tier)], bytes));
        metrics.gauges("lent_bytes", "What the store lends", lent);
        let has_joined = status.wait_until_joined(Duration::ZERO).is_ok();
        metrics.gauge("joined", "Whether the store has joined a cluster", has_joined.into());
        let failing = status.disks().map(|disk| {
            (vec![label("disk", disk.path().display())], disk.failure().is_some().into())
        });
        metrics.gauges("disk_failing", "Whether a disk fails to write", failing);
        status.counters.register(&mut metrics);
        respond(&request, &registry)
    };
    Router::new()
        .route("/", get(async || "a kvmesh store: /metrics, /healthz, /readyz\n"))
        .route("/metrics", get(async move |request| metrics(request)))
        .route("/healthz", get(async move || verdict(alive.failure())))
        .route("/readyz", get(async move || verdict(ready.why_not_ready())))
}

fn verdict(problem: Option<StoreError>) -> (StatusCode, String) {
    match problem {
        None => (StatusCode::OK, "ok\n".to_owned()),
        Some(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
    }
}
