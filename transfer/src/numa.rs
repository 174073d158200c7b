//! This host's NUMA nodes, and the node that each GPU is attached to. It is for kvmesh's store,
//! client and doctor.
//!
//! Where a function takes a `root`, it reads `sys` and `proc` there, so that tests can describe
//! other hosts.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
    CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
};

use crate::sys::mempolicy::{self, MAX_NODES};
use crate::{MemoryDir, gpu};

const NODES: &str = "sys/devices/system/node";

/// 1/64 of a node is not counted as available. The kernel keeps some free, and kills a process that
/// is bound to a full node.
const RESERVE_DIVISOR: u64 = 64;

/// A NUMA node that has memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node {
    /// The kernel's number for it.
    pub id: u32,
    /// False for a GPU's own memory, as on GB200, and for CXL memory.
    pub has_cpus: bool,
    /// Whether this process's cpuset and memory policy include it.
    pub is_allowed: bool,
    /// What can be allocated there, page cache included.
    pub available_bytes: u64,
}

/// This host's nodes, with what is available for a file in `directory`, or for ordinary memory.
pub fn nodes(directory: Option<&MemoryDir>) -> Vec<Node> {
    let mut nodes = nodes_under(Path::new("/"), directory.and_then(MemoryDir::hugetlb_page_bytes));
    let named = mempolicy::policy_nodes();
    for node in &mut nodes {
        node.is_allowed &= named.is_empty() || named.contains(&node.id);
    }
    nodes
}

/// A host's nodes, or none if its kernel shows none. With `hugetlb_page_bytes`, only the reserved
/// huge pages of that size are available.
pub fn nodes_under(root: &Path, hugetlb_page_bytes: Option<u64>) -> Vec<Node> {
    let read = |file: &str| fs::read_to_string(root.join(NODES).join(file)).unwrap_or_default();
    let with_cpus = parse_list(&read("has_cpu"));
    let status = fs::read_to_string(root.join("proc/self/status")).unwrap_or_default();
    let cpuset = status.lines().find_map(|line| line.strip_prefix("Mems_allowed_list:"));
    let cpuset = cpuset.map(parse_list);
    let describe = |id: u32| Node {
        id,
        has_cpus: with_cpus.contains(&id),
        is_allowed: cpuset.as_ref().is_none_or(|allowed| allowed.contains(&id)),
        available_bytes: match hugetlb_page_bytes {
            None => available_bytes(&read(&format!("node{id}/meminfo"))),
            Some(page) => {
                let pool = format!("node{id}/hugepages/hugepages-{}kB", page >> 10);
                page * read(&format!("{pool}/free_hugepages")).trim().parse().unwrap_or(0)
            }
        },
    };
    parse_list(&read("has_memory")).into_iter().map(describe).collect()
}

/// The node that a PCI device is attached to, unless the host hides that.
pub fn node_of_device(root: &Path, pci_address: &str) -> Option<u32> {
    let file = root.join("sys/bus/pci/devices").join(pci_address).join("numa_node");
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// A GPU's name under `/sys/bus/pci/devices`.
pub fn pci_address_of_gpu(device: u32) -> Option<String> {
    let number = |attribute| gpu::device::attribute(device, attribute).ok();
    Some(format!(
        "{:04x}:{:02x}:{:02x}.0",
        number(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
        number(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
        number(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?
    ))
}

/// The node of the GPU that holds `address` or, for host memory, of the GPU that this process uses.
/// It is `None` on a host with one node. It never loads or initialises CUDA.
pub fn node_of_gpu_near(address: u64) -> Option<u32> {
    static HAS_CHOICE: OnceLock<bool> = OnceLock::new();
    static BY_GPU: OnceLock<Vec<Option<u32>>> = OnceLock::new();
    let root = Path::new("/");
    let has_choice = || nodes_under(root, None).iter().filter(|node| node.has_cpus).count() > 1;
    if !cached(&HAS_CHOICE, has_choice) {
        return None;
    }
    let device = gpu::device_of(address).or_else(gpu::device_in_use)?;
    let node_of = |device| node_of_device(root, &pci_address_of_gpu(device)?);
    let by_gpu = cached(&BY_GPU, || (0..gpu::devices().unwrap_or(0)).map(node_of).collect());
    *by_gpu.get(device as usize)?
}

/// Unlike `get_or_init`, it holds no lock while it reads files, which a forked child would inherit.
fn cached<T>(cell: &OnceLock<T>, find: impl FnOnce() -> T) -> &T {
    cell.get().unwrap_or_else(|| {
        let found = find();
        cell.get_or_init(|| found)
    })
}

/// The numbers in a list such as `0-1,4`.
fn parse_list(text: &str) -> Vec<u32> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse::<u32>().ok()?.min(MAX_NODES - 1))
    };
    text.trim().split(',').filter_map(range).flatten().collect()
}

/// A node has no `MemAvailable`, so it is estimated from lines such as `Node 0 MemFree: 12 kB`.
fn available_bytes(meminfo: &str) -> u64 {
    let bytes = |name: &str| {
        let rest = meminfo.lines().find_map(|line| Some(line.split_once(name)?.1));
        rest.and_then(|it| it.split_whitespace().next()?.parse::<u64>().ok()).unwrap_or(0) << 10
    };
    let usable = [" MemFree:", " Active(file):", " Inactive(file):", " SReclaimable:"].map(bytes);
    usable.iter().sum::<u64>().saturating_sub(bytes(" MemTotal:") / RESERVE_DIVISOR)
}

#[cfg(test)]
mod tests {
    use kvmesh_fixtures::hosts::{CLOUD, EIGHT_GPUS, GB200};

    use super::*;

    #[test]
    fn each_gpu_is_on_its_sockets_node_unless_the_host_hides_that() {
        for (host, expected) in [
            (EIGHT_GPUS, &[0, 0, 0, 0, 1, 1, 1, 1].map(Some)[..]),
            (CLOUD, &[None; 4]),
            (GB200, &[0, 0, 1, 1].map(Some)),
        ] {
            let root = host.lay_out();
            let found = host.gpus().map(|address| node_of_device(root.path(), address));
            assert_eq!(found.collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn page_cache_counts_as_available_but_not_for_hugetlbfs() {
        let root = EIGHT_GPUS.lay_out();
        let gibibytes = |page| {
            Vec::from_iter(nodes_under(root.path(), page).iter().map(|it| it.available_bytes >> 30))
        };
        assert_eq!(gibibytes(None), [944, 984]);
        assert_eq!(gibibytes(Some(1 << 30)), [16, 8]);
    }
}
