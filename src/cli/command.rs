//! The command line: its subcommands, and how one is run.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::admin::{backup, credential, doctor, health, member, namespace, node, status, top};
use super::objects::{get, ls, pin, put, rm, stat, watch};
use super::serve::{master, store, up};
use super::support::logs::{self, LogFormat};
use super::support::output::ClosedPipe;
use super::support::usage::Usage;
use super::support::{children, settings};
use super::tools::{bench, completions, demo, replay, simulate};

const EXAMPLES: &str = "\
Start here:
  kvmesh demo                  see it work
  kvmesh up                    run a cluster on this machine; then, in another terminal:
  echo hello | kvmesh put greeting -
  kvmesh get greeting

Flags override KVMESH_* variables, which override --config FILE.toml.
Exit status: 0 done, 1 failed or key not found, 2 wrong usage.";

/// A distributed KV-cache store for LLM serving.
#[derive(Parser)]
#[command(name = "kvmesh", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// A TOML file of settings, each named as its flag is
    #[arg(long, env = "KVMESH_CONFIG", value_name = "FILE")]
    #[arg(global = true, help_heading = "General")]
    config: Option<PathBuf>,
    #[command(flatten)]
    logs: logs::Args,
}

#[derive(Subcommand)]
enum Command {
    /// See it work: a local cluster, a prefill and a decode process, and a failover
    Demo(demo::Args),
    /// Run a master and a store in one process
    Up(up::Args),
    /// Run a master, alone or as a member of a group
    Master(master::Args),
    /// Lend this host's memory to a cluster
    Store(store::Args),
    /// Store a file or standard input under a key
    Put(put::Args),
    /// Write an object to standard output or a file
    Get(get::Args),
    /// Remove objects
    Rm(rm::Args),
    /// List keys
    Ls(ls::Args),
    /// Show an object's replicas and pin, or why it is missing
    Stat(stat::Args),
    /// Print each object that is stored or removed, as a line of JSON
    Watch(watch::Args),
    /// Set how firmly objects resist eviction
    Pin(pin::PinArgs),
    /// Set or lift the time that objects have left
    Expire(pin::ExpireArgs),
    /// Say whether the cluster is healthy
    Status(status::Args),
    /// Watch throughput, hit rate, evictions and each node
    Top(top::Args),
    /// Check this host and move bytes to every store, or measure the paths to another host
    Doctor(doctor::Args),
    /// Ask one master or store whether it is serving, as a container's health check
    Health(health::Args),
    /// Drain or remove a store
    Node(node::Args),
    /// Add or remove a master, or move the leadership
    Member(member::Args),
    /// List namespaces, set their quotas, or clear them, singly or by prefix
    Namespace(namespace::Args),
    /// Issue, list and revoke teams' credentials
    Credential(credential::Args),
    /// Export the quotas and credentials, or apply them again
    Backup(backup::Args),
    /// Measure puts and gets beside this machine's own limits
    Bench(bench::Args),
    /// Play a trace of requests through a cluster, checking every byte
    Replay(replay::Args),
    /// Work out the hit rates that pools of several sizes would reach on a trace
    Simulate(simulate::Args),
    /// Print a completion script for a shell
    Completions(completions::Args),
}

impl Command {
    fn run(self) -> Result<()> {
        match self {
            Self::Demo(args) => demo::run(args),
            Self::Up(args) => up::run(args),
            Self::Master(args) => master::run(args),
            Self::Store(args) => store::run(args),
            Self::Put(args) => put::run(args),
            Self::Get(args) => get::run(args),
            Self::Rm(args) => rm::run(args),
            Self::Ls(args) => ls::run(args),
            Self::Stat(args) => stat::run(args),
            Self::Watch(args) => watch::run(args),
            Self::Pin(args) => pin::pin(args),
            Self::Expire(args) => pin::expire(args),
            Self::Status(args) => status::run(args),
            Self::Top(args) => top::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::Health(args) => health::run(args),
            Self::Node(args) => node::run(args),
            Self::Member(args) => member::run(args),
            Self::Namespace(args) => namespace::run(args),
            Self::Credential(args) => credential::run(args),
            Self::Backup(args) => backup::run(args),
            Self::Bench(args) => bench::run(args),
            Self::Replay(args) => replay::run(args),
            Self::Simulate(args) => simulate::run(args),
            Self::Completions(args) => completions::run(args, Cli::command()),
        }
    }
}

/// Runs the command with `args`, which exclude the program's name, and returns its exit status.
///
/// `relaunch` is the program, with any leading arguments, that starts this command in a new process.
pub fn run(relaunch: Vec<OsString>, args: impl IntoIterator<Item = OsString>) -> u8 {
    let mut format = LogFormat::Text;
    let outcome = parse(args.into_iter().collect()).and_then(|cli| {
        format = cli.logs.install();
        settings::warn_of_misspelt_variables(&Cli::command());
        raise_soft_limits();
        children::set_up(relaunch)?;
        cli.command.run()
    });
    let Err(error) = outcome else { return 0 };
    if let Some(error) = error.downcast_ref::<clap::Error>() {
        let _ = error.print();
        return if error.use_stderr() { 2 } else { 0 };
    }
    if error.is::<ClosedPipe>() {
        return 0;
    }
    format.report(&error);
    if error.is::<Usage>() { 2 } else { 1 }
}

fn parse(args: Vec<OsString>) -> Result<Cli> {
    Ok(Cli::from_arg_matches(&settings::parse(Cli::command(), args)?)?)
}

/// The usual 1,024 open files are far below the connections of a large cluster, and RDMA locks all
/// the memory that is lent.
fn raise_soft_limits() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        if let Err(error) = setrlimit(resource, Rlimit { current: maximum, maximum }) {
            tracing::debug!(%error, ?resource, "a limit stays as it is");
        }
    }
}
