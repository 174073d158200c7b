//! The `nvlink` and `mnnvl` transports: the caller maps the peer's GPU memory, and its own GPU
//! copies. They differ in how memory is shared: `nvlink` by CUDA IPC, `mnnvl` as VMM memory.

mod cross_host;
#[cfg(test)]
mod cross_host_tests;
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

/// Follows the process's identity in the offer of a release that answers `GpuRequest::PullMany`.
/// Release 0.1.0 only compares an offer with its own identity.
const PULLS_MANY: u8 = 1;

fn pulls_many(offer: &[u8]) -> bool {
    let decoded = codec::decode::<(crate::Incarnation, u32, u8)>(offer);
    decoded.is_ok_and(|(.., features)| features & PULLS_MANY != 0)
}

impl Driver for Nvlink {
    fn offer(&self) -> Vec<u8> {
        [process_identity(), vec![PULLS_MANY]].concat()
    }

    fn channel(&self, offer: &[u8], same_host: bool) -> Result<Box<dyn Channel>, String> {
        let (transport, handles) = (self.transport, self.handles);
        match (same_host, transport) {
            (true, _) => {
                let same_process = offer == self.offer();
                Ok(Box::new(SameHost::new(transport, handles, same_process)))
            }
            (false, Transport::Mnnvl) => Ok(Box::new(CrossHost::new(handles, pulls_many(offer)))),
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
            GpuRequest::Pull(pull) => {
                return puller.pull(caller, exporter.handles, pull, Vec::new());
            }
            GpuRequest::PullMany(pull, more) => {
                return puller.pull(caller, exporter.handles, pull, more);
            }
        };
        reply.map_err(|error| Refusal::Declined(format!("the peer cannot share it: {error}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_of_the_first_release_is_not_asked_to_pull_into_several_regions() {
        assert!(!pulls_many(&process_identity()));
        assert!(pulls_many(&Nvlink::new(Transport::Mnnvl).offer()));
    }
}
