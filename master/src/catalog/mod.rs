//! The replicated state, what is derived from it, and how records change both.
//!
//! Nothing here chooses anything. A record that does not fit the state is an error.

mod absences;
mod audit;
mod copies;
mod free_space;
mod namespaces;
mod object;
mod objects;
pub mod record;
pub mod snapshot;
mod stored;
mod stores;
mod usage;
mod writers;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hashbrown::HashSet;
use kvmesh_protocol::wire::ClusterId;
use kvmesh_protocol::{ReplicaId, StoreId};
use serde::{Deserialize, Serialize};

use self::absences::Absences;
use self::copies::Load;
pub use self::free_space::{FreeSpace, GRANULE_BYTES, footprint};
pub use self::namespaces::KeyHasher;
use self::namespaces::Namespaces;
pub use self::object::{Object, charge};
pub use self::objects::MAX_OBJECTS;
use self::objects::Objects;
use self::record::{CLUSTER_VERSION, MediumId, Record, UnixMs, WriterId};
pub use self::stored::{Mark, Standing};
pub use self::stores::{Departed, Disk, Segment, Store, disk_footprint};
use self::usage::Sign;
pub use self::usage::Usage;
use self::writers::Unannounced;
pub use self::writers::{Write, Writer};
use crate::eviction::{Evictor, Paged, Shelf, Slot};
use crate::state::StateError;

pub fn require(condition: bool, otherwise: &'static str) -> Result<(), StateError> {
    need(condition.then_some(()), otherwise)
}

fn need<T>(value: Option<T>, otherwise: &'static str) -> Result<T, StateError> {
    value.ok_or(StateError::Inconsistent(otherwise))
}

/// What the evictor calls a medium.
pub fn shelf(medium: MediumId) -> Shelf {
    medium.get().into()
}

/// The state of the extents that a record gives to new replicas.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Free,
    /// The leader took them from the allocator while it chose them.
    Taken,
}

/// The highest numbers issued so far.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    pub replica: u64,
    pub writer: u64,
    pub store: u64,
    pub medium: u32,
}

pub struct Catalog {
    pub cluster: Option<ClusterId>,
    pub counters: Counters,
    pub objects: Objects,
    pub namespaces: Namespaces,
    pub writers: BTreeMap<WriterId, Writer>,
    pub stores: BTreeMap<StoreId, Store>,
    pub segments: BTreeMap<MediumId, Segment>,
    pub disks: BTreeMap<MediumId, Disk>,
    pub departed: VecDeque<Departed>,

    // Derived from the above.
    /// The capacity of all segments.
    pub memory_bytes: u64,
    /// The hashes of the keys under reservation. A collision only makes a writer wait.
    pub being_written: HashSet<u64>,
    /// The replicas that are being copied.
    pub sources: BTreeSet<ReplicaId>,
    /// The copies from store to store.
    pub pulls: Load,
    /// The objects that have some replicas in memory, and fewer than they want.
    pub short: BTreeSet<Slot>,
    pub expiries: BTreeSet<(UnixMs, Slot)>,
    /// How many listed replicas are on media that are gone.
    pub orphans: u64,

    // This master's own, and different on others.
    pub evictor: Evictor,
    unannounced: Option<Unannounced>,
    pub absences: Absences,
    marks: Paged<Mark>,
    /// The footprints of all replicas wanted by objects under holds.
    pub held_bytes: u64,
    /// The replicas that left disks since this was last emptied.
    pub discarded: Vec<(MediumId, ReplicaId)>,
}

impl Catalog {
    pub fn new(evictor: Evictor) -> Self {
        Self {
            cluster: None,
            counters: Counters::default(),
            objects: Objects::new(),
            namespaces: Namespaces::default(),
            writers: BTreeMap::new(),
            stores: BTreeMap::new(),
            segments: BTreeMap::new(),
            disks: BTreeMap::new(),
            departed: VecDeque::new(),
            memory_bytes: 0,
            being_written: HashSet::new(),
            sources: BTreeSet::new(),
            pulls: Load::default(),
            short: BTreeSet::new(),
            expiries: BTreeSet::new(),
            orphans: 0,
            evictor,
            unannounced: None,
            absences: Absences::default(),
            marks: Paged::default(),
            held_bytes: 0,
            discarded: Vec::new(),
        }
    }

    pub fn apply(&mut self, record: Record, space: Space) -> Result<(), StateError> {
        self.announce();
        match record {
            Record::Founded { version, .. } if version > CLUSTER_VERSION => {
                Err(StateError::ClusterVersion(version))
            }
            Record::Founded { cluster, .. } => {
                require(*self.cluster.get_or_insert(cluster) == cluster, "it mixes two clusters")
            }
            Record::EpochOpened(writer) => self.open_epoch(writer),
            Record::Settled(writer, below) => self.settle(writer, below),
            Record::EpochEnded(writer) => self.end_epoch(writer),
            Record::EpochForgotten(writer) => {
                let ended = self.writers.remove(&writer).is_some_and(|writer| writer.ended);
                require(ended, "an epoch is forgotten before its end")
            }
            Record::Reserved { writer, sequence, reservation } => {
                self.reserve(writer, sequence, reservation, space)
            }
            Record::Committed { writer, sequence, expires, outcomes } => {
                self.commit(writer, sequence, expires, &outcomes)
            }
            Record::Answered { writer, sequence, receipt } => {
                self.add_write(writer, sequence, Write::Done(receipt))
            }
            Record::Dropped(slot, why) => self.drop_object(slot, why),
            Record::ReplicaDropped(slot, medium) => self.drop_replica(slot, medium),
            Record::Pinned(slot, pin) => {
                self.evictor.set_pin(slot, pin);
                self.change(slot, |object| object.pin = pin)
            }
            Record::Expiring(slot, expires) => self.change(slot, |object| object.expires = expires),
            Record::NamespaceOpened(id, name) => self.namespaces.open(id, name),
            Record::QuotaSet(id, quota) => self.namespaces.get_mut(id).map(|it| it.quota = quota),
            Record::Cleared { namespace, successor } => self.namespaces.clear(namespace, successor),
            Record::NamespaceClosed(id) => self.namespaces.close(id),
            Record::StoreJoined(membership) => self.admit_store(membership),
            Record::StoreDraining(store) => self.store_mut(store).map(|it| it.draining = true),
            Record::StoreGone(store) => self.retire_store(store),
            Record::StoreBanned(store) => {
                let departed = self.departed.iter_mut().find(|departed| departed.store == store);
                need(departed, "a store is banned before it is gone").map(|it| it.banned = true)
            }
            Record::DiskForgotten(medium) => self.forget_disk(medium),
            Record::Fenced(store, writer) => self.lift_quarantine(store, writer),
            Record::CopyStarted(store, job) => self.start_copy(store, *job, space),
            Record::CopyEnded { store, replica, kept, checksum } => {
                self.end_copy(store, replica, kept.then_some(checksum))
            }
        }
    }
}
