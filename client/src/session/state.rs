//! What all handles on one connected client share.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use actix::Actor;
use kvmesh_protocol::Request;
use kvmesh_protocol::wire::tls::Tls;
use kvmesh_protocol::wire::{Address, ForkGuard, Incarnation};
use kvmesh_rpc::{MasterClient, SystemThread};
use kvmesh_transfer::{Engine, EngineConfig};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::epoch::EpochPool;
use super::heartbeat::Heartbeat;
use super::holds::Holds;
use super::links::Links;
use crate::metrics::Counters;
use crate::{ClientOptions, Error, ErrorKind, Result};

/// The async calls that run at once. Others wait.
const ASYNC_WORKERS: usize = 64;
/// An epoch that is not ended times out by itself, so closing does not wait long for the master.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(250);

/// A store that runs in a client's process. Dropping it stops it.
#[doc(hidden)]
pub trait EmbeddedStore: Send {
    /// The address that it advertises.
    fn address(&self) -> &Address;
}

pub(crate) struct Session {
    pub master: MasterClient,
    pub engine: Engine,
    pub host: String,
    pub epochs: Arc<EpochPool>,
    pub holds: Arc<Holds>,
    pub counters: Arc<Counters>,
    pub system: SystemThread,
    pub async_permits: Arc<Semaphore>,
    /// It gets this client's first copies, and stops when the client closes.
    pub embedded: Mutex<Option<Box<dyn EmbeddedStore>>>,
    pub links: Arc<Links>,
    closed: AtomicBool,
    fork: ForkGuard,
}

impl Session {
    pub fn start(options: &ClientOptions) -> Result<SharedSession> {
        let mut config = EngineConfig::default();
        (config.trust, config.transports) = (options.trust.clone(), options.transports);
        config.tls = options.tls.clone();
        let tls = Tls::load(&options.tls).map_err(|error| Error::new(ErrorKind::Invalid, error))?;
        let engine = Engine::start(config)?;
        let incarnation = engine.incarnation();
        // Whoever knows a hold's id can release it, and every store sees the engine's incarnation.
        let (epochs, holds) =
            (Arc::<EpochPool>::default(), Arc::new(Holds::new(Incarnation::mint())));
        let links = Arc::new(Links::new(engine.clone(), options.host.clone()));
        let counters = Arc::<Counters>::default();
        let start_actors = {
            let (counters, links) = (counters.clone(), links.clone());
            let (options, epochs, holds) = (options.clone(), epochs.clone(), holds.clone());
            move || {
                let ClientOptions { direct_calls, busy_poll, .. } = options;
                let rpc = kvmesh_rpc::Options { tls, direct_calls, busy_poll };
                let master =
                    MasterClient::start(&options.masters, options.trust, incarnation, rpc)?;
                Heartbeat::new(master.clone(), epochs, holds, counters, links).start();
                Ok(master)
            }
        };
        let (system, master) = SystemThread::spawn("kvmesh-client", ASYNC_WORKERS, start_actors)
            .map_err(|error| {
                Error::new(ErrorKind::Busy, format!("cannot start the client: {error}"))
            })?;
        Ok(SharedSession(Some(Arc::new(Self {
            master,
            engine,
            host: options.host.clone(),
            epochs,
            holds,
            counters,
            system,
            async_permits: Arc::new(Semaphore::new(ASYNC_WORKERS)),
            embedded: Mutex::default(),
            links,
            closed: AtomicBool::new(false),
            fork: ForkGuard::new(),
        }))))
    }

    pub fn is_inherited(&self) -> bool {
        self.fork.is_inherited()
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    pub fn check_open(&self) -> Result<()> {
        if self.is_inherited() {
            let message =
                "this client was inherited through a fork; connect a new one in the child";
            return Err(Error::fixed(ErrorKind::Closed, message));
        }
        if self.is_closed() { Err(Error::CLOSED) } else { Ok(()) }
    }

    pub fn close(&self) {
        if self.is_inherited() || self.closed.swap(true, Ordering::AcqRel) {
            return;
        }
        let leader = *self.master.leader_term().borrow();
        let links = leader.map(|leader| self.links.report(leader.cluster));
        let last_requests = [
            // The bad links of a short-lived client would otherwise never show.
            links.filter(|report| !report.faults.is_empty()).map(Request::Links),
            self.counters.report(),
            // Requests arrive in order, so the answer to this shows that earlier releases arrived.
            self.holds.any_taken().then(|| Request::Release(Vec::new())),
        ];
        let ends = self.epochs.keep_all().into_iter().map(Request::EndEpoch);
        self.master.flush_on_close(ends.chain(last_requests.into_iter().flatten()), CLOSE_TIMEOUT);
        self.system.stop();
        self.engine.close();
        let embedded = self.embedded.lock().take();
        drop(embedded);
    }

    /// The store or host that should get first copies.
    pub fn near(&self) -> String {
        let embedded = self.embedded.lock();
        embedded.as_ref().map_or_else(|| self.host.clone(), |store| store.address().to_string())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.close();
    }
}

/// A reference to a session. In a forked child it is leaked, because nothing in it is safe to drop.
#[derive(Clone)]
pub(crate) struct SharedSession(Option<Arc<Session>>);

impl Deref for SharedSession {
    type Target = Session;

    fn deref(&self) -> &Session {
        self.0.as_ref().expect("taken only when dropped")
    }
}

impl Drop for SharedSession {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.0.take());
        }
    }
}
