//! What this host offers RDMA, for `kvmesh doctor`.

use std::fs;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde::Serialize;

use super::Gid;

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
    /// The bytes that this process may pin; absent when there is no limit.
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
    super::ports::examine(&mut report);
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

pub(super) fn kernel_devices() -> Vec<String> {
    let entries = fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// The bytes that this process may pin, if there is a limit and it is bound by it.
pub(super) fn locked_memory_limit() -> Option<u64> {
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    getrlimit(Resource::Memlock).current.filter(|_| !held.contains(CapabilitySet::IPC_LOCK))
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
