//! The engine: its start, its regions and fences, its upkeep and its end.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, Sender};
use kvmesh_wire::handshake::{Greeter, Role};
use kvmesh_wire::{Address, Epoch, Incarnation, RegionId, Trust};
use parking_lot::Mutex;

use crate::crew::Crew;
use crate::keeper::Keeper;
use crate::memory::{self, SharedMemory};
use crate::notice::Notices;
use crate::patience::Patience;
use crate::peer::Peers;
use crate::region::{Backing, Entry, Place, Sharing};
use crate::seam::{self, Driver};
use crate::server::{self, Server};
use crate::threads::{Origin, Threads, cores, poll_until};
use crate::{
    Cancel, Error, ErrorKind, Notice, Peer, Prepared, Region, RegionInfo, Result, Transport,
    Transports, gpu,
};

/// How often dead links and mappings are looked for.
const UPKEEP_INTERVAL: Duration = Duration::from_millis(200);

/// Beyond this many threads, copies are bound by memory and not by cores.
const MAX_COPY_THREADS: usize = 16;

/// The most threads that drive further TCP streams for callers.
const MAX_SEND_HELPERS: usize = 64;

/// How an [`Engine`] is set up.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EngineConfig {
    /// Where peers connect. With `None` it accepts nobody; port 0 takes a free port.
    pub listen: Option<Address>,
    /// Where peers are told to connect, if that differs. Port 0 stands for the listening port. The
    /// default is the listening address, or this host's name if that is every interface.
    pub advertise: Option<Address>,
    /// Whom it talks to.
    pub trust: Trust,
    /// The transports that it may use and offer.
    pub transports: Transports,
    /// The RDMA ports that it may use, such as `mlx5_0,mlx5_1:2`. The default is those in
    /// `KVMESH_RDMA_DEVICES`, or else all.
    pub rdma_devices: Option<String>,
}

/// What an engine's threads, peers and regions share.
pub(crate) struct Core {
    pub greeter: Greeter,
    pub transports: Transports,
    /// Every transport in order of preference, with its driver or the reason that it has none.
    pub drivers: Vec<(Transport, seam::Started)>,
    pub keeper: Arc<Keeper>,
    pub peers: Peers,
    pub notices: Notices,
    pub copiers: Crew,
    pub senders: Crew,
    pub threads: Threads,
    pub closed: Cancel,
    pub origin: Origin,
    next_region: AtomicU64,
}

impl Core {
    pub fn running_drivers(&self) -> impl Iterator<Item = &dyn Driver> {
        self.drivers.iter().filter_map(|(_, driver)| driver.as_deref().ok())
    }

    pub fn check_open(&self) -> Result<()> {
        self.origin.check().and_then(|()| Patience::while_open(&self.closed).check())
    }
}

/// Moves bytes between this process and its peers. Clones share one engine, which closes when the
/// last is dropped.
#[derive(Clone)]
pub struct Engine(Arc<Running>);

struct Running {
    core: Arc<Core>,
    address: Option<Address>,
    server: Option<Arc<Server>>,
    /// Dropped to end the upkeep thread.
    upkeep: Mutex<Option<Sender<()>>>,
}

impl Engine {
    /// Starts an engine. It touches no GPU until it is given GPU memory.
    pub fn start(config: EngineConfig) -> Result<Self> {
        let (allowed, rdma_devices) = (config.transports, config.rdma_devices.clone());
        Self::start_with(config, |transport| match allowed.contains(transport) {
            true => seam::start(transport, rdma_devices.as_deref()),
            false => Err(format!("the allowed transports are {allowed}")),
        })
    }

