//! Pre-zeroes the log's files just ahead of the write position.
//!
//! Raft-engine only calls `fallocate`, which leaves unwritten extents, so every sync must also
//! update file system metadata. Syncing blocks that were written before takes less than half as
//! long.

use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use raft_engine::env::{DefaultFileSystem, FileSystem, Permission, WriteExt};

type Handle = <DefaultFileSystem as FileSystem>::Handle;

/// Enough for many syncs, and little enough not to hold up the one that writes it.
const AHEAD_BYTES: usize = 256 << 10;
/// Larger writes get larger pages in the kernel's cache, which make every later sync slower.
const STEP_BYTES: usize = 16 << 10;

pub struct Zeroing;

impl FileSystem for Zeroing {
    type Handle = Handle;
    type Reader = <DefaultFileSystem as FileSystem>::Reader;
    type Writer = Writer;

    fn create<P: AsRef<Path>>(&self, path: P) -> io::Result<Handle> {
        DefaultFileSystem.create(path)
    }

    fn open<P: AsRef<Path>>(&self, path: P, permission: Permission) -> io::Result<Handle> {
        DefaultFileSystem.open(path, permission)
    }

    fn delete<P: AsRef<Path>>(&self, path: P) -> io::Result<()> {
        DefaultFileSystem.delete(path)
    }

    fn rename<P: AsRef<Path>>(&self, from: P, to: P) -> io::Result<()> {
        DefaultFileSystem.rename(from, to)
    }

    fn new_reader(&self, handle: Arc<Handle>) -> io::Result<Self::Reader> {
        DefaultFileSystem.new_reader(handle)
    }

    fn new_writer(&self, handle: Arc<Handle>) -> io::Result<Writer> {
        Ok(Writer { file: DefaultFileSystem.new_writer(handle.clone())?, handle, fresh: 0..0 })
    }
}

pub struct Writer {
    file: <DefaultFileSystem as FileSystem>::Writer,
    handle: Arc<Handle>,
    /// The end of the file, as far as it is reserved and has never been written.
    fresh: Range<usize>,
}

impl Writer {
    /// To be called when data has been written up to `end`.
    fn zero_after(&mut self, end: usize) -> io::Result<()> {
        if end >= self.fresh.start {
            self.fresh.start = self.fresh.end.min(end + AHEAD_BYTES).max(end);
            for at in (end..self.fresh.start).step_by(STEP_BYTES) {
                self.handle.write(at, &[0; STEP_BYTES][..STEP_BYTES.min(self.fresh.start - at)])?;
            }
        }
        Ok(())
    }
}

impl WriteExt for Writer {
    fn truncate(&mut self, offset: usize) -> io::Result<()> {
        self.fresh = 0..0;
        self.file.truncate(offset)
    }

    fn allocate(&mut self, offset: usize, size: usize) -> io::Result<()> {
        self.file.allocate(offset, size)?;
        self.fresh = offset..offset + size;
        Ok(())
    }
}

impl Write for Writer {
    /// The log is only appended to, so nothing that counts lies beyond a write.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        let end = self.file.stream_position()?;
        self.zero_after(end as usize).map(|()| written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Seek for Writer {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}
