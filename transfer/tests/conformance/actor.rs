//! The other process of a test: this same program, taking orders on its standard input.

use std::io::{Write, stdin, stdout};
use std::sync::mpsc;
use std::thread::JoinHandle;

use kvmesh_transfer::{Address, Batch, Engine, Epoch, Incarnation, Piece, Region, RegionId};
use kvmesh_wire::{codec, frame};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::memory::{Block, Kind, has_context};
use crate::rig::{self, soon};

pub const VARIABLE: &str = "KVMESH_SUITE_ACTOR";

/// Takes over before the test harness starts, if this process is an actor.
#[used]
#[unsafe(link_section = ".init_array")]
static TAKE_OVER: extern "C" fn() = {
    extern "C" fn take_over() {
        if std::env::var_os(VARIABLE).is_some() {
            serve();
            // The engine is still running, as in a host program that never closes it.
            std::process::exit(0);
        }
    }
    take_over
};

#[derive(Serialize, Deserialize)]
pub struct Start {
    pub transports: String,
    pub listen: Address,
    pub token: String,
}

/// One of the actor's regions.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Remote {
    pub id: RegionId,
    pub address: u64,
    pub length: u64,
}

/// Writes to all of a region of another engine.
#[derive(Clone, Serialize, Deserialize)]
pub struct Writes {
    pub from: Kind,
    pub address: Address,
    pub region: RegionId,
    pub length: u64,
    pub epoch: Option<Epoch>,
    /// If there are any, each batch writes `length` bytes at all these addresses instead.
    pub scattered_to: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Allocate(Kind, u64),
    Fill(RegionId, u64),
    Contents(RegionId),
    /// Drops the region and makes another, at the same address if the memory is registered.
    Replace(RegionId, Kind),
    /// Drops the region, and registers these offsets and lengths of its memory.
    Divide(RegionId, Vec<(u64, u64)>),
    Unregister(RegionId),
    Fence(Epoch),
    /// Waits for a notice, and answers with it and at once with these regions' contents.
    AwaitNotice(Vec<RegionId>),
    /// Writes over and over, and answers after the first time.
    Hammer(Writes),
    /// Answers with the kind of error that ended the hammering.
    AwaitFailure,
    /// Writes once from each of this many further engines, and keeps them.
    Swarm(Writes, usize),
    /// Answers with the numbers of threads, file descriptors and shared mappings.
    Census,
    /// Answers whether it has a context on this GPU.
    HasContext(u32),
    /// Lowers `RLIMIT_NOFILE`.
    LimitDescriptors(u64),
}

struct Actor {
    start: Start,
    engine: Engine,
    blocks: Vec<Block>,
    swarm: Vec<Engine>,
    hammer: Option<JoinHandle<String>>,
}

fn serve() {
    rig::raise_file_limit();
    let reply = |bytes: Vec<u8>| {
        frame::write(&mut stdout(), &ByteBuf::from(bytes)).and_then(|()| stdout().flush()).unwrap();
    };
    let start: Start = frame::read(&mut stdin()).unwrap();
    let engine = rig::start(&start.transports, Some(start.listen.clone()), &start.token);
    reply(codec::encode(&(engine.address(), engine.incarnation(), std::process::id())));
    let mut actor = Actor { start, engine, blocks: Vec::new(), swarm: Vec::new(), hammer: None };
    while let Ok(order) = frame::read(&mut stdin()) {
        reply(actor.obey(order));
    }
    std::mem::forget(actor);
}

