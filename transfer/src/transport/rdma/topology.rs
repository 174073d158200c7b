//! How far memory is from each NIC, and which pairs of NICs should carry a transfer.

use std::cmp::Reverse;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// How far some memory is from a NIC, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Distance {
    SameSwitch,
    SameNode,
    Far,
}

/// Where a device or some memory sits in the host, as far as that is known.
#[derive(Clone, Debug, Default)]
pub(super) struct Location {
    /// The directory in sysfs of the PCIe root port above it.
    root_port: Option<PathBuf>,
    numa_node: Option<u32>,
}

impl Location {
    /// The location of the device that has this directory in sysfs.
    pub fn of_device(directory: &Path) -> Self {
        let Ok(path) = directory.canonicalize() else { return Self::default() };
        let is_host_bridge = |path: &Path| {
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"pci"))
        };
        let root_port = path.ancestors().find(|path| path.parent().is_some_and(is_host_bridge));
        let numa_node = fs::read_to_string(path.join("numa_node")).ok();
        Self {
            root_port: root_port.map(Path::to_owned),
            numa_node: numa_node.and_then(|text| text.trim().parse().ok()),
        }
    }

    /// The location of host memory, if its first, middle and last bytes share a NUMA node.
    pub fn of_host_memory(start: u64, length: u64) -> Self {
        let [first, middle, last] =
            [0, length / 2, length.saturating_sub(1)].map(|offset| numa_node_at(start + offset));
        Self { root_port: None, numa_node: first.filter(|_| first == middle && first == last) }
    }

    pub fn distance_to(&self, other: &Location) -> Distance {
        if self.root_port.is_some() && self.root_port == other.root_port {
            Distance::SameSwitch
        } else if self.numa_node.is_some() && self.numa_node == other.numa_node {
            Distance::SameNode
        } else {
            Distance::Far
        }
    }
}

fn numa_node_at(address: u64) -> Option<u32> {
    const NODE_OF_ADDRESS: usize = 0b11; // MPOL_F_NODE | MPOL_F_ADDR
    let mut node: libc::c_int = -1;
    // SAFETY: the call writes one int, to `node`, and the kernel checks `address` itself.
    unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut node,
            0usize,
            0usize,
            address,
            NODE_OF_ADDRESS,
        )
    };
    node.try_into().ok()
}

/// The network that a port is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Network {
    pub infiniband: bool,
    /// Absent if the port was down when it was described.
    pub gid: Option<Ipv6Addr>,
}

impl Network {
    /// How likely the two are to share a switch: the leading bits that their subnets have in
    /// common. Bits that usually number hosts are left out, since they match by chance.
    fn affinity(&self, other: &Network) -> u32 {
        let Some((ours, theirs)) = self.gid.zip(other.gid) else { return 0 };
        match (ours.to_canonical(), theirs.to_canonical()) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros().min(24),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros().min(64),
            _ => 0,
        }
    }
}

/// A port of ours and a port of the peer's, by their indices in each side's list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rail {
    pub local: usize,
    pub remote: usize,
    /// Whether the two seem to be on different rails of the network, which may be isolated.
    pub is_crossed: bool,
}

/// Every pair of ports that might reach each other, the likeliest first.
///
/// A port is on the same rail as the peer's port with the closest subnet. Among equals, ports pair
/// off in order, which is how rail-optimised clusters are cabled. If the two ends have different
/// numbers of ports, order says nothing, and none of the equals counts as crossed.
pub(super) fn possible_rails(local: &[Network], remote: &[Network]) -> Vec<Rail> {
    let pairs = (0..local.len()).flat_map(|ours| (0..remote.len()).map(move |it| (ours, it)));
    let mut pairs: Vec<_> = pairs
        .filter(|&(ours, theirs)| local[ours].infiniband == remote[theirs].infiniband)
        .map(|(ours, theirs)| (local[ours].affinity(&remote[theirs]), ours, theirs))
        .collect();
    // A port's place among those of its link layer.
    let rank = |ports: &[Network], at: usize| {
        ports[..at].iter().filter(|it| it.infiniband == ports[at].infiniband).count()
    };
    pairs.sort_by_cached_key(|&(affinity, ours, theirs)| {
        (Reverse(affinity), rank(local, ours).abs_diff(rank(remote, theirs)))
    });
    // The affinity with which each port was first paired.
    let (mut our_best, mut their_best) = (vec![None; local.len()], vec![None; remote.len()]);
    let rail = |(affinity, ours, theirs): (u32, usize, usize)| {
        let alike = |ports: &[Network]| {
            ports.iter().filter(|it| it.infiniband == local[ours].infiniband).count()
        };
        let is_free = |best: Option<u32>| {
            best.is_none_or(|best| best == affinity && alike(local) != alike(remote))
        };
        let is_crossed = !is_free(our_best[ours]) || !is_free(their_best[theirs]);
        if !is_crossed {
            (our_best[ours], their_best[theirs]) = (Some(affinity), Some(affinity));
        }
        Rail { local: ours, remote: theirs, is_crossed }
    };
    pairs.into_iter().map(rail).collect()
}

