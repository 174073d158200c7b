//! The threads that an engine owns, and the process that they belong to.

use std::sync::{Arc, Condvar, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::patience::TICK;
use crate::{Error, ErrorKind, Result};

/// The process that made something. A forked child inherits neither its threads nor its mappings,
/// and shares its sockets, so it must neither use it nor tear it down.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin(u32);

impl Origin {
    pub fn here() -> Self {
        Self(std::process::id())
    }

    pub fn is_here(self) -> bool {
        self.0 == std::process::id()
    }

    pub fn check(self) -> Result<()> {
        let text = "this transfer engine was inherited through a fork; start one in this process";
        self.is_here().then_some(()).ok_or_else(|| Error::new(ErrorKind::Closed, text))
    }
}

/// Threads that are joined together.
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

    /// Forgets those that have ended.
    pub fn reap(&self) {
        self.0.lock().iter_mut().for_each(|handles| handles.retain(|it| !it.is_finished()));
    }

    /// Waits for them all, and starts no more.
    pub fn join(&self) {
        let handles = self.0.lock().take().unwrap_or_default();
        for handle in handles.into_iter().filter(|it| it.thread().id() != thread::current().id()) {
            // A panic has been reported by its own thread.
            let _ = handle.join();
        }
    }
}

/// A value that threads wait on. `parking_lot` lists its sleepers in one table for the process,
/// where those that a fork leaves behind would corrupt the child, so long waits avoid it.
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

/// Asks `done` at growing intervals. False if the deadline came first.
pub(crate) fn poll_until(deadline: Option<Instant>, mut done: impl FnMut() -> bool) -> bool {
    let mut pause = Duration::from_micros(20);
    while !done() {
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return false;
        }
        thread::sleep(pause);
        pause = (pause * 2).min(TICK);
    }
    true
}
