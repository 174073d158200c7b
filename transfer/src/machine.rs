//! What this machine has, and the raw copy speeds that benchmarks compare transfers with.

use std::iter::once;
use std::time::{Duration, Instant};

use crate::Result;
use crate::gpu::topology::{Topology, Visible};
use crate::gpu::{self, Buffer, PageLockedBuffer, device, vmm};
use crate::sys::memcpy::{self, Run};
use crate::sys::threads;

/// Copies `from` over the start of `to` with non-temporal stores, an equal share on every core.
///
/// # Panics
/// If `to` is shorter than `from`.
pub fn streaming_copy(from: &[u8], to: &mut [u8]) {
    let share = from.len().div_ceil(threads::cores()).max(1);
    std::thread::scope(|scope| {
        for (from, to) in from.chunks(share).zip(to[..from.len()].chunks_mut(share)) {
            let run = Run {
                from: from.as_ptr() as u64,
                to: to.as_mut_ptr() as u64,
                length: to.len() as u64,
            };
            // SAFETY: the run joins two slices of one length, which the scope keeps borrowed.
            scope.spawn(move || unsafe { memcpy::streaming(once(run)) });
        }
    });
}

/// The time that one contiguous copy between a GPU and page-locked host memory takes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PinnedCopy {
    /// From the host to the GPU.
    pub to_gpu: Duration,
    /// From the GPU to the host.
    pub from_gpu: Duration,
}

/// Times a copy of `bytes` each way, as the best of three.
pub fn pinned_copy(device: u32, bytes: u64) -> Result<PinnedCopy> {
    let (on_gpu, on_host) = (Buffer::new(device, bytes)?, PageLockedBuffer::new(device, bytes)?);
    let time = |from, to| {
        (0..3).try_fold(Duration::MAX, |best, _| {
            let start = Instant::now();
            // SAFETY: both ends were just allocated with this size.
            unsafe { gpu::copy(device, from, to, bytes).map(|()| best.min(start.elapsed())) }
        })
    };
    let from_gpu = time(on_gpu.address(), on_host.address())?;
    Ok(PinnedCopy { to_gpu: time(on_host.address(), on_gpu.address())?, from_gpu })
}

/// What one GPU can do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuReport {
    /// Its number in this process.
    pub index: u32,
    /// Its product name.
    pub name: String,
    /// The size of its memory.
    pub memory_bytes: u64,
    /// The other GPUs whose memory it can reach.
    pub peers: Vec<u32>,
    /// Whether it can share VMM memory within the host, as `mnnvl` does.
    pub vmm: bool,
    /// Whether it can create the fabric handles that `mnnvl` needs between hosts, or why not.
    pub fabric: Result<()>,
}

/// Examines every GPU, which creates a context on each. The error says why there are none.
pub fn gpu_report() -> Result<Vec<GpuReport>> {
    let count = gpu::devices()?;
    let report = |index| {
        let (name, memory_bytes) = device::model(index)?;
        let reaches =
            |other: &u32| *other != index && matches!(Visible.can_access(index, *other), Ok(true));
        let (peers, vmm) = ((0..count).filter(reaches).collect(), vmm::is_supported(index)?);
        Ok(GpuReport { index, name, memory_bytes, peers, vmm, fabric: vmm::probe_fabric(index) })
    };
    (0..count).map(report).collect()
}
