//! What the transports that map a peer's memory on this host have in common: fenced copies, and a
//! cache of mappings.

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::{Context, Job};
use crate::fence::{CopyGuard, FencingToken, KeptWord, Permit, PermitCache};
use crate::types::Deadline;
use crate::{Error, ErrorKind, Result};

/// Why a transport that maps memory has no channel.
pub(super) const ANOTHER_HOST: &str = "the peer is on another host, or in another network namespace with no KVMESH_SOCKET_DIR in \
     common";

type Guards<'a> = (CopyGuard<'a>, Option<CopyGuard<'a>>);

/// One job's permit to copy through a mapping.
///
/// The deadline is checked only while no [`CopyGuard`] is held by the checking thread. That check
/// can block, on Python's GIL for instance, and the peer's fences must not wait for it.
#[derive(Clone, Copy)]
pub(super) struct JobPermit<'a> {
    permits: &'a PermitCache,
    permit: Permit,
    /// Present if the memory outlives the peer, unlike its permits.
    kept: Option<KeptWord<'a>>,
    deadline: &'a Deadline<'a>,
}

impl<'a> JobPermit<'a> {
    /// Costs a round trip only the first time for each region and token.
    fn get(context: &'a dyn Context, job: &Job<'a>, token: FencingToken) -> Result<Self> {
        let permits = context.permits().ok_or_else(|| Error::declined(ANOTHER_HOST))?;
        let (region, deadline) = (job.region.id, job.deadline);
        let request = || context.request_permit(region, token, deadline);
        Ok(Self { permits, permit: permits.get(region, token, request)?, kept: None, deadline })
    }

    /// The same permit, whose copies are also counted in `kept`.
    pub fn counted_in(self, kept: Option<KeptWord<'a>>) -> Self {
        Self { kept, ..self }
    }

    /// Must be held around every access to the mapping's bytes.
    pub fn enter(&self) -> Result<Guards<'a>> {
        let guard = self.permits.enter(self.permit).ok_or_else(withdrawn)?;
        Ok((guard, self.kept.map(|word| word.enter().ok_or_else(withdrawn)).transpose()?))
    }

    /// [`Self::enter`] after checking the deadline, for each part of a long copy.
    pub fn enter_part(&self) -> Result<Guards<'a>> {
        self.deadline.check().and_then(|()| self.enter())
    }

    /// Guards a GPU copy. It must call the closure that it is given between its rounds, with
    /// nothing in flight, and stop if that fails.
    pub fn in_rounds(
        &self,
        copy: impl FnOnce(&dyn Fn() -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let guard = Cell::new(Some(self.enter()?));
        copy(&|| {
            guard.set(None);
            self.enter_part().map(|next| guard.set(Some(next)))
        })
    }
}

fn withdrawn() -> Error {
    Error::new(ErrorKind::Stale, "it withdrew the memory in mid-transfer")
}

/// Runs `copy` with a permit for the job. It succeeds only if the permit stayed open throughout.
pub(super) fn with_permit(
    context: &dyn Context,
    job: &Job,
    copy: impl FnOnce(&JobPermit) -> Result<()>,
) -> Result<()> {
    let held = JobPermit::get(context, job, job.token)?;
    let still_open = |()| held.permits.is_open(held.permit).then_some(()).ok_or_else(withdrawn);
    copy(&held).and_then(still_open).map_err(|error| match error.kind() {
        ErrorKind::Stale => context.explain(error, job.region.id, job.token, job.deadline),
        _ => error,
    })
}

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

    /// The mapping of the job's region under `key`, made by `import` if there is none.
    pub fn get(
        &self,
        context: &dyn Context,
        key: K,
        job: &Job,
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
        let permit =
            JobPermit::get(context, job, FencingToken { epoch: None, ..job.token })?.permit;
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
