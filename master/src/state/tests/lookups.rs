//! Lookups of many keys, in other orders than that of their puts.

use super::cluster::*;
use crate::catalog::KeyHasher;
use crate::hash::FixedMap;

const PREFIX: Purpose = Purpose::Lookup { prefix: true, placements: false };

#[test]
fn a_batch_in_any_order_finds_what_its_keys_find_alone() {
    let mut cluster = Cluster::of(&[400 * BLOCK]);
    let all = keys("k", 0..400);
    cluster.put(&all[..300], BLOCK);
    cluster.edit(&all[100..120], Edit::Remove);
    let slot = |found: &Found| match found {
        Found::At(location) => Some(location.slot),
        _ => None,
    };
    let alone: Vec<_> = all.iter().map(|key| slot(&cluster.get(key))).collect();
    assert_eq!(alone.iter().flatten().count(), 280);

    let mut random = fastrand::Rng::with_seed(1);
    for longest_run in [1, 2, 5, 100] {
        // Runs in put order, with repeats, removed keys and keys that were never put.
        let mut order = Vec::new();
        while order.len() < 500 {
            order.extend((random.usize(..400)..400).take(random.usize(1..=longest_run)));
        }
        let asked: Vec<_> = order.iter().map(|&at| all[at].clone()).collect();
        let found = cluster.locate(&asked, Purpose::Get, None).found;
        let expected: Vec<_> = order.iter().map(|&at| alone[at]).collect();
        assert_eq!(found.iter().map(slot).collect::<Vec<_>>(), expected, "{longest_run}");
    }
}

#[test]
fn a_prefix_in_reverse_order_ends_at_its_first_miss() {
    let mut cluster = Cluster::of(&[200 * BLOCK]);
    let mut all = keys("k", 0..200);
    cluster.put(&all, BLOCK);
    all.reverse();
    cluster.edit(&all[150..151], Edit::Remove);
    assert_eq!(cluster.locate(&all, PREFIX, None).found, vec![Found::Present(BLOCK); 150]);
}

#[test]
fn keys_with_one_fingerprint_are_told_apart() {
    // The index files a key under the top 10 and the low 32 bits of its hash.
    let (hasher, mut seen) = (KeyHasher::new(NAMESPACE), FixedMap::default());
    let collision = (0_u32..).find_map(|number| {
        let hash = hasher.hash(number.to_string());
        let earlier = (hash >> 61 == 0).then(|| seen.insert((hash >> 54, hash as u32), number));
        Some([earlier.flatten()?, number].map(|it| it.to_string()))
    });
    let [first, second] = collision.unwrap();
    let asked = ["absent".to_owned(), second.clone(), first.clone()];

    let mut cluster = Cluster::of(&[MIB]);
    cluster.put(&[first], BLOCK);
    let found = cluster.locate(&asked, Purpose::Exists, None).found;
    assert_eq!(found, [Found::Missing, Found::Missing, Found::Present(BLOCK)]);
    cluster.put(&[second], 2 * BLOCK);
    let found = cluster.locate(&asked, Purpose::Exists, None).found;
    assert_eq!(found, [Found::Missing, Found::Present(2 * BLOCK), Found::Present(BLOCK)]);
}
