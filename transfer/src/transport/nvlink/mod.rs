//! The `nvlink` and `mnnvl` transports: the caller maps the peer's GPU memory, and its own GPU
//! copies. They differ in how memory is shared: `nvlink` by CUDA IPC, `mnnvl` as VMM memory.

mod cross_host;
mod message;
#[cfg(test)]
mod protocol_1_tests;
mod same_host;
mod share;

use kvmesh_wire::codec;

use self::cross_host::{CrossHost, Puller};
use self::message::GpuRequest;
use self::same_host::SameHost;
use self::share::{Exporter, Fabric, Handles};
use super::mapped::ANOTHER_HOST;
use super::{Caller, Channel, Driver, Reply, Service};
use crate::fence::Refusal;
use crate::{Result, Transport};

/// The driver of either transport.
pub(crate) struct Nvlink {
    transport: Transport,
    handles: &'static dyn Handles,
}

impl Nvlink {
    pub fn new(transport: Transport) -> Self {
        Self { transport, handles: &Fabric }
    }
}

/// Identifies this process across PID namespaces. A forked child has the same random number but
/// another process id.
fn process_identity() -> Vec<u8> {
    static NUMBER: std::sync::OnceLock<crate::Incarnation> = std::sync::OnceLock::new();
    codec::encode(&(NUMBER.get_or_init(crate::Incarnation::mint), std::process::id()))
}

impl Driver for Nvlink {
    fn offer(&self) -> Vec<u8> {
        process_identity()
    }

    fn channel(&self, offer: &[u8], same_host: bool) -> Result<Box<dyn Channel>, String> {
        let (transport, handles) = (self.transport, self.handles);
        match (same_host, transport) {
            (true, _) => {
                let same_process = offer == process_identity();
                Ok(Box::new(SameHost::new(transport, handles, same_process)))
            }
            (false, Transport::Mnnvl) => Ok(Box::new(CrossHost::new(handles))),
            (false, _) => Err(ANOTHER_HOST.into()),
        }
    }

    fn service(&self, caller: Caller) -> Option<Box<dyn Service>> {
        let exporter = Exporter { same_host: caller.same_host, handles: self.handles };
        Some(Box::new(GpuService { caller, exporter, puller: Puller::default() }))
    }
}

struct GpuService {
    caller: Caller,
    exporter: Exporter,
    puller: Puller,
}

impl Service for GpuService {
    fn answer(&mut self, request: &[u8]) -> Result<Reply, Refusal> {
        let Self { caller, exporter, puller } = self;
        let reply = match codec::decode(request)? {
            GpuRequest::Layout(region) => Exporter::layout(&caller.regions.entry(region)?.info),
            GpuRequest::Handles(region, offsets) => {
                exporter.export(&caller.regions.entry(region)?.info, &offsets)
            }
            GpuRequest::Pull(pull) => return puller.pull(caller, exporter.handles, pull),
        };
        reply.map_err(|error| Refusal::Declined(format!("the peer cannot share it: {error}")))
    }
}
