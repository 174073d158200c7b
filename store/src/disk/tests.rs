use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kvmesh_protocol::{
    Copied, DISK_BLOCK_BYTES, DiskId, Extent, Extents, OwnExtents, ReplicaId, Report,
};
use kvmesh_transfer::{Engine, EngineConfig};
use tempfile::TempDir;
use twox_hash::XxHash3_64;

use super::directory::{self, Directory};
use super::files::Files;
use super::index::{Index, key_of};
use super::space::{FreeSpace, footprint};
use super::{Disk, Job};
use crate::StoreConfig;
use crate::segments::Segments;

const MIB: u64 = 1 << 20;

/// A replica that was written: its number, size and checksum.
type Written = (u64, u64, u64);

fn replica(serial: u64) -> ReplicaId {
    ReplicaId { shard: 0, term: 3, serial }
}

fn value(serial: u64, size: u64) -> Vec<u8> {
    let word = |at: u64| XxHash3_64::oneshot_with_seed(serial, &at.to_le_bytes());
    let mut bytes = vec![0; footprint(size) as usize];
    for (at, run) in (0..).zip(bytes.chunks_mut(64)) {
        run[..8].copy_from_slice(&word(at).to_le_bytes());
    }
    bytes.truncate(size as usize);
    bytes
}

/// Memory to copy from and to, and a directory for a disk.
struct Fixture {
    segments: Arc<Segments>,
    directory: TempDir,
    _engine: Engine,
}

impl Fixture {
    fn new() -> Self {
        let engine = Engine::start(EngineConfig::default()).unwrap();
        let config = StoreConfig::new("127.0.0.1:1".parse().unwrap(), 16 * MIB);
        let segments = Arc::new(Segments::allocate(&engine, &config).unwrap());
        Self { segments, directory: TempDir::new().unwrap(), _engine: engine }
    }

    fn open(&self, bytes: u64) -> Disk {
        Disk::open(self.directory.path(), bytes).unwrap()
    }

    fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Lays objects out in memory, each in two extents with the second half first.
    fn places(&self, sizes: impl Iterator<Item = u64>) -> Vec<OwnExtents> {
        let (region, mut end) = (self.segments.offers()[0].region, 0);
        let place = |size: u64| {
            let (first, second) = (size / 2, size - size / 2);
            end += size;
            let extents = [(end - first, first), (end - size, second)];
            OwnExtents {
                region,
                extents: extents
                    .map(|(offset, length)| Extent { offset, length })
                    .into_iter()
                    .collect(),
            }
        };
        sizes.map(place).collect()
    }

    fn run(&self, disk: &Disk, jobs: Vec<Job>) -> Vec<Copied> {
        let order: Vec<ReplicaId> = jobs.iter().map(|job| job.makes).collect();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let batches = disk.start(&self.segments, jobs).into_iter();
        let reports: Vec<Report> = batches.flat_map(|batch| runtime.block_on(batch)).collect();
        assert_eq!(reports.len(), order.len());
        let outcome = |id| {
            reports.iter().find_map(|report| match *report {
                Report::Copied(of, outcome) if of == id => Some(outcome),
                _ => None,
            })
        };
        order.into_iter().map(|id| outcome(id).unwrap()).collect()
    }

    /// Demotes objects given as (number, size), and returns those that landed.
    fn write(&self, disk: &Disk, objects: &[(u64, u64)]) -> Vec<Written> {
        let places = self.places(objects.iter().map(|object| object.1));
        let job = |(&(serial, size), memory): (&(u64, u64), OwnExtents)| {
            let (region, bytes) =
                (self.segments.region(memory.region).unwrap(), value(serial, size));
            let (first, second) = bytes.split_at(size as usize / 2);
            region.write(memory.extents[0].offset, first).unwrap();
            region.write(memory.extents[1].offset, second).unwrap();
            Job { makes: replica(serial), size, memory, source: None }
        };
        let outcomes = self.run(disk, objects.iter().zip(places).map(job).collect());
        let landed = |(&(serial, size), outcome)| match outcome {
            Copied::OnDisk(checksum) => Some((serial, size, checksum)),
            _ => None,
        };
        objects.iter().zip(outcomes).filter_map(landed).collect()
    }

