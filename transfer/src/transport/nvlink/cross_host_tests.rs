//! The protocol between hosts, within one process.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvmesh_wire::codec;
use kvmesh_wire::credential::{CredentialId, Principal};
use parking_lot::Mutex;

use super::cross_host::{MAX_PULL_PIECES, OUTBOX_BYTES};
use super::message::{GpuRequest, Pull};
use super::share::Handles;
use super::{Nvlink, process_identity};
use crate::fence::{Backing, FencingToken, Refusal, RegionEntry, RegionTable, Rights};
use crate::gpu::Buffer;
use crate::gpu::vmm::Physical;
use crate::transport::{Caller, Channel, Driver, Reply, Service};
use crate::types::{Place, Sharing};
use crate::{
    Batch, Engine, EngineConfig, Epoch, ErrorKind, Incarnation, Piece, Region, RegionId,
    RegionInfo, Result, Transport,
};

const PATIENCE: Duration = Duration::from_secs(300);

/// Stands in for fabric handles within one process, where the host has none.
struct Descriptors(Mutex<Vec<OwnedFd>>);

impl Handles for Descriptors {
    fn export(&self, memory: &Physical) -> Result<Vec<u8>> {
        let mut exported = self.0.lock();
        exported.push(memory.export_descriptor()?);
        Ok(codec::encode(&(exported.len() as u64 - 1)))
    }

    fn import(&self, handle: &[u8]) -> Result<Physical> {
        Physical::import_descriptor(
            self.0.lock()[codec::decode::<u64>(handle).unwrap() as usize].as_fd(),
        )
    }
}

static HANDLES: Descriptors = Descriptors(Mutex::new(Vec::new()));
const MNNVL: Nvlink = Nvlink { transport: Transport::Mnnvl, handles: &HANDLES };

/// Offers what release 0.1.0 does, and so is asked to pull into one region at a time.
struct FirstRelease;

impl Driver for FirstRelease {
    fn offer(&self) -> Vec<u8> {
        process_identity()
    }

    fn channel(&self, offer: &[u8], same_host: bool) -> Result<Box<dyn Channel>, String> {
        MNNVL.channel(offer, same_host)
    }

    fn service(&self, caller: Caller) -> Option<Box<dyn Service>> {
        Some(Box::new(PullsOne(MNNVL.service(caller)?)))
    }
}

struct PullsOne(Box<dyn Service>);

impl Service for PullsOne {
    fn answer(&mut self, request: &[u8]) -> Result<Reply, Refusal> {
        match codec::decode(request)? {
            GpuRequest::PullMany(..) => Err(Refusal::Invalid("an unknown request".into())),
            _ => self.0.answer(request),
        }
    }
}

fn distant_engine() -> Engine {
    distant_engine_with(|| Box::new(MNNVL))
}

/// An engine that allows only tcp has no same-host socket, so its peers look like other hosts.
fn distant_engine_with(driver: fn() -> Box<dyn Driver>) -> Engine {
    let config = EngineConfig {
        listen: "127.0.0.1:0".parse().ok(),
        transports: Transport::Tcp.into(),
        ..EngineConfig::default()
    };
    let engine = Engine::start_with(config, |transport| match transport {
        Transport::Mnnvl => Ok(driver()),
        _ => Err("not under test".into()),
    });
    engine.unwrap()
}

fn fabric_region(engine: &Engine, bytes: u64) -> Region {
    let memory = Buffer::shareable(0, bytes).unwrap();
    let kind = (Place::Gpu(0), Sharing::Fabric);
    engine.add(memory.address(), bytes, kind, Backing::Gpu { _memory: memory }).unwrap()
}

mod speed {
    use super::*;

    const PAGE: u64 = 32 << 10;
    const PAGES: u64 = 16_000;

