//! The memory limit of the store's container. Past it the kernel kills, and nothing is logged.

use std::fs;
use std::path::Path;

use kvmesh_protocol::wire::Size;

use crate::StoreError;

/// What a store needs beside the memory that it lends: a fixed part for threads and buffers, and a
/// share for page tables.
const HEADROOM_BYTES: u64 = 64 << 20;
const HEADROOM_DIVISOR: u64 = 128;

const HUGETLBFS_MAGIC: u32 = 0x9584_58f6;

/// Refuses to lend `memory` bytes unless they fit the limit, with headroom.
pub(crate) fn check_fits(memory: u64, memory_dir: Option<&Path>) -> Result<(), StoreError> {
    // Reserved huge pages do not count against this limit.
    let mut folders = memory_dir.into_iter().flat_map(Path::ancestors);
    let file_system = folders.find_map(|folder| rustix::fs::statfs(folder).ok());
    if file_system.is_some_and(|it| it.f_type as u32 == HUGETLBFS_MAGIC) {
        return Ok(());
    }
    let headroom = HEADROOM_BYTES + memory / HEADROOM_DIVISOR;
    let needed = memory.saturating_add(headroom);
    let Some(limit) = limit().filter(|limit| *limit < needed) else { return Ok(()) };
    let fitting = limit.saturating_sub(HEADROOM_BYTES) / (HEADROOM_DIVISOR + 1) * HEADROOM_DIVISOR;
    let lower = match fitting >> 20 {
        0 => String::new(),
        mebibytes => format!(", or lower --memory to {mebibytes}MiB"),
    };
    Err(StoreError::new(format!(
        "the memory limit of this container (its cgroup) is {}, and a store needs {} of headroom \
         beside the {} that it lends; raise the limit to at least {}MiB{lower}",
        Size(limit),
        Size(headroom),
        Size(memory),
        needed.div_ceil(1 << 20)
    )))
}

/// The lowest limit of this process's cgroup and its ancestors, in either version of cgroups. In a
/// container the mount's root is the container's own group.
fn limit() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let limit_in = |controller: &str, file: &str| {
        let own = groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|it| it == controller).then_some(path)
        });
        let limits = Path::new(own.unwrap_or("/")).ancestors().filter_map(|group| {
            let path = format!("/sys/fs/cgroup/{controller}{}/{file}", group.display());
            fs::read_to_string(path).ok()?.trim().parse::<u64>().ok()
        });
        limits.min()
    };
    [limit_in("", "memory.max"), limit_in("memory", "memory.limit_in_bytes")]
        .into_iter()
        .flatten()
        .min()
}
