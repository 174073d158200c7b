//! Host memory that outlives its process: files in a directory on tmpfs or hugetlbfs, one for each
//! NUMA node or one in all.
//!
//! Unlike a memfd, a file cannot be sealed, and whoever shrinks it makes its users fault. So only
//! its owner may open it, peers are passed descriptors, and every page is allocated before use.

use std::fs::{DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvmesh_wire::{ForkGuard, Size};
use rustix::fs::{AtFlags, Dir, FallocateFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::memfd::{self, Mapping};
use super::pool::ThreadPool;
use super::threads::poll_until;
use crate::{Error, ErrorKind, Result};

const MEMORY_FILE: &str = "kvmesh-memory";
const NODE_FILE_PREFIX: &str = "kvmesh-memory-node";
const LOCK_FILE: &str = "kvmesh-lock";

/// A file's length is a multiple of this on every kernel. It is part of the format.
const FILE_GRANULE_BYTES: u64 = 2 << 20;

/// A store that was just killed holds its lock until the kernel has unmapped its memory.
const LOCK_WITHIN: Duration = Duration::from_secs(5);

const TMPFS_MAGIC: u32 = 0x0102_1994;
const HUGETLBFS_MAGIC: u32 = 0x9584_58f6;
const OTHERS_WRITE: u32 = 0o002;
const STICKY: u32 = 0o1000;

/// A directory in which a store keeps its memory. It is locked until every clone is dropped, and
/// the memory holds one.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct MemoryDir {
    path: PathBuf,
    directory: Arc<File>,
    _lock: Arc<FileLock>,
    is_tmpfs: bool,
}

impl MemoryDir {
    /// Creates the directory if need be, checks it, and locks it.
    pub fn open(path: &Path) -> Result<Self> {
        Self::try_open(path).map_err(|cause| failure(path, cause))
    }

    fn try_open(path: &Path) -> io::Result<Self> {
        let refuse = |text: &str| Err(io::Error::other(text));
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let directory = File::open(path)?;
        let kind = rustix::fs::fstatfs(&directory)?.f_type as u32;
        if ![TMPFS_MAGIC, HUGETLBFS_MAGIC].contains(&kind) {
            return refuse("it is not on tmpfs or hugetlbfs; use one such as /dev/shm/kvmesh");
        }
        let found = directory.metadata()?;
        if ![0, own_user()].contains(&found.uid())
            || found.mode() & (OTHERS_WRITE | STICKY) == OTHERS_WRITE
        {
            return refuse(
                "another user could replace its files; name a new directory, which the store \
                 creates for its own user",
            );
        }
        let _lock = FileLock::acquire(open_own(&directory, LOCK_FILE, OFlags::CREATE)?)?.into();
        let is_tmpfs = kind == TMPFS_MAGIC;
        Ok(Self { path: path.into(), directory: directory.into(), _lock, is_tmpfs })
    }

    /// Deletes the memory's files. Their pages stay until nobody can be copying them.
    pub fn discard(&self) -> Result<()> {
        self.nodes()?.into_iter().try_for_each(|node| self.delete(node))
    }

    fn delete(&self, node: Option<u32>) -> Result<()> {
        match rustix::fs::unlinkat(&self.directory, file_name(node), AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(error) => Err(failure(&self.path, error)),
        }
    }

    /// The node of each memory file there, in order.
    fn nodes(&self) -> Result<Vec<Option<u32>>> {
        let mut nodes = Vec::new();
        for entry in Dir::read_from(&self.directory).map_err(|it| failure(&self.path, it))? {
            let entry = entry.map_err(|error| failure(&self.path, error))?;
            let name = entry.file_name().to_string_lossy();
            let node = name.strip_prefix(NODE_FILE_PREFIX).and_then(|it| it.parse().ok());
            nodes.extend((name == file_name(node)).then_some(node));
        }
        nodes.sort_unstable();
        Ok(nodes)
    }

    /// The size of its pages, if it is on hugetlbfs.
    pub(crate) fn hugetlb_page_bytes(&self) -> Option<u64> {
        self.directory.metadata().ok().filter(|_| !self.is_tmpfs).map(|it| it.blksize())
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The files that an earlier run left, each with the node that it is bound to.
    pub(crate) fn existing(&self) -> Result<Vec<(Option<u32>, File)>> {
        let open = |node| Ok((node, open_own(&self.directory, &file_name(node), OFlags::empty())?));
        let files: io::Result<_> = self.nodes()?.into_iter().map(open).collect();
        files.map_err(|error| failure(&self.path, error))
    }

    /// Locks a memory file itself, which holds even if somebody deletes the directory's lock.
    pub(crate) fn lock(&self, file: &File) -> Result<FileLock> {
        reopen(file).and_then(FileLock::acquire).map_err(|error| failure(&self.path, error))
    }

    /// Checks that nothing but a store has written `file`, as far as its inode shows.
    pub(crate) fn check_untouched(&self, file: &File) -> Result<(), &'static str> {
        let found = file.metadata().map_err(|_| "it cannot be examined")?;
        if found.mode() & OTHERS_WRITE != 0 || found.nlink() != 1 {
            return Err("others could write to it");
        }
        if found.blocks() * 512 < found.len() + self.guard_bytes() {
            return Err("it was cut short or copied over");
        }
        // Kubernetes opens a volume's files to the pod's group at each start.
        file.set_permissions(Permissions::from_mode(0o600)).map_err(|_| "it cannot be made private")
    }

    /// The length of a file that holds at least `bytes`.
    pub(crate) fn file_bytes(&self, bytes: u64) -> Result<u64> {
        let page = self.directory.metadata().map_err(|error| failure(&self.path, error))?.blksize();
        let length = bytes.checked_next_multiple_of(page.max(FILE_GRANULE_BYTES));
        length.ok_or_else(|| failure(&self.path, "that size is too large"))
    }

    /// Makes a file, with all its pages, and maps it.
    pub(crate) fn create(
        &self,
        length: u64,
        node: Option<u32>,
        pool: &ThreadPool,
    ) -> Result<(File, Mapping)> {
        let space = rustix::fs::fstatvfs(&self.directory).map_err(|it| failure(&self.path, it))?;
        let (needed, free) = (length + self.guard_bytes(), space.f_bavail * space.f_frsize);
        // A mount without a size limit reports no blocks.
        if space.f_blocks > 0 && free < needed {
            return Err(self.full(needed, format_args!("only {} is free there", Size(free))));
        }
        if self.is_tmpfs {
            memfd::check_available(length)?;
        }
        let file = open_own(&self.directory, &file_name(node), OFlags::CREATE | OFlags::EXCL);
        let file = file.map_err(|error| failure(&self.path, error))?;
        match self.fill(&file, length, node, pool) {
            Ok(mapping) => Ok((file, mapping)),
            Err(error) if error.kind() == ErrorKind::Invalid => self.delete(node).and(Err(error)),
            Err(error) => self.delete(node).and(Err(self.full(needed, error))),
        }
    }

    fn fill(
        &self,
        file: &File,
        length: u64,
        node: Option<u32>,
        pool: &ThreadPool,
    ) -> Result<Mapping> {
        // Unlike a page fault, this fails with an error when the file system is full.
        let allocate = |offset: u64, bytes: u64| {
            let call = || rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, offset, bytes);
            rustix::io::retry_on_intr(call).map_err(|it| Error::exhausted("allocate pages", it))
        };
        file.set_len(length).map_err(|error| Error::exhausted("size the file", error))?;
        let mapping = Mapping::unsealed(file.as_fd(), length)?;
        mapping.allocate(pool, node, |start, bytes| {
            let (offset, end) = (start as u64 - mapping.address(), bytes as u64);
            if self.is_tmpfs {
                let mut huge_pages = (0..end).step_by(mapping.huge_page_bytes);
                huge_pages.try_for_each(|at| allocate(offset + at, 1))?;
                memfd::collapse(start, bytes);
            }
            // On hugetlbfs only a fault obeys the mapping's policy. Mapping has reserved the pages.
            if self.is_tmpfs || node.is_none() {
                allocate(offset, end)?;
            }
            memfd::populate(start, bytes, Advice::LinuxPopulateWrite)
        })?;
        if self.is_tmpfs {
            allocate(length, self.guard_bytes())?;
        }
        Ok(mapping)
    }

    /// What is allocated beyond the end of the file. Copying over a file truncates it first, which
    /// frees these bytes, and so shows. Nothing can be copied onto hugetlbfs.
    fn guard_bytes(&self) -> u64 {
        if self.is_tmpfs { rustix::param::page_size() as u64 } else { 0 }
    }

    fn full(&self, needed: u64, cause: impl std::fmt::Display) -> Error {
        let remedy = if self.is_tmpfs { "enlarge the tmpfs" } else { "reserve more huge pages" };
        Error::exhausted(
            format_args!("keep {} in {:?}", Size(needed), self.path),
            format_args!("{cause}; {remedy}, or lend less"),
        )
    }
}

