use kvmesh_fixtures::hosts::{self, CLOUD, EIGHT_GPUS, GB200};

use super::super::facts::{Gpu, Host, bindable};
use super::super::path::Place::{self, Memory, Node};
use super::super::path::plan;
use super::Cause::*;
use super::*;
use crate::transfer::numa::nodes_under;

const GB: u64 = 1_000_000_000;
const GPU_5_TO_NODE_1: [Place; 2] = [Place::Gpu(5), Node(1)];

fn describe(description: hosts::Host, name: &str) -> Host {
    let root = description.lay_out();
    let root = root.path();
    let devices = (0..8).map(|number| format!("mlx5_{number}"));
    let devices = devices.filter(|it| root.join("sys/class/infiniband").join(it).exists());
    Host {
        name: name.into(),
        nodes: bindable(&nodes_under(root, None)),
        gpus: description.gpus().map(|at| Gpu::read(root, "GPU".into(), Some(at))).collect(),
        ports: devices.map(|device| Port::rdma(root, &device, 1, 4096)).collect(),
        allows_rdma: true,
        ..Host::default()
    }
}

/// Two like hosts, between whose memories RDMA works.
fn pair(description: hosts::Host) -> Survey {
    let hosts = ["a", "b"].map(|name| describe(description, name));
    let paths = vec![over_rdma(plan(&hosts)[0], 48, [0, 0])];
    Survey { hosts, buffer_bytes: 256 << 20, paths }
}

/// The 8-GPU hosts as root sees them, with ACS off.
fn sound_pair() -> Survey {
    let mut survey = pair(EIGHT_GPUS);
    for host in &mut survey.hosts {
        let devices = host.gpus.iter_mut().map(|gpu| &mut gpu.pci);
        for pci in devices.chain(host.ports.iter_mut().map(|port| &mut port.pci)) {
            pci.bridges.iter_mut().for_each(|bridge| bridge.redirects = Some(false));
        }
    }
    survey
}

fn over_rdma(places: [Place; 2], gigabytes_per_second: u64, ports: [u32; 2]) -> Measured {
    Measured {
        transport: Some("rdma"),
        write_bytes_per_second: 49 * GB,
        read_bytes_per_second: gigabytes_per_second * GB,
        ports: ports.map(|number| vec![format!("mlx5_{number}:1")]),
        ..Measured::new(places)
    }
}

fn passing_over(places: [Place; 2], transport: &'static str, reason: &str) -> Measured {
    let passed_over = [("rdma", reason.to_owned())].into();
    let path = over_rdma(places, 3, [0, 0]);
    Measured { transport: Some(transport), ports: Default::default(), passed_over, ..path }
}

fn causes(survey: &Survey, path: &Measured) -> Vec<Cause> {
    diagnose(survey, path).findings.iter().map(|finding| finding.cause).collect()
}

#[track_caller]
fn assert_only(survey: &Survey, path: &Measured, cause: Cause, words: &str) {
    let findings = diagnose(survey, path).findings;
    let [finding] = &findings[..] else { panic!("{findings:#?}") };
    assert!(finding.cause == cause && finding.detail.contains(words), "{finding:?}");
}

#[test]
fn every_node_with_cpus_and_every_gpu_has_a_path() {
    let shown = |hosts: &[Host; 2]| {
        plan(hosts).iter().map(|[here, there]| format!("{here}>{there}")).collect::<Vec<_>>()
    };
    let eight = shown(&pair(EIGHT_GPUS).hosts);
    assert_eq!(eight.len(), 2 + 8 + 8);
    assert_eq!(
        [&eight[1], &eight[7], &eight[15]],
        ["node 1>node 1", "GPU 5>node 1", "GPU 5>GPU 5"]
    );
    assert_eq!(shown(&pair(CLOUD).hosts)[..2], ["memory>memory", "GPU 0>memory"]);
    let unlike = [Host::default(), describe(GB200, "tray")];
    let to_gpus = (0..4).map(|gpu| format!("memory>GPU {gpu}"));
    let expected = ["memory>node 0".into(), "memory>node 1".into()].into_iter().chain(to_gpus);
    assert_eq!(shown(&unlike), expected.collect::<Vec<_>>());
}

#[test]
fn a_path_is_judged_against_the_ports_that_carried_it_or_else_the_nearest() {
    for (description, places, gigabytes) in [
        (EIGHT_GPUS, [Node(1), Node(1)], 200),
        (EIGHT_GPUS, GPU_5_TO_NODE_1, 50),
        (CLOUD, [Place::Gpu(0), Memory], 50),
        (GB200, [Place::Gpu(3), Node(1)], 100),
    ] {
        let (survey, mut path) = (pair(description), over_rdma(places, 48, [1, 1]));
        let carried = diagnose(&survey, &path);
        assert_eq!(carried.port_bytes_per_second, survey.hosts[0].ports[1].bytes_per_second);
        assert_eq!(carried.findings, [], "a path at its port's rate has no findings");
        path.ports = Default::default();
        assert_eq!(diagnose(&survey, &path).port_bytes_per_second, Some(gigabytes * GB));
    }
}

