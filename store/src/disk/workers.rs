//! A disk's threads: one writer and several readers. All blocking disk I/O happens on them.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use kvmesh_protocol::{Copied, DISK_BLOCK_BYTES, ReplicaId, Report};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::directory::Directory;
use super::files::Files;
use super::index::Index;
use super::io::{IoBuffer, IoRequest};
use super::job::Job;
use super::space::FreeSpace;
use crate::segments::Segments;

/// Group commit: queued writes share one flush of the index, which is due this long after the
/// first.
const FLUSH_WITHIN: Duration = Duration::from_millis(5);
/// How often a failing disk is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// The free space that the index needs before it is reopened. Until then the broken one still
/// serves reads, which a failed reopening would end.
const INDEX_ROOM_BYTES: usize = 2 << 20;

/// What the threads of a disk share.
pub struct Shared {
    pub files: Files,
    pub index: Index,
    /// Notified when the disk may hold replicas that the master has forgotten.
    pub audit_needed: Notify,
    pub stopping: AtomicBool,
    /// Why writes fail, while they do.
    pub failure: Mutex<Option<String>>,
    /// Declared last, so that the lock outlasts the index.
    pub directory: Directory,
}

/// Copies in one direction. Dropping it fails them all.
pub struct Batch {
    pub segments: Arc<Segments>,
    pub jobs: Vec<Job>,
    pub done: oneshot::Sender<Vec<Report>>,
}

/// Changes share one queue and one thread, which keeps their order.
pub enum Change {
    Write(Batch),
    Discard(Vec<ReplicaId>),
}

pub struct Writer {
    shared: Arc<Shared>,
    space: FreeSpace,
    buffer: IoBuffer,
    /// Reports that are held until the index is flushed, so that a replica which the master knows
    /// of survives a kill.
    unflushed: Vec<(oneshot::Sender<Vec<Report>>, Vec<Report>)>,
}

impl Writer {
    pub fn new(shared: Arc<Shared>, space: FreeSpace) -> Self {
        Self { shared, space, buffer: IoBuffer::new(), unflushed: Vec::new() }
    }

    pub fn run(mut self, changes: &Receiver<Change>) {
        while let Ok(first) = changes.recv()
            && !self.shared.stopping.load(Ordering::Relaxed)
        {
            let deadline = Instant::now() + FLUSH_WITHIN;
            let next = || (Instant::now() < deadline).then(|| changes.try_recv().ok()).flatten();
            let mut round = std::iter::once(first).chain(std::iter::from_fn(next));
            let applied = round.try_for_each(|change| match change {
                Change::Write(batch) => self.write(batch),
                Change::Discard(replicas) => self.discard(&replicas),
            });
            if let Err(error) = applied.and(self.flush_and_report()) {
                let path = self.shared.directory.path();
                tracing::warn!(?path, %error, "a disk fails to write; puts go on without it");
                if self.wait_for_recovery(error, changes).is_none() {
                    return;
                }
                tracing::warn!(path = ?self.shared.directory.path(), "a disk writes again");
            }
        }
    }

    /// Fails all changes until the disk works again. Returns `None` if it is dropped first.
    fn wait_for_recovery(&mut self, first: io::Error, changes: &Receiver<Change>) -> Option<()> {
        let mut outcome = Err(first);
        while let Err(error) = outcome {
            *self.shared.failure.lock() = Some(error.to_string());
            let retry_at = Instant::now() + RETRY_PAUSE;
            while changes.recv_deadline(retry_at).err() != Some(RecvTimeoutError::Timeout) {
                (!self.shared.stopping.load(Ordering::Relaxed)).then_some(())?;
            }
            outcome = self.recover();
        }
        *self.shared.failure.lock() = None;
        // Discards were lost meanwhile.
        self.shared.audit_needed.notify_one();
        Some(())
    }

    fn recover(&mut self) -> io::Result<()> {
        let Shared { files, index, directory, .. } = &*self.shared;
        if index.is_broken() {
            directory.check_room(INDEX_ROOM_BYTES)?;
            self.space = index.reopen(directory, files.bytes())?;
        }
        let Some(extents) = self.space.take(DISK_BLOCK_BYTES) else { return Ok(()) };
        self.space.release(&extents);
        self.buffer.clear_block(files, extents[0].offset)
    }

    fn write(&mut self, Batch { segments, jobs, done }: Batch) -> io::Result<()> {
        let (mut requests, mut reports) = (Vec::new(), Vec::new());
        for job in &jobs {
            match self.space.take(job.size) {
                Some(extents) => requests.push(IoRequest::new(job, job.makes, extents)),
                None => reports.push(Report::Copied(job.makes, Copied::Failed)),
            }
        }
        if !reports.is_empty() {
            // The master sends only what fits, so the disk must hold replicas that it has
            // forgotten.
            self.shared.audit_needed.notify_one();
        }
        let mut written = self.buffer.write(&self.shared.files, &segments, &mut requests);
        for request in requests {
            let (replica, outcome) = (request.job.makes, request.outcome());
            let mut unused = None;
            if written.is_ok() && outcome != Copied::Failed {
                written = self.shared.index.insert(replica, &request.extents).map(|it| unused = it);
            }
            if written.is_err() || outcome == Copied::Failed {
                unused = Some(request.extents);
            }
            self.space.release(&unused.unwrap_or_default());
            reports.push(Report::Copied(replica, outcome));
        }
        written?;
        self.unflushed.push((done, reports));
        Ok(())
    }

    fn discard(&mut self, replicas: &[ReplicaId]) -> io::Result<()> {
        for &replica in replicas {
            self.space.release(&self.shared.index.remove(replica)?.unwrap_or_default());
        }
        Ok(())
    }

    fn flush_and_report(&mut self) -> io::Result<()> {
        let unflushed = std::mem::take(&mut self.unflushed);
        if !unflushed.is_empty() {
            self.shared.index.flush()?;
        }
        unflushed.into_iter().for_each(|(done, reports)| drop(done.send(reports)));
        Ok(())
    }
}

/// Serves promotions until the disk is dropped.
pub fn read(shared: &Shared, batches: &Receiver<Batch>, changes: &Sender<Change>) {
    let mut buffer = IoBuffer::new();
    while let Ok(Batch { segments, jobs, done }) = batches.recv()
        && !shared.stopping.load(Ordering::Relaxed)
    {
        let (mut reports, mut damaged) = (Vec::new(), Vec::new());
        // With no extents, a replica that the index lacks fails its checksum like any other.
        let request = |job| {
            let &Job { source, makes, .. } = job;
            let (replica, _) = source?;
            let Ok(extents) = shared.index.get(replica) else {
                // The index may come back, so this is no reason to drop the object.
                reports.push(Report::Copied(makes, Copied::Failed));
                return None;
            };
            let extents = extents.unwrap_or_default();
            Some(IoRequest::new(job, replica, extents))
        };
        let mut requests: Vec<IoRequest> = jobs.iter().filter_map(request).collect();
        buffer.read(&shared.files, &segments, &mut requests);

        for request in &requests {
            let outcome = request.outcome();
            reports.push(Report::Copied(request.job.makes, outcome));
            if outcome == Copied::SourceDamaged && !request.extents.is_empty() {
                damaged.extend(request.job.source.map(|(replica, _)| replica));
            }
        }
        if !damaged.is_empty() {
            let (path, objects) = (shared.directory.path(), damaged.len());
            tracing::warn!(?path, objects, "dropping objects that do not match their checksums");
            let _ = changes.try_send(Change::Discard(damaged));
        }
        let _ = done.send(reports);
    }
}
