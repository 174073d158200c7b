use fastrand::Rng;

use super::cluster::*;
use crate::catalog::types::{Extent, Extents};
use crate::catalog::{FreeSpace, GRANULE_BYTES};

#[test]
fn free_space_agrees_with_a_bitmap() {
    const GRANULES: u64 = 512;
    for seed in 0..40 {
        let mut rng = Rng::with_seed(seed);
        let [mut space, mut mirror] =
            [(); 2].map(|()| FreeSpace::new(GRANULES * GRANULE_BYTES + 5));
        let mut used = [false; GRANULES as usize];
        let mut taken: Vec<Extents> = Vec::new();
        let mut flip = |extent: &Extent, to: bool| {
            for byte in
                (extent.offset..extent.offset + extent.length).step_by(GRANULE_BYTES as usize)
            {
                let bit = &mut used[(byte / GRANULE_BYTES) as usize];
                assert_ne!(std::mem::replace(bit, to), to, "seed {seed}");
            }
            used.split(|&bit| bit).filter(|run| !run.is_empty()).count()
        };
        for _ in 0..400 {
            let bytes = rng.u64(1..48) * GRANULE_BYTES;
            let mut lengths: Vec<u64> = space.runs().map(|run| run.length).collect();
            lengths.sort_unstable_by(|one, other| other.cmp(one));
            let fewest = (1..=lengths.len()).find(|&n| lengths[..n].iter().sum::<u64>() >= bytes);
            let extents = space.take(bytes).map(|place| place.extents(bytes));
            assert_eq!(extents.as_ref().map(|extents| extents.len()), fewest, "seed {seed}");
            for extent in extents.iter().flatten() {
                flip(extent, true);
                mirror.claim(*extent).unwrap();
                assert!(mirror.claim(*extent).is_err());
            }
            taken.extend(extents);
            if rng.u8(..5) < 3 && !taken.is_empty() {
                for extent in taken.swap_remove(rng.usize(..taken.len())) {
                    space.release(extent);
                    mirror.release(extent);
                    assert_eq!(space.runs().count(), flip(&extent, false), "seed {seed}");
                }
            }
            assert!(space.runs().eq(mirror.runs()), "seed {seed}");
        }
    }
}

#[test]
fn scattered_free_space_takes_a_large_object() {
    let mut cluster = Cluster::of(&[64 * BLOCK]);
    let blocks = keys("k", 0..64);
    cluster.put_on(&PutTerms { pin: Pin::Hard, ..terms() }, &blocks, BLOCK);
    cluster.edit(&blocks.into_iter().step_by(2).collect::<Vec<_>>(), Edit::Remove);
    let Grant::Write(placements) = cluster.try_one(&terms(), "large", 32 * BLOCK) else { panic!() };
    assert_eq!(placements[0].extents.len(), 32);
    cluster.check();
}

#[test]
fn a_pool_under_churn_stays_full_and_whole() {
    let capacity = 3 * 512 * MIB;
    let mut cluster = Cluster::of(&[capacity / 3; 3]);
    let mut rng = Rng::with_seed(1);
    let (mut written, mut count, mut extents) = (0, 0, 0);
    while written < 20 * capacity {
        let size = (BLOCK as f64 * 3072f64.powf(rng.f64())) as u64;
        let grant = cluster.try_one(&terms(), &format!("k{count}"), size);
        let Grant::Write(placements) = grant else { panic!("{grant:?}") };
        // Uses at random make eviction free scattered places.
        cluster.get(&format!("k{}", rng.usize(count.max(1500) - 1500..=count)));
        (written, count, extents) =
            (written + size, count + 1, extents + placements[0].extents.len());
        if written > 2 * capacity && count % 100 == 0 {
            let live = cluster.status().object_bytes;
            assert!(live >= capacity / 100 * 92, "{live} of {capacity} bytes are live");
        }
    }
    assert!(extents < 4 * count, "{extents} extents for {count} objects");
    cluster.check();
}
