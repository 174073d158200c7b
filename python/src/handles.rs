//! Handles that Python closes or drops: lookups, prepared buffers and local clusters.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use kvmesh::transfer;
use pyo3::prelude::*;

use crate::error::from_store;
use crate::gil::{blocking, on_thread};
use crate::pieces::Pieces;
use crate::settings::Settings;

/// A value that can be taken once. Its lock is held only under the GIL, so a fork never inherits it
/// locked.
pub struct TakeOnce<T>(Mutex<Option<T>>);

impl<T> TakeOnce<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(Some(value)))
    }

    pub fn take(&self) -> Option<T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

/// The answer to a lookup. Its hits are safe from eviction until it is released or dropped, or its
/// hold lapses. As a context manager it releases on exit.
#[pyclass(frozen, module = "kvmesh")]
pub struct Lookup {
    /// How many keys, from the first, are all stored.
    #[pyo3(get)]
    prefix: usize,
    /// Each key's size, or None for a miss.
    #[pyo3(get)]
    sizes: Vec<Option<u64>>,
    hold: TakeOnce<kvmesh::Lookup>,
}

impl From<kvmesh::Lookup> for Lookup {
    fn from(lookup: kvmesh::Lookup) -> Self {
        Self {
            prefix: lookup.prefix(),
            sizes: lookup.sizes().to_vec(),
            hold: TakeOnce::new(lookup),
        }
    }
}

#[pymethods]
impl Lookup {
    /// 1 for each hit and 0 for each miss.
    #[getter]
    fn hits(&self) -> Vec<u32> {
        self.sizes.iter().map(|size| size.is_some().into()).collect()
    }

    /// Ends the hold.
    fn release(&self) {
        self.hold.take();
    }

    /// Leaves the hold in place until it lapses, for a reader in another process.
    fn detach(&self) {
        self.hold.take().iter_mut().for_each(kvmesh::Lookup::detach);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        self.release();
    }

    fn __repr__(&self) -> String {
        format!("<kvmesh.Lookup: a prefix of {} in {} keys>", self.prefix, self.sizes.len())
    }
}

/// Keeps a buffer ready for fast transfers until it is closed or dropped.
#[pyclass(frozen, module = "kvmesh._native")]
pub struct Prepared(TakeOnce<(transfer::Prepared, Py<Pieces>)>);

impl Prepared {
    pub fn new(prepared: transfer::Prepared, memory: Py<Pieces>) -> Self {
        Self(TakeOnce::new((prepared, memory)))
    }
}

#[pymethods]
impl Prepared {
    /// Ends the registration, and lets go of the buffer.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some((prepared, _memory)) = self.0.take() else { return Ok(()) };
        blocking(py, None, |_| drop(prepared))
    }
}

#[pyclass(frozen, module = "kvmesh._native")]
pub struct Cluster {
    #[pyo3(get)]
    address: String,
    running: TakeOnce<kvmesh::LocalCluster>,
}

#[pymethods]
impl Cluster {
    #[new]
    fn new(py: Python<'_>, settings: HashMap<String, String>) -> PyResult<Self> {
        let Settings { memory, client, .. } = Settings::parse(settings)?;
        let cluster = on_thread(py, move || kvmesh::LocalCluster::start_with(memory, &client))?;
        let cluster = cluster.map_err(from_store)?;
        Ok(Self { address: cluster.address().to_string(), running: TakeOnce::new(cluster) })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let cluster = self.running.take();
        blocking(py, None, |_| drop(cluster))
    }
}
