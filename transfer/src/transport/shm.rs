//! The `shm` transport: the caller maps the peer's memory and copies for itself.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use kvmesh_wire::codec;
use smallvec::SmallVec;

use super::mapped::{ANOTHER_HOST, Imports, JobPermits, RegionKey, with_permits};
use super::{Caller, Channel, Context, Driver, Job, Part, Reply, Service};
use crate::fence::{Backing, Export, KeptMapping, KeptWord, Refusal};
use crate::sys::memcpy;
use crate::sys::memfd::Mapping;
use crate::types::{Place, Sharing};
use crate::{Error, ErrorKind, RegionId, RegionInfo, Result, Transport, gpu};

/// Jobs from this size on use non-temporal stores. Smaller ones are likely to be read again soon,
/// so they go through the CPU cache.
const MIN_STREAMED_BYTES: u64 = 128 << 10;

/// Jobs from this size on use the thread pool. For smaller ones, waking a worker costs as much as
/// it saves.
const MIN_PARALLEL_BYTES: u64 = 1 << 20;

/// The share of a job that a thread takes at a time.
const STEP_BYTES: u64 = 256 << 10;

pub(crate) struct Shm;

impl Driver for Shm {
    fn channel(&self, _offer: &[u8], same_host: bool) -> Result<Box<dyn Channel>, String> {
        if !same_host {
            return Err(ANOTHER_HOST.into());
        }
        Ok(Box::new(ShmChannel(Imports::new())))
    }

    fn service(&self, caller: Caller) -> Option<Box<dyn Service>> {
        caller.same_host.then(|| Box::new(Exporter(caller)) as _)
    }
}

/// Follows a region's id in a request for memory that outlives its engine. The caller thereby
/// promises to count its copies in that memory's own words, which release 0.1.0 does not.
const COUNTS_IN_FILE: u8 = 1;

/// Answers a region's id with a descriptor for its memory.
struct Exporter(Caller);

impl Service for Exporter {
    fn answer(&mut self, request: &[u8]) -> Result<Reply, Refusal> {
        let plain = codec::decode(request).map(|region| (region, 0));
        let (region, promise): (RegionId, u8) = plain.or_else(|_| codec::decode(request))?;
        match &self.0.regions.entry(region)?.backing {
            Backing::Host(memory) => Ok(Reply::of(&()).with(vec![memory.share()?])),
            Backing::Kept(memory) if promise == COUNTS_IN_FILE => {
                memory.export().map(|(export, file)| Reply::of(&export).with(vec![file]))
            }
            Backing::Kept(_) => Err(Refusal::Declined(
                "the peer keeps its memory in a file, which this release cannot map; upgrade"
                    .into(),
            )),
            _ => Err(Refusal::Declined("the region is not shared memory".into())),
        }
    }
}

struct MappedRegion {
    /// Declared first, so that it is dropped before the mapping.
    page_locks: gpu::PageLocks,
    memory: PeerMemory,
}

enum PeerMemory {
    Sealed(Mapping),
    Kept(KeptMapping),
}

impl PeerMemory {
    fn import(context: &dyn Context, job: &Job, region: &RegionInfo) -> Result<Self> {
        let RegionInfo { id, length, .. } = *region;
        let first = |files: Vec<OwnedFd>| {
            files.into_iter().next().ok_or_else(|| Error::declined("the peer sent no memory"))
        };
        match context.call(Transport::Shm, &id, job.deadline) {
            Ok(((), files)) => Mapping::new(first(files)?.as_fd(), length).map(Self::Sealed),
            Err(error) if error.kind() == ErrorKind::NoTransport => {
                let (export, files): (Export, _) =
                    context.call(Transport::Shm, &(id, COUNTS_IN_FILE), job.deadline)?;
                KeptMapping::new(first(files)?.as_fd(), export, length).map(Self::Kept)
            }
            Err(error) => Err(error),
        }
    }

    fn mapping(&self) -> &Mapping {
        match self {
            Self::Sealed(mapping) | Self::Kept(KeptMapping { mapping, .. }) => mapping,
        }
    }

