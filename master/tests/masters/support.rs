//! Groups of masters, and the least that a client and a store must do to use them.

use std::io;
use std::net::{TcpListener, TcpStream};
use std::num::NonZeroU16;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use kvmesh_master::{Master, MasterConfig, MasterError};
use kvmesh_protocol::wire::handshake::{Greeter, HandshakeError, Role};
use kvmesh_protocol::wire::{Address, Incarnation, RegionId, Trust, frame};
use kvmesh_protocol::*;
use tempfile::TempDir;

/// Generous, because the machine may be busy. No test waits this long when all is well.
pub const DEADLINE: Duration = Duration::from_secs(60);
pub const NAMESPACE: &str = "tests";

pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + DEADLINE;
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

pub fn failure_of(master: &Master) -> MasterError {
    eventually("the master stops", || master.failure())
}

/// A free port on a loopback address that nobody else uses, so that it stays free.
pub fn fresh_address() -> Address {
    static LAST: AtomicU8 = AtomicU8::new(1);
    let [low, high, ..] = std::process::id().to_le_bytes();
    let ip = [127, high | 0x80, low, LAST.fetch_add(1, Ordering::Relaxed).clamp(1, 254)];
    TcpListener::bind((std::net::Ipv4Addr::from(ip), 0)).unwrap().local_addr().unwrap().into()
}

/// A lone master, with no clock that a slow test could run out.
pub fn config(data_dir: Option<&Path>) -> MasterConfig {
    let mut config = MasterConfig::new("127.0.0.1:0".parse().unwrap());
    config.data_dir = data_dir.map(Path::to_owned);
    let settings = &mut config.settings;
    (settings.suspect_after, settings.lost_after) = (10 * DEADLINE, 20 * DEADLINE);
    settings.writer_timeout = 10 * DEADLINE;
    config
}

/// Masters that snapshot often and keep no log for the absent.
pub struct Group {
    /// By id, from 1.
    masters: Vec<Option<Master>>,
    pub configs: Vec<MasterConfig>,
    dir: TempDir,
}

impl Group {
    pub fn start(size: u64) -> Self {
        Self::start_capped(size, None)
    }

    pub fn start_capped(size: u64, max_cluster_version: Option<NonZeroU16>) -> Self {
        let mut group = Self { masters: vec![], configs: vec![], dir: TempDir::new().unwrap() };
        let peers: Vec<_> = (1..=size).map(|id| Member { id, address: fresh_address() }).collect();
        peers
            .iter()
            .for_each(|peer| group.add(peer.address.clone(), peers.clone(), max_cluster_version));
        group
    }

    /// Starts a master that waits to be added.
    pub fn start_joiner(&mut self) -> Member {
        let address = fresh_address();
        self.add(address.clone(), Vec::new(), None);
        Member { id: self.masters.len() as u64, address }
    }

    fn add(&mut self, listen: Address, peers: Vec<Member>, cap: Option<NonZeroU16>) {
        let id = self.masters.len() as u64 + 1;
        let mut config = config(Some(&self.data_dir(id)));
        (config.id, config.listen, config.join) = (id, listen, peers.is_empty());
        (config.peers, config.snapshot_after_bytes, config.retained_log_bytes) = (peers, 20_000, 0);
        config.http = Some("127.0.0.1:0".parse().unwrap());
        config.settings.max_cluster_version = cap;
        self.configs.push(config);
        self.masters.push(None);
        self.restart(id);
    }

    pub fn data_dir(&self, id: MasterId) -> PathBuf {
        self.dir.path().join(id.to_string())
    }

    pub fn master(&self, id: MasterId) -> &Master {
        self.masters[id as usize - 1].as_ref().unwrap()
    }

    pub fn stop(&mut self, id: MasterId) {
        self.masters[id as usize - 1] = None;
    }

    pub fn restart(&mut self, id: MasterId) {
        self.stop(id);
        let config = self.configs[id as usize - 1].clone();
        self.masters[id as usize - 1] = Some(Master::start(config).unwrap());
    }

    pub fn caller(&self) -> Caller {
        Caller::new(self.configs.iter().map(|config| config.listen.clone()).collect())
    }
}

/// A connection to one master.
pub struct Connection(pub TcpStream);

impl Connection {
    pub fn open(address: &Address, trust: Trust, role: Role) -> Result<Self, HandshakeError> {
        let mut stream = TcpStream::connect(address.to_string())?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(DEADLINE))?;
        Greeter::new(trust, role, Incarnation::mint()).call(&mut stream)?;
        Ok(Self(stream))
    }

    pub fn to(master: &Master) -> Self {
        Self::open(&master.address(), Trust::default(), Role::Client).unwrap()
    }

    pub fn send(&mut self, id: u64, request: Request) -> io::Result<()> {
        frame::write(&mut self.0, &Call { id, request: Arc::new(request) })
    }

    pub fn receive(&mut self) -> io::Result<Reply> {
        frame::read(&mut self.0)
    }

    pub fn call(&mut self, request: Request) -> io::Result<Response> {
        self.send(0, request)?;
        Ok(self.receive()?.response)
    }

    pub fn view(&mut self) -> View {
        match self.call(Request::View).unwrap() {
            Response::View(view) => view,
            other => panic!("{other:?}"),
        }
    }
}

pub fn key(number: u64) -> String {
    format!("key-{number:060}")
}

fn size(number: u64) -> u64 {
    1 + number % 1000
}

