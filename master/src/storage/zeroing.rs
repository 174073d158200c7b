//! The log's files, which are filled with zeros ahead of use.
//!
//! Raft-engine only reserves their blocks, so that each sync must also record which are now
//! written. A sync of blocks that were written before takes less than half as long.

use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;

use raft_engine::env::{DefaultFileSystem, FileSystem, Permission, WriteExt};

type Handle = <DefaultFileSystem as FileSystem>::Handle;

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
        Ok(Writer { file: DefaultFileSystem.new_writer(handle.clone())?, handle })
    }
}

pub struct Writer {
    file: <DefaultFileSystem as FileSystem>::Writer,
    handle: Arc<Handle>,
}

impl WriteExt for Writer {
    fn truncate(&mut self, offset: usize) -> io::Result<()> {
        self.file.truncate(offset)
    }

    /// It is asked only for ranges past all that was written.
    fn allocate(&mut self, offset: usize, size: usize) -> io::Result<()> {
        self.file.allocate(offset, size)?;
        let (zeros, end) = ([0; STEP_BYTES], offset + size);
        let fill = |at| self.handle.write(at, &zeros[..STEP_BYTES.min(end - at)]).map(drop);
        (offset..end).step_by(STEP_BYTES).try_for_each(fill)
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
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
