//! Large preallocated files that form one range of bytes.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};

use kvmesh_protocol::wire::Size;
use rustix::fs::{FallocateFlags, OFlags, fallocate, fcntl_setfl, statvfs};
use rustix::io::Errno;

use super::directory::{Directory, open_or_create};

/// The size of every file but the last. It is part of the format.
pub const FILE_BYTES: u64 = 16 << 30;

/// Offsets, lengths and buffers are aligned to whole blocks, as direct I/O needs.
pub struct Files {
    files: Vec<File>,
    bytes: u64,
    file_bytes: u64,
    direct: bool,
}

impl Files {
    /// Makes the files add up to `bytes`, whatever they were before.
    pub fn open(directory: &Directory, bytes: u64, file_bytes: u64) -> io::Result<Self> {
        let paths = || (0..).map(|number| directory.data_file(number));
        let owned: u64 =
            paths().map_while(|path| fs::metadata(path).ok()).map(|it| it.blocks() * 512).sum();
        let system = statvfs(directory.path())?;
        let available = system.f_bavail.saturating_mul(system.f_frsize).saturating_add(owned);
        if bytes > available {
            return Err(io::Error::other(format!(
                "{} were asked for and its file system has room for {}; lend less",
                Size(bytes),
                Size(available)
            )));
        }
        let count = bytes.div_ceil(file_bytes) as usize;
        paths().skip(count).take_while(|path| path.exists()).try_for_each(fs::remove_file)?;

        let (mut files, mut direct) = (Vec::new(), true);
        for (number, path) in paths().take(count).enumerate() {
            let length = file_bytes.min(bytes - number as u64 * file_bytes);
            let file = open_or_create().open(path)?;
            file.set_len(length)?;
            match fallocate(&file, FallocateFlags::empty(), 0, length) {
                Ok(()) | Err(Errno::OPNOTSUPP) => {}
                Err(error) => return Err(error.into()),
            }
            direct &= fcntl_setfl(&file, OFlags::DIRECT).is_ok();
            files.push(file);
        }
        Ok(Self { files, bytes, file_bytes, direct })
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether reads and writes bypass the page cache.
    pub fn is_direct(&self) -> bool {
        self.direct
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.parts(offset, buffer.len(), |file, at, part| file.read_exact_at(&mut buffer[part], at))
    }

    pub fn write(&self, offset: u64, buffer: &[u8]) -> io::Result<()> {
        self.parts(offset, buffer.len(), |file, at, part| file.write_all_at(&buffer[part], at))
    }

    /// The file that holds all of a range, and where the range starts in it.
    pub fn holding(&self, offset: u64, length: usize) -> Option<(BorrowedFd<'_>, u64)> {
        let (number, at) = (offset / self.file_bytes, offset % self.file_bytes);
        let file = self.files.get(number as usize)?;
        (at + length as u64 <= self.file_bytes).then(|| (file.as_fd(), at))
    }

    fn parts(
        &self,
        offset: u64,
        length: usize,
        mut act: impl FnMut(&File, u64, Range<usize>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut done = 0;
        while done < length {
            let position = offset + done as u64;
            let (number, at) = (position / self.file_bytes, position % self.file_bytes);
            let file = self.files.get(number as usize).ok_or(io::ErrorKind::UnexpectedEof)?;
            let end = length.min(done + (self.file_bytes - at) as usize);
            act(file, at, done..end)?;
            done = end;
        }
        Ok(())
    }
}
