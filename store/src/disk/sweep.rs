//! Moves a batch of objects between memory and disk: in place where they lie in whole blocks of
//! host memory, and otherwise through an aligned buffer.
//!
//! Memory that is reused during a write may give a checksum that does not fit the disk. Its object
//! is gone by then, so the master drops the copy.

use std::hash::Hasher;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use kvmesh_protocol::wire::RegionId;
use kvmesh_protocol::{Copied, DISK_BLOCK_BYTES, Extent, Extents, ReplicaId};
use kvmesh_transfer::{self as transfer, Region};
use twox_hash::XxHash3_64;

use super::Job;
use super::files::Files;
use super::index::key_of;
use crate::segments::Segments;

/// The most that one read or write moves.
const BUFFER_BYTES: usize = 2 << 20;
/// Memory is hashed by way of a part of the buffer that stays in the cache.
const HASHED_BYTES: u64 = 128 << 10;
const BLOCK: usize = DISK_BLOCK_BYTES as usize;

/// [`Region::read_file`] or [`Region::write_file`].
type FileIo = fn(&Region, BorrowedFd, u64, &[(u64, u64)]) -> io::Result<()>;

/// A job on its way through a sweep.
pub struct Passage<'a> {
    pub job: &'a Job,
    /// Where it lies on disk.
    pub extents: Extents,
    hasher: XxHash3_64,
    /// Why it did not get through.
    failure: Option<Copied>,
}

impl<'a> Passage<'a> {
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
    fn runs(&self, piece: &Piece) -> impl Iterator<Item = (u64, u64)> + use<'a> {
        Extent::runs(&self.job.memory.extents, piece.start..piece.start + piece.data.len() as u64)
    }

    /// Calls `copy` for each run of memory that a piece covers, with its part of the buffer.
    fn for_each_run(
        &mut self,
        segments: &Segments,
        piece: &Piece,
        mut copy: impl FnMut(&Region, u64, Range<usize>) -> transfer::Result<()>,
    ) {
        let (memory, mut at) = (&self.job.memory, piece.data.start);
        let copied = segments.region(memory.region).is_ok_and(|region| {
            self.runs(piece).all(|(offset, length)| {
                at += length as usize;
                copy(region, offset, at - length as usize..at).is_ok()
            })
        });
        if !copied || at != piece.data.end {
            self.failure.get_or_insert(Copied::Failed);
        }
    }
}

/// The part of one object that lies in a stretch.
struct Piece {
    passage: usize,
    /// Where it starts in the object.
    start: u64,
    /// Where it lies in the buffer. Padding follows, up to the next block.
    data: Range<usize>,
}

/// One read or write.
struct Stretch {
    offset: u64,
    length: usize,
    pieces: Vec<Piece>,
}

impl Stretch {
    /// Its region and its runs there, if direct I/O can reach them.
    fn in_whole_blocks(&self, passages: &[Passage]) -> Option<(RegionId, Vec<(u64, u64)>)> {
        let region = |piece: &Piece| passages[piece.passage].job.memory.region;
        let first = region(self.pieces.first()?);
        let runs = self.pieces.iter().flat_map(|piece| passages[piece.passage].runs(piece));
        let runs: Vec<_> = runs.collect();
        let is_whole = self.pieces.iter().all(|piece| region(piece) == first)
            && runs.iter().all(|(offset, length)| (offset | length) % DISK_BLOCK_BYTES == 0)
            && runs.iter().map(|(_, length)| length).sum::<u64>() == self.length as u64;
        is_whole.then_some((first, runs))
    }
}

