//! `kvmesh watch`.

use std::time::Duration;

use anyhow::Result;
use kvmesh_protocol::limits::check_name;
use serde::Serialize;

use crate::cli::support::connect::ClusterArgs;
use crate::cli::support::output::{note, write};
use crate::cli::support::usage::usage;
use crate::{Change, ErrorKind, Event, Tier, WatchOptions};

#[derive(clap::Args)]
pub struct Args {
    /// Follow only this namespace [default: all]
    #[arg(short, long, env = "KVMESH_NAMESPACE", value_name = "NAME")]
    namespace: Option<String>,
    /// Follow only the stores of this host [default: all]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// List what is already stored too, and again after falling behind
    #[arg(long)]
    existing: bool,
    #[command(flatten)]
    cluster: ClusterArgs,
}

/// Every line has every field, so that a script can read any of them.
#[derive(Serialize)]
struct Line<'a> {
    event: &'static str,
    namespace: Option<&'a str>,
    key: Option<&'a str>,
    host: Option<&'a str>,
    tier: Option<Tier>,
    index: Option<u64>,
}

impl<'a> From<&'a Event> for Line<'a> {
    fn from(event: &'a Event) -> Self {
        let change = event.change();
        Self {
            event: event.name(),
            namespace: change.map(Change::namespace),
            key: change.map(Change::key),
            host: change.map(Change::host),
            tier: change.map(Change::tier),
            index: change.map(Change::index),
        }
    }
}

pub fn run(Args { namespace, host, existing, cluster }: Args) -> Result<()> {
    namespace.iter().try_for_each(|name| check_name("namespace", name)).map_err(usage)?;
    host.iter().try_for_each(|name| check_name("host", name)).map_err(usage)?;
    let mut options = WatchOptions::default();
    (options.host, options.existing, options.all_namespaces) =
        (host, existing, namespace.is_none());
    let client = cluster.connect()?.with_namespace(&namespace.unwrap_or_default());
    let mut watch = client.watch(&options)?;
    note!("watching; stop with Ctrl-C");
    loop {
        match watch.poll(Duration::MAX) {
            Ok(events) => print(&events)?,
            Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::TimedOut) => {
                tracing::warn!("{error}; still trying");
            }
            Err(error) => return Err(error.into()),
        }
    }
}

fn print(events: &[Event]) -> Result<()> {
    let mut lines = Vec::new();
    for event in events {
        serde_json::to_writer(&mut lines, &Line::from(event))?;
        lines.push(b'\n');
    }
    write(&lines)
}
