//! The threads that an engine owns, and ways for them to wait.

use std::sync::{Arc, Condvar, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::types::POLL_INTERVAL;
use crate::{Error, ErrorKind, Result};

/// An engine's threads, which are all joined when it closes.
#[derive(Clone)]
pub(crate) struct Threads(Arc<Mutex<Option<Vec<JoinHandle<()>>>>>);

impl Threads {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Some(Vec::new()))))
    }

    pub fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut handles = self.0.lock();
        let closed = || Error::new(ErrorKind::Closed, "the transfer engine is closed");
        let handles = handles.as_mut().ok_or_else(closed)?;
        let spawned = thread::Builder::new().name(format!("kvmesh-{name}")).spawn(work);
        handles.push(spawned.map_err(|error| Error::exhausted("start a thread", error))?);
        Ok(())
    }

    /// Drops the handles of finished threads.
    pub fn reap(&self) {
        self.0.lock().iter_mut().for_each(|handles| handles.retain(|it| !it.is_finished()));
    }

    /// Joins every thread, and refuses to spawn more.
    pub fn join(&self) {
        let handles = self.0.lock().take().unwrap_or_default();
        for handle in handles.into_iter().filter(|it| it.thread().id() != thread::current().id()) {
            // A panic has been reported by its own thread.
            let _ = handle.join();
        }
    }
}

/// A mutex with a condition variable, both from `std`. `parking_lot` keeps parked threads in one
/// global table, and a forked child that inherits entries for threads it does not have is
/// corrupted. So long waits use this instead.
#[derive(Debug, Default)]
pub(crate) struct Monitor<T> {
    value: std::sync::Mutex<T>,
    changed: Condvar,
}

impl<T> Monitor<T> {
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.value.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn wait_while(
        &self,
        limit: Instant,
        idle: impl FnMut(&mut T) -> bool,
    ) -> MutexGuard<'_, T> {
        let time = limit.saturating_duration_since(Instant::now());
        let waited = self.changed.wait_timeout_while(self.lock(), time, idle);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn wake(&self) {
        self.changed.notify_all();
    }
}

/// How many threads can run at once.
pub(crate) fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Polls `done` with exponential backoff. Returns false if the deadline passed first.
pub(crate) fn poll_until(deadline: Option<Instant>, mut done: impl FnMut() -> bool) -> bool {
    let mut pause = Duration::from_micros(20);
    while !done() {
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return false;
        }
        thread::sleep(pause);
        pause = (pause * 2).min(POLL_INTERVAL);
    }
    true
}
