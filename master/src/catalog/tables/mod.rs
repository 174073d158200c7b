//! The [`Catalog`] itself. Its fields are private to this folder, whose files apply the records of
//! one table each, so nothing outside can change replicated state except through a record.

mod audit;
mod away;
mod copies;
mod events;
mod objects;
pub mod snapshot;
mod stores;
mod writes;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::absences::Absences;
use super::backlog::Backlog;
use super::error::{CatalogError, need, require};
use super::marks::Mark;
use super::namespaces::Namespaces;
use super::object::Object;
use super::object_table::ObjectTable;
use super::record::{Record, Registration};
use super::stores::{AwayStore, CopyLoad, Departed, Disk, Segment, Store};
use super::teams::{Credentials, Prefixes};
use super::types::{Absence, ClusterId, MediumId, ReplicaId, StoreId, UnixMs, WriterId};
use super::version::ClusterVersion;
use super::writers::{NewObjects, Write, WriterState};
use crate::eviction::{Evictor, Paged, Slot};
use crate::hash::FixedSet;

/// Whether the space that a record gives to new replicas still has to be allocated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Free,
    /// The leader allocated it while deciding.
    Taken,
}

/// The highest ids issued so far.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LastIds {
    pub replica: u64,
    pub writer: u64,
    pub store: u64,
    pub medium: u32,
}

pub struct Catalog {
    // Replicated.
    cluster: Option<ClusterId>,
    version: ClusterVersion,
    last_ids: LastIds,
    objects: ObjectTable,
    namespaces: Namespaces,
    prefixes: Prefixes,
    credentials: Credentials,
    writers: BTreeMap<WriterId, WriterState>,
    stores: BTreeMap<StoreId, Store>,
    segments: BTreeMap<MediumId, Segment>,
    away_stores: BTreeMap<StoreId, AwayStore>,
    away_segments: BTreeMap<MediumId, Segment>,
    disks: BTreeMap<MediumId, Disk>,
    departed: VecDeque<Departed>,

    // Derived from the above. Each accessor says what its field holds.
    memory_bytes: u64,
    being_written: FixedSet<u64>,
    /// The replicas that are being copied from.
    copy_sources: BTreeSet<ReplicaId>,
    pulls: CopyLoad,
    under_replicated: BTreeSet<Slot>,
    expiries: BTreeSet<(UnixMs, Slot)>,
    orphans: u64,

    // Local to this master.
    /// The highest cluster version that this master accepts.
    supported: ClusterVersion,
    topology: u64,
    /// Reached through [`Self::evictor`], which first hands it `deferred`.
    evictor: Evictor,
    deferred: Option<NewObjects>,
    absences: Absences,
    marks: Paged<Mark>,
    held_bytes: u64,
    discarded: Vec<(MediumId, ReplicaId)>,
    backlog: Backlog,
}

impl Catalog {
    pub fn new(evictor: Evictor, supported: ClusterVersion) -> Self {
        Self {
            cluster: None,
            version: ClusterVersion::FIRST,
            last_ids: LastIds::default(),
            objects: ObjectTable::new(),
            namespaces: Namespaces::default(),
            prefixes: Prefixes::default(),
            credentials: Credentials::default(),
            writers: BTreeMap::new(),
            stores: BTreeMap::new(),
            segments: BTreeMap::new(),
            away_stores: BTreeMap::new(),
            away_segments: BTreeMap::new(),
            disks: BTreeMap::new(),
            departed: VecDeque::new(),
            memory_bytes: 0,
            being_written: FixedSet::default(),
            copy_sources: BTreeSet::new(),
            pulls: CopyLoad::default(),
            under_replicated: BTreeSet::new(),
            expiries: BTreeSet::new(),
            orphans: 0,
            evictor,
            supported,
            topology: 0,
            deferred: None,
            absences: Absences::default(),
            marks: Paged::default(),
            held_bytes: 0,
            discarded: Vec::new(),
            backlog: Backlog::default(),
        }
    }

    /// Applies a committed log entry that another master, or an earlier run of this one, decided.
    pub fn apply_entry(&mut self, entry: &[u8]) -> Result<(), CatalogError> {
        let (version, records) = ClusterVersion::decode_list("a log entry", entry)?;
        records.into_iter().try_for_each(|record| self.apply(record, Space::Free))?;
        self.evictor();
        // Only a leader tells stores what to discard.
        self.discarded.clear();
        self.backlog.end_entry();
        require(version == self.version, "an entry's format is not the cluster version")
    }

