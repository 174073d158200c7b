//! Objects that are stored packed.

use kvmesh_protocol::wire::codec;

use super::cluster::*;
use crate::catalog::ClusterVersion;
use crate::settings::Settings;
use crate::state::{Loader, State};

fn reserve(cluster: &mut Cluster, sizes: &[u64]) -> (WriteId, Response) {
    let (id, objects) = (cluster.write_id(), objects(&keys("k", 0..2), 3 * MIB));
    let reserve = Reserve { id, terms: terms(), objects };
    (id, cluster.ask(Request::ReservePacked(reserve, sizes.to_vec())))
}

/// The first of its two objects is packed, and the second is plain.
fn cluster_with_objects() -> Cluster {
    let mut cluster = Cluster::of(&[6 * MIB]);
    assert!(matches!(
        reserve(&mut cluster, &[4 * MIB; 2]).1,
        Response::Refused(Refusal::Invalid(_))
    ));
    for version in [ClusterVersion(2), ClusterVersion::PACKED_OBJECTS] {
        cluster.leader.raise_version(version, cluster.now);
    }
    let (id, _) = reserve(&mut cluster, &[4 * MIB, 3 * MIB]);
    assert_eq!(cluster.commit(id, &[Landing::Landed; 2]), Response::Flags(vec![true; 2]));
    cluster
}

#[test]
fn capacity_counts_stored_bytes_and_a_reader_that_cannot_unpack_misses() {
    let (mut cluster, keys) = (cluster_with_objects(), keys("k", 0..2));
    assert_eq!(cluster.status().stores[0].used_bytes, 6 * MIB);
    let sizes = cluster.locate(&keys, Purpose::Exists, None).found;
    assert_eq!(sizes, [Found::Present(4 * MIB), Found::Present(3 * MIB)]);
    let found = cluster.locate(&keys, Purpose::Get, None).found;
    assert!(matches!(&found[0], Found::Packed(at, size) if (at.size, *size) == (3 * MIB, 4 * MIB)));

    let (namespace, keys, unpacks) = (NAMESPACE.into(), keys.iter().collect(), Default::default());
    let old = Locate { namespace, keys, purpose: Purpose::Get, hold: None, unpacks };
    let Response::Located(old) = cluster.ask(Request::Locate(old)) else { panic!() };
    assert!(matches!(old.found[..], [Found::Missing, Found::At(_)]));
    cluster.check();
}

#[test]
fn sizes_that_do_not_fit_their_objects_are_refused() {
    let mut cluster = cluster_with_objects();
    for sizes in [&[4 * MIB][..], &[4 * MIB, MIB], &[4 * MIB, u64::MAX]] {
        assert!(matches!(reserve(&mut cluster, sizes).1, Response::Refused(Refusal::Invalid(_))));
    }
}

/// This file never changes.
#[test]
fn a_log_and_snapshot_with_a_packed_object_still_mean_the_same() {
    let (entries, chunks, digest): (Vec<Vec<u8>>, Vec<Vec<u8>>, u64) =
        codec::decode(include_bytes!("../../../tests/fixtures/catalog-v3-packed.bin")).unwrap();
    let (mut replayed, mut loader) =
        (State::new(Settings::default()), Loader::new(Settings::default()));
    entries.iter().for_each(|entry| replayed.apply(entry).unwrap());
    chunks.iter().for_each(|chunk| loader.feed(chunk).unwrap());
    for state in [replayed, loader.finish().unwrap()] {
        assert_eq!((state.digest(), state.catalog.object(0).value_size()), (digest, 4 * MIB));
    }
}
