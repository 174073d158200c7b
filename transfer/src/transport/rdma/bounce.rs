//! Bounce buffers: registered host memory through which unregistered memory is copied, one chain
//! per slot.

use std::sync::Arc;

use super::chain::{CHAIN_BYTES, Slice};
use super::ports::{Port, distances};
use super::registration::{RegisteredRange, location_of_gpu};
use super::topology::{Distance, Location};
use super::verbs::Permission;
use crate::sys::memcpy::{self, Run};
use crate::sys::memfd::SharedMemory;
use crate::types::{Direction, Place};
use crate::{Piece, Result, gpu};

/// Enough to overlap copying with sending, and few enough for a default locked-memory limit.
pub(super) const SLOTS: usize = 4;

pub(super) struct BounceBuffer {
    // Fields drop in order.
    pub range: RegisteredRange,
    /// Where the memory that it serves is.
    pub place: Place,
    /// From that memory to each port.
    pub distances: Arc<[Distance]>,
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
        let range =
            unsafe { RegisteredRange::new(ports, start, bytes, Place::Host, Permission::Local) };
        Ok(Self { range, place, distances: distances(ports, &location), _memory: memory })
    }

    /// Packs `slices` into `slot` for a write, or unpacks them from it after a read.
    ///
    /// # Safety
    /// `slices` are one chain's, in `self.place` and valid for `direction`, and no NIC is using the
    /// slot.
    pub unsafe fn copy(&self, slot: usize, slices: &[Slice], direction: Direction) -> Result<()> {
        let base = self.range.start + (slot * CHAIN_BYTES) as u64;
        let runs = slices.iter().scan(0, |packed, slice| {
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