    /// The median times of a write and of a read.
    fn measure(regions: u64) -> [Duration; 2] {
        let (engine, share) = (distant_engine(), PAGES / regions);
        let far: Vec<_> = (0..regions).map(|_| fabric_region(&engine, share * PAGE)).collect();
        let [source, copy] = [(); 2].map(|()| engine.allocate_gpu(0, PAGES * PAGE).unwrap());
        let mut bytes = vec![0; (PAGES * PAGE) as usize];
        fastrand::Rng::with_seed(regions).fill(&mut bytes);
        source.write(0, &bytes).unwrap();
        // A stride that is prime to the share visits each page once, and no two in a row.
        let remote = |page| far[(page / share) as usize].address() + page * 37 % share * PAGE;
        let piece = |page| Piece { local: page * PAGE, remote: remote(page), length: PAGE };
        let pieces: Vec<_> = (0..PAGES).map(piece).collect();
        let (peer, deadline) =
            (engine.peer(&engine.address().unwrap(), None), Instant::now() + PATIENCE);
        let batches = [
            (&source, Batch::write_at(&pieces, deadline)),
            (&copy, Batch::read_at(&pieces, deadline)),
        ];
        let times = batches.map(|(local, batch)| {
            let mut times = [(); 21].map(|()| {
                let start = Instant::now();
                assert_eq!(peer.transfer_region(local, &batch).unwrap(), Transport::Mnnvl);
                start.elapsed()
            });
            *times.select_nth_unstable(10).1
        });
        let mut seen = vec![0; bytes.len()];
        copy.read(0, &mut seen).unwrap();
        assert!(seen == bytes);
        times
    }

