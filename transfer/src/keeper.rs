//! An engine's regions, and who may touch them.
//!
//! Whatever can reach a region from outside is an [`Access`], admitted here. Admission and refusal
//! share one lock, so an access either sees a fence or is seen by it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use kvmesh_wire::{Epoch, Incarnation, RegionId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::message::Refusal;
use crate::region::Entry;
use crate::{Error, ErrorKind, RegionInfo, Result};

/// The most regions that one engine holds.
const MAX_REGIONS: usize = 32_768;

/// What a caller shows with each request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Ticket {
    /// Set on writes that can be fenced.
    pub epoch: Option<Epoch>,
    /// Proves that the request was made after the caller learned of its latest revocation.
    pub pardon: u64,
}

/// What an [`Access`] is for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub caller: Incarnation,
    /// `None` for an access that outlives regions, whose driver then acts on `retire`.
    pub region: Option<RegionId>,
    pub ticket: Ticket,
}

/// Something through which bytes may reach or leave regions: a stream, a mapping, a queue pair.
pub(crate) trait Access: Send + Sync {
    /// Starts to shut it, and says whether nothing can pass any more. It is repeated until it says
    /// so or its [`Admission`] is dropped. It runs under the keeper's lock and must not wait.
    fn cut(&self) -> bool;
}

struct Holder {
    claim: Claim,
    access: Arc<dyn Access>,
    /// Keeps memory that the engine owns from being reused under the access.
    _entry: Option<Arc<Entry>>,
    cutting: bool,
    /// It was still in use when its region was retired.
    outlived_region: bool,
}

#[derive(Default)]
struct State {
    regions: HashMap<RegionId, Arc<Entry>>,
    /// Where each region starts and ends.
    bounds: BTreeMap<u64, u64>,
    fenced: HashSet<Epoch>,
    pardons: HashMap<Incarnation, u64>,
    holders: HashMap<u64, Holder>,
    /// Ended holders that may be the last owners of retired memory, which is slow to free.
    spent: Vec<Holder>,
    admitted: u64,
    closed: bool,
}

impl State {
    fn judge(&self, claim: &Claim) -> Result<Option<Arc<Entry>>, Refusal> {
        if self.closed {
            return Err(Refusal::Closed);
        }
        if claim.ticket.epoch.is_some_and(|epoch| self.fenced.contains(&epoch)) {
            return Err(Refusal::Fenced);
        }
        match self.pardons.get(&claim.caller) {
            Some(&pardon) if pardon != claim.ticket.pardon => Err(Refusal::Revoked { pardon }),
            _ => claim.region.map(|id| self.entry(id)).transpose(),
        }
    }

    fn entry(&self, id: RegionId) -> Result<Arc<Entry>, Refusal> {
        self.regions.get(&id).cloned().ok_or(Refusal::Gone)
    }
}

#[derive(Default)]
pub(crate) struct Keeper(Mutex<State>);

impl Keeper {
    pub fn insert(&self, entry: Arc<Entry>) -> Result<()> {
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

    pub fn entry(&self, id: RegionId) -> Result<Arc<Entry>, Refusal> {
        self.0.lock().entry(id)
    }

    /// The regions, by address.
    pub fn list(&self) -> Vec<RegionInfo> {
        let mut all: Vec<_> = self.0.lock().regions.values().map(|entry| entry.info).collect();
        all.sort_unstable_by_key(|region| region.address);
        all
    }

    /// Whether `claim` would be admitted now.
    pub fn check(&self, claim: &Claim) -> Result<(), Refusal> {
        self.0.lock().judge(claim).map(drop)
    }

    /// Lets `access` in, until it is cut or the admission is dropped.
    pub fn admit(self: &Arc<Self>, claim: Claim, access: Arc<dyn Access>) -> Admitted {
        let mut state = self.0.lock();
        let _entry = state.judge(&claim)?;
        state.admitted += 1;
        let number = state.admitted;
        state.holders.insert(
            number,
            Holder { claim, access, _entry, cutting: false, outlived_region: false },
        );
        Ok(Admission { keeper: self.clone(), number: Some(number) })
    }

    /// Refuses `epoch` for good. True once none of its accesses is left.
    pub fn fence(&self, epoch: Epoch) -> bool {
        self.0.lock().fenced.insert(epoch);
        self.cut(|holder| holder.claim.ticket.epoch == Some(epoch))
    }

    /// Refuses all that `caller` has begun so far. Follow with [`Self::cut_revoked`].
    pub fn revoke(&self, caller: Incarnation) {
        self.0.lock().pardons.insert(caller, fastrand::u64(1..));
    }

    /// True once no access from before the latest revocation of `caller` is left.
    pub fn cut_revoked(&self, caller: Incarnation) -> bool {
        let pardon = self.0.lock().pardons.get(&caller).copied();
        self.cut(|Holder { claim, .. }| {
            claim.caller == caller && Some(claim.ticket.pardon) != pardon
        })
    }

    /// Takes a region out of the table. True once none of its accesses is left.
    pub fn retire(&self, region: &RegionInfo) -> bool {
        let mut state = self.0.lock();
        if state.regions.remove(&region.id).is_some() {
            state.bounds.remove(&region.address);
        }
        drop(state);
        let uses = |holder: &Holder| holder.claim.region == Some(region.id);
        let ended = self.cut(uses);
        let mut state = self.0.lock();
        state.holders.values_mut().filter(|it| uses(it)).for_each(|it| it.outlived_region = true);
        ended
    }

    /// Refuses everything from now on, and starts to cut what is there.
    pub fn close(&self) {
        self.0.lock().closed = true;
        self.cut(|_| true);
    }

    /// Finishes the cuts that nobody is polling.
    pub fn sweep(&self) {
        self.cut(|holder| holder.cutting);
        let _spent = std::mem::take(&mut self.0.lock().spent);
    }

    fn cut(&self, chosen: impl Fn(&Holder) -> bool) -> bool {
        let mut all_ended = true;
        let mut state = self.0.lock();
        let ended = state.holders.extract_if(|_, holder| {
            chosen(holder) && {
                holder.cutting = true;
                let ended = holder.access.cut();
                all_ended &= ended;
                ended
            }
        });
        let ended: Vec<_> = ended.map(|(_, holder)| holder).collect();
        // A fence must not be the call that frees a segment, so the next sweep does that.
        let (spent, _light): (Vec<_>, Vec<_>) =
            ended.into_iter().partition(|holder| holder.outlived_region);
        state.spent.extend(spent);
        drop(state);
        all_ended
    }
}

pub(crate) type Admitted = Result<Admission, Refusal>;

/// An access's place with the keeper. Dropping it declares that nothing can pass any more.
pub(crate) struct Admission {
    keeper: Arc<Keeper>,
    number: Option<u64>,
}

impl Admission {
    /// Leaves an access that may still be in use to the keeper, which cuts it until it has ended.
    pub fn abandon(mut self) {
        let mut state = self.keeper.0.lock();
        if let Some(holder) = self.number.take().and_then(|at| state.holders.get_mut(&at)) {
            holder.cutting = true;
        }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        let _holder = self.number.and_then(|number| self.keeper.0.lock().holders.remove(&number));
    }
}
