//! Waiting between polls of a completion queue.

use std::thread;
use std::time::{Duration, Instant};

use crate::Result;
use crate::types::Deadline;

/// Busy-polls for 200 µs, and then sleeps for an eighth of the time waited so far, up to 1 ms.
pub(super) struct Backoff(Instant);

impl Backoff {
    pub fn new() -> Self {
        Self(Instant::now())
    }

    pub fn wait(&self, deadline: &Deadline) -> Result<()> {
        let waited = self.0.elapsed();
        if waited < Duration::from_micros(200) {
            std::hint::spin_loop();
            return Ok(());
        }
        deadline.check_stall()?;
        thread::sleep((waited / 8).min(Duration::from_millis(1)));
        Ok(())
    }
}