    /// Promotes objects, checks the bytes of those that are served, and returns their numbers.
    fn read(&self, disk: &Disk, objects: &[Written]) -> Vec<u64> {
        let places = self.places(objects.iter().map(|object| object.1));
        let region = self.segments.region(places[0].region).unwrap();
        region.write(0, &vec![0xee; objects.iter().map(|it| it.1 as usize).sum()]).unwrap();
        let job = |(&(serial, size, checksum), memory): (&Written, &OwnExtents)| Job {
            makes: replica(serial + 1_000_000),
            size,
            memory: memory.clone(),
            source: Some((replica(serial), checksum)),
        };
        let outcomes = self.run(disk, objects.iter().zip(&places).map(job).collect());
        let mut served = Vec::new();
        for ((&(serial, size, _), place), outcome) in objects.iter().zip(places).zip(outcomes) {
            if outcome != Copied::SourceDamaged {
                let mut bytes = vec![0; size as usize];
                let (first, second) = bytes.split_at_mut(size as usize / 2);
                region.read(place.extents[0].offset, first).unwrap();
                region.read(place.extents[1].offset, second).unwrap();
                assert!(outcome == Copied::InMemory && bytes == value(serial, size), "{serial}");
                served.push(serial);
            }
        }
        served
    }
}

fn blocks(serials: std::ops::Range<u64>) -> Vec<(u64, u64)> {
    serials.map(|serial| (serial, DISK_BLOCK_BYTES)).collect()
}

#[test]
fn objects_of_any_size_come_back_after_a_restart() {
    let fixture = Fixture::new();
    let disk = fixture.open(16 * MIB);
    let written = fixture.write(&disk, &[(0, 0), (1, 1), (2, 4096), (3, 4097), (4, 5 * MIB + 3)]);
    let id = disk.id();
    drop(disk);
    let disk = fixture.open(16 * MIB);
    assert_eq!((disk.id(), fixture.read(&disk, &written)), (id, vec![0, 1, 2, 3, 4]));
}

#[test]
fn what_was_moved_in_place_comes_back_through_the_buffer_and_the_reverse() {
    let fixture = Fixture::new();
    let disk = fixture.open(16 * MIB);
    // Whatever follows the odd one in memory is not in whole blocks.
    let mut written = fixture.write(&disk, &[(0, 16 << 10), (1, 5 * MIB), (2, 1), (3, 5 * MIB)]);
    assert_eq!(fixture.read(&disk, &written), [0, 1, 2, 3]);
    written.reverse();
    assert_eq!(fixture.read(&disk, &written), [3, 2, 1, 0]);
}

#[test]
fn a_full_disk_refuses_and_then_fills_its_scattered_holes() {
    let fixture = Fixture::new();
    let disk = fixture.open(8 * DISK_BLOCK_BYTES);
    let mut written = fixture.write(&disk, &blocks(0..9));
    assert_eq!(written.len(), 8);
    disk.discard([1, 3, 6].map(replica).into());
    written.extend(fixture.write(&disk, &[(10, 3 * DISK_BLOCK_BYTES - 5)]));
    assert_eq!(fixture.read(&disk, &written), [0, 2, 4, 5, 7, 10]);
}

#[test]
fn batches_that_are_written_at_once_share_no_space_and_survive_a_restart() {
    let fixture = Fixture::new();
    let disk = fixture.open(11 * MIB);
    // Each is a batch of its own, and the last two do not fit.
    let objects: Vec<_> = (0..24).map(|serial| (serial, MIB / 2)).collect();
    let written = fixture.write(&disk, &objects);
    drop(disk);
    assert_eq!(fixture.read(&fixture.open(11 * MIB), &written), Vec::from_iter(0..22));
}

