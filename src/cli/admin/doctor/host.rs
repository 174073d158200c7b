//! What this host offers the fast transports.

use std::path::Path;
use std::{env, fs};

use super::check::{Check, Verdict};
use crate::Size;
use crate::transfer::machine::{GpuReport, gpu_report};
use crate::transfer::rdma;

const SHARED_HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";

/// The findings, and whether there is a GPU to use.
pub fn examine() -> (Vec<Check>, bool) {
    let gpus = gpu_report();
    let mut checks = match &gpus {
        Ok(gpus) => gpus.iter().flat_map(|gpu| examine_gpu(gpu, gpus.len())).collect(),
        Err(why) => {
            let hidden = env::var_os("CUDA_VISIBLE_DEVICES").is_some();
            let broken = Path::new("/dev/nvidiactl").exists() && !hidden;
            vec![Check::new(if broken { Verdict::Fault } else { Verdict::Absent }, "CUDA", why)]
        }
    };
    checks.extend(examine_rdma(&rdma::report()));
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    checks.push(huge_pages(&fs::read_to_string(SHARED_HUGE_PAGES).unwrap_or_default(), &release));
    (checks, gpus.is_ok())
}

fn examine_gpu(gpu: &GpuReport, count: usize) -> [Check; 3] {
    let subject = |what: &str| format!("GPU {} {what}", gpu.index);
    let model = format!("{}, {}", gpu.name, Size(gpu.memory_bytes));
    let (peers, reached) = match gpu.peers.len() {
        _ if count == 1 => (Verdict::Absent, "there is no other GPU".to_owned()),
        reached if reached + 1 == count => (Verdict::Ok, "reaches all other GPUs".to_owned()),
        _ => {
            (Verdict::Note, format!("reaches only GPUs {:?}; see `nvidia-smi topo -m`", gpu.peers))
        }
    };
    let (fabric, handles) = match (&gpu.fabric, gpu.vmm) {
        (Ok(()), _) => (Verdict::Ok, "mnnvl works between hosts".to_owned()),
        (Err(why), true) => (Verdict::Absent, format!("mnnvl works only within this host: {why}")),
        (Err(why), false) => (Verdict::Absent, format!("mnnvl does not work: {why}")),
    };
    [
        Check::new(Verdict::Ok, subject("CUDA"), model),
        Check::new(peers, subject("peer access"), reached),
        Check::new(fabric, subject("fabric handles"), handles),
    ]
}

fn examine_rdma(report: &rdma::Report) -> Vec<Check> {
    let mut checks = Vec::new();
    if report.devices.is_empty() {
        checks.push(Check::new(
            Verdict::Absent,
            "RDMA",
            "no devices, so tcp is used between hosts",
        ));
    }
    for port in &report.ports {
        let usable = port.active && port.chosen_gid.is_some();
        let state = if port.active { "up" } else { "down" };
        let detail = format!("{}, {state}, MTU {}; {}", port.link_layer, port.mtu, port.reason);
        let subject = format!("RDMA {} port {}", port.device, port.port);
        checks.push(Check::new(if usable { Verdict::Ok } else { Verdict::Note }, subject, detail));
    }
    checks.extend(report.faults.iter().map(|fault| Check::new(Verdict::Fault, "RDMA", fault)));
    let (verdict, limit) = match report.locked_memory_limit.map(Size) {
        None => (Verdict::Ok, "unlimited".to_owned()),
        Some(limit) if report.devices.is_empty() => {
            (Verdict::Ok, format!("{limit}; only RDMA needs more"))
        }
        Some(limit) => {
            (Verdict::Note, format!("{limit}; RDMA pins all that is lent: ulimit -l unlimited"))
        }
    };
    checks.push(Check::new(verdict, "locked memory", limit));
    checks
}

/// `modes` is the kernel's list, with the chosen one in brackets.
fn huge_pages(modes: &str, release: &str) -> Check {
    let version: Vec<u32> = release.split('.').map_while(|part| part.parse().ok()).collect();
    let collapses = version[..] >= [6, 1][..];
    let (verdict, detail) = match modes.split(['[', ']']).nth(1) {
        None => (Verdict::Absent, "this kernel has none for shared memory".to_owned()),
        Some(mode) if mode == "deny" || mode == "never" && !collapses => {
            (Verdict::Note, format!("off, which slows shm: echo advise > {SHARED_HUGE_PAGES}"))
        }
        Some(_) => (Verdict::Ok, "stores can ask for them".to_owned()),
    };
    Check::new(verdict, "huge pages", detail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn huge_pages_need_a_setting_only_where_the_kernel_cannot_be_asked() {
        for (modes, release, verdict) in [
            ("always advise [never] deny", "6.1.0-18-amd64", Verdict::Ok),
            ("always advise [never] deny", "5.15.0-91-generic", Verdict::Note),
            ("always [advise] never deny", "5.15.0-91-generic", Verdict::Ok),
            ("always advise never [deny]", "6.8.0", Verdict::Note),
            ("", "6.8.0", Verdict::Absent),
        ] {
            assert_eq!(huge_pages(modes, release).verdict, verdict, "{modes} on {release}");
        }
    }
}
