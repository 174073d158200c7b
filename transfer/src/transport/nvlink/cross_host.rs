//! `mnnvl` between hosts.
//!
//! Two hosts share no fence word and cannot see each other die, so a write through a mapping could
//! never be fenced. A caller therefore only reads through one, and then confirms that the region is
//! still there. To write, it gathers the bytes into a staging buffer on its own GPU (the outbox),
//! and asks the peer to pull them from there.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::message::{GpuRequest, Pull};
use super::share::{self, Handles, Import, between_gpus, copy, device_of};
use crate::fence::{Access, AccessRequest, Refusal};
use crate::gpu::device::within;
use crate::gpu::vmm::{self, Physical};
use crate::gpu::{Buffer, CopyStream, Interconnect};
use crate::sys::memcpy::packing;
use crate::transport::{Caller, Channel, Context, Job, Reply};
use crate::types::{Direction, Place, Sharing, Span, joined};
use crate::{Error, ErrorKind, RegionId, RegionInfo, Result, Transport};

const OUTBOX_BYTES: u64 = 64 << 20;
const MAX_PULL_PIECES: usize = 1 << 16;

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
    imports: Mutex<HashMap<(RegionId, Place), CachedImport>>,
    outbox: Mutex<Option<Outbox>>,
    declined: Mutex<Option<(Error, Instant)>>,
}

