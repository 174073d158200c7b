//! An engine in this process and an actor in another, which may be on another host.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `KVMESH_SUITE_SHELL` | Words that run a command on the other host, such as `ssh gpu-b` |
//! | `KVMESH_SUITE_PROGRAM` | Where a copy of this program is there |
//! | `KVMESH_SUITE_HERE`, `KVMESH_SUITE_THERE` | The two hosts' addresses |

use std::io::BufReader;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use kvmesh_transfer::{
    Address, Batch, Engine, EngineConfig, Epoch, Incarnation, Peer, Piece, Result, Token, Transport,
};
use kvmesh_wire::{ClusterId, codec, frame};
use parking_lot::RwLock;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;

use crate::actor::{self, Order, Remote, Start, Writes};
use crate::memory::{Block, Kind};

/// Taken for writing by tests that measure something of the whole machine.
pub static MACHINE: RwLock<()> = RwLock::new(());

pub static TOKEN: LazyLock<String> = LazyLock::new(|| Incarnation::mint().to_string());

/// A deadline that only a hang should miss.
pub fn soon() -> Instant {
    Instant::now() + Duration::from_secs(120)
}

#[track_caller]
pub fn eventually(what: &str, mut done: impl FnMut() -> bool) {
    let deadline = soon();
    while !done() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn epoch() -> Epoch {
    Epoch { cluster: ClusterId::mint(), shard: 0, term: 1, serial: 1 }
}

pub fn whole(length: u64) -> [Piece; 1] {
    [Piece { local: 0, remote: 0, length }]
}

pub fn start(transports: &str, listen: Option<Address>, token: &str) -> Engine {
    let mut config = EngineConfig::default();
    (config.transports, config.listen) = (transports.parse().unwrap(), listen);
    config.trust.token = Token::new(token);
    Engine::start(config).unwrap()
}

pub fn raise_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
}

pub fn is_between_hosts() -> bool {
    std::env::var_os("KVMESH_SUITE_SHELL").is_some()
}

fn free_port(host_variable: &str) -> Address {
    format!("{}:0", std::env::var(host_variable).unwrap_or("127.0.0.1".into())).parse().unwrap()
}

/// A command on the actors' host.
fn there(words: &[&str]) -> Command {
    let shell = std::env::var("KVMESH_SUITE_SHELL").unwrap_or_default();
    let mut words = shell.split_whitespace().chain(words.iter().copied());
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

/// An actor. It is killed when dropped.
pub struct Far {
    child: Child,
    replies: BufReader<ChildStdout>,
    pub pid: u32,
    pub address: Address,
    pub incarnation: Incarnation,
}

impl Far {
    pub fn start(transports: &str) -> Self {
        Self::start_at(transports, free_port("KVMESH_SUITE_THERE"))
    }

    pub fn start_at(transports: &str, listen: Address) -> Self {
        let own = || std::env::current_exe().unwrap().display().to_string();
        let program = std::env::var("KVMESH_SUITE_PROGRAM").unwrap_or_else(|_| own());
        let mut command = there(&["env", &format!("{}=1", actor::VARIABLE), &program]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let start = Start { transports: transports.into(), listen, token: TOKEN.clone() };
        frame::write(child.stdin.as_mut().unwrap(), &start).unwrap();
        let mut replies = BufReader::new(child.stdout.take().unwrap());
        let (address, incarnation, pid): (Option<_>, _, _) = reply(&mut replies);
        Self { child, replies, pid, address: address.unwrap(), incarnation }
    }

    pub fn ask<R: DeserializeOwned>(&mut self, order: Order) -> R {
        frame::write(self.child.stdin.as_mut().unwrap(), &order).unwrap();
        reply(&mut self.replies)
    }

    /// A new region that holds the value `version`.
    pub fn allocate(&mut self, kind: Kind, bytes: u64, version: u64) -> Remote {
        let remote: Remote = self.ask(Order::Allocate(kind, bytes));
        self.ask::<()>(Order::Fill(remote.id, version));
        remote
    }

    pub fn contents(&mut self, remote: Remote) -> Vec<u8> {
        self.ask::<ByteBuf>(Order::Contents(remote.id)).into_vec()
    }

    /// Returns once every thread has stopped.
    pub fn pause(&self) {
        self.signal(libc::SIGSTOP);
        let threads = format!("/proc/{}/task", self.pid);
        let running =
            ["grep", "-rqs", "--include=status", "-e", "running", "-e", "sleep", &threads];
        eventually("the actor stops", || !there(&running).status().unwrap().success());
    }

    pub fn resume(&self) {
        self.signal(libc::SIGCONT);
    }

    pub fn kill(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            self.signal(libc::SIGKILL);
            self.child.wait().unwrap();
        }
    }

    /// Lets it exit with its engine running.
    pub fn exit(&mut self) -> ExitStatus {
        self.child.stdin.take();
        self.child.wait().unwrap()
    }

    fn signal(&self, signal: i32) {
        if is_between_hosts() {
            there(&["kill", &format!("-{signal}"), &self.pid.to_string()]).status().unwrap();
        } else {
            // SAFETY: the process is our child, and has not been waited for.
            unsafe { libc::kill(self.pid as i32, signal) };
        }
    }
}

impl Drop for Far {
    fn drop(&mut self) {
        self.kill();
    }
}

fn reply<R: DeserializeOwned>(replies: &mut BufReader<ChildStdout>) -> R {
    codec::decode(&frame::read::<ByteBuf>(replies).expect("the actor answers")).unwrap()
}

/// A transport, and the memory at its calling and its listening end.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub transport: Transport,
    pub local: Kind,
    pub remote: Kind,
}

