//! Errors for failed verbs calls. Each names a remedy, and falls back to the next transport.

use std::io;

use kvmesh_wire::Size;

use super::host::locked_memory_limit;
use crate::Error;

pub(super) const RAISE_LOCKED_MEMORY: &str = "raise it with `ulimit -l unlimited`, \
    LimitMEMLOCK=infinity in a systemd unit, `--ulimit memlock=-1` for a container, or the \
    capability IPC_LOCK for a pod";

/// A verb that failed on `device`.
pub(super) fn verb(device: &str, action: &str, error: &io::Error) -> Error {
    let remedy = match (error.raw_os_error(), locked_memory_limit()) {
        (Some(libc::ENOMEM), Some(limit)) => {
            format!("the locked-memory limit is {}; {RAISE_LOCKED_MEMORY}", Size(limit))
        }
        (Some(libc::EACCES | libc::EPERM | libc::ENOENT), _) => {
            "this user needs to read and write /dev/infiniband/uverbs* (for a container, pass \
             `--device /dev/infiniband`)"
                .to_owned()
        }
        (Some(libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH), _) => {
            "check that the two ports' addresses can ping each other".to_owned()
        }
        _ => "see `kvmesh doctor` and the kernel log".to_owned(),
    };
    Error::declined(format_args!("cannot {action} on {device}: {error}; {remedy}"))
}

/// `bytes` of host memory that could not be registered.
pub(super) fn host_registration(device: &str, bytes: u64, error: &io::Error) -> Error {
    let demand = Size(bytes);
    match (error.raw_os_error(), locked_memory_limit()) {
        // The kernel answers EPERM to a limit of zero.
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => Error::declined(format_args!(
            "{device} needs {demand} more of locked memory, and the limit is {} for all devices \
             together; {RAISE_LOCKED_MEMORY}",
            Size(limit)
        )),
        (Some(libc::EFAULT), _) => Error::declined(format_args!(
            "cannot register {demand} with {device}: only writable memory that is not backed by a \
             file on disk can be registered"
        )),
        _ => verb(device, &format!("register {demand}"), error),
    }
}
