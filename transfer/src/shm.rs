//! The `shm` transport: the caller maps the peer's memfd and copies for itself.

use std::os::fd::AsFd;
use std::sync::Arc;

use kvmesh_wire::codec;

use crate::copy::{self, Run};
use crate::gate::{Imports, Pass};

use crate::link::Link;
use crate::memory::Mapping;
use crate::message::Refusal;

use crate::region::{Backing, Place, Sharing};
use crate::seam::{ANOTHER_HOST, Answer, Caller, Driver, Job, Path, Service};

use crate::{Error, RegionId, RegionInfo, Result, Transport, gpu};

/// Smaller jobs are likely to be read again soon, so they go through the cache.
const MIN_STREAMED_BYTES: u64 = 128 << 10;

/// Waking a helper costs as much as copying a smaller job's share.
const MIN_SHARED_BYTES: u64 = 1 << 20;

/// The share of a job that a thread takes at a time.
const PART_BYTES: u64 = 256 << 10;

pub(crate) struct Shm;

impl Driver for Shm {
    fn path(&self, _offer: &[u8], same_host: bool) -> Result<Box<dyn Path>, String> {
        if !same_host {
            return Err(ANOTHER_HOST.into());
        }
        Ok(Box::new(Segments(Imports::new())))
    }

    fn service(&self, caller: Caller) -> Option<Box<dyn Service>> {
        caller.same_host.then(|| Box::new(Exporter(caller)) as _)
    }
}

/// Answers a region's id with its memfd.
struct Exporter(Caller);

impl Service for Exporter {
    fn answer(&mut self, request: &[u8]) -> Result<Answer, Refusal> {
        match &self.0.keeper.entry(codec::decode(request)?)?.backing {
            Backing::Host(memory) => Ok(Answer::of(&()).with(vec![memory.share()?])),
            _ => Err(Refusal::Declined("the region is not shared memory".into())),
        }
    }
}

struct Segment {
    /// Declared first, so that it is undone before the mapping.
    pins: gpu::Pins,
    mapping: Mapping,
}

struct Segments(Imports<RegionId, Segment>);

impl Segments {
    fn get(&self, link: &Link, job: &Job) -> Result<Arc<Segment>> {
        let region = job.region;
        self.0.get(link, region.id, job, || {
            let ((), files) = link.ask(Transport::Shm, &region.id, job.patience)?;
            let file = files.first().ok_or_else(|| Error::declined("the peer sent no memory"))?;
            let mapping = Mapping::new(file.as_fd(), region.length)?;
            Ok(Segment { pins: gpu::Pins::new(mapping.address(), region.length), mapping })
        })
    }
}

impl Path for Segments {
    fn suits(&self, region: &RegionInfo, _place: Place) -> Result<(), &'static str> {
        match (region.sharing, region.place) {
            (Sharing::Memfd, _) => Ok(()),
            (_, Place::Gpu(_)) => Err("the region is GPU memory"),
            (_, Place::Host) => Err("the region is private memory; use one from `allocate`"),
        }
    }

    fn warm(&self, link: &Link, job: &Job) -> Result<()> {
        let segment = self.get(link, job)?;
        let proceed = || link.through_gate(job, |pass| pass.proceed());
        segment.mapping.fault_in(&link.core.copiers, proceed)?;
        match job.place {
            Place::Host => Ok(()),
            Place::Gpu(device) => segment.pins.pin_all(device, proceed),
        }
    }

    unsafe fn carry(&self, link: &Link, job: &Job) -> Result<()> {
        let segment = self.get(link, job)?;
        let base = segment.mapping.address();
        if let Place::Gpu(device) = job.place {
            segment.pins.pin_for(device, job)?;
        }
        // SAFETY: the caller vouches for the local side. The remote side is inside the mapping,
        // which `segment` keeps alive and, for a GPU, pinned.
        link.through_gate(job, |pass| unsafe {
            match job.place {
                Place::Host => copy_on_host(link, job, base, pass),
                Place::Gpu(device) => segment.pins.copy(device, job, || pass.proceed()),
            }
        })
    }

    fn tend(&self, link: &Link) {
        self.0.tend(link);
    }
}

/// # Safety
/// As for [`Path::carry`], with the region mapped at `base`.
unsafe fn copy_on_host(link: &Link, job: &Job, base: u64, pass: &Pass) -> Result<()> {
    let run = |piece| Run::of(piece, base, job.direction);
    if job.bytes < MIN_STREAMED_BYTES {
        // SAFETY: the caller's promise.
        unsafe { copy::cached(job.span().iter().map(run)) };
        return Ok(());
    }
    let part_bytes = if job.bytes < MIN_SHARED_BYTES { job.bytes } else { PART_BYTES };
    let parts = job.span().split(part_bytes, usize::MAX);
    link.core.copiers.run(parts.len(), &|part| {
        pass.proceed()?;
        // SAFETY: the caller's promise.
        unsafe { copy::streaming(parts[part].iter().map(run)) };
        Ok(())
    })
}
