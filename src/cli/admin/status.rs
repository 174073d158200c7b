//! `kvmesh status`.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::json;

use super::{links, node};
use crate::cli::support::connect::ClusterArgs;
use crate::cli::support::output::{Format, count, counted, printable, seconds, table, word};
use crate::{ClusterStatus, ErrorKind, MasterRole, Size, Status, StoreState, StoreStatus, Tier};

/// More would not fit one screen. The troubled stores come first, so they always show.
const MAX_STORES_SHOWN: usize = 24;

#[derive(clap::Args)]
pub struct Args {
    /// Exit with status 1 unless the cluster is healthy
    #[arg(long)]
    check: bool,
    /// Show every store, however many there are
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    cluster: &'a ClusterStatus,
    problems: Vec<String>,
    advice: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    let cluster = args.cluster.connect().and_then(|client| Ok(client.admin().cluster_status()?));
    let cluster = cluster.inspect_err(|error| {
        if error.downcast_ref::<crate::Error>().is_some_and(|e| e.kind() == ErrorKind::Unavailable)
        {
            let report = json!({"healthy": false, "objects": null, "masters": [], "stores": [],
                                "problems": [error.to_string()]});
            let _ = args.format.print(&report, String::new);
        }
    })?;
    let status = &cluster.status;
    let advice = [advice(&cluster, &args.cluster.flag()), links::findings(&cluster)].concat();
    let report = Report { cluster: &cluster, problems: problems(&cluster), advice };
    let shown = if args.all { usize::MAX } else { MAX_STORES_SHOWN };
    args.format.print(&report, || {
        let summary = format!("{}, cluster version {}", summary(&cluster), cluster.cluster_version);
        let parts = [summary, masters(status), stores(status, shown)];
        let parts = parts.into_iter().chain([report.advice.join("\n")]);
        parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
    })?;
    ensure!(status.healthy || !args.check, "the cluster is not healthy");
    Ok(())
}

/// What makes the cluster unhealthy.
pub fn problems(cluster: &ClusterStatus) -> Vec<String> {
    let (status, away) = (&cluster.status, cluster.away_stores.len());
    let (masters, stores) = (&status.masters, &status.stores);
    let silent = masters.iter().filter(|master| master.role == MasterRole::Unreachable).count();
    let suspect = stores.iter().filter(|store| store.state == StoreState::Suspect).count();
    let failing = cluster.failing_disks.len() as u64;
    let all_stores = counted((stores.len() + away) as u64, "store");
    let is_leaving =
        |it: &StoreStatus| matches!(it.state, StoreState::Draining | StoreState::Drained);
    let problems = [
        (
            silent > 0,
            format!("{silent} of {} unreachable", counted(masters.len() as u64, "master")),
        ),
        (suspect > 0, format!("{suspect} of {all_stores} suspect")),
        (away > 0, format!("{away} of {all_stores} away")),
        (!stores.is_empty() && stores.iter().all(is_leaving), "no store takes writes".to_owned()),
        (stores.is_empty() && away == 0, "no store has joined".to_owned()),
        (failing > 0, format!("{} failing", counted(failing, "disk"))),
    ];
    problems.into_iter().filter_map(|(present, problem)| present.then_some(problem)).collect()
}

/// What to do next. `flag` points a command at this cluster.
pub fn advice(cluster: &ClusterStatus, flag: &str) -> Vec<String> {
    let status = &cluster.status;
    let mut advice = Vec::new();
    for master in status.masters.iter().filter(|master| master.role == MasterRole::Unreachable) {
        advice.push(format!(
            "Start master {id} at {} again. If it is gone for good: kvmesh member remove {id} \
             --yes{flag}",
            master.address,
            id = master.id
        ));
    }
    for store in cluster.away_stores.iter().take(MAX_STORES_SHOWN) {
        advice.push(format!(
            "{name} has been away for {}; start it again. If it is gone for good: kvmesh node \
             remove {name} --yes{flag}",
            seconds(Duration::from_millis(store.away_ms)),
            name = node::away_name(store, cluster)
        ));
    }
    let takes_writes = status.stores.iter().any(|store| store.state == StoreState::Up);
    for store in &status.stores {
        let name = node::name(store, &status.stores);
        match store.state {
            StoreState::Suspect => advice
                .push(format!("If {name} is gone for good: kvmesh node remove {name} --yes{flag}")),
            StoreState::Draining | StoreState::Drained if !takes_writes => {
                advice.push(format!("To use {name} again: kvmesh node undrain {name}{flag}"));
            }
            StoreState::Drained => {
                advice
                    .push(format!("{name} is empty; stop it, or: kvmesh node remove {name}{flag}"));
            }
            StoreState::Up | StoreState::Draining => {}
        }
    }
    if !takes_writes {
        advice.push(format!("To add a store: kvmesh store --memory 4GiB{flag}"));
    }
    for disk in cluster.failing_disks.iter().take(MAX_STORES_SHOWN) {
        let store = status.stores.iter().find(|store| store.id == disk.store);
        let name = store.map_or(String::new(), |store| node::name(store, &status.stores));
        advice.push(printable(&format!(
            "The disk at {} on {name} fails to write: {}. It is used again once that is mended.",
            disk.path, disk.cause
        )));
    }
    if status.under_replicated > 0 {
        advice.push(format!(
            "Short of replicas: {}. Repair goes on by itself while there are stores enough.",
            counted(status.under_replicated, "object")
        ));
    }
    advice
}

