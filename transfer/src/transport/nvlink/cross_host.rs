//! `mnnvl` between hosts.
//!
//! Two hosts share no fence word and cannot see each other die, so a write through a mapping could
//! never be fenced. A caller therefore only reads through one, and then confirms that the regions
//! are still there. To write, it gathers the bytes into a staging buffer on its own GPU (the
//! outbox), and asks the peer to pull them from there.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::message::{Extents, GpuRequest, Pull};
use super::share::{self, Handles, Import, between_gpus, copy, device_of};
use crate::fence::{Access, AccessRequest, Refusal};
use crate::gpu::device::within;
use crate::gpu::vmm::{self, Physical};
use crate::gpu::{Buffer, CopyStream, Interconnect};
use crate::sys::memcpy::packing;
use crate::transport::mapped::RegionKey;
use crate::transport::{Caller, Channel, Context, Job, Part, Reply};
use crate::types::{Direction, Place, Sharing, Span, joined};
use crate::{Error, ErrorKind, RegionId, RegionInfo, Result, Transport};

pub(super) const OUTBOX_BYTES: u64 = 64 << 20;
pub(super) const MAX_PULL_PIECES: usize = 1 << 16;

/// A caller is not told when a region on another host is retired, so idle imports are dropped after
/// this long. A declined attempt is also cached for this long.
const RETENTION: Duration = Duration::from_secs(10);

struct Outbox {
    id: u64,
    handle: Vec<u8>,
    memory: Buffer,
}

/// An import, and when it was last used.
type CachedImport = (Arc<Import>, Instant);

pub(super) struct CrossHost {
    handles: &'static dyn Handles,
    /// Whether the peer can pull into several regions at once.
    pulls_many: bool,
    imports: Mutex<HashMap<(RegionKey, Place), CachedImport>>,
    outbox: Mutex<Option<Outbox>>,
    declined: Mutex<Option<(Error, Instant)>>,
}

impl CrossHost {
    pub fn new(handles: &'static dyn Handles, pulls_many: bool) -> Self {
        Self {
            handles,
            pulls_many,
            imports: Mutex::default(),
            outbox: Mutex::default(),
            declined: Mutex::default(),
        }
    }

    /// Runs `attempt` unless a recent one was declined, since a failing import is slow.
    fn unless_declined(&self, attempt: impl FnOnce() -> Result<()>) -> Result<()> {
        if let Some((reason, _)) = &*self.declined.lock() {
            return Err(reason.clone());
        }
        attempt().inspect_err(|error| {
            if error.kind() == ErrorKind::NoTransport {
                *self.declined.lock() = Some((error.clone(), Instant::now()));
            }
        })
    }

    fn import_all(&self, context: &dyn Context, job: &Job) -> Result<Vec<Arc<Import>>> {
        let import = |&Part { region, .. }: &Part| {
            let key = ((region.id, region.length), job.place);
            let known = self.imports.lock().get(&key).map(|(import, _)| import.clone());
            let fresh =
                || share::import(context, job, region, Transport::Mnnvl, self.handles, false);
            let import = known.map_or_else(|| fresh().map(Arc::new), Ok)?;
            self.imports.lock().insert(key, (import.clone(), Instant::now()));
            Ok(import)
        };
        job.parts.iter().map(import).collect()
    }

    fn new_outbox(&self, device: u32) -> Result<Outbox> {
        let memory = Buffer::shareable(device, OUTBOX_BYTES)?;
        let handle = within(device, || self.handles.export(&Physical::at(memory.address())?))?;
        Ok(Outbox { id: fastrand::u64(..), handle, memory })
    }

    /// # Safety
    /// As for [`Channel::transfer`].
    unsafe fn write(&self, context: &dyn Context, job: &Job) -> Result<()> {
        let device = device_of(job.place)?;
        let mut kept = job.deadline.lock(&self.outbox)?;
        // It is put back only after success, since after a failure the peer may still pull from it.
        let outbox = kept.take().filter(|outbox| outbox.memory.device() == device);
        let outbox = outbox.map_or_else(|| self.new_outbox(device).map_err(Error::declined), Ok)?;
        let together = job.parts.chunks(if self.pulls_many { job.parts.len() } else { 1 });
        for parts in together.flat_map(|it| Part::split(it, OUTBOX_BYTES, MAX_PULL_PIECES)) {
            let spans = parts.iter().map(|part| part.span);
            // SAFETY: guaranteed by the caller, and the parts fit the outbox.
            unsafe {
                copy_packed(device, spans, outbox.memory.address(), Direction::Write, || {
                    job.deadline.check()
                })?
            };
            let extents = |part: &Part| -> Extents {
                joined(part.span.iter().map(|piece| (piece.remote, piece.length))).collect()
            };
            let first = Pull {
                region: parts[0].region.id,
                token: job.token,
                outbox: outbox.id,
                handle: outbox.handle.clone(),
                extents: extents(&parts[0]),
            };
            let more: Vec<_> = parts[1..].iter().map(|it| (it.region.id, extents(it))).collect();
            let pull = if more.is_empty() {
                GpuRequest::Pull(first)
            } else {
                GpuRequest::PullMany(first, more)
            };
            context.call::<()>(Transport::Mnnvl, &pull, job.deadline).map_err(|error| {
                use ErrorKind::{Cancelled, Closed, TimedOut, Unreachable};
                let unanswered =
                    matches!(error.kind(), Cancelled | Closed | TimedOut | Unreachable);
                error.landing_if(unanswered)
            })?;
        }
        *kept = Some(outbox);
        Ok(())
    }
}

