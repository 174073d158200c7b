//! An engine's regions, and the accesses to them that are in progress.
//!
//! Anything through which a peer can reach a region is an [`Access`], and must be admitted here.
//! Admission and fencing take the same lock, so an access is either refused by a fence or aborted
//! by it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use kvmesh_wire::{Epoch, Incarnation, RegionId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{KeptMemory, Refusal};
use crate::sys::memfd::SharedMemory;
use crate::{Error, ErrorKind, RegionInfo, Result, gpu};

/// The most regions that one engine holds.
const MAX_REGIONS: usize = 32_768;

/// Who owns a region's memory.
pub(crate) enum Backing {
    Host(SharedMemory),
    Kept(KeptMemory),
    Gpu { _memory: gpu::Buffer },
    Borrowed,
}

impl Backing {
    /// The file that has the region's bytes from its start, if there is one.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Host(memory) => Some(memory.as_fd()),
            Self::Kept(memory) => Some(memory.as_fd()),
            Self::Gpu { .. } | Self::Borrowed => None,
        }
    }
}

/// A region in its engine's table. Memory that the engine owns lives as long as this does.
pub(crate) struct RegionEntry {
    pub info: RegionInfo,
    pub backing: Backing,
}

/// Sent with every request, so that the listener can refuse a writer that it has fenced or revoked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct FencingToken {
    /// Set on writes that can be fenced.
    pub epoch: Option<Epoch>,
    /// The nonce of the latest revocation that the caller has acknowledged, or 0. It proves that
    /// the request was made after the caller learned of that revocation.
    pub revocation_nonce: u64,
}

/// Who wants to access which region, and under which token.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AccessRequest {
    pub caller: Incarnation,
    /// `None` for an access that spans regions, such as a queue pair. Its driver must then block a
    /// retired region itself.
    pub region: Option<RegionId>,
    pub token: FencingToken,
}

/// A way for bytes to reach or leave regions: a TCP stream, a permit to use a mapping, or a queue
/// pair.
pub(crate) trait Access: Send + Sync {
    /// Starts to shut the access down, and returns true once no more bytes can pass. It is called
    /// repeatedly until then, or until its [`Admission`] is dropped. It runs under the table's
    /// lock, so it must not wait for the peer.
    fn abort(&self) -> bool;
}

struct ActiveAccess {
    request: AccessRequest,
    access: Arc<dyn Access>,
    /// Keeps memory that the engine owns from being reused under the access.
    _entry: Option<Arc<RegionEntry>>,
    aborting: bool,
    /// It was still in use when its region was retired.
    outlived_region: bool,
}

#[derive(Default)]
struct State {
    regions: HashMap<RegionId, Arc<RegionEntry>>,
    /// Where each region starts and ends.
    bounds: BTreeMap<u64, u64>,
    fenced: HashSet<Epoch>,
    /// The nonce of each revoked caller's latest revocation.
    revocation_nonces: HashMap<Incarnation, u64>,
    active: HashMap<u64, ActiveAccess>,
    /// Ended accesses that may hold the last reference to retired memory, which is slow to free.
    to_free: Vec<ActiveAccess>,
    admitted: u64,
    closed: bool,
}

impl State {
    fn authorize(&self, request: &AccessRequest) -> Result<Option<Arc<RegionEntry>>, Refusal> {
        if self.closed {
            return Err(Refusal::Closed);
        }
        if request.token.epoch.is_some_and(|epoch| self.fenced.contains(&epoch)) {
            return Err(Refusal::Fenced);
        }
        match self.revocation_nonces.get(&request.caller) {
            Some(&revocation_nonce) if revocation_nonce != request.token.revocation_nonce => {
                Err(Refusal::Revoked { revocation_nonce })
            }
            _ => request.region.map(|id| self.entry(id)).transpose(),
        }
    }

    fn entry(&self, id: RegionId) -> Result<Arc<RegionEntry>, Refusal> {
        self.regions.get(&id).cloned().ok_or(Refusal::Gone)
    }
}

#[derive(Default)]
pub(crate) struct RegionTable(Mutex<State>);

impl RegionTable {
    pub fn insert(&self, entry: Arc<RegionEntry>) -> Result<()> {
        let (start, end) = (entry.info.address, entry.info.address + entry.info.length);
        let mut state = self.0.lock();
        if state.regions.len() >= MAX_REGIONS {
            let cause = format!("the limit is {MAX_REGIONS}; register fewer, larger ranges");
            return Err(Error::exhausted("add a region", cause));
        }
        if let Some((other, _)) = state.bounds.range(..end).next_back().filter(|b| *b.1 > start) {
            return Err(Error::new(
                ErrorKind::Overlap,
                format_args!(
                    "the memory at {start:#x} overlaps the region at {other:#x}; drop that one first"
                ),
            ));
        }
        state.bounds.insert(start, end);
        state.regions.insert(entry.info.id, entry);
        Ok(())
    }

