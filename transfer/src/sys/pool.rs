//! A thread pool for fork-join work that borrows from the caller's stack.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::sync::{
    AtomicBool, AtomicUsize, Mutex, Receiver, RwLock, SPIN_BEFORE_PARK, Sender, bounded, thread,
};
use super::threads::Threads;
use crate::{Error, Result};

/// The length of the workers' queue. A caller that finds it full works alone.
const MAX_QUEUED_TASKS: usize = 256;

/// How often a caller that waits for workers polls.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

type Work<'a> = dyn Fn(usize) -> Result<()> + Sync + 'a;

/// One call to [`ThreadPool::run`]. It is queued once for each worker that it could use.
struct Task {
    /// Not really static: valid only while a claimed part is unfinished.
    work: *const Work<'static>,
    parts: usize,
    claimed: AtomicUsize,
    finished: AtomicUsize,
    failed: AtomicBool,
    error: Mutex<Option<Error>>,
    caller: thread::Thread,
}

// SAFETY: `work` points to a `Sync` closure, and the other fields are `Send` and `Sync`.
unsafe impl Send for Task {}
// SAFETY: as above.
unsafe impl Sync for Task {}

impl Task {
    /// Runs parts until all are claimed. Returns true if this thread finished the last one.
    fn run_parts(&self) -> bool {
        let mut was_last = false;
        loop {
            let part = self.claimed.fetch_add(1, Ordering::Relaxed);
            if part >= self.parts {
                return was_last;
            }
            if !self.failed.load(Ordering::Relaxed) {
                // SAFETY: `ThreadPool::run` does not return until this part counts as finished.
                let outcome = catch_unwind(AssertUnwindSafe(|| unsafe { (*self.work)(part) }));
                if let Err(error) = outcome.unwrap_or_else(|_| Err(Error::panicked())) {
                    self.fail(error);
                }
            }
            was_last = self.finished.fetch_add(1, Ordering::AcqRel) + 1 == self.parts;
        }
    }

    /// Keeps the first error, and marks it if any failed write may still land.
    fn fail(&self, error: Error) {
        self.failed.store(true, Ordering::Relaxed);
        let mut first = self.error.lock();
        let in_flight = error.may_still_land();
        *first = Some(first.take().unwrap_or(error).landing_if(in_flight));
    }
}

/// Workers that are spawned on demand. The calling thread takes parts too and never waits for a
/// worker to become free, so one stuck task cannot block another.
pub(crate) struct ThreadPool {
    name: &'static str,
    max_workers: usize,
    workers: AtomicUsize,
    /// Queue entries that are waiting or running: how many workers could be busy.
    demand: Arc<AtomicUsize>,
    sender: RwLock<Option<Sender<Arc<Task>>>>,
    queue: Receiver<Arc<Task>>,
    threads: Threads,
}

impl ThreadPool {
    pub fn new(name: &'static str, max_workers: usize, threads: Threads) -> Self {
        let (sender, queue) = bounded(MAX_QUEUED_TASKS);
        let (workers, demand) = (AtomicUsize::new(0), Arc::new(AtomicUsize::new(0)));
        let sender = RwLock::new(Some(sender));
        Self { name, max_workers, workers, demand, sender, queue, threads }
    }

    /// Calls `work` for each index below `parts`, on this thread and on workers, and returns when
    /// no call is running. An error stops further parts from starting.
    pub fn run(&self, parts: usize, work: &Work<'_>) -> Result<()> {
        self.run_polling(parts, work, &|| {})
    }

    /// [`Self::run`] for parts that wait for a peer. While only workers are left, this thread calls
    /// `poll`, because some cancellations, such as Ctrl-C in Python, show on no other thread.
    pub fn run_polling(&self, parts: usize, work: &Work<'_>, poll: &dyn Fn()) -> Result<()> {
        if parts <= 1 || self.max_workers == 0 {
            return (0..parts).try_for_each(work);
        }
        let task = Arc::new(Task {
            // SAFETY: only the lifetime changes, and the wait below outlasts every use.
            work: unsafe { std::mem::transmute::<*const Work<'_>, *const Work<'static>>(work) },
            parts,
            claimed: AtomicUsize::new(0),
            finished: AtomicUsize::new(0),
            failed: AtomicBool::new(false),
            error: Mutex::new(None),
            caller: thread::current(),
        });
        (0..self.max_workers.min(parts - 1)).for_each(|_| self.enqueue(&task));
        task.run_parts();
        let start = Instant::now();
        while task.finished.load(Ordering::Acquire) < parts {
            if start.elapsed() < SPIN_BEFORE_PARK {
                std::hint::spin_loop();
                continue;
            }
            // Unwinding from here would leave the workers with a dangling `work`.
            if catch_unwind(AssertUnwindSafe(poll)).is_err() {
                task.fail(Error::panicked());
            }
            thread::park_timeout(POLL_INTERVAL);
        }
        task.error.lock().take().map_or(Ok(()), Err)
    }

    /// Lets the workers exit. Later tasks run on their callers alone.
    pub fn shutdown(&self) {
        self.sender.write().take();
    }

    fn enqueue(&self, task: &Arc<Task>) {
        let demand = self.demand.fetch_add(1, Ordering::Relaxed) + 1;
        if self.sender.read().as_ref().is_none_or(|it| it.try_send(task.clone()).is_err()) {
            self.demand.fetch_sub(1, Ordering::Relaxed);
            return;
        }
        let grow = |workers| (workers < demand.min(self.max_workers)).then_some(workers + 1);
        if self.workers.fetch_update(Ordering::Relaxed, Ordering::Relaxed, grow).is_ok() {
            let (queue, demand) = (self.queue.clone(), self.demand.clone());
            let spawned = self.threads.spawn(self.name, move || {
                while let Ok(task) = queue.recv() {
                    let was_last = task.run_parts();
                    demand.fetch_sub(1, Ordering::Relaxed);
                    if was_last {
                        task.caller.unpark();
                    }
                }
            });
            // Callers run its parts, and a later task tries again.
            if spawned.is_err() {
                self.workers.fetch_sub(1, Ordering::Relaxed);
            }
        }
    }
}
