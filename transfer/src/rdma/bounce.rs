//! Registered host memory through which unregistered memory is copied, a chain at a time.

use std::sync::Arc;

use super::chain::{CHAIN_BYTES, Slice};
use super::pins::{Pinned, site_of_gpu};
use super::ports::{Port, distances};
use super::topology::{Distance, Site};
use super::verbs::Access;
use crate::batch::Direction;
use crate::copy::{self, Run};
use crate::memory::SharedMemory;
use crate::region::Place;
use crate::{Piece, Result, gpu};

/// Enough to overlap copying with sending, and few enough for a default locked-memory limit.
pub(super) const SLOTS: usize = 4;

pub(super) struct Bounce {
    // Fields drop in order.
    pub pinned: Pinned,
    /// Where the memory that it serves is.
    pub place: Place,
    /// From that memory to each port.
    pub distances: Arc<[Distance]>,
    _memory: Box<dyn Send + Sync>,
}

impl Bounce {
    pub fn new(ports: &[Port], place: Place) -> Result<Self> {
        let bytes = (SLOTS * CHAIN_BYTES) as u64;
        let (start, site, memory): (_, _, Box<dyn Send + Sync>) = match place {
            Place::Host => {
                let memory = SharedMemory::sparse("kvmesh-bounce", bytes)?;
                (memory.mapping.address(), Site::default(), Box::new(memory))
            }
            Place::Gpu(device) => {
                let memory = gpu::Pinned::new(device, bytes)?;
                (memory.address(), site_of_gpu(device), Box::new(memory))
            }
        };
        // SAFETY: the memory is dropped after its registration.
        let pinned = unsafe { Pinned::new(ports, start, bytes, Place::Host, Access::Local) };
        Ok(Self { pinned, place, distances: distances(ports, &site), _memory: memory })
    }

    /// Packs `slices` into `slot` for a write, or unpacks them from it after a read.
    ///
    /// # Safety
    /// `slices` are one chain's, in `self.place` and valid for `direction`, and no NIC is using the
    /// slot.
    pub unsafe fn copy(&self, slot: usize, slices: &[Slice], direction: Direction) -> Result<()> {
        let base = self.pinned.start + (slot * CHAIN_BYTES) as u64;
        let runs = slices.iter().scan(0, |packed, slice| {
            let piece =
                Piece { local: slice.address, remote: *packed, length: slice.length as u64 };
            *packed += piece.length;
            Some(Run::of(piece, base, direction))
        });
        // SAFETY: the caller's promise, and a chain fits a slot.
        unsafe {
            match self.place {
                Place::Host => copy::cached(runs),
                Place::Gpu(device) => gpu::scatter(device, runs)?,
            }
        }
        Ok(())
    }
}
