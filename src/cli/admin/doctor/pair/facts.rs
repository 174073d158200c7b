//! What a host says about itself. All of it goes into the report, so it holds no secret.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{env, fs};

use serde::{Deserialize, Serialize};

use super::pci::{Pci, first_word};
use crate::transfer::machine::gpu_report;
use crate::transfer::{Engine, numa, rdma};
use crate::{ClientOptions, Transport};

/// The only variables that are reported start with one of these.
const SETTINGS: [&str; 2] = ["KVMESH_RDMA_", "CUDA_VISIBLE_DEVICES"];

/// The most nodes, GPUs and ports that are taken from a peer, each.
const MAX_LISTED: usize = 128;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    pub name: String,
    pub version: String,
    pub kernel: String,
    pub settings: BTreeMap<String, String>,
    /// The NUMA nodes that a store would bind its segments to.
    pub nodes: Vec<u32>,
    /// Why there are none, on a host that has several.
    pub why_no_nodes: Option<String>,
    pub gpus: Vec<Gpu>,
    pub why_no_gpus: Option<String>,
    /// The RDMA ports that can send, in the transport's order, and then the network interfaces.
    pub ports: Vec<Port>,
    pub allows_rdma: bool,
    pub rdma_faults: Vec<String>,
    pub locked_memory_limit: Option<u64>,
    pub has_peermem: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub pci: Pci,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub is_rdma: bool,
    pub bytes_per_second: Option<u64>,
    pub mtu: u32,
    /// The address that a RoCE port sends from.
    pub address: Option<IpAddr>,
    pub pci: Pci,
    /// The files that count its traffic, and the bytes in each unit.
    #[serde(skip)]
    counters: (Vec<PathBuf>, u64),
}

/// The bytes that have crossed each port, both ways.
pub type Traffic = BTreeMap<String, u64>;

impl Host {
    /// Examines this host, which creates a context on each GPU.
    pub fn gather(engine: &Engine, options: &ClientOptions) -> Self {
        let (root, report, system) = (Path::new("/"), rdma::report(), rustix::system::uname());
        let mut host = Self {
            name: options.host.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            kernel: [system.release(), system.machine()].map(|it| it.to_string_lossy()).join(" "),
            settings: settings(),
            allows_rdma: options.transports.contains(Transport::Rdma),
            rdma_faults: report.faults,
            locked_memory_limit: report.locked_memory_limit,
            has_peermem: root.join("sys/module/nvidia_peermem").exists(),
            ..Self::default()
        };
        host.nodes = bindable(&numa::nodes(None));
        if let Some(Err(error)) = host.nodes.first().map(|&it| engine.allocate_on(Some(it), 1)) {
            (host.nodes, host.why_no_nodes) = (Vec::new(), Some(error.to_string()));
        }
        match gpu_report() {
            Ok(gpus) => host.gpus.extend(gpus.into_iter().map(|gpu| {
                Gpu::read(root, gpu.name, numa::pci_address_of_gpu(gpu.index).as_deref())
            })),
            Err(error) => host.why_no_gpus = Some(error.to_string()),
        }
        for port in report.ports.iter().filter(|port| port.active) {
            let Some(gid) = port.chosen_gid else { continue };
            let address =
                (gid.kind != rdma::GidKind::InfiniBand).then(|| gid.address.to_canonical());
            host.ports
                .push(Port { address, ..Port::rdma(root, &port.device, port.port, port.mtu) });
        }
        host.ports.extend(Port::interfaces(root));
        host
    }

    /// Cuts down a peer's lists, whose lengths decide how long the check takes.
    pub fn bounded(mut self) -> Self {
        self.nodes.truncate(MAX_LISTED);
        self.gpus.truncate(MAX_LISTED);
        self.ports.truncate(MAX_LISTED);
        self
    }

    pub fn rdma_ports(&self) -> impl Iterator<Item = &Port> + Clone {
        self.ports.iter().filter(|port| port.is_rdma)
    }

    /// Reads the counters of this process's own host.
    pub fn traffic(&self) -> Traffic {
        let count = |port: &Port| {
            let (files, unit) = &port.counters;
            let units = files.iter().filter_map(first_word::<u64>).fold(0, u64::wrapping_add);
            (port.name.clone(), units.wrapping_mul(*unit))
        };
        self.ports.iter().map(count).collect()
    }
}

