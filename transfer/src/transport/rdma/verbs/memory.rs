//! Memory regions.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ibverbs_sys::{self as sys, ibv_access_flags as flags};
use serde::{Deserialize, Serialize};

use super::{Device, Owned};

/// A NIC can use huge pages only if the IOVA and the virtual address have the same offset in one.
const LARGEST_PAGE_BYTES: u64 = 1 << 30;

/// Who may use a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::transport::rdma) enum Permission {
    Local,
    Peers,
}

/// How the kernel finds a region's pages.
#[derive(Clone, Copy)]
pub(in crate::transport::rdma) enum Source<'a> {
    /// By address: host memory, or GPU memory through `nvidia-peermem`.
    Address,
    DmaBuf {
        file: BorrowedFd<'a>,
        offset: u64,
    },
}

/// A registered byte's address on the NIC (its IOVA), with the lkey or rkey that grants access.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::transport::rdma) struct Key {
    pub address: u64,
    pub key: u32,
}

/// Registered memory. Once this is dropped the NIC touches it no more.
pub(in crate::transport::rdma) struct MemoryRegion {
    /// Its first byte, for our requests.
    pub local: Key,
    /// Its first byte, for a peer's requests.
    pub remote: Key,
    // Fields drop in order.
    _raw: Owned<sys::ibv_mr>,
    _device: Arc<Device>,
}

impl MemoryRegion {
    /// # Safety
    /// Until the result is dropped, the range stays allocated, and may be written by whoever
    /// `access` allows.
    pub unsafe fn register(
        device: &Arc<Device>,
        start: u64,
        length: u64,
        source: Source<'_>,
        access: Permission,
    ) -> io::Result<Self> {
        // Relaxed ordering lets writes pass each other on PCIe. Completions and reads still wait
        // for them, and kvmesh relies on nothing else. A kernel without it ignores the flag.
        let local = match device.relaxed_ordering {
            true => flags::IBV_ACCESS_LOCAL_WRITE | flags::IBV_ACCESS_RELAXED_ORDERING,
            false => flags::IBV_ACCESS_LOCAL_WRITE,
        };
        let flags(access) = match access {
            Permission::Local => local,
            Permission::Peers => {
                local | flags::IBV_ACCESS_REMOTE_READ | flags::IBV_ACCESS_REMOTE_WRITE
            }
        };
        let (verbs, domain) = (device.verbs, device.domain.as_ptr());
        let address = unused_address(start, length);
        let length = length as usize;
        // SAFETY: the caller vouches for the range, and `_device` outlives the region.
        unsafe {
            let raw = match source {
                Source::Address => {
                    (verbs.ibv_reg_mr_iova2)(domain, start as *mut _, length, address, access)
                }
                Source::DmaBuf { file, offset } => {
                    let file = file.as_raw_fd();
                    (verbs.ibv_reg_dmabuf_mr)(domain, offset, length, address, file, access as i32)
                }
            };
            let owned = Owned::new(raw, verbs.ibv_dereg_mr)?;
            Ok(Self {
                local: Key { address, key: (*raw).lkey },
                remote: Key { address, key: (*raw).rkey },
                _raw: owned,
                _device: device.clone(),
            })
        }
    }
}

/// An IOVA that no earlier region had. Drivers reuse keys and allocators reuse
/// addresses, so without this a peer's stale key could open whatever was registered next.
fn unused_address(start: u64, length: u64) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(LARGEST_PAGE_BYTES);
    let skew = start % LARGEST_PAGE_BYTES;
    NEXT.fetch_add((skew + length).next_multiple_of(LARGEST_PAGE_BYTES), Ordering::Relaxed) + skew
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_registered_again_gets_another_address_with_the_same_alignment() {
        let (start, length) = (0x7f00_3fff_f123, 5 << 30);
        let (first, second) = (unused_address(start, length), unused_address(start, length));
        assert!(first + length <= second);
        assert_eq!(second % LARGEST_PAGE_BYTES, start % LARGEST_PAGE_BYTES);
    }
}