    fn word_for(&self, job: &Job) -> Option<KeptWord<'_>> {
        match self {
            Self::Sealed(_) => None,
            Self::Kept(kept) => Some(kept.word(job.token.epoch)),
        }
    }
}

struct ShmChannel(Imports<RegionKey, MappedRegion>);

impl ShmChannel {
    fn map(&self, context: &dyn Context, job: &Job) -> Result<SmallVec<[Arc<MappedRegion>; 1]>> {
        let import = |region: &RegionInfo| {
            let memory = PeerMemory::import(context, job, region)?;
            let page_locks = gpu::PageLocks::new(memory.mapping().address(), region.length);
            Ok(MappedRegion { page_locks, memory })
        };
        self.0.all(context, job, |region| region, import)
    }
}

impl Channel for ShmChannel {
    fn supports(&self, region: &RegionInfo, _place: Place) -> Result<(), &'static str> {
        match (region.sharing, region.place) {
            (Sharing::Memfd, _) => Ok(()),
            (_, Place::Gpu(_)) => Err("the region is GPU memory"),
            (_, Place::Host) => Err("the region is private memory; use one from `allocate`"),
        }
    }

    fn warm(&self, context: &dyn Context, job: &Job) -> Result<()> {
        let mapped = &self.map(context, job)?[0];
        let proceed = || with_permits(context, job, |_| None, |it| it.enter_step(0).map(drop));
        mapped.memory.mapping().fault_in(&context.workers().copy, proceed)?;
        match job.place {
            Place::Host => Ok(()),
            Place::Gpu(device) => mapped.page_locks.lock_all(device, job.deadline, proceed),
        }
    }

    unsafe fn transfer(&self, context: &dyn Context, job: &Job) -> Result<()> {
        let mapped = self.map(context, job)?;
        let spans = || mapped.iter().zip(job.parts).map(|(it, part)| (&it.page_locks, part.span));
        if let Place::Gpu(device) = job.place {
            spans().try_for_each(|(locks, span)| locks.lock_for(device, span, job.deadline))?;
        }
        let kept = |part: usize| mapped[part].memory.word_for(job);
        // SAFETY: the caller vouches for the local side. The remote side is inside the mappings,
        // which `mapped` keeps alive and, for a GPU, page-locked.
        with_permits(context, job, kept, |permits| unsafe {
            match job.place {
                Place::Host => copy_on_host(context, job, &mapped, permits),
                Place::Gpu(device) => permits.in_rounds(|proceed| {
                    gpu::PageLocks::copy(device, spans(), job.direction, proceed)
                }),
            }
        })
    }

    fn maintain(&self, context: &dyn Context) {
        self.0.maintain(context);
    }
}

/// # Safety
/// As for [`Channel::transfer`], with each part's region in `mapped`.
unsafe fn copy_on_host(
    context: &dyn Context,
    job: &Job,
    mapped: &[Arc<MappedRegion>],
    permits: &JobPermits,
) -> Result<()> {
    let runs = |index: usize, span| {
        let base = mapped[index].memory.mapping().address();
        Part { span, ..job.parts[index] }.runs(base, job.direction)
    };
    let spans = job.parts.iter().map(|part| part.span).enumerate();
    if job.bytes < MIN_STREAMED_BYTES {
        for (index, span) in spans {
            let _guard = permits.enter(index)?;
            // SAFETY: guaranteed by the caller.
            unsafe { memcpy::cached(runs(index, span)) };
        }
        return Ok(());
    }
    let copy = |(index, span)| {
        let _guard = permits.enter_step(index)?;
        // SAFETY: guaranteed by the caller.
        unsafe { memcpy::streaming(runs(index, span)) };
        Ok(())
    };
    if job.bytes < MIN_PARALLEL_BYTES {
        return spans.into_iter().try_for_each(copy);
    }
    let steps = spans.flat_map(|(index, span)| {
        span.split(STEP_BYTES, usize::MAX).into_iter().map(move |step| (index, step))
    });
    let steps: Vec<_> = steps.collect();
    context.workers().copy.run(steps.len(), &|step| copy(steps[step]))
}
