//! What all handles on one connected client share.

use std::any::Any;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use actix::Actor;
use dashmap::DashMap;
use kvmesh_protocol::link::{Link, SystemThread};
use kvmesh_protocol::{Request, Route, StoreId};
use kvmesh_transfer::{Engine, EngineConfig};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::holds::Holds;
use crate::keeper::Keeper;
use crate::metrics::Counters;
use crate::writer::Writer;
use crate::{ClientOptions, Error, ErrorKind, Result};

/// The async calls that run at once. Others wait their turn.
const ASYNC_WORKERS: usize = 64;
/// Name lookups share the workers' pool, and a failover must not wait behind calls.
const RESOLVER_WORKERS: usize = 8;
/// How long a store that we failed to reach is tried last.
const SICK_FOR: Duration = Duration::from_secs(5);
/// An epoch that is not ended times out by itself, so closing does not wait long for the master.
const FAREWELL: Duration = Duration::from_millis(250);

pub(crate) struct Session {
    pub link: Link,
    pub engine: Engine,
    pub host: String,
    pub writer: Arc<Writer>,
    pub holds: Arc<Holds>,
    pub counters: Arc<Counters>,
    pub system: SystemThread,
    pub async_turns: Arc<Semaphore>,
    /// A store in this process, with its address. It stops when the client closes.
    pub embedded: Mutex<Option<(Box<dyn Any + Send>, String)>>,
    sick_until: DashMap<StoreId, Instant>,
    closed: AtomicBool,
    process: u32,
}

impl Session {
    pub fn start(options: &ClientOptions) -> Result<Shared> {
        let mut config = EngineConfig::default();
        (config.trust, config.transports) = (options.trust.clone(), options.transports);
        let engine = Engine::start(config)?;
        let incarnation = engine.incarnation();
        let (writer, holds) = (Arc::<Writer>::default(), Arc::new(Holds::new(incarnation)));
        let counters = Arc::<Counters>::default();
        let start_actors = {
            let counters = counters.clone();
            let (options, writer, holds) = (options.clone(), writer.clone(), holds.clone());
            move || {
                let link = Link::start(&options.masters, options.trust, incarnation);
                Keeper { link: link.clone(), writer, holds, counters }.start();
                link
            }
        };
        let (system, link) =
            SystemThread::spawn("kvmesh-client", ASYNC_WORKERS + RESOLVER_WORKERS, start_actors)
                .map_err(|error| {
                    Error::new(ErrorKind::Busy, format!("cannot start a thread: {error}"))
                })?;
        Ok(Shared(Some(Arc::new(Self {
            link,
            engine,
            host: options.host.clone(),
            writer,
            holds,
            counters,
            system,
            async_turns: Arc::new(Semaphore::new(ASYNC_WORKERS)),
            embedded: Mutex::default(),
            sick_until: DashMap::new(),
            closed: AtomicBool::new(false),
            process: std::process::id(),
        }))))
    }

    /// After a fork the threads are gone, and the locks that they held stay locked.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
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
        let farewells = [
            self.writer.current().map(|epoch| Request::EndEpoch(epoch.keep())),
            self.counters.report(),
            // The link keeps order, so the answer shows that earlier releases were delivered.
            self.holds.any_taken().then(|| Request::Release(Vec::new())),
        ];
        self.link.part_with(farewells.into_iter().flatten(), FAREWELL);
        self.system.stop();
        self.engine.close();
        let embedded = self.embedded.lock().take();
        drop(embedded);
    }

    /// The store or host that should get first copies.
    pub fn near(&self) -> String {
        self.embedded.lock().as_ref().map_or(&self.host, |(_, address)| address).clone()
    }

    /// Remembers a failure to reach a store, and tells the leader.
    pub fn mark_sick(&self, route: &Route) {
        let now = Instant::now();
        self.sick_until.retain(|_, until| *until > now);
        self.sick_until.insert(route.store, now + SICK_FOR);
        if let Some(reign) = *self.link.reign().borrow() {
            self.link.send(Request::Unreachable(reign.cluster, route.store), now + SICK_FOR, drop);
        }
    }

    pub fn is_sick(&self, store: StoreId) -> bool {
        self.sick_until.get(&store).is_some_and(|until| *until > Instant::now())
    }

    pub fn sick_stores(&self) -> Vec<StoreId> {
        let now = Instant::now();
        self.sick_until.iter().filter(|sick| *sick.value() > now).map(|sick| *sick.key()).collect()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.close();
    }
}

/// A share in a session. In a forked child it is leaked, because nothing in it is safe to drop.
#[derive(Clone)]
pub(crate) struct Shared(Option<Arc<Session>>);

impl Deref for Shared {
    type Target = Session;

    fn deref(&self) -> &Session {
        self.0.as_ref().expect("taken only when dropped")
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.0.take());
        }
    }
}
