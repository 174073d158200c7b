//! `kvmesh node`.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::json;

use crate::cli::support::connect::{ClusterArgs, quoted};
use crate::cli::support::output::{Format, counted, progress};
use crate::cli::support::usage::usage;
use crate::{Address, Client, StoreState, StoreStatus};

const PROGRESS_CHECK: Duration = Duration::from_millis(100);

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

pub fn run(args: Args) -> Result<()> {
    let client = args.cluster.connect()?;
    let stores = client.admin().status()?.stores;
    let (Action::Drain { store, .. } | Action::Remove { store, .. }) = &args.action;
    let store = find(store, &stores)?;
    let (name, replicas) = (name(store, &stores), counted(store.replicas, "replica"));
    let flag = args.cluster.flag();
    let (state, text) = match args.action {
        Action::Drain { no_wait: true, .. } => {
            client.admin().drain_store(store.id)?;
            ("draining", format!("{name} is draining; to follow it: kvmesh status{flag}"))
        }
        Action::Drain { .. } => {
            client.admin().drain_store(store.id)?;
            wait_until_drained(&client, store, args.cluster.timeout())?;
            ("drained", format!("{name} is drained of {replicas}, and can be stopped"))
        }
        Action::Remove { yes: false, .. } if store.replicas > 0 => {
            return Err(usage(format!(
                "{name} holds {replicas}, and objects with no other copy would be lost; run \
                 `kvmesh node drain {name}{flag}` first, or pass --yes"
            )));
        }
        Action::Remove { .. } => {
            client.admin().remove_store(store.id)?;
            ("removed", format!("{name} is removed, with {replicas}"))
        }
    };
    let report = json!({"host": store.host, "address": store.address, "state": state});
    args.format.print(&report, || text)
}

/// The shortest word that picks `store` out of `all` in a command.
pub fn name(store: &StoreStatus, all: &[StoreStatus]) -> String {
    let alone = all.iter().filter(|other| other.host == store.host).count() == 1;
    let plain = !store.host.starts_with('-') && quoted(&store.host) == store.host;
    if alone && plain { store.host.clone() } else { quoted(&store.address.to_string()) }
}

fn find<'a>(wanted: &str, all: &'a [StoreStatus]) -> Result<&'a StoreStatus> {
    let address = wanted.parse::<Address>().ok();
    // A store that was restarted on its port is there twice, until the old one is lost.
    let at_address = all.iter().filter(|store| Some(&store.address) == address.as_ref());
    if let Some(store) = at_address.min_by_key(|store| store.silent_ms) {
        return Ok(store);
    }
    match all.iter().filter(|store| store.host == wanted).collect::<Vec<_>>()[..] {
        [] => bail!("no store has the host or address {wanted:?}; `kvmesh status` lists them"),
        [store] => Ok(store),
        ref several => {
            let addresses: Vec<_> = several.iter().map(|store| store.address.to_string()).collect();
            Err(usage(format!("{wanted:?} has several stores; name one: {}", addresses.join(", "))))
        }
    }
}

/// Waits for as long as replicas keep leaving, and for `timeout` more.
fn wait_until_drained(client: &Client, store: &StoreStatus, timeout: Duration) -> Result<()> {
    let bar = progress("draining", store.replicas);
    let (mut fewest, mut moved_at) = (store.replicas, Instant::now());
    loop {
        let stores = client.admin().status()?.stores;
        let Some(now) = stores.iter().find(|now| now.id == store.id) else {
            bail!("the store left with {} still to move", counted(fewest, "replica"));
        };
        if now.state == StoreState::Drained {
            return Ok(());
        }
        if now.replicas < fewest {
            (fewest, moved_at) = (now.replicas, Instant::now());
            bar.set_position(store.replicas - fewest);
        }
        ensure!(
            moved_at.elapsed() < timeout,
            "the drain has stalled with {} left, and goes on once other stores can take them; add \
             a store, or give them up with `kvmesh node remove --yes`",
            counted(now.replicas, "replica")
        );
        thread::sleep(PROGRESS_CHECK);
    }
}
