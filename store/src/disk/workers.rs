//! The threads that write and read a disk's objects, and the work that they are given.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_channel::{Receiver, Sender};
use kvmesh_protocol::{Copied, Extents, ReplicaId, Report};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::directory::Directory;
use super::files::Files;
use super::index::Index;
use super::io::{IoBuffer, IoRequest};
use super::job::Job;
use crate::segments::Segments;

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

/// Changes share one queue and one thread, so a discard frees its space before a later write needs it.
pub enum Change {
    Write(Batch),
    Discard(Vec<ReplicaId>),
}

/// A batch of demotions, with the extents of each job that fits on the disk.
pub struct Write {
    pub batch: Batch,
    pub places: Vec<Option<Extents>>,
}

pub struct Written {
    pub write: Write,
    /// One for each job that has extents. An error is the disk's, and fails them all.
    pub outcomes: io::Result<Vec<Copied>>,
}

/// Writes and hashes demotions until the disk is dropped.
pub fn write(shared: &Shared, writes: &Receiver<Write>, written: &Sender<Written>) {
    let mut buffer = IoBuffer::new();
    while let Ok(write) = writes.recv()
        && !shared.stopping.load(Ordering::Relaxed)
    {
        let Write { batch: Batch { segments, jobs, .. }, places } = &write;
        let mut requests: Vec<_> = (jobs.iter().zip(places))
            .filter_map(|(job, place)| Some(IoRequest::new(job, job.makes, place.clone()?)))
            .collect();
        let result = buffer.write(&shared.files, segments, &mut requests);
        let outcomes = result.map(|()| requests.iter().map(IoRequest::outcome).collect());
        drop(requests);
        let _ = written.send(Written { write, outcomes });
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
