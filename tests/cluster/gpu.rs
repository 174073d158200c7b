//! Puts and gets of GPU memory. Run them with `cargo test --test cluster -- --ignored gpu::`.

use std::time::Duration;

use kvmesh::transfer::gpu::{Buffer, Stream};
use kvmesh::{Client, Encoding, Get, Memory, Put, PutOptions, Source, Target, Tier, Transport};

use crate::packed;
use crate::support::*;

/// A paged cache on the GPU.
struct Pages(Buffer);

#[allow(unsafe_code)]
impl Pages {
    fn holding(bytes: &[u8]) -> Self {
        let buffer = Buffer::new(0, bytes.len() as u64).unwrap();
        buffer.upload(0, bytes).unwrap();
        Self(buffer)
    }

    fn runs(&self, pages: &[usize], size: usize) -> Vec<(u64, u64)> {
        pages.iter().map(|page| (self.0.address() + (page * size) as u64, size as u64)).collect()
    }

    fn source(&self, pages: &[usize], size: usize) -> Source<'_> {
        // SAFETY: the tests name only pages of the buffer, which the result borrows.
        unsafe { Source::from_raw(self.runs(pages, size), Memory::Detect) }
    }

    fn target(&self, pages: &[usize], size: usize) -> Target<'_> {
        // SAFETY: as above, and no test names a page twice.
        unsafe { Target::from_raw(self.runs(pages, size), Memory::Gpu) }
    }

    fn download(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.0.length() as usize];
        self.0.download(0, &mut bytes).unwrap();
        bytes
    }
}

/// Stores shuffled pages, and reads them back into host memory and into another GPU buffer.
fn round_trip(cluster: &Cluster, client: &Client, size: usize, transport: Transport) {
    let bytes = value("pages", size as u64, 512 * size);
    let (from, to) = (Pages::holding(&bytes), Pages::holding(&vec![0; bytes.len()]));
    let mut pages: Vec<_> = (0..512).collect();
    fastrand::Rng::with_seed(size as u64).shuffle(&mut pages);
    let keys = keys(&format!("{transport}/{size}"), 16);
    let objects = || keys.iter().zip(pages.chunks(32));

    let puts: Vec<_> = objects().map(|(key, at)| Put::new(key, from.source(at, size))).collect();
    for stored in client.put_batch(&puts, &PutOptions::default()) {
        assert_eq!(stored.unwrap().transport, Some(transport));
    }
    let mut gets: Vec<_> = objects().map(|(key, at)| Get::new(key, to.target(at, size))).collect();
    for fetched in client.get_batch(&mut gets) {
        assert_eq!(fetched.unwrap().transport, Some(transport));
    }
    assert!(to.download() == bytes, "{size}-byte pages over {transport}");

    let first: Vec<_> = pages[..32].iter().map(|page| &bytes[page * size..][..size]).collect();
    assert!(cluster.client_over("tcp").get(&keys[0]).unwrap() == first.concat());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn shuffled_pages_round_trip_through_host_memory() {
    let cluster = Cluster::start(1, &["512MiB"]);
    for transport in [Transport::Shm, Transport::Tcp] {
        for size in [1001, 32 * KIB, 256 * KIB] {
            round_trip(&cluster, &cluster.client_over(&transport.to_string()), size, transport);
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
#[allow(unsafe_code)]
fn every_part_of_a_large_batch_follows_its_stream() {
    const PAGE: usize = 32 * KIB;
    let (cluster, stream) = (packed::start(1, &["1GiB"]), Stream::new(0).unwrap());
    let bytes = bf16(1, 448 * MIB);
    let (from, to) = (Pages::holding(&bytes), Pages::holding(&vec![0; bytes.len()]));
    let mut pages: Vec<_> = (0..bytes.len() / PAGE).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut pages);
    // SAFETY: the stream outlives the client.
    let client = unsafe { cluster.client().with_raw_stream(stream.handle()) };
    for encoding in [Encoding::Plain, Encoding::Bf16] {
        let keys = keys(&format!("{encoding:?}"), pages.len() / 64);
        let objects = || keys.iter().zip(pages.chunks(64));
        let puts = Vec::from_iter(objects().map(|(key, at)| Put::new(key, from.source(at, PAGE))));
        let stored = client.put_batch(&puts, &PutOptions::default().encoding(encoding));
        assert!(stored.iter().all(Result::is_ok), "{stored:?}");
        // The first get sets things up, in ways that may wait for the whole device.
        for _ in 0..2 {
            stream.delay(Duration::from_millis(200)).unwrap();
            stream.fill(&to.0, 0x11).unwrap();
            let gets = objects().map(|(key, at)| Get::new(key, to.target(at, PAGE)));
            assert!(client.get_batch(&mut Vec::from_iter(gets)).iter().all(Result::is_ok));
            stream.synchronize().unwrap();
            assert!(to.download() == bytes, "{encoding:?}");
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_store_lends_gpu_memory() {
    for transport in [Transport::Nvlink, Transport::Mnnvl] {
        let mut cluster = Cluster::start(1, &[]);
        let offered = format!("{transport},tcp");
        cluster.add_store(&["--memory", "0", "--gpu", "0=256MiB", "--transport", &offered]);
        let client = cluster.client_over(&transport.to_string());
        for size in [1001, 32 * KIB] {
            round_trip(&cluster, &client, size, transport);
        }
        assert_eq!(cluster.status().stores[0].tiers[0].tier, Tier::Gpu);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
#[allow(unsafe_code)]
fn a_put_follows_the_work_queued_on_its_stream() {
    let cluster = Cluster::start(1, &["64MiB"]);
    let (pages, stream) = (Pages::holding(&vec![0; 4 * MIB]), Stream::new(0).unwrap());
    for (fill, transport) in [(0x11, "shm"), (0x22, "tcp")] {
        // SAFETY: the stream outlives the client.
        let client = unsafe { cluster.client_over(transport).with_raw_stream(stream.handle()) };
        // The first put sets things up, in ways that may wait for the whole device.
        client.replace("key", pages.source(&[0, 1, 2, 3], MIB)).unwrap();
        stream.delay(Duration::from_millis(500)).unwrap();
        stream.fill(&pages.0, fill).unwrap();
        client.replace("key", pages.source(&[3, 1, 2, 0], MIB)).unwrap();
        assert!(client.get("key").unwrap() == vec![fill; 4 * MIB], "over {transport}");
    }
}
