//! The transports, and the traits that each one implements.
//!
//! A [`Driver`] lives as long as its engine. For each connection to a peer it makes a [`Channel`]
//! at the calling end and a [`Service`] at the listening end. The two exchange messages of their
//! own through the [`Context`], which is all that a channel sees of the engine.

mod context;
mod job;
mod mapped;
pub(crate) mod nvlink;
pub mod rdma;
pub(crate) mod shm;
pub(crate) mod tcp;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use kvmesh_wire::Incarnation;

pub(crate) use self::context::{Context, Reply, Workers};
pub(crate) use self::job::{Job, Part, Parts};
use crate::fence::{Refusal, RegionTable, Rights};
use crate::sys::socket::FramedSocket;
use crate::types::Place;
use crate::{Error, RegionInfo, Result};

/// A driver, or why this process cannot use its transport.
pub(crate) type Started = Result<Box<dyn Driver>, String>;

/// The per-engine state of a transport.
pub(crate) trait Driver: Send + Sync {
    /// What a caller needs to know about this end, sent when it connects.
    fn offer(&self) -> Vec<u8> {
        Vec::new()
    }

    /// The calling end for a peer that sent `offer`, or why there can be none. It does no I/O.
    fn channel(&self, offer: &[u8], same_host: bool) -> Result<Box<dyn Channel>, String>;

    /// The listening end for one connection, unless this transport cannot serve that caller.
    fn service(&self, caller: Caller) -> Option<Box<dyn Service>>;

    /// Makes local memory faster to use for as long as the result lives. This is also called for
    /// every new region.
    fn prepare(&self, _address: u64, _length: u64, _place: Place) -> Result<Option<Preparation>> {
        Ok(None)
    }

    /// Does now what the first transfers of prepared memory would wait for. This is not called for
    /// regions, which have [`Self::expose`].
    fn pin(&self, _address: u64, _length: u64) {}

    /// Announces a region that has entered the [`RegionTable`]. [`Self::retire`] will follow.
    fn expose(&self, _region: &RegionInfo) {}

    /// Blocks every access to `region` that the [`RegionTable`] does not track, before returning.
    /// The region has already left the table. This may be called more than once.
    fn retire(&self, _region: &RegionInfo) {}

    /// Releases cached resources when the engine closes.
    fn close(&self) {}
}

/// Whatever a driver keeps for prepared memory.
pub(crate) type Preparation = Box<dyn Send + Sync>;

/// A transport's calling end on one connection. It is dropped with the connection, when no call is
/// using it.
///
/// Returning [`Error::declined`] falls back to the next transport, with the message recorded as the
/// reason. Nothing may be in flight then.
pub(crate) trait Channel: Send + Sync {
    /// Whether it can transfer between `region` and local memory in `place`, or why not.
    fn supports(&self, _region: &RegionInfo, _place: Place) -> Result<(), &'static str> {
        Ok(())
    }

    /// Does the one-time set-up for jobs like this one, which has one region and no pieces.
    fn warm(&self, context: &dyn Context, job: &Job) -> Result<()>;

    /// Moves the job's bytes. Success means that they are visible at the destination. Either way,
    /// nothing touches the local memory after the return.
    ///
    /// # Safety
    /// The pieces' local ranges are memory in `job.place`, valid for the job's direction.
    unsafe fn transfer(&self, context: &dyn Context, job: &Job) -> Result<()>;

    /// Releases dead and long-idle resources. It is called a few times a second, and must not wait
    /// for the peer.
    fn maintain(&self, _context: &dyn Context) {}
}

/// The peer that a [`Service`] serves.
#[derive(Clone)]
pub(crate) struct Caller {
    pub served: Arc<ServedBytes>,
    pub incarnation: Incarnation,
    /// Whether it is connected by a Unix socket, which can carry file descriptors.
    pub same_host: bool,
    pub rights: Rights,
    /// The listening engine's regions and fences.
    pub regions: Arc<RegionTable>,
}

/// A transport's listening end on one accepted socket. It is dropped when the socket closes.
pub(crate) trait Service: Send {
    /// Answers one [`Context::call_service`].
    fn answer(&mut self, _request: &[u8]) -> Result<Reply, Refusal> {
        Err(Refusal::not_offered())
    }

    /// Waits for one request on a socket from [`Context::open_stream`], and serves it.
    fn serve_request(&mut self, _stream: &mut FramedSocket) -> Result<()> {
        Err(Error::from(Refusal::not_offered()))
    }
}

/// The bytes that peers have moved through an engine's own threads, which only `tcp` needs.
#[derive(Default)]
pub(crate) struct ServedBytes {
    pub read: AtomicU64,
    pub written: AtomicU64,
}