    pub(crate) fn start_with(
        config: EngineConfig,
        start: impl Fn(Transport) -> seam::Started,
    ) -> Result<Self> {
        let EngineConfig { listen, advertise, trust, transports, .. } = config;
        let bound = listen.as_ref().map(|address| server::bind(address, &trust)).transpose()?;
        let address = listen.zip(bound.as_ref()).map(|(listen, (_, bound))| {
            let address = advertise.unwrap_or_else(|| {
                let name = format!("{}:0", rustix::system::uname().nodename().to_string_lossy());
                name.parse().ok().filter(|_| bound.ip().is_unspecified()).unwrap_or(listen)
            });
            if address.port() == 0 { address.with_port(bound.port()) } else { address }
        });

        let (threads, incarnation) = (Threads::new(), Incarnation::mint());
        let core = Arc::new(Core {
            greeter: Greeter::new(trust, Role::Engine, incarnation),
            transports,
            drivers: Transport::PREFERRED.map(|transport| (transport, start(transport))).into(),
            keeper: Arc::default(),
            peers: Peers::default(),
            notices: Notices::default(),
            copiers: Crew::new("copy", cores().min(MAX_COPY_THREADS) - 1, threads.clone()),
            senders: Crew::new("send", MAX_SEND_HELPERS, threads.clone()),
            threads,
            closed: Cancel::default(),
            origin: Origin::here(),
            // A random start keeps ids apart across restarts, and 52 bits keep them exact in JSON.
            next_region: AtomicU64::new((incarnation.to_bits() as u64) & ((1 << 52) - 1)),
        });
        let (upkeep, stopped) = crossbeam_channel::bounded(0);
        let upkeep = Mutex::new(Some(upkeep));
        let mut running = Running { core: core.clone(), address, server: None, upkeep };
        running.server = bound.map(|(socket, _)| Server::start(&core, socket)).transpose()?;
        running.core.threads.spawn("upkeep", move || {
            while stopped.recv_timeout(UPKEEP_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                core.keeper.sweep();
                core.peers.tend();
                core.threads.reap();
            }
        })?;
        Ok(Self(Arc::new(running)))
    }

    /// Where peers reach it, if it listens.
    pub fn address(&self) -> Option<Address> {
        self.0.address.clone()
    }

    /// What tells it from every other engine, past or future.
    pub fn incarnation(&self) -> Incarnation {
        self.0.core.greeter.incarnation
    }

    /// Allocates zeroed host memory, all resident, which peers on this host can map.
    pub fn allocate(&self, bytes: u64) -> Result<Region> {
        self.check_range(1, bytes)?;
        let memory = SharedMemory::resident(bytes, &self.0.core.copiers)?;
        self.add(
            memory.mapping.address(),
            bytes,
            (Place::Host, Sharing::Memfd),
            Backing::Host(memory),
        )
    }

    /// Allocates zeroed memory on a GPU, which peers' GPUs can map. It is VMM memory if `mnnvl` is
    /// allowed and the device has it.
    pub fn allocate_gpu(&self, device: u32, bytes: u64) -> Result<Region> {
        self.check_range(1, bytes)?;
        let vmm =
            self.0.core.transports.contains(Transport::Mnnvl) && gpu::vmm::is_supported(device)?;
        let memory = if vmm {
            gpu::Buffer::shareable(device, bytes)
        } else {
            gpu::Buffer::new(device, bytes)
        }?;
        let address = memory.address();
        self.add(address, bytes, gpu::describe(address, bytes)?, Backing::Gpu { _memory: memory })
    }

    /// Lets peers reach the caller's own host or GPU memory. Regions may not overlap.
    ///
    /// # Safety
    /// The range is readable and writable, and stays so until the region is dropped. Peers may
    /// change it at any moment until then.
    pub unsafe fn register(&self, address: u64, length: u64) -> Result<Region> {
        self.check_range(address, length)?;
        self.add(address, length, describe_foreign(address, length)?, Backing::Borrowed)
    }

    /// Makes the caller's memory faster to use as the local side of transfers. Transfers work
    /// without this.
    ///
    /// # Safety
    /// The range stays allocated until the result is dropped.
    pub unsafe fn prepare(&self, address: u64, length: u64) -> Result<Prepared> {
        self.check_range(address, length)?;
        self.prepare_in(address, length, describe_foreign(address, length)?.0)
    }

    /// The engine at `address`. Nothing connects until it is used. With `expected`, only that
    /// incarnation will do; without, it is whoever listens there at the time.
    pub fn peer(&self, address: &Address, expected: Option<Incarnation>) -> Peer {
        Peers::get(&self.0.core, address, expected)
    }

