//! The flags of `kvmesh bench`.

use std::path::PathBuf;

use clap::ValueEnum;

use crate::cli::support::connect::TrustArgs;
use crate::cli::support::output::Format;
use crate::{Addresses, Size, Transport, Transports};

/// The largest object of any shape.
pub const SMALLEST_WORKING_SET: u64 = 32 << 20;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Suite {
    /// Host memory to and from a store
    Host,
    /// Shuffled GPU pages to and from a store
    Gpu,
    /// Shuffled GPU pages to and from another process's GPU buffer
    Direct,
    /// Three masters with synced logs: put rate, failover time and idle cost
    Masters,
    /// Large objects to and from a store's disk; needs --disk-dir
    Disk,
}

#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: all that this machine can]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub(super) suite: Vec<Suite>,
    /// The bytes that each round moves each way; keep it well above the CPU's caches
    #[arg(long, value_name = "SIZE", default_value = "512MiB")]
    pub(super) working_set: Size,
    /// The timed rounds, after one to warm up. Figures are their medians
    #[arg(long, value_name = "N", default_value_t = 5)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub(super) rounds: u32,
    /// Measure only these transports
    #[arg(long, env = "KVMESH_TRANSPORT", value_name = "NAME")]
    pub(super) transport: Option<Transports>,
    /// Measure this cluster, evicting others' objects if need be [default: start a local one]
    #[arg(long, env = "KVMESH_MASTER", value_name = "ADDR")]
    pub(super) master: Option<Addresses>,
    /// A directory on the disk to measure; it needs room for three working sets
    #[arg(long, value_name = "DIR")]
    pub(super) disk_dir: Option<PathBuf>,
    #[command(flatten)]
    pub(super) trust: TrustArgs,
    #[command(flatten)]
    pub(super) format: Format,
    /// Be the far end of the direct suite
    #[arg(long, hide = true)]
    pub(super) receive: Option<Transport>,
}

impl Args {
    pub fn bytes(&self) -> usize {
        (self.working_set.0 - self.working_set.0 % SMALLEST_WORKING_SET) as usize
    }

    pub fn allows(&self, transport: Transport) -> bool {
        self.transport.is_none_or(|allowed| allowed.contains(transport))
    }
}
