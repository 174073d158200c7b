//! Memory that peers can reach.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use kvmesh_wire::RegionId;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::engine::Core;
use crate::memory::SharedMemory;
use crate::seam::Preparation;
use crate::threads::{Origin, poll_until};
use crate::{Batch, Error, ErrorKind, Memory, Piece, Result, gpu};

/// Where memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Place {
    Host,
    /// On the GPU that its process knows by this number.
    Gpu(u32),
}

impl Place {
    pub fn gpu(self) -> Option<u32> {
        match self {
            Self::Host => None,
            Self::Gpu(device) => Some(device),
        }
    }
}

/// How another process can map a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Sharing {
    None,
    Memfd,
    CudaIpc,
    Vmm,
    /// VMM memory that other hosts can import too.
    Fabric,
}

/// A region as its engine describes it to peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegionInfo {
    /// Its id, which is never issued again.
    pub id: RegionId,
    /// Where it starts in its own process.
    pub address: u64,
    /// Its size in bytes.
    pub length: u64,
    pub(crate) place: Place,
    pub(crate) sharing: Sharing,
}

impl RegionInfo {
    /// The GPU that holds it, as its own process numbers them, or `None` for host memory.
    pub fn gpu(&self) -> Option<u32> {
        self.place.gpu()
    }

    /// The address of `length` bytes at `offset`, if they are inside.
    pub(crate) fn locate(&self, offset: u64, length: u64) -> Result<u64> {
        check_inside(offset, length, self.length).map(|()| self.address.wrapping_add(offset))
    }

    /// A caller's `(offset, length)` extents as pieces whose local side is in this region, and
    /// their total size, which may not exceed `max_bytes`.
    pub(crate) fn pieces(
        &self,
        extents: &[(u64, u64)],
        max_bytes: u64,
    ) -> Result<(SmallVec<[Piece; 2]>, u64)> {
        let bytes = extents.iter().fold(0, |sum, (_, length)| length.saturating_add(sum));
        check_inside(0, bytes, max_bytes)?;
        let piece =
            |&(remote, length)| Ok(Piece { local: self.locate(remote, length)?, remote, length });
        Ok((extents.iter().map(piece).collect::<Result<_>>()?, bytes))
    }
}

pub(crate) fn check_inside(offset: u64, length: u64, size: u64) -> Result<()> {
    if offset > size || length > size - offset {
        return Err(Error::invalid(format_args!(
            "{length} bytes at offset {offset} lie outside the memory, which has {size} bytes"
        )));
    }
    Ok(())
}

/// Who owns a region's memory.
pub(crate) enum Backing {
    Host(SharedMemory),
    Gpu { _memory: gpu::Buffer },
    Borrowed,
}

/// A region in its engine's table. Memory that the engine owns lives as long as this does.
pub(crate) struct Entry {
    pub info: RegionInfo,
    pub backing: Backing,
}

/// Memory that an engine's peers can read and write.
///
/// Dropping it retires it, so that no peer's write lands in memory that gets reused. For memory
/// that the engine allocated, that never waits. For registered memory it waits for copies in
/// flight, and so for as long as a peer on this host stays paused in mid-copy;
/// [`Region::retire`] does the same with a deadline.
pub struct Region {
    pub(crate) entry: Arc<Entry>,
    pub(crate) core: Arc<Core>,
    pub(crate) prepared: Option<Prepared>,
}

impl Region {
    /// What peers call it.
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
    pub fn copy_in(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.copy(bytes.as_ptr() as u64, self.at(offset, bytes.len())?, bytes.len())
    }

    /// Fills `bytes` from the region at `offset`.
    pub fn copy_out(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.copy(self.at(offset, bytes.len())?, bytes.as_mut_ptr() as u64, bytes.len())
    }

    /// Refuses all transfers from now on, and returns once no peer can touch the memory. After a
    /// timeout the memory is still in use: call again, or leak it together with the region.
    pub fn retire(&self, deadline: Instant) -> Result<()> {
        self.core.origin.check()?;
        self.start_retiring();
        if poll_until(Some(deadline), || self.core.keeper.retire(&self.entry.info)) {
            return Ok(());
        }
        let text = "a peer is still copying to or from the region; keep the memory and try again";
        Err(Error::new(ErrorKind::TimedOut, text))
    }

    /// The batch's pieces with their offsets in this region turned into addresses, and their kind.
    pub(crate) fn resolve(&self, batch: &Batch) -> Result<(Vec<Piece>, Memory)> {
        self.core.origin.check()?;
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
        self.core.origin.check()?;
        self.entry.info.locate(offset, length as u64)
    }

    fn copy(&self, from: u64, to: u64, length: usize) -> Result<()> {
        // SAFETY: one side is a borrowed slice and the other was checked to lie in the region.
        // Peers may race with the copy, which can mix bytes and nothing more.
        unsafe {
            match self.entry.info.place {
                Place::Host => std::ptr::copy(from as *const u8, to as *mut u8, length),
                Place::Gpu(device) => gpu::copy(device, from, to, length as u64)?,
            }
        }
        Ok(())
    }

    fn start_retiring(&self) {
        self.core.keeper.retire(&self.entry.info);
        self.core.running_drivers().for_each(|driver| driver.retire(&self.entry));
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.core.origin.is_here() {
            std::mem::forget((self.entry.clone(), self.core.clone()));
            return;
        }
        self.start_retiring();
        if matches!(self.entry.backing, Backing::Borrowed) {
            poll_until(None, || self.core.keeper.retire(&self.entry.info));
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
    pub(crate) origin: Origin,
}

impl Drop for Prepared {
    fn drop(&mut self) {
        if !self.origin.is_here() {
            std::mem::forget(std::mem::take(&mut self.preparations));
        }
    }
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prepared").finish_non_exhaustive()
    }
}
