//! What the transports that map a peer's memory on this host have in common: fenced copies, and a
//! cache of mappings.

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;

use super::{Context, Job};
use crate::fence::{CopyGuard, FencingToken, KeptWord, Permit, PermitCache};
use crate::types::Deadline;
use crate::{Error, ErrorKind, RegionId, RegionInfo, Result};

/// Why a transport that maps memory has no channel.
pub(super) const ANOTHER_HOST: &str = "the peer is on another host, or in another network namespace with no KVMESH_SOCKET_DIR in \
     common";

type Guards<'a> = (CopyGuard<'a>, Option<CopyGuard<'a>>);

/// One job's permits to copy through mappings, by the index of the part.
///
/// The deadline is checked only while no [`CopyGuard`] is held by the checking thread. That check
/// can block, on Python's GIL for instance, and the peer's fences must not wait for it.
pub(super) struct JobPermits<'a> {
    cache: &'a PermitCache,
    /// The word is present if the memory outlives the peer, unlike its permits.
    parts: SmallVec<[(Permit, Option<KeptWord<'a>>); 1]>,
    deadline: &'a Deadline<'a>,
}

impl<'a> JobPermits<'a> {
    /// Must be held around every access to the bytes of the part's mapping.
    pub fn enter(&self, part: usize) -> Result<Guards<'a>> {
        let (permit, kept) = self.parts[part];
        let guard = self.cache.enter(permit).ok_or_else(withdrawn)?;
        Ok((guard, kept.map(|word| word.enter().ok_or_else(withdrawn)).transpose()?))
    }

    /// [`Self::enter`] after checking the deadline, for each step of a long copy.
    pub fn enter_step(&self, part: usize) -> Result<Guards<'a>> {
        self.deadline.check().and_then(|()| self.enter(part))
    }

    /// Guards a GPU copy of all the parts. It must call the closure that it is given between its
    /// rounds, with nothing in flight, and stop if that fails.
    pub fn in_rounds(
        &self,
        copy: impl FnOnce(&dyn Fn() -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let enter_all = || -> Result<SmallVec<[_; 1]>> {
            (0..self.parts.len()).map(|part| self.enter(part)).collect()
        };
        let guards = Cell::new(enter_all()?);
        copy(&|| {
            guards.take();
            self.deadline.check().and_then(|()| enter_all()).map(|next| guards.set(next))
        })
    }
}

fn cache_of(context: &dyn Context) -> Result<&PermitCache> {
    context.permits().ok_or_else(|| Error::declined(ANOTHER_HOST))
}

/// Costs a round trip only the first time for each region and token.
fn permit_for(
    context: &dyn Context,
    region: RegionId,
    token: FencingToken,
    deadline: &Deadline,
) -> Result<Permit> {
    cache_of(context)?.get(region, token, || context.request_permit(region, token, deadline))
}

fn withdrawn() -> Error {
    Error::new(ErrorKind::Stale, "it withdrew the memory in mid-transfer")
}

/// Runs `copy` with permits for the job. It succeeds only if they stayed open throughout. A part's
/// copies are also counted in the word that `kept` gives for its index.
pub(super) fn with_permits<'a>(
    context: &'a dyn Context,
    job: &Job<'a>,
    kept: impl Fn(usize) -> Option<KeptWord<'a>>,
    copy: impl FnOnce(&JobPermits) -> Result<()>,
) -> Result<()> {
    let (cache, deadline) = (cache_of(context)?, job.deadline);
    let parts = job.parts.iter().enumerate().map(|(index, part)| {
        Ok((permit_for(context, part.region.id, job.token, deadline)?, kept(index)))
    });
    let held = JobPermits { cache, parts: parts.collect::<Result<_>>()?, deadline };
    let still_open = |()| {
        let are_open = held.parts.iter().all(|(permit, _)| cache.is_open(*permit));
        are_open.then_some(()).ok_or_else(withdrawn)
    };
    copy(&held).and_then(still_open).map_err(|error| match error.kind() {
        ErrorKind::Stale => context.explain(error, job),
        _ => error,
    })
}

/// A region's id and length. Pieces are checked against the length that the peer last gave, so no
/// mapping that was made for another may serve them.
pub(super) type RegionKey = (RegionId, u64);

/// A channel's mappings of the peer's regions. Each has a permit of its own, and is dropped once
/// the peer closes that.
pub(super) struct Imports<K, V> {
    mapped: RwLock<HashMap<K, (Permit, Arc<V>)>>,
    importing: Mutex<()>,
}

impl<K: Copy + Eq + Hash, V> Imports<K, V> {
    pub fn new() -> Self {
        Self { mapped: RwLock::default(), importing: Mutex::new(()) }
    }

    /// The mapping of each of the job's regions, made by `import` where there is none.
    pub fn all(
        &self,
        context: &dyn Context,
        job: &Job,
        key: impl Fn(RegionKey) -> K,
        import: impl Fn(&RegionInfo) -> Result<V>,
    ) -> Result<SmallVec<[Arc<V>; 1]>> {
        let regions = job.parts.iter().map(|part| part.region);
        regions
            .map(|it| self.get(context, job, it.id, key((it.id, it.length)), || import(it)))
            .collect()
    }

    fn get(
        &self,
        context: &dyn Context,
        job: &Job,
        region: RegionId,
        key: K,
        import: impl FnOnce() -> Result<V>,
    ) -> Result<Arc<V>> {
        let known = || self.mapped.read().get(&key).map(|(_, value)| value.clone());
        if let Some(value) = known() {
            return Ok(value);
        }
        let _alone = job.deadline.lock(&self.importing)?;
        if let Some(value) = known() {
            return Ok(value);
        }
        // The peer may have reused a retired region's allocation, whose old import must go first.
        self.maintain(context);
        // This permit has no epoch, so that the mapping outlives fences.
        let token = FencingToken { epoch: None, ..job.token };
        let permit = permit_for(context, region, token, job.deadline)?;
        let value = Arc::new(import()?);
        self.mapped.write().insert(key, (permit, value.clone()));
        Ok(value)
    }

    /// Drops the mappings that the peer has withdrawn.
    pub fn maintain(&self, context: &dyn Context) {
        let Some(permits) = context.permits() else { return };
        // Unmapping is slow, so they are dropped after the lock is released.
        let _closed: Vec<_> =
            self.mapped.write().extract_if(|_, (permit, _)| !permits.is_open(*permit)).collect();
    }
}