impl Channel for CrossHost {
    fn supports(&self, region: &RegionInfo, place: Place) -> Result<(), &'static str> {
        between_gpus(region, place)?;
        let shared = region.sharing == Sharing::Fabric;
        shared
            .then_some(())
            .ok_or("the peer is on another host, and the region has no fabric handle")
    }

    fn warm(&self, context: &dyn Context, job: &Job) -> Result<()> {
        self.unless_declined(|| self.import_all(context, job).map(drop))
    }

    unsafe fn transfer(&self, context: &dyn Context, job: &Job) -> Result<()> {
        // SAFETY: guaranteed by the caller. An import keeps the memory itself alive.
        self.unless_declined(|| unsafe {
            if job.direction == Direction::Write {
                return self.write(context, job);
            }
            copy(job, &self.import_all(context, job)?, || job.deadline.check())?;
            context.check_job(job)
        })
    }

    fn maintain(&self, _context: &dyn Context) {
        self.declined.lock().take_if(|(_, since)| since.elapsed() > RETENTION);
        self.imports.lock().retain(|_, (_, used)| used.elapsed() < RETENTION);
    }
}

/// Gathers the local side of `spans` into the memory at `packed`, one after the other, or scatters
/// it from there.
///
/// # Safety
/// `device` can reach both, and the spans fit.
unsafe fn copy_packed<'a>(
    device: u32,
    spans: impl Iterator<Item = Span<'a>> + Clone,
    mut packed: u64,
    direction: Direction,
    proceed: impl Fn() -> Result<()>,
) -> Result<()> {
    let bytes = spans.clone().map(|span| span.bytes).sum();
    let runs = spans.flat_map(|span| {
        packed += span.bytes;
        packing(span, packed - span.bytes, direction)
    });
    // SAFETY: guaranteed by the caller.
    unsafe { CopyStream::take(device)?.copy(runs, bytes, Interconnect::Gpu, proceed) }
}

/// A pull in progress. It is short, and has ended when its admission is dropped.
struct Pulling;

impl Access for Pulling {
    fn abort(&self) -> bool {
        false
    }
}

/// The listening end of writes. For each GPU, it keeps the id and mapping of the caller's current
/// outbox.
#[derive(Default)]
pub(super) struct Puller(HashMap<u32, (u64, vmm::Mapping)>);

impl Puller {
    pub fn pull(
        &mut self,
        caller: &Caller,
        handles: &dyn Handles,
        pull: Pull,
        more: Vec<(RegionId, Extents)>,
    ) -> Result<Reply, Refusal> {
        // Each region that is named takes an entry in the table that every fence searches.
        if more.len() >= MAX_PULL_PIECES {
            return Err(Refusal::Invalid("one pull names too many regions".into()));
        }
        let (mut admitted, mut room, mut gpu) = (Vec::new(), OUTBOX_BYTES, None);
        for (id, extents) in [(pull.region, pull.extents)].into_iter().chain(more) {
            let request =
                AccessRequest { caller: caller.incarnation, region: Some(id), token: pull.token };
            let admission = caller.regions.admit(request, Arc::new(Pulling))?;
            let region = caller.regions.entry(id)?.info;
            if *gpu.get_or_insert(region.place) != region.place {
                return Err(Refusal::Invalid("one pull names regions of several devices".into()));
            }
            let (pieces, bytes) = region.pieces(&extents, room)?;
            room -= bytes;
            admitted.push((admission, pieces, bytes));
        }
        let device = device_of(gpu.unwrap_or(Place::Host))?;
        if self.0.get(&device).is_none_or(|(known, _)| *known != pull.outbox) {
            let map = || vmm::Mapping::of_one(device, &handles.import(&pull.handle)?, OUTBOX_BYTES);
            self.0.insert(device, (pull.outbox, within(device, map).map_err(Error::declined)?));
        }
        let spans = admitted.iter().map(|(_, pieces, bytes)| Span::new(pieces, *bytes));
        // SAFETY: the pieces lie in the regions, which stay while they are admitted, and fit the
        // outbox.
        unsafe {
            copy_packed(device, spans, self.0[&device].1.address(), Direction::Read, || Ok(()))?
        };
        Ok(Reply::of(&()))
    }
}