pub fn bindable(nodes: &[numa::Node]) -> Vec<u32> {
    let usable = nodes.iter().filter(|it| nodes.len() > 1 && it.has_cpus && it.is_allowed);
    usable.map(|node| node.id).collect()
}

fn settings() -> BTreeMap<String, String> {
    let all = env::vars_os().map(|it| [it.0, it.1].map(|text| text.to_string_lossy().into_owned()));
    let reported = all.filter(|[name, _]| SETTINGS.iter().any(|start| name.starts_with(start)));
    reported.map(Into::into).collect()
}

impl Gpu {
    pub fn read(root: &Path, name: String, pci_address: Option<&str>) -> Self {
        let read = |address| Pci::read(&root.join("sys/bus/pci/devices").join(address));
        Self { name, pci: pci_address.map(read).unwrap_or_default() }
    }
}

impl Port {
    pub fn rdma(root: &Path, device: &str, number: u8, mtu: u32) -> Self {
        let directory = root.join("sys/class/infiniband").join(device);
        let port = directory.join(format!("ports/{number}"));
        let words = ["xmit", "rcv"].map(|way| port.join(format!("counters/port_{way}_data")));
        // A software device has no counters, and its packets show on its interface.
        let counters = match first_word::<String>(port.join("gid_attrs/ndevs/0")) {
            Some(name) if !words[0].exists() => {
                interface_counters(&root.join("sys/class/net").join(name))
            }
            _ => (words.into(), 4),
        };
        Self {
            name: format!("{device}:{number}"),
            is_rdma: true,
            bytes_per_second: rate(&port.join("rate"), 1e9),
            mtu,
            address: None,
            pci: Pci::read(&directory.join("device")),
            counters,
        }
    }

    /// Those that are up and have a device. A bond or a veth would count bytes twice, or state a
    /// rate that means nothing.
    fn interfaces(root: &Path) -> Vec<Self> {
        let entries = fs::read_dir(root.join("sys/class/net")).into_iter().flatten().flatten();
        let describe = |entry: fs::DirEntry| {
            let directory = entry.path();
            let is_up = first_word::<String>(directory.join("operstate"))? == "up";
            (is_up && directory.join("device").exists()).then(|| Self {
                name: entry.file_name().to_string_lossy().into_owned(),
                is_rdma: false,
                bytes_per_second: rate(&directory.join("speed"), 1e6),
                mtu: first_word(directory.join("mtu")).unwrap_or(0),
                address: None,
                pci: Pci::read(&directory.join("device")),
                counters: interface_counters(&directory),
            })
        };
        let mut found: Vec<_> = entries.filter_map(describe).collect();
        found.sort_by(|a, b| a.name.cmp(&b.name));
        found
    }
}

fn interface_counters(directory: &Path) -> (Vec<PathBuf>, u64) {
    (["tx", "rx"].map(|way| directory.join(format!("statistics/{way}_bytes"))).into(), 1)
}

/// Bytes per second, from a file that counts in units of so many bits. An unknown rate is -1 there.
fn rate(file: &Path, unit_bits: f64) -> Option<u64> {
    first_word::<f64>(file).filter(|it| *it > 0.0).map(|it| (it * unit_bits / 8.0) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn traffic_is_counted_in_bytes_on_real_ports_and_interfaces_only() {
        let root = kvmesh_fixtures::hosts::CLOUD.lay_out();
        for (file, text) in [
            ("infiniband/mlx5_0/ports/1/counters/port_xmit_data", "10"),
            ("infiniband/mlx5_0/ports/1/counters/port_rcv_data", "1"),
            ("net/eth0/device/vendor", "0x15b3"),
            ("net/eth0/operstate", "up"),
            ("net/eth0/speed", "25000"),
            ("net/eth0/statistics/rx_bytes", "7"),
            ("net/bond0/operstate", "up"),
        ] {
            let file = root.path().join("sys/class").join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        let mut ports = vec![Port::rdma(root.path(), "mlx5_0", 1, 4096)];
        ports.extend(Port::interfaces(root.path()));
        let rates: Vec<_> = ports.iter().map(|port| port.bytes_per_second).collect();
        assert_eq!(rates, [Some(25_000_000_000), Some(3_125_000_000)]);
        let traffic = Host { ports, ..Host::default() }.traffic();
        assert_eq!(traffic, [("eth0".into(), 7), ("mlx5_0:1".into(), 44)].into());
    }
}
