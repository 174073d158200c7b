//! Transfers that run while the caller carries on.

use std::collections::VecDeque;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::patience::Patience;
use crate::peer::Terms;
use crate::route::Plan;
use crate::threads::{Monitor, Origin};
use crate::{Batch, Cancel, Error, Peer, Piece, Region, Result, Transport, notice};

/// The most submissions that wait for one peer. Further ones are refused.
const MAX_QUEUED_SUBMISSIONS: usize = 4096;

/// How long a peer's thread waits for more work before it ends.
const LINGER: Duration = Duration::from_millis(100);

struct Step {
    /// Lacks its pieces.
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
    /// Adds a batch as [`Peer::transfer`] takes it. It follows the work that is on `batch.stream`
    /// at this moment.
    ///
    /// # Safety
    /// As for [`Peer::transfer`], until the submission has finished or is dropped unsubmitted.
    pub unsafe fn with(self, batch: &Batch) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { self.add(batch, batch.pieces.to_vec(), None) }
    }

    /// Adds a batch as [`Peer::transfer_region`] takes it, and keeps `local` until it has finished.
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

    fn run(self, peer: &Peer, terms: &Terms, abandoned: &Cancel) -> Result<Transport> {
        let closed = &peer.0.core.closed;
        let mut slowest = None;
        for Step { batch, pieces, cancel, plan, .. } in &self.steps {
            let batch = Batch { pieces, cancel: cancel.as_ref(), ..*batch };
            let patience = Patience::of(&batch, closed).or(abandoned);
            // SAFETY: whoever added the step vouched for it.
            let transport = unsafe { peer.run(&batch, plan, terms, &patience)? };
            slowest = Some(transport.slower(slowest.unwrap_or(transport)));
        }
        if let Some((body, deadline)) = &self.notice {
            peer.send_notice(body, terms, &Patience::until(*deadline, closed).or(abandoned))?;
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
    origin: Origin,
}

/// A submission on its way. Dropping this lets it run on.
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
        if let Err(error) = self.0.origin.check() {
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
    waiting: VecDeque<(Submission, Terms, Pending)>,
    attended: bool,
}

/// One peer's submissions. Each peer has its own thread, so that a slow one delays no other.
#[derive(Default)]
pub(crate) struct Queue(Monitor<Backlog>);

impl Peer {
    /// Starts `submission` and returns at once. Submissions to one peer run in order, and one that
    /// fails does not stop the next.
    pub fn submit(&self, submission: Submission) -> Result<Pending> {
        let (core, queue) = (&self.0.core, &self.0.queue.0);
        core.check_open()?;
        if submission.steps.is_empty() {
            return Err(empty());
        }
        let mut backlog = queue.lock();
        if backlog.waiting.len() >= MAX_QUEUED_SUBMISSIONS {
            let cause = format!("{MAX_QUEUED_SUBMISSIONS} are queued for that peer; wait for some");
            return Err(Error::exhausted("submit", cause));
        }
        if !backlog.attended {
            let peer = self.clone();
            core.threads.spawn("submit", move || peer.attend())?;
            backlog.attended = true;
        }
        let (outcome, cancel) = Default::default();
        let pending = Pending(Arc::new(Progress { outcome, cancel, origin: core.origin }));
        backlog.waiting.push_back((submission, self.terms(), pending.clone()));
        queue.wake();
        Ok(pending)
    }

    fn attend(&self) {
        loop {
            let idle = |backlog: &mut Backlog| backlog.waiting.is_empty();
            let mut backlog = self.0.queue.0.wait_while(Instant::now() + LINGER, idle);
            let Some((submission, terms, Pending(progress))) = backlog.waiting.pop_front() else {
                backlog.attended = false;
                return;
            };
            drop(backlog);
            let run = AssertUnwindSafe(|| submission.run(self, &terms, &progress.cancel));
            *progress.outcome.lock() =
                Some(catch_unwind(run).unwrap_or_else(|_| Err(Error::panicked())));
            progress.outcome.wake();
        }
    }
}
