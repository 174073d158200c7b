//! The stores' health as all threads share it, and the probes that keep it current.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use kvmesh_protocol::wire::{ClusterId, RegionId};
use kvmesh_protocol::{LinkReport, StoreId};
use kvmesh_transfer::{self as transfer, Batch, Engine, Peer, Piece, Transport};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::health::{Endpoint, Standing, StoreHealth};
use super::speeds::{Flow, STRAGGLER_FACTOR};

/// A store that is silent for this long is unreachable.
pub(crate) const ANSWER_WITHIN: Duration = Duration::from_secs(1);
const PROBES_AT_ONCE: usize = 32;
/// A probe of a slow store reads what the others move in this time, within these bounds.
const PROBE_SECONDS: f64 = 0.025;
const PROBE_BYTES: (u64, u64) = (1 << 20, 16 << 20);

pub(crate) struct Links {
    pub health: Mutex<StoreHealth>,
    /// The transfers that are sharing this client's own link.
    pub transfers: AtomicU32,
    /// Whether a call has named keys since the last report.
    pub is_in_use: AtomicBool,
    engine: Engine,
    host: String,
    probe_permits: Arc<Semaphore>,
}

impl Links {
    pub fn new(engine: Engine, host: String) -> Self {
        let (health, transfers, is_in_use) = Default::default();
        let probe_permits = Arc::new(Semaphore::new(PROBES_AT_ONCE));
        Self { health, transfers, is_in_use, engine, host, probe_permits }
    }

    pub fn report(&self, cluster: ClusterId) -> LinkReport {
        let (client, host, pid) =
            (self.engine.incarnation(), self.host.clone(), std::process::id());
        let (is_in_use, faults) = (self.is_in_use.load(Relaxed), self.health.lock().faults());
        LinkReport { cluster, client, host, pid, is_in_use, faults }
    }

    /// Starts the probes that are due. Each has a thread, which ends with it or with the engine.
    pub fn start_probes(self: &Arc<Self>) {
        while let Ok(permit) = self.probe_permits.clone().try_acquire_owned() {
            let Some((endpoint, standing)) = self.health.lock().begin_probe(Instant::now()) else {
                return;
            };
            let (links, store) = (self.clone(), endpoint.store);
            let probe = move || {
                let found = links.probe(&endpoint, standing);
                links.health.lock().end_probe(store, found, Instant::now());
                drop(permit);
                links.start_probes();
            };
            if std::thread::Builder::new().name("kvmesh-probe".into()).spawn(probe).is_err() {
                return self.health.lock().end_probe(store, standing, Instant::now());
            }
        }
    }

    fn probe(&self, Endpoint { store, address, segment }: &Endpoint, was: Standing) -> Standing {
        let peer = self.engine.peer(address, segment.map(|(incarnation, _)| incarnation));
        let outcome = match segment {
            Some((_, region)) if was == Standing::Slow => self.time_read(&peer, *store, *region),
            _ => peer.ping(Instant::now() + ANSWER_WITHIN).map(|()| Standing::Good),
        };
        let found = outcome.unwrap_or_else(|error| {
            tracing::debug!(store = %address, %error, "a probe failed");
            match error.kind() {
                // Most likely this process is short of descriptors or memory.
                transfer::ErrorKind::Exhausted | transfer::ErrorKind::Closed => was,
                _ => Standing::Unreachable,
            }
        });
        if found != was {
            tracing::info!(store = %address, ?was, now = ?found, "a store's standing changed");
        }
        found
    }

    /// Reads whatever the segment holds, in the time that a straggler could not.
    fn time_read(&self, peer: &Peer, store: StoreId, id: RegionId) -> transfer::Result<Standing> {
        let regions = peer.regions(Instant::now() + ANSWER_WITHIN)?;
        let usual = |flow| self.health.lock().rate_of_others(store, flow);
        let usual = usual(Flow::Read).or_else(|| usual(Flow::Write));
        let Some((usual, region)) = usual.zip(regions.iter().find(|it| it.id == id)) else {
            return Ok(Standing::Good);
        };
        let length = ((usual * PROBE_SECONDS) as u64).clamp(PROBE_BYTES.0, PROBE_BYTES.1);
        let pieces = [Piece { local: 0, remote: 0, length: length.min(region.length) }];
        let scratch = self.engine.allocate(length)?;
        // One byte first, so that setting up is not timed. A copy through a mapping has no link.
        let first = [Piece { length: 1, ..pieces[0] }];
        let first = Batch::read(id, &first, Instant::now() + ANSWER_WITHIN);
        match peer.transfer_region(&scratch, &first) {
            Ok(Transport::Tcp | Transport::Rdma) => {}
            Ok(_) => return Ok(Standing::Good),
            Err(_) => return Ok(Standing::Slow),
        }
        let allowed = (STRAGGLER_FACTOR * length as f64 / usual).clamp(PROBE_SECONDS, 10.0);
        let deadline = Instant::now() + Duration::from_secs_f64(allowed);
        let read = peer.transfer_region(&scratch, &Batch::read(id, &pieces, deadline));
        Ok(if read.is_ok() { Standing::Good } else { Standing::Slow })
    }
}
