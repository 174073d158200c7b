//! The benchmark's own memory, on the host or the GPU.

use std::ops::Range;

use anyhow::{Context, Result};

use crate::transfer::gpu::Buffer;
use crate::{Memory, Source, Target};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub struct Pages {
    /// The bytes themselves, or their copy on the host.
    pub host: Vec<u8>,
    pub gpu: Option<Buffer>,
}

impl Pages {
    pub fn host(bytes: usize) -> Result<Self> {
        let mut host = Vec::new();
        host.try_reserve_exact(bytes).context("too little memory; lower --working-set")?;
        host.resize(bytes, 0);
        Ok(Self { host, gpu: None })
    }

    pub fn gpu(bytes: usize) -> Result<Self> {
        Ok(Self { gpu: Some(Buffer::new(0, bytes as u64)?), ..Self::host(bytes)? })
    }

    /// Changes the bytes.
    pub fn write(&mut self, change: impl FnOnce(&mut [u8])) -> Result<()> {
        change(&mut self.host);
        Ok(self.gpu.iter().try_for_each(|buffer| buffer.upload(0, &self.host))?)
    }

    /// The bytes as they are now.
    pub fn read(&mut self) -> Result<&[u8]> {
        self.gpu.iter().try_for_each(|buffer| buffer.download(0, &mut self.host))?;
        Ok(&self.host)
    }

    /// Checks that each range lies within the pages, and returns their addresses and lengths.
    fn runs(&self, base: u64, ranges: &[Range<usize>]) -> (Vec<(u64, u64)>, Memory) {
        let (base, memory) =
            self.gpu.as_ref().map_or((base, Memory::Host), |gpu| (gpu.address(), Memory::Gpu));
        let run = |range: &Range<usize>| {
            assert!(range.end <= self.host.len());
            (base + range.start as u64, range.len() as u64)
        };
        (ranges.iter().map(run).collect(), memory)
    }

    /// One source for each `pieces` of `ranges`.
    #[allow(unsafe_code)]
    pub fn sources(&self, ranges: &[Range<usize>], pieces: usize) -> Vec<Source<'_>> {
        let (runs, memory) = self.runs(self.host.as_ptr() as u64, ranges);
        // SAFETY: the runs lie within the pages, which the sources borrow.
        let source = |runs: &[_]| unsafe { Source::from_raw(runs.iter().copied(), memory) };
        runs.chunks(pieces).map(source).collect()
    }

    /// One target for each `pieces` of `ranges`.
    #[allow(unsafe_code)]
    pub fn targets(&mut self, ranges: &[Range<usize>], pieces: usize) -> Vec<Target<'_>> {
        let base = self.host.as_mut_ptr() as u64;
        let (runs, memory) = self.runs(base, ranges);
        // SAFETY: the runs lie within the pages, which the targets borrow exclusively, and no shape
        // names a byte twice.
        let target = |runs: &[_]| unsafe { Target::from_raw(runs.iter().copied(), memory) };
        runs.chunks(pieces).map(target).collect()
    }
}
