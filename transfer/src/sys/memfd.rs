//! Host memory that other processes can map: sealed memfds.

use std::ffi::c_void;
use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::null_mut;

use kvmesh_wire::{ForkGuard, Size};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::mempolicy;
use super::pool::ThreadPool;
use crate::{Error, Result};

/// The size of a huge page where small ones have 4 KiB. With 64 KiB pages it is 512 MiB.
const USUAL_HUGE_PAGE_BYTES: usize = 2 << 20;
const HUGE_PAGE_SIZE_FILE: &str = "/sys/kernel/mm/transparent_hugepage/hpage_pmd_size";

/// Memory is faulted in by steps of this size, so that threads can share the work and a deadline
/// can interrupt it.
const STEP_BYTES: usize = 16 << 20;

/// From Linux 6.1. It makes huge pages even where transparent huge pages are off for shared memory.
const MADV_COLLAPSE: i32 = 25;

/// The size of this kernel's transparent huge pages.
fn huge_page_bytes() -> usize {
    parse_huge_page_bytes(&fs::read_to_string(HUGE_PAGE_SIZE_FILE).unwrap_or_default())
}

fn parse_huge_page_bytes(text: &str) -> usize {
    let stated = text.trim().parse::<usize>().ok().filter(|bytes| bytes.is_power_of_two());
    stated.unwrap_or(USUAL_HUGE_PAGE_BYTES)
}

/// A shared mapping of a whole file in memory, which forked children do not inherit.
pub(crate) struct Mapping {
    start: usize,
    length: usize,
    /// The address range reserved around it, so that huge pages line up.
    reserved: (usize, usize),
    /// The size of the huge pages that it can have, to which its start is aligned.
    pub(super) huge_page_bytes: usize,
    fork: ForkGuard,
}

impl Mapping {
    /// Maps `length` bytes of `file`, which must be unable to shrink below that.
    pub fn new(file: BorrowedFd, length: u64) -> Result<Self> {
        let failed = |error| Error::exhausted(format_args!("map {}", Size(length)), error);
        let sealed = rustix::fs::fcntl_get_seals(file).map_err(failed)?.contains(SealFlags::SHRINK);
        if !sealed {
            return Err(Error::declined("the peer's memory is not sealed"));
        }
        Self::unsealed(file, length)
    }

    /// Maps `length` bytes of a file that cannot be sealed, and that nobody else may shrink.
    pub fn unsealed(file: BorrowedFd, length: u64) -> Result<Self> {
        // Small mappings are many, and no huge page fits them.
        let is_small = length < USUAL_HUGE_PAGE_BYTES as u64;
        Self::aligned(
            file,
            length,
            if is_small { USUAL_HUGE_PAGE_BYTES } else { huge_page_bytes() },
        )
    }

    fn aligned(file: BorrowedFd, length: u64, huge_page_bytes: usize) -> Result<Self> {
        let failed = |error| Error::exhausted(format_args!("map {}", Size(length)), error);
        let stat = rustix::fs::fstat(file).map_err(failed)?;
        if (stat.st_size as u64) < length {
            return Err(Error::declined("the peer's memory is smaller than its stated size"));
        }
        // On hugetlbfs the block size is the page size, which may be larger.
        let alignment = huge_page_bytes.max(stat.st_blksize as usize);
        let (length, room) = (length as usize, length as usize + alignment);
        // SAFETY: the first call takes free address space, and the others stay inside it.
        unsafe {
            let base = mm::mmap_anonymous(null_mut(), room, ProtFlags::empty(), MapFlags::PRIVATE);
            let base = base.map_err(failed)? as usize;
            let start = base.next_multiple_of(alignment);
            let (reserved, fork) = ((base, room), ForkGuard::new());
            let mapping = Self { start, length, reserved, huge_page_bytes: alignment, fork };
            let (at, access) = (start as *mut c_void, ProtFlags::READ | ProtFlags::WRITE);
            mm::mmap(at, length, access, MapFlags::SHARED | MapFlags::FIXED, file, 0)
                .and_then(|_| mm::madvise(at, length, Advice::LinuxDontFork))
                .map_err(failed)?;
            // Huge pages, and core dumps without the cache, are welcome but not needed.
            let _ = mm::madvise(at, length, Advice::LinuxHugepage);
            let _ = mm::madvise(at, length, Advice::LinuxDontDump);
            Ok(mapping)
        }
    }

