//! Direct transfer. `kvmesh.transfer` gives these calls their defaults and their types.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use kvmesh::transfer::{self, Batch, ErrorKind, Incarnation, Pending, Piece, Submission};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::{closed, from_transfer};
use crate::gil::{blocking, on_thread, polling};
use crate::handles::TakeOnce;
use crate::pieces::Pieces;
use crate::settings::{Settings, named};

/// How long a region that Python drops waits for a peer that is paused in mid-copy.
const RETIRE_TIMEOUT: Duration = Duration::from_secs(5);

/// Repeats `wait` with short deadlines, so that Ctrl-C is noticed, until it stops timing out or
/// `timeout` has passed.
fn retry_until(
    py: Python<'_>,
    timeout: Duration,
    wait: impl Fn(Instant) -> transfer::Result<()> + Sync,
) -> PyResult<()> {
    let deadline = Instant::now() + timeout;
    let outcome = polling(py, None, |soon| match wait(soon.min(deadline)) {
        Err(error) if error.kind() == ErrorKind::TimedOut && Instant::now() < deadline => None,
        outcome => Some(outcome),
    })?;
    outcome.ok_or_else(|| closed("the call was interrupted"))?.map_err(from_transfer)
}

#[pyclass(frozen, module = "kvmesh._native")]
pub struct Engine {
    inner: transfer::Engine,
    #[pyo3(get)]
    timeout: Duration,
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, settings: HashMap<String, String>) -> PyResult<Self> {
        let settings = Settings::parse(settings)?;
        let timeout = settings.timeout();
        let started = on_thread(py, || transfer::Engine::start(settings.engine()))?;
        Ok(Self { inner: started.map_err(from_transfer)?, timeout })
    }

    #[getter]
    fn address(&self) -> Option<String> {
        self.inner.address().map(String::from)
    }

    #[getter]
    fn id(&self) -> u128 {
        self.inner.incarnation().to_bits()
    }

    fn register(&self, py: Python<'_>, memory: Py<Pieces>) -> PyResult<Region> {
        let (address, length) = memory.get().only_run()?;
        // SAFETY: `Region` keeps `memory` until no peer can touch it.
        let region = blocking(py, None, |_| unsafe { self.inner.register(address, length) })?;
        Ok(Region(Some((region.map_err(from_transfer)?, Some(memory)))))
    }

    fn allocate(&self, py: Python<'_>, bytes: u64) -> PyResult<Region> {
        let engine = self.inner.clone();
        let region = on_thread(py, move || engine.allocate(bytes))?;
        Ok(Region(Some((region.map_err(from_transfer)?, None))))
    }

    fn peer(&self, address: &str) -> PyResult<Peer> {
        Ok(Peer(self.inner.peer(&named("peer", address.parse())?, None)))
    }

    fn next_notice<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<Duration>,
    ) -> PyResult<Option<(u128, Bound<'py, PyBytes>)>> {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        let notice = polling(py, deadline, |soon| self.inner.next_notice(soon).transpose())?;
        let notice = notice.transpose().map_err(from_transfer)?;
        Ok(notice.map(|notice| (notice.from.to_bits(), PyBytes::new(py, &notice.body))))
    }

    fn revoke(&self, py: Python<'_>, peer: u128, timeout: Duration) -> PyResult<()> {
        let (engine, deadline) = (self.inner.clone(), Instant::now() + timeout);
        on_thread(py, move || engine.revoke(Incarnation::from_bits(peer), deadline))?
            .map_err(from_transfer)
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, None, |_| self.inner.close())
    }
}

/// A region, with the memory that it borrows. It is `None` only while it is dropped.
#[pyclass(frozen, module = "kvmesh._native")]
pub struct Region(Option<(transfer::Region, Option<Py<Pieces>>)>);

impl Region {
    fn region(&self) -> &transfer::Region {
        &self.0.as_ref().expect("taken only when dropped").0
    }
}

#[pymethods]
impl Region {
    #[getter]
    fn address(&self) -> u64 {
        self.region().address()
    }

    #[getter]
    fn length(&self) -> u64 {
        self.region().length()
    }

    #[getter]
    fn gpu(&self) -> Option<u32> {
        self.region().gpu()
    }

    fn retire(&self, py: Python<'_>, timeout: Duration) -> PyResult<()> {
        retry_until(py, timeout, |soon| self.region().retire(soon))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let Some((region, memory)) = self.0.take() else { return };
        let (mut region, borrowed, mut in_use) = (Some(region), memory.is_some(), false);
        let mut release = || {
            let Some(region) = region.take().filter(|_| borrowed) else { return };
            let retired = region.retire(Instant::now() + RETIRE_TIMEOUT);
            in_use = retired.is_err_and(|error| error.kind() == ErrorKind::TimedOut);
            if in_use {
                std::mem::forget(region);
            }
        };
        // At interpreter exit the GIL cannot be released. Then the second call does the work.
        Python::try_attach(|py| drop(blocking(py, None, |_| release())));
        release();
        if in_use {
            // A leak is better than a hang, or than a late write to memory that is reused.
            std::mem::forget(memory);
        }
    }
}

