//! A store's `--http`: metrics and health checks.

use std::net::TcpListener;
use std::sync::Weak;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use kvmesh_master::Door;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::{Address, Store, StoreConfig, Tier};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A port that is open and not yet served, so that a clash shows before memory is set aside.
pub struct Http {
    pub address: Address,
    listener: TcpListener,
    lent: Family<[(&'static str, String); 1], Gauge>,
}

impl Http {
    pub fn listen(address: &Address, config: &StoreConfig) -> Result<Self> {
        let listener = TcpListener::bind((address.host(), address.port()))
            .with_context(|| format!("cannot serve --http on {address}; choose another address"))?;
        listener.set_nonblocking(true)?;
        let lent = Family::<_, Gauge>::default();
        let (gpus, disks) = (config.gpus.values().sum(), config.disks.values().sum());
        for (tier, bytes) in [(Tier::Dram, config.memory), (Tier::Gpu, gpus), (Tier::Disk, disks)] {
            lent.get_or_create(&[("tier", tier.to_string())]).set(bytes as i64);
        }
        Ok(Self { address: address.with_port(listener.local_addr()?.port()), listener, lent })
    }

    /// Answers on a thread of its own until the process ends.
    pub fn serve(self, store: Weak<Store>) -> Result<()> {
        let (alive, ready, lent) = (store.clone(), store.clone(), self.lent);
        let metrics = move || {
            let mut registry = Registry::with_prefix("kvmesh_store");
            registry.register("lent_bytes", "What the store lends", lent.clone());
            let joined = ConstGauge::new(i64::from(membership(&store).is_ok()));
            registry.register("joined", "Whether the store is a member of a cluster", joined);
            let mut text = String::new();
            encode(&mut text, &registry).expect("a string takes any text");
            ([(header::CONTENT_TYPE, OPEN_METRICS)], text)
        };
        let routes = Router::new()
            .route("/", get(async || "a kvmesh store: /metrics, /healthz, /readyz\n"))
            .route("/metrics", get(async move || metrics()))
            .route("/healthz", get(async move || verdict(liveness(&alive))))
            .route("/readyz", get(async move || verdict(membership(&ready))));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener =
            runtime.block_on(async { tokio::net::TcpListener::from_std(self.listener) })?;
        let serve =
            move || runtime.block_on(async { axum::serve(Door::from(listener), routes).await });
        thread::Builder::new().name("kvmesh-http".into()).spawn(serve)?;
        Ok(())
    }
}

fn liveness(store: &Weak<Store>) -> Result<()> {
    super::store::check(&*store.upgrade().context("the store is stopping")?)
}

fn membership(store: &Weak<Store>) -> Result<()> {
    store.upgrade().context("the store is stopping")?.wait_until_joined(Duration::ZERO)?;
    Ok(())
}

fn verdict(state: Result<()>) -> (StatusCode, String) {
    match state {
        Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
    }
}
