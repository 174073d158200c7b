//! The library's own background thread, which lets it work under any async runtime or none.

use std::io;
use std::sync::mpsc;

use actix::System;
use tokio::runtime::{Builder, Handle};

/// An actix system on a thread of its own. Dropping it stops the actors.
pub struct SystemThread {
    system: System,
    runtime: Handle,
}

impl SystemThread {
    /// Starts the thread, runs `start` on it, and returns what that made. At most `workers` further
    /// threads run blocking work.
    pub fn spawn<T: Send + 'static>(
        name: &str,
        workers: usize,
        start: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<(Self, T)> {
        let mut builder = Builder::new_current_thread();
        builder.enable_all().max_blocking_threads(workers).thread_name(format!("{name}-work"));
        let (started, outcome) = mpsc::sync_channel(1);
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            let runtime = match builder.build() {
                Ok(runtime) => std::cell::Cell::new(Some(runtime)),
                Err(error) => return drop(started.send(Err(error))),
            };
            let runner = System::with_tokio_rt(|| runtime.take().expect("asked for once"));
            let made = runner.block_on(async {
                let thread = Self { system: System::current(), runtime: Handle::current() };
                start().map(|made| (thread, made))
            });
            drop(started.send(made));
            // Its only error is an exit code, and we never set one.
            let _ = runner.run();
        })?;
        outcome.recv().map_err(io::Error::other)?
    }

    /// The runtime, for blocking work.
    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// Stops the actors, without waiting for them.
    pub fn stop(&self) {
        self.system.stop();
    }
}

impl Drop for SystemThread {
    fn drop(&mut self) {
        self.stop();
    }
}
