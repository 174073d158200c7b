//! The engine: start-up, regions, fences and shutdown. Only this file names the transports.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, Sender};
use kvmesh_wire::credential::SecretKey;
use kvmesh_wire::handshake::{Greeter, Role};
use kvmesh_wire::keyring::{Keyring, incarnation_of};
use kvmesh_wire::tls::Tls;
use kvmesh_wire::{Address, Epoch, ForkGuard, Incarnation, RegionId, TlsOptions, Trust};
use parking_lot::Mutex;

use crate::codec::Codec;
use crate::control::{self, LocalEngine, Server};
use crate::fence::{Backing, KeptMemory, RegionEntry};
use crate::peer::Peers;
use crate::sys::memfd::{self, SharedMemory};
use crate::sys::threads::poll_until;
use crate::transport::{Driver, Started, Workers, nvlink, rdma, shm, tcp};
use crate::types::{Place, Sharing, check_not_forked};
use crate::{
    Cancel, Error, ErrorKind, MemoryDir, Notice, Peer, Prepared, Region, RegionInfo, Result,
    Transport, Transports, gpu,
};

/// How often dead connections and mappings are released.
const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(200);

/// How an [`Engine`] is set up.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EngineConfig {
    /// Where peers connect. With `None` it accepts nobody; port 0 takes a free port.
    pub listen: Option<Address>,
    /// Where peers are told to connect, if that differs. Port 0 stands for the listening port. The
    /// default is the listening address, or this host's name if that is every interface.
    pub advertise: Option<Address>,
    /// The cluster token, and whether it may listen beyond loopback without one.
    pub trust: Trust,
    /// The certificates that encrypt its TCP connections: none by default.
    pub tls: TlsOptions,
    /// The transports that it may use and offer.
    pub transports: Transports,
    /// The RDMA ports that it may use, such as `mlx5_0,mlx5_1:2`. The default is those in
    /// `KVMESH_RDMA_DEVICES`, or else all.
    pub rdma_devices: Option<String>,
}

/// A region that has outlived the store that made it.
pub struct TakenOver {
    /// The memory, with its contents.
    pub region: Region,
    /// The NUMA node that it is bound to.
    pub node: Option<u32>,
    /// The engines that had it before, each with its id for the region.
    pub earlier_runs: Vec<(Incarnation, RegionId)>,
}

/// Moves bytes between this process and its peers. Clones share one engine, which closes when the
/// last is dropped.
#[derive(Clone)]
pub struct Engine(Arc<Running>);

struct Running {
    local: Arc<LocalEngine>,
    peers: Arc<Peers>,
    seed: SecretKey,
    next_region: AtomicU64,
    address: Option<Address>,
    server: Option<Arc<Server>>,
    /// Dropped to end the maintenance thread.
    maintenance: Mutex<Option<Sender<()>>>,
}

impl Engine {
    /// Starts an engine. It touches no GPU until it is given GPU memory.
    pub fn start(config: EngineConfig) -> Result<Self> {
        let (allowed, rdma_devices) = (config.transports, config.rdma_devices.clone());
        Self::start_with(config, |transport| match allowed.contains(transport) {
            true => start_driver(transport, rdma_devices.as_deref()),
            false => Err(format!("the allowed transports are {allowed}")),
        })
    }

