//! What a transport's calling end may use: requests to the peer, and the engine's threads.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use kvmesh_wire::{Address, RegionId, codec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Job;
use crate::fence::{FencingToken, Permit, PermitCache, Refusal};
use crate::sys::pool::ThreadPool;
use crate::sys::socket::FramedSocket;
use crate::sys::threads::{Threads, cores};
use crate::types::Deadline;
use crate::{Cancel, Error, ErrorKind, RegionInfo, Result, Transport};

/// Beyond this many threads, copies are bound by memory bandwidth and not by cores.
const MAX_COPY_THREADS: usize = 16;

/// The most workers that carry extra TCP streams.
const MAX_STREAM_WORKERS: usize = 64;

/// The most workers for calls that span stores. Each call to a slow store can occupy some, and
/// other calls should still find their own.
const MAX_FAN_OUT_WORKERS: usize = 512;

/// A connection to one peer, as a [`Channel`](super::Channel) sees it.
#[cfg_attr(not(feature = "rdma"), expect(dead_code, reason = "some methods are for RDMA alone"))]
pub(crate) trait Context: Send + Sync + 'static {
    fn address(&self) -> &Address;

    fn workers(&self) -> &Workers;

    /// Sends `request` to the peer's [`Service`](super::Service) for `transport`.
    fn call_service(
        &self,
        transport: Transport,
        request: Vec<u8>,
        deadline: &Deadline,
    ) -> Result<Reply>;

    /// Opens a further TCP socket to the same peer, for bulk data.
    fn open_stream(&self, deadline: &Deadline) -> Result<FramedSocket>;

    /// Fails unless the peer would admit `token` to `region` now.
    fn check_access(
        &self,
        region: Option<RegionId>,
        token: FencingToken,
        deadline: &Deadline,
    ) -> Result<()>;

    /// The peer's current regions.
    fn regions(&self, deadline: &Deadline) -> Result<Vec<RegionInfo>>;

    /// The shared fence words, if the peer is on this host.
    fn permits(&self) -> Option<&PermitCache>;

    /// Asks the peer for a new permit in [`Self::permits`].
    fn request_permit(
        &self,
        region: RegionId,
        token: FencingToken,
        deadline: &Deadline,
    ) -> Result<Permit>;

    /// Whether a job that `transport` declines has another transport to try.
    fn has_fallback(&self, transport: Transport) -> bool;

    /// Records for `Peer::passed_over` why `transport` is not at full speed. Returns true if it had
    /// no such record.
    fn note_degraded(&self, transport: Transport, reason: String) -> bool;

    /// An owning handle, for background work that outlives the call.
    fn to_shared(&self) -> Arc<dyn Context>;
}

impl dyn Context {
    /// [`Context::call_service`] with typed messages.
    pub fn call<R: DeserializeOwned>(
        &self,
        transport: Transport,
        request: &impl Serialize,
        deadline: &Deadline,
    ) -> Result<(R, Vec<OwnedFd>)> {
        let reply = self.call_service(transport, codec::encode(request), deadline)?;
        Ok((reply.decode()?, reply.descriptors))
    }

    /// Fails unless the peer would admit the job to all its regions now. It takes at most two round
    /// trips.
    pub fn check_job(&self, job: &Job) -> Result<()> {
        self.check_access(Some(job.first_region().id), job.token, job.deadline)?;
        match job.parts {
            [_] => Ok(()),
            [_, other] => self.check_access(Some(other.region.id), job.token, job.deadline),
            parts => {
                let live: HashSet<_> = self.regions(job.deadline)?.iter().map(|it| it.id).collect();
                let are_live = parts.iter().all(|part| live.contains(&part.region.id));
                are_live.then_some(()).ok_or_else(|| Refusal::Gone.into())
            }
        }
    }

    /// An aborted access looks like any broken one, so this asks the peer whether a fence, a
    /// revocation or a retired region was the cause. If not, it returns `error`.
    pub fn explain(&self, error: Error, job: &Job) -> Error {
        use ErrorKind::{Fenced, Revoked, Stale};
        match self.check_job(job) {
            Err(cause) if matches!(cause.kind(), Fenced | Revoked | Stale) => {
                cause.landing_if(error.may_still_land())
            }
            _ => error,
        }
    }
}

/// A successful reply on a connection.
pub(crate) struct Reply {
    pub body: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

impl Reply {
    pub fn of(value: &impl Serialize) -> Self {
        Self { body: codec::encode(value), descriptors: Vec::new() }
    }

    pub fn with(self, descriptors: Vec<OwnedFd>) -> Self {
        Self { descriptors, ..self }
    }

    pub fn decode<R: DeserializeOwned>(&self) -> Result<R> {
        Ok(codec::decode(&self.body).map_err(std::io::Error::from)?)
    }
}

/// An engine's threads. The pools are separate so that waits for a slow peer cannot starve copies.
pub(crate) struct Workers {
    /// For memory copies and page faults.
    pub copy: ThreadPool,
    /// For the parallel TCP streams of one job.
    pub streams: ThreadPool,
    /// For one caller's transfers to several peers.
    pub fan_out: ThreadPool,
    pub threads: Threads,
    /// Fires when the engine closes.
    pub closed: Cancel,
}

impl Workers {
    pub fn new() -> Self {
        let threads = Threads::new();
        Self {
            copy: ThreadPool::new("copy", cores().min(MAX_COPY_THREADS) - 1, threads.clone()),
            streams: ThreadPool::new("send", MAX_STREAM_WORKERS, threads.clone()),
            fan_out: ThreadPool::new("fan-out", MAX_FAN_OUT_WORKERS, threads.clone()),
            threads,
            closed: Cancel::default(),
        }
    }

    /// Waits for every thread. Those outside the pools must already have been told to stop.
    pub fn join(&self) {
        [&self.copy, &self.streams, &self.fan_out].into_iter().for_each(ThreadPool::shutdown);
        self.threads.join();
    }
}
