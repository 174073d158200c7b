//! Packing values before a put, and unpacking them after a get, wherever their memory is.
//!
//! It is for kvmesh's client. Packed bytes wait in staging memory beside the caller's, and cross any
//! transport like other bytes.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::gpu::{self, AllocationCache, SCRATCH_BYTES, Scratch, StreamEvent};
use crate::sys::bf16;
use crate::transport::Workers;
pub use crate::types::packed::Excerpt;
use crate::types::packed::{ALIGNMENT, Layout, PAGE_BYTES, Unpack};
use crate::types::{Deadline, Place};
use crate::{Cancel, Error, ErrorKind, Memory, Result};

/// The most staging on a GPU. A batch should be cut into groups that fit.
pub const STAGING_BYTES: u64 = SCRATCH_BYTES;

/// The most that one thread, or one thread block, unpacks at a time.
const JOB_BYTES: u64 = 4 * PAGE_BYTES;
const JOBS_PER_HOST_PART: usize = 16;
const SCRATCH_POLL: Duration = Duration::from_micros(100);

/// Memory as `(address, length)`.
pub type Runs<'a> = &'a [(u64, u64)];

/// Where all runs of a value are.
#[derive(Clone, Copy, PartialEq)]
pub struct Site(Option<Place>);

/// Memory for packed bytes.
pub struct Staging(Backing);

enum Backing {
    Host(HostBuffer),
    Gpu(Scratch),
}

/// Faulting fresh pages in takes longer than packing into them, so a few buffers are kept. Nobody
/// waits for the lock, which a forked child may inherit taken.
static IDLE_ON_HOST: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());
const MAX_IDLE_ON_HOST: usize = 4;

struct HostBuffer(Vec<u8>);

impl Drop for HostBuffer {
    fn drop(&mut self) {
        if let Some(mut idle) = IDLE_ON_HOST.try_lock()
            && self.0.len() as u64 == STAGING_BYTES
            && idle.len() < MAX_IDLE_ON_HOST
        {
            idle.push(std::mem::take(&mut self.0));
        }
    }
}

impl Staging {
    fn on_host(bytes: u64) -> Result<Self> {
        let idle =
            IDLE_ON_HOST.try_lock().filter(|_| bytes <= STAGING_BYTES).and_then(|mut it| it.pop());
        if let Some(buffer) = idle {
            return Ok(Self(Backing::Host(HostBuffer(buffer))));
        }
        let bytes = bytes.max(STAGING_BYTES) as usize;
        // Only this way of allocating can fail without aborting. The next leaves pages untouched.
        Vec::<u8>::new().try_reserve_exact(bytes).map_err(|_| {
            Error::new(
                ErrorKind::Exhausted,
                format_args!("cannot allocate {bytes} bytes to pack in"),
            )
        })?;
        Ok(Self(Backing::Host(HostBuffer(vec![0; bytes]))))
    }

    /// Where it starts, and its kind.
    pub fn start(&mut self) -> (u64, Memory) {
        match &mut self.0 {
            Backing::Host(it) => (it.0.as_mut_ptr().expose_provenance() as u64, Memory::Host),
            Backing::Gpu(scratch) => (scratch.address(), Memory::Gpu),
        }
    }

    /// The room that `bytes` take in it.
    pub fn room_for(bytes: u64) -> u64 {
        bytes.next_multiple_of(ALIGNMENT)
    }
}

/// Values that were packed.
pub struct Packed {
    /// Each one's address and length, or `None` if it stays plain.
    pub runs: Vec<Option<(u64, u64)>>,
    /// The kind of memory that those are in.
    pub memory: Memory,
    _staging: Staging,
}

/// An excerpt that lies in staging memory, and what to take from it.
pub struct Staged<'a> {
    /// What was fetched.
    pub excerpt: &'a Excerpt,
    /// Where it starts.
    pub address: u64,
    /// The ranges of the plain value.
    pub ranges: &'a [Range<u64>],
    /// Where those go, one after the other.
    pub target: Runs<'a>,
}

