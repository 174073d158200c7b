//! Packing and unpacking bf16 in host memory; see `types::packed` for the layout.
//!
//! Each loop does the same to every number of a page, so that the compiler vectorises it.

use std::slice;

use super::memcpy::{self, Run};
use crate::types::packed::{BODY_BYTES, ENTRY_BYTES, Layout, PAGE_BYTES, PATCH_BYTES, Unpack};

const NUMBERS: usize = PAGE_BYTES as usize / 2;
const HALF: usize = NUMBERS / 2;
/// Patches are searched for only among groups of this many numbers that have any.
const GROUP: usize = 64;
/// Exponents trail off below their mean, and end sharply above it.
const LEAST_BELOW_MEAN: u8 = 9;

type Page = [u16; NUMBERS];

/// Compiles `work`, and all that is inlined into it, for AVX2 too, and runs the better version.
#[inline(always)]
fn with_wide_vectors<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has it.
        return unsafe { with_avx2(work) };
    }
    work()
}

#[inline(always)]
fn exponent(number: u16) -> u8 {
    (number >> 7) as u8
}

/// The window ends at the highest exponent, unless that is an outlier such as a NaN. Zeros have no say.
#[inline(always)]
fn choose_base(page: &Page) -> u8 {
    let exponents = || page.iter().map(|&it| exponent(it));
    let highest = exponents().fold(15, u8::max);
    let count = exponents().fold(0u16, |count, it| count.wrapping_add(u16::from(it != 0)));
    let sum = exponents().fold(0u32, |sum, it| sum.wrapping_add(it.into()));
    let mean = (sum / u32::from(count.max(1))) as u8;
    (highest - 15).min(mean.saturating_sub(LEAST_BELOW_MEAN))
}

/// Fills `body`, and returns the page's base.
#[inline(always)]
fn pack_body(page: &Page, body: &mut [u8]) -> u8 {
    let base = choose_base(page);
    let (rests, distances) = body.split_at_mut(NUMBERS);
    for (rest, &number) in rests.iter_mut().zip(page) {
        *rest = (number & 0x7f | number >> 8 & 0x80) as u8;
    }
    let distance = |number| exponent(number).wrapping_sub(base) & 15;
    for ((both, &low), &high) in distances.iter_mut().zip(&page[..HALF]).zip(&page[HALF..]) {
        *both = distance(low) | distance(high) << 4;
    }
    base
}

#[inline(always)]
fn unpack_body(body: &[u8], base: u8, page: &mut Page) {
    let (rests, distances) = body.split_at(NUMBERS);
    for (half, shift) in [(0, 0), (HALF, 4)] {
        let numbers = page[half..][..HALF].iter_mut().zip(&rests[half..]).zip(distances);
        for ((number, &rest), &both) in numbers {
            let (rest, exponent) = (u16::from(rest), base.wrapping_add(both >> shift & 15));
            *number = (rest & 0x80) << 8 | u16::from(exponent) << 7 | rest & 0x7f;
        }
    }
}

/// Packs the `runs` of a value into `out`, and returns the bytes stored. `None` if it does not gain.
///
/// # Safety
/// The runs are readable host memory, and add up to the layout's size.
pub(crate) unsafe fn pack(runs: &[(u64, u64)], layout: Layout, out: &mut [u8]) -> Option<u64> {
    // SAFETY: guaranteed by the caller.
    with_wide_vectors(
        #[inline(always)]
        || unsafe { pack_pages(runs, layout, out) },
    )
}

#[inline(always)]
unsafe fn pack_pages(runs: &[(u64, u64)], layout: Layout, out: &mut [u8]) -> Option<u64> {
    let (bodies, rest) = out.split_at_mut(layout.entries_at() as usize);
    let (entries, rest) = rest.split_at_mut((layout.pages() * ENTRY_BYTES) as usize);
    let mut patches =
        rest.chunks_exact_mut(PATCH_BYTES as usize).take(layout.max_patches()? as usize);
    let (mut runs, mut run, mut count) = (runs.iter(), (0, 0), 0u32);
    let mut page = [0; NUMBERS];
    let pages = bodies.chunks_exact_mut(BODY_BYTES as usize);
    for (body, entry) in pages.zip(entries.chunks_exact_mut(ENTRY_BYTES as usize)) {
        let mut filled = 0;
        while filled < PAGE_BYTES {
            if run.1 == 0 {
                let Some(&next) = runs.next() else { break };
                run = next;
            }
            let (to, length) = (page.as_mut_ptr() as u64 + filled, run.1.min(PAGE_BYTES - filled));
            // SAFETY: the caller vouches for the source, and the page has room.
            unsafe { memcpy::cached([Run { from: run.0, to, length }].into_iter()) };
            (run, filled) = ((run.0 + length, run.1 - length), filled + length);
        }
        let numbers = filled.div_ceil(2) as usize;
        page[numbers..].fill(0);
        if filled % 2 == 1 {
            page[numbers - 1] &= 0xff;
        }
        let (base, first) = (pack_body(&page, body), count);
        let distance = |number| exponent(number).wrapping_sub(base);
        for (group, start) in page[..numbers].chunks(GROUP).zip((0u32..).step_by(GROUP)) {
            if group.iter().map(|&it| distance(it)).fold(0, u8::max) <= 15 {
                continue;
            }
            for (&number, at) in group.iter().zip(start..).filter(|(it, _)| distance(**it) > 15) {
                patches.next()?.copy_from_slice(&(u32::from(number) | at << 16).to_le_bytes());
                count += 1;
            }
        }
        let fields = u64::from(first) | u64::from(count - first) << 32 | u64::from(base) << 48;
        entry.copy_from_slice(&fields.to_le_bytes());
    }
    let stored = layout.stored(count.into());
    out[(layout.patches_at() + u64::from(count) * PATCH_BYTES) as usize..stored as usize].fill(0);
    Some(stored)
}

