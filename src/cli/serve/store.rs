//! `kvmesh store`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use kvmesh_wire::parse_switch;

use super::http::GuardArgs;
use crate::cli::support::connect::TrustArgs;
use crate::cli::support::output::say;
use crate::cli::support::settings::{prefix, split_pair};
use crate::cli::support::signals::Stop;
use crate::cli::support::usage::usage;
use crate::transfer::SocketDir;
use crate::{Address, Addresses, DEFAULT_MASTER, Size, Store, StoreConfig, Transports};

const JOIN_CHECK: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// One or more of the masters, separated by commas
    #[arg(long, env = "KVMESH_MASTER", value_name = "ADDR", default_value = DEFAULT_MASTER)]
    master: Addresses,
    /// The host memory to lend, such as 64GiB
    #[arg(long, env = "KVMESH_MEMORY", value_name = "SIZE", required_unless_present = "gpu")]
    memory: Option<Size>,
    /// Where to listen; port 0 takes a free one
    #[arg(long, env = "KVMESH_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: Address,
    /// Serve /metrics, /healthz and /readyz here
    #[arg(long, env = "KVMESH_HTTP", value_name = "ADDR")]
    http: Option<Address>,
    #[command(flatten)]
    guard: GuardArgs,
    /// Dedicate it to the namespaces within this prefix: it holds all of them, and no others
    #[arg(long, env = "KVMESH_TEAM", value_name = "PREFIX", value_parser = prefix)]
    team: Option<String>,
    #[command(flatten)]
    lending: LendingArgs,
    #[command(flatten)]
    trust: TrustArgs,
}

/// What `store` and `up` have in common.
#[derive(clap::Args)]
pub struct LendingArgs {
    /// Where others reach the store, if not where it listens; port 0 means the same port
    #[arg(long, env = "KVMESH_ADVERTISE", value_name = "ADDR")]
    advertise: Option<Address>,
    /// The store's failure domain [default: the host name]
    #[arg(long, env = "KVMESH_HOST", value_name = "NAME")]
    host: Option<String>,
    /// Keep the host memory in this directory on tmpfs or hugetlbfs, so that it outlives a restart
    #[arg(long, env = "KVMESH_MEMORY_DIR", value_name = "DIR")]
    memory_dir: Option<PathBuf>,
    /// Lend the host memory as one segment for each NUMA node [default: if each gets 1GiB]
    #[arg(long, env = "KVMESH_NUMA", value_name = "BOOL", value_parser = parse_switch)]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    numa: Option<bool>,
    /// Lend memory of GPU N, such as 0=8GiB; may be repeated
    #[arg(long, env = "KVMESH_GPU", value_name = "N=SIZE", value_parser = parse_gpu)]
    #[arg(value_delimiter = ',')]
    gpu: Vec<(u32, Size)>,
    /// Keep cold objects in a directory, such as /mnt/nvme/kvmesh=1TB; may be repeated
    #[arg(long, env = "KVMESH_DISK", value_name = "DIR=SIZE", value_parser = parse_disk)]
    #[arg(value_delimiter = ',')]
    disk: Vec<(PathBuf, Size)>,
    /// Label the store; replicas are spread over rack=R and zone=Z; may be repeated
    #[arg(long, env = "KVMESH_LABEL", value_name = "NAME=VALUE", value_parser = parse_label)]
    #[arg(value_delimiter = ',')]
    label: Vec<(String, String)>,
    /// Offer only these transports: shm, tcp, rdma, nvlink, mnnvl [default: all]
    #[arg(long, env = "KVMESH_TRANSPORT", value_name = "NAME")]
    transport: Option<Transports>,
}

fn parse_gpu(text: &str) -> Result<(u32, Size)> {
    let (device, size) = split_pair(text, "N=SIZE, such as 0=8GiB")?;
    let device =
        device.parse().ok().with_context(|| format!("{device:?} is not a GPU's number"))?;
    Ok((device, size.parse()?))
}