/// An exclusive lock on a file. A mapping holds it, and no descriptor, so that a forked child does
/// not keep it after this process has let go or died.
#[derive(Debug)]
pub(crate) struct FileLock {
    start: usize,
    length: usize,
    fork: ForkGuard,
}

impl FileLock {
    fn acquire(file: File) -> io::Result<Self> {
        let is_taken = || matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        if !poll_until(Some(Instant::now() + LOCK_WITHIN), || !is_taken()) {
            let text = "another store uses it; give each store a directory of its own";
            return Err(io::Error::other(text));
        }
        file.try_lock()?;
        let length = file.metadata()?.blksize() as usize;
        let (access, flags) = (ProtFlags::empty(), MapFlags::SHARED | MapFlags::NORESERVE);
        // SAFETY: the mapping takes free address space, and can be neither read nor written.
        unsafe {
            let start = mm::mmap(std::ptr::null_mut(), length, access, flags, &file, 0)?;
            let lock = Self { start: start as usize, length, fork: ForkGuard::new() };
            mm::madvise(start, length, Advice::LinuxDontFork)?;
            Ok(lock)
        }
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        if !self.fork.is_inherited() {
            // SAFETY: the range is ours, and nothing points into it.
            let _ = unsafe { mm::munmap(self.start as *mut _, self.length) };
        }
    }
}