impl CrossHost {
    pub fn new(handles: &'static dyn Handles) -> Self {
        Self {
            handles,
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

    fn import(&self, context: &dyn Context, job: &Job) -> Result<Arc<Import>> {
        let key = (job.region.id, job.place);
        let known = self.imports.lock().get(&key).map(|(import, _)| import.clone());
        let fresh =
            || share::import(context, job, Transport::Mnnvl, self.handles, false).map(Arc::new);
        let import = known.map_or_else(fresh, Ok)?;
        self.imports.lock().insert(key, (import.clone(), Instant::now()));
        Ok(import)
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
        for span in job.span().split(OUTBOX_BYTES, MAX_PULL_PIECES) {
            let runs = packing(span, outbox.memory.address(), Direction::Write);
            // SAFETY: guaranteed by the caller, and the span fits the outbox.
            unsafe {
                CopyStream::take(device)?
                    .copy(runs, span.bytes, Interconnect::Gpu, || job.deadline.check())?
            };
            let pull = GpuRequest::Pull(Pull {
                region: job.region.id,
                token: job.token,
                outbox: outbox.id,
                handle: outbox.handle.clone(),
                extents: joined(span.iter().map(|piece| (piece.remote, piece.length))).collect(),
            });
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
        self.unless_declined(|| self.import(context, job).map(drop))
    }

    unsafe fn transfer(&self, context: &dyn Context, job: &Job) -> Result<()> {
        // SAFETY: guaranteed by the caller. An import keeps the memory itself alive.
        self.unless_declined(|| unsafe {
            if job.direction == Direction::Write {
                return self.write(context, job);
            }
            copy(job, &*self.import(context, job)?, || job.deadline.check())?;
            context.check_access(Some(job.region.id), job.token, job.deadline)
        })
    }

    fn maintain(&self, _context: &dyn Context) {
        self.declined.lock().take_if(|(_, since)| since.elapsed() > RETENTION);
        self.imports.lock().retain(|_, (_, used)| used.elapsed() < RETENTION);
    }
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
    ) -> Result<Reply, Refusal> {
        let request = AccessRequest {
            caller: caller.incarnation,
            region: Some(pull.region),
            token: pull.token,
        };
        let _admission = caller.regions.admit(request, Arc::new(Pulling))?;
        let region = caller.regions.entry(pull.region)?.info;
        let device = device_of(region.place)?;
        let (pieces, bytes) = region.pieces(&pull.extents, OUTBOX_BYTES)?;
        if self.0.get(&device).is_none_or(|(known, _)| *known != pull.outbox) {
            let map = || vmm::Mapping::of_one(device, &handles.import(&pull.handle)?, OUTBOX_BYTES);
            self.0.insert(device, (pull.outbox, within(device, map).map_err(Error::declined)?));
        }
        let runs = packing(Span::new(&pieces, bytes), self.0[&device].1.address(), Direction::Read);
        // SAFETY: the pieces lie in the region, which stays while it is admitted, and fit the
        // outbox.
        unsafe { CopyStream::take(device)?.copy(runs, bytes, Interconnect::Gpu, || Ok(()))? };
        Ok(Reply::of(&()))
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsFd, OwnedFd};

    use super::super::Nvlink;
    use super::*;
    use crate::{Batch, Engine, EngineConfig, Epoch, Piece};

    /// Stands in for fabric handles within one process, where the host has none.
    struct Descriptors(Mutex<Vec<OwnedFd>>);

    impl Handles for Descriptors {
        fn export(&self, memory: &Physical) -> Result<Vec<u8>> {
            let mut exported = self.0.lock();
            exported.push(memory.export_descriptor()?);
            Ok(vec![exported.len() as u8 - 1])
        }

        fn import(&self, handle: &[u8]) -> Result<Physical> {
            Physical::import_descriptor(self.0.lock()[handle[0] as usize].as_fd())
        }
    }

    #[test]
    #[ignore = "needs an NVIDIA GPU"]
    fn between_hosts_writes_are_pulled_and_reads_confirmed() {
        static HANDLES: Descriptors = Descriptors(Mutex::new(Vec::new()));
        const BYTES: u64 = OUTBOX_BYTES + (8 << 20);
        // An engine that allows only tcp has no same-host socket, so its peers look like other
        // hosts.
        let config = EngineConfig {
            listen: "127.0.0.1:0".parse().ok(),
            transports: Transport::Tcp.into(),
            ..EngineConfig::default()
        };
        let engine = Engine::start_with(config, |transport| match transport {
            Transport::Mnnvl => Ok(Box::new(Nvlink { transport, handles: &HANDLES })),
            _ => Err("not under test".into()),
        });
        let engine = engine.unwrap();
        let memory = Buffer::shareable(0, BYTES).unwrap();
        let kind = (Place::Gpu(0), Sharing::Fabric);
        let far =
            engine.add(memory.address(), BYTES, kind, crate::fence::Backing::Borrowed).unwrap();
        let [source, copy] = [(); 2].map(|()| engine.allocate_gpu(0, BYTES).unwrap());
        let bytes: Vec<u8> = (0..BYTES).map(|at| (at % 251) as u8).collect();
        source.write(0, &bytes).unwrap();

        let pieces = [
            Piece { local: 0, remote: BYTES - 777, length: 777 },
            Piece { local: 777, remote: 0, length: BYTES - 777 },
        ];
        let (peer, deadline) =
            (engine.peer(&engine.address().unwrap(), None), Instant::now() + 6 * RETENTION);
        let epoch = Epoch { cluster: kvmesh_wire::ClusterId::mint(), shard: 0, term: 1, serial: 1 };
        let write = Batch { epoch: Some(epoch), ..Batch::write(far.id(), &pieces, deadline) };
        let read = Batch::read(far.id(), &pieces, deadline);
        assert_eq!(peer.transfer_region(&source, &write).unwrap(), Transport::Mnnvl);
        assert_eq!(peer.transfer_region(&copy, &read).unwrap(), Transport::Mnnvl);
        let mut seen = vec![0; BYTES as usize];
        far.read(0, &mut seen).unwrap();
        assert!(seen == [&bytes[777..], &bytes[..777]].concat());
        copy.read(0, &mut seen).unwrap();
        assert!(seen == bytes);

        assert!(engine.fence(epoch));
        assert_eq!(peer.transfer_region(&source, &write).unwrap_err().kind(), ErrorKind::Fenced);
        drop(far);
        assert_eq!(peer.transfer_region(&copy, &read).unwrap_err().kind(), ErrorKind::Stale);
    }
}