fn parse_disk(text: &str) -> Result<(PathBuf, Size)> {
    let (directory, size) = split_pair(text, "DIR=SIZE, such as /mnt/nvme/kvmesh=1TB")?;
    let (size, block): (Size, _) = (size.parse()?, Size(kvmesh_protocol::DISK_BLOCK_BYTES));
    anyhow::ensure!(size >= block, "a disk must have at least {block}");
    Ok((directory.into(), size))
}

fn parse_label(text: &str) -> Result<(String, String)> {
    let (name, value) = split_pair(text, "NAME=VALUE, such as rack=r1")?;
    Ok((name.to_owned(), value.to_owned()))
}

impl LendingArgs {
    pub fn config(
        self,
        masters: Addresses,
        memory: Size,
        trust: &TrustArgs,
    ) -> Result<StoreConfig> {
        let mut config = StoreConfig::new(masters, memory.0);
        for (device, Size(bytes)) in self.gpu {
            if config.gpus.insert(device, bytes).is_some() {
                return Err(usage(format!("--gpu names GPU {device} twice; give it one size")));
            }
        }
        for (directory, Size(bytes)) in self.disk {
            if config.disks.insert(directory.clone(), bytes).is_some() {
                return Err(usage(format!("--disk names {directory:?} twice; give it one size")));
            }
        }
        if config.memory == 0 && config.gpus.values().all(|bytes| *bytes == 0) {
            return Err(usage("--memory is 0 and no --gpu is lent; a store must lend something"));
        }
        (config.advertise, config.trust, config.tls) =
            (self.advertise, trust.read()?, trust.tls()?);
        (config.memory_dir, config.numa) = (self.memory_dir, self.numa);
        config.host = self.host.unwrap_or(config.host);
        config.labels.extend(self.label);
        config.transports = self.transport.unwrap_or(config.transports);
        Ok(config)
    }
}

pub fn run(args: Args) -> Result<()> {
    let memory = args.memory.unwrap_or_default();
    let mut config = args.lending.config(args.master, memory, &args.trust)?;
    (config.listen, config.http, config.team) = (args.listen, args.http, args.team);
    (config.http_tls, config.http_auth) = args.guard.demands();
    for address in config.http.iter().chain([&config.listen]) {
        let mut sockets = address.resolve().unwrap_or_default().into_iter();
        sockets.try_for_each(|socket| config.trust.check_listen(socket)).map_err(usage)?;
    }

    let stop = Stop::listen()?;
    let lent = describe(&config);
    let scheme = if config.http_tls { "https" } else { "http" };
    let store = start(config)?;
    let serves = store.http_address().map(|address| format!(", serves {scheme}://{address}"));
    let Some(address) = join(&store, &stop, || Ok(()))? else { return Ok(()) };
    // A closed standard output must not stop a server.
    let _ =
        say!("kvmesh store lends {lent}{} and is reached at {address}", serves.unwrap_or_default());
    stop.wait(|| check(&store))
}

pub fn start(config: StoreConfig) -> Result<Store> {
    if let Some(folder) = SocketDir::from_env() {
        folder.set_host(&config.host)?;
    }
    let lent = describe(&config);
    Store::start(config).with_context(|| format!("cannot start a store with {lent}"))
}

/// What a store lends, in words.
pub fn describe(config: &StoreConfig) -> String {
    let memory = (config.memory > 0).then(|| format!("{} of memory", Size(config.memory)));
    let gpus = config.gpus.iter().map(|(gpu, bytes)| format!("{} of GPU {gpu}", Size(*bytes)));
    let disks = config.disks.values().map(|bytes| format!("{} of disk", Size(*bytes)));
    memory.into_iter().chain(gpus).chain(disks).collect::<Vec<_>>().join(", ")
}

/// Waits until the store has joined, unless it is asked to stop or `meanwhile` fails.
pub fn join(
    store: &Store,
    stop: &Stop,
    meanwhile: impl Fn() -> Result<()>,
) -> Result<Option<Address>> {
    while !stop.within(Duration::ZERO) {
        if let Ok(address) = store.wait_until_joined(JOIN_CHECK) {
            return Ok(Some(address));
        }
        meanwhile()?;
        check(store)?;
    }
    Ok(None)
}

pub fn check(store: &Store) -> Result<()> {
    store.failure().map_or(Ok(()), |error| Err(error.into()))
}