/// Those of `rails` that are nearest to the memory at both ends, using no port twice. Of two that
/// share a port, the earlier wins.
pub(super) fn nearest_rails(
    rails: impl Iterator<Item = Rail> + Clone,
    local: &[Distance],
    remote: &[Distance],
) -> Vec<Rail> {
    let cost = |rail: &Rail| local[rail.local] as u8 + remote[rail.remote] as u8;
    let least = rails.clone().map(|rail| cost(&rail)).min();
    let mut chosen = Vec::<Rail>::new();
    for rail in rails.filter(|rail| Some(cost(rail)) == least) {
        if chosen.iter().all(|taken| taken.local != rail.local && taken.remote != rail.remote) {
            chosen.push(rail);
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::Distance::{Far, SameNode, SameSwitch};
    use super::*;

    fn roce(addresses: &[&str]) -> Vec<Network> {
        let gid = |address| format!("::ffff:{address}").parse().ok();
        addresses.iter().map(|address| Network { infiniband: false, gid: gid(address) }).collect()
    }

    fn pairs(rails: &[Rail], local: &[Distance], remote: &[Distance]) -> Vec<(usize, usize)> {
        let chosen = nearest_rails(rails.iter().copied(), local, remote);
        chosen.iter().map(|rail| (rail.local, rail.remote)).collect()
    }

    #[test]
    fn distances_come_from_the_pci_tree_and_numa_nodes() {
        let sysfs = tempfile::tempdir().unwrap();
        let device = |path: &str, node: &str| {
            let directory = sysfs.path().join(path);
            fs::create_dir_all(&directory).unwrap();
            fs::write(directory.join("numa_node"), node).unwrap();
            Location::of_device(&directory)
        };
        let gpu = device("pci0000:15/0000:15:01.0/0000:16:00.0/0000:17:00.0/0000:18:00.0", "0\n");
        let nics = [
            device("pci0000:15/0000:15:01.0/0000:16:00.0/0000:17:01.0/0000:19:00.0", "0\n"),
            device("pci0000:15/0000:15:02.0/0000:20:00.0", "0\n"),
            device("pci0000:97/0000:97:01.0/0000:98:00.0", "1\n"),
            device("virtual/rxe0", "-1\n"),
        ];
        assert_eq!(
            nics.each_ref().map(|nic| gpu.distance_to(nic)),
            [SameSwitch, SameNode, Far, Far]
        );
        assert_eq!(nics[3].distance_to(&Location::default()), Far);
    }

    #[test]
    fn ports_pair_by_subnet_whatever_their_order() {
        let rails =
            possible_rails(&roce(&["10.0.1.5", "10.0.2.5"]), &roce(&["10.0.2.9", "10.0.1.9"]));
        assert_eq!(pairs(&rails, &[Far; 2], &[Far; 2]), [(0, 1), (1, 0)]);
    }

    #[test]
    fn the_same_rail_is_told_by_subnet_and_then_by_order() {
        let uncrossed = |ours: &[&str], theirs: &[&str]| -> Vec<_> {
            let rails = possible_rails(&roce(ours), &roce(theirs));
            rails.iter().filter(|it| !it.is_crossed).map(|it| (it.local, it.remote)).collect()
        };
        let (by_rail, flat) = (["10.0.1.5", "10.0.2.5"], ["10.0.1.5", "10.0.1.6"]);
        assert_eq!(uncrossed(&by_rail, &["10.0.2.9", "10.0.1.9"]), [(0, 1), (1, 0)]);
        assert_eq!(uncrossed(&flat, &["10.0.1.8", "10.0.1.7"]), [(0, 0), (1, 1)]);
        assert_eq!(uncrossed(&["10.0.2.9"], &by_rail), [(0, 1)]);
        assert_eq!(uncrossed(&["10.0.1.9"], &flat), [(0, 0), (0, 1)]);
    }

    #[test]
    fn infiniband_is_never_paired_with_ethernet() {
        let infiniband = [Network { infiniband: true, gid: None }];
        assert_eq!(possible_rails(&infiniband, &roce(&["10.0.0.1"])), []);
    }

    #[test]
    fn the_nearest_nics_carry_a_transfer_and_farther_ones_stand_in() {
        let ports = roce(&["10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.4"]);
        let mut rails = possible_rails(&ports, &ports);
        let gpu = [SameSwitch, SameNode, Far, Far];
        let dram = [Far, Far, SameNode, SameNode];
        assert_eq!(pairs(&rails, &dram, &dram), [(2, 2), (3, 3)]);
        assert_eq!(pairs(&rails, &gpu, &dram), [(0, 2)]);
        rails.retain(|rail| rail.local != 0);
        assert_eq!(pairs(&rails, &gpu, &dram), [(1, 2)]);
    }
}
