//! System calls on a blocking socket, repeated under a [`Deadline`].

use std::io::{self, IoSlice, Read, Write};

use smallvec::SmallVec;
use socket2::Socket;

use crate::types::Deadline;
use crate::{Error, Result};

/// Bounds on one system call, so that deadlines are noticed.
const MAX_CALL_BYTES: usize = 2 << 20;
const MAX_CALL_VECTORS: usize = 1024;

/// `(address, length)` pairs.
pub(crate) trait Ranges: Iterator<Item = (u64, u64)> {}
impl<I: Iterator<Item = (u64, u64)>> Ranges for I {}

/// Retries a system call until it has moved at least one byte.
pub(super) fn retry_io(
    deadline: &Deadline,
    mut call: impl FnMut() -> io::Result<usize>,
) -> Result<usize> {
    loop {
        match call() {
            Ok(0) => return Err(io::Error::other("it closed the connection").into()),
            Ok(bytes) => {
                deadline.note_moved(bytes);
                return Ok(bytes);
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => deadline.check_stall()?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => deadline.check()?,
            Err(error) => return Err(error.into()),
        }
    }
}

/// Sends or receives all of `ranges` through `call`, in bounded batches of `iovec`s.
pub(super) fn vectored(
    ranges: impl Ranges,
    deadline: &Deadline,
    call: impl Fn(&mut libc::msghdr) -> isize,
) -> Result<()> {
    let mut ranges = ranges.filter(|(_, length)| *length > 0);
    let mut window = SmallVec::<[libc::iovec; 8]>::new();
    let (mut window_bytes, mut rest) = (0, None);
    for round in 0u64.. {
        while window.len() < MAX_CALL_VECTORS && window_bytes < MAX_CALL_BYTES {
            let Some((address, length)) = rest.take().or_else(|| ranges.next()) else { break };
            let taken = length.min(MAX_CALL_BYTES as u64);
            window.push(libc::iovec { iov_base: address as *mut _, iov_len: taken as usize });
            window_bytes += taken as usize;
            rest = (taken < length).then_some((address + taken, length - taken));
        }
        if window.is_empty() {
            break;
        }
        if round > 0 {
            deadline.check()?;
        }
        // SAFETY: all zeros is an empty message header.
        let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
        (header.msg_iov, header.msg_iovlen) = (window.as_mut_ptr(), window.len() as _);
        let mut moved = retry_io(deadline, || {
            usize::try_from(call(&mut header)).map_err(|_| match io::Error::last_os_error() {
                error if error.raw_os_error() == Some(libc::EFAULT) => io::Error::other(
                    Error::invalid("a local address is not host memory that allows this access"),
                ),
                error => error,
            })
        })?;
        window_bytes -= moved;
        window.retain(|vector| {
            let done = moved.min(vector.iov_len);
            moved -= done;
            vector.iov_base = vector.iov_base.wrapping_byte_add(done);
            vector.iov_len -= done;
            vector.iov_len > 0
        });
    }
    Ok(())
}

/// A socket whose writes raise no SIGPIPE, which would end a host that does not ignore it.
pub(super) struct Raw<'a>(pub &'a Socket);

impl Read for Raw<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read(bytes)
    }
}

impl Write for Raw<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send_with_flags(bytes, libc::MSG_NOSIGNAL)
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        self.0.send_vectored_with_flags(slices, libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
