//! Opening, reading and writing a data directory.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use kvmesh_protocol::MasterId;
use kvmesh_protocol::wire::Incarnation;
use kvmesh_protocol::wire::codec::Format;
use parking_lot::Mutex;
use raft::eraftpb::{Entry, HardState};
use raft_engine::{Command, Engine, LogBatch, MessageExt, ReadableSize};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::stream::{self, StreamError, SyncedFile};
use super::zeroing::Zeroing;
use crate::raft::{Append, LoadedSnapshot, Recovered, SnapshotMeta, apply_entry};
use crate::settings::Settings;
use crate::state::State;
use crate::{MasterConfig, MasterError};

const FORMAT: Format = Format { name: "the master's data directory", version: 1 };
const LOG_FILE_SIZE: ReadableSize = ReadableSize::mb(32);
const READ_BATCH_BYTES: usize = 4 << 20;
const SNAPSHOT_PREFIX: &str = "snapshot-";
const SAVING: &str = "saving";
const RECEIVING: &str = "receiving";

/// Raft-engine's groups. Installing a snapshot wipes the first.
const ENTRIES: u64 = 1;
const VALUES: u64 = 2;

const IDENTITY: &str = "identity";
/// The id in `--peers` under which the directory was made. The first release did not write it.
const CONFIGURED_ID: &str = "configured-id";
/// Term, vote and commit index.
const HARD_STATE: &str = "hard-state";
/// The current snapshot's index; 0 for a master that waits to join.
const SNAPSHOT: &str = "snapshot";
const WRITES: &str = "writes";

/// The master that owns this directory, and the directory id that each master was first seen with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub id: MasterId,
    /// Ours included. A member that shows up with another has lost its data.
    pub directories: BTreeMap<MasterId, u128>,
}

impl Identity {
    pub fn mint(id: MasterId) -> Self {
        Self { id, directories: [(id, Incarnation::mint().to_bits())].into() }
    }
}

struct Indexed;

impl MessageExt for Indexed {
    type Entry = Entry;

    fn index(entry: &Entry) -> u64 {
        entry.index
    }
}

/// An open data directory. Every call may block, and only one thread may write the log.
pub(crate) struct DataDir {
    path: PathBuf,
    settings: Settings,
    engine: Engine<Zeroing>,
    synced: File,
    deleting: Mutex<()>,
    _lock: File,
}

impl DataDir {
    /// Opens or makes the directory, and reads all that a master starts from.
    ///
    /// Raft-engine caches the block read last per thread, with no regard to which engine read it.
    /// So each thread reads from one directory only.
    pub fn open(
        path: &Path,
        config: &MasterConfig,
    ) -> Result<(Self, Identity, Recovered), MasterError> {
        let dir = Self::lock(path, config)?;
        if dir.value::<u64>(WRITES)?.unwrap_or(0) < dir.required_writes()? {
            return Err(dir.damaged("the log ends before writes that had been synced"));
        }
        let identity = match dir.value::<Identity>(IDENTITY)? {
            Some(identity) => identity,
            None => dir.create(config)?,
        };
        if !config.owns_directory(identity.id, dir.value(CONFIGURED_ID)?) {
            return Err(MasterError::OtherMember { dir: dir.path, owner: identity.id });
        }
        let mut recovered = Recovered::new(dir.read_snapshot()?);
        let (term, vote, commit) = dir.value(HARD_STATE)?.unwrap_or_default();
        recovered.hard_state = HardState { term, vote, commit, ..HardState::default() };
        let (index, last) = (recovered.snapshot.meta.index, dir.engine.last_index(ENTRIES));
        dir.read_entries(index, last.unwrap_or(0), |entries| {
            recovered.entries.extend(entries);
            Ok(())
        })?;
        dir.delete_snapshots(|found| found != Some(index))?;
        Ok((dir, identity, recovered))
    }

