//! Calls to other engines: blocking transfers, and submissions that run in the background.

mod plan;
mod remote;
mod submit;

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use dashmap::DashMap;
use kvmesh_wire::{Address, Incarnation, RegionId};

use self::plan::Plan;
use self::remote::RemoteEngine;
use self::submit::Queue;
pub use self::submit::{Pending, Submission};
use crate::control::{Connection, LocalEngine};
use crate::transport::{Context, Job, Part};
use crate::types::{Deadline, Direction, Place, Span};
use crate::{Batch, Cancel, Region, RegionInfo, Result, Transport, gpu};

/// The most connections that an engine keeps open. Beyond it, the least recently used are closed.
const MAX_CONNECTIONS: usize = 2048;

/// Another engine. Clones share one connection, which opens on first use and again after it breaks.
#[derive(Clone)]
pub struct Peer {
    remote: Arc<RemoteEngine>,
    queue: Arc<Queue>,
}

impl Peer {
    /// Where it listens.
    pub fn address(&self) -> &Address {
        &self.remote.address
    }

    /// Connects if need be, and returns the incarnation of the engine that answers.
    pub fn incarnation(&self, deadline: Instant) -> Result<Incarnation> {
        self.remote.with_connection(&self.until(deadline), |connection| Ok(connection.incarnation))
    }

    /// Checks that it answers on a new connection. It is for kvmesh's client, after a failure.
    #[doc(hidden)]
    pub fn ping(&self, deadline: Instant) -> Result<()> {
        let RemoteEngine { local, address, expected, .. } = &*self.remote;
        local.check_open()?;
        let connection = Connection::open(local, address, *expected, &self.until(deadline))?;
        // After an outage, TCP may not retransmit on the old connection for seconds. One on this
        // host has no such trouble, and its mappings are costly to make again.
        if connection.permits().is_none() {
            self.remote.disconnect();
        }
        Ok(())
    }

    /// Its current regions, sorted by address.
    pub fn regions(&self, deadline: Instant) -> Result<Vec<RegionInfo>> {
        let deadline = &self.until(deadline);
        self.remote.with_connection(deadline, |connection| connection.list_regions(deadline))
    }

    /// Connects, and maps and faults in `region`, so that the first transfer is as fast as the
    /// rest. If this process is using a GPU, the region is made ready for that too.
    pub fn warm(&self, region: RegionId, deadline: Instant) -> Result<Transport> {
        self.warm_within(region, &self.until(deadline))
    }

    /// [`Self::warm`] with pauses, in which the host program has the CUDA driver. It is for kvmesh's
    /// client.
    #[doc(hidden)]
    pub fn warm_in_background(
        &self,
        region: RegionId,
        deadline: Instant,
        cancel: Option<&Cancel>,
    ) -> Result<Transport> {
        let deadline = cancel.into_iter().fold(self.until(deadline), Deadline::or);
        self.warm_within(region, &deadline.in_background())
    }

    fn warm_within(&self, region: RegionId, deadline: &Deadline) -> Result<Transport> {
        self.remote.with_connection(deadline, |connection| {
            let region = &connection.region(region, deadline)?;
            let place = gpu::device_in_use().map_or(Place::Host, Place::Gpu);
            let (direction, token) = (Direction::Read, self.remote.begin_call().token);
            let parts = &[Part { region, span: Span::new(&[], 0) }];
            let job = Job { direction, parts, bytes: 0, place, token, deadline };
            connection.try_channels(&job, |channel| channel.warm(connection, &job))
        })
    }

    /// Runs `batch` on the calling thread, and names the transport that carried it: the slowest,
    /// if its pieces took several. Success means that the bytes are visible at the destination.
    /// Whatever the outcome, nothing touches the local memory after the return.
    ///
    /// # Safety
    /// Until the call returns, each piece's local range is memory of the kind that `batch.memory`
    /// states: readable for a write, and writable and otherwise unused for a read. `batch.stream`
    /// is 0 or a live CUDA stream.
    pub unsafe fn transfer(&self, batch: &Batch) -> Result<Transport> {
        let deadline = Deadline::of(batch, &self.remote.local.workers.closed);
        // SAFETY: guaranteed by the caller.
        unsafe { Plan::new(batch)?.run(&self.remote, batch, &self.remote.begin_call(), &deadline) }
    }

    /// Waits for the GPU work that `batch` follows, so that transfers of any of its pieces need not
    /// wait for work that is queued later. It is for kvmesh's client, which moves a batch in slices.
    ///
    /// # Safety
    /// As for [`Self::transfer`].
    #[doc(hidden)]
    pub unsafe fn wait_for_stream(&self, batch: &mut Batch) -> Result<()> {
        let deadline = Deadline::of(batch, &self.remote.local.workers.closed);
        // SAFETY: guaranteed by the caller.
        unsafe { Plan::new(batch) }?.wait_for_stream(&deadline)?;
        batch.has_waited = true;
        Ok(())
    }