#[test]
fn a_demotion_that_fails_gives_its_space_back() {
    let fixture = Fixture::new();
    let disk = fixture.open(MIB);
    let mut memory = fixture.places([MIB].into_iter()).remove(0);
    memory.extents[0].offset = 1 << 40;
    let job = Job { makes: replica(0), size: MIB, memory, source: None };
    assert_eq!(fixture.run(&disk, vec![job]), [Copied::Failed]);
    assert_eq!(fixture.read(&disk, &fixture.write(&disk, &[(1, MIB)])), [1]);
}

#[test]
fn damage_costs_only_the_objects_that_it_touches() {
    let fixture = Fixture::new();
    let disk = fixture.open(MIB);
    let written = fixture.write(&disk, &blocks(0..8));
    let mut bytes = fs::read(fixture.file("kvmesh-data-0")).unwrap();
    bytes[2 * 4096 + 77] ^= 1;
    bytes.truncate(6 * 4096 + 100);
    fs::write(fixture.file("kvmesh-data-0"), bytes).unwrap();
    assert_eq!(fixture.read(&disk, &written), [0, 1, 3, 4, 5]);

    drop(disk);
    fs::write(fixture.file("kvmesh-label"), b"rubbish, and more").unwrap();
    assert_eq!(fixture.read(&fixture.open(MIB), &written), [0, 1, 3, 4, 5]);
}

#[test]
fn a_replica_is_not_served_under_the_checksum_of_another() {
    let fixture = Fixture::new();
    let disk = fixture.open(MIB);
    let [(_, size, checksum), _] = fixture.write(&disk, &blocks(0..2))[..] else { panic!() };
    assert!(fixture.read(&disk, &[(1, size, checksum)]).is_empty());
}

#[test]
fn a_disk_opens_and_works_whatever_happened_to_its_index() {
    let fixture = Fixture::new();
    for round in 0..24_u64 {
        let disk = fixture.open(64 * MIB);
        let written = fixture.write(&disk, &blocks(round * 200..round * 200 + 200));
        assert_eq!(fixture.read(&disk, &written).len(), 200, "round {round}");
        drop(disk);
        for entry in fs::read_dir(fixture.file("kvmesh-index")).unwrap() {
            let path = entry.unwrap().path();
            let Ok(mut bytes) = fs::read(&path) else { continue };
            if round % 4 == 3 || path.ends_with("db") {
                let used = bytes.iter().rposition(|&byte| byte != 0).unwrap_or(0);
                let at = XxHash3_64::oneshot(&round.to_le_bytes()) as usize % (used + 1);
                match round % 3 {
                    0 => bytes.truncate(at),
                    1 => bytes.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 0xff),
                    _ => {
                        bytes.iter_mut().skip(at % 997).step_by(997).for_each(|byte| *byte ^= 0x80)
                    }
                }
                fs::write(path, bytes).unwrap();
            }
        }
        fixture.read(&fixture.open(64 * MIB), &written);
    }
}

#[test]
fn a_resized_disk_keeps_what_still_fits() {
    let fixture = Fixture::new();
    let written = fixture.write(&fixture.open(MIB), &blocks(0..6));
    assert_eq!(fixture.read(&fixture.open(2 * MIB), &written).len(), 6);
    assert_eq!(fixture.read(&fixture.open(4 * DISK_BLOCK_BYTES), &written), [0, 1, 2, 3]);
}

#[test]
fn a_directory_that_cannot_be_lent_is_refused_with_the_reason() {
    let fixture = Fixture::new();
    let refusal = |bytes| Disk::open(fixture.directory.path(), bytes).err().unwrap().to_string();
    assert!(refusal(100).contains("at least 4096 bytes"));
    assert!(refusal(1 << 60).contains("has room for"));
    let disk = fixture.open(MIB);
    let written = fixture.write(&disk, &blocks(0..1));
    assert!(refusal(DISK_BLOCK_BYTES).contains("in use"));
    drop(disk);
    fs::write(fixture.file("kvmesh-label"), directory::label(2)).unwrap();
    assert!(refusal(MIB).contains("it has format 2"));
    fs::write(fixture.file("kvmesh-label"), directory::label(1)).unwrap();
    assert_eq!(fixture.read(&fixture.open(MIB), &written), [0]);
}

