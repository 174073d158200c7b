//! Timeouts and cancellation.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::batch::Observer;
use crate::{Batch, Cancel, Error, ErrorKind, Result};

/// The longest that a blocked call goes without checking its [`Deadline`].
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Everything that can end a call early: its time limit, a stall timeout, cancellation, an
/// observer, and the closing of the engine. The threads that work on one call share it. The default
/// never expires.
#[derive(Default)]
pub(crate) struct Deadline<'a> {
    time: Option<Instant>,
    stall: Option<(Duration, Instant)>,
    progress_nanos: AtomicU64,
    cancels: [Option<&'a Cancel>; 2],
    closed: Option<&'a Cancel>,
    observer: Option<Observer<'a>>,
    is_too_slow: AtomicBool,
    /// Whether nobody is waiting for the call, so that it should give way to others.
    pub is_background: bool,
}

impl<'a> Deadline<'a> {
    /// Expires only when the engine is `closed`.
    pub fn while_open(closed: &'a Cancel) -> Self {
        Self { closed: Some(closed), ..Self::default() }
    }

    /// Expires at `time`, or when the engine is `closed`.
    pub fn until(time: Instant, closed: &'a Cancel) -> Self {
        Self { time: Some(time), ..Self::while_open(closed) }
    }

    pub fn of(batch: &Batch<'a>, closed: &'a Cancel) -> Self {
        let stall = batch.stall.map(|limit| (limit, Instant::now()));
        let (cancels, observer) = ([batch.cancel, None], batch.observer);
        Self { stall, cancels, observer, ..Self::until(batch.deadline, closed) }
    }

    pub fn in_background(self) -> Self {
        Self { is_background: true, ..self }
    }

    /// Also expires when `cancel` fires.
    pub fn or(self, cancel: &'a Cancel) -> Self {
        Self { cancels: [self.cancels[0], Some(cancel)], ..self }
    }

    /// Fails once the call should stop. Call it between steps of work. It may run the caller's own
    /// code, through [`Cancel::asking`].
    pub fn check(&self) -> Result<()> {
        if self.cancels.iter().flatten().any(|cancel| cancel.is_cancelled()) {
            Err(Error::new(ErrorKind::Cancelled, "the transfer was cancelled"))
        } else if self.closed.is_some_and(Cancel::is_cancelled) {
            Err(Error::new(ErrorKind::Closed, "the transfer engine is closed; start another"))
        } else if self.time.is_some_and(|time| Instant::now() >= time) {
            Err(Error::new(ErrorKind::TimedOut, "the deadline passed; allow more time"))
        } else if self.is_too_slow.load(Ordering::Relaxed) {
            Err(Error::new(ErrorKind::TimedOut, "it is far slower than others; check its link"))
        } else {
            Ok(())
        }
    }

    /// The time until it expires, and the stall timeout.
    #[cfg(feature = "rdma")]
    pub fn limits(&self) -> (Option<Duration>, Option<Duration>) {
        (self.time.map(|time| time - Instant::now()), self.stall.map(|(limit, _)| limit))
    }

    /// Restarts the stall timeout.
    pub fn note_progress(&self) {
        if let Some((_, start)) = self.stall {
            self.progress_nanos.fetch_max(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
        }
    }

    /// [`Self::note_progress`] for `bytes` that were sent or received.
    pub fn note_moved(&self, bytes: usize) {
        self.note_progress();
        self.observe(bytes);
    }

    fn observe(&self, bytes: usize) {
        if self.observer.is_some_and(|Observer(goes_on)| !goes_on(bytes as u64)) {
            self.is_too_slow.store(true, Ordering::Relaxed);
        }
    }

    /// [`Self::check`] plus the stall timeout, for use after a wait that timed out. Only such a
    /// wait counts as a stall, so that the peer is not blamed for time in which this process was
    /// descheduled.
    pub fn check_stall(&self) -> Result<()> {
        self.observe(0);
        self.check_progress()
    }

    fn check_progress(&self) -> Result<()> {
        self.check()?;
        let Some((limit, start)) = self.stall else { return Ok(()) };
        let progress = Duration::from_nanos(self.progress_nanos.load(Ordering::Relaxed));
        if start.elapsed().saturating_sub(progress) < limit {
            return Ok(());
        }
        let message = format!("nothing moved for {limit:?}; check the peer and the network");
        Err(Error::new(ErrorKind::TimedOut, message))
    }

    /// Takes a lock whose holder may be waiting for a peer. It polls with backoff instead of
    /// parking, which would be unsafe across a fork: see `sys::threads::Monitor`.
    pub fn lock<'m, T>(&self, mutex: &'m Mutex<T>) -> Result<MutexGuard<'m, T>> {
        // The holder may be busy on this host, which says nothing of the peer's speed.
        Self::poll_lock(mutex, || self.check_progress())
    }

    /// [`Self::lock`] for a holder that works on this host alone, so that waiting is no stall.
    #[cfg(feature = "rdma")]
    pub fn lock_local<'m, T>(&self, mutex: &'m Mutex<T>) -> Result<MutexGuard<'m, T>> {
        Self::poll_lock(mutex, || self.check().map(|()| self.note_progress()))
    }

    fn poll_lock<T>(mutex: &Mutex<T>, check: impl Fn() -> Result<()>) -> Result<MutexGuard<'_, T>> {
        let mut pause = Duration::from_micros(10);
        loop {
            if let Some(guard) = mutex.try_lock() {
                return Ok(guard);
            }
            check()?;
            std::thread::sleep(pause);
            pause = (pause * 2).min(POLL_INTERVAL / 10);
        }
    }
}
