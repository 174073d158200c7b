//! GPU memory in which bytes wait between a copy engine and a kernel.

use parking_lot::Mutex;

use super::Buffer;
use super::device::{MAX_DEVICES, within};
use super::driver::cu;
use crate::Result;

pub(crate) const SCRATCH_BYTES: u64 = 64 << 20;
/// Each buffer has this much more, for a kernel's lists.
pub(super) const LIST_BYTES: u64 = 1 << 20;
const MAX_BUFFERS: usize = 12;
/// Work that can do without a buffer leaves some to work that cannot, and memory to the model.
const MAX_OPTIONAL_BUFFERS: usize = 8;
const SPARED_BYTES: usize = 2 << 30;

/// A device's buffers. They are never freed, since that waits for all of the host program's kernels.
struct Pool {
    idle: Vec<Buffer>,
    lent: usize,
}

static POOLS: [Mutex<Pool>; MAX_DEVICES] =
    [const { Mutex::new(Pool { idle: Vec::new(), lent: 0 }) }; MAX_DEVICES];

/// One buffer, on loan. No work on it may be in flight when it is dropped.
pub(crate) struct Scratch {
    device: u32,
    buffer: Option<Buffer>,
}

impl Scratch {
    /// `None` while all are in use.
    pub fn take(device: u32) -> Result<Option<Self>> {
        let Some(mut scratch) = Self::borrow(device, MAX_BUFFERS) else { return Ok(None) };
        scratch.allocate().map(|()| Some(scratch))
    }

    /// For work that can do without.
    pub fn take_if_spare(device: u32) -> Option<Self> {
        let mut scratch = Self::borrow(device, MAX_OPTIONAL_BUFFERS)?;
        let is_spare = scratch.buffer.is_some() || free_bytes(device).ok()? >= SPARED_BYTES;
        (is_spare && scratch.allocate().is_ok()).then_some(scratch)
    }

    fn borrow(device: u32, most_lent: usize) -> Option<Self> {
        let mut pool = POOLS[device as usize].lock();
        (pool.lent < most_lent).then(|| {
            pool.lent += 1;
            Self { device, buffer: pool.idle.pop() }
        })
    }

    fn allocate(&mut self) -> Result<()> {
        if self.buffer.is_none() {
            self.buffer = Some(Buffer::new(self.device, SCRATCH_BYTES + LIST_BYTES)?);
        }
        Ok(())
    }

    pub fn device(&self) -> u32 {
        self.device
    }

    pub fn address(&self) -> u64 {
        self.buffer.as_ref().expect("it is allocated before it is lent").address()
    }

    /// The address of [`LIST_BYTES`] behind the rest.
    pub(super) fn lists(&self) -> u64 {
        self.address() + SCRATCH_BYTES
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let mut pool = POOLS[self.device as usize].lock();
        pool.idle.extend(self.buffer.take());
        pool.lent -= 1;
    }
}

fn free_bytes(device: u32) -> Result<usize> {
    let mut free = 0;
    // SAFETY: the arguments are valid out-pointers.
    within(device, || unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut 0)) }).map(|()| free)
}
