//! Child processes that run this same command, and local clusters made of them.

use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{self, ChildStdout, Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, getppid, kill_process, set_parent_process_death_signal};
use tempfile::TempDir;

use super::settings::variable;
use super::signals;
use crate::{Address, Addresses, Client, ClientOptions, MasterId, MasterRole};

/// Tells a child the process that it may not outlive.
const PARENT_VARIABLE: &str = "KVMESH_PARENT_PID";
/// The settings that children inherit. Any other could point them at a real cluster.
const INHERITED: [&str; 2] = ["KVMESH_LOG", "KVMESH_RDMA_"];
const READY_WITHIN: Duration = Duration::from_secs(60);

static RELAUNCH: OnceLock<Vec<OsString>> = OnceLock::new();

/// Notes how to start children and, in a child, arranges to die with the parent.
pub fn set_up(relaunch: Vec<OsString>) -> Result<()> {
    RELAUNCH.get_or_init(|| relaunch);
    if let Some(parent) = variable(PARENT_VARIABLE) {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        let actual = Pid::as_raw(getppid()).to_string();
        ensure!(parent == *actual, "the process that started this one has ended");
    }
    Ok(())
}

/// This command in another process, with pipes for its standard input and output. It is killed when
/// dropped, and when the thread that started it ends.
pub struct Child {
    process: process::Child,
    output: BufReader<ChildStdout>,
    name: String,
}

impl Child {
    /// Runs `kvmesh ARGS`; `name` is what errors call it.
    pub fn spawn(name: &str, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Self> {
        let relaunch = RELAUNCH.get().and_then(|words| words.split_first());
        let (program, leading) = relaunch.context("there is no way to start child processes")?;
        let mut command = Command::new(program);
        for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            if name.starts_with("KVMESH_") && !INHERITED.iter().any(|kept| name.starts_with(kept)) {
                command.env_remove(name);
            }
        }
        command.args(leading).args(args).env(PARENT_VARIABLE, process::id().to_string());
        // In a group of its own it misses the terminal's Ctrl-C, and the parent tidies up alone.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn().with_context(|| format!("cannot start {name}"))?;
        let output = BufReader::new(process.stdout.take().expect("it is piped"));
        Ok(Self { process, output, name: name.to_owned() })
    }

    /// Waits for its next line of output.
    pub fn read_line(&mut self) -> Result<String> {
        let mut line = String::new();
        if self.output.read_line(&mut line)? == 0 {
            bail!("{} ended early ({})", self.name, self.process.wait()?);
        }
        Ok(line.trim_end().to_owned())
    }

    /// Sends a line to its input.
    pub fn write_line(&mut self, line: &str) -> Result<()> {
        let input = self.process.stdin.as_mut().context("its input is closed")?;
        writeln!(input, "{line}").with_context(|| format!("{} ended early", self.name))
    }

    /// Waits until a server is ready, and returns its address.
    pub fn address(&mut self) -> Result<Address> {
        Ok(self.read_line()?.rsplit(' ').next().unwrap_or_default().parse()?)
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// `Signal::STOP` pauses it, `Signal::CONT` resumes it and `Signal::KILL` kills it.
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once it has been waited for, its id may be another process's.
        ensure!(self.process.try_wait()?.is_none(), "{} has already ended", self.name);
        Ok(kill_process(Pid::from_child(&self.process), signal)?)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Masters and stores as child processes on loopback. Nothing of it outlasts it, or a Ctrl-C.
pub struct ChildCluster {
    pub stores: Vec<Child>,
    /// Master `n` is at index `n - 1`.
    pub masters: Vec<Child>,
    pub addresses: Addresses,
    _data: TempDir,
}

impl ChildCluster {
    /// Starts a group of `count` masters with data directories, or if `count` is 1, a lone master
    /// that keeps its log in memory. `args` go to each.
    pub fn start(count: usize, args: &[&str]) -> Result<Self> {
        let data = TempDir::with_prefix("kvmesh-").context("cannot make a temporary directory")?;
        let path = data.path().to_owned();
        signals::on_stop(move || {
            let _ = fs::remove_dir_all(path);
            process::exit(signals::INTERRUPTED);
        })?;
        let addresses = free_addresses(count)?;
        let peers: Vec<_> = (1..).zip(&addresses).map(|(id, at)| format!("{id}={at}")).collect();
        let mut masters = Vec::new();
        for (id, address) in (1..=count).zip(&addresses) {
            let mut words = vec!["master".into(), OsString::from(format!("--listen={address}"))];
            if count > 1 {
                words.extend([
                    format!("--id={id}").into(),
                    "--peers".into(),
                    peers.join(",").into(),
                ]);
                words.extend(["--data-dir".into(), data.path().join(id.to_string()).into()]);
            }
            words.extend(args.iter().map(OsString::from));
            masters.push(Child::spawn(&format!("master {id}"), words)?);
        }
        masters.iter_mut().try_for_each(|master| master.address().map(drop))?;
        Ok(Self {
            stores: Vec::new(),
            masters,
            addresses: addresses.join(",").parse()?,
            _data: data,
        })
    }

    /// Starts a store with `args`, such as `["--memory", "1GiB"]`, and waits until it has joined.
    pub fn add_store(&mut self, args: &[&str]) -> Result<Address> {
        let masters = self.addresses.to_string();
        let words = [&["store", "--master", &masters], args].concat();
        let mut store = Child::spawn(&format!("store {}", self.stores.len() + 1), words)?;
        let address = store.address()?;
        self.stores.push(store);
        Ok(address)
    }

    /// The default options, pointed at this cluster.
    pub fn client_options(&self) -> ClientOptions {
        let mut options = ClientOptions::default();
        options.masters = self.addresses.clone();
        options.connect_timeout = READY_WITHIN;
        options
    }

    /// Connects a client once every master and store is healthy.
    pub fn connect(&self) -> Result<Client> {
        let client = Client::connect(&self.client_options())?;
        let deadline = Instant::now() + READY_WITHIN;
        while !client.admin().status()?.healthy {
            ensure!(Instant::now() < deadline, "the local cluster did not become healthy");
            thread::sleep(Duration::from_millis(20));
        }
        Ok(client)
    }

    /// The master that leads now, with its id.
    pub fn leader(&mut self, client: &Client) -> Result<(MasterId, &mut Child)> {
        let masters = client.admin().status()?.masters;
        let leader = masters.iter().find(|master| master.role == MasterRole::Leader);
        let id = leader.context("no master is the leader")?.id;
        Ok((id, &mut self.masters[id as usize - 1]))
    }
}

/// The members of a group must know each other's ports before any of them listens.
fn free_addresses(count: usize) -> Result<Vec<String>> {
    let listeners = (0..count).map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)));
    let listeners =
        listeners.collect::<Result<Vec<_>, _>>().context("cannot listen on loopback")?;
    listeners.iter().map(|listener| Ok(listener.local_addr()?.to_string())).collect()
}
