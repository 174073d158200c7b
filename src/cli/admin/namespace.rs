//! `kvmesh namespace`.

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use crate::cli::support::connect::ClusterArgs;
use crate::cli::support::output::{Format, count, counted, percent, table};
use crate::cli::support::usage::usage;
use crate::{Client, NamespaceStatus, Size};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each namespace's usage, quota and hit rate (the default)
    #[command(visible_alias = "ls")]
    List,
    /// Limit a namespace; over its quota it evicts its own objects
    Quota {
        /// The namespace
        name: String,
        /// The limit, such as 100GiB, or none
        #[arg(value_name = "SIZE", value_parser = parse_quota)]
        quota: Quota,
    },
    /// Remove all objects of a namespace in one step
    Clear {
        /// The namespace
        name: String,
        /// Go ahead
        #[arg(short, long)]
        yes: bool,
    },
}

#[derive(Clone)]
struct Quota(Option<Size>);

fn parse_quota(text: &str) -> Result<Quota> {
    Ok(Quota((!text.eq_ignore_ascii_case("none")).then(|| text.parse()).transpose()?))
}

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    namespace: &'a NamespaceStatus,
    hit_rate: Option<f64>,
}

pub fn run(args: Args) -> Result<()> {
    let client = args.cluster.connect()?;
    match args.action.unwrap_or(Action::List) {
        Action::List => list(&client, args.format),
        Action::Quota { name, quota: Quota(quota) } => {
            let bytes = quota.map(|size| size.0);
            client.admin().set_quota(&name, bytes)?;
            args.format.print(&json!({"name": name, "quota_bytes": bytes}), || match quota {
                Some(size) => format!("namespace {name:?} may use {size}"),
                None => format!("namespace {name:?} has no quota"),
            })
        }
        Action::Clear { name, yes: false } => {
            let all = client.admin().namespaces()?;
            let objects = all.iter().find(|it| it.name == name).map_or(0, |it| it.objects);
            let objects = counted(objects, "object");
            Err(usage(format!("this removes {objects} from {name:?}; pass --yes to go ahead")))
        }
        Action::Clear { name, .. } => {
            let removed = client.with_namespace(&name).clear()?;
            let text = || format!("removed {} from {name:?}", counted(removed, "object"));
            args.format.print(&json!({"name": name, "removed": removed}), text)
        }
    }
}

fn list(client: &Client, format: Format) -> Result<()> {
    let namespaces = client.admin().namespaces()?;
    let rows = namespaces.iter().map(|namespace| {
        let asked = namespace.hits + namespace.misses;
        Row { namespace, hit_rate: (asked > 0).then(|| namespace.hits as f64 / asked as f64) }
    });
    format.print(&json!({"namespaces": rows.collect::<Vec<_>>()}), || {
        let rows = namespaces.iter().map(|namespace| {
            [
                namespace.name.clone(),
                count(namespace.objects),
                Size(namespace.used_bytes).to_string(),
                namespace.quota_bytes.map_or("none".into(), |bytes| Size(bytes).to_string()),
                percent(namespace.hits, namespace.hits + namespace.misses),
            ]
        });
        table(["NAMESPACE", ">OBJECTS", ">USED", ">QUOTA", ">HIT RATE"], rows)
    })
}