    fn lock(path: &Path, config: &MasterConfig) -> Result<Self, MasterError> {
        let failed = |cause: io::Error| disk_error(path, cause);
        let open = |name| {
            let mut options = File::options();
            options.read(true).write(true).create(true).open(path.join(name)).map_err(failed)
        };
        let log = path.join("log").into_os_string().into_string().map_err(|_| {
            MasterError::Config(format!("--data-dir {} is not UTF-8; rename it", path.display()))
        })?;
        // The log holds the keys of credentials.
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&log).map_err(failed)?;
        let lock = open("lock")?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => MasterError::DataDirInUse(path.into()),
            TryLockError::Error(cause) => failed(cause),
        })?;
        let engine_config = raft_engine::Config {
            dir: log,
            target_file_size: LOG_FILE_SIZE,
            purge_threshold: LOG_FILE_SIZE * 2,
            // Keys are hashes, which do not compress, and a commit waits for this write.
            batch_compression_threshold: ReadableSize(0),
            recovery_threads: 1,
            ..raft_engine::Config::default()
        };
        let open_log = || Engine::open_with_file_system(engine_config, Zeroing.into());
        let engine = match std::panic::catch_unwind(open_log) {
            Ok(opened) => opened.map_err(|error| engine_error(path, error))?,
            Err(_) => return Err(damage(path, "the log is inconsistent")),
        };
        let (settings, synced) = (config.settings.clone(), open("synced")?);
        Ok(Self {
            path: path.into(),
            settings,
            engine,
            synced,
            deleting: Mutex::new(()),
            _lock: lock,
        })
    }

    fn create(&self, config: &MasterConfig) -> Result<Identity, MasterError> {
        // One of several founds nothing until it has asked the others.
        let LoadedSnapshot { meta, mut state, .. } = match config.peers.len() {
            0 | 1 => LoadedSnapshot::initial(config),
            _ => LoadedSnapshot::empty(config),
        };
        let parent = fs::canonicalize(self.path.join("..")).map_err(|cause| self.failed(cause))?;
        // Nothing can be done about a parent that we may not read.
        _ = sync_directory(&parent);
        let mut batch = LogBatch::default();
        put(&mut batch, CONFIGURED_ID, &config.id);
        self.write(batch)?;
        let identity = Identity::mint(config.id);
        self.initialise(&identity, &meta, state.snapshot()).map(|()| identity)
    }

    /// Sets the identity and the first snapshot of a directory that has no log yet, in one step.
    pub(super) fn initialise(
        &self,
        identity: &Identity,
        meta: &SnapshotMeta,
        chunks: impl Iterator<Item = Vec<u8>>,
    ) -> Result<(), MasterError> {
        self.save_snapshot(meta, chunks, || false)?;
        let mut batch = LogBatch::default();
        put(&mut batch, SNAPSHOT, &meta.index);
        put(&mut batch, IDENTITY, identity);
        self.write(batch)
    }

    /// Writes and syncs a snapshot, which [`Self::compact`] can then make current. Returns its
    /// size.
    pub fn save_snapshot(
        &self,
        meta: &SnapshotMeta,
        chunks: impl Iterator<Item = Vec<u8>>,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<u64, MasterError> {
        let mut file = self.begin_snapshot(SAVING)?;
        let written = stream::write(&mut file, meta, chunks, is_cancelled);
        self.end_snapshot(file, written.is_ok().then_some(meta.index))?;
        written.map_err(|cause| self.failed(cause))
    }

    /// Loads a snapshot from a leader, and keeps a synced copy. The inner error is the sender's.
    pub fn receive_snapshot(
        &self,
        from: impl io::Read,
    ) -> Result<Result<LoadedSnapshot, StreamError>, MasterError> {
        let mut file = self.begin_snapshot(RECEIVING)?;
        let snapshot = stream::read(from, &mut file, &self.settings);
        self.end_snapshot(file, snapshot.as_ref().ok().map(|snapshot| snapshot.meta.index))?;
        match snapshot {
            Err(StreamError::Copy(cause)) => Err(self.failed(cause)),
            other => Ok(other),
        }
    }

    fn begin_snapshot(&self, purpose: &str) -> Result<SyncedFile, MasterError> {
        SyncedFile::create(self.snapshot_path(purpose)).map_err(|cause| self.failed(cause))
    }

    fn end_snapshot(&self, file: SyncedFile, index: Option<u64>) -> Result<(), MasterError> {
        let Some(index) = index else {
            return file.delete().map_err(|cause| self.failed(cause));
        };
        let renamed = file.keep_as(&self.snapshot_path(index));
        renamed.and_then(|()| sync_directory(&self.path)).map_err(|cause| self.failed(cause))
    }

    fn read_snapshot(&self) -> Result<LoadedSnapshot, MasterError> {
        let index: u64 = self.value(SNAPSHOT)?.ok_or_else(|| self.damaged("it has no snapshot"))?;
        let path = self.snapshot_path(index);
        let read = File::open(&path)
            .map_err(StreamError::Source)
            .and_then(|file| stream::read(file, io::sink(), &self.settings));
        match read {
            Ok(snapshot) if snapshot.meta.index == index => Ok(snapshot),
            Ok(_) => Err(damage(&path, "it holds another snapshot than its name says")),
            Err(StreamError::Content(error @ MasterError::LaterRelease(_))) => Err(error),
            Err(StreamError::Content(MasterError::Damaged(cause))) => Err(damage(&path, cause)),
            Err(error) => Err(damage(&path, error)),
        }
    }

    /// Builds the state at a committed entry.
    pub fn rebuild(
        &self,
        index: u64,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<Box<State>, MasterError> {
        let LoadedSnapshot { meta, mut state, .. } = self.read_snapshot()?;
        self.read_entries(meta.index, index, |entries| {
            if is_cancelled() {
                return Err(MasterError::internal("it is stopping"));
            }
            entries.iter().try_for_each(|entry| apply_entry(&mut state, entry))
        })?;
        Ok(state)
    }

    fn read_entries(
        &self,
        mut after: u64,
        last: u64,
        mut take: impl FnMut(Vec<Entry>) -> Result<(), MasterError>,
    ) -> Result<(), MasterError> {
        const MAX_BATCH_ENTRIES: u64 = 4096;
        while after < last {
            let (mut entries, end) = (Vec::new(), last.min(after + MAX_BATCH_ENTRIES) + 1);
            let limit = Some(READ_BATCH_BYTES);
            let fetched = self.engine.fetch_entries_to::<Indexed>(
                ENTRIES,
                after + 1,
                end,
                limit,
                &mut entries,
            );
            if fetched.map_err(|error| engine_error(&self.path, error))? == 0 {
                return Err(self.damaged("entries are missing from the log"));
            }
            after += entries.len() as u64;
            take(entries)?;
        }
        Ok(())
    }

    pub(super) fn stage(&self, batch: &mut LogBatch, append: &Append) -> Result<(), MasterError> {
        if let Some(index) = append.installed {
            batch.add_command(ENTRIES, Command::Clean);
            put(batch, SNAPSHOT, &index);
        }
        let HardState { term, vote, commit, .. } = append.hard_state;
        put(batch, HARD_STATE, &(term, vote, commit));
        batch.add_entries::<Indexed>(ENTRIES, &append.entries).map_err(MasterError::internal)
    }

    pub(super) fn compact(batch: &mut LogBatch, index: u64) {
        put(batch, SNAPSHOT, &index);
        batch.add_command(ENTRIES, Command::Compact { index: index + 1 });
    }

    /// Writes and syncs a batch.
    ///
    /// Raft-engine takes any damage in its last file for a torn tail, and drops all that follows.
    /// Only the last write can be torn, so `synced` counts the ones before it. That file needs no
    /// sync of its own: an older count is still true.
    pub(super) fn write(&self, mut batch: LogBatch) -> Result<(), MasterError> {
        let before: u64 = self.value(WRITES)?.unwrap_or(0);
        put(&mut batch, WRITES, &(before + 1));
        self.engine.write(&mut batch, true).map_err(|error| self.failed(engine_cause(error)))?;
        self.synced.write_all_at(&before.to_le_bytes(), 0).map_err(|cause| self.failed(cause))
    }

    pub(super) fn save_identity(&self, identity: &Identity) -> Result<(), MasterError> {
        let mut batch = LogBatch::default();
        put(&mut batch, IDENTITY, identity);
        self.write(batch)
    }

    fn required_writes(&self) -> Result<u64, MasterError> {
        let bytes = fs::read(self.path.join("synced")).map_err(|cause| self.failed(cause))?;
        Ok(bytes.first_chunk().map_or(0, |count| u64::from_le_bytes(*count)))
    }

    /// Deletes what the snapshot at `index` has replaced.
    pub(super) fn delete_obsolete(&self, index: u64) -> Result<(), MasterError> {
        let _one_at_a_time = self.deleting.lock();
        self.engine.purge_expired_files().map_err(|error| self.failed(engine_cause(error)))?;
        self.delete_snapshots(|found| found.is_some_and(|found| found < index))
    }

    /// `is_stale` is given each snapshot's index, or none for an unfinished one.
    fn delete_snapshots(&self, is_stale: impl Fn(Option<u64>) -> bool) -> Result<(), MasterError> {
        let delete = |file: io::Result<fs::DirEntry>| {
            let path = file?.path();
            let name = path.file_name().and_then(|name| name.to_str());
            let index = match name.and_then(|name| name.strip_prefix(SNAPSHOT_PREFIX)) {
                Some(SAVING | RECEIVING) => Some(None),
                suffix => suffix.and_then(|suffix| suffix.parse().ok()).map(Some),
            };
            if index.is_some_and(&is_stale) { fs::remove_file(&path) } else { Ok(()) }
        };
        let deleted = fs::read_dir(&self.path).and_then(|mut files| files.try_for_each(delete));
        deleted.map_err(|cause| self.failed(cause))
    }

    fn value<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, MasterError> {
        let bytes = self.engine.get(VALUES, key.as_bytes());
        bytes.map(|bytes| FORMAT.decode(&bytes)).transpose().map_err(MasterError::unreadable)
    }

    fn snapshot_path(&self, suffix: impl std::fmt::Display) -> PathBuf {
        self.path.join(format!("{SNAPSHOT_PREFIX}{suffix}"))
    }

    pub(super) fn failed(&self, cause: impl ToString) -> MasterError {
        disk_error(&self.path, cause)
    }

    fn damaged(&self, cause: &str) -> MasterError {
        damage(&self.path, cause)
    }
}

fn put(batch: &mut LogBatch, key: &str, value: &impl Serialize) {
    batch.put(VALUES, key.into(), FORMAT.encode(value)).expect("none of our keys is reserved");
}

fn sync_directory(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

fn disk_error(dir: &Path, cause: impl ToString) -> MasterError {
    MasterError::Disk { dir: dir.into(), cause: cause.to_string() }
}

fn damage(path: &Path, cause: impl std::fmt::Display) -> MasterError {
    MasterError::Damaged(format!("in {}, {cause}", path.display()))
}

fn engine_error(dir: &Path, error: raft_engine::Error) -> MasterError {
    match error {
        raft_engine::Error::Io(_) => disk_error(dir, engine_cause(error)),
        other => damage(dir, format_args!("the log cannot be read ({other})")),
    }
}

fn engine_cause(error: raft_engine::Error) -> String {
    match error {
        // Raft-engine reports ENOSPC with this text.
        _ if error.to_string().contains("nospace") => "no space is left for the log".into(),
        raft_engine::Error::Io(cause) => cause.to_string(),
        other => other.to_string(),
    }
}
