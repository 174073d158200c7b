//! The test oracle: the stores' memory, who may still write to it, and what was acknowledged.

use std::collections::{BTreeMap, BTreeSet};

use kvmesh_protocol::wire::{Epoch, RegionId};
use kvmesh_protocol::{Extent, Extents, ReplicaId, Route, StoreId};

/// The unit in which memory is modelled.
pub const CELL_BYTES: u64 = 64;

/// What a run of a hundred seeds must have seen, or it proved little.
pub const EXPECTED_EVENTS: &[&str] = &[
    "acknowledged puts",
    "calls that had all they needed",
    "cancelled calls",
    "checked gets",
    "crashes that dropped writes",
    "cuts between stores",
    "cuts from one master",
    "cuts from stores",
    "deposed leaders",
    "fenced writes",
    "gets of evicted keys",
    "hot replicas",
    "hot replicas left to cool",
    "lost messages",
    "lost stores",
    "members added",
    "members removed",
    "old releases refused as members",
    "old releases that refused their data",
    "refused confirms",
    "reloads",
    "repairs",
    "returns",
    "returns with pinned keys",
    "rollbacks",
    "slow links",
    "slow stores",
    "snapshots received",
    "snapshots saved",
    "stores that asked to return after silence",
    "upgrades",
    "version raises",
    "wiped masters",
    "writes in flight across a restart",
];

pub type EventCounts = BTreeMap<&'static str, u64>;

/// What one put stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Value {
    pub key: u64,
    pub version: u64,
    pub cells: u64,
}

/// A piece of memory: the value that it is part of, and which part.
pub type Cell = (Value, u64);

/// A write of one new replica.
#[derive(Clone, Debug)]
pub struct Write {
    pub replica: ReplicaId,
    /// None for a store's own copy.
    pub epoch: Option<Epoch>,
    pub region: RegionId,
    pub extents: Extents,
    pub cells: Vec<Cell>,
}

/// A store's memory, as one run of the store has it.
#[derive(Default)]
pub struct Region {
    pub cells: Vec<Cell>,
    pub fenced: BTreeSet<Epoch>,
    /// The writes that were in mid-copy at the last restart. They still have the memory mapped.
    pub inherited: BTreeSet<ReplicaId>,
    /// A planted bug: fences miss those writes.
    pub forgets_writers: bool,
}

/// What is acknowledged of a key that has one writer.
#[derive(Clone, Default, PartialEq)]
pub struct Acknowledged {
    /// No version before this may be read any more.
    pub oldest: u64,
    /// The key is pinned, and must be readable while any of these stores is up.
    pub kept_by: Vec<Route>,
    pub is_replicated: bool,
}

#[derive(Default)]
pub struct Oracle {
    pub regions: BTreeMap<RegionId, Region>,
    /// Granted writes whose writers have not said that they are done.
    open_writes: Vec<Write>,
    pub acknowledged: BTreeMap<u64, Acknowledged>,
    /// By index and term of the last entry applied.
    pub digests: BTreeMap<(u64, u64), u64>,
    serial: u64,
    pub counts: EventCounts,
    pub busy_tasks: usize,
    /// What is wrong if time runs out now.
    pub waiting_for: &'static str,
    pub violation: Option<String>,
    pub is_finished: bool,
}

fn places(extents: &[Extent]) -> impl Iterator<Item = usize> {
    let cells = |it: &Extent| it.offset / CELL_BYTES..(it.offset + it.length).div_ceil(CELL_BYTES);
    extents.iter().flat_map(cells).map(|place| place as usize)
}

impl Value {
    pub fn bytes(self) -> Vec<Cell> {
        (0..self.cells).map(|part| (self, part)).collect()
    }
}

impl Oracle {
    pub fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    pub fn fail(&mut self, violation: String) {
        self.violation.get_or_insert(violation);
    }

    /// A number that was never given before.
    pub fn mint(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Notes that a writer has been told where to write, and checks that it is alone there.
    pub fn begin_write(&mut self, write: &Write) {
        let regions = &self.regions;
        self.open_writes
            .retain(|it| lands_in(regions, it).is_some() && it.replica != write.replica);
        let Some(region) = lands_in(regions, write) else { return };
        let shares = |other: &&Write| {
            lands_in(regions, other) == Some(region)
                && places(&other.extents).any(|place| places(&write.extents).any(|it| it == place))
        };
        if let Some(other) = self.open_writes.iter().find(shares).map(|other| other.replica) {
            self.fail(format!("the writers of {other} and {} share a byte", write.replica));
        }
        self.open_writes.push(write.clone());
    }

    pub fn end_write(&mut self, write: &Write) {
        self.open_writes.retain(|it| it.replica != write.replica);
    }

    /// Writes, unless the store refuses or is gone.
    pub fn land(&mut self, write: &Write) -> bool {
        let Some(region) = lands_in(&self.regions, write) else {
            self.count("fenced writes");
            return false;
        };
        let memory = &mut self.regions.get_mut(&region).unwrap().cells;
        places(&write.extents).zip(&write.cells).for_each(|(place, cell)| memory[place] = *cell);
        true
    }

    /// Hands a store's memory to its next run, which knows none of its fences. Returns the new
    /// region. The old one admits nobody any more.
    pub fn restart(&mut self, old: RegionId, forgets_writers: bool) -> RegionId {
        let open = self.open_writes.iter().filter(|it| lands_in(&self.regions, it) == Some(old));
        let inherited: BTreeSet<_> = open.map(|write| write.replica).collect();
        if !inherited.is_empty() {
            self.count("writes in flight across a restart");
        }
        let (cells, new) = (self.regions.remove(&old).unwrap().cells, RegionId(self.mint()));
        let fenced = BTreeSet::new();
        self.regions.insert(new, Region { cells, fenced, inherited, forgets_writers });
        let routes = self.acknowledged.values_mut().flat_map(|acked| &mut acked.kept_by);
        routes.filter(|route| route.region == old).for_each(|route| route.region = new);
        new
    }

    /// A store has returned under a new id, and must serve the pinned keys that only it had. Repair
    /// may have moved its replicas of the others.
    pub fn note_return(&mut self, region: RegionId, store: StoreId) {
        let mut has_pinned_keys = false;
        for Acknowledged { kept_by, is_replicated, .. } in self.acknowledged.values_mut() {
            kept_by.retain(|route| route.region != region || !*is_replicated);
            for route in kept_by.iter_mut().filter(|route| route.region == region) {
                (route.store, has_pinned_keys) = (store, true);
            }
        }
        self.count(if has_pinned_keys { "returns with pinned keys" } else { "returns" });
    }

    pub fn read(&self, region: RegionId, extents: &[Extent], size: u64) -> Option<Vec<Cell>> {
        let memory = &self.regions.get(&region)?.cells;
        Some(places(extents).take((size / CELL_BYTES) as usize).map(|at| memory[at]).collect())
    }
}

/// The region that has the write's memory now, unless it refuses the write or is gone.
fn lands_in(regions: &BTreeMap<RegionId, Region>, write: &Write) -> Option<RegionId> {
    let is_inherited = |region: &Region| region.inherited.contains(&write.replica);
    let (&id, region) = regions.iter().find(|(id, it)| **id == write.region || is_inherited(it))?;
    let is_fenced = write.epoch.is_some_and(|epoch| region.fenced.contains(&epoch));
    (!is_fenced || region.forgets_writers && is_inherited(region)).then_some(id)
}
