//! A running store.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::Actor;
use kvmesh_http::HttpServer;
use kvmesh_protocol::wire::tls::Tls;
use kvmesh_protocol::wire::{Address, ForkGuard};
use kvmesh_protocol::{Refusal, Request};
use kvmesh_rpc::{MasterClient, Options, RpcError, SystemThread};
use kvmesh_transfer::{Engine, EngineConfig};

use crate::agent::{Agent, PULL_WORKERS};
use crate::config::StoreConfig;
use crate::disk::Disk;
use crate::error::StoreError;
use crate::http;
use crate::segments::Segments;
use crate::status::{JoinState, StatusWatch};

/// Twice what pulls need, so that audits and allocations never wait behind stalled pulls.
const WORKERS: usize = 2 * PULL_WORKERS;
/// How long a stopping store waits to tell the leader, who otherwise notices by its silence.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

struct Running {
    engine: Engine,
    master: MasterClient,
    system: SystemThread,
    status: Arc<StatusWatch>,
    http: Option<(HttpServer, Address)>,
    keeps_memory: bool,
}

/// A running store. It joins in the background, and returns by itself whenever the cluster has
/// given it up. Dropping it takes its memory out of the pool, for good unless it has a
/// [`StoreConfig::memory_dir`].
pub struct Store {
    running: Option<Running>,
    fork: ForkGuard,
}

impl Store {
    /// Sets the memory aside, starts listening, and begins to look for a leader.
    pub fn start(mut config: StoreConfig) -> Result<Self, StoreError> {
        config.check()?;
        config.label_team()?;
        let tls = Tls::load(&config.tls).map_err(StoreError::new)?;
        let waiting = StoreError::new(format!("no master is serving at {}", config.masters));
        let status = Arc::new(StatusWatch::new(JoinState::Joining(waiting)));
        // First, so that a port in use is reported before any memory is set aside.
        let http = config
            .http
            .as_ref()
            .map(|at| http::serve(at, &config, tls.clone(), status.clone()))
            .transpose()?;
        let mut engine = EngineConfig::default();
        engine.listen = Some(config.listen.clone());
        engine.advertise = config.advertise.clone();
        engine.trust = config.trust.clone();
        engine.tls = config.tls.clone();
        engine.transports = config.transports;
        let engine = Engine::start(engine).map_err(StoreError::new)?;
        status.counters.engine.get_or_init(|| engine.clone());
        let disks = config.disks.iter().map(|(path, bytes)| {
            Disk::open(path, *bytes).map(|disk| Arc::new(disk.for_team(config.team.as_deref())))
        });
        let disks = disks.collect::<Result<Vec<_>, _>>()?;
        status.watch_disks(&disks);
        let segments = Segments::allocate(&engine, &config)?;
        let keeps_memory = config.memory_dir.is_some();
        let start_agent = {
            let (engine, status) = (engine.clone(), status.clone());
            move || {
                let master = MasterClient::start(
                    &config.masters,
                    config.trust.clone(),
                    engine.incarnation(),
                    Options { tls, ..Options::default() },
                )?;
                Agent::new(config, engine, master.clone(), segments, disks, status).start();
                Ok(master)
            }
        };
        let (system, master) =
            SystemThread::spawn("kvmesh-store", WORKERS, start_agent).map_err(StoreError::new)?;
        let running = Some(Running { engine, master, system, status, http, keeps_memory });
        Ok(Self { running, fork: ForkGuard::new() })
    }

    /// After a fork the threads are gone, and the store is still the parent's.
    fn running(&self) -> Result<&Running, StoreError> {
        let running = self.running.as_ref().filter(|_| !self.fork.is_inherited());
        running.ok_or_else(|| StoreError::new("this store belongs to the process that started it"))
    }

    /// Waits until the store has joined, and returns the address that it advertises.
    pub fn wait_until_joined(&self, timeout: Duration) -> Result<Address, StoreError> {
        self.running()?.status.wait_until_joined(timeout)
    }

    /// What has stopped the store for good, if anything has: a wrong token, an address that the
    /// leader cannot reach, or an operator who removed it.
    pub fn failure(&self) -> Option<StoreError> {
        self.running().ok()?.status.failure()
    }

    /// Where it serves HTTP, if [`StoreConfig::http`] is set, with the port that it took.
    pub fn http_address(&self) -> Option<Address> {
        self.running().ok()?.http.as_ref().map(|(_, address)| address.clone())
    }

    /// The transfer engine that serves its memory.
    pub fn engine(&self) -> Result<&Engine, StoreError> {
        self.running().map(|running| &running.engine)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let Ok(Running { engine, master, system, status, keeps_memory, .. }) = self.running()
        else {
            return std::mem::forget(self.running.take());
        };
        let stopped = JoinState::Failed(StoreError::new("the store has stopped"));
        if let JoinState::Joined(joined, _) = status.set(stopped) {
            let deadline = Instant::now() + LEAVE_TIMEOUT;
            let suspend = || master.begin(Request::Suspend(joined).into(), deadline);
            // An older master refuses that request.
            if !keeps_memory
                || matches!(
                    suspend().wait(LEAVE_TIMEOUT),
                    Some(Err(RpcError::Refused(Refusal::Invalid(_))))
                )
            {
                master.flush_on_close([Request::Leave(joined)], LEAVE_TIMEOUT);
            }
        }
        system.stop();
        engine.close();
    }
}
