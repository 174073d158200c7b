//! The threads that wait for a disk, so that nothing else has to.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use kvmesh_protocol::{Copied, ReplicaId, Report};
use tokio::sync::oneshot;

use super::space::Space;
use super::sweep::{Passage, Sweeper};
use super::{Job, Shared};
use crate::segments::Segments;

/// Writes that are waiting share one flush of the index, but none waits longer than this for it.
const FLUSH_WITHIN: Duration = Duration::from_millis(5);
/// Keeps a failing disk from failing the master's retries as fast as they come.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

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
    space: Space,
    sweeper: Sweeper,
    /// Reports that wait for the flush, so that what the master hears of survives a kill.
    unflushed: Vec<(oneshot::Sender<Vec<Report>>, Vec<Report>)>,
    failing: bool,
}

impl Writer {
    pub fn new(shared: Arc<Shared>, space: Space) -> Self {
        Self { shared, space, sweeper: Sweeper::new(), unflushed: Vec::new(), failing: false }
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
            if let Err(error) = applied.and(self.report()) {
                if !std::mem::replace(&mut self.failing, true) {
                    let path = self.shared.directory.path();
                    tracing::warn!(?path, %error, "a disk fails to write; puts go on without it");
                }
                std::thread::sleep(PAUSE_AFTER_FAILURE);
            }
        }
    }

    fn write(&mut self, Batch { segments, jobs, done }: Batch) -> io::Result<()> {
        let (mut passages, mut reports) = (Vec::new(), Vec::new());
        for job in &jobs {
            match self.space.take(job.size) {
                Some(extents) => passages.push(Passage::new(job, job.makes, extents)),
                None => reports.push(Report::Copied(job.makes, Copied::Failed)),
            }
        }
        if !reports.is_empty() {
            // The master sends only what fits, so some of what is here is not wanted any more.
            self.shared.untidy.notify_one();
        }
        let mut written = self.sweeper.write(&self.shared.files, &segments, &mut passages);
        for passage in passages {
            let (replica, outcome) = (passage.job.makes, passage.outcome());
            let mut unused = None;
            if written.is_ok() && outcome != Copied::Failed {
                written = self.shared.index.insert(replica, &passage.extents).map(|it| unused = it);
            }
            if written.is_err() || outcome == Copied::Failed {
                unused = Some(passage.extents);
            }
            self.space.release(&unused.unwrap_or_default());
            reports.push(Report::Copied(replica, outcome));
        }
        written?;
        self.failing = false;
        self.unflushed.push((done, reports));
        Ok(())
    }

    fn discard(&mut self, replicas: &[ReplicaId]) -> io::Result<()> {
        for &replica in replicas {
            self.space.release(&self.shared.index.remove(replica)?.unwrap_or_default());
        }
        Ok(())
    }

    fn report(&mut self) -> io::Result<()> {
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
    let mut sweeper = Sweeper::new();
    while let Ok(Batch { segments, jobs, done }) = batches.recv()
        && !shared.stopping.load(Ordering::Relaxed)
    {
        // With no extents, a replica that the index lacks fails its checksum like any other.
        let passage = |job| {
            let &Job { source, .. } = job;
            let (replica, _) = source?;
            let extents = shared.index.get(replica).ok().flatten().unwrap_or_default();
            Some(Passage::new(job, replica, extents))
        };
        let mut passages: Vec<Passage> = jobs.iter().filter_map(passage).collect();
        sweeper.read(&shared.files, &segments, &mut passages);

        let (mut reports, mut damaged) = (Vec::new(), Vec::new());
        for passage in &passages {
            let outcome = passage.outcome();
            reports.push(Report::Copied(passage.job.makes, outcome));
            if outcome == Copied::SourceDamaged && !passage.extents.is_empty() {
                damaged.extend(passage.job.source.map(|(replica, _)| replica));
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
