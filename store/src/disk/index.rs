//! The disk's index, in sled: each replica's extents, and the disk's id.

use std::ops::Bound;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{PoisonError, RwLock};
use std::{fs, io, panic};

use kvmesh_protocol::wire::codec::Format;
use kvmesh_protocol::{DiskId, Extents, ReplicaId};

use super::directory::{Directory, retry_while_locked};
use super::space::FreeSpace;

const ENTRY: Format = Format { name: "an entry of the disk index", version: 1 };
/// Shorter than the key of any replica.
const ID_KEY: &[u8] = b"id";
const CACHE_BYTES: u64 = 64 << 20;
/// How often sled syncs its file in the background, which bounds what a power cut loses. A sync
/// flushes the device's whole write cache, and demotions stall meanwhile. Surviving a kill needs
/// only [`Index::flush`].
const SYNC_EVERY_MS: u64 = 5000;

pub struct Index {
    /// `None` after [`Self::reopen`] has failed.
    tree: RwLock<Option<sled::Db>>,
    id: DiskId,
    is_broken: AtomicBool,
}

impl Index {
    /// Opens the index of a disk of `bytes`, and works out its free space.
    ///
    /// An index that cannot be read is started afresh. The id goes with it, so the masters stop
    /// counting on what the disk held.
    pub fn open(directory: &Directory, bytes: u64) -> io::Result<(Self, FreeSpace)> {
        let path = directory.index();
        let is_locked = |error: &sled::Error| error.to_string().contains("could not acquire lock");
        // sled asserts on some kinds of damage.
        let attempt = || retry_while_locked(|| Self::load(&path, bytes), is_locked);
        let damage = match panic::catch_unwind(attempt) {
            Ok(Ok(loaded)) => return Ok(loaded),
            Ok(Err(sled::Error::Io(error))) if is_systems(&error) => return Err(error),
            Ok(Err(error)) if is_locked(&error) => return Err(error.into()),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "it is inconsistent".to_owned(),
        };
        tracing::warn!(?path, damage, "the index is damaged, so the disk starts empty");
        fs::remove_dir_all(&path)?;
        Ok(Self::load(&path, bytes)?)
    }

    /// Whether a change has failed. sled then refuses all others, until [`Self::reopen`].
    pub fn is_broken(&self) -> bool {
        self.is_broken.load(Ordering::Relaxed)
    }

    /// Goes back to what was last flushed, and works out the free space anew. Readers wait for it.
    pub fn reopen(&self, directory: &Directory, bytes: u64) -> io::Result<FreeSpace> {
        let mut tree = self.tree.write().unwrap_or_else(PoisonError::into_inner);
        // sled locks its files, so the old instance has to go first.
        *tree = None;
        let (reopened, space) = Self::open(directory, bytes)?;
        if reopened.id != self.id {
            // The masters know the disk by its old id until the store next joins.
            reopened.change(|tree| tree.insert(ID_KEY, &self.id.0.to_be_bytes()))?;
            reopened.flush()?;
        }
        *tree = reopened.tree.into_inner().unwrap_or_else(PoisonError::into_inner);
        self.is_broken.store(false, Ordering::Relaxed);
        Ok(space)
    }

    fn read<T>(&self, read: impl FnOnce(&sled::Db) -> sled::Result<T>) -> io::Result<T> {
        let tree = self.tree.read().unwrap_or_else(PoisonError::into_inner);
        Ok(read(tree.as_ref().ok_or_else(|| io::Error::other("the index is not open"))?)?)
    }

    fn change<T>(&self, change: impl FnOnce(&sled::Db) -> sled::Result<T>) -> io::Result<T> {
        self.read(change).inspect_err(|_| self.is_broken.store(true, Ordering::Relaxed))
    }

    fn load(path: &Path, bytes: u64) -> sled::Result<(Self, FreeSpace)> {
        let config = sled::Config::new().path(path).cache_capacity(CACHE_BYTES);
        Self::recover(config.flush_every_ms(Some(SYNC_EVERY_MS)).open()?, bytes)
    }

    /// Drops the entries that cannot be read or that claim space which is not free.
    pub(super) fn recover(tree: sled::Db, bytes: u64) -> sled::Result<(Self, FreeSpace)> {
        let stored = tree.get(ID_KEY)?.and_then(|id| id.as_ref().try_into().ok());
        let id = match stored {
            Some(id) => u128::from_be_bytes(id),
            None => {
                let id = uuid::Uuid::new_v4().as_u128();
                tree.clear()?;
                tree.insert(ID_KEY, &id.to_be_bytes())?;
                id
            }
        };
        let mut space = FreeSpace::new(bytes);
        for pair in tree.iter() {
            let (key, value) = pair?;
            let extents = replica_of(&key).and_then(|_| extents_in(&value));
            // What lies beyond the end of a disk that has shrunk is dropped here.
            if key != ID_KEY && !extents.is_some_and(|it| space.claim_all(&it)) {
                tree.remove(key)?;
            }
        }
        tree.flush()?;
        Ok((Self { tree: RwLock::new(Some(tree)), id: DiskId(id), is_broken: false.into() }, space))
    }

    pub fn id(&self) -> DiskId {
        self.id
    }

    pub fn get(&self, replica: ReplicaId) -> io::Result<Option<Extents>> {
        Ok(self.read(|tree| tree.get(key_of(replica)))?.and_then(|value| extents_in(&value)))
    }

    /// Returns the extents that the replica had before, if any.
    pub fn insert(&self, replica: ReplicaId, extents: &Extents) -> io::Result<Option<Extents>> {
        let before = self.change(|tree| tree.insert(key_of(replica), ENTRY.encode(extents)))?;
        Ok(before.and_then(|value| extents_in(&value)))
    }

    pub fn remove(&self, replica: ReplicaId) -> io::Result<Option<Extents>> {
        Ok(self.change(|tree| tree.remove(key_of(replica)))?.and_then(|value| extents_in(&value)))
    }

    /// Makes all changes so far survive the end of this process.
    pub fn flush(&self) -> io::Result<()> {
        self.change(|tree| tree.flush()).map(drop)
    }

    /// Up to `most` replicas in order, from the one that follows `after`.
    pub fn list(&self, after: Option<ReplicaId>, most: usize) -> io::Result<Vec<ReplicaId>> {
        let start = after.map_or(Bound::Unbounded, |replica| Bound::Excluded(key_of(replica)));
        self.read(|tree| {
            let keys = tree.range((start, Bound::Unbounded)).keys();
            keys.filter_map(|key| key.map(|key| replica_of(&key)).transpose()).take(most).collect()
        })
    }
}

/// Whether the system failed a call, which is no sign of damage. An error that has crossed sled's
/// threads keeps only its kind.
fn is_systems(error: &io::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    error.raw_os_error().is_some()
        || matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge | ReadOnlyFilesystem)
}

fn extents_in(value: &[u8]) -> Option<Extents> {
    ENTRY.decode(value).ok()
}

pub fn key_of(ReplicaId { shard, term, serial }: ReplicaId) -> [u8; 16] {
    (u128::from(shard) << 96 | u128::from(term) << 64 | u128::from(serial)).to_be_bytes()
}

fn replica_of(key: &[u8]) -> Option<ReplicaId> {
    let bits = u128::from_be_bytes(key.try_into().ok()?);
    let shard = (bits >> 96).try_into().ok()?;
    Some(ReplicaId { shard, term: (bits >> 64) as u32, serial: bits as u64 })
}
