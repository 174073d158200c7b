//! When to stop waiting.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use crate::{Batch, Cancel, Error, ErrorKind, Result};

/// The longest that a blocked call goes without looking at its [`Patience`].
pub(crate) const TICK: Duration = Duration::from_millis(10);

/// The limits on one call, shared by the threads that work on it.
#[derive(Default)]
pub(crate) struct Patience<'a> {
    deadline: Option<Instant>,
    stall: Option<(Duration, Instant)>,
    progress_nanos: AtomicU64,
    cancels: [Option<&'a Cancel>; 2],
    closed: Option<&'a Cancel>,
}

impl<'a> Patience<'a> {
    /// Lasts until the engine is `closed`.
    pub fn while_open(closed: &'a Cancel) -> Self {
        Self { closed: Some(closed), ..Self::default() }
    }

    /// Lasts until `deadline`, or until the engine is `closed`.
    pub fn until(deadline: Instant, closed: &'a Cancel) -> Self {
        Self { deadline: Some(deadline), ..Self::while_open(closed) }
    }

    pub fn of(batch: &Batch<'a>, closed: &'a Cancel) -> Self {
        let stall = batch.stall.map(|limit| (limit, Instant::now()));
        Self { stall, cancels: [batch.cancel, None], ..Self::until(batch.deadline, closed) }
    }

    /// Also ends with `cancel`.
    pub fn or(self, cancel: &'a Cancel) -> Self {
        Self { cancels: [self.cancels[0], Some(cancel)], ..self }
    }

    /// Fails once the call should stop. To be called between steps of work.
    pub fn check(&self) -> Result<()> {
        if self.cancels.iter().flatten().any(|cancel| cancel.is_cancelled()) {
            Err(Error::new(ErrorKind::Cancelled, "the transfer was cancelled"))
        } else if self.closed.is_some_and(Cancel::is_cancelled) {
            Err(Error::new(ErrorKind::Closed, "the transfer engine is closed; start another"))
        } else if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            Err(Error::new(ErrorKind::TimedOut, "the deadline passed; allow more time"))
        } else {
            Ok(())
        }
    }

    /// Notes that something moved.
    pub fn progress(&self) {
        if let Some((_, start)) = self.stall {
            self.progress_nanos.fetch_max(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
        }
    }

    /// [`Self::check`] after a wait that brought nothing. Only this reports a stall, so that time
    /// in which this process itself did not run is seldom blamed on the peer.
    pub fn idle(&self) -> Result<()> {
        self.check()?;
        let Some((limit, start)) = self.stall else { return Ok(()) };
        let progress = Duration::from_nanos(self.progress_nanos.load(Ordering::Relaxed));
        if start.elapsed().saturating_sub(progress) < limit {
            return Ok(());
        }
        let message = format!("nothing moved for {limit:?}; check the peer and the network");
        Err(Error::new(ErrorKind::TimedOut, message))
    }

    /// Takes a lock that is held across waits for a peer. It polls, for the reason given at
    /// [`Monitor`](crate::threads::Monitor).
    pub fn lock<'m, T>(&self, mutex: &'m Mutex<T>) -> Result<MutexGuard<'m, T>> {
        let mut pause = Duration::from_micros(10);
        loop {
            if let Some(guard) = mutex.try_lock() {
                return Ok(guard);
            }
            self.idle()?;
            std::thread::sleep(pause);
            pause = (pause * 2).min(TICK / 10);
        }
    }
}
