//! The likely causes of a shortfall. This is a pure function of the survey: it reads nothing.

mod end;
#[cfg(test)]
mod tests;

use std::time::Duration;

use serde::Serialize;

use self::end::{End, total_rate};
use super::facts::Port;
use super::path::{Measured, Survey};
use crate::cli::support::output::speed;
use crate::{Size, Transport};

/// A path is short below this share of its ports' rate. Headers take a few percent of the rest.
const EXPECTED_SHARE: f64 = 0.8;
const FULL_RDMA_MTU: u32 = 4096;
const JUMBO_FRAME_BYTES: u32 = 9000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Acs,
    Iommu,
    Mtu,
    Memlock,
    CrossedRail,
    NoGpudirect,
    NoRdma,
    FarNic,
    PcieLink,
    HiddenTopology,
    Unknown,
}

/// A cause, with its evidence and its remedy.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub cause: Cause,
    pub detail: String,
}

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    /// The rate of the ports at the slower end. Within a host, and over NVLink, there is none.
    pub port_bytes_per_second: Option<u64>,
    /// Empty if the path is as it should be.
    pub findings: Vec<Finding>,
}

pub fn diagnose(survey: &Survey, path: &Measured) -> Diagnosis {
    let ends = [0, 1].map(|at| End::new(&survey.hosts[at], path.places[at], &path.ports[at]));
    let mut case = Case { survey, path, ends: &ends, findings: Vec::new() };
    let went = |transport: Transport| path.transport == Some(transport.name());
    let is_networked = went(Transport::Rdma) || went(Transport::Tcp) || path.transport.is_none();
    let wants_rdma = survey.hosts.iter().all(|host| host.allows_rdma)
        && survey.hosts.iter().any(|host| host.rdma_ports().next().is_some());
    let rate = |end: &End| match wants_rdma {
        true => total_rate(&end.rdma_ports()),
        false => total_rate(&end.carriers),
    };
    let port_rate = ends.iter().filter_map(rate).min().filter(|_| is_networked);
    let is_short = port_rate
        .is_some_and(|rate| (path.slower_bytes_per_second() as f64) < rate as f64 * EXPECTED_SHARE);

    if is_networked && wants_rdma && !is_direct_rdma(path) {
        case.explain_missing_rdma();
    } else if is_short && went(Transport::Rdma) {
        case.explain_slow_rdma();
    } else if is_short && path.failure.is_none() {
        case.explain_slow_tcp();
    }
    Diagnosis { port_bytes_per_second: port_rate, findings: case.findings }
}

/// Whether RDMA carried it with no copy on the way. A staged transfer leaves a reason behind.
fn is_direct_rdma(path: &Measured) -> bool {
    let rdma = Transport::Rdma.name();
    path.transport == Some(rdma) && path.failure.is_none() && !path.passed_over.contains_key(rdma)
}

fn names<'a>(ports: impl IntoIterator<Item = &'a &'a Port>) -> Option<String> {
    let names: Vec<_> = ports.into_iter().map(|port| port.name.as_str()).collect();
    (!names.is_empty()).then(|| names.join(", "))
}

struct Case<'a> {
    survey: &'a Survey,
    path: &'a Measured,
    ends: &'a [End<'a>; 2],
    findings: Vec<Finding>,
}