    pub fn address(&self) -> u64 {
        self.start as u64
    }

    /// Pre-faults existing pages into this process's page tables, for as long as `proceed` allows.
    pub fn fault_in(
        &self,
        pool: &ThreadPool,
        proceed: impl Fn() -> Result<()> + Sync,
    ) -> Result<()> {
        self.in_steps(pool, STEP_BYTES, |start, length| {
            proceed()?;
            // Read faults map many pages at once, and map shared memory writable.
            populate(start, length, Advice::LinuxPopulateRead)
        })
    }

    /// Calls `allocate` for each part of a new mapping, whose pages then come from `node`. The
    /// parts are whole huge pages, because a part of one cannot be collapsed.
    pub(super) fn allocate(
        &self,
        pool: &ThreadPool,
        node: Option<u32>,
        allocate: impl Fn(usize, usize) -> Result<()> + Sync,
    ) -> Result<()> {
        node.map_or(Ok(()), |node| mempolicy::bind(self.start, self.length, node))?;
        self.in_steps(pool, STEP_BYTES.max(self.huge_page_bytes), allocate)
    }

    fn in_steps(
        &self,
        pool: &ThreadPool,
        step_bytes: usize,
        step: impl Fn(usize, usize) -> Result<()> + Sync,
    ) -> Result<()> {
        pool.run(self.length.div_ceil(step_bytes), &|index| {
            let offset = index * step_bytes;
            step(self.start + offset, step_bytes.min(self.length - offset))
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.fork.is_inherited() {
            // SAFETY: the range is ours, and whoever uses it holds the mapping.
            let _ = unsafe { mm::munmap(self.reserved.0 as *mut c_void, self.reserved.1) };
        }
    }
}

/// Makes huge pages in part of a [`Mapping`], wherever a huge page's range already holds a page.
pub(super) fn collapse(start: usize, length: usize) {
    // SAFETY: collapsing changes no byte, and where it fails small pages serve.
    unsafe { libc::madvise(start as *mut c_void, length, MADV_COLLAPSE) };
}

/// Faults in part of a [`Mapping`].
pub(super) fn populate(start: usize, length: usize, advice: Advice) -> Result<()> {
    // SAFETY: populating changes no byte.
    match unsafe { mm::madvise(start as *mut c_void, length, advice) } {
        // Kernels before 5.14 have no such advice.
        Err(Errno::INVAL) => touch(start, length, rustix::param::page_size()),
        other => other.map_err(|error| Error::exhausted("fault in shared memory", error))?,
    }
    Ok(())
}

fn touch(start: usize, length: usize, stride: usize) {
    for address in (start..start + length).step_by(stride) {
        // SAFETY: the address is inside a live mapping of a file that cannot shrink.
        unsafe { (address as *const u8).read_volatile() };
    }
}

/// A sealed memfd and this process's mapping of it.
pub(crate) struct SharedMemory {
    file: OwnedFd,
    pub mapping: Mapping,
}

impl SharedMemory {
    /// Zeroed memory whose pages are allocated when first touched.
    pub fn sparse(name: &str, bytes: u64) -> Result<Self> {
        let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .and_then(|file| {
                rustix::fs::ftruncate(&file, bytes)?;
                rustix::fs::fcntl_add_seals(
                    &file,
                    SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL,
                )?;
                Ok(file)
            })
            .map_err(|error| Error::exhausted("create shared memory", error))?;
        Ok(Self { mapping: Mapping::new(file.as_fd(), bytes)?, file })
    }

    /// Zeroed memory that is all allocated now, in huge pages where the kernel has them.
    pub fn resident(bytes: u64, node: Option<u32>, pool: &ThreadPool) -> Result<Self> {
        check_available(bytes)?;
        let memory = Self::sparse("kvmesh-region", bytes)?;
        memory.mapping.allocate(pool, node, |start, length| {
            touch(start, length, memory.mapping.huge_page_bytes);
            collapse(start, length);
            populate(start, length, Advice::LinuxPopulateWrite)
        })?;
        Ok(memory)
    }

    /// A descriptor to send to a peer.
    pub fn share(&self) -> Result<OwnedFd> {
        Ok(self.file.try_clone()?)
    }
}

impl AsFd for SharedMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for SharedMemory {
    /// Frees the pages even if a paused peer still maps them.
    fn drop(&mut self) {
        if !self.mapping.fork.is_inherited() {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(&self.file, punch, 0, self.mapping.length as u64);
        }
    }
}

/// Whether all of a range is mapped in this process.
pub(crate) fn is_mapped(address: u64, length: u64) -> bool {
    let lead = address % rustix::param::page_size() as u64;
    let (start, length) = ((address - lead) as *mut c_void, (length + lead) as usize);
    // SAFETY: on Linux this flag makes the call check the range and do nothing else.
    unsafe { mm::msync(start, length, mm::MsyncFlags::ASYNC) != Err(Errno::NOMEM) }
}

/// Faulting in more memory than there is would wake the out-of-memory killer, not fail.
pub(super) fn check_available(bytes: u64) -> Result<()> {
    match available_bytes().filter(|available| *available < bytes) {
        None => Ok(()),
        Some(available) => Err(Error::exhausted(
            format_args!("allocate {}", Size(bytes)),
            format_args!("only {} of memory is available; ask for less", Size(available)),
        )),
    }
}

/// The smaller of the machine's available memory and what this process's cgroups still allow.
fn available_bytes() -> Option<u64> {
    let field = |path: &str, name: &str| -> Option<u64> {
        let text = fs::read_to_string(path).ok()?;
        text.lines()
            .find_map(|line| line.strip_prefix(name))?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    };
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    let allowances = std::path::Path::new(own).ancestors().filter_map(|group| {
        let file = |name| format!("/sys/fs/cgroup{}/memory.{name}", group.display());
        let used = ["anon ", "shmem "].map(|name| field(&file("stat"), name).unwrap_or(0));
        Some(field(&file("max"), "")?.saturating_sub(used[0] + used[1]))
    });
    allowances.chain(field("/proc/meminfo", "MemAvailable:").map(|kib| kib << 10)).min()
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;
    use crate::sys::threads::Threads;

    fn pool() -> ThreadPool {
        ThreadPool::new("test", 0, Threads::new())
    }

    #[test]
    fn memory_is_allocated_in_whole_huge_pages_of_the_size_that_the_kernel_states() {
        let memory = SharedMemory::sparse("test", 1 << 30).unwrap();
        for (stated, step_bytes) in
            [("536870912\n", 512 << 20), ("2097152\n", 16 << 20), ("", 16 << 20)]
        {
            let huge = parse_huge_page_bytes(stated);
            let mapping = Mapping::aligned(memory.as_fd(), 1 << 30, huge).unwrap();
            let steps = Mutex::new(Vec::new());
            let note = |start, length| {
                steps.lock().push((start % huge, length));
                Ok(())
            };
            mapping.allocate(&pool(), None, note).unwrap();
            assert_eq!(*steps.lock(), vec![(0, step_bytes); (1 << 30) / step_bytes]);
        }
    }

    #[test]
    fn a_node_that_the_host_lacks_is_an_error() {
        for node in [mempolicy::MAX_NODES - 1, u32::MAX] {
            let error = SharedMemory::resident(4096, Some(node), &pool()).err().unwrap();
            assert!(error.to_string().contains(&format!("NUMA node {node}")), "{error}");
        }
    }
}
