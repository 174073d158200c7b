//! `kvmesh master`.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use kvmesh_master::{EvictionPolicy, Master, MasterConfig};
use kvmesh_protocol::Member;
use kvmesh_wire::parse_switch;

use super::http::GuardArgs;
use crate::cli::support::connect::TrustArgs;
use crate::cli::support::output::say;
use crate::cli::support::settings::{positive_duration, split_pair};
use crate::cli::support::signals::Stop;
use crate::cli::support::usage::usage;
use crate::{Address, DEFAULT_MASTER, MasterId, Size, Transport};

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen [default: its own address in --peers, or 127.0.0.1:7460]
    #[arg(long, env = "KVMESH_LISTEN", value_name = "ADDR")]
    listen: Option<Address>,
    /// Its own address in --peers, in place of --id; a new cluster then waits for all its peers
    #[arg(long, env = "KVMESH_ADVERTISE", value_name = "ADDR")]
    advertise: Option<Address>,
    /// Its id in --peers
    #[arg(long, env = "KVMESH_ID", value_name = "N")]
    id: Option<MasterId>,
    /// The masters of the group, this one included: 1=ADDR,2=ADDR,3=ADDR
    #[arg(long, env = "KVMESH_PEERS", value_name = "N=ADDR", value_parser = parse_member)]
    #[arg(value_delimiter = ',')]
    peers: Vec<Member>,
    /// Start empty, and wait for `kvmesh member add` to add it to a running group
    #[arg(long, env = "KVMESH_JOIN", value_name = "BOOL", value_parser = parse_switch)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    join: Option<bool>,
    /// After losing its data, take a new id and replace itself in the group [default: true]
    #[arg(long, env = "KVMESH_REJOIN", value_name = "BOOL", value_parser = parse_switch)]
    rejoin: Option<bool>,
    #[command(flatten)]
    catalog: CatalogArgs,
    #[command(flatten)]
    trust: TrustArgs,
}

/// What `master` and `up` have in common.
#[derive(clap::Args)]
pub struct CatalogArgs {
    /// Where to keep the log; without one, a lone master keeps it in memory
    #[arg(long, env = "KVMESH_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Serve the status page, /metrics, /healthz and /readyz here
    #[arg(long, env = "KVMESH_HTTP", value_name = "ADDR")]
    http: Option<Address>,
    #[command(flatten)]
    guard: GuardArgs,
    /// Let no store offer these transports, such as rdma,mnnvl, which TLS does not encrypt
    #[arg(long, env = "KVMESH_FORBID_TRANSPORT", value_name = "NAME", value_delimiter = ',')]
    forbid_transport: Vec<Transport>,
    /// Keep the cluster version at or below this, so that an older release can be put back
    #[arg(long, env = "KVMESH_MAX_CLUSTER_VERSION", value_name = "N")]
    max_cluster_version: Option<NonZeroU16>,
    /// How long a store may be silent before it gets no new writes [default: 1s]
    #[arg(long, env = "KVMESH_SUSPECT_AFTER", value_name = "TIME")]
    #[arg(value_parser = positive_duration, help_heading = "Tuning")]
    suspect_after: Option<Duration>,
    /// How long a store may be silent before it counts as away, and repair begins [default: 10s]
    #[arg(long, env = "KVMESH_LOST_AFTER", value_name = "TIME")]
    #[arg(value_parser = positive_duration, help_heading = "Tuning")]
    lost_after: Option<Duration>,
    /// How long a writer may be silent before its puts are given up [default: 5s]
    #[arg(long, env = "KVMESH_WRITER_TIMEOUT", value_name = "TIME")]
    #[arg(value_parser = positive_duration, help_heading = "Tuning")]
    writer_timeout: Option<Duration>,
    /// How much log to write before a snapshot replaces it [default: 64MiB]
    #[arg(long, env = "KVMESH_SNAPSHOT_EVERY", value_name = "SIZE", help_heading = "Tuning")]
    snapshot_every: Option<Size>,
    /// The memory for recent events, which lets watchers catch up [default: 32MiB]
    #[arg(long, env = "KVMESH_EVENT_BACKLOG", value_name = "SIZE", help_heading = "Tuning")]
    event_backlog: Option<Size>,
    /// Which objects leave first
    #[arg(long, env = "KVMESH_EVICTION", value_name = "POLICY", default_value = "default")]
    #[arg(ignore_case = true, help_heading = "Tuning")]
    eviction: Eviction,
    /// The bytes per second that repair and drain may copy in the whole cluster [default: 512MiB]
    #[arg(long, env = "KVMESH_REPAIR_RATE", value_name = "SIZE", help_heading = "Tuning")]
    repair_rate: Option<Size>,
    /// The share of the pool, from 0 to 1, that lookups may hold [default: 0.5]
    #[arg(long, env = "KVMESH_HOLD_SHARE", value_name = "SHARE")]
    #[arg(value_parser = parse_share, help_heading = "Tuning")]
    hold_share: Option<f64>,
    /// How long to remember what is on the disk of a store that is away [default: 24h]
    #[arg(long, env = "KVMESH_KEEP_DISK_FOR", value_name = "TIME")]
    #[arg(value_parser = positive_duration, help_heading = "Tuning")]
    keep_disk_for: Option<Duration>,
    /// How long to remember what is in the memory of a store that is away [default: 1h]
    #[arg(long, env = "KVMESH_KEEP_MEMORY_FOR", value_name = "TIME")]
    #[arg(value_parser = positive_duration, help_heading = "Tuning")]
    keep_memory_for: Option<Duration>,
    /// Answer lookups and commits before updating holds and the eviction order [default: true]
    #[arg(long, env = "KVMESH_DEFER_BOOKKEEPING", value_name = "BOOL", value_parser = parse_switch)]
    #[arg(help_heading = "Tuning")]
    defer_bookkeeping: Option<bool>,
    /// Busy-poll for 0.25 ms after a reply when the next request is expected at once [default: true]
    #[arg(long, env = "KVMESH_BUSY_POLL", value_name = "BOOL")]
    #[arg(value_parser = parse_switch, help_heading = "Tuning")]
    busy_poll: Option<bool>,
}