    /// Applies one record. One that contradicts the catalog is an error, never a panic.
    pub fn apply(&mut self, record: Record, space: Space) -> Result<(), CatalogError> {
        // The deferred objects must reach the evictor before a record can change them.
        self.evictor();
        let (min_version, topology) = (record.min_version(), self.topology);
        match record {
            Record::Founded { cluster, version } => {
                require(*self.cluster.get_or_insert(cluster) == cluster, "it mixes two clusters")?;
                self.raise_version(version)
            }
            Record::VersionRaised(version) => self.raise_version(version),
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
                self.evictor().set_pin(slot, pin);
                self.change(slot, |object| object.pin = pin)
            }
            Record::Expiring(slot, expires) => self.change(slot, |object| object.expires = expires),
            Record::NamespaceOpened(id, name) => self.namespaces.open(id, name),
            Record::QuotaSet(id, quota) => self.namespaces.get_mut(id).map(|it| it.quota = quota),
            Record::Cleared { namespace, successor } => self.namespaces.clear(namespace, successor),
            Record::NamespaceClosed(id) => self.namespaces.close(id),
            Record::PrefixSet(prefix, settings) => {
                self.prefixes.set(&prefix, settings);
                Ok(())
            }
            Record::CredentialSet(id, credential) => {
                let credentials = Arc::make_mut(&mut self.credentials);
                credentials.remove(&id);
                credentials.extend(credential.map(|it| (id, *it)));
                Ok(())
            }
            Record::EpochOwned(writer, prefix) => {
                need(self.writers.get_mut(&writer), "an epoch is unknown")
                    .map(|it| it.owner = Some(prefix))
            }
            Record::StoreJoined(registration) => self.add_store(registration),
            Record::StoreDraining(store) => {
                self.topology += 1;
                self.store_mut(store).map(|it| it.draining = true)
            }
            Record::StoreUndrained(store) => {
                self.topology += 1;
                self.store_mut(store).map(|it| it.draining = false)
            }
            Record::StoreReplaced(store) => self.mark_replaced(store),
            Record::StoreGone(store) => self.remove_store(store),
            Record::StoreAway { store, since, stopped } => self.send_away(store, since, stopped),
            Record::StoreReturned { from, registration } => self.take_back(from, registration),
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
        }?;
        if self.topology != topology {
            self.note_media();
        }
        // Checked afterwards, so that the record which raises the version passes too.
        require(min_version <= self.version, "a record is newer than the cluster version")
    }

    fn raise_version(&mut self, version: ClusterVersion) -> Result<(), CatalogError> {
        if version > self.supported {
            return Err(CatalogError::ClusterVersion {
                found: version.0,
                supported: self.supported.0,
            });
        }
        require(version >= self.version, "the cluster version is lowered")?;
        self.version = version;
        Ok(())
    }
}

/// Read access.
impl Catalog {
    pub fn cluster(&self) -> Option<ClusterId> {
        self.cluster
    }

    pub fn version(&self) -> ClusterVersion {
        self.version
    }

    pub fn last_ids(&self) -> LastIds {
        self.last_ids
    }

    pub fn objects(&self) -> &ObjectTable {
        &self.objects
    }

    /// The object in a slot that the caller knows to be occupied.
    pub fn object(&self, slot: Slot) -> &Object {
        self.objects.get(slot).expect("the slot is occupied")
    }

    pub fn namespaces(&self) -> &Namespaces {
        &self.namespaces
    }

    pub fn prefixes(&self) -> &Prefixes {
        &self.prefixes
    }

    pub fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    /// The team whose stores should hold this object, or `None` for the shared stores.
    pub fn team_of(&self, object: &Object) -> Option<Arc<str>> {
        self.prefixes.team_of(&self.namespaces[object.namespace].name)
    }

    /// The registrations of all stores that are present or away.
    pub fn registrations(&self) -> impl Iterator<Item = &Arc<Registration>> {
        let present = self.stores.values().map(|store| &store.registration);
        present.chain(self.away_stores.values().map(|store| &store.registration))
    }

    pub fn writers(&self) -> &BTreeMap<WriterId, WriterState> {
        &self.writers
    }

    pub fn stores(&self) -> &BTreeMap<StoreId, Store> {
        &self.stores
    }

    pub fn segments(&self) -> &BTreeMap<MediumId, Segment> {
        &self.segments
    }

    /// The stores that may return with their memory. They are not among [`Self::stores`].
    pub fn away_stores(&self) -> &BTreeMap<StoreId, AwayStore> {
        &self.away_stores
    }

    /// Their segments, which are not among [`Self::segments`].
    pub fn away_segments(&self) -> &BTreeMap<MediumId, Segment> {
        &self.away_segments
    }

    pub fn disks(&self) -> &BTreeMap<MediumId, Disk> {
        &self.disks
    }

    /// The stores that left most recently, oldest first.
    pub fn departed(&self) -> &VecDeque<Departed> {
        &self.departed
    }

    /// Changes whenever a store joins, starts draining or leaves. Caches use it as their key.
    pub fn topology(&self) -> u64 {
        self.topology
    }

    /// The capacity of all segments, except those that are away.
    pub fn memory_bytes(&self) -> u64 {
        self.memory_bytes
    }

    /// Whether a key with this hash is reserved. A collision only makes a writer wait.
    pub fn is_being_written(&self, hash: u64) -> bool {
        self.being_written.contains(&hash)
    }

    /// The copies from store to store that are in progress.
    pub fn pulls(&self) -> CopyLoad {
        self.pulls
    }

    /// The objects that have a replica in memory, but fewer than their put asked for.
    pub fn under_replicated(&self) -> &BTreeSet<Slot> {
        &self.under_replicated
    }

    /// The object that expires first, and when.
    pub fn next_expiry(&self) -> Option<(UnixMs, Slot)> {
        self.expiries.first().copied()
    }

    /// How many replicas are on media that are gone, and await garbage collection.
    pub fn orphans(&self) -> u64 {
        self.orphans
    }

    /// The memory of all objects under a hold, counting every replica that they should have.
    pub fn held_bytes(&self) -> u64 {
        self.held_bytes
    }

    /// Why the key with this hash last left, if that is still remembered.
    pub fn absence(&self, hash: u64) -> Absence {
        self.absences.why(hash)
    }
}

/// Changes that need no record of their own.
impl Catalog {
    /// Reserves a key ahead of its `Reserved` record, which must follow under [`Space::Taken`].
    pub fn take_key(&mut self, hash: u64) {
        self.being_written.insert(hash);
    }

    /// The replicas that have left disks since the last call. Their stores must be told.
    pub fn take_discarded(&mut self) -> Vec<(MediumId, ReplicaId)> {
        std::mem::take(&mut self.discarded)
    }
}
