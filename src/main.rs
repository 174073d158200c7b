//! The `kvmesh` command.

use std::env;
use std::process::ExitCode;

use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

/// Makes `CAP_IPC_LOCK` effective if it is permitted, so that RDMA can pin memory in a container that
/// is not root. The image's binary cannot be marked to start with it effective: the kernel would then
/// refuse to run it where the capability is dropped. Threads inherit it, so this precedes them all.
fn raise_ipc_lock() -> rustix::io::Result<()> {
    let mut sets = capabilities(None)?;
    let missing = (sets.permitted - sets.effective) & CapabilitySet::IPC_LOCK;
    sets.effective |= missing;
    if missing.is_empty() { Ok(()) } else { set_capabilities(None, sets) }
}

fn main() -> ExitCode {
    // Without it, RDMA's errors and `kvmesh doctor` name the limit on locked memory.
    let _ = raise_ipc_lock();
    let mut args = env::args_os();
    let called_as = args.next().unwrap_or_default();
    let program = env::current_exe().map_or(called_as, Into::into);
    kvmesh::cli::run(vec![program], args).into()
}
