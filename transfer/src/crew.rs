//! Threads that help a caller through the parts of a large job.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::{Mutex, RwLock};

use crate::threads::Threads;
use crate::{Error, Result};

/// The most calls for help that may wait. A caller that finds no room works alone.
const MAX_QUEUED_CALLS: usize = 256;

/// A helper's last part usually ends sooner than a sleeping caller could be woken.
const SPIN: Duration = Duration::from_micros(50);

type Work<'a> = dyn Fn(usize) -> Result<()> + Sync + 'a;

struct Shift {
    /// Not really static: valid only while a claimed part is unfinished.
    work: *const Work<'static>,
    parts: usize,
    claimed: AtomicUsize,
    finished: AtomicUsize,
    failed: AtomicBool,
    error: Mutex<Option<Error>>,
    caller: Thread,
}

// SAFETY: `work` points to a `Sync` closure, and the other fields are `Send` and `Sync`.
unsafe impl Send for Shift {}
// SAFETY: as above.
unsafe impl Sync for Shift {}

impl Shift {
    /// Works until no part is unclaimed. True if it finished the last one.
    fn attend(&self) -> bool {
        let mut was_last = false;
        loop {
            let part = self.claimed.fetch_add(1, Ordering::Relaxed);
            if part >= self.parts {
                return was_last;
            }
            if !self.failed.load(Ordering::Relaxed) {
                // SAFETY: `Crew::run` keeps the closure alive until this part counts as finished.
                let outcome = catch_unwind(AssertUnwindSafe(|| unsafe { (*self.work)(part) }));

                if let Err(error) = outcome.unwrap_or_else(|_| Err(Error::panicked())) {
                    self.fail(error);
                }
            }
            was_last = self.finished.fetch_add(1, Ordering::AcqRel) + 1 == self.parts;
        }
    }

    fn fail(&self, error: Error) {
        self.failed.store(true, Ordering::Relaxed);
        let mut first = self.error.lock();
        let in_flight = error.may_still_land();
        *first = Some(first.take().unwrap_or(error).landing_if(in_flight));
    }
}

/// Helpers that start when first needed. A caller never waits for one to become free, so a job
/// that is stuck cannot hold up another.
pub(crate) struct Crew {
    name: &'static str,
    max_helpers: usize,
    helpers: AtomicUsize,
    /// Calls for help that are queued or being answered.
    wanted: Arc<AtomicUsize>,
    calls: RwLock<Option<Sender<Arc<Shift>>>>,
    queue: Receiver<Arc<Shift>>,
    threads: Threads,
}

impl Crew {
    pub fn new(name: &'static str, max_helpers: usize, threads: Threads) -> Self {
        let (calls, queue) = crossbeam_channel::bounded(MAX_QUEUED_CALLS);
        let (helpers, wanted) = Default::default();
        Self { name, max_helpers, helpers, wanted, calls: RwLock::new(Some(calls)), queue, threads }
    }

    /// Runs `work` for each of `parts`, on the calling thread and on helpers, and returns when none
    /// is running. After an error no further part starts.
    pub fn run(&self, parts: usize, work: &Work<'_>) -> Result<()> {
        if parts <= 1 || self.max_helpers == 0 {
            return (0..parts).try_for_each(work);
        }
        let shift = Arc::new(Shift {
            // SAFETY: only the lifetime changes, and the wait below outlasts every use.
            work: unsafe { std::mem::transmute::<*const Work<'_>, *const Work<'static>>(work) },
            parts,
            claimed: AtomicUsize::new(0),
            finished: AtomicUsize::new(0),
            failed: AtomicBool::new(false),
            error: Mutex::new(None),
            caller: thread::current(),
        });
        (0..self.max_helpers.min(parts - 1)).for_each(|_| self.call_helper(&shift));
        shift.attend();
        let start = Instant::now();
        while shift.finished.load(Ordering::Acquire) < parts {
            if start.elapsed() < SPIN { std::hint::spin_loop() } else { thread::park() }
        }
        shift.error.lock().take().map_or(Ok(()), Err)
    }

    /// Lets the helpers end.
    pub fn dismiss(&self) {
        self.calls.write().take();
    }

    fn call_helper(&self, shift: &Arc<Shift>) {
        let wanted = self.wanted.fetch_add(1, Ordering::Relaxed) + 1;
        if self.calls.read().as_ref().is_none_or(|calls| calls.try_send(shift.clone()).is_err()) {
            self.wanted.fetch_sub(1, Ordering::Relaxed);
            return;
        }
        let hire = |helpers| (helpers < wanted.min(self.max_helpers)).then_some(helpers + 1);
        if self.helpers.fetch_update(Ordering::Relaxed, Ordering::Relaxed, hire).is_ok() {
            let (queue, wanted) = (self.queue.clone(), self.wanted.clone());
            // Without the thread, callers do its share.
            let _ = self.threads.spawn(self.name, move || {
                for shift in queue {
                    let was_last = shift.attend();
                    wanted.fetch_sub(1, Ordering::Relaxed);
                    if was_last {
                        shift.caller.unpark();
                    }
                }
            });
        }
    }
}
