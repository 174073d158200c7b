//! Packing and unpacking bf16 on the GPU, as part of a gather or a scatter.

use super::copy_stream::{CopyStream, LIST_BYTES, STAGING_BYTES};
use super::scratch::{self, Scratch};
use crate::Result;
use crate::sys::memcpy::Run;
use crate::types::packed::{Layout, Unpack};

/// One thread block works on a page.
const THREADS: u32 = 256;
/// The kernel counts a value's patches in these low bits of its tally, and its pages above them.
const TALLY_BITS: u32 = 40;

const _: () = assert!(LIST_BYTES <= scratch::LIST_BYTES);

/// One value to pack. The kernel reads this layout.
#[derive(Clone, Copy)]
#[repr(C)]
struct Pack {
    to: u64,
    size: u64,
    tally: u64,
    first_page: u32,
    first_piece: u32,
    pieces: u32,
    max_patches: u32,
}

/// One run of it. The kernel reads this layout.
#[repr(C)]
struct Piece {
    /// Where the value would start if all of it lay before this run.
    origin: u64,
    /// The offset in the value at which this run ends.
    end: u64,
}

/// A value's runs, its layout, and the address of room for its [`Layout::max_stored`] bytes.
pub(crate) type Packable<'a> = (&'a [(u64, u64)], Layout, u64);

/// Returns the bytes that each value takes. `None` if it does not gain, or has too many runs to list.
///
/// # Safety
/// All addresses are memory of the scratch's device, and the runs add up to the layouts' sizes.
pub(crate) unsafe fn pack(scratch: &Scratch, values: &[Packable]) -> Result<Vec<Option<u64>>> {
    let mut copy_stream = CopyStream::take(scratch.device())?;
    let (mut stored, mut rest) = (Vec::with_capacity(values.len()), values);
    while !rest.is_empty() {
        let mut bytes = 0;
        let fits = |(runs, ..): &&Packable| {
            bytes += size_of::<Pack>() + runs.len() * size_of::<Piece>();
            bytes as u64 <= LIST_BYTES
        };
        let count = rest.iter().take_while(fits).count();
        match count {
            0 => stored.push(None),
            // SAFETY: guaranteed by the caller, and their lists fit.
            _ => unsafe { pack_listed(&mut copy_stream, scratch, &rest[..count], &mut stored)? },
        }
        rest = &rest[count.max(1)..];
    }
    Ok(stored)
}

/// # Safety
/// As for [`pack`], and the values' lists take at most [`LIST_BYTES`].
unsafe fn pack_listed(
    copy_stream: &mut CopyStream,
    scratch: &Scratch,
    values: &[Packable],
    stored: &mut Vec<Option<u64>>,
) -> Result<()> {
    let (list, packs_bytes) = (copy_stream.list(), (values.len() * size_of::<Pack>()) as u64);
    let (packs, pieces) = (list as *mut Pack, (list + packs_bytes) as *mut Piece);
    let (mut pages, mut listed) = (0, 0);
    // SAFETY: the list has room, and no work is in flight. The caller vouches for the addresses.
    unsafe {
        for (at, &(runs, layout, to)) in values.iter().enumerate() {
            let (first_piece, mut end) = (listed, 0);
            for &(address, length) in runs.iter().filter(|(_, length)| *length > 0) {
                let origin = address.wrapping_sub(end);
                end += length;
                pieces.add(listed as usize).write(Piece { origin, end });
                listed += 1;
            }
            packs.add(at).write(Pack {
                to,
                size: layout.size,
                tally: 0,
                first_page: pages,
                first_piece,
                pieces: listed - first_piece,
                max_patches: layout.max_patches().expect("only values that may gain are packed"),
            });
            pages += layout.pages() as u32;
        }
        // The kernel searches the lists, which would be slow across PCIe.
        let length = packs_bytes + u64::from(listed) * size_of::<Piece>() as u64;
        copy_stream.start_engine(Run { from: list, to: scratch.lists(), length })?;
        let arguments = [scratch.lists(), values.len() as u64, scratch.lists() + packs_bytes];
        copy_stream.start_kernel(|device| device.pack_pages, pages, THREADS, arguments)?;
        copy_stream.start_engine(Run { from: scratch.lists(), to: list, length: packs_bytes })?;
        copy_stream.wait()?;
        stored.extend(values.iter().enumerate().map(|(at, (_, layout, _))| {
            let Pack { tally, max_patches, .. } = packs.add(at).read();
            let patches = tally % (1 << TALLY_BITS);
            (patches <= max_patches.into()).then(|| layout.stored(patches))
        }));
    }
    Ok(())
}

/// Returns which values are damaged.
///
/// # Safety
/// The jobs are those of `values` excerpts in `scratch`, and their targets are writable memory of its
/// device.
pub(crate) unsafe fn unpack(
    scratch: &Scratch,
    jobs: &[Unpack],
    values: usize,
) -> Result<Vec<bool>> {
    assert!(values as u64 <= STAGING_BYTES, "each value has a flag");
    let mut copy_stream = CopyStream::take(scratch.device())?;
    let (list, flags) = (copy_stream.list(), copy_stream.staging());
    // SAFETY: both buffers have room, and are used with no work in flight.
    unsafe {
        (flags as *mut u8).write_bytes(0, values);
        for jobs in jobs.chunks(LIST_BYTES as usize / size_of::<Unpack>()) {
            (list as *mut Unpack).copy_from_nonoverlapping(jobs.as_ptr(), jobs.len());
            let blocks = jobs.len() as u32;
            copy_stream.start_kernel(|it| it.unpack_runs, blocks, THREADS, [list, flags])?;
            copy_stream.wait()?;
        }
        Ok((0..values).map(|at| (flags as *const u8).add(at).read() != 0).collect())
    }
}