#[pyclass(frozen, module = "kvmesh._native")]
pub struct Peer(transfer::Peer);

/// A batch as Python states it: whether it writes, both sides' memory, and the CUDA stream.
type BatchArguments<'py> = (bool, Bound<'py, Pieces>, Bound<'py, PyAny>, u64);

struct OwnedBatch {
    writes: bool,
    pieces: Vec<Piece>,
    memory: transfer::Memory,
    stream: u64,
}

impl OwnedBatch {
    fn new((writes, local, remote, stream): &BatchArguments<'_>) -> PyResult<Self> {
        let local = local.get();
        if !writes {
            local.check_writable()?;
        }
        let remote = local.offsets("the remote addresses", remote)?;
        let pairs = local.runs(0..remote.len()).zip(remote);
        let pieces = pairs.map(|((local, length), remote)| Piece { local, remote, length });
        Ok(Self {
            writes: *writes,
            pieces: pieces.collect(),
            memory: local.memory,
            stream: *stream,
        })
    }

    fn batch(&self, deadline: Instant) -> Batch<'_> {
        let make = if self.writes { Batch::write_at } else { Batch::read_at };
        let mut batch = make(&self.pieces, deadline);
        (batch.memory, batch.stream) = (self.memory, self.stream);
        batch
    }
}

#[pymethods]
impl Peer {
    fn transfer(
        &self,
        py: Python<'_>,
        order: BatchArguments<'_>,
        timeout: Duration,
    ) -> PyResult<&str> {
        let owned = OwnedBatch::new(&order)?;
        let moved = blocking(py, None, |cancel| {
            let mut batch = owned.batch(Instant::now() + timeout);
            batch.cancel = Some(&cancel);
            // SAFETY: `order` outlives the call, and keeps buffers in place and tensors alive.
            // Whoever made it from raw addresses has vouched for them.
            unsafe { self.0.transfer(&batch) }
        })?;
        moved.map(transfer::Transport::name).map_err(from_transfer)
    }

    fn submit(
        &self,
        py: Python<'_>,
        order: BatchArguments<'_>,
        notice: Option<&[u8]>,
        timeout: Duration,
    ) -> PyResult<Transfer> {
        let (owned, memory) = (OwnedBatch::new(&order)?, order.1.unbind());
        let transfer = blocking(py, None, |_| {
            let deadline = Instant::now() + timeout;
            // SAFETY: as above, and `Transfer` keeps the memory until the batch has ended.
            let mut submission = unsafe { Submission::default().with(&owned.batch(deadline)) }?;
            if let Some(notice) = notice {
                submission = submission.with_notice(notice, deadline)?;
            }
            Ok(Transfer { pending: self.0.submit(submission)?, memory: TakeOnce::new(memory) })
        })?;
        transfer.map_err(from_transfer)
    }

    fn notify(&self, py: Python<'_>, notice: Vec<u8>, timeout: Duration) -> PyResult<()> {
        let (peer, deadline) = (self.0.clone(), Instant::now() + timeout);
        on_thread(py, move || peer.notify(&notice, deadline))?.map_err(from_transfer)
    }

    fn id(&self, py: Python<'_>, timeout: Duration) -> PyResult<u128> {
        let (peer, deadline) = (self.0.clone(), Instant::now() + timeout);
        on_thread(py, move || peer.incarnation(deadline))?
            .map(|it| it.to_bits())
            .map_err(from_transfer)
    }

    fn regions(&self, py: Python<'_>, timeout: Duration) -> PyResult<Vec<(u64, u64, Option<u32>)>> {
        let (peer, deadline) = (self.0.clone(), Instant::now() + timeout);
        let regions = on_thread(py, move || peer.regions(deadline))?.map_err(from_transfer)?;
        Ok(regions.iter().map(|region| (region.address, region.length, region.gpu())).collect())
    }

    fn resume(&self) {
        self.0.resume();
    }
}

#[pyclass(frozen, module = "kvmesh._native")]
pub struct Transfer {
    pending: Pending,
    /// Kept until the transfer is seen to have ended.
    memory: TakeOnce<Py<Pieces>>,
}

#[pymethods]
impl Transfer {
    fn done(&self) -> bool {
        self.pending.poll().inspect(|_| drop(self.memory.take())).is_some()
    }

    /// The transport, or `None` if the transfer has not ended within `timeout`.
    fn wait(&self, py: Python<'_>, timeout: Option<Duration>) -> PyResult<Option<&str>> {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        let outcome = polling(py, deadline, |soon| self.pending.wait_until(soon))?;
        let outcome = outcome.inspect(|_| drop(self.memory.take()));
        outcome.map(|it| it.map(transfer::Transport::name).map_err(from_transfer)).transpose()
    }

    fn cancel(&self) {
        self.pending.cancel();
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.pending.cancel();
        let _ = self.pending.wait();
    }
}
