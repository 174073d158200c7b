//! Another engine, and the link that is kept to it.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use dashmap::DashMap;
use kvmesh_wire::{Address, Incarnation, RegionId};
use parking_lot::{Mutex, RwLock};

use crate::batch::Direction;
use crate::engine::Core;
use crate::keeper::Ticket;
use crate::link::Link;
use crate::message::Request;
use crate::patience::Patience;
use crate::region::Place;
use crate::route::Plan;
use crate::seam::Job;
use crate::submit::Queue;
use crate::{Batch, Error, ErrorKind, Region, RegionInfo, Result, Transport, gpu, notice};

/// The most links that an engine keeps open. Beyond it, those unused for longest are closed.
const MAX_LINKS: usize = 2048;

/// Another engine. Clones share one link, which opens on first use and again after it breaks.
#[derive(Clone)]
pub struct Peer(pub(crate) Arc<State>);

pub(crate) struct State {
    pub core: Arc<Core>,
    pub queue: Queue,
    address: Address,
    expected: Option<Incarnation>,
    link: RwLock<Option<Arc<Link>>>,
    connecting: Mutex<()>,
    /// The round of upkeep in which it was last used.
    last_used: AtomicU64,
    /// What new calls show, and what the peer last said that it wants to see.
    pardon: AtomicU64,
    offered_pardon: AtomicU64,
}

/// What is fixed for all the steps of one call or submission.
pub(crate) struct Terms {
    ticket: Ticket,
    /// Whom the first step reached.
    incarnation: Cell<Option<Incarnation>>,
}

impl Terms {
    /// Fails if the peer has restarted between steps, and so lacks the earlier ones' bytes.
    pub fn ticket_for(&self, link: &Link) -> Result<Ticket> {
        if self.incarnation.get().is_some_and(|first| first != link.incarnation) {
            return Err(Error::new(
                ErrorKind::Stale,
                "it restarted in mid-submission; submit again",
            ));
        }
        self.incarnation.set(Some(link.incarnation));
        Ok(self.ticket)
    }
}

impl Peer {
    /// Where it listens.
    pub fn address(&self) -> &Address {
        &self.0.address
    }

    /// Connects if need be, and says who answers there.
    pub fn incarnation(&self, deadline: Instant) -> Result<Incarnation> {
        self.with_link(&self.patience(deadline), |link| Ok(link.incarnation))
    }

    /// Its regions as they are now, by address.
    pub fn regions(&self, deadline: Instant) -> Result<Vec<RegionInfo>> {
        let patience = self.patience(deadline);
        self.with_link(&patience, |link| link.request(&Request::List, &patience))
    }

