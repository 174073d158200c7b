//! File I/O straight to and from a region, for a store's disks.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::Region;

type Vectored = unsafe extern "C" fn(i32, *const libc::iovec, i32, libc::off_t) -> isize;

impl Region {
    /// Fills `(offset, length)` runs of host memory with one read from `position` in `file`.
    /// Anything short of that is an error.
    #[doc(hidden)]
    pub fn read_file(
        &self,
        file: BorrowedFd,
        position: u64,
        runs: &[(u64, u64)],
    ) -> io::Result<()> {
        self.file_io(libc::preadv, file, position, runs)
    }

    /// The reverse of [`Self::read_file`].
    #[doc(hidden)]
    pub fn write_file(
        &self,
        file: BorrowedFd,
        position: u64,
        runs: &[(u64, u64)],
    ) -> io::Result<()> {
        self.file_io(libc::pwritev, file, position, runs)
    }

    fn file_io(
        &self,
        call: Vectored,
        file: BorrowedFd,
        position: u64,
        runs: &[(u64, u64)],
    ) -> io::Result<()> {
        if self.gpu().is_some() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let vector = |&(offset, length): &(u64, u64)| {
            let address = self.at(offset, length as usize).map_err(io::Error::other)?;
            Ok(libc::iovec { iov_base: address as *mut _, iov_len: length as usize })
        };
        let vectors = runs.iter().map(vector).collect::<io::Result<Vec<_>>>()?;
        let count = vectors.len().try_into().map_err(io::Error::other)?;
        // SAFETY: each vector was checked to lie in the region, which is host memory that outlives
        // the call and to which no reference exists.
        let moved = unsafe { call(file.as_raw_fd(), vectors.as_ptr(), count, position as _) };
        match usize::try_from(moved) {
            Ok(moved) if moved == vectors.iter().map(|it| it.iov_len).sum::<usize>() => Ok(()),
            Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }
}
