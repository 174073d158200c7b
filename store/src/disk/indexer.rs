//! The thread that owns a disk's free space and changes its index. It gives each demotion its
//! extents, hands it to the writers, and records it once they are done.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, at, never, select_biased};
use kvmesh_protocol::{Copied, DISK_BLOCK_BYTES, ReplicaId, Report};
use tokio::sync::oneshot;

use super::io::IoBuffer;
use super::space::FreeSpace;
use super::workers::{Batch, Change, Shared, Write, Written};

/// The most batches that the writers have at once. They must not run dry during a flush.
pub const MAX_WRITING: usize = 32;
/// Group commit: finished writes share one flush of the index, which is due this long after the
/// first.
const FLUSH_WITHIN: Duration = Duration::from_millis(5);
/// How often a failing disk is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// The free space that the index needs before it is reopened. Until then the broken one still
/// serves reads, which a failed reopening would end.
const INDEX_ROOM_BYTES: usize = 2 << 20;

pub struct Indexer {
    shared: Arc<Shared>,
    space: FreeSpace,
    buffer: IoBuffer,
    writes: Sender<Write>,
    written: Receiver<Written>,
    /// The batches that the writers have. Their extents are neither free nor in the index.
    writing: usize,
    /// Reports that are held until the index is flushed, so that a replica which the master knows
    /// of survives a kill.
    unflushed: Vec<(oneshot::Sender<Vec<Report>>, Vec<Report>)>,
    flush_due: Option<Instant>,
}

impl Indexer {
    pub fn new(
        shared: Arc<Shared>,
        space: FreeSpace,
        writes: Sender<Write>,
        written: Receiver<Written>,
    ) -> Self {
        let (buffer, unflushed) = (IoBuffer::new(), Vec::new());
        Self { shared, space, buffer, writes, written, writing: 0, unflushed, flush_due: None }
    }

    pub fn run(mut self, changes: &Receiver<Change>) {
        while let Err(error) = self.serve(changes) {
            let path = self.shared.directory.path();
            tracing::warn!(?path, %error, "a disk fails to write; puts go on without it");
            self.drain();
            if self.wait_for_recovery(error, changes).is_none() {
                return;
            }
            tracing::warn!(path = ?self.shared.directory.path(), "a disk writes again");
        }
    }

    /// Runs until the disk fails or is dropped.
    fn serve(&mut self, changes: &Receiver<Change>) -> io::Result<()> {
        let no_changes = never();
        while !self.shared.stopping.load(Ordering::Relaxed) {
            let admitted = if self.writing < MAX_WRITING { changes } else { &no_changes };
            let flush_due = self.flush_due.map_or_else(never, at);
            select_biased! {
                recv(flush_due) -> _ => self.flush_and_report()?,
                recv(self.written) -> written => match written {
                    Ok(written) => self.record(written)?,
                    Err(_) => break,
                },
                recv(admitted) -> change => match change {
                    Ok(Change::Write(batch)) => self.start(batch),
                    Ok(Change::Discard(replicas)) => self.discard(&replicas)?,
                    Err(_) => break,
                },
            }
            if self.writing == 0 && changes.is_empty() {
                self.flush_and_report()?;
            }
        }
        Ok(())
    }

    /// Waits for the writers after a failure. Recovery may work out the free space anew, and would
    /// then give out the extents that they are still writing. Further errors add nothing.
    fn drain(&mut self) {
        while self.writing > 0
            && let Ok(written) = self.written.recv()
        {
            let _ = self.record(written);
        }
        let _ = self.flush_and_report();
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

    fn start(&mut self, batch: Batch) {
        let places: Vec<_> = batch.jobs.iter().map(|job| self.space.take(job.size)).collect();
        if places.contains(&None) {
            // The master sends only what fits, so the disk must hold replicas that it has
            // forgotten.
            self.shared.audit_needed.notify_one();
        }
        // The writers end only when the disk is dropped.
        self.writing += usize::from(self.writes.send(Write { batch, places }).is_ok());
    }

    /// Indexes the objects that were written, and frees the extents of the others.
    fn record(&mut self, Written { write, outcomes }: Written) -> io::Result<()> {
        self.writing -= 1;
        let Write { batch: Batch { jobs, done, .. }, places } = write;
        let (mut result, mut outcomes) = match outcomes {
            Ok(outcomes) => (Ok(()), outcomes.into_iter()),
            Err(error) => (Err(error), Vec::new().into_iter()),
        };
        let mut reports = Vec::with_capacity(jobs.len());
        for (job, place) in jobs.iter().zip(places) {
            let outcome = place.as_ref().and_then(|_| outcomes.next()).unwrap_or(Copied::Failed);
            let (extents, mut unused) = (place.unwrap_or_default(), None);
            if result.is_ok() && outcome != Copied::Failed {
                result = self.shared.index.insert(job.makes, &extents).map(|it| unused = it);
            }
            if result.is_err() || outcome == Copied::Failed {
                unused = Some(extents);
            }
            self.space.release(&unused.unwrap_or_default());
            reports.push(Report::Copied(job.makes, outcome));
        }
        result?;
        self.unflushed.push((done, reports));
        self.flush_due.get_or_insert_with(|| Instant::now() + FLUSH_WITHIN);
        Ok(())
    }

    fn discard(&mut self, replicas: &[ReplicaId]) -> io::Result<()> {
        for &replica in replicas {
            self.space.release(&self.shared.index.remove(replica)?.unwrap_or_default());
        }
        Ok(())
    }

    fn flush_and_report(&mut self) -> io::Result<()> {
        self.flush_due = None;
        let unflushed = std::mem::take(&mut self.unflushed);
        if !unflushed.is_empty() {
            self.shared.index.flush()?;
        }
        unflushed.into_iter().for_each(|(done, reports)| drop(done.send(reports)));
        Ok(())
    }
}
