//! Disk I/O for a batch of objects. Neighbours on disk are coalesced into one system call. Objects
//! that lie in whole blocks of host memory use direct I/O in place, and the others go through an
//! aligned bounce buffer.
//!
//! If an object's memory is reused while it is being written, its checksum may not match the disk.
//! That is harmless: the object has been removed by then, so the master drops the copy.

use std::hash::Hasher;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use kvmesh_protocol::wire::RegionId;
use kvmesh_protocol::{Copied, DISK_BLOCK_BYTES, Extent, Extents, ReplicaId};
use kvmesh_transfer::{self as transfer, Region};
use twox_hash::XxHash3_64;

use super::files::Files;
use super::index::key_of;
use super::job::Job;
use crate::segments::Segments;

/// The most that one read or write moves.
const BUFFER_BYTES: usize = 2 << 20;
/// Peers may write to a region at any time, so it cannot be borrowed for hashing. It is copied out
/// in parts of this size, which stay in the CPU cache.
const HASHED_BYTES: u64 = 128 << 10;
const BLOCK: usize = DISK_BLOCK_BYTES as usize;

/// [`Region::read_file`] or [`Region::write_file`].
type FileIo = fn(&Region, BorrowedFd, u64, &[(u64, u64)]) -> io::Result<()>;

/// A job in progress, with its running checksum.
pub struct IoRequest<'a> {
    pub job: &'a Job,
    /// Where it lies on disk.
    pub extents: Extents,
    hasher: XxHash3_64,
    /// Why it failed, if it has.
    failure: Option<Copied>,
}

impl<'a> IoRequest<'a> {
    /// The checksum covers the id of the replica on disk, so no other's bytes can pass for it.
    pub fn new(job: &'a Job, on_disk: ReplicaId, extents: Extents) -> Self {
        let mut hasher = XxHash3_64::new();
        hasher.write(&key_of(on_disk));
        Self { job, extents, hasher, failure: None }
    }

    pub fn outcome(&self) -> Copied {
        self.failure.unwrap_or_else(|| match (self.job.source, self.hasher.finish()) {
            (None, checksum) => Copied::OnDisk(checksum),
            (Some((_, expected)), checksum) if checksum == expected => Copied::InMemory,
            (Some(_), _) => Copied::SourceDamaged,
        })
    }

    /// Where a piece lies in memory, as (offset, length).
    fn runs(&self, fragment: &Fragment) -> impl Iterator<Item = (u64, u64)> + use<'a> {
        Extent::runs(
            &self.job.memory.extents,
            fragment.start..fragment.start + fragment.data.len() as u64,
        )
    }

    /// Calls `copy` for each run of memory that a piece covers, with its part of the buffer.
    fn for_each_run(
        &mut self,
        segments: &Segments,
        fragment: &Fragment,
        mut copy: impl FnMut(&Region, u64, Range<usize>) -> transfer::Result<()>,
    ) {
        let (memory, mut at) = (&self.job.memory, fragment.data.start);
        let copied = segments.region(memory.region).is_ok_and(|region| {
            self.runs(fragment).all(|(offset, length)| {
                at += length as usize;
                copy(region, offset, at - length as usize..at).is_ok()
            })
        });
        if !copied || at != fragment.data.end {
            self.failure.get_or_insert(Copied::Failed);
        }
    }
}

/// The part of one object that lies in a [`CoalescedIo`].
struct Fragment {
    /// Its index among the requests.
    request: usize,
    /// Where it starts in the object.
    start: u64,
    /// Where it lies in the buffer. Padding follows, up to the next block.
    data: Range<usize>,
}

/// One read or write of a contiguous range of the disk.
struct CoalescedIo {
    offset: u64,
    length: usize,
    fragments: Vec<Fragment>,
}

impl CoalescedIo {
    /// Its region and its runs there, if direct I/O can reach them.
    fn in_whole_blocks(&self, requests: &[IoRequest]) -> Option<(RegionId, Vec<(u64, u64)>)> {
        let region = |fragment: &Fragment| requests[fragment.request].job.memory.region;
        let first = region(self.fragments.first()?);
        let runs =
            self.fragments.iter().flat_map(|fragment| requests[fragment.request].runs(fragment));
        let runs: Vec<_> = runs.collect();
        let is_whole = self.fragments.iter().all(|fragment| region(fragment) == first)
            && runs.iter().all(|(offset, length)| (offset | length) % DISK_BLOCK_BYTES == 0)
            && runs.iter().map(|(_, length)| length).sum::<u64>() == self.length as u64;
        is_whole.then_some((first, runs))
    }
}