    /// [`Self::transfer`] with each [`Piece::local`](crate::Piece::local) an offset in `local`.
    /// `batch.stream` must be 0.
    pub fn transfer_region(&self, local: &Region, batch: &Batch) -> Result<Transport> {
        let (pieces, memory) = local.resolve(batch)?;
        // SAFETY: the pieces lie in `local`, which outlives the call. No reference to its bytes
        // exists, and other threads reach them only through `sys::memcpy`, which tolerates races.
        unsafe { self.transfer(&Batch { pieces: &pieces, memory, ..*batch }) }
    }

    /// Starts `submission` and returns at once. Submissions to one peer run in order, and one that
    /// fails does not stop the next.
    pub fn submit(&self, submission: Submission) -> Result<Pending> {
        self.queue.push(&self.remote, submission)
    }

    /// Sends a notice, and returns once it is queued at the peer. It follows every transfer that
    /// has already returned, though it may reach a later incarnation unless one is expected.
    pub fn notify(&self, body: &[u8], deadline: Instant) -> Result<()> {
        self.remote.notify(body, &self.remote.begin_call(), &self.until(deadline))
    }

    /// Acknowledges an error of kind [`Revoked`](crate::ErrorKind::Revoked). The peer accepts the
    /// calls made from now on, so first abandon all work that it asked for before it revoked this
    /// engine. What was already submitted still fails.
    pub fn resume(&self) {
        self.remote.acknowledge_revocation();
    }

    /// For each transport that the current connection has passed over, the latest reason.
    pub fn passed_over(&self) -> Vec<(Transport, String)> {
        if self.remote.local.fork.is_inherited() {
            return Vec::new();
        }
        self.remote.current_connection().map(|it| it.passed_over()).unwrap_or_default()
    }

    fn until(&self, deadline: Instant) -> Deadline<'_> {
        Deadline::until(deadline, &self.remote.local.workers.closed)
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Peer").field(&self.remote.address).field(&self.remote.expected).finish()
    }
}

/// An engine's peers, by address and expected incarnation.
#[derive(Default)]
pub(crate) struct Peers(DashMap<(Address, Option<Incarnation>), Peer>);

impl Peers {
    pub fn get(
        &self,
        local: &Arc<LocalEngine>,
        address: &Address,
        expected: Option<Incarnation>,
    ) -> Peer {
        let new = || Peer {
            remote: Arc::new(RemoteEngine::new(local.clone(), address.clone(), expected)),
            queue: Arc::default(),
        };
        if local.check_open().is_err() {
            return new();
        }
        self.0.entry((address.clone(), expected)).or_insert_with(new).clone()
    }

    /// Closes dead and excess connections, and forgets the unconnected peers that nobody holds.
    pub fn maintain(&self) {
        let connected = self.all().into_iter().filter_map(|it| Some((it.maintain()?, it)));
        let mut connected: Vec<_> = connected.collect();
        if connected.len() > MAX_CONNECTIONS {
            connected.sort_by_key(|(idle_rounds, _)| *idle_rounds);
            connected[MAX_CONNECTIONS..].iter().for_each(|(_, remote)| remote.disconnect());
        }
        self.0.retain(|_, Peer { remote, .. }| {
            Arc::strong_count(remote) > 1 || remote.current_connection().is_some()
        });
    }

    pub fn clear(&self) {
        self.all().iter().for_each(|remote| remote.disconnect());
        self.0.clear();
    }

    fn all(&self) -> Vec<Arc<RemoteEngine>> {
        self.0.iter().map(|peer| peer.remote.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{Engine, EngineConfig, Piece};

    #[test]
    fn a_region_that_its_peer_says_has_grown_is_not_read_through_its_old_mapping() {
        const BYTES: u64 = 1 << 21;
        let listen = "127.0.0.1:0".parse().ok();
        let config =
            EngineConfig { listen, transports: Transport::Shm.into(), ..Default::default() };
        let engine = Engine::start(config).unwrap();
        let [far, near] = [(); 2].map(|()| engine.allocate(BYTES).unwrap());
        let peer = engine.peer(&engine.address().unwrap(), None);
        let deadline = Instant::now() + Duration::from_secs(60);
        let listed =
            peer.regions(deadline).unwrap().into_iter().find(|it| it.id == far.id()).unwrap();
        let read = |offset| {
            let pieces = [Piece { local: 0, remote: listed.address + offset, length: 8 }];
            let batch = Batch { region: None, ..Batch::read(far.id(), &pieces, deadline) };
            peer.transfer_region(&near, &batch)
        };
        read(0).unwrap();

        let grown = RegionInfo { length: 1 << 41, ..listed };
        *peer.remote.current_connection().unwrap().listed_regions.lock() = [grown].into();
        assert!(read(1 << 40).is_err());
        read(0).unwrap();
    }
}
