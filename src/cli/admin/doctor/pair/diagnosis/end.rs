//! One end of a path: its memory, and the ports that could or did carry it.

use super::super::facts::{Gpu, Host, Port};
use super::super::path::Place;

/// From a place to a port, nearest first. The RDMA transport chooses its rails by the same steps.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    SameSwitch,
    SameNode,
    Far,
}

pub struct End<'a> {
    pub host: &'a Host,
    pub place: Place,
    /// The ports whose counters rose.
    pub carriers: Vec<&'a Port>,
}

impl<'a> End<'a> {
    pub fn new(host: &'a Host, place: Place, carriers: &[String]) -> Self {
        let carriers = host.ports.iter().filter(|port| carriers.contains(&port.name)).collect();
        Self { host, place, carriers }
    }

    pub fn gpu(&self) -> Option<&'a Gpu> {
        let Place::Gpu(device) = self.place else { return None };
        self.host.gpus.get(device as usize)
    }

    pub fn distance_to(&self, port: &Port) -> Distance {
        let node = match (self.place, self.gpu()) {
            (_, Some(gpu)) if gpu.pci.bridges_to(&port.pci).is_some() => {
                return Distance::SameSwitch;
            }
            (Place::Node(node), _) => Some(node),
            (_, gpu) => gpu.and_then(|gpu| gpu.pci.node),
        };
        if node.is_some() && node == port.pci.node { Distance::SameNode } else { Distance::Far }
    }

    /// The RDMA ports that should carry it.
    pub fn nearest(&self) -> Vec<&'a Port> {
        let ports = self.host.rdma_ports();
        let least = ports.clone().map(|port| self.distance_to(port)).min();
        ports.filter(|port| Some(self.distance_to(port)) == least).collect()
    }

    /// The RDMA ports that did, or else those that should.
    pub fn rdma_ports(&self) -> Vec<&'a Port> {
        let is_known = self.carriers.iter().any(|port| port.is_rdma);
        if is_known { self.carriers.clone() } else { self.nearest() }
    }

    /// This host's port on the same rail as `port` of `other`: the only one in its subnet, or else
    /// the one in its position.
    pub fn partner_of(&self, other: &Host, port: &Port) -> Option<&'a Port> {
        let subnet = |port: &Port| match port.address? {
            std::net::IpAddr::V4(address) => Some(u128::from(address.to_bits() >> 8)),
            std::net::IpAddr::V6(address) => Some(address.to_bits() >> 64),
        };
        let ours = self.host.rdma_ports();
        let neighbours =
            ours.clone().filter(|it| subnet(it).is_some() && subnet(it) == subnet(port));
        if let [only] = neighbours.collect::<Vec<_>>()[..] {
            return Some(only);
        }
        let position = other.rdma_ports().position(|it| it.name == port.name)?;
        ours.clone().nth(position).filter(|_| ours.count() == other.rdma_ports().count())
    }
}

/// What `ports` carry together, if each states its rate.
pub fn total_rate(ports: &[&Port]) -> Option<u64> {
    let total = ports.iter().try_fold(0, |sum, it| Some(it.bytes_per_second?.saturating_add(sum)));
    total.filter(|total| *total > 0)
}
