//! Described hosts, and transfers between them.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use crate::sys::threads::poll_until;
use crate::transport::rdma::driver::Rdma;
use crate::transport::rdma::nics::Nics;
use crate::transport::rdma::options::Options;
use crate::transport::rdma::ports::Port;
use crate::transport::rdma::topology::Location;
use crate::transport::rdma::verbs::mock::Nic;
use crate::transport::tcp::Tcp;
use crate::transport::{Driver, Started};
use crate::{Batch, Engine, EngineConfig, Peer, Piece, Region, Result, Transport};

pub const EIGHT_GPUS: &str = include_str!("../../../../../fixtures/hosts/eight-gpus-rails.txt");
pub const CLOUD: &str = include_str!("../../../../../fixtures/hosts/cloud-rails.txt");
pub const GB200: &str = include_str!("../../../../../fixtures/hosts/gb200-rails.txt");

/// Enough chains for every rail of a NUMA node.
pub const BYTES: u64 = 4 << 20;

/// The store client's stall timeout, unless its own timeout is short.
pub const STALL: Duration = Duration::from_secs(2);

/// A deadline that only a hang should miss.
pub fn soon() -> Instant {
    Instant::now() + Duration::from_secs(60)
}

#[track_caller]
pub fn eventually(what: &str, done: impl FnMut() -> bool) {
    assert!(poll_until(Some(soon()), done), "never happened: {what}");
}

pub fn only(devices: &str) -> Options {
    Options::default().with_devices(devices)
}

pub fn pattern(version: u64, length: u64) -> Vec<u8> {
    let mut bytes = vec![0; length as usize];
    fastrand::Rng::with_seed(version).fill(&mut bytes);
    bytes
}

pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.length() as usize];
    region.read(0, &mut bytes).unwrap();
    bytes
}

/// A described machine's NICs, before an engine has them.
pub struct Machine {
    pub nics: Arc<Nics>,
    pub mocks: Vec<Arc<Nic>>,
}

impl Machine {
    /// All its memory seems to be at `memory`, such as `gpu 5` or `node 0`. It is really the
    /// host's.
    pub fn new(description: &str, memory: &str, options: &Options) -> Self {
        static HOSTS: AtomicUsize = AtomicUsize::new(0);
        let host = (HOSTS.fetch_add(1, SeqCst) % 40 + 10).to_string();
        let sysfs = tempfile::tempdir().unwrap();
        let locate = |node: &str, path: &str| {
            let directory = sysfs.path().join(path);
            fs::create_dir_all(&directory).unwrap();
            fs::write(directory.join("numa_node"), node).unwrap();
            Location::of_device(&directory)
        };
        let mut location = memory.strip_prefix("node ").map(|node| locate(node, "memory"));
        let (mut ports, mut mocks) = (Vec::new(), Vec::new());
        let is_selected =
            |name: &str| options.devices.is_empty() || options.devices.contains(&name.into());
        for line in description.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["gpu", number, node, path] if memory == format!("gpu {number}") => {
                    location = Some(locate(node, path));
                }
                ["nic", name, node, path, layer, address, network] if is_selected(name) => {
                    let nic = Arc::new(Nic {
                        name: name.into(),
                        gid: Some(address.replace('H', &host).parse().unwrap()),
                        infiniband: layer.starts_with("infiniband"),
                        requires_grh: layer.ends_with("-grh"),
                        network: network.into(),
                        ..Nic::default()
                    });
                    let device = nic.open(mocks.len(), options.relaxed_ordering);
                    ports.push(Port::new(device, 1, locate(node, path), options));
                    mocks.push(nic);
                }
                _ => {}
            }
        }
        ports.sort_by_key(Port::name);
        let location = location.expect(memory);
        let nics = Nics::new(ports, options.clone(), Box::new(move |_, _, _| location.clone()));
        Self { nics: Arc::new(nics), mocks }
    }

    pub fn nic(&self, name: &str) -> &Nic {
        self.mocks.iter().find(|nic| nic.name == name).expect(name)
    }

    /// The sum of a counter over its NICs.
    pub fn count(&self, counter: impl Fn(&Nic) -> &AtomicU64) -> u64 {
        self.mocks.iter().map(|nic| counter(nic).load(SeqCst)).sum()
    }

    /// The names of the NICs that have carried more than probes since the last call.
    fn take_carriers(&self) -> String {
        let busy = self.mocks.iter().filter(|nic| nic.bytes_moved.swap(0, SeqCst) > 128 << 10);
        busy.map(|nic| &*nic.name).collect::<Vec<_>>().join(" ")
    }

    pub fn start(self, allows_tcp: bool) -> Host {
        self.start_through(allows_tcp, |driver| Box::new(driver))
    }

    pub fn start_through(self, allows_tcp: bool, wrap: fn(Rdma) -> Box<dyn Driver>) -> Host {
        let transports = "rdma,tcp".parse().unwrap();
        let config =
            EngineConfig { listen: "127.0.0.1:0".parse().ok(), transports, ..Default::default() };
        let start = |transport| -> Started {
            match transport {
                Transport::Rdma => Ok(wrap(Rdma(self.nics.clone()))),
                Transport::Tcp if allows_tcp => Ok(Box::new(Tcp)),
                _ => Err("not under test".into()),
            }
        };
        let engine = Engine::start_with(config, start).unwrap();
        Host { region: engine.allocate(BYTES).unwrap(), engine, machine: self }
    }
}

/// An engine with one region.
pub struct Host {
    pub region: Region,
    pub engine: Engine,
    pub machine: Machine,
}

/// Two hosts of one kind that allow only RDMA, with their memory in these places.
pub fn pair(description: &str, memory: [&str; 2], options: &Options) -> [Host; 2] {
    memory.map(|memory| Machine::new(description, memory, options).start(false))
}

impl Host {
    pub fn peer(&self, far: &Host) -> Peer {
        self.engine.peer(&far.engine.address().unwrap(), None)
    }

    /// Writes a new pattern to the other host's region, and checks it.
    pub fn write(&self, far: &Host, stall: Option<Duration>) -> Result<Transport> {
        static VERSIONS: AtomicU64 = AtomicU64::new(0);
        let bytes = pattern(VERSIONS.fetch_add(1, SeqCst), BYTES);
        self.region.write(0, &bytes).unwrap();
        let pieces = [Piece { local: 0, remote: 0, length: BYTES }];
        let batch = Batch { stall, ..Batch::write(far.region.id(), &pieces, soon()) };
        let transport = self.peer(far).transfer_region(&self.region, &batch)?;
        assert!(contents(&far.region) == bytes);
        Ok(transport)
    }

    /// Writes until these NICs carry it, here and there. Connections are made in the background, so
    /// the first few writes may take fewer.
    #[track_caller]
    pub fn assert_settles_on(&self, far: &Host, expected: [&str; 2]) {
        let mut seen = Default::default();
        poll_until(Some(soon()), || {
            self.write(far, None).unwrap();
            seen = [self, far].map(|host| host.machine.take_carriers());
            seen == expected
        });
        assert_eq!(seen, expected);
    }

    /// Why its connection to `far` is not using RDMA at full speed.
    pub fn reason(&self, far: &Host) -> String {
        let reasons = self.peer(far).passed_over().into_iter();
        reasons.filter(|(it, _)| *it == Transport::Rdma).map(|(_, why)| why).collect()
    }
}
