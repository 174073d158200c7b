//! The threads that wait for the disk, so that the serving thread never does.

use std::net::{Shutdown, TcpStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender};
use kvmesh_protocol::MasterId;
use kvmesh_protocol::wire::frame;
use kvmesh_protocol::wire::stream::Stream;
use prometheus_client::metrics::histogram::Histogram;
use raft_engine::LogBatch;

use super::data_dir::{DataDir, Identity};
use crate::MasterError;
use crate::raft::{DiskWork, Input, SnapshotMeta};
use crate::state::Snapshot;

/// The most bytes of appends that share one sync (group commit).
const MAX_BATCH_BYTES: usize = 16 << 20;

type Outcome = Result<Input, MasterError>;

/// Work for the disk.
pub(crate) enum Job {
    Log(DiskWork),
    SaveIdentity(Identity),
    /// Makes an empty directory a founder's.
    Initialise(Identity, SnapshotMeta, Snapshot),
    Save(SnapshotMeta, Snapshot),
    /// Reads a leader's snapshot from this connection, in place of any that is being read.
    Receive {
        from: MasterId,
        term: u64,
        stream: Stream<TcpStream>,
    },
}

/// The handle on the writing thread. Dropping it finishes the log's writes, cancels the rest, and
/// frees the directory.
pub(crate) struct DiskWriter {
    /// The node bounds what it queues here.
    jobs: Option<Sender<Job>>,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    dir: DataDir,
    report: Box<dyn Fn(Outcome) + Send + Sync>,
    is_stopping: AtomicBool,
}

impl DiskWriter {
    /// Outcomes go to `report`, on any thread. An error is fatal.
    pub fn start(
        dir: DataDir,
        sync_seconds: Histogram,
        report: impl Fn(Outcome) + Send + Sync + 'static,
    ) -> Result<Self, MasterError> {
        let shared = Arc::new(Shared { dir, report: Box::new(report), is_stopping: false.into() });
        let (jobs, queue) = crossbeam_channel::unbounded();
        let mut writer =
            Writer { shared: shared.clone(), sync_seconds, helpers: Vec::new(), receiving: None };
        let thread = shared.spawn("kvmesh-log", move |_| writer.run(&queue))?;
        Ok(Self { jobs: Some(jobs), shared, thread: Some(thread) })
    }

    pub fn submit(&self, job: Job) {
        // The thread ends early only after it has reported a fault.
        if let Some(jobs) = &self.jobs {
            _ = jobs.send(job);
        }
    }
}

impl Drop for DiskWriter {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, Ordering::Relaxed);
        self.jobs = None;
        _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }

    fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Self) -> Result<(), MasterError> + Send + 'static,
    ) -> Result<JoinHandle<()>, MasterError> {
        let shared = self.clone();
        let guarded = move || {
            // Raft-engine panics when a sync fails.
            let outcome = catch_unwind(AssertUnwindSafe(|| work(&shared)))
                .unwrap_or_else(|_| Err(shared.dir.failed("a write or read did not complete")));
            outcome.unwrap_or_else(|error| (shared.report)(Err(error)));
        };
        thread::Builder::new().name(name.into()).spawn(guarded).map_err(MasterError::internal)
    }
}

struct Writer {
    shared: Arc<Shared>,
    sync_seconds: Histogram,
    /// Threads that read or write snapshots, or delete old files.
    helpers: Vec<JoinHandle<()>>,
    receiving: Option<(TcpStream, JoinHandle<()>)>,
}

impl Writer {
    fn run(&mut self, queue: &Receiver<Job>) -> Result<(), MasterError> {
        let mut next = None;
        while let Some(job) = next.take().or_else(|| queue.recv().ok()) {
            next = self.perform(job, queue)?;
        }
        Ok(())
    }

