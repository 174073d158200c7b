//! Bounce buffers: registered host memory through which unregistered memory is copied, one chain
//! per slot.

use super::chain::{CHAIN_BYTES, Slice};
use super::ports::Port;
use super::registration::{RegisteredRange, location_of_gpu};
use super::topology::Location;
use super::verbs::Permission;
use crate::sys::memcpy::{self, Run};
use crate::sys::memfd::SharedMemory;
use crate::types::{Direction, Place};
use crate::{Piece, Result, gpu};

/// Enough to overlap copying with sending, and few enough for a default locked-memory limit.
pub(super) const SLOTS: usize = 4;

pub(super) struct BounceBuffer {
    // Fields drop in order.
    /// Its distances are those of the memory that it serves.
    pub range: RegisteredRange,
    /// Where the memory that it serves is.
    pub place: Place,
    _memory: Box<dyn Send + Sync>,
}

impl BounceBuffer {
    pub fn new(ports: &[Port], place: Place) -> Result<Self> {
        let bytes = (SLOTS * CHAIN_BYTES) as u64;
        let (start, location, memory): (_, _, Box<dyn Send + Sync>) = match place {
            Place::Host => {
                let memory = SharedMemory::sparse("kvmesh-bounce", bytes)?;
                (memory.mapping.address(), Location::default(), Box::new(memory))
            }
            Place::Gpu(device) => {
                let memory = gpu::PageLockedBuffer::new(device, bytes)?;
                (memory.address(), location_of_gpu(device), Box::new(memory))
            }
        };
        // SAFETY: the memory is dropped after its registration.
        let range = unsafe {
            RegisteredRange::new(ports, start, bytes, Place::Host, &location, Permission::Local)
        };
        Ok(Self { range, place, _memory: memory })
    }

    /// Packs `slices` into `slot` for a write, or unpacks them from it after a read.
    ///
    /// # Safety
    /// `slices` are one chain's, in `self.place` and valid for `direction`, and no NIC is using the
    /// slot.
    pub unsafe fn copy<'a>(
        &self,
        slot: usize,
        slices: impl Iterator<Item = &'a Slice>,
        direction: Direction,
    ) -> Result<()> {
        let base = self.range.start + (slot * CHAIN_BYTES) as u64;
        let runs = slices.scan(0, |packed, slice| {
            let piece =
                Piece { local: slice.address, remote: *packed, length: slice.length as u64 };
            *packed += piece.length;
            Some(Run::of(piece, base, direction))
        });
        // SAFETY: guaranteed by the caller, and a chain fits a slot.
        unsafe {
            match self.place {
                Place::Host => memcpy::cached(runs),
                Place::Gpu(device) => gpu::scatter(device, runs)?,
            }
        }
        Ok(())
    }
}
