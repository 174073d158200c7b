//! A thin layer over libibverbs, in which every object keeps alive what it depends on.

mod device;
mod library;
mod memory;
#[cfg(test)]
pub(super) mod mock;
mod queue_pair;

use std::io;
use std::ptr::NonNull;

use kvmesh_wire::ForkGuard;

pub(super) use device::{Device, PortState};
pub(super) use memory::{Key, MemoryRegion, Permission, Source};
pub(super) use queue_pair::{Completion, Endpoint, QueuePair, Route, Sge, WorkRequest};

/// Owns one verbs object.
struct Owned<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> libc::c_int,
    fork: ForkGuard,
}

// SAFETY: libibverbs lets any thread use any object, and locks where it must.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what a creating verb has just returned, or its `errno`.
    ///
    /// # Safety
    /// `raw` is null or a new object that `destroy` frees, and the result is dropped before the
    /// objects that it was made from.
    unsafe fn new(
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> libc::c_int,
    ) -> io::Result<Self> {
        let raw = NonNull::new(raw).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { raw, destroy, fork: ForkGuard::new() })
    }

    fn as_ptr(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // A forked child shares the device's descriptor, and would destroy its parent's object.
        if self.fork.is_inherited() {
            return;
        }
        // SAFETY: by the contract of `new`, and this is the only owner.
        if let Err(error) = check(unsafe { (self.destroy)(self.as_ptr()) }) {
            // With no dependants left, this happens only to a device that has been removed or
            // reset, and such a device moves no more bytes.
            tracing::warn!(%error, object = std::any::type_name::<T>(), "cannot destroy");
        }
    }
}

/// The result of a verb that returns an error number, or -1 with `errno` set.
fn check(code: libc::c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}
