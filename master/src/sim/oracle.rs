//! The test oracle: the stores' memory, who may still write to it, and what was acknowledged.

use std::collections::{BTreeMap, BTreeSet};

use kvmesh_protocol::wire::{Epoch, RegionId};
use kvmesh_protocol::{Extent, Extents, ReplicaId, Route};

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
    "lost messages",
    "lost stores",
    "members added",
    "members removed",
    "old releases refused as members",
    "old releases that refused their data",
    "refused confirms",
    "reloads",
    "repairs",
    "rollbacks",
    "slow links",
    "slow stores",
    "snapshots received",
    "snapshots saved",
    "upgrades",
    "version raises",
    "wiped masters",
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

/// A store's memory, from one join until it is lost.
#[derive(Default)]
pub struct Region {
    pub cells: Vec<Cell>,
    pub fenced: BTreeSet<Epoch>,
}

/// What is acknowledged of a key that has one writer.
#[derive(Clone, Default, PartialEq)]
pub struct Acknowledged {
    /// No version before this may be read any more.
    pub oldest: u64,
    /// The key is pinned, and must be readable while any of these stores is up.
    pub kept_by: Vec<Route>,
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
        self.open_writes.retain(|it| can_land(regions, it) && it.replica != write.replica);
        if !can_land(regions, write) {
            return;
        }
        let shares = |other: &&Write| {
            other.region == write.region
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
        if !can_land(&self.regions, write) {
            self.count("fenced writes");
            return false;
        }
        let memory = &mut self.regions.get_mut(&write.region).unwrap().cells;
        places(&write.extents).zip(&write.cells).for_each(|(place, cell)| memory[place] = *cell);
        true
    }

    pub fn read(&self, region: RegionId, extents: &[Extent], size: u64) -> Option<Vec<Cell>> {
        let memory = &self.regions.get(&region)?.cells;
        Some(places(extents).take((size / CELL_BYTES) as usize).map(|at| memory[at]).collect())
    }
}

fn can_land(regions: &BTreeMap<RegionId, Region>, write: &Write) -> bool {
    let region = regions.get(&write.region);
    region.is_some_and(|region| write.epoch.is_none_or(|epoch| !region.fenced.contains(&epoch)))
}