fn file_name(node: Option<u32>) -> String {
    node.map_or(MEMORY_FILE.into(), |node| format!("{NODE_FILE_PREFIX}{node}"))
}

/// Opens a plain file of this user's in `directory`, and follows no link.
fn open_own(directory: &File, name: &str, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let foreign = || io::Error::other(format!("{name} is not a file of this user's; delete it"));
    let file = match rustix::fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR) {
        Err(Errno::ACCESS) if rustix::fs::statat(directory, name, AtFlags::empty()).is_ok() => {
            return Err(foreign());
        }
        Err(Errno::LOOP | Errno::ISDIR) => return Err(foreign()),
        opened => File::from(opened?),
    };
    let found = file.metadata()?;
    if found.is_file() && found.uid() == own_user() { Ok(file) } else { Err(foreign()) }
}

fn failure(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::invalid(format_args!("cannot keep memory in {path:?}: {cause}"))
}

fn own_user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Opens `file` again. The result has locks of its own, which a duplicate would not.
pub(crate) fn reopen(file: &File) -> io::Result<File> {
    File::options().read(true).write(true).open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

/// Locks the byte at `offset`, unless another opening of the file has. The lock goes with the
/// descriptor to other processes, and lasts until its last duplicate and mapping are gone.
pub(crate) fn try_lock_byte(file: &File, offset: u64) -> bool {
    byte_lock(file, libc::F_OFD_SETLK, offset).is_some()
}

/// Whether another opening of the file may have locked the byte at `offset`.
pub(crate) fn is_byte_locked(file: &File, offset: u64) -> bool {
    byte_lock(file, libc::F_OFD_GETLK, offset).is_none_or(|it| it.l_type != libc::F_UNLCK as i16)
}

fn byte_lock(file: &File, command: i32, offset: u64) -> Option<libc::flock> {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: offset as i64,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to this struct, which outlives the call.
    (unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } == 0).then_some(lock)
}