    /// Opens the link, and maps and faults in `region`, so that the first transfer is as fast as
    /// the rest. If this process is using a GPU, the region is made ready for that too.
    pub fn warm(&self, region: RegionId, deadline: Instant) -> Result<Transport> {
        let patience = &self.patience(deadline);
        self.with_link(patience, |link| {
            let region = &link.region(region, patience)?;
            let place = gpu::device_in_use().map_or(Place::Host, Place::Gpu);
            let (direction, ticket) = (Direction::Read, self.terms().ticket);
            let job = Job { direction, region, pieces: &[], bytes: 0, place, ticket, patience };
            link.choose(&job, |path| path.warm(link, &job))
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
        let patience = Patience::of(batch, &self.0.core.closed);
        // SAFETY: the caller's promise.
        unsafe { self.run(batch, &Plan::new(batch)?, &self.terms(), &patience) }
    }

    /// [`Self::transfer`] with each [`Piece::local`](crate::Piece::local) an offset in `local`.
    /// `batch.stream` must be 0.
    pub fn transfer_region(&self, local: &Region, batch: &Batch) -> Result<Transport> {
        let (pieces, memory) = local.resolve(batch)?;
        // SAFETY: the pieces lie in `local`, which outlives the call and is never borrowed.
        unsafe { self.transfer(&Batch { pieces: &pieces, memory, ..*batch }) }
    }

    /// Sends a notice, and returns once it waits at the peer. It follows every transfer that has
    /// already returned, though it may reach a later incarnation unless one is expected.
    pub fn notify(&self, body: &[u8], deadline: Instant) -> Result<()> {
        self.send_notice(body, &self.terms(), &self.patience(deadline))
    }

    /// Answers an error of kind [`Revoked`](crate::ErrorKind::Revoked). The peer accepts the calls
    /// made from now on, so first give up all work that it asked for before it revoked. What was
    /// already submitted still fails.
    pub fn resume(&self) {
        self.0.pardon.store(self.0.offered_pardon.load(Ordering::SeqCst), Ordering::SeqCst);
    }

    /// Why each transport was passed over on the current link, the last time that it was.
    pub fn passed_over(&self) -> Vec<(Transport, String)> {
        let link = self.0.core.origin.is_here().then(|| self.0.link.read().clone()).flatten();
        let reasons = link.map(|link| link.reasons.lock().clone()).unwrap_or_default();
        reasons.into_iter().map(|(transport, reason)| (transport, reason.into_owned())).collect()
    }

    pub(crate) fn terms(&self) -> Terms {
        let ticket = Ticket { epoch: None, pardon: self.0.pardon.load(Ordering::SeqCst) };
        Terms { ticket, incarnation: Cell::new(None) }
    }

    pub(crate) fn send_notice(&self, body: &[u8], terms: &Terms, wait: &Patience) -> Result<()> {
        notice::check_size(body)?;
        self.with_link(wait, |link| {
            link.request(&Request::Notify(terms.ticket_for(link)?, body.to_vec()), wait)
        })
    }

    /// Runs `call` on a live link, and names the peer in any error.
    pub(crate) fn with_link<T>(
        &self,
        wait: &Patience,
        call: impl FnOnce(&Link) -> Result<T>,
    ) -> Result<T> {
        self.0.core.origin.check()?;
        wait.check().and_then(|()| call(&*self.0.link(wait)?)).map_err(|error| {
            error.pardon.inspect(|pardon| self.0.offered_pardon.store(*pardon, Ordering::SeqCst));
            error.about(format_args!("peer {}", self.0.address))
        })
    }

    fn patience(&self, deadline: Instant) -> Patience<'_> {
        Patience::until(deadline, &self.0.core.closed)
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Peer").field(&self.0.address).field(&self.0.expected).finish()
    }
}

impl State {
    fn link(&self, patience: &Patience) -> Result<Arc<Link>> {
        self.last_used.store(self.core.peers.round.load(Ordering::Relaxed), Ordering::Relaxed);
        // A dead peer's memory stays mapped here, so every call looks before it copies.
        let live = || self.link.read().clone().filter(|link| link.is_alive());
        if let Some(link) = live() {
            return Ok(link);
        }
        let _alone = patience.lock(&self.connecting)?;
        if let Some(link) = live() {
            return Ok(link);
        }
        self.disconnect();
        let link = Link::open(&self.core, &self.address, self.expected, patience)?;
        *self.link.write() = Some(link.clone());
        Ok(link)
    }

    fn disconnect(&self) {
        // Unmapping is slow, so the link outlives the lock.
        let _link = self.link.write().take();
    }

    /// True if it still has a link.
    fn tend(&self) -> bool {
        let _dead = self.link.write().take_if(|link| !link.is_alive());
        let Some(link) = self.link.read().clone() else { return false };
        link.paths.iter().for_each(|(_, path)| path.tend(&link));
        link.gate.iter().for_each(|gate| gate.tend());
        true
    }
}

/// An engine's peers.
#[derive(Default)]
pub(crate) struct Peers {
    known: DashMap<(Address, Option<Incarnation>), Arc<State>>,
    round: AtomicU64,
}

impl Peers {
    pub fn get(core: &Arc<Core>, address: &Address, expected: Option<Incarnation>) -> Peer {
        let new = || {
            Arc::new(State {
                core: core.clone(),
                queue: Queue::default(),
                address: address.clone(),
                expected,
                link: RwLock::default(),
                connecting: Mutex::default(),
                last_used: AtomicU64::default(),
                pardon: AtomicU64::default(),
                offered_pardon: AtomicU64::default(),
            })
        };
        if core.check_open().is_err() {
            return Peer(new());
        }
        Peer(core.peers.known.entry((address.clone(), expected)).or_insert_with(new).clone())
    }

    pub fn tend(&self) {
        self.round.fetch_add(1, Ordering::Relaxed);
        let mut linked = self.all();
        linked.retain(|peer| peer.tend());
        if let Some(excess) = linked.len().checked_sub(MAX_LINKS) {
            linked.sort_by_cached_key(|peer| peer.last_used.load(Ordering::Relaxed));
            linked[..excess].iter().for_each(|peer| peer.disconnect());
        }
        self.known.retain(|_, peer| Arc::strong_count(peer) > 1 || peer.link.read().is_some());
    }

    pub fn clear(&self) {
        self.all().iter().for_each(|peer| peer.disconnect());
        self.known.clear();
    }

    fn all(&self) -> Vec<Arc<State>> {
        self.known.iter().map(|peer| peer.clone()).collect()
    }
}
