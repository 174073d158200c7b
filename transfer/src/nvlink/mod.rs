//! The `nvlink` and `mnnvl` transports: the caller maps the peer's GPU memory, and its own GPU
//! copies. They differ in how memory is shared: `nvlink` by CUDA IPC, `mnnvl` as VMM memory.

mod distant;
#[cfg(test)]
mod protocol_1_tests;
mod share;

use kvmesh_wire::codec;

use self::share::{Exporter, Fabric, Handles, Import};
use crate::copy::Run;
use crate::gate::Imports;
use crate::gpu::{Lane, Reach};
use crate::link::Link;
use crate::region::{Place, Sharing};
use crate::seam::{Caller, Driver, Job, Path, Service};
use crate::{Error, RegionId, RegionInfo, Result, Transport};

/// The driver of one of the two.
pub(crate) struct Nvlink {
    transport: Transport,
    handles: &'static dyn Handles,
}

impl Nvlink {
    pub fn new(transport: Transport) -> Self {
        Self { transport, handles: &Fabric }
    }
}

/// Tells this process from all others. A forked child keeps the number but not the process id.
fn process_identity() -> Vec<u8> {
    static NUMBER: std::sync::OnceLock<crate::Incarnation> = std::sync::OnceLock::new();
    codec::encode(&(NUMBER.get_or_init(crate::Incarnation::mint), std::process::id()))
}

impl Driver for Nvlink {
    fn offer(&self) -> Vec<u8> {
        process_identity()
    }

    fn path(&self, offer: &[u8], same_host: bool) -> Result<Box<dyn Path>, String> {
        let (transport, handles) = (self.transport, self.handles);
        match (same_host, transport) {
            (true, _) => {
                let same_process = offer == process_identity();
                Ok(Box::new(Near { transport, handles, same_process, imports: Imports::new() }))
            }
            (false, Transport::Mnnvl) => Ok(Box::new(distant::Distant::new(handles))),
            (false, _) => Err(crate::seam::ANOTHER_HOST.into()),
        }
    }

    fn service(&self, caller: Caller) -> Option<Box<dyn Service>> {
        Some(Box::new(Exporter::new(caller, self.handles)))
    }
}

/// What both transports need of any job.
fn between_gpus(region: &RegionInfo, place: Place) -> Result<(), &'static str> {
    match (region.place, place, region.sharing) {
        (Place::Host, ..) => Err("the region is host memory"),
        (_, Place::Host, _) => Err("the local memory is host memory"),
        (.., Sharing::None) => Err("the region's allocator does not let its memory be shared"),
        _ => Ok(()),
    }
}

fn device_of(place: Place) -> Result<u32> {
    place.gpu().ok_or_else(|| Error::declined("it is host memory"))
}

/// # Safety
/// As for [`Path::carry`], with `import` the job's region as its device sees it.
unsafe fn copy(job: &Job, import: &Import, proceed: impl Fn() -> Result<()>) -> Result<()> {
    let runs = job.pieces.iter().map(|piece| Run::of(*piece, import.base, job.direction));
    // SAFETY: the caller's promise.
    unsafe { Lane::take(device_of(job.place)?)?.copy(runs, job.bytes, Reach::Gpu, proceed) }
}

/// The path to a peer on this host, which is fenced through the link's gate.
struct Near {
    transport: Transport,
    handles: &'static dyn Handles,
    same_process: bool,
    imports: Imports<(RegionId, Place), Import>,
}

impl Near {
    fn import(&self, link: &Link, job: &Job) -> Result<std::sync::Arc<Import>> {
        let import = || share::import(link, job, self.transport, self.handles, self.same_process);
        self.imports.get(link, (job.region.id, job.place), job, import)
    }
}

impl Path for Near {
    fn suits(&self, region: &RegionInfo, place: Place) -> Result<(), &'static str> {
        between_gpus(region, place)?;
        // VMM memory takes `nvlink` only where `mnnvl`, which is tried first, is not allowed.
        if self.transport == Transport::Mnnvl && region.sharing == Sharing::CudaIpc {
            return Err("the region is not VMM memory");
        }
        Ok(())
    }

    fn warm(&self, link: &Link, job: &Job) -> Result<()> {
        self.import(link, job).map(drop)
    }

    unsafe fn carry(&self, link: &Link, job: &Job) -> Result<()> {
        let import = self.import(link, job)?;
        // SAFETY: the caller's promise. The pass keeps the peer from freeing the region.
        link.through_gate(job, |pass| unsafe { copy(job, &import, || pass.proceed()) })
    }

    fn tend(&self, link: &Link) {
        self.imports.tend(link);
    }
}