    /// Does `job` and any appends that can share its sync. Returns a job that could not.
    fn perform(&mut self, job: Job, queue: &Receiver<Job>) -> Result<Option<Job>, MasterError> {
        let (mut batch, mut next) = (LogBatch::default(), None);
        match job {
            Job::Log(DiskWork::Append(mut append)) => {
                let installed = append.installed;
                self.shared.dir.stage(&mut batch, &append)?;
                while next.is_none() && batch.approximate_size() < MAX_BATCH_BYTES {
                    match queue.try_recv() {
                        Ok(Job::Log(DiskWork::Append(more))) if more.installed.is_none() => {
                            self.shared.dir.stage(&mut batch, &more)?;
                            append = more;
                        }
                        Ok(other) => next = Some(other),
                        Err(_) => break,
                    }
                }
                let began = Instant::now();
                self.shared.dir.write(batch)?;
                (self.shared.report)(Ok(Input::Written(append.number)));
                self.sync_seconds.observe(began.elapsed().as_secs_f64());
                installed.map_or(Ok(()), |index| self.delete_obsolete(index))?;
            }
            Job::Log(DiskWork::Compact(index)) => {
                DataDir::compact(&mut batch, index);
                self.shared.dir.write(batch)?;
                self.delete_obsolete(index)?;
            }
            Job::Log(DiskWork::Reload { attempt, index }) => self.spawn_helper(move |it| {
                let state = it.dir.rebuild(index, || it.is_stopping());
                (it.report)(Ok(Input::Reloaded { attempt, state }));
                Ok(())
            })?,
            Job::SaveIdentity(identity) => {
                self.shared.dir.save_identity(&identity)?;
            }
            Job::Initialise(identity, meta, chunks) => {
                self.shared.dir.initialise(&identity, &meta, chunks)?;
                self.delete_obsolete(meta.index)?;
            }
            Job::Save(meta, chunks) => self.spawn_helper(move |it| {
                let bytes = it.dir.save_snapshot(&meta, chunks, || it.is_stopping())?;
                (it.report)(Ok(Input::SnapshotSaved { index: meta.index, bytes }));
                Ok(())
            })?,
            Job::Receive { from, term, stream } => self.receive(from, term, stream)?,
        }
        Ok(next)
    }

    fn delete_obsolete(&mut self, index: u64) -> Result<(), MasterError> {
        self.spawn_helper(move |it| it.dir.delete_obsolete(index))
    }

    fn spawn_helper(
        &mut self,
        work: impl FnOnce(&Shared) -> Result<(), MasterError> + Send + 'static,
    ) -> Result<(), MasterError> {
        self.helpers.retain(|helper| !helper.is_finished());
        self.helpers.push(self.shared.spawn("kvmesh-snapshot", work)?);
        Ok(())
    }

    fn receive(
        &mut self,
        from: MasterId,
        term: u64,
        mut stream: Stream<TcpStream>,
    ) -> Result<(), MasterError> {
        // Out of descriptors. The leader will try again.
        let Ok(handle) = stream.socket.try_clone() else { return Ok(()) };
        let earlier = self.cancel_receiving();
        let thread = self.shared.spawn("kvmesh-snapshot", move |it| {
            _ = earlier.map(JoinHandle::join);
            match it.dir.receive_snapshot(&mut stream)? {
                Ok(snapshot) => {
                    (it.report)(Ok(Input::SnapshotReceived {
                        from,
                        term,
                        snapshot: snapshot.into(),
                    }));
                    _ = frame::write(&mut stream, &());
                }
                Err(error) => tracing::warn!("dropped a snapshot from master {from}: {error}"),
            }
            _ = stream.socket.shutdown(Shutdown::Both);
            Ok(())
        })?;
        self.receiving = Some((handle, thread));
        Ok(())
    }

    fn cancel_receiving(&mut self) -> Option<JoinHandle<()>> {
        let (stream, thread) = self.receiving.take()?;
        _ = stream.shutdown(Shutdown::Both);
        Some(thread)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        for thread in self.cancel_receiving().into_iter().chain(self.helpers.drain(..)) {
            _ = thread.join();
        }
    }
}
