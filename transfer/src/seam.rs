//! What a transport implements.
//!
//! A [`Driver`] lives as long as its engine. For each link it makes a [`Path`] at the calling end
//! and, on the first request, a [`Service`] at the listening end. The two talk through
//! [`Link::ask`], in messages of their own.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use kvmesh_wire::{Incarnation, codec};
use serde::Serialize;

use crate::batch::Direction;
use crate::keeper::{Keeper, Ticket};
use crate::link::Link;
use crate::message::Refusal;
use crate::patience::Patience;
use crate::region::{Entry, Place};
use crate::span::Span;
use crate::{Piece, RegionInfo, Result, Transport, nvlink, shm, tcp};

/// Why a transport that maps memory has no path.
pub(crate) const ANOTHER_HOST: &str = "the peer is on another host or in another network namespace";

/// A driver, or why this process cannot use its transport.
pub(crate) type Started = Result<Box<dyn Driver>, String>;

/// Starts `transport` for one engine. It must be quick, and must leave CUDA alone.
pub(crate) fn start(transport: Transport, rdma_devices: Option<&str>) -> Started {
    match transport {
        Transport::Shm => Ok(Box::new(shm::Shm)),
        Transport::Tcp => Ok(Box::new(tcp::Tcp)),
        Transport::Rdma => crate::rdma::start(rdma_devices),
        Transport::Nvlink | Transport::Mnnvl => Ok(Box::new(nvlink::Nvlink::new(transport))),
    }
}

/// One engine's share of a transport.
pub(crate) trait Driver: Send + Sync {
    /// What callers are told when they open a link.
    fn offer(&self) -> Vec<u8> {
        Vec::new()
    }

    /// The calling end for a peer that made `offer`, or why there can be none. It does no I/O.
    fn path(&self, offer: &[u8], same_host: bool) -> Result<Box<dyn Path>, String>;

    /// The listening end for one caller, if this transport asks anything over the link.
    fn service(&self, _caller: Caller) -> Option<Box<dyn Service>> {
        None
    }

    /// Makes local memory faster to use for as long as the result lives. This is also called for
    /// every new region.
    fn prepare(&self, _address: u64, _length: u64, _place: Place) -> Result<Option<Preparation>> {
        Ok(None)
    }

    /// Learns of a new region, which is in the keeper's table. [`Self::retire`] will follow.
    fn expose(&self, _region: &RegionInfo) {}

    /// Ends whatever access to `region` the [`Keeper`] does not know of, before returning. The
    /// region has already left the keeper's table. It may be called more than once.
    fn retire(&self, _region: &Entry) {}

    /// Stops the driver's threads. The engine's links and services are gone or going.
    fn close(&self) {}
}

/// Whatever a driver keeps for prepared memory.
pub(crate) type Preparation = Box<dyn Send + Sync>;

/// A transport's calling end on one link. It is dropped with the link, when no call is using it.
///
/// An error of kind `NoTransport` ([`Error::declined`](crate::Error::declined)) passes the work to
/// the next transport, and is reported as the reason. Nothing may be in flight then.
pub(crate) trait Path: Send + Sync {
    /// Whether it can join local memory in `place` to `region` at all.
    fn suits(&self, _region: &RegionInfo, _place: Place) -> Result<(), &'static str> {
        Ok(())
    }

    /// Does ahead of time what the first job like this one, which has no pieces, would have to.
    fn warm(&self, link: &Link, job: &Job) -> Result<()>;

    /// Moves the job's bytes. Success means that they are visible at the destination. Either way,
    /// nothing touches the local memory after the return.
    ///
    /// # Safety
    /// The pieces' local ranges are memory in `job.place`, valid for the job's direction.
    unsafe fn carry(&self, link: &Link, job: &Job) -> Result<()>;

    /// Releases what is dead or long idle. Called a few times a second; never waits for the peer.
    fn tend(&self, _link: &Link) {}
}

/// The part of a batch that has one remote region and one kind of local memory. The caller's CUDA
/// stream has been waited for.
pub(crate) struct Job<'a> {
    pub direction: Direction,
    pub region: &'a RegionInfo,
    /// All within the region. Some may be empty.
    pub pieces: &'a [Piece],
    /// The sum of their lengths, above 0 except in [`Path::warm`].
    pub bytes: u64,
    /// Where the local memory is.
    pub place: Place,
    /// What the peer's keeper must admit.
    pub ticket: Ticket,
    pub patience: &'a Patience<'a>,
}

impl<'a> Job<'a> {
    pub fn span(&self) -> Span<'a> {
        Span::new(self.pieces, self.bytes)
    }
}

/// Who a [`Service`] works for.
#[derive(Clone)]
pub(crate) struct Caller {
    pub incarnation: Incarnation,
    /// Whether the link is a Unix socket, which can carry file descriptors.
    pub same_host: bool,
    /// The listening engine's regions and fences.
    pub keeper: Arc<Keeper>,
}

/// A transport's listening end on one link. It runs on that link's thread, and is dropped when the
/// link ends.
pub(crate) trait Service: Send {
    /// Answers one [`Link::ask`].
    fn answer(&mut self, request: &[u8]) -> Result<Answer, Refusal>;
}

/// A reply on a link.
pub(crate) struct Answer {
    pub body: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

impl Answer {
    pub fn of(value: &impl Serialize) -> Self {
        Self { body: codec::encode(value), descriptors: Vec::new() }
    }

    pub fn with(self, descriptors: Vec<OwnedFd>) -> Self {
        Self { descriptors, ..self }
    }
}