impl Case<'_> {
    fn add(&mut self, cause: Cause, detail: impl ToString) {
        self.findings.push(Finding { cause, detail: detail.to_string() });
    }

    /// Asks `examine` about each end.
    fn on_each_end(&mut self, cause: Cause, examine: impl Fn(&End) -> Option<String>) {
        for end in self.ends {
            if let Some(detail) = examine(end) {
                self.add(cause, format!("on {}, {detail}", end.host.name));
            }
        }
    }

    /// RDMA failed, fell back to tcp, or was staged.
    fn explain_missing_rdma(&mut self) {
        let (survey, path) = (self.survey, self.path);
        self.on_each_end(Cause::NoRdma, |end| {
            let text = "no RDMA port is usable; `kvmesh doctor --host-only` there says why";
            end.host.rdma_ports().next().is_none().then(|| text.into())
        });
        let reason = path.passed_over.get(Transport::Rdma.name());
        let blames_limit = reason.is_some_and(|reason| reason.contains("locked"));
        self.on_each_end(Cause::Memlock, |end| {
            let limit = end.host.locked_memory_limit?;
            // Memory counts once for each NIC.
            let needed = survey.buffer_bytes.saturating_mul(end.nearest().len() as u64);
            (blames_limit || !end.place.is_gpu() && limit < needed).then(|| {
                let remedy = "run `ulimit -l unlimited`, or give a container IPC_LOCK";
                format!("only {} of memory may be locked; {remedy}", Size(limit))
            })
        });
        // With no reason and no transfer, it failed before it reached the network.
        if !self.findings.is_empty() || reason.is_none() && path.transport.is_none() {
            return;
        }
        let in_host_memory = |path: &&Measured| !path.places.iter().any(|place| place.is_gpu());
        let went_rdma = path.transport == Some(Transport::Rdma.name());
        if !in_host_memory(&path) && survey.paths.iter().filter(in_host_memory).any(is_direct_rdma)
        {
            self.explain_missing_gpudirect(went_rdma);
        } else if !went_rdma {
            self.add(
                Cause::CrossedRail,
                "no pair of RDMA ports reached each other; check that each port is cabled and \
                 routed to the other host's port of the same rail, that the switches pass its MTU \
                 and UDP port 4791, and leave out other fabrics with KVMESH_RDMA_DEVICES",
            );
        }
    }

    /// RDMA works for host memory, and not for this GPU's.
    fn explain_missing_gpudirect(&mut self, went_rdma: bool) {
        // The caller's GPU is staged, while the listener's makes the transfer fall back.
        let is_suspect = match self.path.failure {
            Some(_) => [true, true],
            None => [went_rdma || !self.ends[1].place.is_gpu(), !went_rdma],
        };
        for (end, _) in self.ends.iter().zip(is_suspect).filter(|it| it.1 && it.0.place.is_gpu()) {
            let remedy = match end.host.has_peermem {
                true => "nvidia-peermem is loaded, so see the kernel log",
                false => "install NVIDIA's open kernel modules for dma-buf, or load nvidia-peermem",
            };
            let detail = format!(
                "on {}, no NIC reaches GPU memory; check the KVMESH_RDMA_* settings; {remedy}",
                end.host.name
            );
            self.add(Cause::NoGpudirect, detail);
        }
        // These let memory be registered, and then break the transfer.
        self.on_each_end(Cause::Acs, |end| acs(end, Some(true)));
        self.on_each_end(Cause::Iommu, |end| iommu(end).filter(|_| end.place.is_gpu()));
    }

    fn explain_slow_rdma(&mut self) {
        self.on_each_end(Cause::Acs, |end| acs(end, Some(true)));
        self.on_each_end(Cause::PcieLink, narrow_link);
        self.on_each_end(Cause::FarNic, far_nic);
        self.crossed_rail();
        self.on_each_end(Cause::Mtu, |end| {
            let small = names(end.rdma_ports().iter().filter(|port| port.mtu < FULL_RDMA_MTU))?;
            Some(format!(
                "the RDMA MTU of {small} is below {FULL_RDMA_MTU}; for RoCE, give the interfaces \
                 and the switches an MTU of 4200 or more"
            ))
        });
        self.on_each_end(Cause::Iommu, iommu);
        if self.findings.is_empty() {
            self.on_each_end(Cause::Acs, |end| acs(end, None));
            self.on_each_end(Cause::HiddenTopology, hidden_topology);
        }
        if self.findings.is_empty() {
            let remedy = "compare with ib_write_bw, and look for other traffic and pause frames";
            self.add(Cause::Unknown, format!("neither host's settings explain it; {remedy}"));
        }
    }

    fn crossed_rail(&mut self) {
        let [here, there] = self.ends;
        let is_crossed = |port: &&&Port| {
            let partner = there.partner_of(here.host, port);
            partner.is_some_and(|partner| there.carriers.iter().all(|it| it.name != partner.name))
        };
        if let Some(ours) = names(here.carriers.iter().filter(is_crossed))
            && let Some(theirs) = names(&there.carriers)
        {
            let remedy = "check the cabling, and that both hosts number their NICs alike";
            let ends = format!("{ours} on {} to {theirs} on {}", here.host.name, there.host.name);
            self.add(Cause::CrossedRail, format!("it changed rails, from {ends}; {remedy}"));
        }
    }

    fn explain_slow_tcp(&mut self) {
        self.on_each_end(Cause::Mtu, |end| {
            let small = names(end.carriers.iter().filter(|port| port.mtu < JUMBO_FRAME_BYTES))?;
            Some(format!("{small} has no jumbo frames; set an MTU of 9000, on the switches too"))
        });
        if self.findings.is_empty() {
            let text = "tcp is usually limited by the CPUs; compare with iperf3, or use RDMA";
            self.add(Cause::Unknown, text);
        }
    }
}

