//! The table of [fence words](super::shared_word) that the two ends of a same-host connection
//! share.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use kvmesh_wire::RegionId;
use parking_lot::RwLock;

use super::shared_word::{CopyGuard, Permit, is_reusable};
use super::{Access, AccessRequest, Admission, FencingToken, Refusal, RegionTable};
use crate::Result;
use crate::sys::memfd::{Mapping, SharedMemory};
use crate::sys::peer_watch::PeerWatch;

/// The most permits on one connection.
const MAX_PERMITS: usize = 1 << 17;
const TABLE_BYTES: u64 = (MAX_PERMITS * size_of::<u64>()) as u64;

fn word(table: &Mapping, permit: Permit) -> &AtomicU64 {
    let word = (table.address() as *mut u64).wrapping_add(permit.index as usize % MAX_PERMITS);
    // SAFETY: the word is aligned, lies inside the table, and is only ever used atomically.
    unsafe { AtomicU64::from_ptr(word) }
}

/// The caller's side: its mapping of the table, and the permits that it has been granted.
pub(crate) struct PermitCache {
    table: Mapping,
    granted: RwLock<HashMap<(RegionId, FencingToken), Permit>>,
}

impl PermitCache {
    pub fn new(table: OwnedFd) -> Result<Self> {
        Ok(Self { table: Mapping::new(table.as_fd(), TABLE_BYTES)?, granted: RwLock::default() })
    }

    /// The cached permit if it is still open, or else a new one from `request`.
    pub fn get(
        &self,
        region: RegionId,
        token: FencingToken,
        request: impl FnOnce() -> Result<Permit>,
    ) -> Result<Permit> {
        let cached = self.granted.read().get(&(region, token)).copied();
        if let Some(permit) = cached.filter(|permit| self.is_open(*permit)) {
            return Ok(permit);
        }
        let permit = request()?;
        self.granted.write().insert((region, token), permit);
        Ok(permit)
    }

    pub fn is_open(&self, permit: Permit) -> bool {
        permit.is_open(word(&self.table, permit))
    }

    /// Counts one copy in, unless the peer has closed the permit.
    pub fn enter(&self, permit: Permit) -> Option<CopyGuard<'_>> {
        permit.enter(word(&self.table, permit))
    }

    /// Forgets the permits that have been closed.
    pub fn maintain(&self) {
        self.granted.write().retain(|_, permit| self.is_open(*permit));
    }
}

struct SharedTable {
    memory: SharedMemory,
    caller: PeerWatch,
}

struct Grant {
    table: Arc<SharedTable>,
    permit: Permit,
}

impl Grant {
    fn word(&self) -> &AtomicU64 {
        word(&self.table.memory.mapping, self.permit)
    }
}

impl Access for Grant {
    /// A caller that died in mid-copy never counts itself out, but cannot write either.
    fn abort(&self) -> bool {
        self.permit.close(self.word()) || self.table.caller.has_ended()
    }
}

/// The listener's side: it owns the table, and grants permits.
pub(crate) struct PermitIssuer {
    table: Arc<SharedTable>,
    /// By word index.
    grants: Vec<(Arc<Grant>, Admission)>,
}

impl PermitIssuer {
    pub fn new(caller: PeerWatch) -> Result<Self> {
        let memory = SharedMemory::sparse("kvmesh-fence", TABLE_BYTES)?;
        Ok(Self { table: Arc::new(SharedTable { memory, caller }), grants: Vec::new() })
    }

    /// The table's descriptor, to send to the caller.
    pub fn share(&self) -> Result<OwnedFd> {
        self.table.memory.share()
    }

    pub fn grant(
        &mut self,
        regions: &Arc<RegionTable>,
        request: AccessRequest,
    ) -> Result<Permit, Refusal> {
        let reused = self.grants.iter().position(|(grant, _)| is_reusable(grant.word()));
        let index = reused.unwrap_or(self.grants.len());
        if index == MAX_PERMITS {
            let text = format!("a connection has at most {MAX_PERMITS} regions and epochs in use");
            return Err(Refusal::Exhausted(text));
        }
        let generation = reused.map_or(0, |at| self.grants[at].0.permit.generation).wrapping_add(1);
        let permit = Permit { index: index as u32, generation };
        let grant = Arc::new(Grant { table: self.table.clone(), permit });
        // Open it before admission: a fence may close it right after, and must not be overwritten.
        permit.open(grant.word());
        let admission = regions.admit(request, grant.clone()).inspect_err(|_| {
            grant.abort();
        })?;
        match reused {
            Some(index) => self.grants[index] = (grant, admission),
            None => self.grants.push((grant, admission)),
        }
        Ok(permit)
    }
}

impl Drop for PermitIssuer {
    fn drop(&mut self) {
        for (grant, admission) in self.grants.drain(..) {
            if !grant.abort() {
                admission.abandon();
            }
        }
    }
}
