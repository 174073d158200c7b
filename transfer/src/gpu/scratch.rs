//! GPU memory in which bytes wait between a copy engine and a kernel.

use parking_lot::Mutex;

use super::Buffer;
use super::device::MAX_DEVICES;
use crate::Result;

pub(crate) const SCRATCH_BYTES: u64 = 64 << 20;
/// Each buffer has this much more, for a kernel's lists.
pub(super) const LIST_BYTES: u64 = 1 << 20;
const MAX_BUFFERS: usize = 12;

/// A device's buffers. They are never freed, since that waits for all of the host program's kernels.
struct Pool {
    idle: Vec<Buffer>,
    count: usize,
}

static POOLS: [Mutex<Pool>; MAX_DEVICES] =
    [const { Mutex::new(Pool { idle: Vec::new(), count: 0 }) }; MAX_DEVICES];

/// One buffer, on loan. No work on it may be in flight when it is dropped.
pub(crate) struct Scratch {
    buffer: Option<Buffer>,
    is_pooled: bool,
}

impl Scratch {
    /// `None` while all are in use. More than [`SCRATCH_BYTES`] are allocated for this one loan.
    pub fn take(device: u32, bytes: u64) -> Result<Option<Self>> {
        if bytes > SCRATCH_BYTES {
            let buffer = Buffer::new(device, bytes.next_multiple_of(LIST_BYTES) + LIST_BYTES)?;
            return Ok(Some(Self { buffer: Some(buffer), is_pooled: false }));
        }
        let mut pool = POOLS[device as usize].lock();
        if pool.idle.is_empty() && pool.count < MAX_BUFFERS {
            pool.idle.push(Buffer::new(device, SCRATCH_BYTES + LIST_BYTES)?);
            pool.count += 1;
        }
        Ok(pool.idle.pop().map(|buffer| Self { buffer: Some(buffer), is_pooled: true }))
    }

    pub fn device(&self) -> u32 {
        self.buffer().device()
    }

    pub fn address(&self) -> u64 {
        self.buffer().address()
    }

    /// The address of [`LIST_BYTES`] behind the rest.
    pub(super) fn lists(&self) -> u64 {
        self.address() + self.buffer().length() - LIST_BYTES
    }

    fn buffer(&self) -> &Buffer {
        self.buffer.as_ref().expect("only the drop takes it")
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take().filter(|_| self.is_pooled) {
            POOLS[buffer.device() as usize].lock().idle.push(buffer);
        }
    }
}
