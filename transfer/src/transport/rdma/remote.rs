//! The calling end's cache of a peer's regions: how far each is from its ports, and its keys.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use kvmesh_wire::RegionId;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::chain::Keys;
use super::message::{KeysIfReady, MAX_ASKED_REGIONS, RdmaRequest};
use super::registration::RETRY_AFTER;
use super::topology::Distance;
use crate::transport::Context;
use crate::types::Deadline;
use crate::{Error, ErrorKind, Result, Transport};

/// The most regions of the peer's whose keys are remembered.
const MAX_KNOWN_REGIONS: usize = 65_536;

/// How often the peer is asked whether it has finished registering.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(super) fn ask<R: DeserializeOwned>(
    context: &dyn Context,
    request: &RdmaRequest,
    deadline: &Deadline,
) -> Result<R> {
    context.call(Transport::Rdma, request, deadline).map(|(answer, _)| answer).map_err(at_the_peer)
}

fn at_the_peer(error: Error) -> Error {
    if error.kind() == ErrorKind::NoTransport { error.about("at the peer") } else { error }
}

/// One of the peer's regions.
pub(super) struct RemoteRegion {
    id: RegionId,
    /// From the region to each of the peer's ports. `keys` is indexed by port too.
    pub distances: Vec<Distance>,
    keys: Mutex<Vec<Cached>>,
}

#[derive(Clone)]
enum Cached {
    Nothing,
    Ready(Arc<Keys>),
    Registering {
        since: Instant,
        asked: Instant,
    },
    /// Refusals are cached too, or each job would ask every port before falling back to tcp.
    Refused(Error, Instant),
}

impl RemoteRegion {
    /// Keeps jobs off `port` for a while.
    pub fn refuse(&self, port: usize, error: Error) {
        self.keys.lock()[port] = Cached::Refused(error, Instant::now());
    }

    fn is_due(&self, port: usize) -> bool {
        match &self.keys.lock()[port] {
            Cached::Nothing => true,
            Cached::Ready(_) => false,
            Cached::Registering { asked, .. } => asked.elapsed() >= POLL_INTERVAL,
            Cached::Refused(_, at) => at.elapsed() >= RETRY_AFTER,
        }
    }

    fn record(&self, port: usize, answer: Result<Option<Keys>>) -> Result<()> {
        let (cached, now) = (&mut self.keys.lock()[port], Instant::now());
        *cached = match (answer, &*cached) {
            (Ok(Some(keys)), _) => Cached::Ready(Arc::new(keys)),
            (Ok(None), &Cached::Registering { since, .. }) => {
                Cached::Registering { since, asked: now }
            }
            (Ok(None), _) => Cached::Registering { since: now, asked: now },
            (Err(error), _) if error.kind() == ErrorKind::NoTransport => {
                Cached::Refused(error, now)
            }
            (Err(error), _) => return Err(error),
        };
        Ok(())
    }
}

/// The keys of several regions on one of the peer's ports.
pub(super) enum RemoteKeys {
    Ready(Vec<Arc<Keys>>),
    RegisteringSince(Instant),
}

pub(super) struct RemoteRegions {
    ports: usize,
    known: DashMap<RegionId, Arc<RemoteRegion>>,
    /// Whether the peer has refused [`RdmaRequest::KeysIfReady`].
    is_first_release: AtomicBool,
}

impl RemoteRegions {
    pub fn new(ports: usize) -> Self {
        Self { ports, known: DashMap::new(), is_first_release: AtomicBool::new(false) }
    }

    pub fn get(
        &self,
        context: &dyn Context,
        id: RegionId,
        deadline: &Deadline,
    ) -> Result<Arc<RemoteRegion>> {
        if let Some(known) = self.known.get(&id) {
            return Ok(known.clone());
        }
        let mut distances: Vec<Distance> = ask(context, &RdmaRequest::Distances(id), deadline)?;
        distances.resize(self.ports, Distance::Far);
        let keys = Mutex::new(vec![Cached::Nothing; self.ports]);
        let remote = Arc::new(RemoteRegion { id, distances, keys });
        if self.known.len() >= MAX_KNOWN_REGIONS {
            self.known.clear();
        }
        self.known.insert(id, remote.clone());
        Ok(remote)
    }

    pub fn forget(&self, region: &RemoteRegion) {
        self.known.remove(&region.id);
    }

    /// Declines if `port` cannot reach one of `regions`.
    pub fn keys(
        &self,
        context: &dyn Context,
        regions: &[Arc<RemoteRegion>],
        port: usize,
        deadline: &Deadline,
    ) -> Result<RemoteKeys> {
        let due: Vec<_> = regions.iter().map(|it| &**it).filter(|it| it.is_due(port)).collect();
        for some in due.chunks(MAX_ASKED_REGIONS) {
            self.fetch(context, some, port, deadline)?;
        }
        let (mut ready, mut registering) = (Vec::with_capacity(regions.len()), None);
        for region in regions {
            match &region.keys.lock()[port] {
                Cached::Ready(keys) => ready.push(keys.clone()),
                Cached::Registering { since, .. } => registering = registering.or(Some(*since)),
                Cached::Refused(error, _) => return Err(error.clone()),
                Cached::Nothing => return Err(Error::declined("the peer sent too few keys")),
            }
        }
        Ok(registering.map_or(RemoteKeys::Ready(ready), RemoteKeys::RegisteringSince))
    }

    fn fetch(
        &self,
        context: &dyn Context,
        regions: &[&RemoteRegion],
        port: usize,
        deadline: &Deadline,
    ) -> Result<()> {
        if !self.is_first_release.load(Ordering::Relaxed) {
            let ids = regions.iter().map(|region| region.id).collect();
            let request = RdmaRequest::KeysIfReady { port: port as u32, regions: ids };
            match ask::<Vec<KeysIfReady>>(context, &request, deadline) {
                Err(error) if error.kind() == ErrorKind::Invalid => {
                    self.is_first_release.store(true, Ordering::Relaxed);
                }
                answers => {
                    return regions.iter().zip(answers?).try_for_each(|(region, answer)| {
                        region.record(port, answer.map_err(|it| at_the_peer(it.into())))
                    });
                }
            }
        }
        regions.iter().try_for_each(|region| {
            let request = RdmaRequest::Keys { port: port as u32, region: region.id };
            region.record(port, ask(context, &request, deadline).map(Some))
        })
    }
}
