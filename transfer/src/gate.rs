//! Fencing for memory that a peer on this host has mapped.
//!
//! A mapping cannot be taken back, so both ends of a link share a table of words, one for each
//! region and ticket in use. A caller counts itself into a word before it copies and out after.
//! The listener closes the word, and knows that nothing more can land once the count is zero or
//! the caller is dead. Both are atomic changes to the same word, so a copy either sees the closure
//! or is seen by it, and a caller that is paused between copies holds nothing up.
//!
//! ```text
//! | generation: 32 bits | open: 1 bit | copies in flight: 31 bits |
//! ```

use std::collections::HashMap;
use std::hash::Hash;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use kvmesh_wire::RegionId;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use crate::keeper::{Access, Admission, Claim, Keeper, Ticket};
use crate::link::Link;
use crate::memory::{Mapping, SharedMemory};
use crate::message::{Refusal, Request};
use crate::patience::Patience;
use crate::seam::Job;
use crate::stream::Watch;
use crate::{Error, ErrorKind, Result};

/// The most permits on one link.
const MAX_PERMITS: usize = 1 << 17;
const TABLE_BYTES: u64 = (MAX_PERMITS * size_of::<u64>()) as u64;

const OPEN: u64 = 1 << 31;
const COPIES: u64 = OPEN - 1;

/// The right to copy under one word of the table, for as long as it keeps this generation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Permit {
    index: u32,
    generation: u32,
}

impl Permit {
    fn word(self, table: &Mapping) -> &AtomicU64 {
        let word = (table.address() as *mut u64).wrapping_add(self.index as usize % MAX_PERMITS);
        // SAFETY: the word is aligned, lies inside the table, and is only ever used atomically.
        unsafe { AtomicU64::from_ptr(word) }
    }

    /// Its word with no copy in flight.
    fn idle(self) -> u64 {
        u64::from(self.generation) << 32 | OPEN
    }

    fn is_open_in(self, word: u64) -> bool {
        word & !COPIES == self.idle()
    }
}

/// The caller's side.
pub(crate) struct Gate {
    table: Mapping,
    permits: RwLock<HashMap<(RegionId, Ticket), Permit>>,
}

impl Gate {
    pub fn open(file: OwnedFd) -> Result<Self> {
        Ok(Self { table: Mapping::new(file.as_fd(), TABLE_BYTES)?, permits: RwLock::default() })
    }

    pub fn is_open(&self, permit: Permit) -> bool {
        permit.is_open_in(permit.word(&self.table).load(SeqCst))
    }

    /// Forgets the permits that have been closed.
    pub fn tend(&self) {
        self.permits.write().retain(|_, permit| self.is_open(*permit));
    }

    fn pass<'a>(&'a self, permit: Permit, patience: &'a Patience) -> Option<Pass<'a>> {
        let count_in = |word| permit.is_open_in(word).then(|| word + 1);
        permit.word(&self.table).fetch_update(SeqCst, SeqCst, count_in).ok()?;
        Some(Pass { gate: self, permit, patience })
    }
}

/// One copy in flight. The peer's fences wait for it, so nothing is awaited while it is held
/// except the copy itself.
pub(crate) struct Pass<'a> {
    gate: &'a Gate,
    permit: Permit,
    patience: &'a Patience<'a>,
}

impl Pass<'_> {
    /// Fails if the peer or the caller wants the copy to stop. To be called between its parts.
    pub fn proceed(&self) -> Result<()> {
        self.check().and_then(|()| self.patience.check())
    }

    fn check(&self) -> Result<()> {
        let closed = || Error::new(ErrorKind::Stale, "it withdrew the memory in mid-transfer");
        self.gate.is_open(self.permit).then_some(()).ok_or_else(closed)
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.permit.word(&self.gate.table).fetch_sub(1, SeqCst);
    }
}

impl Link {
    /// Runs `copy` where the peer's fences can see it. This costs a round trip only the first time.
    pub fn through_gate(&self, job: &Job, copy: impl FnOnce(&Pass) -> Result<()>) -> Result<()> {
        let (region, ticket, patience) = (job.region.id, job.ticket, job.patience);
        let pass = self.enter(region, ticket, patience)?;
        let outcome = copy(&pass).and_then(|()| pass.check());
        drop(pass);
        outcome.map_err(|error| match error.kind() {
            ErrorKind::Stale => self.explain(error, region, ticket, patience),
            _ => error,
        })
    }