#[test]
fn each_setting_that_slows_a_path_is_named_with_its_host() {
    type Change = fn(&mut [Host; 2]);
    let cases: [(Change, Cause, &str); 6] = [
        (
            |it| it[0].gpus[5].pci.bridges[2].redirects = Some(true),
            Acs,
            "on a, ACS on 0000:a9:00.0",
        ),
        (|it| it[0].ports[5].pci.bridges[2].redirects = None, Acs, "as root"),
        (|it| it[1].ports[5].pci.iommu = Some("DMA-FQ".into()), Iommu, "on b, the IOMMU"),
        (|it| it[1].ports[5].mtu = 1024, Mtu, "on b, the RDMA MTU of mlx5_5:1"),
        (|it| it[0].ports[5].pci.link_bytes_per_second = Some(31 * GB), PcieLink, "31.0 GB/s"),
        // Neither the root port nor another GPU's switch is on the way.
        (
            |it| {
                it[0].gpus[5].pci.bridges[0].redirects = Some(true);
                it[0].gpus[4].pci.bridges[2].redirects = Some(true);
            },
            Unknown,
            "ib_write_bw",
        ),
    ];
    for (change, cause, words) in cases {
        let mut survey = sound_pair();
        change(&mut survey.hosts);
        assert_only(&survey, &over_rdma(GPU_5_TO_NODE_1, 20, [5, 5]), cause, words);
    }
}

#[test]
fn rails_are_told_apart_by_subnet_or_else_by_position() {
    let mut survey = sound_pair();
    let path = over_rdma(GPU_5_TO_NODE_1, 20, [5, 6]);
    assert_only(&survey, &path, CrossedRail, "from mlx5_5:1 on a to mlx5_6:1 on b");
    survey.hosts[0].ports[5].address = "10.0.5.1".parse().ok();
    survey.hosts[1].ports[6].address = "10.0.5.2".parse().ok();
    assert_eq!(causes(&survey, &path), [Unknown]);
    assert_only(&survey, &over_rdma([Place::Gpu(5), Node(0)], 20, [1, 1]), FarNic, "mlx5_5:1 is");
}

#[test]
fn a_slow_gpu_has_other_causes_in_a_virtual_machine_and_on_a_gb200() {
    let slow = |there| over_rdma([Place::Gpu(0), there], 10, [0, 0]);
    assert_eq!(causes(&pair(CLOUD), &slow(Memory)), [HiddenTopology; 2]);
    assert_eq!(causes(&pair(GB200), &slow(Node(0))), [Iommu; 2]);
}

#[test]
fn gpudirect_is_blamed_only_where_host_memory_gets_through() {
    let (mut survey, gpus) = (sound_pair(), [Place::Gpu(5); 2]);
    assert_only(&survey, &passing_over(gpus, "rdma", "staged"), NoGpudirect, "on a,");
    let fallen_back = passing_over(gpus, "tcp", "cannot register");
    assert_only(&survey, &fallen_back, NoGpudirect, "on b,");

    survey.hosts[0].gpus[5].pci.bridges[2].redirects = Some(true);
    let wrong = Measured { failure: Some("wrong".into()), ..over_rdma(GPU_5_TO_NODE_1, 0, [5, 5]) };
    assert_eq!(causes(&survey, &wrong), [NoGpudirect, Acs]);

    survey.paths = vec![passing_over([Node(0); 2], "tcp", "no rail is up")];
    assert_only(&survey, &fallen_back, CrossedRail, "KVMESH_RDMA_DEVICES");
}

#[test]
fn a_fall_back_to_tcp_is_explained_unless_it_was_asked_for() {
    let (mut survey, path) = (sound_pair(), passing_over([Node(0); 2], "tcp", "cannot register"));
    survey.hosts[1].locked_memory_limit = Some(512 << 20);
    assert_only(&survey, &path, Memlock, "on b, only 512.0 MiB");
    survey.hosts[1].ports.clear();
    assert_only(&survey, &path, NoRdma, "on b,");
    survey.hosts[0].allows_rdma = false;
    assert_eq!(causes(&survey, &path), []);

    let interface = &mut survey.hosts[0].ports[0];
    (interface.name, interface.is_rdma, interface.mtu) = ("eth0".into(), false, 1500);
    let path = Measured { ports: [vec!["eth0".into()], Vec::new()], ..path };
    assert_only(&survey, &path, Mtu, "on a, eth0");
}

#[test]
fn a_path_within_a_host_or_over_nvlink_has_no_port() {
    for transport in ["shm", "mnnvl"] {
        let diagnosis = diagnose(&pair(GB200), &passing_over([Place::Gpu(0); 2], transport, ""));
        assert_eq!((diagnosis.port_bytes_per_second, diagnosis.findings), (None, Vec::new()));
    }
}