/// Calls whichever of some masters leads.
pub struct Caller {
    addresses: Vec<Address>,
    connection: Option<Connection>,
}

impl Caller {
    pub fn new(addresses: Vec<Address>) -> Self {
        Self { addresses, connection: None }
    }

    pub fn of(master: &Master) -> Self {
        Self::new(vec![master.address()])
    }

    pub fn call(&mut self, request: Request) -> Response {
        eventually("a leader answers", || {
            let mut connection = self.connection.take().or_else(|| {
                self.addresses.rotate_left(1);
                Connection::open(&self.addresses[0], Trust::default(), Role::Client).ok()
            })?;
            let response = connection.call(request.clone()).ok()?;
            (!matches!(response, Response::View(_))).then(|| {
                self.connection = Some(connection);
                response
            })
        })
    }

    pub fn status(&mut self) -> Status {
        match self.call(Request::Status) {
            Response::Status(status) => *status,
            other => panic!("{other:?}"),
        }
    }

    pub fn leader(&mut self) -> MasterId {
        self.status().masters.iter().find(|it| it.role == MasterRole::Leader).unwrap().id
    }

    /// Waits until these are the members, and all of them vote and have the whole log.
    pub fn await_members(&mut self, ids: &[MasterId]) {
        eventually("all members have caught up", || {
            let masters = self.status().masters;
            let is_level = |it: &MasterStatus| {
                matches!(it.role, MasterRole::Leader | MasterRole::Follower)
                    && it.log_index == masters[0].log_index
            };
            (masters.iter().map(|it| &it.id).eq(ids) && masters.iter().all(is_level)).then_some(())
        });
    }

    /// Changes the group, and waits out refusals that only say "not yet".
    pub fn change(&mut self, change: MemberChange) -> Result<(), String> {
        eventually("the group changes", || match self.call(Request::ChangeMember(change.clone())) {
            Response::Done => Some(Ok(())),
            Response::Refused(Refusal::Invalid(reason)) => Some(Err(reason)),
            _ => None,
        })
    }

    /// Joins a store that never polls, and is not lost within any test.
    pub fn add_store(&mut self) -> Joined {
        let engine = Engine::start();
        match self.call(Request::Join(engine.join())) {
            Response::Joined(joined) => joined,
            other => panic!("{other:?}"),
        }
    }

    /// Stores the keys with these numbers, a few at a time.
    pub fn put(&mut self, numbers: Range<u64>) {
        let Response::Epoch(epoch) = self.call(Request::OpenEpoch) else { panic!("no epoch") };
        for (batch, sequence) in numbers.collect::<Vec<_>>().chunks(25).zip(1..) {
            let id = WriteId { epoch, sequence, settled_below: sequence };
            let reserved = self.call(reserve(id, batch));
            let landings = vec![Landing::Landed; batch.len()];
            let committed = self.call(Request::Commit(Commit { id, landings }));
            assert_eq!(committed, Response::Flags(vec![true; batch.len()]), "{reserved:?}");
        }
    }

    /// Checks that these keys are stored, with their own sizes and their own memory.
    pub fn assert_has(&mut self, numbers: Range<u64>) {
        let response = self.call(locate(numbers.clone()));
        let Response::Located(located) = response else { panic!("{response:?}") };
        assert_eq!(located.found.len(), numbers.clone().count());
        let mut runs = Vec::new();
        for (number, found) in numbers.zip(located.found) {
            let Found::At(location) = found else { panic!("key {number} is {found:?}") };
            assert_eq!(location.size, size(number));
            runs.extend(location.placements[0].extents.iter().map(|it| (it.offset, it.length)));
        }
        runs.sort_unstable();
        assert!(runs.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
    }
}

pub fn reserve(id: WriteId, numbers: &[u64]) -> Request {
    let object = |&at: &u64| NewObject {
        key: key(at).as_str().into(),
        size: size(at),
        parent: Parent::Previous,
        group: None,
    };
    let terms = PutTerms::plain(NAMESPACE);
    Request::Reserve(Reserve { id, terms, objects: numbers.iter().map(object).collect() })
}

pub fn locate(numbers: Range<u64>) -> Request {
    let keys = numbers.map(key).collect();
    Request::Locate(Locate {
        namespace: NAMESPACE.into(),
        keys,
        purpose: Purpose::Get,
        hold: None,
        unpacks: true.into(),
    })
}

/// What a master sees of a store's transfer engine: a port that shakes hands.
pub struct Engine {
    address: Address,
    incarnation: Incarnation,
    is_stopping: Arc<AtomicBool>,
}

impl Engine {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, incarnation) = (listener.local_addr().unwrap().into(), Incarnation::mint());
        let engine = Self { address, incarnation, is_stopping: Arc::default() };
        let is_stopping = engine.is_stopping.clone();
        thread::spawn(move || {
            let greeter = Greeter::new(Trust::default(), Role::Engine, incarnation);
            let streams = listener.incoming().take_while(|_| !is_stopping.load(Ordering::Relaxed));
            streams.flatten().for_each(|mut stream| _ = greeter.answer(&mut stream));
        });
        engine
    }

    pub fn join(&self) -> Join {
        Join {
            address: self.address.clone(),
            incarnation: self.incarnation,
            host: "host".into(),
            labels: Default::default(),
            segments: vec![SegmentOffer { region: RegionId(1), tier: Tier::Dram, bytes: 1 << 30 }],
            disks: Vec::new(),
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        _ = TcpStream::connect(self.address.to_string());
    }
}
