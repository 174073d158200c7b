//! What the kernel says about RDMA on this host, without libibverbs.

use std::fs;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

pub(super) fn kernel_devices() -> Vec<String> {
    let entries = fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// `RLIMIT_MEMLOCK`, unless it is unlimited or `CAP_IPC_LOCK` lifts it.
pub(super) fn locked_memory_limit() -> Option<u64> {
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    getrlimit(Resource::Memlock).current.filter(|_| !held.contains(CapabilitySet::IPC_LOCK))
}