pub struct Rig {
    pub setup: Setup,
    pub engine: Engine,
    pub far: Far,
    pub peer: Peer,
}

impl Rig {
    /// Both ends allow only the transport under test.
    pub fn new(setup: Setup) -> Self {
        Self::allowing(setup, setup.transport.name())
    }

    pub fn allowing(setup: Setup, transports: &str) -> Self {
        let engine = start(transports, Some(free_port("KVMESH_SUITE_HERE")), &TOKEN);
        let far = Far::start(transports);
        Self { setup, peer: engine.peer(&far.address, Some(far.incarnation)), engine, far }
    }

    /// Memory here that holds the value `version`.
    pub fn block(&self, kind: Kind, bytes: u64, version: u64) -> Block {
        let block = Block::new(&self.engine, kind, bytes);
        block.fill(version);
        block
    }

    /// Local memory that holds the value 1, and remote memory that holds 2.
    pub fn pair(&mut self, bytes: u64) -> (Block, Remote) {
        (self.block(self.setup.local, bytes, 1), self.far.allocate(self.setup.remote, bytes, 2))
    }

    /// Runs a batch, which must take the transport under test if it succeeds.
    pub fn run(&self, local: &Block, batch: &Batch) -> Result<()> {
        let carried = self.peer.transfer_region(&local.region, batch)?;
        assert_eq!(carried, self.setup.transport, "{:?}", self.peer.passed_over());
        Ok(())
    }

    pub fn write(&self, local: &Block, remote: Remote, pieces: &[Piece]) -> Result<()> {
        self.run(local, &Batch::write(remote.id, pieces, soon()))
    }

    pub fn read(&self, local: &Block, remote: Remote, pieces: &[Piece]) -> Result<()> {
        self.run(local, &Batch::read(remote.id, pieces, soon()))
    }

    /// Turns the roles around: the actor writes the value 1 to `target` until that fails.
    pub fn hammer(&mut self, target: &Block, epoch: Option<Epoch>) {
        self.start_hammering(target, epoch, Vec::new());
    }

    /// [`Self::hammer`] with each batch written to all of `targets`, which have one size.
    pub fn hammer_all(&mut self, targets: &[Block]) {
        let addresses = targets.iter().map(|it| it.region.address()).collect();
        self.start_hammering(&targets[0], None, addresses);
    }

    fn start_hammering(&mut self, target: &Block, epoch: Option<Epoch>, scattered_to: Vec<u64>) {
        let (region, length) = (target.region.id(), target.region.length());
        let address = self.engine.address().unwrap();
        let writes =
            Writes { from: self.setup.local, address, region, length, epoch, scattered_to };
        assert!(self.far.ask::<bool>(Order::Hammer(writes)), "{}", self.failure());
    }

    /// The kind of error that ends the hammering.
    pub fn failure(&mut self) -> String {
        self.far.ask(Order::AwaitFailure)
    }
}
