//! `kvmesh node`.

use anyhow::{Result, bail};
use serde_json::json;

use super::drain::{Plan, wait_until_drained};
use crate::cli::support::connect::{ClusterArgs, quoted};
use crate::cli::support::output::{Format, counted};
use crate::cli::support::usage::usage;
use crate::{Address, AwayStoreStatus, ClusterStatus, StoreId, StoreStatus};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Move a store's replicas to the others, and wait until it is empty
    Drain {
        /// The store's host or address, as `kvmesh status` shows them
        store: String,
        /// Return as soon as the drain has begun
        #[arg(long)]
        no_wait: bool,
        /// Only say whether the other stores have room
        #[arg(long, conflicts_with = "no_wait")]
        dry_run: bool,
    },
    /// End a drain, so that the store takes writes again
    Undrain {
        /// The store's host or address, as `kvmesh status` shows them
        store: String,
    },
    /// Give a store up now, with whatever it still holds
    Remove {
        /// The store's host or address, as `kvmesh status` shows them
        store: String,
        /// Go ahead although it holds replicas
        #[arg(short, long)]
        yes: bool,
    },
}

/// A store that is present or away.
struct Node<'a> {
    id: StoreId,
    host: &'a str,
    address: &'a Address,
    replicas: u64,
    /// `None` while it is away.
    status: Option<&'a StoreStatus>,
}

pub fn run(args: Args) -> Result<()> {
    let client = args.cluster.connect()?;
    let cluster = client.admin().cluster_status()?;
    let (Action::Drain { store, .. } | Action::Undrain { store } | Action::Remove { store, .. }) =
        &args.action;
    let node = find(store, &cluster)?;
    let hosts = nodes(&cluster).map(|it| it.host);
    let (name, flag) = (shortest(node.host, node.address, hosts), args.cluster.flag());
    let replicas = counted(node.replicas, "replica");
    let mut report = json!({"host": node.host, "address": node.address});
    let (state, text) = match (args.action, node.status) {
        (Action::Remove { yes: false, .. }, status) if node.replicas > 0 => {
            let first = match status {
                Some(_) => format!("run `kvmesh node drain {name}{flag}` first"),
                None => "start it again".to_owned(),
            };
            return Err(usage(format!(
                "{name} holds {replicas}, and objects with no other copy would be lost; {first}, \
                 or pass --yes"
            )));
        }
        (Action::Remove { yes: false, .. }, None) => {
            return Err(usage(format!("{name} is away, and may still return; pass --yes")));
        }
        (Action::Remove { .. }, _) => {
            client.admin().remove_store(node.id)?;
            (json!("removed"), format!("{name} is removed, with {replicas}"))
        }
        (_, None) => bail!("{name} is away; start it again, or: kvmesh node remove {name}{flag}"),
        (Action::Undrain { .. }, _) => {
            client.admin().undrain_store(node.id)?;
            (json!("up"), format!("{name} takes writes again"))
        }
        (Action::Drain { no_wait, dry_run, .. }, Some(store)) => {
            let plan = Plan::new(store, &cluster.status.stores);
            report["shortfall_bytes"] = plan.shortfall.into();
            if dry_run {
                let fits = || format!("the other stores have room for {replicas}");
                (json!(store.state), plan.warning().unwrap_or_else(fits))
            } else {
                plan.announce(&format!("kvmesh node undrain {name}{flag}"));
                client.admin().drain_store(node.id)?;
                if no_wait {
                    let text = format!("{name} is draining; to follow it: kvmesh status{flag}");
                    (json!("draining"), text)
                } else {
                    let (before, timeout) = (cluster.status.clone(), args.cluster.timeout());
                    let dropped = wait_until_drained(&client, store, before, timeout)?;
                    report["dropped_objects"] = dropped.objects.into();
                    report["dropped_bytes"] = dropped.bytes.into();
                    let text = format!("{name} is drained of {replicas}, and can be stopped");
                    (json!("drained"), text + &dropped.clause())
                }
            }
        }
    };
    report["state"] = state;
    args.format.print(&report, || text)
}

/// The shortest word that picks `store` out of `all` in a command.
pub fn name(store: &StoreStatus, all: &[StoreStatus]) -> String {
    shortest(&store.host, &store.address, all.iter().map(|it| &*it.host))
}

/// The same for a store that is away.
pub fn away_name(store: &AwayStoreStatus, cluster: &ClusterStatus) -> String {
    shortest(&store.host, &store.address, nodes(cluster).map(|it| it.host))
}

fn shortest<'a>(host: &str, address: &Address, hosts: impl Iterator<Item = &'a str>) -> String {
    let alone = hosts.filter(|other| *other == host).count() == 1;
    let plain = !host.starts_with('-') && quoted(host) == host;
    if alone && plain { host.to_owned() } else { quoted(&address.to_string()) }
}

fn nodes(cluster: &ClusterStatus) -> impl Iterator<Item = Node<'_>> {
    let present = cluster.status.stores.iter().map(|it| {
        let StoreStatus { id, host, address, replicas, .. } = it;
        Node { id: *id, host, address, replicas: *replicas, status: Some(it) }
    });
    present.chain(cluster.away_stores.iter().map(|it| {
        let AwayStoreStatus { id, host, address, replicas, .. } = it;
        Node { id: *id, host, address, replicas: *replicas, status: None }
    }))
}

fn find<'a>(wanted: &str, cluster: &'a ClusterStatus) -> Result<Node<'a>> {
    let address = wanted.parse::<Address>().ok();
    // A store that was restarted on its port is there twice, until the old one is lost.
    let at_address = nodes(cluster).filter(|it| Some(it.address) == address.as_ref());
    let silence = |node: &Node| node.status.map_or(u64::MAX, |store| store.silent_ms);
    if let Some(node) = at_address.min_by_key(silence) {
        return Ok(node);
    }
    let mut on_host: Vec<_> = nodes(cluster).filter(|it| it.host == wanted).collect();
    // A host's name means its running store, if it has any.
    if on_host.iter().any(|it| it.status.is_some()) {
        on_host.retain(|it| it.status.is_some());
    }
    match on_host.len() {
        0 => bail!("no store has the host or address {wanted:?}; `kvmesh status` lists them"),
        1 => Ok(on_host.remove(0)),
        _ => {
            let addresses: Vec<_> = on_host.iter().map(|it| it.address.to_string()).collect();
            Err(usage(format!("{wanted:?} has several stores; name one: {}", addresses.join(", "))))
        }
    }
}
