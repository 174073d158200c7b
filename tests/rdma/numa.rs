//! A store's segments on the guest's NUMA nodes. Nodes 0 and 1 have a CPU each, and node 2 has none.

use std::collections::BTreeMap;
use std::fs;
use std::io::Error;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use kvmesh::ErrorKind;
use tempfile::TempDir;

use crate::rig::run;
use crate::support::{Cluster, MIB, Process, value, wait_until};

const MPOL_BIND: usize = 2;
const MPOL_INTERLEAVE: usize = 3;

/// Emulation is slow enough to pass for silence.
const PATIENT: &[&str] = &["--suspect-after=60s", "--lost-after=120s", "--writer-timeout=60s"];

fn store(cluster: &Cluster, flags: &str) -> Command {
    let mut command = cluster.command();
    command.args(["store", "--transport", "shm,tcp"]).args(flags.split(' '));
    command
}

fn start(command: &mut Command) -> Process {
    let store = Process::spawn(command);
    store.ready();
    store
}

/// What `numactl` does: gives the command a memory policy for the nodes in `mask`.
fn with_policy(command: &mut Command, mode: usize, mask: u64) -> &mut Command {
    // SAFETY: the closure makes one system call, which reads only `mask`.
    unsafe {
        command.pre_exec(move || {
            match libc::syscall(libc::SYS_set_mempolicy, mode, &raw const mask, 64usize) {
                0 => Ok(()),
                _ => Err(Error::last_os_error()),
            }
        })
    }
}

