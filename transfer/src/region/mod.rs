//! The owner's handle on memory that peers can reach.

mod file;

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use kvmesh_wire::{Epoch, ForkGuard, RegionId};

use crate::control::LocalEngine;
use crate::fence::{Backing, RegionEntry};
use crate::sys::memcpy::{self, Run};
use crate::sys::threads::poll_until;
use crate::transport::Preparation;
use crate::types::{Place, check_not_forked};
use crate::{Batch, Error, ErrorKind, Memory, Piece, Result, gpu};

/// Memory that an engine's peers can read and write.
///
/// Dropping it retires it, so that no peer's write lands in memory that gets reused. For memory
/// that the engine allocated, that never waits. For registered memory it waits for copies in
/// flight, and so for as long as a peer on this host stays paused in mid-copy;
/// [`Region::retire`] does the same with a deadline.
pub struct Region {
    pub(crate) entry: Arc<RegionEntry>,
    pub(crate) local: Arc<LocalEngine>,
    pub(crate) prepared: Option<Prepared>,
}

impl Region {
    /// The id by which peers name it.
    pub fn id(&self) -> RegionId {
        self.entry.info.id
    }

    /// Where it starts in this process.
    pub fn address(&self) -> u64 {
        self.entry.info.address
    }

    /// Its size in bytes.
    pub fn length(&self) -> u64 {
        self.entry.info.length
    }

    /// The GPU that holds it, or `None` for host memory.
    pub fn gpu(&self) -> Option<u32> {
        self.entry.info.gpu()
    }

    /// Copies `bytes` into the region at `offset`.
    ///
    /// Other threads and peers may use the same range meanwhile. Each byte is then written or read
    /// as if by a relaxed atomic operation, so the range may hold a mix of their bytes.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.copy(bytes.as_ptr() as u64, self.at(offset, bytes.len())?, bytes.len())
    }

    /// Fills `bytes` from the region at `offset`. Concurrent writes have the effect that
    /// [`Self::write`] describes.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.copy(self.at(offset, bytes.len())?, bytes.as_mut_ptr() as u64, bytes.len())
    }

    /// Copies `bytes` into the region at `offset`.
    #[deprecated(note = "in 0.1.0 two threads on one range were a data race; use `Region::write`")]
    pub fn copy_in(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.write(offset, bytes)
    }

    /// Fills `bytes` from the region at `offset`.
    #[deprecated(note = "in 0.1.0 a concurrent write was a data race; use `Region::read`")]
    pub fn copy_out(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.read(offset, bytes)
    }

    /// Refuses all transfers from now on, and returns once no peer can touch the memory. After a
    /// timeout the memory is still in use: call again, or leak it together with the region.
    pub fn retire(&self, deadline: Instant) -> Result<()> {
        check_not_forked(self.local.fork)?;
        self.start_retiring();
        if poll_until(Some(deadline), || self.local.regions.retire(&self.entry.info)) {
            return Ok(());
        }
        let text = "a peer is still copying to or from the region; keep the memory and try again";
        Err(Error::new(ErrorKind::TimedOut, text))
    }

    /// Whether nothing can land under `epoch` from the peers of the engines that had this memory
    /// before. It never blocks, so poll it.
    #[doc(hidden)]
    pub fn is_fenced_from_earlier_runs(&self, epoch: Epoch) -> bool {
        match &self.entry.backing {
            Backing::Kept(memory) => memory.is_fenced(epoch),
            _ => true,
        }
    }

    /// The batch's pieces with their offsets in this region turned into addresses, and their kind.
    pub(crate) fn resolve(&self, batch: &Batch) -> Result<(Vec<Piece>, Memory)> {
        check_not_forked(self.local.fork)?;
        if batch.stream != 0 {
            let text = "a safe call cannot vouch for a CUDA stream; pass addresses, or stream 0";
            return Err(Error::invalid(text));
        }
        let info = &self.entry.info;
        let resolve = |it: &Piece| Ok(Piece { local: info.locate(it.local, it.length)?, ..*it });
        let memory = if self.gpu().is_some() { Memory::Gpu } else { Memory::Host };
        Ok((batch.pieces.iter().map(resolve).collect::<Result<_>>()?, memory))
    }

    pub(crate) fn at(&self, offset: u64, length: usize) -> Result<u64> {
        check_not_forked(self.local.fork)?;
        self.entry.info.locate(offset, length as u64)
    }

    fn copy(&self, from: u64, to: u64, length: usize) -> Result<()> {
        let length = length as u64;
        // SAFETY: one side is a borrowed slice and the other was checked to lie in the region.
        // Both kinds of copy tolerate races.
        unsafe {
            match self.entry.info.place {
                Place::Host => memcpy::cached(std::iter::once(Run { from, to, length })),
                Place::Gpu(device) => gpu::copy(device, from, to, length)?,
            }
        }
        Ok(())
    }

    fn start_retiring(&self) {
        self.local.regions.retire(&self.entry.info);
        self.local.running_drivers().for_each(|driver| driver.retire(&self.entry.info));
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.local.fork.is_inherited() {
            std::mem::forget((self.entry.clone(), self.local.clone()));
            return;
        }
        self.start_retiring();
        if matches!(self.entry.backing, Backing::Borrowed) {
            poll_until(None, || self.local.regions.retire(&self.entry.info));
        }
        self.prepared = None;
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.entry.info.fmt(f)
    }
}

/// Keeps local memory ready for transfers, for instance registered with a NIC. Peers cannot reach
/// the memory through it.
pub struct Prepared {
    pub(crate) preparations: Vec<Preparation>,
    pub(crate) fork: ForkGuard,
}

impl Drop for Prepared {
    fn drop(&mut self) {
        if self.fork.is_inherited() {
            std::mem::forget(std::mem::take(&mut self.preparations));
        }
    }
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prepared").finish_non_exhaustive()
    }
}