/// Returns false if the value is damaged.
///
/// # Safety
/// The job is one of an excerpt that lies in host memory, and its target is writable host memory.
pub(crate) unsafe fn unpack(job: &Unpack) -> bool {
    // SAFETY: guaranteed by the caller.
    with_wide_vectors(
        #[inline(always)]
        || unsafe { unpack_pages(job) },
    )
}

#[inline(always)]
unsafe fn unpack_pages(job: &Unpack) -> bool {
    // SAFETY: the excerpt has this page's body, all entries, and `patch_count` patches.
    let read = |at: u64, bytes| unsafe { slice::from_raw_parts(at as *const u8, bytes as usize) };
    let patches = read(job.patches, u64::from(job.patch_count) * PATCH_BYTES).as_chunks().0;
    let (mut page, end) = ([0; NUMBERS], job.offset + u64::from(job.length));
    for number in job.offset / PAGE_BYTES..end.div_ceil(PAGE_BYTES) {
        let entry = read(job.entries + number * ENTRY_BYTES, ENTRY_BYTES).as_chunks().0[0];
        let entry = u64::from_le_bytes(entry);
        let (first, count) = (entry as u32 as usize, (entry >> 32) as u16 as usize);
        let Some(own) = patches.get(first..first + count) else { return false };
        let body = read(job.bodies.wrapping_add(number * BODY_BYTES), BODY_BYTES);
        unpack_body(body, (entry >> 48) as u8, &mut page);
        for patch in own.iter().map(|&it| u32::from_le_bytes(it)) {
            let Some(place) = page.get_mut((patch >> 16) as usize) else { return false };
            *place = patch as u16;
        }
        let start = job.offset.max(number * PAGE_BYTES);
        let (from, to) = (page.as_ptr() as u64 + start % PAGE_BYTES, job.to + (start - job.offset));
        let length = end.min((number + 1) * PAGE_BYTES) - start;
        // SAFETY: the source is within the page, and the caller vouches for the target.
        unsafe { memcpy::cached([Run { from, to, length }].into_iter()) };
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::packed::Excerpt;

    /// Sixteen pages and three bytes, with some tiny numbers and some zeros.
    fn value() -> Vec<u8> {
        let number = |at: u32| {
            let noise = at.wrapping_mul(2_654_435_761);
            let exponent = 130 - (noise >> 8).leading_zeros().saturating_sub(8) * 2;
            (if at % 1000 == 7 { 0 } else { noise & 0x807f | exponent << 7 }) as u16
        };
        (0..).map(number).flat_map(u16::to_le_bytes).take(16 * PAGE_BYTES as usize + 3).collect()
    }

    fn unpacked(stored: &[u8], size: usize) -> Option<Vec<u8>> {
        let (whole, mut plain) = (0..size as u64, vec![0u8; size]);
        let excerpt = Excerpt::new(whole.end, stored.len() as u64, slice::from_ref(&whole))?;
        let job = excerpt.job(stored.as_ptr() as u64, 0, size as u32, plain.as_mut_ptr() as u64)?;
        // SAFETY: both vectors are as long as the job says.
        unsafe { unpack(&job) }.then_some(plain)
    }

    /// Stores and disks keep packed values, so this file never changes.
    #[test]
    fn format_1_keeps_its_bytes() {
        let (fixture, plain) = (include_bytes!("../../tests/fixtures/packed-bf16-1.bin"), value());
        let layout = Layout { size: plain.len() as u64 };
        let mut out = vec![1; layout.max_stored() as usize];
        // SAFETY: the run is the vector.
        let stored = unsafe { pack(&[(plain.as_ptr() as u64, layout.size)], layout, &mut out) };
        out.truncate(stored.unwrap() as usize);
        assert!(out == fixture && unpacked(fixture, plain.len()) == Some(plain));
    }

    #[test]
    fn entries_and_patches_that_lead_outside_are_damage() {
        let (fixture, size) =
            (include_bytes!("../../tests/fixtures/packed-bf16-1.bin"), value().len());
        let layout = Layout { size: size as u64 };
        let (entry, patch) = (layout.entries_at() as usize, layout.patches_at() as usize);
        for at in [entry + 3, entry + 5, patch + 3] {
            let mut damaged = fixture.to_vec();
            damaged[at] = 0xff;
            assert_eq!(unpacked(&damaged, size), None);
        }
        assert_eq!(unpacked(&fixture[..patch - 1], size), None);
    }
}