/// For each of the store's mappings of 2 MiB or more that has `name`, the MiB on each node.
fn pages(store: &Process, name: &str) -> Vec<Vec<(u32, usize)>> {
    let maps = fs::read_to_string(format!("/proc/{}/numa_maps", store.id())).unwrap();
    let on_nodes = |line: &str| {
        let fields: BTreeMap<_, _> = line.split(' ').filter_map(|it| it.split_once('=')).collect();
        let page_kib: usize = fields.get("kernelpagesize_kB")?.parse().unwrap();
        let mebibytes = |(field, count): (&&str, &&str)| {
            let node = field.strip_prefix('N')?.parse().ok()?;
            Some((node, (count.parse::<usize>().unwrap() * page_kib).div_ceil(1024)))
        };
        Some(fields.iter().filter_map(mebibytes).collect::<Vec<_>>())
    };
    let mappings = maps.lines().filter(|line| line.contains(name)).filter_map(on_nodes);
    let mut found: Vec<_> = mappings.filter(|it| it.iter().any(|(_, mib)| *mib >= 2)).collect();
    found.sort();
    found
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn each_segments_pages_lie_on_its_node_and_none_on_the_node_without_cpus() {
    let cluster = Cluster::start_with(1, &[], PATIENT);
    let mut command = store(&cluster, "--memory 32MiB --numa");
    let split = start(with_policy(&mut command, MPOL_INTERLEAVE, 0b111));
    assert_eq!(pages(&split, "kvmesh-region"), [[(0, 16)], [(1, 16)]]);
    assert_eq!(cluster.status().stores[0].labels["kvmesh.numa-nodes"], "0,1");

    let client = cluster.client();
    let error = client.put("large", vec![0; 17 * MIB]).unwrap_err();
    assert!(error.kind() != ErrorKind::TimedOut && error.to_string().contains("--numa=false"));
    let _whole = start(&mut store(&cluster, "--memory 32MiB --numa=false"));
    client.put("large", vec![0; 17 * MIB]).unwrap();
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn a_store_keeps_to_the_nodes_that_it_is_confined_to() {
    let cluster = Cluster::start_with(1, &[], PATIENT);
    let confined = start(with_policy(&mut store(&cluster, "--memory 8MiB"), MPOL_BIND, 0b110));
    assert_eq!(pages(&confined, "kvmesh-region"), [[(1, 8)]]);
    let mut command = store(&cluster, "--memory 8MiB");
    let mut refused = Process::spawn(with_policy(&mut command, MPOL_BIND, 0b100));
    assert!(!refused.wait().success() && refused.log().contains("without CPUs"));
}

/// Makes `mbind` fail, as the default seccomp profile of a container does.
fn without_mbind(command: &mut Command) -> &mut Command {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, sock_filter, sock_fprog};
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_mbind as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    // SAFETY: the closure makes one system call, which reads only the program.
    unsafe {
        command.pre_exec(move || {
            let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
            let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
            match libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) {
                0 => Ok(()),
                _ => Err(Error::last_os_error()),
            }
        })
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn where_binding_is_refused_a_store_warns_unless_it_was_told_to_bind() {
    let (cluster, directory) = (Cluster::start_with(1, &[], PATIENT), TempDir::new().unwrap());
    let flags = format!("--memory 8MiB --memory-dir {}", directory.path().display());
    let mut refused = Process::spawn(without_mbind(store(&cluster, &flags).arg("--numa")));
    assert!(!refused.wait().success() && refused.log().contains("SYS_NICE"));
    // With one node to choose from, even a small store binds by default.
    let unbound = start(without_mbind(with_policy(&mut store(&cluster, &flags), MPOL_BIND, 0b10)));
    wait_until("a warning", || unbound.log().contains("SYS_NICE"));
    assert_eq!(cluster.status().stores[0].labels, BTreeMap::new());
    assert_eq!(pages(&unbound, "kvmesh-memory"), [[(1, 10)]]);
}

/// Fills most of a store that has `before`, kills it, and checks that one with `after` serves it
/// all. Returns where the first one's pages lay.
fn restart(directory: &Path, before: &str, after: &str) -> Vec<Vec<(u32, usize)>> {
    let cluster = Cluster::start_with(1, &[], PATIENT);
    let flags = |numa| format!("--memory 16MiB --memory-dir {} {numa}", directory.display());
    let (mut first, client) = (start(&mut store(&cluster, &flags(before))), cluster.client());
    let keys: Vec<_> = (0..12).map(|number| format!("k{number}")).collect();
    keys.iter().for_each(|key| _ = client.put(key, value(key, 0, MIB)).unwrap());
    let placed = pages(&first, "kvmesh-memory");
    first.kill();

    let second = start(&mut store(&cluster, &flags(after)));
    let client = cluster.client();
    keys.iter().for_each(|key| assert!(client.get(key).unwrap() == value(key, 0, MIB), "{key}"));
    if before != after {
        wait_until("a warning", || second.log().contains("stays on other NUMA nodes"));
    }
    placed
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn kept_memory_comes_back_whole_in_the_layout_that_it_had() {
    let directory = || TempDir::new_in("/dev/shm").unwrap();
    // Each file has 2 MiB beside its segment.
    assert_eq!(restart(directory().path(), "--numa", "--numa=false"), [[(0, 10)], [(1, 10)]]);
    assert_eq!(restart(directory().path(), "--numa=false", "--numa").len(), 1);
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn on_hugetlbfs_the_shares_follow_each_nodes_reserved_pages() {
    let reserve = |counts: [u32; 2]| {
        for (node, count) in counts.iter().enumerate() {
            let pool = format!("/sys/devices/system/node/node{node}/hugepages/hugepages-2048kB");
            fs::write(format!("{pool}/nr_hugepages"), count.to_string()).unwrap();
        }
    };
    let directory = TempDir::new().unwrap();
    reserve([3, 9]);
    run(Command::new("mount").args(["-t", "hugetlbfs", "none"]).arg(directory.path()));
    let placed = restart(directory.path(), "--numa", "--numa");
    run(Command::new("umount").arg("--lazy").arg(directory.path()));
    reserve([0, 0]);
    assert_eq!(placed, [[(0, 6)], [(1, 14)]]);
}