/// Covers the objects with as few calls as their order allows. The fragments of each object stay in
/// order, as its checksum needs.
fn coalesce(requests: &[IoRequest]) -> Vec<CoalescedIo> {
    let mut calls: Vec<CoalescedIo> = Vec::new();
    for (request, IoRequest { job, extents, .. }) in requests.iter().enumerate() {
        let mut start = 0;
        for (mut offset, mut left) in Extent::runs(extents, 0..job.size) {
            while left > 0 {
                let continues = |it: &CoalescedIo| {
                    it.offset + it.length as u64 == offset && it.length < BUFFER_BYTES
                };
                if !calls.last().is_some_and(continues) {
                    calls.push(CoalescedIo { offset, length: 0, fragments: Vec::new() });
                }
                let call = calls.last_mut().expect("there is one now");
                let length = left.min((BUFFER_BYTES - call.length) as u64);
                let data = call.length..call.length + length as usize;
                call.length = data.end.next_multiple_of(BLOCK);
                call.fragments.push(Fragment { request, start, data });
                (start, offset, left) = (start + length, offset + length, left - length);
            }
        }
    }
    calls
}

/// One thread's bounce buffer, and the I/O that uses it.
pub struct IoBuffer(Vec<u8>);

impl IoBuffer {
    pub fn new() -> Self {
        Self(vec![0; BUFFER_BYTES + BLOCK])
    }

    /// Writes objects from memory. An error is the disk's, and leaves them all unwritten.
    pub fn write(
        &mut self,
        files: &Files,
        segments: &Segments,
        requests: &mut [IoRequest],
    ) -> io::Result<()> {
        for call in coalesce(requests) {
            if self.zero_copy(Region::write_file, &call, files, segments, requests) {
                continue;
            }
            let CoalescedIo { offset, length, fragments } = call;
            let buffer = self.aligned(length);
            for fragment in &fragments {
                let request = &mut requests[fragment.request];
                request.for_each_run(segments, fragment, |region, at, part| {
                    region.read(at, &mut buffer[part])
                });
                request.hasher.write(&buffer[fragment.data.clone()]);
                buffer[fragment.data.end..fragment.data.end.next_multiple_of(BLOCK)].fill(0);
            }
            files.write(offset, buffer)?;
        }
        Ok(())
    }

    /// Writes zeros to one block, to see whether the disk takes them.
    pub fn clear_block(&mut self, files: &Files, offset: u64) -> io::Result<()> {
        let block = self.aligned(BLOCK);
        block.fill(0);
        files.write(offset, block)
    }

    /// Reads objects into memory. One that the disk cannot deliver counts as damaged.
    pub fn read(&mut self, files: &Files, segments: &Segments, requests: &mut [IoRequest]) {
        requests.sort_by_cached_key(|request| request.extents.first().map(|extent| extent.offset));
        for call in coalesce(requests) {
            if self.zero_copy(Region::read_file, &call, files, segments, requests) {
                continue;
            }
            let CoalescedIo { offset, length, fragments } = call;
            let buffer = self.aligned(length);
            let read = files.read(offset, buffer);
            for fragment in &fragments {
                let request = &mut requests[fragment.request];
                // After an error, retry each object alone, so that a bad sector loses only one.
                let blocks = fragment.data.start..fragment.data.end.next_multiple_of(BLOCK);
                let own_offset = offset + blocks.start as u64;
                if read.is_err() && files.read(own_offset, &mut buffer[blocks]).is_err() {
                    request.failure = Some(Copied::SourceDamaged);
                    continue;
                }
                request.hasher.write(&buffer[fragment.data.clone()]);
                request.for_each_run(segments, fragment, |region, at, part| {
                    region.write(at, &buffer[part])
                });
            }
        }
    }

    /// Does the I/O in place, and hashes the memory. Returns false if the call must go through the
    /// buffer instead, which is also where disk errors are handled.
    fn zero_copy(
        &mut self,
        file_io: FileIo,
        call: &CoalescedIo,
        files: &Files,
        segments: &Segments,
        requests: &mut [IoRequest],
    ) -> bool {
        let moved = call.in_whole_blocks(requests).and_then(|(region, runs)| {
            let (file, position) = files.holding(call.offset, call.length)?;
            let region = segments.region(region).ok()?;
            file_io(region, file, position, &runs).ok().map(|()| region)
        });
        let Some(region) = moved else { return false };
        for fragment in &call.fragments {
            let request = &mut requests[fragment.request];
            for (offset, length) in request.runs(fragment) {
                for done in (0..length).step_by(HASHED_BYTES as usize) {
                    let part = self.aligned(HASHED_BYTES.min(length - done) as usize);
                    match region.read(offset + done, part) {
                        Ok(()) => request.hasher.write(part),
                        Err(_) => request.failure = Some(Copied::Failed),
                    }
                }
            }
        }
        true
    }

    fn aligned(&mut self, length: usize) -> &mut [u8] {
        let start = self.0.as_ptr().align_offset(BLOCK);
        &mut self.0[start..start + length]
    }
}
