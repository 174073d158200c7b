//! Exporting a GPU region at one end of a link, and importing it at the other.

use std::os::fd::AsFd;

use kvmesh_wire::codec;
use serde::{Deserialize, Serialize};

use super::device_of;
use super::distant::{Pull, Puller};
use crate::gpu::device::{self, within};
use crate::gpu::topology::{self, Visible};
use crate::gpu::vmm::Physical;
use crate::gpu::{ipc, vmm};
use crate::link::Link;
use crate::message::Refusal;
use crate::region::Sharing;
use crate::seam::{Answer, Caller, Job, Service};
use crate::stream::MAX_DESCRIPTORS;
use crate::{Error, ErrorKind, RegionId, RegionInfo, Result, Transport};

/// Turns VMM memory into bytes that another host can import.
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

#[derive(Serialize, Deserialize)]
pub(super) enum Question {
    /// Answered with a [`Layout`].
    Layout(RegionId),
    /// Answered with a handle for the extent at each of these offsets in the region, or with as
    /// many file descriptors.
    Handles(RegionId, Vec<u64>),
    /// Answered with nothing, once the bytes have landed.
    Pull(Pull),
}

/// The allocations that a region lies in, which can only be shared whole.
#[derive(Serialize, Deserialize)]
pub(super) struct Layout {
    gpu: [u8; 16],
    /// How far into the first extent the region begins.
    lead: u64,
    /// The extents' sizes.
    extents: Vec<u64>,
}

pub(super) struct Exporter {
    caller: Caller,
    handles: &'static dyn Handles,
    puller: Puller,
}

impl Exporter {
    pub fn new(caller: Caller, handles: &'static dyn Handles) -> Self {
        Self { caller, handles, puller: Puller::default() }
    }

    fn layout(region: &RegionInfo) -> Result<Answer> {
        let device = device_of(region.place)?;
        let (start, mut bytes) = ipc::extent_of(device, region.address)?;
        let mut extents = vec![bytes];
        while start + bytes < region.address + region.length {
            let (_, more) = ipc::extent_of(device, start + bytes)?;
            extents.push(more);
            bytes += more;
        }
        Ok(Answer::of(&Layout {
            gpu: device::uuid(device)?,
            lead: region.address - start,
            extents,
        }))
    }

    fn export(&self, region: &RegionInfo, offsets: &[u64]) -> Result<Answer> {
        let device = device_of(region.place)?;
        let _current = device::Device::get(device)?.enter()?;
        let (mut handles, mut descriptors) = (Vec::new(), Vec::new());
        for offset in offsets.iter().take(MAX_DESCRIPTORS) {
            let address = region.locate(*offset, 1)?;
            if region.sharing == Sharing::CudaIpc {
                handles.push(ipc::export(device, ipc::extent_of(device, address)?.0)?);
                continue;
            }
            let memory = Physical::at(address)?;
            // A descriptor needs no IMEX channel at the other end, so it is preferred.
            match self.caller.same_host.then(|| memory.export_descriptor()) {
                Some(Ok(descriptor)) => descriptors.push(descriptor),
                Some(Err(error)) if region.sharing == Sharing::Vmm => return Err(error),
                _ => handles.push(self.handles.export(&memory)?),
            }
        }
        Ok(Answer::of(&handles).with(descriptors))
    }
}

impl Service for Exporter {
    fn answer(&mut self, request: &[u8]) -> Result<Answer, Refusal> {
        let keeper = &self.caller.keeper;
        let answer = match codec::decode(request)? {
            Question::Layout(region) => Self::layout(&keeper.entry(region)?.info),
            Question::Handles(region, offsets) => {
                self.export(&keeper.entry(region)?.info, &offsets)
            }
            Question::Pull(pull) => return self.puller.pull(&self.caller, self.handles, pull),
        };
        answer.map_err(|error| Refusal::Declined(format!("the peer cannot share it: {error}")))
    }
}

/// A peer's region as one GPU of this process sees it.
pub(super) struct Import {
    pub base: u64,
    _ipc: Option<ipc::Mapping>,
    _vmm: Option<vmm::Mapping>,
}

/// Maps the job's region for the job's device. If the driver will not, the job is declined.
pub(super) fn import(
    link: &Link,
    job: &Job,
    transport: Transport,
    handles: &dyn Handles,
    same_process: bool,
) -> Result<Import> {
    let (region, device) = (job.region, device_of(job.place)?);
    let ask_handles = |offsets: Vec<u64>| {
        link.ask::<Vec<Vec<u8>>>(transport, &Question::Handles(region.id, offsets), job.patience)
    };
    let (layout, _) = link.ask::<Layout>(transport, &Question::Layout(region.id), job.patience)?;
    let Layout { gpu, lead, extents } = layout;
    let bytes = extents.iter().fold(0, |sum, extent| extent.saturating_add(sum));
    crate::region::check_inside(lead, region.length, bytes).map_err(Error::declined)?;
    let missing = || Error::declined("the peer sent too few handles");
    let imported = within(device, || {
        // For a GPU that this process cannot see, the import itself is the test.
        if let Some(far) = Visible::find(gpu)? {
            topology::connect(&Visible, device, far)?;
        }
        if region.sharing == Sharing::CudaIpc {
            if same_process {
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
    job.patience.progress();
    imported.map_err(|error| match error.kind() {
        ErrorKind::Device | ErrorKind::Exhausted => {
            Error::declined(error.about("cannot import it"))
        }
        _ => error,
    })
}
