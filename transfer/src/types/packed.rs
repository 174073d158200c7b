//! The layout of a packed bf16 value. It is a stored format, shared with `gpu/kernels.cu`.
//!
//! The value is cut into pages of 4,096 numbers, and the last is filled up with zeros. A page keeps
//! 4 bits of each exponent: its distance from the page's base. A number whose exponent is not within 16
//! of that is kept whole, as a patch. Any base is valid.
//!
//! ```text
//! value = body of each page, entry of each page, patches, zeros up to a multiple of 64 bytes
//! body  = 4,096 bytes of sign and mantissa, 2,048 bytes of the distances of numbers i and i + 2,048
//! entry = its first patch (u32), its count of patches (u16), its base (u8), 0 (u8)
//! patch = the number (u16), its place in the page (u16)
//! ```

use std::ops::Range;

use smallvec::SmallVec;

pub(crate) const PAGE_BYTES: u64 = 8192;
pub(crate) const BODY_BYTES: u64 = 6144;
pub(crate) const ENTRY_BYTES: u64 = 8;
pub(crate) const PATCH_BYTES: u64 = 4;
/// Stores allocate in this unit, so the values of one put lie end to end.
pub(crate) const ALIGNMENT: u64 = 64;

/// Where the parts of a packed value lie, which follows from the size of the plain one.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub size: u64,
}

impl Layout {
    pub fn pages(self) -> u64 {
        self.size.div_ceil(PAGE_BYTES)
    }

    pub fn entries_at(self) -> u64 {
        self.pages() * BODY_BYTES
    }

    pub fn patches_at(self) -> u64 {
        self.pages() * (BODY_BYTES + ENTRY_BYTES)
    }

    /// A value stays plain unless packing saves an eighth.
    pub fn max_stored(self) -> u64 {
        self.size / 8 * 7 / ALIGNMENT * ALIGNMENT
    }

    /// How many patches fit in `stored` bytes, if the rest does.
    pub fn room_for_patches(self, stored: u64) -> Option<u32> {
        let patches = stored.checked_sub(self.patches_at())? / PATCH_BYTES;
        Some(u32::try_from(patches).unwrap_or(u32::MAX))
    }

    /// The most patches with which it gains. `None` if it is too small to gain at all.
    pub fn max_patches(self) -> Option<u32> {
        self.room_for_patches(self.max_stored()).filter(|_| self.size > 0)
    }

    pub fn stored(self, patches: u64) -> u64 {
        (self.patches_at() + patches * PATCH_BYTES).next_multiple_of(ALIGNMENT)
    }
}

/// What a reader fetches of a packed value: the bodies of some pages, then all entries and patches.
#[derive(Clone)]
pub struct Excerpt {
    layout: Layout,
    stored: u64,
    /// Runs of pages in order, each with the number of fetched pages before it.
    runs: SmallVec<[(Range<u64>, u64); 1]>,
    pages: u64,
}

impl Excerpt {
    /// Enough for `ranges` of a value of `size` bytes, which takes `stored`. `None` if those do not
    /// fit the layout.
    pub fn new(size: u64, stored: u64, ranges: &[Range<u64>]) -> Option<Self> {
        let layout = Layout { size };
        layout.room_for_patches(stored).filter(|_| stored <= size)?;
        let mut wanted = SmallVec::<[_; 1]>::new();
        for range in ranges.iter().filter(|range| !range.is_empty()) {
            let pages = range.start / PAGE_BYTES..range.end.div_ceil(PAGE_BYTES);
            wanted.push((range.end <= size).then_some(pages)?);
        }
        wanted.sort_by_key(|pages| pages.start);
        let (mut runs, mut pages) = (SmallVec::<[(Range<u64>, _); 1]>::new(), 0);
        for next in wanted {
            match runs.last_mut() {
                Some((last, _)) if next.start <= last.end => last.end = last.end.max(next.end),
                _ => runs.push((next, pages)),
            }
            pages = runs.last().map_or(0, |(last, before)| before + last.end - last.start);
        }
        Some(Self { layout, stored, runs, pages })
    }

    /// The stored bytes to fetch, one range after the other.
    pub fn stored_ranges(&self) -> Vec<Range<u64>> {
        let bodies = self.runs.iter().map(|(it, _)| it.start * BODY_BYTES..it.end * BODY_BYTES);
        bodies.chain(std::iter::once(self.layout.entries_at()..self.stored)).collect()
    }

    /// Their sum.
    pub fn bytes(&self) -> u64 {
        self.pages * BODY_BYTES + self.stored - self.layout.entries_at()
    }

    /// The job that unpacks `length` bytes from `offset` to `to`, once this lies at `address`.
    /// `None` if it does not cover them.
    pub(crate) fn job(&self, address: u64, offset: u64, length: u32, to: u64) -> Option<Unpack> {
        let at = self.runs.partition_point(|(pages, _)| pages.end * PAGE_BYTES <= offset);
        let (pages, before) = self.runs.get(at)?;
        let entries = address + self.pages * BODY_BYTES;
        let covers = offset >= pages.start * PAGE_BYTES
            && offset + u64::from(length) <= pages.end * PAGE_BYTES;
        covers.then_some(Unpack {
            bodies: (address + before * BODY_BYTES).wrapping_sub(pages.start * BODY_BYTES),
            entries,
            patches: entries + self.layout.pages() * ENTRY_BYTES,
            to,
            offset,
            length,
            patch_count: self.layout.room_for_patches(self.stored)?,
            value: 0,
        })
    }
}

/// Unpacking one run of a value. The GPU kernel reads this layout.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Unpack {
    /// Where the first page's body would be. Only those of the run's own pages need be there.
    pub bodies: u64,
    pub entries: u64,
    pub patches: u64,
    pub to: u64,
    pub offset: u64,
    pub length: u32,
    pub patch_count: u32,
    /// The value's number, by which damage is reported.
    pub value: u64,
}