/// The bridges between the GPU and its NIC that redirect, or for `None` those that might.
fn acs(end: &End, redirects: Option<bool>) -> Option<String> {
    let (gpu, ports) = (end.gpu()?, end.rdma_ports());
    let between = ports.iter().filter_map(|port| gpu.pci.bridges_to(&port.pci)).flatten();
    let found = between.filter(|bridge| bridge.redirects == redirects);
    let found = found.map(|bridge| bridge.address.as_str()).collect::<Vec<_>>().join(", ");
    (!found.is_empty()).then(|| match redirects {
        Some(_) => format!(
            "ACS on {found} sends traffic between the GPU and its NIC through the CPU; turn it \
             off in the firmware or, in a virtual machine, turn on ATS for the NIC"
        ),
        None => "ACS could not be checked; run the doctor as root there".into(),
    })
}

fn iommu(end: &End) -> Option<String> {
    let translates =
        |port: &&&Port| port.pci.iommu.as_ref().is_some_and(|it| it.starts_with("DMA"));
    let translated = names(end.rdma_ports().iter().filter(translates))?;
    Some(format!(
        "the IOMMU translates every access of {translated}; where the platform allows it, boot \
         with iommu=pt, or iommu.passthrough=1 on Arm"
    ))
}

fn narrow_link(end: &End) -> Option<String> {
    end.rdma_ports().iter().find_map(|port| {
        let link = port.pci.link_bytes_per_second.filter(|&it| Some(it) < port.bytes_per_second)?;
        let (name, link) = (&port.name, speed(link, Duration::from_secs(1)));
        Some(format!("the PCIe link of {name} carries only {link}; see its slot in `lspci -vv`"))
    })
}

fn far_nic(end: &End) -> Option<String> {
    let nearest = end.nearest();
    let least = end.distance_to(nearest.first()?);
    let far = names(end.carriers.iter().filter(|port| end.distance_to(port) > least))?;
    let (near, place) = (names(&nearest)?, end.place);
    Some(format!(
        "it used {far} though {near} is nearer to {place}; check that the nearer reaches the \
         other host"
    ))
}

fn hidden_topology(end: &End) -> Option<String> {
    let ports = end.host.rdma_ports();
    let is_hidden = ports.clone().all(|it| it.pci.node.is_none() && it.pci.bridges.is_empty());
    (is_hidden && ports.count() > 1).then(|| {
        "nothing shows which NIC is near which memory, so all are used; name each process's own \
         in KVMESH_RDMA_DEVICES"
            .into()
    })
}