    pub(crate) fn start_with(
        config: EngineConfig,
        start: impl Fn(Transport) -> Started,
    ) -> Result<Self> {
        let EngineConfig { listen, advertise, trust, tls, transports, .. } = config;
        let tls = Tls::load(&tls).map_err(Error::invalid)?;
        let bound = listen.as_ref().map(|address| control::bind(address, &trust)).transpose()?;
        let address = listen.zip(bound.as_ref()).map(|(listen, (_, bound))| {
            let address = advertise.unwrap_or_else(|| {
                let name = format!("{}:0", rustix::system::uname().nodename().to_string_lossy());
                name.parse().ok().filter(|_| bound.ip().is_unspecified()).unwrap_or(listen)
            });
            if address.port() == 0 { address.with_port(bound.port()) } else { address }
        });

        let seed = SecretKey::mint()?;
        let incarnation = incarnation_of(&seed);
        let local = Arc::new(LocalEngine {
            greeter: Greeter { tls, ..Greeter::new(trust, Role::Engine, incarnation) },
            forbidden: Mutex::default(),
            transports,
            drivers: Transport::PREFERRED.map(|transport| (transport, start(transport))).into(),
            regions: Arc::default(),
            served: Arc::default(),
            notices: Default::default(),
            workers: Workers::new(),
            fork: ForkGuard::new(),
        });
        let (peers, (maintenance, stopped)) =
            (Arc::<Peers>::default(), crossbeam_channel::bounded(0));
        let mut running = Running {
            local: local.clone(),
            peers: peers.clone(),
            seed,
            // A random start keeps ids apart across restarts, and 52 bits keep them exact in JSON.
            next_region: AtomicU64::new((incarnation.to_bits() as u64) & ((1 << 52) - 1)),
            address,
            server: None,
            maintenance: Mutex::new(Some(maintenance)),
        };
        running.server = bound.map(|(socket, _)| Server::start(&local, socket)).transpose()?;
        let server = running.server.clone();
        running.local.workers.threads.spawn("maintain", move || {
            while stopped.recv_timeout(MAINTENANCE_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if let (Some(server), Some(keyring)) = (&server, local.greeter.keyring.get()) {
                    server.end_lapsed(&keyring);
                }
                local.regions.maintain();
                peers.maintain();
                local.workers.threads.reap();
            }
        })?;
        Ok(Self(Arc::new(running)))
    }

    /// Where peers reach it, if it listens.
    pub fn address(&self) -> Option<Address> {
        self.0.address.clone()
    }

    /// Its random id, which no other engine has, even after a restart at the same address.
    pub fn incarnation(&self) -> Incarnation {
        self.0.local.greeter.incarnation
    }

    /// Allocates zeroed host memory, all resident, which peers on this host can map.
    pub fn allocate(&self, bytes: u64) -> Result<Region> {
        self.allocate_on(None, bytes)
    }

    /// [`Self::allocate`] with the pages bound to a NUMA node. The caller has checked that the node
    /// has room: see [`numa::nodes`](crate::numa::nodes).
    #[doc(hidden)]
    pub fn allocate_on(&self, node: Option<u32>, bytes: u64) -> Result<Region> {
        self.check_range(1, bytes)?;
        let memory = SharedMemory::resident(bytes, node, &self.0.local.workers.copy)?;
        self.add(
            memory.mapping.address(),
            bytes,
            (Place::Host, Sharing::Memfd),
            Backing::Host(memory),
        )
    }

    /// [`Self::allocate_on`] for memory that outlives this process, after [`Self::take_over`] has
    /// found none in `directory`.
    #[doc(hidden)]
    pub fn allocate_in(
        &self,
        directory: &MemoryDir,
        node: Option<u32>,
        bytes: u64,
    ) -> Result<Region> {
        self.check_range(1, bytes)?;
        self.add_kept(KeptMemory::create(directory, bytes, node, &self.0.local.workers.copy)?)
    }

    /// The regions that an earlier store left in `directory`, with their contents, if they have
    /// `bytes` in all. Otherwise it empties the directory. A fence then needs
    /// [`Region::is_fenced_from_earlier_runs`] too.
    #[doc(hidden)]
    pub fn take_over(&self, directory: &MemoryDir, bytes: u64) -> Result<Vec<TakenOver>> {
        self.check_range(1, bytes)?;
        let add = |memory: KeptMemory| {
            let (node, earlier_runs) = (memory.node, memory.earlier_runs.clone());
            Ok(TakenOver { region: self.add_kept(memory)?, node, earlier_runs })
        };
        KeptMemory::take_over(directory, bytes)?.into_iter().map(add).collect()
    }

    fn add_kept(&self, memory: KeptMemory) -> Result<Region> {
        let (address, bytes) = (memory.address(), memory.region_bytes);
        let kind = (Place::Host, Sharing::Memfd);
        let region = self.add(address, bytes, kind, Backing::Kept(memory))?;
        if let Backing::Kept(memory) = &region.entry.backing {
            memory.write_label((self.incarnation(), region.id()))?;
        }
        Ok(region)
    }

