//! The catalog as a stream of chunks, and back.
//!
//! A chunk is a versioned list of pieces, then a checksum that is seeded with the chunk's position.
//! Free space and all totals are derived again on loading.

use std::num::NonZeroU64;
use std::sync::Arc;

use kvmesh_protocol::wire::codec::{DecodeError, Format};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::{Catalog, LastIds, Space};
use crate::catalog::error::{CatalogError, require};
use crate::catalog::object::Object;
use crate::catalog::record::{Record, Registration, ReplicaList};
use crate::catalog::stores::{AwayStore, Departed, Disk, Quarantines};
use crate::catalog::types::{DiskId, Extent, MediumId, Pin, StoreId, UnixMs, WriterId};
use crate::catalog::version::{ClusterVersion, ListEncoder};
use crate::catalog::writers::Write;
use crate::eviction::{NamespaceId, Slot};

const NAME: &str = "a snapshot";

/// One element of a snapshot. It is a stored format, under the same rules as [`Record`].
#[derive(Serialize, Deserialize)]
enum Piece {
    Head {
        last_ids: LastIds,
        slots: Slot,
    },
    /// Whatever a record can build is saved as that record.
    Record(Record),
    Disk {
        medium: MediumId,
        id: DiskId,
        capacity: u64,
        store: StoreId,
    },
    Departed(Departed),
    ClearedNamespace(NamespaceId, String),
    Quarantine(StoreId, WriterId, MediumId, Extent),
    Object(SavedObject),
    Eviction(#[serde(with = "serde_bytes")] Vec<u8>),
    End,
    AwayStore {
        registration: Arc<Registration>,
        draining: bool,
        since: UnixMs,
        stopped: bool,
    },
    /// With the size of its value.
    PackedObject(SavedObject, NonZeroU64),
}

impl Piece {
    /// The first cluster version at which this piece may be written. Keep the match exhaustive.
    fn min_version(&self) -> ClusterVersion {
        match self {
            Self::Record(record) => record.min_version(),
            Self::Head { .. }
            | Self::Disk { .. }
            | Self::Departed(_)
            | Self::ClearedNamespace(..)
            | Self::Quarantine(..)
            | Self::Object(_)
            | Self::Eviction(_)
            | Self::End => ClusterVersion::FIRST,
            Self::AwayStore { .. } => ClusterVersion::AWAY_STORES,
            Self::PackedObject(..) => ClusterVersion::PACKED_OBJECTS,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct SavedObject {
    slot: Slot,
    namespace: NamespaceId,
    #[serde(with = "serde_bytes")]
    key: Vec<u8>,
    size: u64,
    wanted: u8,
    pin: Pin,
    expires: Option<UnixMs>,
    replicas: ReplicaList,
}

impl SavedObject {
    fn restore(
        self,
        catalog: &mut Catalog,
        packed_from: Option<NonZeroU64>,
    ) -> Result<(), CatalogError> {
        let Self { slot, namespace, key, size, wanted, pin, expires, replicas } = self;
        let replicas = replicas.into();
        let object = Object { size, packed_from, replicas, expires, namespace, wanted, pin };
        catalog.restore_object(slot, &key, object)
    }
}

fn quarantine_pieces(store: StoreId, quarantines: &Quarantines) -> impl Iterator<Item = Piece> {
    quarantines.iter().flat_map(move |(&writer, extents)| {
        extents.iter().map(move |&(at, run)| Piece::Quarantine(store, writer, at, run))
    })
}

/// Everything but the objects, in an order in which it can be loaded.
fn small_pieces(catalog: &Catalog) -> Vec<Piece> {
    let mut pieces = vec![Piece::Head { last_ids: catalog.last_ids, slots: catalog.objects.end() }];
    let founded = |cluster| Record::Founded { cluster, version: catalog.version };
    pieces.extend(catalog.cluster.map(founded).map(Piece::Record));
    pieces.extend(catalog.departed.iter().copied().map(Piece::Departed));
    for (&medium, &Disk { id, capacity, store, .. }) in &catalog.disks {
        pieces.push(Piece::Disk { medium, id, capacity, store });
    }
    for (&id, store) in &catalog.stores {
        pieces.push(Piece::Record(Record::StoreJoined(Arc::clone(&store.registration))));
        pieces.extend(store.draining.then_some(Piece::Record(Record::StoreDraining(id))));
        pieces.extend(quarantine_pieces(id, &store.quarantines));
        let started = store.copies.values().map(|job| Record::CopyStarted(id, job.clone().into()));
        pieces.extend(started.map(Piece::Record));
    }
    for (&id, store) in &catalog.away_stores {
        let AwayStore { draining, since, stopped, .. } = *store;
        let registration = Arc::clone(&store.registration);
        pieces.push(Piece::AwayStore { registration, draining, since, stopped });
        pieces.extend(store.replaced.then_some(Piece::Record(Record::StoreReplaced(id))));
        pieces.extend(quarantine_pieces(id, &store.quarantines));
    }
    for (id, namespace) in catalog.namespaces.iter() {
        if namespace.cleared {
            pieces.push(Piece::ClearedNamespace(id, namespace.name.clone()));
        } else {
            pieces.push(Piece::Record(Record::NamespaceOpened(id, namespace.name.clone())));
            pieces.push(Piece::Record(Record::QuotaSet(id, namespace.quota)));
        }
    }
    for (prefix, &settings) in catalog.prefixes.iter() {
        pieces.push(Piece::Record(Record::PrefixSet(prefix.to_string(), settings)));
    }
    for (&id, credential) in catalog.credentials.iter() {
        pieces.push(Piece::Record(Record::CredentialSet(id, Some(credential.clone().into()))));
    }
    for (&writer, state) in &catalog.writers {
        let writes = state.writes.iter().map(|(&sequence, write)| match write.clone() {
            Write::Open(reservation) => Record::Reserved { writer, sequence, reservation },
            Write::Done(receipt) => Record::Answered { writer, sequence, receipt },
        });
        let opening = [Record::EpochOpened(writer), Record::Settled(writer, state.settled_below)];
        let ending = state.ended.then_some(Record::EpochEnded(writer));
        let owner = state.owner.clone().map(|prefix| Record::EpochOwned(writer, prefix));
        pieces.extend(
            opening.into_iter().chain(owner).chain(writes).chain(ending).map(Piece::Record),
        );
    }
    pieces
}

fn replicated_pieces(catalog: &Catalog) -> impl Iterator<Item = Piece> + Send + use<> {
    let objects = catalog.objects.snapshot(|slot, key, object| {
        let &Object { namespace, size, wanted, pin, expires, .. } = object;
        let (key, replicas) = (key.to_vec(), object.replicas.to_list());
        let saved = SavedObject { slot, namespace, key, size, wanted, pin, expires, replicas };
        match object.packed_from {
            Some(value_size) => Piece::PackedObject(saved, value_size),
            None => Piece::Object(saved),
        }
    });
    small_pieces(catalog).into_iter().chain(objects)
}

impl Catalog {
    /// Freezes the catalog and the eviction order. Pages are shared copy-on-write, not copied.
    pub fn snapshot(&mut self) -> Snapshot {
        let eviction = self.evictor().save().map(Piece::Eviction);
        let pieces = replicated_pieces(self).chain(eviction).chain([Piece::End]);
        Snapshot { pieces: Box::new(pieces), position: 0, version: self.version }
    }

    /// A hash of the replicated state, equal on masters that applied the same log. It reads every
    /// object.
    pub fn digest(&self) -> u64 {
        let format = Format { name: NAME, version: self.version.0 };
        replicated_pieces(self)
            .fold(0, |hash, piece| XxHash3_64::oneshot_with_seed(hash, &format.encode(&piece)))
    }
}

/// The state at one moment, as chunks of about 1 MiB that are encoded on demand, on any thread.
pub struct Snapshot {
    pieces: Box<dyn Iterator<Item = Piece> + Send>,
    position: u64,
    version: ClusterVersion,
}

impl Iterator for Snapshot {
    type Item = Vec<u8>;

    fn next(&mut self) -> Option<Vec<u8>> {
        let mut batch = ListEncoder::default();
        while !batch.is_full()
            && let Some(piece) = self.pieces.next()
        {
            assert!(piece.min_version() <= self.version, "a piece is newer than the cluster");
            batch.push(&piece);
        }
        if batch.is_empty() {
            return None;
        }
        let mut chunk = batch.take(self.version);
        chunk.extend(XxHash3_64::oneshot_with_seed(self.position, &chunk).to_le_bytes());
        self.position += 1;
        Some(chunk)
    }
}

/// Builds a [`Catalog`] from the chunks of a [`Snapshot`].
pub struct Loader {
    catalog: Catalog,
    position: u64,
    ended: bool,
}

impl Loader {
    /// Starts loading into an empty catalog.
    pub fn new(catalog: Catalog) -> Self {
        Self { catalog, position: 0, ended: false }
    }

    /// Takes the next chunk. After an error the loader must be dropped.
    pub fn feed(&mut self, chunk: &[u8]) -> Result<(), CatalogError> {
        let damaged = || DecodeError::Malformed("a snapshot chunk fails its checksum".into());
        let (list, checksum) = chunk.split_last_chunk().ok_or_else(damaged)?;
        if XxHash3_64::oneshot_with_seed(self.position, list) != u64::from_le_bytes(*checksum) {
            return Err(damaged().into());
        }
        self.position += 1;
        let (_, pieces) = ClusterVersion::decode_list(NAME, list)?;
        pieces.into_iter().try_for_each(|piece| self.load(piece))
    }

    /// The state, if every chunk has come.
    pub fn finish(mut self) -> Result<Catalog, CatalogError> {
        require(self.ended, "a snapshot is cut short")?;
        self.catalog.evictor().loaded();
        Ok(self.catalog)
    }

    fn load(&mut self, piece: Piece) -> Result<(), CatalogError> {
        require(!self.ended, "a snapshot goes on after its end")?;
        let catalog = &mut self.catalog;
        require(
            piece.min_version() <= catalog.version,
            "a piece is newer than the cluster version",
        )?;
        match piece {
            Piece::Head { last_ids, slots } => {
                catalog.last_ids = last_ids;
                catalog.objects.grow_to(slots)?;
            }
            Piece::Record(record) => catalog.apply(record, Space::Free)?,
            Piece::Disk { medium, id, capacity, store } => {
                let known = catalog.disks.insert(medium, Disk::new(id, capacity, store));
                require(known.is_none(), "a disk is listed twice")?;
            }
            Piece::Departed(departed) => catalog.departed.push_back(departed),
            Piece::ClearedNamespace(id, name) => catalog.namespaces.restore_cleared(id, name)?,
            Piece::Quarantine(store, writer, medium, extent) => {
                catalog.restore_quarantine(store, writer, medium, extent)?;
            }
            Piece::Object(saved) => saved.restore(catalog, None)?,
            Piece::PackedObject(saved, value_size) => saved.restore(catalog, Some(value_size))?,
            Piece::Eviction(piece) => catalog.evictor().load(&piece),
            Piece::End => self.ended = true,
            Piece::AwayStore { registration, draining, since, stopped } => {
                let quarantines = Quarantines::new();
                let away = AwayStore {
                    registration,
                    draining,
                    quarantines,
                    since,
                    stopped,
                    replaced: false,
                };
                catalog.restore_away(away)?;
            }
        }
        Ok(())
    }
}
