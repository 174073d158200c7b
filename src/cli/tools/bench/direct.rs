//! Shuffled GPU pages to and from another process's buffer, with no master.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use twox_hash::XxHash3_64;

use super::args::Args;
use super::pages::{KIB, Pages};
use super::report::{Report, Unit};
use super::workload::Workload;
use crate::cli::support::children::Child;
use crate::cli::support::output::say;
use crate::transfer::gpu::Buffer;
use crate::transfer::{Batch, Engine, EngineConfig, Peer, Piece};
use crate::{Memory, Transport};

const PAGE_BYTES: [usize; 2] = [32 * KIB, 256 * KIB];
const TIMEOUT: Duration = Duration::from_secs(60);

/// Offers a GPU buffer, and answers each line of input with the hash of its bytes.
#[allow(unsafe_code)]
pub fn receive(transport: Transport, bytes: usize) -> Result<()> {
    let allocate = if transport == Transport::Mnnvl { Buffer::shareable } else { Buffer::new };
    let buffer = allocate(0, bytes as u64)?;
    let address = buffer.address();
    let mut pages = Pages { gpu: Some(buffer), ..Pages::host(bytes)? };
    let mut config = EngineConfig::default();
    config.listen = Some("127.0.0.1:0".parse()?);
    let engine = Engine::start(config)?;
    // SAFETY: the region is dropped before the pages, and they are read only between transfers.
    let _region = unsafe { engine.register(address, bytes as u64) }?;
    say!("{}", engine.address().expect("it listens"))?;
    io::stdin().lines().try_for_each(|_| say!("{}", XxHash3_64::oneshot(pages.read()?)))
}

pub fn measure(args: &Args, report: &mut Report) -> Result<()> {
    let bytes = args.bytes();
    let mut workload = Workload::new(Pages::gpu(bytes)?, Pages::gpu(bytes)?);
    for transport in [Transport::Nvlink, Transport::Mnnvl].into_iter().filter(|t| args.allows(*t)) {
        let words = [format!("--receive={transport}"), format!("--working-set={bytes}")];
        let mut receiver = Child::spawn("the receiver", ["bench", &words[0], &words[1]])?;
        let mut config = EngineConfig::default();
        config.transports = transport.into();
        let engine = Engine::start(config)?;
        let peer = engine.peer(&receiver.address()?, None);
        for page_bytes in PAGE_BYTES {
            for round in 0..=args.rounds {
                let speeds = there_and_back(&peer, &mut workload, page_bytes)?;
                receiver.write_line("")?;
                let hash = XxHash3_64::oneshot(&workload.from.host).to_string();
                ensure!(receiver.read_line()? == hash, "wrong bytes reached the receiver");
                if round > 0 {
                    let case = format!("GPU to GPU, pages of {} KiB", page_bytes / KIB);
                    report.add(&case, Some(transport), Unit::GigabytesPerSecond, speeds, None);
                }
            }
        }
    }
    Ok(())
}

/// Writes all pages in one batch and reads them back in another.
#[allow(unsafe_code)]
fn there_and_back(peer: &Peer, workload: &mut Workload, page_bytes: usize) -> Result<[f64; 2]> {
    let (bytes, deadline) = (workload.from.host.len(), Instant::now() + TIMEOUT);
    let region = peer.regions(deadline)?[0].id;
    let pages = workload.pieces(bytes / page_bytes, page_bytes, true);
    workload.refresh()?;
    let pieces = |local: &Pages| -> Vec<_> {
        let base = local.gpu.as_ref().expect("these pages are on the GPU").address();
        let piece = |at| Piece { local: base + at, remote: at, length: page_bytes as u64 };
        pages.iter().map(|page| piece(page.start as u64)).collect()
    };
    let speed = |mut batch: Batch| {
        batch.memory = Memory::Gpu;
        let started = Instant::now();
        // SAFETY: the pieces lie within the workload's GPU buffers, which nothing else is using.
        unsafe { peer.transfer(&batch) }?;
        anyhow::Ok(bytes as f64 / started.elapsed().as_secs_f64() / 1e9)
    };
    let write = speed(Batch::write(region, &pieces(&workload.from), deadline))?;
    let read = speed(Batch::read(region, &pieces(&workload.to), deadline))?;
    workload.verify(bytes).map(|()| [write, read])
}