    fn enter<'a>(
        &'a self,
        region: RegionId,
        ticket: Ticket,
        patience: &'a Patience,
    ) -> Result<Pass<'a>> {
        let gate = self.gate.as_ref().ok_or_else(|| Error::declined("it is on another host"))?;
        let mut permit = gate.permits.read().get(&(region, ticket)).copied();
        loop {
            if let Some(pass) = permit.and_then(|permit| gate.pass(permit, patience)) {
                return Ok(pass);
            }
            let granted = self.request(&Request::Permit(region, ticket), patience)?;
            gate.permits.write().insert((region, ticket), granted);
            permit = Some(granted);
        }
    }
}

/// A mapping, and the permit whose closure ends it.
type Import<V> = (Permit, Arc<V>);

/// A link's mappings of the peer's regions, each kept until the peer withdraws it.
pub(crate) struct Imports<K, V> {
    mapped: RwLock<HashMap<K, Import<V>>>,
    importing: Mutex<()>,
}

impl<K: Copy + Eq + Hash, V> Imports<K, V> {
    pub fn new() -> Self {
        Self { mapped: RwLock::default(), importing: Mutex::new(()) }
    }

    /// The mapping of the job's region under `key`, made by `import` if there is none.
    pub fn get(
        &self,
        link: &Link,
        key: K,
        job: &Job,
        import: impl FnOnce() -> Result<V>,
    ) -> Result<Arc<V>> {
        let known = || self.mapped.read().get(&key).map(|(_, value)| value.clone());
        if let Some(value) = known() {
            return Ok(value);
        }
        let _alone = job.patience.lock(&self.importing)?;
        if let Some(value) = known() {
            return Ok(value);
        }
        // A dead mapping may stand where the new one has to go.
        self.tend(link);
        // This permit has no epoch, so that the mapping outlives fences.
        let ticket = Ticket { epoch: None, ..job.ticket };
        let permit = link.enter(job.region.id, ticket, job.patience)?.permit;
        let value = Arc::new(import()?);
        self.mapped.write().insert(key, (permit, value.clone()));
        Ok(value)
    }

    /// Drops the mappings that the peer has withdrawn.
    pub fn tend(&self, link: &Link) {
        let Some(gate) = &link.gate else { return };

        // Unmapping is slow, so they outlive the lock.
        let _dead: Vec<_> =
            self.mapped.write().extract_if(|_, (permit, _)| !gate.is_open(*permit)).collect();
    }
}

struct Table {
    memory: SharedMemory,
    caller: Watch,
}

struct Slot {
    table: Arc<Table>,
    permit: Permit,
}

impl Slot {
    fn is_spent(&self) -> bool {
        self.permit.word(&self.table.memory.mapping).load(SeqCst) & (OPEN | COPIES) == 0
    }
}

impl Access for Slot {
    fn cut(&self) -> bool {
        let close = |word: u64| (word >> 32 == self.permit.idle() >> 32).then_some(word & !OPEN);
        match self.permit.word(&self.table.memory.mapping).fetch_update(SeqCst, SeqCst, close) {
            Ok(word) => word & COPIES == 0 || self.table.caller.has_ended(),
            // A word gets its next generation only once it is spent.
            Err(_) => true,
        }
    }
}

/// The listener's side.
pub(crate) struct Gatehouse {
    table: Arc<Table>,
    slots: Vec<(Arc<Slot>, Admission)>,
}

impl Gatehouse {
    pub fn new(caller: Watch) -> Result<Self> {
        let memory = SharedMemory::sparse("kvmesh-gate", TABLE_BYTES)?;
        Ok(Self { table: Arc::new(Table { memory, caller }), slots: Vec::new() })
    }

    pub fn share(&self) -> Result<OwnedFd> {
        self.table.memory.share()
    }

    pub fn grant(&mut self, keeper: &Arc<Keeper>, claim: Claim) -> Result<Permit, Refusal> {
        let spent = self.slots.iter().position(|(slot, _)| slot.is_spent());
        let index = spent.unwrap_or(self.slots.len());
        if index == MAX_PERMITS {
            let text = format!("a link has at most {MAX_PERMITS} regions and epochs in use");
            return Err(Refusal::Exhausted(text));
        }
        let generation = spent.map_or(0, |at| self.slots[at].0.permit.generation).wrapping_add(1);
        let permit = Permit { index: index as u32, generation };
        let slot = Arc::new(Slot { table: self.table.clone(), permit });
        // Opened before admission, since a cut may follow that at once.
        permit.word(&self.table.memory.mapping).store(permit.idle(), SeqCst);
        let admission = keeper.admit(claim, slot.clone()).inspect_err(|_| {
            slot.cut();
        })?;
        match spent {
            Some(index) => self.slots[index] = (slot, admission),
            None => self.slots.push((slot, admission)),
        }
        Ok(permit)
    }
}

impl Drop for Gatehouse {
    fn drop(&mut self) {
        for (slot, admission) in self.slots.drain(..) {
            if !slot.cut() {
                admission.abandon();
            }
        }
    }
}