    pub fn entry(&self, id: RegionId) -> Result<Arc<RegionEntry>, Refusal> {
        self.0.lock().entry(id)
    }

    /// The regions, by address.
    pub fn list(&self) -> Vec<RegionInfo> {
        let mut all: Vec<_> = self.0.lock().regions.values().map(|entry| entry.info).collect();
        all.sort_unstable_by_key(|region| region.address);
        all
    }

    /// Whether `request` would be admitted now.
    pub fn check(&self, request: &AccessRequest) -> Result<(), Refusal> {
        self.0.lock().authorize(request).map(drop)
    }

    /// Tracks `access` until it has been aborted or the result is dropped.
    pub fn admit(
        self: &Arc<Self>,
        request: AccessRequest,
        access: Arc<dyn Access>,
    ) -> Result<Admission, Refusal> {
        let mut state = self.0.lock();
        let _entry = state.authorize(&request)?;
        state.admitted += 1;
        let number = state.admitted;
        state.active.insert(
            number,
            ActiveAccess { request, access, _entry, aborting: false, outlived_region: false },
        );
        Ok(Admission { table: self.clone(), number: Some(number) })
    }

    /// Refuses `epoch` permanently. Returns true once all its accesses have ended.
    pub fn fence(&self, epoch: Epoch) -> bool {
        self.0.lock().fenced.insert(epoch);
        self.abort(|it| it.request.token.epoch == Some(epoch))
    }

    /// Refuses `caller`'s requests until they carry a new nonce. Follow with
    /// [`Self::abort_revoked`].
    pub fn revoke(&self, caller: Incarnation) {
        self.0.lock().revocation_nonces.insert(caller, fastrand::u64(1..));
    }

    /// Aborts the accesses from before `caller`'s latest revocation. Returns true once all have
    /// ended.
    pub fn abort_revoked(&self, caller: Incarnation) -> bool {
        let revocation_nonce = self.0.lock().revocation_nonces.get(&caller).copied();
        self.abort(|ActiveAccess { request, .. }| {
            request.caller == caller && Some(request.token.revocation_nonce) != revocation_nonce
        })
    }

    /// Removes a region and aborts its accesses. Returns true once all have ended.
    pub fn retire(&self, region: &RegionInfo) -> bool {
        let mut state = self.0.lock();
        if state.regions.remove(&region.id).is_some() {
            state.bounds.remove(&region.address);
        }
        drop(state);
        let uses = |it: &ActiveAccess| it.request.region == Some(region.id);
        let ended = self.abort(uses);
        let mut state = self.0.lock();
        state.active.values_mut().filter(|it| uses(it)).for_each(|it| it.outlived_region = true);
        ended
    }

    /// Refuses all further requests, and starts to abort every access.
    pub fn close(&self) {
        self.0.lock().closed = true;
        self.abort(|_| true);
    }

    /// Retries the aborts that nobody is polling, and frees retired memory.
    pub fn maintain(&self) {
        self.abort(|it| it.aborting);
        let _to_free = std::mem::take(&mut self.0.lock().to_free);
    }

    fn abort(&self, chosen: impl Fn(&ActiveAccess) -> bool) -> bool {
        let mut all_ended = true;
        let mut state = self.0.lock();
        let ended = state.active.extract_if(|_, it| {
            chosen(it) && {
                it.aborting = true;
                let ended = it.access.abort();
                all_ended &= ended;
                ended
            }
        });
        let ended: Vec<_> = ended.map(|(_, it)| it).collect();
        // A fence must not be the call that frees a segment, which is slow, so `maintain` does
        // that.
        let (to_free, _cheap): (Vec<_>, Vec<_>) =
            ended.into_iter().partition(|it| it.outlived_region);
        state.to_free.extend(to_free);
        drop(state);
        all_ended
    }
}

/// Keeps an access listed in the table. Drop it only when no more bytes can pass.
pub(crate) struct Admission {
    table: Arc<RegionTable>,
    number: Option<u64>,
}

impl Admission {
    /// Leaves an access that may still be in use to the table, which aborts it until it has ended.
    pub fn abandon(mut self) {
        let mut state = self.table.0.lock();
        if let Some(it) = self.number.take().and_then(|at| state.active.get_mut(&at)) {
            it.aborting = true;
        }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        let _it = self.number.and_then(|number| self.table.0.lock().active.remove(&number));
    }
}