impl Actor {
    fn obey(&mut self, order: Order) -> Vec<u8> {
        match order {
            Order::Allocate(kind, bytes) => {
                codec::encode(&self.keep(Block::new(&self.engine, kind, bytes)))
            }
            Order::Fill(id, version) => codec::encode(&self.block(id).fill(version)),
            Order::Contents(id) => codec::encode(&ByteBuf::from(self.block(id).contents())),
            Order::Replace(id, kind) => {
                let Block { region, owner } = self.take(id);
                let (address, length) = (region.address(), region.length());
                drop(region);
                let block = match owner {
                    // Freed first, so that the driver is likely to hand the address out again.
                    Some(owner) if kind.is_gpu() => {
                        drop(owner);
                        Block::new(&self.engine, kind, length)
                    }
                    Some(_) => Block { region: self.register(address, length), owner },
                    None => Block::new(&self.engine, kind, length),
                };
                codec::encode(&self.keep(block))
            }
            Order::Divide(id, parts) => {
                let Block { region, owner } = self.take(id);
                let base = region.address();
                drop(region);
                std::mem::forget(owner);
                let parts = parts.into_iter().map(|(offset, length)| {
                    self.keep(Block { region: self.register(base + offset, length), owner: None })
                });
                codec::encode(&parts.collect::<Vec<_>>())
            }
            Order::Unregister(id) => codec::encode(&drop(self.take(id))),
            Order::Fence(epoch) => codec::encode(&self.engine.fence(epoch)),
            Order::AwaitNotice(regions) => {
                let notice = self.engine.next_notice(soon()).unwrap().expect("a notice");
                let contents = regions.iter().map(|id| ByteBuf::from(self.block(*id).contents()));
                codec::encode::<(Incarnation, _, Vec<_>)>(&(
                    notice.from,
                    notice.body,
                    contents.collect(),
                ))
            }
            Order::Hammer(writes) => {
                let (engine, (landed, first)) = (self.engine.clone(), mpsc::channel());
                self.hammer = Some(std::thread::spawn(move || {
                    let source = Block::new(&engine, writes.from, writes.length);
                    source.fill(1);
                    loop {
                        match writes.run(&engine, &source.region) {
                            Ok(()) => drop(landed.send(())),
                            Err(error) => return format!("{:?}", error.kind()),
                        }
                    }
                }));
                codec::encode(&first.recv().is_ok())
            }
            Order::AwaitFailure => codec::encode(&self.hammer.take().unwrap().join().unwrap()),
            Order::Swarm(writes, engines) => {
                let source = Block::new(&self.engine, writes.from, writes.length);
                for _ in 0..engines {
                    let engine = rig::start(&self.start.transports, None, &self.start.token);
                    writes.run(&engine, &source.region).unwrap();
                    self.swarm.push(engine);
                }
                codec::encode(&())
            }
            Order::LimitDescriptors(most) => {
                let limit = Rlimit { current: Some(most), ..getrlimit(Resource::Nofile) };
                codec::encode(&setrlimit(Resource::Nofile, limit).unwrap())
            }
            Order::HasContext(device) => codec::encode(&has_context(device)),
            Order::Census => {
                let entries = |path| std::fs::read_dir(path).unwrap().count();
                let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
                let shared = maps.matches("memfd:kvmesh").count();
                codec::encode(&[entries("/proc/self/task"), entries("/proc/self/fd"), shared])
            }
        }
    }

    fn register(&self, address: u64, length: u64) -> Region {
        // SAFETY: the memory's owner is kept for as long as the region, or leaked.
        unsafe { self.engine.register(address, length) }.unwrap()
    }

    fn keep(&mut self, block: Block) -> Remote {
        let region = &block.region;
        let remote = Remote { id: region.id(), address: region.address(), length: region.length() };
        self.blocks.push(block);
        remote
    }

    fn block(&self, id: RegionId) -> &Block {
        self.blocks.iter().find(|block| block.region.id() == id).unwrap()
    }

    fn take(&mut self, id: RegionId) -> Block {
        self.blocks.extract_if(.., |block| block.region.id() == id).next().unwrap()
    }
}

impl Writes {
    fn run(&self, engine: &Engine, source: &Region) -> kvmesh_transfer::Result<()> {
        let piece = |remote: &u64| Piece { local: 0, remote: *remote, length: self.length };
        let (whole, scattered) = ([piece(&0)], Vec::from_iter(self.scattered_to.iter().map(piece)));
        let mut batch = match scattered.is_empty() {
            true => Batch::write(self.region, &whole, soon()),
            false => Batch::write_at(&scattered, soon()),
        };
        batch.epoch = self.epoch;
        engine.peer(&self.address, None).transfer_region(source, &batch).map(drop)
    }
}