#[derive(clap::ValueEnum, Clone, Copy)]
pub enum Eviction {
    Default,
    Lru,
}

fn parse_share(text: &str) -> Result<f64> {
    let share = text.trim().parse().ok().filter(|share| (0.0..=1.0).contains(share));
    share.context("write a number from 0 to 1")
}

impl CatalogArgs {
    pub fn config(self, listen: Address, trust: &TrustArgs) -> Result<MasterConfig> {
        let mut config = MasterConfig::new(listen);
        (config.data_dir, config.http) = (self.data_dir, self.http);
        (config.trust, config.tls) = (trust.read()?, trust.tls()?);
        (config.http_tls, config.http_auth) = self.guard.demands();
        config.forbidden_transports =
            self.forbid_transport.iter().map(Transport::to_string).collect();
        config.busy_poll = self.busy_poll.unwrap_or(config.busy_poll);
        let settings = &mut config.settings;
        settings.suspect_after = self.suspect_after.unwrap_or(settings.suspect_after);
        settings.lost_after = self.lost_after.unwrap_or(settings.lost_after);
        settings.writer_timeout = self.writer_timeout.unwrap_or(settings.writer_timeout);
        settings.disk_kept_for = self.keep_disk_for.unwrap_or(settings.disk_kept_for);
        settings.memory_kept_for = self.keep_memory_for.unwrap_or(settings.memory_kept_for);
        settings.hold_share = self.hold_share.unwrap_or(settings.hold_share);
        settings.defer_bookkeeping = self.defer_bookkeeping.unwrap_or(settings.defer_bookkeeping);
        settings.max_cluster_version = self.max_cluster_version;
        settings.eviction = match self.eviction {
            Eviction::Default => EvictionPolicy::Default,
            Eviction::Lru => EvictionPolicy::Lru,
        };
        match self.event_backlog {
            Some(Size(0)) => {
                return Err(usage("--event-backlog 0 would lose every event; raise it"));
            }
            Some(Size(bytes)) => settings.event_backlog_bytes = bytes as usize,
            None => {}
        }
        match self.repair_rate {
            Some(Size(0)) => return Err(usage("--repair-rate 0 would stop repair; raise it")),
            Some(Size(bytes)) => settings.repair_bytes_per_second = bytes,
            None => {}
        }
        if let Some(Size(bytes)) = self.snapshot_every {
            (config.snapshot_after_bytes, config.retained_log_bytes) = (bytes, bytes / 2);
        }
        Ok(config)
    }
}

pub fn parse_member(text: &str) -> Result<Member> {
    let (id, address) = split_pair(text, "ID=HOST:PORT, such as 1=10.0.0.1:7460")?;
    let id = id.parse().ok().with_context(|| format!("{id:?} is not an id; count from 1"))?;
    Ok(Member { id, address: address.parse()? })
}

pub fn run(args: Args) -> Result<()> {
    let join = args.join.unwrap_or(false);
    // A settings file that is shared with a store may have that store's address.
    let advertised = args.advertise.filter(|_| args.id.is_none() && args.peers.len() > 1);
    let own_entry = advertised.as_ref().map(|own| {
        let entry = args.peers.iter().find(|peer| peer.address == *own);
        entry.ok_or_else(|| usage(format!("--advertise {own} is not in --peers; spell both alike")))
    });
    let id = match args.id.or(own_entry.transpose()?.map(|entry| entry.id)) {
        None if join || args.peers.len() > 1 => {
            return Err(usage(
                "a member of a group must be told which it is; pass --id, or its address in \
                 --peers as --advertise",
            ));
        }
        id => id.or(args.peers.first().map(|peer| peer.id)).unwrap_or(1),
    };
    let among_peers = args.peers.iter().find(|peer| peer.id == id).map(|peer| peer.address.clone());
    let listen = args.listen.or(among_peers).unwrap_or(DEFAULT_MASTER.parse()?);
    let mut config = args.catalog.config(listen, &args.trust)?;
    (config.id, config.peers, config.join) = (id, args.peers, join);
    config.rejoin = args.rejoin.unwrap_or(true);
    config.founding_needs_all = advertised.is_some();

    let stop = Stop::listen()?;
    let (master, description) = start(config)?;
    // A closed standard output must not stop a server.
    let _ = say!("kvmesh master {id} {description}");
    let served = stop.wait(|| check(&master));
    master.stop();
    served
}

/// Starts a master, and describes it in words that end with its address.
pub fn start(config: MasterConfig) -> Result<(Master, String)> {
    let log = match &config.data_dir {
        Some(dir) => format!("keeps its log in {dir:?}"),
        None => "keeps its log in memory (no --data-dir)".to_owned(),
    };
    let scheme = if config.http_tls { "https" } else { "http" };
    let master = Master::start(config)
        .map_err(|error| if error.is_usage() { usage(error) } else { error.into() })?;
    let http =
        master.http_address().map(|at| format!(", serves {scheme}://{at}")).unwrap_or_default();
    let description = format!("{log}{http} and listens on {}", master.address());
    Ok((master, description))
}

pub fn check(master: &Master) -> Result<()> {
    master.failure().map_or(Ok(()), |error| Err(error.into()))
}
