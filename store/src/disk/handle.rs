//! The store's handle on a disk, which queues work for the disk's threads.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};
use kvmesh_protocol::{Copied, DISK_BLOCK_BYTES, DiskFault, DiskId, DiskOffer, ReplicaId, Report};
use tokio::sync::oneshot;

use super::directory::Directory;
use super::files::{self, Files};
use super::index::Index;
use super::indexer::{Indexer, MAX_WRITING};
use super::job::Job;
use super::workers::{self, Batch, Change, Shared};
use crate::StoreError;
use crate::segments::Segments;

/// The reads that one disk has in flight.
const READERS: usize = 8;
/// The writes that one disk has in flight. The device works for some while others hash.
const WRITERS: usize = 4;
/// The batches that may wait for the indexer, and for the readers. Later ones fail at once.
const MAX_WAITING_BATCHES: usize = 4096;
/// Small objects are batched up to this, so that neighbours on disk share one read or write.
const BATCH_BYTES: u64 = 1 << 20;
/// A disk that hangs must not hang the process that is stopping it.
const STOP_WITHIN: Duration = Duration::from_secs(2);

/// One directory of the disk tier. After [`Self::open`], no call blocks on the device.
pub(crate) struct Disk {
    pub(super) shared: Arc<Shared>,
    id: DiskId,
    changes: Sender<Change>,
    reads: Sender<Batch>,
    /// Declared after the queues, whose closing ends the threads.
    _threads: JoinOnDrop,
}

/// Waits for the threads when dropped, for at most [`STOP_WITHIN`]. Each holds a sender, so the
/// channel disconnects when the last one ends.
struct JoinOnDrop(Receiver<()>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        let _ = self.0.recv_timeout(STOP_WITHIN);
    }
}

impl Disk {
    /// Preallocates `bytes` in `path`, keeping the replicas that an earlier run left there.
    pub fn open(path: &Path, bytes: u64) -> Result<Self, StoreError> {
        Self::try_open(path, bytes / DISK_BLOCK_BYTES * DISK_BLOCK_BYTES)
            .map_err(|cause| StoreError(format!("cannot lend the disk at {path:?}: {cause}")))
    }

    fn try_open(path: &Path, bytes: u64) -> std::io::Result<Self> {
        if bytes == 0 {
            let text = format!("its size must be at least {DISK_BLOCK_BYTES} bytes");
            return Err(std::io::Error::other(text));
        }
        let directory = Directory::claim(path)?;
        let files = Files::open(&directory, bytes, files::FILE_BYTES)?;
        let (index, space) = Index::open(&directory, bytes)?;
        let (used_bytes, direct) = (bytes - space.free_bytes(), files.is_direct());
        tracing::info!(?path, bytes, used_bytes, direct, "opened a disk");

        let (audit_needed, stopping, failure) = Default::default();
        let shared = Arc::new(Shared { files, index, audit_needed, stopping, failure, directory });
        let (changes, waiting_changes) = bounded(MAX_WAITING_BATCHES);
        let (reads, waiting_reads) = bounded(MAX_WAITING_BATCHES);
        let (alive, ended) = bounded::<()>(0);
        let spawn = |name: &str, work: Box<dyn FnOnce() + Send>| {
            let alive = alive.clone();
            std::thread::Builder::new().name(name.into()).spawn(move || (work(), drop(alive)))
        };
        let (writes, waiting_writes) = bounded(MAX_WRITING);
        let (written, waiting_written) = bounded(MAX_WRITING);
        let indexer = Indexer::new(shared.clone(), space, writes, waiting_written);
        spawn("kvmesh-index", Box::new(move || indexer.run(&waiting_changes)))?;
        for _ in 0..WRITERS {
            let (shared, writes, done) = (shared.clone(), waiting_writes.clone(), written.clone());
            spawn("kvmesh-demote", Box::new(move || workers::write(&shared, &writes, &done)))?;
        }
        for _ in 0..READERS {
            let (shared, reads, changes) = (shared.clone(), waiting_reads.clone(), changes.clone());
            spawn("kvmesh-promote", Box::new(move || workers::read(&shared, &reads, &changes)))?;
        }
        Ok(Self { id: shared.index.id(), shared, changes, reads, _threads: JoinOnDrop(ended) })
    }

    /// A disk has another id for each team. So when its store changes teams, the catalog takes it for
    /// a new one, and the audit discards the objects that are on it.
    pub fn for_team(mut self, team: Option<&str>) -> Self {
        self.id.0 ^= team.map_or(0, |team| twox_hash::XxHash3_64::oneshot(team.as_bytes()).into());
        self
    }

    pub fn id(&self) -> DiskId {
        self.id
    }

    pub fn offer(&self) -> DiskOffer {
        DiskOffer { id: self.id(), bytes: self.shared.files.bytes() }
    }

    pub fn path(&self) -> &Path {
        self.shared.directory.path()
    }

    /// Why its writes fail, while they do.
    pub fn failure(&self) -> Option<String> {
        self.shared.failure.lock().clone()
    }

    /// Its [`Self::failure`], for the leader.
    pub fn fault(&self) -> Option<DiskFault> {
        let cause = self.failure()?;
        Some(DiskFault { disk: self.id(), path: self.path().display().to_string(), cause })
    }

    /// Frees the space of `replicas`, before any demotion that is started later.
    pub fn discard(&self, replicas: Vec<ReplicaId>) {
        if self.changes.try_send(Change::Discard(replicas)).is_err() {
            self.shared.audit_needed.notify_one();
        }
    }

    /// Starts copies. Each future yields the reports for some of them.
    pub fn start(
        &self,
        segments: &Arc<Segments>,
        jobs: Vec<Job>,
    ) -> Vec<impl Future<Output = Vec<Report>> + use<>> {
        let (promotions, demotions): (Vec<_>, _) =
            jobs.into_iter().partition(|job| job.source.is_some());
        let start = |jobs: Vec<Job>| {
            let failed = |job: &Job| Report::Copied(job.makes, Copied::Failed);
            let failures: Vec<Report> = jobs.iter().map(failed).collect();
            let (done, reports) = oneshot::channel();
            let batch = Batch { segments: segments.clone(), jobs, done };
            // A full queue drops the batch, which fails it.
            match batch.jobs[0].source {
                Some(_) => drop(self.reads.try_send(batch)),
                None => drop(self.changes.try_send(Change::Write(batch))),
            }
            async move { reports.await.unwrap_or(failures) }
        };
        batches(promotions).chain(batches(demotions)).map(start).collect()
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
    }
}

fn batches(jobs: Vec<Job>) -> impl Iterator<Item = Vec<Job>> {
    let mut jobs = jobs.into_iter().peekable();
    std::iter::from_fn(move || {
        let mut batch = vec![jobs.next()?];
        let mut room = BATCH_BYTES.saturating_sub(batch[0].size);
        while let Some(job) = jobs.next_if(|job| job.size < room) {
            room -= job.size;
            batch.push(job);
        }
        Some(batch)
    })
}
