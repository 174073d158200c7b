//! The kernel's NUMA memory policies.

use std::ffi::{c_int, c_ulong};
use std::io;

use crate::{Error, Result};

/// The most nodes that a kernel can be built for.
pub(crate) const MAX_NODES: u32 = 1024;

const MPOL_BIND: c_ulong = 2;

type NodeMask = [c_ulong; (MAX_NODES / c_ulong::BITS) as usize];

/// The kernel takes one bit fewer than it is told.
const MASK_BITS: c_ulong = MAX_NODES as c_ulong + 1;

fn word_and_bit(node: u32) -> (usize, c_ulong) {
    ((node / c_ulong::BITS) as usize, 1 << (node % c_ulong::BITS))
}

/// Makes the pages of a mapping that do not exist yet come from `node`.
///
/// A mere preference would not do: on a node that is full of page cache, as after loading a model,
/// the kernel takes another node's free pages before it reclaims any.
pub(super) fn bind(start: usize, length: usize, node: u32) -> Result<()> {
    let (mut mask, (word, bit)) = (NodeMask::default(), word_and_bit(node));
    mask.iter_mut().skip(word).take(1).for_each(|word| *word = bit);
    let (mask, flags): (_, c_ulong) = (mask.as_ptr(), 0);
    // SAFETY: the call changes no byte, and reads only the mask, which has the bits stated.
    if unsafe { libc::syscall(libc::SYS_mbind, start, length, MPOL_BIND, mask, MASK_BITS, flags) }
        == 0
    {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    let remedy = match error.raw_os_error() {
        // The default seccomp profiles of container runtimes tie `mbind` to this capability.
        Some(libc::EPERM | libc::ENOSYS) => "a container needs the capability SYS_NICE for that",
        _ => "check that the node has memory, and is in this process's cpuset",
    };
    Err(Error::invalid(format_args!("cannot bind memory to NUMA node {node}: {error}; {remedy}")))
}

/// The nodes that this thread's policy names, as under `numactl --membind`. It is empty for the
/// default policy, and where the kernel does not say.
pub(crate) fn policy_nodes() -> Vec<u32> {
    let (mut mode, mut mask): (c_int, _) = (0, NodeMask::default());
    let (mode, words) = (&raw mut mode, mask.as_mut_ptr());
    // SAFETY: the call writes one int, and no more bits than the mask has.
    unsafe { libc::syscall(libc::SYS_get_mempolicy, mode, words, MASK_BITS, 0usize, 0usize) };
    let is_set = |(word, bit): (usize, c_ulong)| mask[word] & bit != 0;
    (0..MAX_NODES).filter(|&node| is_set(word_and_bit(node))).collect()
}
