//! The `rdma` transport: one-sided reads and writes over InfiniBand or RoCE.
//!
//! A *rail* is a local port paired with one of the peer's. A transfer is cut into *chains* of work
//! requests, which are striped over the rails nearest to its memory.
//!
//! The transport needs the Cargo feature `rdma`. [`report`] is in every build.

mod gid;
mod host;
mod report;

#[cfg(feature = "rdma")]
mod backlog;
#[cfg(feature = "rdma")]
mod backoff;
#[cfg(feature = "rdma")]
mod bounce;
#[cfg(feature = "rdma")]
mod chain;
#[cfg(feature = "rdma")]
mod crossing;
#[cfg(feature = "rdma")]
mod driver;
#[cfg(feature = "rdma")]
mod fault;
#[cfg(feature = "rdma")]
mod gpudirect;
#[cfg(feature = "rdma")]
mod initiator;
#[cfg(feature = "rdma")]
mod lanes;
#[cfg(feature = "rdma")]
mod limits;
#[cfg(feature = "rdma")]
mod message;
#[cfg(feature = "rdma")]
mod nics;
#[cfg(feature = "rdma")]
mod options;
#[cfg(feature = "rdma")]
mod ports;
#[cfg(all(test, feature = "rdma"))]
mod protocol_1_tests;
#[cfg(feature = "rdma")]
mod rails;
#[cfg(feature = "rdma")]
mod registrar;
#[cfg(feature = "rdma")]
mod registration;
#[cfg(feature = "rdma")]
mod remote;
#[cfg(feature = "rdma")]
mod stripe;
#[cfg(feature = "rdma")]
mod target;
#[cfg(all(test, feature = "rdma"))]
mod tests;
#[cfg(feature = "rdma")]
mod topology;
#[cfg(feature = "rdma")]
mod verbs;
#[cfg(feature = "rdma")]
mod width;

#[cfg(feature = "rdma")]
pub(crate) use driver::start;
pub use gid::{Gid, GidKind};
pub use report::{PortReport, Report, report};

/// Says why there is no driver, and warns once if the host could have used one.
#[cfg(not(feature = "rdma"))]
pub(crate) fn start(_devices: Option<&str>) -> super::Started {
    static WARNED: std::sync::Once = std::sync::Once::new();
    if let Some(warning) = report::unused_devices(&host::kernel_devices()) {
        WARNED.call_once(|| tracing::warn!("{warning}"));
    }
    Err("this build has no RDMA; build with `--features rdma`".into())
}
