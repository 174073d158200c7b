//! The library's log records. They go to standard error unless a Python thread collects them:
//! calling Python's `logging` directly would make our threads wait for the GIL.

use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Mutex, Once, PoisonError, RwLock};
use std::time::Instant;

use kvmesh_wire::ForkGuard;
use pyo3::prelude::*;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::writer::MakeWriterExt;
use tracing_subscriber::fmt::{self, FormatFields};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer};

use crate::gil::polling;

/// Past this many uncollected records, further ones are dropped.
const MAX_QUEUED_RECORDS: usize = 1024;

/// A level of Python's `logging`, and the text.
type Record = (u8, String);

static QUEUE: RwLock<Option<(ForkGuard, SyncSender<Record>)>> = RwLock::new(None);

/// A forked child inherits the queue, but not the thread that collects from it.
fn queue() -> Option<SyncSender<Record>> {
    let queue = QUEUE.try_read().ok()?;
    queue.as_ref().filter(|(guard, _)| !guard.is_inherited()).map(|(_, sender)| sender.clone())
}

struct Enqueue;

impl<S: Subscriber> Layer<S> for Enqueue {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let Some(queue) = queue() else { return };
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            Level::INFO => 20,
            _ => 10,
        };
        let mut text = String::new();
        let _ = DefaultFields::new().format_fields(Writer::new(&mut text), event);
        let _ = queue.try_send((level, text));
    }
}

pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let filter = EnvFilter::try_from_env("KVMESH_LOG").unwrap_or_else(|_| "warn".into());
        let stderr = std::io::stderr.with_filter(|_| queue().is_none());
        let printer = fmt::layer().with_ansi(false).with_writer(stderr);
        // This fails only if the command has run in this process, and it logs there too.
        let _ = tracing_subscriber::registry().with(filter).with(printer).with(Enqueue).try_init();
    });
}

/// Takes the log records from standard error, and from any earlier queue.
#[pyclass(frozen, module = "kvmesh._native")]
pub struct LogQueue(Mutex<Receiver<Record>>);

#[pymethods]
impl LogQueue {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = sync_channel(MAX_QUEUED_RECORDS);
        *QUEUE.write().unwrap_or_else(PoisonError::into_inner) = Some((ForkGuard::new(), sender));
        Self(Mutex::new(receiver))
    }

    /// Waits for the next record. `None` means that a later queue has taken over.
    fn take(&self, py: Python<'_>) -> PyResult<Option<Record>> {
        let record = polling(py, None, |until| {
            let receiver = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            match receiver.recv_timeout(until.saturating_duration_since(Instant::now())) {
                Err(RecvTimeoutError::Timeout) => None,
                outcome => Some(outcome.ok()),
            }
        })?;
        Ok(record.flatten())
    }
}