/// Packs and unpacks for one call.
pub struct Codec<'a> {
    workers: &'a Workers,
    deadline: Deadline<'a>,
    stream: u64,
    allocations: AllocationCache,
    /// The places for which the stream has been waited for.
    ready: Vec<Place>,
}

impl<'a> Codec<'a> {
    pub(crate) fn new(
        workers: &'a Workers,
        stream: u64,
        deadline: Instant,
        cancel: Option<&'a Cancel>,
    ) -> Self {
        let deadline = Deadline::until(deadline, &workers.closed);
        let deadline = cancel.into_iter().fold(deadline, Deadline::or);
        Self { workers, deadline, stream, allocations: Default::default(), ready: Vec::new() }
    }

    /// The staging that packing a value of `size` bytes takes.
    pub fn room_to_pack(size: u64) -> u64 {
        Layout { size }.max_stored()
    }

    /// Finds a value's memory, and waits for the GPU work that its use must follow.
    ///
    /// # Safety
    /// The codec's stream is 0 or a live CUDA stream.
    pub unsafe fn locate(&mut self, runs: Runs, memory: Memory) -> Result<Site> {
        let (mut first, mut is_mixed) = (None, false);
        let may_be_gpu = gpu::may_be_gpu(memory);
        for &(address, length) in runs.iter().filter(|(_, length)| *length > 0) {
            let place = match may_be_gpu {
                true => self.allocations.checked_place(address, length, memory)?,
                false => Place::Host,
            };
            is_mixed |= *first.get_or_insert(place) != place;
            if !self.ready.contains(&place) {
                // SAFETY: guaranteed by the caller.
                let event = unsafe { StreamEvent::on(place, self.stream) }?;
                event.iter().try_for_each(|event| event.wait(&self.deadline))?;
                self.ready.push(place);
            }
        }
        Ok(Site((!is_mixed).then_some(first.unwrap_or(Place::Host))))
    }

    /// Packs the values that gain by it. `None` if all stay plain, for want of memory too.
    ///
    /// # Safety
    /// Each value is readable memory for which [`Self::locate`] has returned `site`.
    pub unsafe fn pack(&self, site: Site, values: &[Runs]) -> Result<Option<Packed>> {
        let layouts = values.iter().map(|runs| Layout { size: runs.iter().map(|it| it.1).sum() });
        let chosen: Vec<_> =
            layouts.enumerate().filter(|(_, layout)| layout.max_patches().is_some()).collect();
        let bytes = chosen.iter().map(|(_, layout)| layout.max_stored()).sum();
        let staging = match site.0.filter(|_| !chosen.is_empty()) {
            Some(Place::Host) => Staging::on_host(bytes).ok(),
            Some(Place::Gpu(device)) if bytes <= STAGING_BYTES => {
                Scratch::take_if_spare(device).map(|it| Staging(Backing::Gpu(it)))
            }
            _ => None,
        };
        let Some(mut staging) = staging else { return Ok(None) };
        let (mut next, memory) = staging.start();
        let place = |&(at, layout): &(usize, Layout)| {
            next += layout.max_stored();
            (values[at], layout, next - layout.max_stored())
        };
        let placed: Vec<_> = chosen.iter().map(place).collect();
        // SAFETY: guaranteed by the caller, and each value has room of its own in the staging.
        let stored = unsafe {
            match &staging.0 {
                Backing::Host(_) => self.pack_on_host(&placed)?,
                Backing::Gpu(scratch) => gpu::pack(scratch, &placed)?,
            }
        };
        let mut runs = vec![None; values.len()];
        for (((at, _), (.., address)), stored) in chosen.into_iter().zip(placed).zip(stored) {
            runs[at] = stored.map(|stored| (address, stored));
        }
        Ok(runs.iter().any(Option::is_some).then_some(Packed { runs, memory, _staging: staging }))
    }

    /// # Safety
    /// The runs are readable host memory, and each value has room of its own.
    unsafe fn pack_on_host(&self, values: &[gpu::Packable]) -> Result<Vec<Option<u64>>> {
        let stored = Mutex::new(vec![None; values.len()]);
        self.workers.copy.run(values.len(), &|at| {
            self.deadline.check()?;
            let (runs, layout, to) = values[at];
            // SAFETY: guaranteed by the caller.
            let bytes = unsafe {
                let out = std::slice::from_raw_parts_mut(to as _, layout.max_stored() as usize);
                bf16::pack(runs, layout, out)
            };
            stored.lock()[at] = bytes;
            Ok(())
        })?;
        Ok(stored.into_inner())
    }

