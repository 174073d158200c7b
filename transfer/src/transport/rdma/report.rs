//! What this host offers RDMA, for `kvmesh doctor`.

use serde::Serialize;

use super::Gid;
use super::host::{kernel_devices, locked_memory_limit};

/// RDMA on this host.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Whether this build has the `rdma` feature.
    pub built_in: bool,
    /// The devices that the kernel has, usable or not.
    pub devices: Vec<String>,
    /// The ports that an engine would use.
    pub ports: Vec<PortReport>,
    /// The bytes that this process may page-lock; absent when there is no limit.
    pub locked_memory_limit: Option<u64>,
    /// What is wrong, each with its remedy. Having no devices is not a fault.
    pub faults: Vec<String>,
}

/// One port of an RDMA device.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PortReport {
    /// The device's name.
    pub device: String,
    /// The port's number, from 1.
    pub port: u8,
    /// `InfiniBand` or `Ethernet`.
    pub link_layer: &'static str,
    /// Whether its link is up.
    pub active: bool,
    /// The largest packet's payload, in bytes.
    pub mtu: u32,
    /// The filled entries of its GID table.
    pub gids: Vec<Gid>,
    /// The entry that packets are sent from.
    pub chosen_gid: Option<Gid>,
    /// Why that entry, or why none.
    pub reason: String,
}

/// Looks at this host's RDMA devices as an engine would, under the `KVMESH_RDMA_*` variables.
pub fn report() -> Report {
    let mut report = Report {
        built_in: cfg!(feature = "rdma"),
        devices: kernel_devices(),
        ports: Vec::new(),
        locked_memory_limit: locked_memory_limit(),
        faults: Vec::new(),
    };
    #[cfg(feature = "rdma")]
    verbs_report::examine(&mut report);
    #[cfg(not(feature = "rdma"))]
    report.faults.extend(unused_devices(&report.devices));
    report
}

/// What to tell the user of a build without `rdma`, if the host could have used it.
#[cfg(any(not(feature = "rdma"), test))]
pub(super) fn unused_devices(devices: &[String]) -> Option<String> {
    (!devices.is_empty()).then(|| {
        format!(
            "this host has RDMA devices ({}), but this kvmesh was built without RDMA and uses \
             tcp between hosts; build it with `--features rdma`",
            devices.join(", ")
        )
    })
}

#[cfg(feature = "rdma")]
mod verbs_report {
    use kvmesh_wire::Size;

    use super::{Gid, PortReport, Report};
    use crate::transport::rdma::fault::RAISE_LOCKED_MEMORY;
    use crate::transport::rdma::options::Options;
    use crate::transport::rdma::ports::{Port, open};
    use crate::{Error, Result};

    /// Below this, no useful amount of KV cache can be registered.
    const LEAST_USEFUL_LOCKED_BYTES: u64 = 1 << 30;

    fn describe(port: &Port) -> Result<PortReport> {
        let state = port.device.port(port.number)?;
        let choice = Gid::choose(&state.gids, port.gid_index);
        Ok(PortReport {
            device: port.device.name.clone(),
            port: port.number,
            link_layer: if state.infiniband { "InfiniBand" } else { "Ethernet" },
            active: state.active,
            mtu: state.limits.mtu_bytes,
            chosen_gid: choice.as_ref().ok().map(|(gid, _)| *gid),
            reason: choice.map_or_else(|why| why, |(_, why)| why.to_owned()),
            gids: state.gids,
        })
    }

    /// Adds the ports to `report`, with what is wrong with them.
    pub(super) fn examine(report: &mut Report) {
        let options = match Options::from_env() {
            Ok(options) => options,
            Err(error) => return report.faults.push(error.to_string()),
        };
        let (ports, mut faults) = open(&options);
        for port in &ports {
            match describe(port) {
                Ok(found) => {
                    // A port with no cable is a fault only if it was asked for.
                    if found.active || !options.devices.is_empty() {
                        faults.extend(port.ready().err());
                    }
                    report.ports.push(found);
                }
                Err(fault) => faults.push(fault),
            }
        }
        report.faults.extend(faults.iter().map(Error::to_string));
        if let Some(limit) = report.locked_memory_limit
            && limit < LEAST_USEFUL_LOCKED_BYTES
            && report.ports.iter().any(|port| port.active)
        {
            report.faults.push(format!(
                "the locked-memory limit is {}, and RDMA locks all the memory that it moves; \
             {RAISE_LOCKED_MEMORY}",
                Size(limit)
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_without_rdma_speaks_up_only_where_there_are_devices() {
        assert_eq!(unused_devices(&[]), None);
        let warning = unused_devices(&["mlx5_0".into(), "mlx5_1".into()]).unwrap();
        assert!(warning.contains("mlx5_0, mlx5_1") && warning.contains("--features rdma"));
    }
}
