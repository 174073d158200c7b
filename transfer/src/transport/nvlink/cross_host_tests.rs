//! The protocol between hosts, within one process.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use kvmesh_wire::codec;
use parking_lot::Mutex;

use super::Nvlink;
use super::cross_host::OUTBOX_BYTES;
use super::share::Handles;
use crate::fence::Backing;
use crate::gpu::Buffer;
use crate::gpu::vmm::Physical;
use crate::types::{Place, Sharing};
use crate::{Batch, Engine, EngineConfig, Epoch, ErrorKind, Piece, Region, Result, Transport};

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

/// An engine that allows only tcp has no same-host socket, so its peers look like other hosts.
fn distant_engine() -> Engine {
    static HANDLES: Descriptors = Descriptors(Mutex::new(Vec::new()));
    let config = EngineConfig {
        listen: "127.0.0.1:0".parse().ok(),
        transports: Transport::Tcp.into(),
        ..EngineConfig::default()
    };
    let engine = Engine::start_with(config, |transport| match transport {
        Transport::Mnnvl => Ok(Box::new(Nvlink { transport, handles: &HANDLES })),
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