    /// Staging from which to unpack to `site`. It waits while all is in use, so the caller must hold
    /// no other. More than [`STAGING_BYTES`], and a GPU that has no memory left, are served from the
    /// host's.
    pub fn stage(&self, site: Site, bytes: u64) -> Result<Staging> {
        while let Some(Place::Gpu(device)) = site.0
            && bytes <= STAGING_BYTES
            && let Ok(scratch) = Scratch::take(device)
        {
            if let Some(scratch) = scratch {
                return Ok(Staging(Backing::Gpu(scratch)));
            }
            self.deadline.check()?;
            std::thread::sleep(SCRATCH_POLL);
        }
        Staging::on_host(bytes)
    }

    /// Unpacks, and says which values are damaged. The staged bytes may be anything, and never lead
    /// outside the excerpt or the target.
    ///
    /// # Safety
    /// The excerpts lie in `staging`, at multiples of 64 bytes. Each target is memory for which
    /// [`Self::locate`] has returned `site`, and is writable.
    pub unsafe fn unpack(
        &self,
        site: Site,
        staging: &Staging,
        values: &[Staged],
    ) -> Result<Vec<bool>> {
        let mut jobs = Vec::new();
        values.iter().zip(0..).try_for_each(|(value, number)| value.add_jobs(number, &mut jobs))?;
        if let Backing::Gpu(scratch) = &staging.0 {
            // SAFETY: guaranteed by the caller.
            return unsafe { gpu::unpack(scratch, &jobs, values.len()) };
        }
        let damaged: Vec<_> = values.iter().map(|_| AtomicBool::new(false)).collect();
        let parts: Vec<_> = jobs.chunks(JOBS_PER_HOST_PART).collect();
        self.workers.copy.run(parts.len(), &|part| {
            self.deadline.check()?;
            parts[part].iter().try_for_each(|job| {
                // SAFETY: guaranteed by the caller.
                let is_whole = unsafe { unpack_from_host(site, job) }?;
                damaged[job.value as usize].fetch_or(!is_whole, Relaxed);
                Ok(())
            })
        })?;
        Ok(damaged.into_iter().map(AtomicBool::into_inner).collect())
    }
}

impl Staged<'_> {
    fn add_jobs(&self, value: u64, jobs: &mut Vec<Unpack>) -> Result<()> {
        let unfit = || Error::invalid("the ranges do not fit the excerpt and the target");
        let (mut runs, (mut to, mut room)) = (self.target.iter(), (0, 0));
        for range in self.ranges {
            let mut offset = range.start;
            while offset < range.end {
                while room == 0 {
                    (to, room) = *runs.next().ok_or_else(unfit)?;
                }
                // Ending on a page's boundary spares the next job unpacking that page again.
                let length = room.min(range.end - offset).min(JOB_BYTES - offset % PAGE_BYTES);
                let job = self.excerpt.job(self.address, offset, length as u32, to);
                jobs.push(Unpack { value, ..job.ok_or_else(unfit)? });
                (offset, to, room) = (offset + length, to + length, room - length);
            }
        }
        Ok(())
    }
}

/// # Safety
/// The job's excerpt lies in host memory, and its target is writable memory at `site`.
unsafe fn unpack_from_host(site: Site, job: &Unpack) -> Result<bool> {
    let device = (site.0 != Some(Place::Host)).then(|| gpu::device_of(job.to)).flatten();
    // SAFETY: guaranteed by the caller, and no job is longer than the buffer.
    unsafe {
        let Some(device) = device else { return Ok(bf16::unpack(job)) };
        let mut buffer = [0u8; JOB_BYTES as usize];
        let from = buffer.as_mut_ptr().expose_provenance() as u64;
        let is_whole = bf16::unpack(&Unpack { to: from, ..*job });
        gpu::copy(device, from, job.to, job.length.into()).map(|()| is_whole)
    }
}
