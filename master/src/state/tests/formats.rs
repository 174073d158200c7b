//! Stored logs and snapshots: those of the first release, and damaged ones.

use std::collections::HashSet;

use fastrand::Rng;
use kvmesh_protocol::wire::codec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::cluster::*;
use super::random::Monkey;
use crate::catalog::record::{ENTRY, Record};
use crate::state::{Loader, Settings, State, StateError};

/// The digest of the state in [`first_release`].
const DIGEST: u64 = 0x86ef_b74a_0be7_d19f;

/// Log entries, and the chunks of a snapshot taken after them. Later releases must read both, so
/// this file never changes.
fn first_release() -> (Vec<Vec<u8>>, Vec<Vec<u8>>) {
    codec::decode(include_bytes!("../../../tests/fixtures/catalog-v1.bin")).unwrap()
}

fn replay(entries: &[Vec<u8>]) -> Result<State, StateError> {
    let mut state = State::new(Settings::default());
    entries.iter().try_for_each(|entry| state.apply(entry))?;
    Ok(state)
}

fn load(chunks: &[Vec<u8>]) -> Result<State, StateError> {
    let mut loader = Loader::new(Settings::default());
    chunks.iter().try_for_each(|chunk| loader.feed(chunk))?;
    loader.finish()
}

fn damage(bytes: &mut [u8], rng: &mut Rng) {
    let at = rng.usize(..bytes.len());
    bytes[at] = if rng.bool() { rng.u8(..) } else { bytes[at].wrapping_add(1) };
}

#[test]
fn the_first_releases_log_and_snapshot_still_mean_the_same() {
    let (entries, chunks) = first_release();
    let records = entries.iter().flat_map(|entry| ENTRY.decode::<Vec<Record>>(entry).unwrap());
    let kinds: HashSet<_> = records.map(|record| std::mem::discriminant(&record)).collect();
    assert_eq!(kinds.len(), 24, "every kind of record in the first release");
    for state in [replay(&entries).unwrap(), load(&chunks).unwrap()] {
        state.check_invariants().unwrap();
        assert_eq!((state.cluster(), state.digest()), (Some(CLUSTER), DIGEST));
    }
}

#[test]
fn a_snapshot_is_of_its_moment_however_late_it_is_read() {
    let mut monkey = Monkey::new(1);
    (0..200).for_each(|_| monkey.step());
    let (snapshot, digest) = (monkey.cluster.leader.snapshot(), monkey.cluster.leader.digest());
    (0..200).for_each(|_| monkey.step());
    let chunks = std::thread::spawn(|| snapshot.collect::<Vec<_>>()).join().unwrap();
    assert_eq!(load(&chunks).unwrap().digest(), digest);
}

#[test]
fn missing_reordered_or_altered_chunks_are_errors() {
    let mut cluster = Cluster::of(&[64 * MIB]);
    cluster.try_put(&terms(), objects(&keys(&"k".repeat(900), 0..3000), 1));
    let chunks: Vec<_> = cluster.leader.snapshot().collect();
    assert!(chunks.len() >= 3 && chunks.iter().all(|chunk| chunk.len() < 2 << 20));
    assert!(load(&chunks).is_ok());
    let faults: [fn(&mut Vec<Vec<u8>>); 5] = [
        |chunks| drop(chunks.pop()),
        |chunks| drop(chunks.remove(1)),
        |chunks| chunks.swap(0, 1),
        |chunks| chunks[1][5000] ^= 1,
        |chunks| chunks[1].truncate(3),
    ];
    for fault in faults {
        let mut chunks = chunks.clone();
        fault(&mut chunks);
        assert!(load(&chunks).is_err());
    }
}

#[test]
fn damage_that_no_checksum_catches_never_panics() {
    let (entries, chunks) = first_release();
    let mut rng = Rng::with_seed(1);
    let mut errors = 0;
    for _ in 0..500 {
        let mut entries = entries.clone();
        let at = rng.usize(..entries.len());
        damage(&mut entries[at], &mut rng);
        let mut chunk = chunks[0][..chunks[0].len() - 8].to_vec();
        damage(&mut chunk, &mut rng);
        chunk.extend(xxh3_64_with_seed(&chunk, 0).to_le_bytes());
        errors += usize::from(replay(&entries).is_err()) + usize::from(load(&[chunk]).is_err());
    }
    assert!(errors > 200, "{errors}");
}

#[test]
fn a_later_format_or_cluster_version_is_named() {
    let error = replay(&[vec![2, 0, 0]]).err().unwrap().to_string();
    assert!(error.contains("format version 2"), "{error}");
    let founded = ENTRY.encode(&vec![Record::Founded { cluster: CLUSTER, version: 2 }]);
    assert!(matches!(replay(&[founded]), Err(StateError::ClusterVersion(2))));
}