    #[test]
    #[ignore = "a benchmark that needs an NVIDIA GPU"]
    fn regions_mnnvl_between_hosts() {
        let (one, many) = (measure(1), measure(160));
        println!("\nwrite and read: {one:.1?} in one region, {many:.1?} in 160");
        assert!(many[0] <= 2 * one[0] && many[1] <= 2 * one[1]);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn between_hosts_writes_are_pulled_and_reads_confirmed() {
    const BYTES: u64 = OUTBOX_BYTES + (8 << 20);
    let engine = distant_engine();
    let far = fabric_region(&engine, BYTES);
    let [source, copy] = [(); 2].map(|()| engine.allocate_gpu(0, BYTES).unwrap());
    let bytes: Vec<u8> = (0..BYTES).map(|at| (at % 251) as u8).collect();
    source.write(0, &bytes).unwrap();

    let pieces = [
        Piece { local: 0, remote: BYTES - 777, length: 777 },
        Piece { local: 777, remote: 0, length: BYTES - 777 },
    ];
    let (peer, deadline) =
        (engine.peer(&engine.address().unwrap(), None), Instant::now() + PATIENCE);
    let epoch = Epoch { cluster: kvmesh_wire::ClusterId::mint(), shard: 0, term: 1, serial: 1 };
    let write = Batch { epoch: Some(epoch), ..Batch::write(far.id(), &pieces, deadline) };
    let read = Batch::read(far.id(), &pieces, deadline);
    assert_eq!(peer.transfer_region(&source, &write).unwrap(), Transport::Mnnvl);
    assert_eq!(peer.transfer_region(&copy, &read).unwrap(), Transport::Mnnvl);
    let mut seen = vec![0; BYTES as usize];
    far.read(0, &mut seen).unwrap();
    assert!(seen == [&bytes[777..], &bytes[..777]].concat());
    copy.read(0, &mut seen).unwrap();
    assert!(seen == bytes);

    assert!(engine.fence(epoch));
    assert_eq!(peer.transfer_region(&source, &write).unwrap_err().kind(), ErrorKind::Fenced);
    drop(far);
    assert_eq!(peer.transfer_region(&copy, &read).unwrap_err().kind(), ErrorKind::Stale);
}

/// Writes and reads one batch over five regions, each with pieces of these lengths in reverse order.
fn round_trip_to_many(engine: &Engine, lengths: &[u64]) {
    let share: u64 = lengths.iter().sum();
    let mut far: Vec<_> = (0..5).map(|_| fabric_region(engine, share)).collect();
    let [source, copy] = [(); 2].map(|()| engine.allocate_gpu(0, 5 * share).unwrap());
    let mut bytes = vec![0; 5 * share as usize];
    fastrand::Rng::with_seed(share).fill(&mut bytes);
    source.write(0, &bytes).unwrap();
    let (mut pieces, mut local) = (Vec::new(), 0);
    for region in &far {
        let mut remote = region.address() + share;
        for &length in lengths {
            remote -= length;
            pieces.push(Piece { local, remote, length });
            local += length;
        }
    }

    let (peer, deadline) =
        (engine.peer(&engine.address().unwrap(), None), Instant::now() + PATIENCE);
    let epoch = Epoch { cluster: kvmesh_wire::ClusterId::mint(), shard: 0, term: 1, serial: 1 };
    let (write, read) = (Batch::write_at(&pieces, deadline), Batch::read_at(&pieces, deadline));
    let in_epoch = Batch { epoch: Some(epoch), ..write };
    assert_eq!(peer.transfer_region(&source, &in_epoch).unwrap(), Transport::Mnnvl);
    assert_eq!(peer.transfer_region(&copy, &read).unwrap(), Transport::Mnnvl);
    let mut seen = vec![0; bytes.len()];
    for (region, own) in far.iter().zip(pieces.chunks(lengths.len())) {
        region.read(0, &mut seen[..share as usize]).unwrap();
        for &Piece { local, remote, length } in own {
            let landed = &seen[(remote - region.address()) as usize..][..length as usize];
            assert!(landed == &bytes[local as usize..][..length as usize], "at {local}");
        }
    }
    copy.read(0, &mut seen).unwrap();
    assert!(seen == bytes);

    assert!(engine.fence(epoch));
    assert_eq!(peer.transfer_region(&source, &in_epoch).unwrap_err().kind(), ErrorKind::Fenced);
    // The read goes first, while the list of regions and the imports are still cached.
    far.remove(3);
    for batch in [read, write] {
        assert_eq!(peer.transfer_region(&copy, &batch).unwrap_err().kind(), ErrorKind::Invalid);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn between_hosts_a_batch_over_many_regions_may_exceed_one_pull() {
    round_trip_to_many(&distant_engine(), &[777, OUTBOX_BYTES / 4, 100_000]);
    round_trip_to_many(&distant_engine(), &[33; 20_000]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn between_hosts_the_first_release_pulls_many_regions_in_turn() {
    round_trip_to_many(&distant_engine_with(|| Box::new(FirstRelease)), &[777, 100_000]);
}

/// No memory is behind the regions, so each pull must be refused before it reaches a GPU.
#[test]
fn a_pull_with_one_bad_region_is_refused_whole_and_holds_up_no_fence() {
    const BYTES: u64 = OUTBOX_BYTES;
    let regions = Arc::new(RegionTable::default());
    for (id, place) in (1..).zip([Place::Gpu(0), Place::Gpu(0), Place::Gpu(1), Place::Host]) {
        let (address, sharing) = (id * BYTES, Sharing::Fabric);
        let info = RegionInfo { id: RegionId(id), address, length: BYTES, place, sharing };
        regions.insert(Arc::new(RegionEntry { info, backing: Backing::Borrowed })).unwrap();
    }
    let principal = Principal::Credential(CredentialId(1));
    let caller = Caller {
        served: Arc::default(),
        incarnation: Incarnation::mint(),
        same_host: false,
        rights: Rights { principal, read_only: false, from: "a test".into() },
        regions: regions.clone(),
    };
    let mut service = MNNVL.service(caller).unwrap();
    let epoch = Epoch { cluster: kvmesh_wire::ClusterId::mint(), shard: 0, term: 1, serial: 1 };
    let cases = [
        (2, (BYTES - 1, 2), 1, "outside"),
        (2, (u64::MAX, 2), 1, "outside"),
        (2, (0, u64::MAX), 1, "outside"),
        (2, (0, BYTES), 1, "outside"),
        (3, (0, 1), 1, "several devices"),
        (4, (0, 1), 1, "several devices"),
        (5, (0, 1), 1, "gone"),
        (2, (0, 0), MAX_PULL_PIECES, "too many regions"),
    ];
    for (region, extent, times, cause) in cases {
        let token = FencingToken { epoch: Some(epoch), revocation_nonce: 0 };
        let extents = vec![(0, 1)];
        let first = Pull { region: RegionId(1), token, outbox: 1, handle: Vec::new(), extents };
        let request = GpuRequest::PullMany(first, vec![(RegionId(region), vec![extent]); times]);
        let error = crate::Error::from(service.answer(&codec::encode(&request)).err().unwrap());
        assert!(error.to_string().contains(cause), "{region} {extent:?}: {error}");
    }
    assert!(regions.fence(epoch));
}