/// The verdict, and what the cluster holds.
pub fn summary(cluster: &ClusterStatus) -> String {
    let status = &cluster.status;
    let verdict = match problems(cluster).join(", ") {
        problems if problems.is_empty() => "cluster healthy".to_owned(),
        problems => format!("cluster degraded: {problems}"),
    };
    let total = |bytes: fn(&StoreStatus) -> u64| status.stores.iter().map(bytes).sum::<u64>();
    let mut holdings = format!(
        "{}, memory {}",
        counted(status.objects, "object"),
        fullness(total(|store| store.used_bytes), total(|store| store.capacity_bytes))
    );
    if let bytes @ 1.. = total(|store| store.quarantined_bytes) {
        holdings += &format!(", {} quarantined", Size(bytes));
    }
    if !status.durable {
        holdings += ", log in memory only";
    }
    format!("{verdict}\n{holdings}")
}

pub fn masters(status: &Status) -> String {
    let rows = status.masters.iter().map(|master| {
        let term = (master.role != MasterRole::Unreachable).then(|| count(status.term));
        [
            master.id.to_string(),
            master.address.to_string(),
            word(master.role),
            term.unwrap_or("-".into()),
            count(master.log_index),
        ]
    });
    table(["MASTER", "ADDRESS", "ROLE", ">TERM", ">LOG"], rows)
}

/// At most `most` stores, the troubled ones first.
pub fn stores(status: &Status, most: usize) -> String {
    if status.stores.is_empty() {
        return String::new();
    }
    let mut stores: Vec<_> = status.stores.iter().collect();
    stores.sort_by_key(|store| (store.state == StoreState::Up, &store.host, &store.address));
    let rows = stores.iter().take(most).map(|store| {
        let mut memory = fullness(store.used_bytes, store.capacity_bytes);
        let disks = || store.tiers.iter().filter(|usage| usage.tier == Tier::Disk);
        if let capacity @ 1.. = disks().map(|disk| disk.capacity_bytes).sum() {
            let used = disks().map(|disk| disk.used_bytes).sum();
            memory += &format!(", disk {}", fullness(used, capacity));
        }
        let seen = match Duration::from_millis(store.silent_ms) {
            silent if silent.as_secs() == 0 => "now".to_owned(),
            silent => format!("{} ago", seconds(silent)),
        };
        let (host, address) = (store.host.clone(), store.address.to_string());
        [host, address, word(store.state), memory, count(store.replicas), seen]
    });
    let table = table(["STORE", "ADDRESS", "STATE", "MEMORY", ">REPLICAS", "SEEN"], rows);
    match stores.len().saturating_sub(most) {
        0 => table,
        rest => format!("{table}\nand {rest} more: kvmesh status --all"),
    }
}

/// `41.2/64.0 GiB (64%)`.
fn fullness(used: u64, capacity: u64) -> String {
    let power = (capacity.max(1).ilog2() / 10).clamp(1, 4);
    let unit = ["KiB", "MiB", "GiB", "TiB"][power as usize - 1];
    let scaled = |bytes: u64| bytes as f64 / (1u64 << (10 * power)) as f64;
    let share = 100.0 * used as f64 / capacity.max(1) as f64;
    format!("{:.1}/{:.1} {unit} ({share:.0}%)", scaled(used), scaled(capacity))
}
