//! Moving ranges of host memory through a TLS session.
//!
//! Other threads and processes may be writing the ranges, so no slice may refer to them. They are
//! copied with [`memcpy`], to and from memory that is ours alone.

use kvmesh_wire::tls::Session;
use socket2::Socket;

use super::memcpy::{self, Run};
use super::socket_io::{Ranges, Raw, retry_io};
use crate::Result;
use crate::types::Deadline;

/// What is encrypted for one system call: four full records, which stay in the CPU's cache.
const GATHER_BYTES: usize = 64 << 10;

/// # Safety
/// The ranges are readable.
pub(super) unsafe fn send_ranges(
    session: &mut Session,
    socket: &Socket,
    ranges: impl Ranges,
    deadline: &Deadline,
) -> Result<()> {
    session.allow_vectored_writes();
    let mut send = |mut bytes: &[u8]| -> Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[retry_io(deadline, || session.write(&mut Raw(socket), bytes))?..];
        }
        Ok(())
    };
    let mut gathered = Vec::<u8>::with_capacity(GATHER_BYTES);
    for (mut from, mut left) in ranges {
        while left > 0 {
            if gathered.len() == GATHER_BYTES {
                send(&gathered)?;
                gathered.clear();
                deadline.check()?;
            }
            let length = left.min((GATHER_BYTES - gathered.len()) as u64);
            let to = gathered.spare_capacity_mut().as_mut_ptr() as u64;
            // SAFETY: the caller's promise covers the source, and the copy fills spare capacity.
            unsafe {
                memcpy::cached(std::iter::once(Run { from, to, length }));
                gathered.set_len(gathered.len() + length as usize);
            }
            (from, left) = (from + length, left - length);
        }
    }
    send(&gathered)
}

/// # Safety
/// The ranges are writable.
pub(super) unsafe fn receive_ranges(
    session: &mut Session,
    socket: &Socket,
    ranges: impl Ranges,
    deadline: &Deadline,
) -> Result<()> {
    let mut unchecked = 0;
    for (mut to, mut left) in ranges {
        while left > 0 {
            if unchecked >= GATHER_BYTES {
                deadline.check()?;
                unchecked = 0;
            }
            let take = |bytes: &[u8]| {
                let length = left.min(bytes.len() as u64);
                // SAFETY: the caller's promise covers the destination, and `bytes` is the source.
                unsafe {
                    memcpy::cached(std::iter::once(Run { from: bytes.as_ptr() as u64, to, length }))
                };
                length as usize
            };
            let taken = retry_io(deadline, || session.read_with(&mut Raw(socket), take))?;
            (to, left, unchecked) = (to + taken as u64, left - taken as u64, unchecked + taken);
        }
    }
    Ok(())
}