    /// Allocates zeroed memory on a GPU, which peers' GPUs can map. It is VMM memory if `mnnvl` is
    /// allowed and the device has it.
    pub fn allocate_gpu(&self, device: u32, bytes: u64) -> Result<Region> {
        self.check_range(1, bytes)?;
        let vmm =
            self.0.local.transports.contains(Transport::Mnnvl) && gpu::vmm::is_supported(device)?;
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
        let prepared = self.prepare_in(address, length, describe_foreign(address, length)?.0)?;
        self.0.local.running_drivers().for_each(|driver| driver.pin(address, length));
        Ok(prepared)
    }

    /// The engine at `address`. Nothing connects until it is used. With `expected`, only that
    /// incarnation will do; without, it is whoever listens there at the time.
    pub fn peer(&self, address: &Address, expected: Option<Incarnation>) -> Peer {
        self.0.peers.get(&self.0.local, address, expected)
    }

    /// Refuses writes under `epoch` from now on, and returns whether none of them can land any
    /// more. It never blocks, so poll it: it becomes true once the writer's copies in flight have
    /// ended or the writer is dead.
    pub fn fence(&self, epoch: Epoch) -> bool {
        !self.0.local.fork.is_inherited() && self.0.local.regions.fence(epoch)
    }

    /// Cuts `peer` off, and returns once nothing that it has begun can land and none of its notices
    /// can be added to those waiting. Its calls fail until it has seen that and called
    /// [`Peer::resume`]. After an error, the memory that it was writing must not be reused yet.
    pub fn revoke(&self, peer: Incarnation, deadline: Instant) -> Result<()> {
        let local = &self.0.local;
        check_not_forked(local.fork)?;
        local.regions.revoke(peer);
        local.notices.barrier();
        if poll_until(Some(deadline), || local.regions.abort_revoked(peer)) {
            return Ok(());
        }
        let text = "the peer is paused in mid-copy; keep its pages and revoke again, or end it";
        Err(Error::new(ErrorKind::TimedOut, text))
    }

    /// Takes the oldest notice from a peer, or `None` if there is none by `deadline`.
    pub fn next_notice(&self, deadline: Instant) -> Result<Option<Notice>> {
        let local = &self.0.local;
        check_not_forked(local.fork)?;
        match local.notices.next(deadline, &local.workers.closed) {
            None => local.check_open().map(|()| None),
            notice => Ok(notice),
        }
    }

    /// Calls `work` `copies` times, on this thread and on a pool of the engine's, and returns when
    /// all have ended. It is for kvmesh's client, whose batches go to several peers at once.
    /// This thread polls `cancel` while it waits for the others.
    ///
    /// # Panics
    /// If `work` does.
    #[doc(hidden)]
    pub fn run_parallel(&self, copies: usize, work: &(dyn Fn() + Sync), cancel: Option<&Cancel>) {
        let part = |_| {
            work();
            Ok(())
        };
        let poll = || _ = cancel.map(Cancel::is_cancelled);
        let outcome = self.0.local.workers.fan_out.run_polling(copies, &part, &poll);
        outcome.expect("only a panic fails the work");
    }

