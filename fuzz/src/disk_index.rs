//! The entries of a disk's index: frames that hold a key and a value in turn. They are written
//! through sled, so that its checksums are right. Those that recovery keeps must not overlap.

// The store keeps these private, and only a part of each is used here.
#[allow(dead_code)]
#[path = "../../store/src/disk/directory.rs"]
mod directory;
#[allow(dead_code)]
#[path = "../../store/src/disk/index.rs"]
mod index;
#[path = "../../store/src/disk/space.rs"]
mod space;

use std::sync::LazyLock;
use std::{fs, process};

use kvmesh_wire::frame;

use self::index::Index;
use crate::target::{Target, framed};

pub const TARGET: Target = Target { run, seeds };

const DISK_BYTES: u64 = 1 << 20;

static TREE: LazyLock<sled::Db> =
    LazyLock::new(|| sled::Config::new().temporary(true).open().unwrap());

fn run(mut input: &[u8]) {
    TREE.clear().unwrap();
    let mut next = || {
        let (body, length) = frame::first(input).ok()??;
        input = &input[length..];
        Some(body)
    };
    while let (Some(key), Some(value)) = (next(), next()) {
        TREE.insert(key, value).unwrap();
    }
    let (index, mut space) = Index::recover(TREE.clone(), DISK_BYTES).unwrap();
    let replicas = index.list(None, usize::MAX).unwrap();
    let kept: Vec<_> = replicas.iter().map(|it| index.get(*it).unwrap().unwrap()).collect();

    // New objects must not land on the kept ones either.
    let fresh = space.take(space.free_bytes() / 2).unwrap_or_default();
    let mut extents: Vec<_> = kept.iter().chain([&fresh]).flatten().collect();
    extents.sort_by_key(|extent| (extent.offset, extent.length));
    let end = extents.iter().fold(0, |end, extent| {
        assert!(end <= extent.offset, "{extents:?}");
        extent.offset + extent.length
    });
    assert!(end <= DISK_BYTES);

    let used: u64 = extents.iter().map(|extent| extent.length).sum();
    assert_eq!(space.free_bytes() + used, DISK_BYTES, "space has leaked");
    kept.iter().chain([&fresh]).for_each(|extents| space.release(extents));
    assert_eq!(space.take(DISK_BYTES).map(|all| all.len()), Some(1), "the holes have not merged");
}

/// The entries of the first release's disk.
fn seeds() -> Vec<Vec<u8>> {
    // sled writes to whatever it opens.
    let copy = std::env::temp_dir().join(format!("kvmesh-fuzz-{}", process::id()));
    fs::create_dir_all(&copy).unwrap();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/../store/tests/disk-format-1/kvmesh-index");
    for file in ["conf", "db"] {
        fs::copy(format!("{fixture}/{file}"), copy.join(file)).unwrap();
    }
    let tree = sled::open(&copy).unwrap();
    let seed = framed(tree.iter().flat_map(|pair| <[_; 2]>::from(pair.unwrap())));
    fs::remove_dir_all(copy).unwrap();
    vec![seed]
}