    /// Refuses writes under `epoch` from now on, and says whether nothing of it can land any more.
    /// It never blocks: ask again until it is true, which it becomes once the writer's copies in
    /// flight have ended or the writer is dead.
    pub fn fence(&self, epoch: Epoch) -> bool {
        self.0.core.origin.is_here() && self.0.core.keeper.fence(epoch)
    }

    /// Cuts `peer` off, and returns once nothing that it has begun can land and none of its notices
    /// can be added to those waiting. Its calls fail until it has seen that and called
    /// [`Peer::resume`]. After an error, the memory that it was writing must not be reused yet.
    pub fn revoke(&self, peer: Incarnation, deadline: Instant) -> Result<()> {
        let core = &self.0.core;
        core.origin.check()?;
        core.keeper.revoke(peer);
        core.notices.settle();
        if poll_until(Some(deadline), || core.keeper.cut_revoked(peer)) {
            return Ok(());
        }
        let text = "the peer is paused in mid-copy; keep its pages and revoke again, or end it";
        Err(Error::new(ErrorKind::TimedOut, text))
    }

    /// Takes the oldest notice from a peer, or `None` if there is none by `deadline`.
    pub fn next_notice(&self, deadline: Instant) -> Result<Option<Notice>> {
        let core = &self.0.core;
        core.origin.check()?;
        match core.notices.next(deadline, &core.closed) {
            None => core.check_open().map(|()| None),
            notice => Ok(notice),
        }
    }

    /// Refuses peers, fails the calls in progress and stops the engine's threads. Its regions stay
    /// valid as local memory.
    pub fn close(&self) {
        self.0.close();
    }

    fn check_range(&self, address: u64, length: u64) -> Result<()> {
        self.0.core.check_open()?;
        if address == 0 || length == 0 || address.checked_add(length).is_none() {
            let text = "memory needs an address above 0 and a size of at least 1 byte that fits";
            return Err(Error::invalid(format_args!("{text}; {length} bytes were asked for")));
        }
        Ok(())
    }

    fn prepare_in(&self, address: u64, length: u64, place: Place) -> Result<Prepared> {
        let drivers = self.0.core.running_drivers();
        let each = drivers.filter_map(|driver| driver.prepare(address, length, place).transpose());
        Ok(Prepared { preparations: each.collect::<Result<_>>()?, origin: self.0.core.origin })
    }

    pub(crate) fn add(
        &self,
        address: u64,
        length: u64,
        kind: (Place, Sharing),
        backing: Backing,
    ) -> Result<Region> {
        let (core, (place, sharing)) = (self.0.core.clone(), kind);
        let id = RegionId(core.next_region.fetch_add(1, Ordering::Relaxed));
        let entry =
            Arc::new(Entry { info: RegionInfo { id, address, length, place, sharing }, backing });
        let prepared = Some(self.prepare_in(address, length, place)?);
        core.keeper.insert(entry.clone())?;
        core.running_drivers().for_each(|driver| driver.expose(&entry.info));
        Ok(Region { entry, core, prepared })
    }
}

/// What the caller's memory is. A wild address is refused here, before a peer can meet it.
fn describe_foreign(address: u64, length: u64) -> Result<(Place, Sharing)> {
    let kind = gpu::describe(address, length)?;
    if kind.0 == Place::Host && !memory::is_mapped(address, length) {
        let text = "are not all memory of this process; check the address and the size";
        return Err(Error::invalid(format_args!("the {length} bytes at {address:#x} {text}")));
    }
    Ok(kind)
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.incarnation()).field(&self.0.address).finish()
    }
}

impl Running {
    fn close(&self) {
        let core = &self.core;
        if !core.origin.is_here() {
            std::mem::forget(core.clone());
            return;
        }
        let mut upkeep = self.upkeep.lock();
        if upkeep.take().is_none() {
            return;
        }
        core.closed.cancel();
        core.keeper.close();
        self.server.iter().for_each(|server| server.stop());
        core.notices.settle();
        core.copiers.dismiss();
        core.senders.dismiss();
        core.threads.join();
        core.peers.clear();
        core.running_drivers().for_each(Driver::close);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.close();
    }
}
