//! The truth that no process sees whole: the stores' memory, who may still write to it, and what
//! was acknowledged.

use std::collections::{BTreeMap, BTreeSet};

use kvmesh_protocol::wire::{Epoch, RegionId};
use kvmesh_protocol::{Extent, Extents, ReplicaId, StoreId};

/// The unit in which memory is modelled.
pub const CELL_BYTES: u64 = 64;

/// What a run of a hundred seeds must have seen, or it proved little.
pub const EXPECTED_EVENTS: [&str; 16] = [
    "acknowledged puts",
    "checked gets",
    "crashes that dropped writes",
    "deposed leaders",
    "fenced writes",
    "gets of evicted keys",
    "lost messages",
    "lost stores",
    "members added",
    "members removed",
    "refused confirms",
    "reloads",
    "repairs",
    "snapshots received",
    "snapshots saved",
    "wiped masters",
];

pub type Tally = BTreeMap<&'static str, u64>;

/// What one put stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Value {
    pub key: u64,
    pub version: u64,
    pub cells: u64,
}

/// A piece of memory: the value that it is part of, and which part.
pub type Cell = (Value, u64);

/// The bytes of one new replica, and the licence to write them.
#[derive(Clone, Debug)]
pub struct Write {
    pub replica: ReplicaId,
    /// None for a store's own copy.
    pub epoch: Option<Epoch>,
    pub region: RegionId,
    pub extents: Extents,
    pub cells: Vec<Cell>,
}

/// One membership of a store.
#[derive(Default)]
pub struct Region {
    pub cells: Vec<Cell>,
    pub fenced: BTreeSet<Epoch>,
}

/// What is acknowledged of a key that has one writer.
#[derive(Clone, Default, PartialEq)]
pub struct Promise {
    /// No version before this may be read any more.
    pub oldest: u64,
    /// The key is pinned, and must be readable while any of these stores is a member.
    pub kept_by: Vec<StoreId>,
}

#[derive(Default)]
pub struct Ledger {
    pub regions: BTreeMap<RegionId, Region>,
    /// Granted writes whose writers have not said that they are done.
    licences: Vec<Write>,
    pub promises: BTreeMap<u64, Promise>,
    /// By index and term of the last entry applied.
    pub digests: BTreeMap<(u64, u64), u64>,
    serial: u64,
    pub tally: Tally,
    pub busy_tasks: usize,
    /// What is wrong if time runs out now.
    pub waiting_for: &'static str,
    pub broken: Option<String>,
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

impl Ledger {
    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    pub fn broken(&mut self, promise: String) {
        self.broken.get_or_insert(promise);
    }

    /// A number that was never given before.
    pub fn mint(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Notes that a writer has been told where to write, and checks that it is alone there.
    pub fn license(&mut self, write: &Write) {
        let regions = &self.regions;
        self.licences.retain(|it| can_land(regions, it) && it.replica != write.replica);
        if !can_land(regions, write) {
            return;
        }
        let shares = |other: &&Write| {
            other.region == write.region
                && places(&other.extents).any(|place| places(&write.extents).any(|it| it == place))
        };
        if let Some(other) = self.licences.iter().find(shares).map(|other| other.replica) {
            self.broken(format!("the writers of {other} and {} share a byte", write.replica));
        }
        self.licences.push(write.clone());
    }

    pub fn renounce(&mut self, write: &Write) {
        self.licences.retain(|it| it.replica != write.replica);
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
