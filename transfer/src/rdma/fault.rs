//! Failed verbs, in words that name the remedy. Each passes its job on to the next transport.

use std::io;

use kvmesh_wire::Size;

use super::report::locked_memory_limit;
use crate::Error;

pub(super) const RAISE_LOCKED_MEMORY: &str = "raise it with `ulimit -l unlimited`, \
    LimitMEMLOCK=infinity in a systemd unit, or `--ulimit memlock=-1` for a container";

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

/// `bytes` of host memory that could not be pinned.
pub(super) fn pinning(device: &str, bytes: u64, error: &io::Error) -> Error {
    let need = Size(bytes);
    match (error.raw_os_error(), locked_memory_limit()) {
        // The kernel answers EPERM to a limit of zero.
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => Error::declined(format_args!(
            "{device} needs {need} more of locked memory, and the limit is {} for all devices \
             together; {RAISE_LOCKED_MEMORY}",
            Size(limit)
        )),
        (Some(libc::EFAULT), _) => Error::declined(format_args!(
            "cannot register {need} with {device}: only writable memory that is not backed by a \
             file on disk can be pinned"
        )),
        _ => verb(device, &format!("register {need}"), error),
    }
}
