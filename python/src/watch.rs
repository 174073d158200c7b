//! A watch. `kvmesh.Watch` gives it iteration and its types.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, TryLockError};
use std::time::{Duration, Instant};

use kvmesh::{Error, ErrorKind, Event};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use crate::error::from_store;
use crate::gil::{blocking, polling};

#[pyclass(frozen, module = "kvmesh._native")]
pub struct Watch {
    /// Never waited for, because a fork may inherit it locked.
    inner: Mutex<Option<kvmesh::Watch>>,
    closed: AtomicBool,
}

impl From<kvmesh::Watch> for Watch {
    fn from(watch: kvmesh::Watch) -> Self {
        Self { inner: Mutex::new(Some(watch)), closed: AtomicBool::new(false) }
    }
}

impl Watch {
    fn poll_until(&self, deadline: Instant) -> kvmesh::Result<Vec<Event>> {
        let closed = || Error::new(ErrorKind::Closed, "the watch is closed; start a new one");
        let mut inner = match self.inner.try_lock() {
            Err(TryLockError::WouldBlock) if !self.closed.load(Relaxed) => {
                let text = "another thread is reading this watch; give each its own";
                return Err(Error::new(ErrorKind::Busy, text));
            }
            locked => locked.map_err(|_| closed())?,
        };
        inner.take_if(|_| self.closed.load(Relaxed));
        inner.as_mut().ok_or_else(closed)?.poll(deadline.saturating_duration_since(Instant::now()))
    }
}

#[pymethods]
impl Watch {
    /// The fields of a `kvmesh.Event` for each event.
    fn poll<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<Duration>,
    ) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let attempt =
            |soon| Some(self.poll_until(soon)).filter(|it| !it.as_ref().is_ok_and(Vec::is_empty));
        let events = polling(py, deadline, attempt)?.transpose().map_err(from_store)?;
        // Neighbours mostly differ in their keys alone, so they share their other strings.
        let mut shared: Option<(_, [Bound<'py, PyString>; 4])> = None;
        let fields = events.iter().flatten().map(|event| {
            let Some(change) = event.change() else {
                return (event.name(), "", "", "", "", 0).into_pyobject(py);
            };
            let common = (event.name(), change.namespace(), change.host(), change.tier());
            shared.take_if(|(known, _)| *known != common);
            let (_, [kind, namespace, host, tier]) = &*shared.get_or_insert_with(|| {
                let texts = [common.0, common.1, common.2, &common.3.to_string()];
                (common, texts.map(|text| PyString::new(py, text)))
            });
            (kind, namespace, change.key(), host, tier, change.index()).into_pyobject(py)
        });
        fields.collect()
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.closed.store(true, Relaxed);
        // A reader that has the lock drops the watch itself.
        let watch = self.inner.try_lock().ok().and_then(|mut inner| inner.take());
        blocking(py, None, |_| drop(watch))
    }
}
