//! `kvmesh bench`: puts and gets, beside the machine's own limits measured in the same run.

mod args;
mod direct;
mod disk;
mod limits;
mod masters;
mod pages;
mod report;
mod watchers;
mod workload;

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

pub use self::args::Args;
use self::args::{SMALLEST_WORKING_SET, Suite};
use self::pages::{KIB, MIB, Pages};
use self::report::{Report, Unit};
use self::workload::{Shape, Workload};
use crate::cli::support::children::ChildCluster;
use crate::cli::support::connect::scratch_namespace;
use crate::cli::support::output::progress;
use crate::cli::support::usage::usage;
use crate::transfer::gpu;
use crate::{Client, ClientOptions, Size, Transport};

const HOST_SHAPES: [Shape; 6] = [
    Shape::whole(64 * KIB, 128),
    Shape::whole(MIB, 32),
    Shape::whole(32 * MIB, 4),
    Shape::paged(32 * KIB, 64, 16),
    Shape::whole(4 * KIB, 128).at_most(16_384).measured_in(Unit::KeysPerSecond),
    Shape::whole(4 * KIB, 1).at_most(2000).measured_in(Unit::Microseconds),
];
const GPU_SHAPES: [Shape; 2] = [Shape::paged(32 * KIB, 32, 512), Shape::paged(256 * KIB, 32, 64)];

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
            options.tls = args.trust.tls()?;
            (options, None)
        }
        None => {
            let mut cluster = ChildCluster::start(1, &[])?;
            cluster.add_store(&["--memory", &(2 * args.bytes()).to_string()])?;
            (cluster.client_options(), Some(cluster))
        }
    };
    options.namespace = scratch_namespace(&options, &format!("bench-{:016x}", fastrand::u64(..)))?;
    options.timeout = Duration::from_secs(300);

    let tried: &[_] =
        if args.transport.is_some() { Transport::ALL } else { &[Transport::Shm, Transport::Tcp] };
    for &transport in tried.iter().filter(|transport| args.allows(**transport)) {
        options.transports = transport.into();
        let client = Client::connect(&options)?;
        // For example, `shm` cannot reach a remote cluster.
        if let Err(error) = workload.probe(&client) {
            anyhow::ensure!(args.transport.is_none(), "{transport}: {error}");
            report.skip(&transport.to_string(), error);
            continue;
        }
        let bar =
            progress(&transport.to_string(), u64::from(args.rounds + 1) * shapes.len() as u64);
        // Cases and limits take turns, so that noise affects all of them alike.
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
