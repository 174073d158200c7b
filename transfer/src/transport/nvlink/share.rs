//! Exporting a GPU region at one end of a connection, and importing and copying it at the other.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::message::{GpuRequest, Layout};
use crate::gpu::device::{self, within};
use crate::gpu::topology::{self, Visible};
use crate::gpu::vmm::Physical;
use crate::gpu::{CopyStream, Interconnect, ipc, vmm};
use crate::sys::socket::MAX_DESCRIPTORS;
use crate::transport::{Context, Job, Reply};
use crate::types::{Place, Sharing, check_inside};
use crate::{Error, ErrorKind, RegionInfo, Result, Transport};

/// Turns VMM memory into bytes that another host can import. It is a trait so that tests can run
/// without fabric handles.
pub(super) trait Handles: Sync {
    fn export(&self, memory: &Physical) -> Result<Vec<u8>>;
    fn import(&self, handle: &[u8]) -> Result<Physical>;
}

pub(super) struct Fabric;

impl Handles for Fabric {
    fn export(&self, memory: &Physical) -> Result<Vec<u8>> {
        memory.export_fabric()
    }

    fn import(&self, handle: &[u8]) -> Result<Physical> {
        Physical::import_fabric(handle)
    }
}

/// The listening end's answers to [`GpuRequest::Layout`] and [`GpuRequest::Handles`].
pub(super) struct Exporter {
    pub same_host: bool,
    pub handles: &'static dyn Handles,
}

impl Exporter {
    pub fn layout(region: &RegionInfo) -> Result<Reply> {
        let device = device_of(region.place)?;
        let (start, mut bytes) = ipc::extent_of(device, region.address)?;
        let mut extents = vec![bytes];
        while start + bytes < region.address + region.length {
            let (_, more) = ipc::extent_of(device, start + bytes)?;
            extents.push(more);
            bytes += more;
        }
        Ok(Reply::of(&Layout { gpu: device::uuid(device)?, lead: region.address - start, extents }))
    }

    pub fn export(&self, region: &RegionInfo, offsets: &[u64]) -> Result<Reply> {
        let device = device_of(region.place)?;
        let _context = device::Device::get(device)?.enter()?;
        let (mut handles, mut descriptors) = (Vec::new(), Vec::new());
        for offset in offsets.iter().take(MAX_DESCRIPTORS) {
            let address = region.locate(*offset, 1)?;
            if region.sharing == Sharing::CudaIpc {
                handles.push(ipc::export(device, ipc::extent_of(device, address)?.0)?);
                continue;
            }
            let memory = Physical::at(address)?;
            // A descriptor needs no IMEX channel at the other end, so it is preferred.
            match self.same_host.then(|| memory.export_descriptor()) {
                Some(Ok(descriptor)) => descriptors.push(descriptor),
                Some(Err(error)) if region.sharing == Sharing::Vmm => return Err(error),
                _ => handles.push(self.handles.export(&memory)?),
            }
        }
        Ok(Reply::of(&handles).with(descriptors))
    }
}

/// A peer's region as one GPU of this process sees it.
pub(super) struct Import {
    pub base: u64,
    _ipc: Option<ipc::Mapping>,
    _vmm: Option<vmm::Mapping>,
}

/// Maps `region` for the job's device. If the driver will not, the job is declined.
pub(super) fn import(
    context: &dyn Context,
    job: &Job,
    region: &RegionInfo,
    transport: Transport,
    handles: &dyn Handles,
    same_process: bool,
) -> Result<Import> {
    let device = device_of(job.place)?;
    let ask_handles = |offsets: Vec<u64>| {
        context.call::<Vec<Vec<u8>>>(
            transport,
            &GpuRequest::Handles(region.id, offsets),
            job.deadline,
        )
    };
    let (layout, _) =
        context.call::<Layout>(transport, &GpuRequest::Layout(region.id), job.deadline)?;
    let Layout { gpu, lead, extents } = layout;
    let bytes = extents.iter().fold(0, |sum, extent| extent.saturating_add(sum));
    check_inside(lead, region.length, bytes).map_err(Error::declined)?;
    let missing = || Error::declined("the peer sent too few handles");
    let imported = within(device, || {
        // For a GPU that this process cannot see, peer access cannot be queried, so just try the
        // import.
        let far = Visible::find(gpu)?.unwrap_or(device);
        topology::check_access(&Visible, device, far)?;
        if region.sharing == Sharing::CudaIpc {
            if same_process {
                topology::enable_access(&Visible, device, far)?;
                // The driver does not let a process import its own handles.
                return Ok(Import { base: region.address, _ipc: None, _vmm: None });
            }
            if extents.len() > 1 {
                return Err(Error::declined("the region spans several allocations"));
            }
            let mapping =
                ipc::Mapping::import(device, ask_handles(vec![0])?.0.first().ok_or_else(missing)?)?;
            return Ok(Import { base: mapping.address + lead, _ipc: Some(mapping), _vmm: None });
        }
        let (mut mapping, mut start) = (vmm::Mapping::reserve(device, bytes)?, 0u64);
        for sizes in extents.chunks(MAX_DESCRIPTORS) {
            let offsets = sizes.iter().map(|size| {
                let offset = start.saturating_sub(lead);
                start = start.saturating_add(*size);
                offset
            });
            let (sent, descriptors) = ask_handles(offsets.collect())?;
            for (index, size) in sizes.iter().enumerate() {
                let memory = match descriptors.len() == sizes.len() {
                    true => Physical::import_descriptor(descriptors[index].as_fd())?,
                    false if sent.len() == sizes.len() => handles.import(&sent[index])?,
                    false => return Err(missing()),
                };
                mapping.append(&memory, *size)?;
            }
        }
        Ok(Import { base: mapping.address() + lead, _ipc: None, _vmm: Some(mapping) })
    });
    job.deadline.note_progress();
    imported.map_err(|error| match error.kind() {
        ErrorKind::Device | ErrorKind::Exhausted => {
            Error::declined(error.about("cannot import it"))
        }
        _ => error,
    })
}

/// Both transports need shareable GPU memory at the peer, and GPU memory here.
pub(super) fn between_gpus(region: &RegionInfo, place: Place) -> Result<(), &'static str> {
    match (region.place, place, region.sharing) {
        (Place::Host, ..) => Err("the region is host memory"),
        (_, Place::Host, _) => Err("the local memory is host memory"),
        (.., Sharing::None) => Err("the region's allocator does not let its memory be shared"),
        _ => Ok(()),
    }
}

pub(super) fn device_of(place: Place) -> Result<u32> {
    place.gpu().ok_or_else(|| Error::declined("it is host memory"))
}

/// # Safety
/// As for `Channel::transfer`, with `imports` the job's regions as its device sees them.
pub(super) unsafe fn copy(
    job: &Job,
    imports: &[Arc<Import>],
    proceed: impl Fn() -> Result<()>,
) -> Result<()> {
    let runs =
        job.parts.iter().zip(imports).flat_map(|(part, it)| part.runs(it.base, job.direction));
    // SAFETY: guaranteed by the caller.
    unsafe {
        CopyStream::take(device_of(job.place)?)?.copy(runs, job.bytes, Interconnect::Gpu, proceed)
    }
}
