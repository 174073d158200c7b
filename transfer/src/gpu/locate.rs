//! Finding out whether an address is host memory or GPU memory, and on which device.

use std::collections::HashSet;
use std::ffi::c_void;

use cudarc::driver::sys::CUmemorytype;
use cudarc::driver::sys::CUpointer_attribute::*;
use smallvec::{SmallVec, smallvec};

use super::driver::{self, cu};
use super::{ipc, vmm};
use crate::types::{Place, Sharing};
use crate::{Error, Memory, Piece, Result};

/// The driver reserves address space in aligned blocks of this size, so no block holds both GPU
/// memory and ordinary host memory.
const BLOCK_BYTES: u64 = 2 << 20;

/// An allocation of GPU memory, or for VMM memory the range reserved for it.
#[derive(Clone, Copy, Default)]
struct Allocation {
    start: u64,
    end: u64,
    device: u32,
}

impl Allocation {
    fn at(address: u64) -> Option<Self> {
        let (mut kind, mut device, mut start, mut size) = (0u32, 0i32, 0u64, 0u64);
        let mut asked = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let mut answers: [*mut c_void; 4] = [
            (&raw mut kind).cast(),
            (&raw mut device).cast(),
            (&raw mut start).cast(),
            (&raw mut size).cast(),
        ];
        // SAFETY: each answer has its attribute's type. Any address may be asked about.
        unsafe {
            cu!(cuPointerGetAttributes(4, asked.as_mut_ptr(), answers.as_mut_ptr(), address))
                .ok()?
        };
        let found = Self { start, end: start + size, device: device as u32 };
        (kind == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 && found.holds(address)).then_some(found)
    }

    fn holds(&self, address: u64) -> bool {
        (self.start..self.end).contains(&address)
    }
}

/// The allocations found during one call, so that the driver is queried once per allocation and not
/// per piece. It is not kept longer, since memory may be freed between calls.
#[derive(Default)]
pub(crate) struct AllocationCache {
    latest: Allocation,
    /// By address.
    allocations: Vec<Allocation>,
    host_blocks: HashSet<u64>,
}

impl AllocationCache {
    /// Fails if `memory` wrongly says that the range is GPU memory.
    #[inline]
    pub fn checked_place(&mut self, address: u64, length: u64, memory: Memory) -> Result<Place> {
        let place = self.place(address, length)?;
        if place == Place::Host && memory == Memory::Gpu {
            driver::initialise()?;
            let text = "is not GPU memory; state the kind of memory as it is, or have it detected";
            return Err(Error::invalid(format_args!("{address:#x} {text}")));
        }
        Ok(place)
    }

    #[inline]
    fn place(&mut self, address: u64, length: u64) -> Result<Place> {
        if address >= self.latest.start && address + length <= self.latest.end {
            return Ok(Place::Gpu(self.latest.device));
        }
        self.search(address, length)
    }

    fn search(&mut self, address: u64, length: u64) -> Result<Place> {
        let Some(first) = self.allocation(address) else { return Ok(Place::Host) };
        // A kernel that ran past the end would fault, which kills the host program's context too.
        let mut end = first.end;
        while end < address + length {
            let next = self.allocation(end).filter(|next| next.device == first.device);
            end = next.map(|next| next.end).ok_or_else(|| {
                Error::invalid(format_args!(
                    "the {length} bytes at {address:#x} run past the end of their GPU allocation"
                ))
            })?;
        }
        self.latest = first;
        Ok(Place::Gpu(first.device))
    }

    fn allocation(&mut self, address: u64) -> Option<Allocation> {
        let index = self.allocations.partition_point(|known| known.end <= address);
        if let Some(known) = self.allocations.get(index).filter(|known| known.holds(address)) {
            return Some(*known);
        }
        if self.host_blocks.contains(&(address / BLOCK_BYTES)) {
            return None;
        }
        let found = Allocation::at(address);
        match found {
            Some(found) => self.allocations.insert(index, found),
            None => drop(self.host_blocks.insert(address / BLOCK_BYTES)),
        }
        found
    }
}

/// The GPU that holds `address`, or `None` for host memory. It never loads or initialises CUDA.
pub fn device_of(address: u64) -> Option<u32> {
    driver::is_initialised().then(|| Allocation::at(address))?.map(|found| found.device)
}

pub(crate) fn may_be_gpu(memory: Memory) -> bool {
    memory == Memory::Gpu || (memory == Memory::Detect && driver::is_initialised())
}

/// Pieces grouped by where their local memory is. If there is only one group, its list is `None`.
pub(crate) type Sorted = SmallVec<[(Place, Option<Vec<Piece>>); 1]>;

pub(crate) fn sort(pieces: &[Piece], memory: Memory) -> Result<Sorted> {
    let filled = || pieces.iter().filter(|piece| piece.length > 0);
    if !may_be_gpu(memory) {
        return Ok(smallvec![(Place::Host, None)]);
    }
    let (mut cache, mut only, mut mixed) = (AllocationCache::default(), None, false);
    for piece in filled() {
        let place = cache.checked_place(piece.local, piece.length, memory)?;
        mixed |= *only.get_or_insert(place) != place;
    }
    if !mixed {
        return Ok(smallvec![(only.unwrap_or(Place::Host), None)]);
    }
    let mut groups = Sorted::new();
    for piece in filled() {
        let place = cache.place(piece.local, piece.length)?;
        match groups.iter_mut().find(|(known, _)| *known == place) {
            Some((_, group)) => group.get_or_insert_default().push(*piece),
            None => groups.push((place, Some(vec![*piece]))),
        }
    }
    Ok(groups)
}

/// Where a range of the caller's memory is, and how peers could map it.
pub(crate) fn describe(address: u64, length: u64) -> Result<(Place, Sharing)> {
    if !driver::is_initialised() {
        return Ok((Place::Host, Sharing::None));
    }
    let place = AllocationCache::default().search(address, length)?;
    let sharing = match place {
        Place::Gpu(_) if ipc::can_export(address) => Sharing::CudaIpc,
        Place::Gpu(device) => vmm::sharing(device, address)?,
        Place::Host => Sharing::None,
    };
    Ok((place, sharing))
}