/// Cuts the objects, each from its start to its end, into as few stretches as their order allows.
fn stretches(passages: &[Passage]) -> Vec<Stretch> {
    let mut stretches: Vec<Stretch> = Vec::new();
    for (passage, Passage { job, extents, .. }) in passages.iter().enumerate() {
        let mut start = 0;
        for (mut offset, mut left) in Extent::runs(extents, 0..job.size) {
            while left > 0 {
                let goes_on = |it: &Stretch| {
                    it.offset + it.length as u64 == offset && it.length < BUFFER_BYTES
                };
                if !stretches.last().is_some_and(goes_on) {
                    stretches.push(Stretch { offset, length: 0, pieces: Vec::new() });
                }
                let stretch = stretches.last_mut().expect("there is one now");
                let length = left.min((BUFFER_BYTES - stretch.length) as u64);
                let data = stretch.length..stretch.length + length as usize;
                stretch.length = data.end.next_multiple_of(BLOCK);
                stretch.pieces.push(Piece { passage, start, data });
                (start, offset, left) = (start + length, offset + length, left - length);
            }
        }
    }
    stretches
}

/// One thread's buffer.
pub struct Sweeper(Vec<u8>);

impl Sweeper {
    pub fn new() -> Self {
        Self(vec![0; BUFFER_BYTES + BLOCK])
    }

    /// Writes objects from memory. An error is the disk's, and leaves them all unwritten.
    pub fn write(
        &mut self,
        files: &Files,
        segments: &Segments,
        passages: &mut [Passage],
    ) -> io::Result<()> {
        for stretch in stretches(passages) {
            if self.move_in_place(Region::write_file, &stretch, files, segments, passages) {
                continue;
            }
            let Stretch { offset, length, pieces } = stretch;
            let buffer = self.aligned(length);
            for piece in &pieces {
                let passage = &mut passages[piece.passage];
                passage.for_each_run(segments, piece, |region, at, part| {
                    region.copy_out(at, &mut buffer[part])
                });
                passage.hasher.write(&buffer[piece.data.clone()]);
                buffer[piece.data.end..piece.data.end.next_multiple_of(BLOCK)].fill(0);
            }
            files.write(offset, buffer)?;
        }
        Ok(())
    }

    /// Reads objects into memory. One that the disk cannot deliver counts as damaged.
    pub fn read(&mut self, files: &Files, segments: &Segments, passages: &mut [Passage]) {
        passages.sort_by_cached_key(|passage| passage.extents.first().map(|extent| extent.offset));
        for stretch in stretches(passages) {
            if self.move_in_place(Region::read_file, &stretch, files, segments, passages) {
                continue;
            }
            let Stretch { offset, length, pieces } = stretch;
            let buffer = self.aligned(length);
            let read = files.read(offset, buffer);
            for piece in &pieces {
                let passage = &mut passages[piece.passage];
                // A bad sector must not take its neighbours with it.
                let blocks = piece.data.start..piece.data.end.next_multiple_of(BLOCK);
                let own_offset = offset + blocks.start as u64;
                if read.is_err() && files.read(own_offset, &mut buffer[blocks]).is_err() {
                    passage.failure = Some(Copied::SourceDamaged);
                    continue;
                }
                passage.hasher.write(&buffer[piece.data.clone()]);
                passage.for_each_run(segments, piece, |region, at, part| {
                    region.copy_in(at, &buffer[part])
                });
            }
        }
    }

    /// False if the stretch has to go through the buffer, which also deals with a disk's errors.
    fn move_in_place(
        &mut self,
        act: FileIo,
        stretch: &Stretch,
        files: &Files,
        segments: &Segments,
        passages: &mut [Passage],
    ) -> bool {
        let moved = stretch.in_whole_blocks(passages).and_then(|(region, runs)| {
            let (file, position) = files.holding(stretch.offset, stretch.length)?;
            let region = segments.region(region).ok()?;
            act(region, file, position, &runs).ok().map(|()| region)
        });
        let Some(region) = moved else { return false };
        for piece in &stretch.pieces {
            let passage = &mut passages[piece.passage];
            for (offset, length) in passage.runs(piece) {
                for done in (0..length).step_by(HASHED_BYTES as usize) {
                    let part = self.aligned(HASHED_BYTES.min(length - done) as usize);
                    match region.copy_out(offset + done, part) {
                        Ok(()) => passage.hasher.write(part),
                        Err(_) => passage.failure = Some(Copied::Failed),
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
