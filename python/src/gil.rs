//! Blocking calls from Python: they release the GIL, notice Ctrl-C, and end before the interpreter
//! does.
//!
//! Python runs signal handlers on the main thread only. So only a call on that thread takes the GIL
//! while it runs, and one on any other thread does not take it until it returns.
//!
//! CPython ends a thread that asks for the GIL during finalisation by unwinding it, which aborts
//! the process if Rust frames are in the way. So [`leave`], which runs before finalisation, cancels
//! the calls of other threads, waits for them, and refuses later ones.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use kvmesh::Cancel;
use pyo3::exceptions::{PyRuntimeError, PySystemExit};
use pyo3::prelude::*;

/// How often a blocked main thread runs Python's signal handlers.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// How long the exit waits for cancelled calls.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

static ACTIVE_CALLS: AtomicIsize = AtomicIsize::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_EXITING_THREAD: Cell<bool> = const { Cell::new(false) };
    static NEXT_SIGNAL_CHECK: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Counts a native call that may release the GIL, so that [`leave`] waits for it.
pub struct CallGuard(());

impl CallGuard {
    pub fn begin(_: Python<'_>) -> PyResult<Self> {
        if EXITING.load(SeqCst) && !IS_EXITING_THREAD.get() {
            // Threads end on this exception without printing anything.
            return Err(PySystemExit::new_err(()));
        }
        ACTIVE_CALLS.fetch_add(1, SeqCst);
        Ok(Self(()))
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        ACTIVE_CALLS.fetch_sub(1, SeqCst);
    }
}

/// Runs `work` on this thread without the GIL. Its [`Cancel`] fires with `caller_cancel`, at
/// interpreter exit, or when a signal handler raises. In the last two cases the exception is the
/// result.
pub fn blocking<T: Send>(
    py: Python<'_>,
    caller_cancel: Option<Cancel>,
    work: impl FnOnce(Cancel) -> T + Send,
) -> PyResult<T> {
    let _guard = CallGuard::begin(py)?;
    let (raised, outlives_exit) = (Arc::new(OnceLock::new()), IS_EXITING_THREAD.get());
    NEXT_SIGNAL_CHECK.set(Some(Instant::now() + SIGNAL_INTERVAL));
    let cancel = Cancel::asking({
        let raised = raised.clone();
        move || {
            if EXITING.load(SeqCst) && !outlives_exit {
                raised.get_or_init(|| PySystemExit::new_err(()));
            } else if let Err(error) = run_signal_handlers_if_due() {
                raised.get_or_init(|| error);
            }
            raised.get().is_some() || caller_cancel.as_ref().is_some_and(Cancel::is_cancelled)
        }
    });
    let outcome = py.detach(|| work(cancel));
    raised.get().map_or(Ok(outcome), |error| Err(error.clone_ref(py)))
}

/// The library's own threads poll the [`Cancel`] too. They never have a check due.
fn run_signal_handlers_if_due() -> PyResult<()> {
    if NEXT_SIGNAL_CHECK.get().is_none_or(|due| Instant::now() < due) {
        return Ok(());
    }
    // On Linux the main thread's id is the process id.
    if rustix::thread::gettid() != rustix::process::getpid() {
        NEXT_SIGNAL_CHECK.set(None);
        return Ok(());
    }
    let outcome = Python::attach(|py| py.check_signals());
    NEXT_SIGNAL_CHECK.set(Some(Instant::now() + SIGNAL_INTERVAL));
    outcome
}

/// For a wait that takes a deadline but no [`Cancel`]: makes `attempt` with short deadlines until
/// it has an answer or `deadline` passes.
pub fn polling<T: Send>(
    py: Python<'_>,
    deadline: Option<Instant>,
    mut attempt: impl FnMut(Instant) -> Option<T> + Send,
) -> PyResult<Option<T>> {
    blocking(py, None, |cancel| {
        loop {
            let soon = Instant::now() + SIGNAL_INTERVAL;
            let answer = attempt(deadline.map_or(soon, |deadline| deadline.min(soon)));
            let late = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            if answer.is_some() || late || cancel.is_cancelled() {
                return answer;
            }
        }
    })
}

/// For set-up that cannot be cancelled: runs `work` on a thread of its own, which finishes alone
/// and drops the result if the caller is interrupted.
pub fn on_thread<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (done, outcome) = mpsc::channel();
    let thread = std::thread::Builder::new().name("kvmesh-setup".to_owned());
    thread.spawn(move || drop(done.send(work())))?;
    let outcome = polling(py, None, move |_| match outcome.recv_timeout(SIGNAL_INTERVAL) {
        Err(RecvTimeoutError::Timeout) => None,
        outcome => Some(outcome.ok()),
    })?;
    outcome.flatten().ok_or_else(|| PyRuntimeError::new_err("a kvmesh thread panicked"))
}

/// Cancels the calls of all other threads and waits for them. It runs at interpreter exit.
#[pyfunction]
pub fn leave(py: Python<'_>) {
    IS_EXITING_THREAD.set(true);
    EXITING.store(true, SeqCst);
    let deadline = Instant::now() + EXIT_TIMEOUT;
    py.detach(|| {
        while ACTIVE_CALLS.load(SeqCst) > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    });
}

/// Resets the count of calls in a forked child, which has none of the parent's other threads.
#[pyfunction]
pub fn forked() {
    ACTIVE_CALLS.store(0, SeqCst);
}

/// Stops the calls that were given it, from any thread.
#[pyclass(frozen, module = "kvmesh._native", name = "Cancel")]
pub struct PyCancel(pub Cancel);

#[pymethods]
impl PyCancel {
    #[new]
    fn new() -> Self {
        Self(Cancel::default())
    }

    fn cancel(&self) {
        self.0.cancel();
    }
}
