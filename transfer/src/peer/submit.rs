//! Transfers that run in the background.

use std::collections::VecDeque;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvmesh_wire::ForkGuard;

use super::plan::Plan;
use super::remote::{CallScope, RemoteEngine};
use crate::control::notice;
use crate::sys::threads::Monitor;
use crate::types::{Deadline, check_not_forked};
use crate::{Batch, Cancel, Error, Piece, Region, Result, Transport};

/// The most submissions that wait for one peer. Further ones are refused.
const MAX_QUEUED_SUBMISSIONS: usize = 4096;

/// How long a peer's thread waits for more work before it ends.
const IDLE_TIMEOUT: Duration = Duration::from_millis(100);

struct Step {
    /// Without its borrowed parts, which the next two fields own.
    batch: Batch<'static>,
    pieces: Vec<Piece>,
    cancel: Option<Cancel>,
    plan: Plan,
    _local: Option<Arc<Region>>,
}

/// Batches to run one after another, and a notice to send once all have landed.
#[derive(Default)]
pub struct Submission {
    steps: Vec<Step>,
    notice: Option<(Vec<u8>, Instant)>,
}

impl Submission {
    /// Adds a batch as [`Peer::transfer`](crate::Peer::transfer) takes it. It follows the work that
    /// is on `batch.stream` at this moment.
    ///
    /// # Safety
    /// As for `Peer::transfer`, until the submission has finished or is dropped unsubmitted.
    pub unsafe fn with(self, batch: &Batch) -> Result<Self> {
        // SAFETY: guaranteed by the caller.
        unsafe { self.add(batch, batch.pieces.to_vec(), None) }
    }

    /// Adds a batch as [`Peer::transfer_region`](crate::Peer::transfer_region) takes it, and keeps
    /// `local` until it has finished.
    pub fn with_region(self, local: &Arc<Region>, batch: &Batch) -> Result<Self> {
        let (pieces, memory) = local.resolve(batch)?;
        // SAFETY: the pieces lie in `local`, which the step holds.
        unsafe { self.add(&Batch { memory, ..*batch }, pieces, Some(local.clone())) }
    }

    /// Sets the notice. The peer gets it only after every batch has succeeded, whichever transports
    /// carried them.
    pub fn with_notice(self, body: &[u8], deadline: Instant) -> Result<Self> {
        notice::check_size(body)?;
        Ok(Self { notice: Some((body.to_vec(), deadline)), ..self })
    }

    unsafe fn add(
        mut self,
        batch: &Batch,
        pieces: Vec<Piece>,
        _local: Option<Arc<Region>>,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for the stream.
        let plan = unsafe { Plan::new(&Batch { pieces: &pieces, ..*batch })? };
        let (cancel, batch) = (batch.cancel.cloned(), batch.without_borrows());
        self.steps.push(Step { batch, pieces, cancel, plan, _local });
        Ok(self)
    }

    fn run(
        self,
        remote: &RemoteEngine,
        scope: &CallScope,
        abandoned: &Cancel,
    ) -> Result<Transport> {
        let closed = &remote.local.workers.closed;
        let mut slowest = None;
        for Step { batch, pieces, cancel, plan, .. } in &self.steps {
            let batch = Batch { pieces, cancel: cancel.as_ref(), ..*batch };
            let deadline = Deadline::of(&batch, closed).or(abandoned);
            // SAFETY: whoever added the step vouched for it.
            let transport = unsafe { plan.run(remote, &batch, scope, &deadline)? };
            slowest = Some(transport.slower(slowest.unwrap_or(transport)));
        }
        if let Some((body, deadline)) = &self.notice {
            remote.notify(body, scope, &Deadline::until(*deadline, closed).or(abandoned))?;
        }
        slowest.ok_or_else(empty)
    }
}

fn empty() -> Error {
    Error::invalid("a submission needs a batch; `notify` sends a notice alone")
}

impl fmt::Debug for Submission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submission").field("batches", &self.steps.len()).finish_non_exhaustive()
    }
}

#[derive(Debug)]
struct Progress {
    outcome: Monitor<Option<Result<Transport>>>,
    cancel: Cancel,
    fork: ForkGuard,
}

/// A submission that is queued or running. Dropping this does not cancel it.
///
/// Once it has an outcome, nothing touches its local memory any more. Success names the slowest
/// transport that it used.
#[derive(Clone, Debug)]
pub struct Pending(Arc<Progress>);

impl Pending {
    /// Its outcome, if it has finished.
    pub fn poll(&self) -> Option<Result<Transport>> {
        self.wait_until(Instant::now())
    }

    /// Waits for it to finish, but not beyond `limit`, which does not cancel it.
    pub fn wait_until(&self, limit: Instant) -> Option<Result<Transport>> {
        if let Err(error) = check_not_forked(self.0.fork) {
            return Some(Err(error));
        }
        self.0.outcome.wait_while(limit, |outcome| outcome.is_none()).clone()
    }

    /// Waits for it to finish, which its deadlines and those of the submissions before it bound.
    pub fn wait(&self) -> Result<Transport> {
        loop {
            if let Some(outcome) = self.wait_until(Instant::now() + Duration::from_secs(3600)) {
                return outcome;
            }
        }
    }

    /// Starts cancellation. Its memory is in use until it has an outcome.
    pub fn cancel(&self) {
        self.0.cancel.cancel();
    }
}

#[derive(Default)]
struct Backlog {
    waiting: VecDeque<(Submission, CallScope, Pending)>,
    has_thread: bool,
}

/// One peer's submissions. Each peer has its own thread, so that a slow one delays no other.
#[derive(Default)]
pub(super) struct Queue(Monitor<Backlog>);

impl Queue {
    pub fn push(
        self: &Arc<Self>,
        remote: &Arc<RemoteEngine>,
        submission: Submission,
    ) -> Result<Pending> {
        let (local, queue) = (&remote.local, &self.0);
        local.check_open()?;
        if submission.steps.is_empty() {
            return Err(empty());
        }
        let mut backlog = queue.lock();
        if backlog.waiting.len() >= MAX_QUEUED_SUBMISSIONS {
            let cause = format!("{MAX_QUEUED_SUBMISSIONS} are queued for that peer; wait for some");
            return Err(Error::exhausted("submit", cause));
        }
        if !backlog.has_thread {
            let (queue, remote) = (self.clone(), remote.clone());
            local.workers.threads.spawn("submit", move || queue.drain(&remote))?;
            backlog.has_thread = true;
        }
        let (outcome, cancel) = Default::default();
        let pending = Pending(Arc::new(Progress { outcome, cancel, fork: local.fork }));
        backlog.waiting.push_back((submission, remote.begin_call(), pending.clone()));
        queue.wake();
        Ok(pending)
    }

    fn drain(&self, remote: &RemoteEngine) {
        loop {
            let idle = |backlog: &mut Backlog| backlog.waiting.is_empty();
            let mut backlog = self.0.wait_while(Instant::now() + IDLE_TIMEOUT, idle);
            let Some((submission, scope, Pending(progress))) = backlog.waiting.pop_front() else {
                backlog.has_thread = false;
                return;
            };
            drop(backlog);
            let run = AssertUnwindSafe(|| submission.run(remote, &scope, &progress.cancel));
            *progress.outcome.lock() =
                Some(catch_unwind(run).unwrap_or_else(|_| Err(Error::panicked())));
            progress.outcome.wake();
        }
    }
}