    /// Packs and unpacks for one call of kvmesh's client, after the work on `stream`.
    #[doc(hidden)]
    pub fn codec<'a>(
        &'a self,
        stream: u64,
        deadline: Instant,
        cancel: Option<&'a Cancel>,
    ) -> Codec<'a> {
        Codec::new(&self.0.local.workers, stream, deadline, cancel)
    }

    /// Stops offering the transports with these names. It is for a store, which has them from the
    /// leader.
    #[doc(hidden)]
    pub fn forbid(&self, forbidden: &[String]) {
        let local = &self.0.local;
        let is_named = |it: &Transport| forbidden.contains(&it.to_string());
        let forbidden: Vec<_> = Transport::PREFERRED.into_iter().filter(is_named).collect();
        let before = std::mem::replace(&mut *local.forbidden.lock(), forbidden.clone());
        if forbidden.iter().any(|it| !before.contains(it)) {
            self.0.server.iter().for_each(|server| server.end_all());
        }
    }

    /// Admits the credentials in `keyring`, and no others. It is for a store too.
    #[doc(hidden)]
    pub fn set_keyring(&self, keyring: Keyring) {
        self.0.local.greeter.keyring.set(keyring);
    }

    /// What shows the leader that this engine's incarnation is its own.
    #[doc(hidden)]
    pub fn seed(&self) -> SecretKey {
        self.0.seed
    }

    /// The keyring that was last set.
    #[doc(hidden)]
    pub fn keyring(&self) -> Option<Arc<Keyring>> {
        self.0.local.greeter.keyring.get()
    }

    /// The bytes that peers have read and written over `tcp`. It is for a store's metrics.
    #[doc(hidden)]
    pub fn tcp_bytes_served(&self) -> (u64, u64) {
        let served = &self.0.local.served;
        (served.read.load(Ordering::Relaxed), served.written.load(Ordering::Relaxed))
    }

    /// Refuses peers, fails the calls in progress and stops the engine's threads. Its regions stay
    /// valid as local memory.
    pub fn close(&self) {
        self.0.close();
    }

    fn check_range(&self, address: u64, length: u64) -> Result<()> {
        self.0.local.check_open()?;
        if address == 0 || length == 0 || address.checked_add(length).is_none() {
            let text = "memory needs an address above 0 and a size of at least 1 byte that fits";
            return Err(Error::invalid(format_args!("{text}; {length} bytes were asked for")));
        }
        Ok(())
    }

    fn prepare_in(&self, address: u64, length: u64, place: Place) -> Result<Prepared> {
        let drivers = self.0.local.running_drivers();
        let each = drivers.filter_map(|driver| driver.prepare(address, length, place).transpose());
        Ok(Prepared { preparations: each.collect::<Result<_>>()?, fork: self.0.local.fork })
    }

    pub(crate) fn add(
        &self,
        address: u64,
        length: u64,
        kind: (Place, Sharing),
        backing: Backing,
    ) -> Result<Region> {
        let (local, (place, sharing)) = (self.0.local.clone(), kind);
        let id = RegionId(self.0.next_region.fetch_add(1, Ordering::Relaxed));
        let entry = Arc::new(RegionEntry {
            info: RegionInfo { id, address, length, place, sharing },
            backing,
        });
        let prepared = Some(self.prepare_in(address, length, place)?);
        local.regions.insert(entry.clone())?;
        local.running_drivers().for_each(|driver| driver.expose(&entry.info));
        Ok(Region { entry, local, prepared })
    }
}

/// Starts `transport` for one engine. This must be quick, and must not initialise CUDA.
fn start_driver(transport: Transport, rdma_devices: Option<&str>) -> Started {
    match transport {
        Transport::Shm => Ok(Box::new(shm::Shm)),
        Transport::Tcp => Ok(Box::new(tcp::Tcp)),
        Transport::Rdma => rdma::start(rdma_devices),
        Transport::Nvlink | Transport::Mnnvl => Ok(Box::new(nvlink::Nvlink::new(transport))),
    }
}

/// Classifies the caller's memory. An unmapped address is refused here, before a peer's access can
/// fault on it.
fn describe_foreign(address: u64, length: u64) -> Result<(Place, Sharing)> {
    let kind = gpu::describe(address, length)?;
    if kind.0 == Place::Host && !memfd::is_mapped(address, length) {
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
        let local = &self.local;
        if local.fork.is_inherited() {
            std::mem::forget((local.clone(), self.peers.clone()));
            return;
        }
        let mut maintenance = self.maintenance.lock();
        if maintenance.take().is_none() {
            return;
        }
        local.workers.closed.cancel();
        local.regions.close();
        self.server.iter().for_each(|server| server.stop());
        local.notices.barrier();
        local.workers.join();
        self.peers.clear();
        local.running_drivers().for_each(Driver::close);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.close();
    }
}
