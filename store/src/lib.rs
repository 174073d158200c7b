//! The kvmesh node that lends memory and disk.
//!
//! Clients reach its memory through its transfer engine, with no work by the node itself. The node
//! keeps its membership and carries out the leader's orders.

mod config;
mod disk;
mod node;
mod segments;

use std::sync::Arc;
use std::time::Duration;

use actix::Actor;
use kvmesh_protocol::link::{Link, SystemThread};
use kvmesh_protocol::wire::Address;
use kvmesh_protocol::{Joined, Request};
use kvmesh_transfer::{Engine, EngineConfig};
use parking_lot::{Condvar, Mutex};

pub use self::config::StoreConfig;
use self::disk::Disk;
use self::node::Node;
use self::segments::Segments;

/// The replicas that a store pulls at once.
const PULL_WORKERS: usize = 8;
/// Name lookups share the pullers' pool, and a failover must not wait behind stalled pulls.
const WORKERS: usize = 2 * PULL_WORKERS;
/// A store that cannot say goodbye in this time is soon lost anyway.
const LEAVE_WITHIN: Duration = Duration::from_secs(2);

/// Why a store cannot run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(String);

impl StoreError {
    fn new(cause: impl ToString) -> Self {
        Self(cause.to_string())
    }
}

/// Where a node stands with its cluster.
#[derive(Clone)]
enum Standing {
    /// With what has kept it from joining so far.
    Joining(StoreError),
    Member(Joined, Address),
    Failed(StoreError),
}

/// The node's standing, for threads other than its own.
struct Bulletin {
    standing: Mutex<Standing>,
    changed: Condvar,
}

impl Bulletin {
    fn post(&self, standing: Standing) {
        *self.standing.lock() = standing;
        self.changed.notify_all();
    }
}

struct Running {
    engine: Engine,
    link: Link,
    system: SystemThread,
    bulletin: Arc<Bulletin>,
}

/// A running store node. It joins in the background, and rejoins by itself with fresh memory
/// whenever the cluster has given it up. Dropping it takes its memory out of the pool.
pub struct Store {
    running: Option<Running>,
    process: u32,
}

impl Store {
    /// Sets the memory aside, starts listening, and begins to look for a leader.
    pub fn start(config: StoreConfig) -> Result<Self, StoreError> {
        config.check()?;
        let mut engine = EngineConfig::default();
        engine.listen = Some(config.listen.clone());
        engine.advertise = config.advertise.clone();
        engine.trust = config.trust.clone();
        engine.transports = config.transports;
        let engine = Engine::start(engine).map_err(StoreError::new)?;
        let disks = config.disks.iter().map(|(path, bytes)| Disk::open(path, *bytes).map(Arc::new));
        let disks = disks.collect::<Result<Vec<_>, _>>()?;
        let segments = Segments::allocate(&engine, &config)?;
        let waiting = format!("no master is serving at {}", config.masters);
        let standing = Mutex::new(Standing::Joining(StoreError(waiting)));
        let bulletin = Arc::new(Bulletin { standing, changed: Condvar::new() });
        let start_node = {
            let (engine, bulletin) = (engine.clone(), bulletin.clone());
            move || {
                let link = Link::start(&config.masters, config.trust.clone(), engine.incarnation());
                Node::new(config, engine, link.clone(), segments, disks, bulletin).start();
                link
            }
        };
        let (system, link) =
            SystemThread::spawn("kvmesh-store", WORKERS, start_node).map_err(StoreError::new)?;
        let running = Some(Running { engine, link, system, bulletin });
        Ok(Self { running, process: std::process::id() })
    }

    /// After a fork the threads are gone, and the store is still the parent's.
    fn running(&self) -> Result<&Running, StoreError> {
        let running = self.running.as_ref().filter(|_| self.process == std::process::id());
        running.ok_or_else(|| StoreError::new("this store belongs to the process that started it"))
    }

    /// Waits until the store is a member, and returns the address that it advertises.
    pub fn wait_until_joined(&self, timeout: Duration) -> Result<Address, StoreError> {
        let bulletin = &self.running()?.bulletin;
        let mut standing = bulletin.standing.lock();
        let joining = |standing: &mut Standing| matches!(standing, Standing::Joining(_));
        bulletin.changed.wait_while_for(&mut standing, joining, timeout);
        match standing.clone() {
            Standing::Member(_, address) => Ok(address),
            Standing::Joining(error) | Standing::Failed(error) => Err(error),
        }
    }

    /// What has stopped the store for good, if anything has: a wrong token, an address that the
    /// leader cannot reach, or an operator who removed it.
    pub fn failure(&self) -> Option<StoreError> {
        match &*self.running().ok()?.bulletin.standing.lock() {
            Standing::Failed(error) => Some(error.clone()),
            _ => None,
        }
    }

    /// The transfer engine that serves its memory.
    pub fn engine(&self) -> Result<&Engine, StoreError> {
        self.running().map(|running| &running.engine)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let Ok(Running { engine, link, system, bulletin }) = self.running() else {
            return std::mem::forget(self.running.take());
        };
        let stopped = Standing::Failed(StoreError::new("the store has stopped"));
        let standing = std::mem::replace(&mut *bulletin.standing.lock(), stopped);
        if let Standing::Member(member, _) = standing {
            link.part_with([Request::Leave(member)], LEAVE_WITHIN);
        }
        system.stop();
        engine.close();
    }
}