#[test]
fn a_range_may_span_files() {
    let fixture = Fixture::new();
    let directory = Directory::claim(fixture.directory.path()).unwrap();
    let files = Files::open(&directory, 5 * 4096, 2 * 4096).unwrap();
    let mut memory = vec![0; 5 * 4096];
    let start = memory.as_ptr().align_offset(4096);
    let buffer = &mut memory[start..start + 4 * 4096];
    buffer.copy_from_slice(&value(1, 4 * 4096));
    files.write(4096, buffer).unwrap();
    buffer.fill(0);
    files.read(4096, buffer).unwrap();
    assert!(*buffer == value(1, 4 * 4096));
    assert!(fs::read(directory.data_file(2)).unwrap() == buffer[3 * 4096..]);
}

#[test]
fn space_is_never_given_out_twice_and_all_comes_back() {
    let mut space = FreeSpace::new(MIB);
    let mut taken: Vec<Extents> = Vec::new();
    for step in 0..5000_u64 {
        let random = XxHash3_64::oneshot(&step.to_le_bytes());
        let (size, free) = (random % 50_000, space.free_bytes());
        match space.take(size) {
            Some(extents) => taken.push(extents),
            None => {
                assert!(footprint(size) > free);
                space.release(&taken.swap_remove((random >> 32) as usize % taken.len()));
            }
        }
    }
    let mut rebuilt = FreeSpace::new(MIB);
    assert!(taken.iter().all(|extents| rebuilt.claim_all(extents)));
    assert!(!rebuilt.claim_all(&taken[0]));
    assert_eq!(rebuilt.free_bytes(), space.free_bytes());
    taken.iter().for_each(|extents| space.release(extents));
    assert_eq!(space.take(MIB).unwrap()[..], [Extent { offset: 0, length: MIB }]);
}

#[test]
fn a_disk_of_the_first_format_opens() {
    let fixture = Fixture::new();
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/disk-format-1");
    fs::create_dir(fixture.file("kvmesh-index")).unwrap();
    for name in ["kvmesh-label", "kvmesh-data-0", "kvmesh-index/conf", "kvmesh-index/db"] {
        fs::copy(stored.join(name), fixture.file(name)).unwrap();
    }
    let disk = fixture.open(MIB);
    assert_eq!(disk.id(), DiskId(0x7562635832244d6cb7389574c9267373));
    let written = [(1, 100, 0x3de77962d5193bef), (2, 5000, 0x8b38a4737e5f840a)];
    assert_eq!(fixture.read(&disk, &written), [1, 2]);
}

#[test]
fn index_entries_that_no_store_writes_are_dropped() {
    let tree = sled::Config::new().temporary(true).open().unwrap();
    let (index, _) = Index::recover(tree.clone(), MIB).unwrap();
    let block = |at: u64| Extents::from_buf([Extent { offset: at * 4096, length: 4096 }]);
    // Left in place, these keys would keep their space, and an audit would list the first for ever.
    for (at, key) in [(0, &[0xff; 16][..]), (1, b"short")] {
        index.insert(replica(0), &block(at)).unwrap();
        tree.insert(key, tree.remove(key_of(replica(0))).unwrap().unwrap()).unwrap();
    }
    index.insert(replica(1), &block(2)).unwrap();
    index.insert(replica(2), &Extents::from_buf([Extent { offset: MIB / 2, length: 0 }])).unwrap();

    let (index, space) = Index::recover(tree, MIB).unwrap();
    assert_eq!(index.list(None, 10).unwrap(), [replica(1)]);
    assert_eq!(space.free_bytes(), MIB - 4096);
}
