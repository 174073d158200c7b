//! `kvmesh bench`: puts and gets, beside the machine's own limits measured in the same run.

mod direct;
mod disk;
mod limits;
mod masters;
mod pages;
mod report;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

use self::pages::Pages;
use self::report::{Report, Unit};
use self::workload::{Shape, Workload};
use super::children::ChildCluster;
use super::connect::TrustArgs;
use super::output::{Format, progress};
use super::usage;
use crate::transfer::gpu;
use crate::{Addresses, Client, ClientOptions, Size, Transport, Transports};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

const HOST_SHAPES: [Shape; 6] = [
    Shape::whole(64 * KIB, 128),
    Shape::whole(MIB, 32),
    Shape::whole(32 * MIB, 4),
    Shape::paged(32 * KIB, 64, 16),
    Shape::whole(4 * KIB, 128).at_most(16_384).measured_in(Unit::KeysPerSecond),
    Shape::whole(4 * KIB, 1).at_most(2000).measured_in(Unit::Microseconds),
];
const GPU_SHAPES: [Shape; 2] = [Shape::paged(32 * KIB, 32, 512), Shape::paged(256 * KIB, 32, 64)];

/// The largest object of any shape.
const SMALLEST_WORKING_SET: u64 = 32 << 20;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Suite {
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
    suite: Vec<Suite>,
    /// The bytes that each round moves each way; keep it well above the CPU's caches
    #[arg(long, value_name = "SIZE", default_value = "512MiB")]
    working_set: Size,
    /// The timed rounds, after one to warm up. Figures are their medians
    #[arg(long, value_name = "N", default_value_t = 5)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// Measure only these transports
    #[arg(long, env = "KVMESH_TRANSPORT", value_name = "NAME")]
    transport: Option<Transports>,
    /// Measure this cluster, evicting others' objects if need be [default: start a local one]
    #[arg(long, env = "KVMESH_MASTER", value_name = "ADDR")]
    master: Option<Addresses>,
    /// A directory on the disk to measure; it needs room for three working sets
    #[arg(long, value_name = "DIR")]
    disk_dir: Option<PathBuf>,
    #[command(flatten)]
    trust: TrustArgs,
    #[command(flatten)]
    format: Format,
    /// Be the far end of the direct suite
    #[arg(long, hide = true)]
    receive: Option<Transport>,
}

impl Args {
    fn bytes(&self) -> usize {
        (self.working_set.0 - self.working_set.0 % SMALLEST_WORKING_SET) as usize
    }

    fn allows(&self, transport: Transport) -> bool {
        self.transport.is_none_or(|allowed| allowed.contains(transport))
    }
}

pub fn run(args: Args) -> Result<()> {
    if args.working_set.0 < SMALLEST_WORKING_SET {
        return Err(usage(format!("--working-set must be {} or more", Size(SMALLEST_WORKING_SET))));
    }
    if let Some(transport) = args.receive {
        return direct::receive(transport, args.bytes());
    }
    let mut report = Report::new(args.bytes() as u64, args.rounds);
    for &suite in Suite::value_variants() {
        let obstacle = match suite {
            Suite::Gpu | Suite::Direct => gpu::devices().err().map(|error| error.to_string()),
            Suite::Masters => args.master.as_ref().map(|_| "it runs only without --master".into()),
            Suite::Disk => args.disk_dir.is_none().then(|| "it needs --disk-dir DIR".into()),
            Suite::Host => None,
        };
        let name = suite.to_possible_value().expect("none is hidden").get_name().to_owned();
        match obstacle {
            _ if !args.suite.is_empty() && !args.suite.contains(&suite) => {}
            Some(why) if args.suite.is_empty() => report.skip(&name, why),
            Some(why) => anyhow::bail!("cannot run the {name} suite: {why}"),
            None => match suite {
                Suite::Host => through_a_store(&args, Pages::host, &HOST_SHAPES, &mut report)?,
                Suite::Gpu => through_a_store(&args, Pages::gpu, &GPU_SHAPES, &mut report)?,
                Suite::Direct => direct::measure(&args, &mut report)?,
                Suite::Disk => disk::measure(&args, &mut report)?,
                Suite::Masters => masters::measure(args.rounds, &mut report)?,
            },
        }
    }
    let summary = report.summary();
    args.format.print(&summary, || summary.text())
}

fn through_a_store(
    args: &Args,
    allocate: fn(usize) -> Result<Pages>,
    shapes: &[Shape],
    report: &mut Report,
) -> Result<()> {
    let mut workload = Workload::new(allocate(args.bytes())?, allocate(args.bytes())?);
    let (mut options, _cluster) = match &args.master {
        Some(masters) => {
            let mut options = ClientOptions::default();
            (options.masters, options.trust) = (masters.clone(), args.trust.read()?);
            (options, None)
        }
        None => {
            let mut cluster = ChildCluster::start(1, &[])?;
            cluster.add_store(&["--memory", &(2 * args.bytes()).to_string()])?;
            (cluster.client_options(), Some(cluster))
        }
    };
    options.namespace = format!("bench-{:016x}", fastrand::u64(..));
    options.timeout = Duration::from_secs(300);

    let tried: &[_] =
        if args.transport.is_some() { Transport::ALL } else { &[Transport::Shm, Transport::Tcp] };
    for &transport in tried.iter().filter(|transport| args.allows(**transport)) {
        options.transports = transport.into();
        let client = Client::connect(&options)?;
        // A remote cluster has no `shm`, for one.
        if let Err(error) = workload.probe(&client) {
            anyhow::ensure!(args.transport.is_none(), "{transport}: {error}");
            report.skip(&transport.to_string(), error);
            continue;
        }
        let bar =
            progress(&transport.to_string(), u64::from(args.rounds + 1) * shapes.len() as u64);
        // Cases and limits take turns, so that a noisy spell falls on all of them alike.
        for round in 0..=args.rounds {
            let limit = limits::measure(transport, &mut workload)?;
            for shape in shapes {
                let [put, get] = workload.round(&client, shape)?;
                if round > 0 {
                    let case = workload.describe(shape);
                    report.add(&case, Some(transport), shape.unit, [put, get], limit);
                }
                bar.inc(1);
            }
        }
    }
    Ok(())
}
