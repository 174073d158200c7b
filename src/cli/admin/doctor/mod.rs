//! `kvmesh doctor`.

mod check;
mod host;
mod pair;
mod stores;

use anyhow::{Result, ensure};
use serde_json::json;

use self::check::{Check, Verdict};
use super::{links, status};
use crate::cli::support::connect::{ClientArgs, scratch_namespace};
use crate::cli::support::output::{Format, counted, progress};
use crate::{Client, ClientOptions};

#[derive(clap::Args)]
pub struct Args {
    /// Check this host alone, with no cluster
    #[arg(long)]
    host_only: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    client: ClientArgs,
    #[command(flatten)]
    pair: pair::Args,
}

pub fn run(args: Args) -> Result<()> {
    let options = args.client.options()?;
    let faults = match args.pair.run(&options, args.format)? {
        Some(faults) => faults,
        None => examine(&args, &options)?,
    };
    ensure!(faults == 0, "found {}", counted(faults, "fault"));
    Ok(())
}

/// Checks this host and its cluster, and returns the number of faults.
fn examine(args: &Args, options: &ClientOptions) -> Result<u64> {
    let (mut checks, has_gpu) = host::examine();
    if !args.host_only {
        let client = scratch_namespace(options, "kvmesh-doctor")
            .and_then(|namespace| Ok(Client::connect(options)?.with_namespace(&namespace)));
        let cluster =
            client.and_then(|it| examine_cluster(&it, &args.client.cluster.flag(), has_gpu));
        checks.extend(cluster.unwrap_or_else(|error| {
            let detail = format!("{error}; --host-only checks this host without one");
            vec![Check::new(Verdict::Fault, "cluster", detail)]
        }));
    }
    let faults = Check::faults(&checks);
    args.format.print(&json!({"faults": faults, "checks": checks}), || Check::text(&checks))?;
    Ok(faults)
}

fn examine_cluster(client: &Client, flag: &str, has_gpu: bool) -> crate::Result<Vec<Check>> {
    let cluster = client.admin().cluster_status()?;
    let findings = links::findings(&cluster);
    let status = &cluster.status;
    let mut checks = vec![match status::problems(&cluster).join(", ") {
        problems if problems.is_empty() => {
            let masters = counted(status.masters.len() as u64, "master");
            let stores = counted(status.stores.len() as u64, "store");
            Check::new(Verdict::Ok, "cluster", format!("healthy, with {masters} and {stores}"))
        }
        problems => {
            let advice = status::advice(&cluster, flag).join(" ");
            Check::new(Verdict::Fault, "cluster", format!("{problems}. {advice}"))
        }
    }];
    checks.extend(findings.iter().map(|finding| Check::new(Verdict::Note, "link", finding)));
    // One at a time, so that they do not slow each other.
    for store in progress("probing", status.stores.len() as u64).wrap_iter(status.stores.iter()) {
        checks.extend(stores::examine(client, store, has_gpu));
    }
    if checks.iter().all(|check| check.verdict != Verdict::Fault) {
        checks.push(match stores::round_trip(client, status) {
            Ok(detail) => Check::new(Verdict::Ok, "put and get", detail),
            Err(error) => Check::new(Verdict::Fault, "put and get", error),
        });
    }
    Ok(checks)
}
