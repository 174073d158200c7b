//! SIGTERM and Ctrl-C. Only the command handles them, never the library.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{process, thread};

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

/// The status of a command that was interrupted, as shells report it.
pub const INTERRUPTED: i32 = 130;
const FAILURE_CHECK: Duration = Duration::from_millis(100);

/// Calls `first` on the first signal. A second one ends the process at once.
pub fn on_stop(first: impl FnOnce() + Send + 'static) -> Result<()> {
    let install = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let (mut terminate, mut interrupt) = {
            let _inside = runtime.enter();
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?)
        };
        let mut next = move || {
            runtime.block_on(async {
                tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            });
        };
        thread::Builder::new().name("kvmesh-signals".into()).spawn(move || {
            next();
            first();
            next();
            process::exit(INTERRUPTED);
        })
    };
    install().map(drop).context("cannot handle signals")
}

/// The request to stop, for a command that runs until it gets one.
pub struct Stop(Receiver<()>);

impl Stop {
    pub fn listen() -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        on_stop(move || drop(sender))?;
        Ok(Self(receiver))
    }

    /// Whether it has come, or comes within `time`.
    pub fn within(&self, time: Duration) -> bool {
        self.0.recv_timeout(time) != Err(RecvTimeoutError::Timeout)
    }

    /// Waits for it, or until `check` fails.
    pub fn wait(&self, mut check: impl FnMut() -> Result<()>) -> Result<()> {
        while !self.within(FAILURE_CHECK) {
            check()?;
        }
        Ok(())
    }
}
