//! The virtual machine's two Soft-RoCE rails, and engines at their ends.

use std::process::Command;
use std::time::{Duration, Instant};

use kvmesh_transfer::{Batch, Engine, EngineConfig, Peer, Piece, Region, Result, Transport};

use crate::support::{PATIENCE, value, wait_until};

pub const NEAR: &str = "rxe0,rxe1";
pub const FAR: &str = "rxe2,rxe3";

pub fn deadline() -> Instant {
    Instant::now() + PATIENCE
}

pub fn config(devices: &str, transports: &str) -> EngineConfig {
    let mut config = EngineConfig::default();
    config.rdma_devices = Some(devices.into());
    config.transports = transports.parse().unwrap();
    config
}

pub fn listener(transports: &str) -> Engine {
    listener_on(FAR, transports)
}

fn listener_on(devices: &str, transports: &str) -> Engine {
    let mut config = config(devices, transports);
    config.listen = Some("127.0.0.1:0".parse().unwrap());
    Engine::start(config).unwrap()
}

pub fn whole(length: usize) -> [Piece; 1] {
    [Piece { local: 0, remote: 0, length: length as u64 }]
}

pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.length() as usize];
    region.read(0, &mut bytes).unwrap();
    bytes
}

/// Two engines, with a region each of the same size.
pub struct Pair {
    pub peer: Peer,
    pub local: Region,
    pub remote: Region,
    pub near: Engine,
    pub far: Engine,
    /// The stall timeout of its transfers.
    pub stall: Option<Duration>,
}

impl Pair {
    pub fn new(transports: &str, bytes: usize) -> Self {
        Self::between(NEAR, FAR, transports, bytes)
    }

    pub fn between(near: &str, far: &str, transports: &str, bytes: usize) -> Self {
        let near = Engine::start(config(near, transports)).unwrap();
        let far = listener_on(far, transports);
        let [local, remote] = [&near, &far].map(|engine| engine.allocate(bytes as u64).unwrap());
        Self {
            peer: near.peer(&far.address().unwrap(), None),
            local,
            remote,
            near,
            far,
            stall: None,
        }
    }

    /// Transfers the test pattern `version` from one region to the other, and checks it.
    pub fn transfer(&self, write: bool, version: u64) -> Result<Transport> {
        let (from, to) =
            if write { (&self.local, &self.remote) } else { (&self.remote, &self.local) };
        let bytes = value("pair", version, from.length() as usize);
        from.write(0, &bytes).unwrap();
        let (pieces, batch) = (whole(bytes.len()), if write { Batch::write } else { Batch::read });
        let mut batch = batch(self.remote.id(), &pieces, deadline());
        batch.stall = self.stall;
        let transport = self.peer.transfer_region(&self.local, &batch)?;
        assert!(contents(to) == bytes, "version {version} has wrong bytes");
        Ok(transport)
    }
}

/// The standard output of a command that must succeed.
#[track_caller]
pub fn run(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

pub fn ip(arguments: &str) {
    run(Command::new("ip").args(arguments.split(' ')));
}

fn read(path: String) -> String {
    std::fs::read_to_string(path).unwrap().trim().to_owned()
}

/// The bytes that have crossed a rail, both ways.
pub fn bytes_on_rail(rail: usize) -> usize {
    let count = |way| read(format!("/sys/class/net/near{rail}/statistics/{way}_bytes"));
    ["tx", "rx"].map(|way| count(way).parse::<usize>().unwrap()).iter().sum()
}

/// The numbers of the queue pairs at the near end of a rail. They are not reused soon.
pub fn queue_pairs(rail: usize) -> Vec<u64> {
    let link = format!("rxe{rail}/1");
    let listing =
        run(Command::new("rdma").args(["--json", "resource", "show", "qp", "link", &link]));
    let pairs: Vec<serde_json::Value> = serde_json::from_slice(&listing).unwrap();
    pairs.iter().map(|pair| pair["lqpn"].as_u64().unwrap()).collect()
}

/// Whether one of the rail's `earlier` queue pairs has been destroyed.
pub fn has_lost_one(rail: usize, earlier: &[u64]) -> bool {
    let left = queue_pairs(rail);
    earlier.iter().any(|number| !left.contains(number))
}

/// Rail 0 loses every packet for as long as this lives, with both its ports up: its frames go to an
/// Ethernet address that nobody has.
pub struct Lossy;

impl Lossy {
    pub fn new() -> Self {
        ip("neighbour replace 192.0.2.2 dev near0 lladdr 02:00:00:00:00:01 nud permanent");
        Self
    }
}

impl Drop for Lossy {
    fn drop(&mut self) {
        ip("neighbour del 192.0.2.2 dev near0");
    }
}

/// A rail is down for as long as this lives.
pub struct Unplugged(usize);

impl Unplugged {
    pub fn new(rail: usize) -> Self {
        ip(&format!("link set far{rail} down"));
        Self(rail)
    }
}

impl Drop for Unplugged {
    fn drop(&mut self) {
        ip(&format!("link set far{} up", self.0));
        for device in [self.0, self.0 + 2] {
            let state = || read(format!("/sys/class/infiniband/rxe{device}/ports/1/state"));
            wait_until("the port to come up", || state().ends_with("ACTIVE"));
        }
    }
}

/// How many of these kinds of object the kernel holds on all devices.
pub fn kernel_objects<const N: usize>(kinds: [&str; N]) -> [u64; N] {
    let listing = run(Command::new("rdma").args(["--json", "resource", "show"]));
    let devices: Vec<serde_json::Value> = serde_json::from_slice(&listing).unwrap();
    kinds.map(|kind| devices.iter().map(|device| device[kind].as_u64().unwrap()).sum())
}
