//! Stored logs and snapshots: those of the first release, and damaged ones.

use std::num::NonZeroU16;

use fastrand::Rng;
use kvmesh_protocol::wire::codec::{self, Format};
use twox_hash::XxHash3_64;

use super::cluster::*;
use super::random::RandomRun;
use super::record_samples;
use crate::catalog::ClusterVersion;
use crate::catalog::record::Record;
use crate::hash::FixedSet;
use crate::settings::Settings;
use crate::state::{CatalogError, Loader, State};

/// How the first release reads and writes a log entry.
const ENTRY: Format = Format { name: "a log entry", version: 1 };

/// The digest of the state in [`first_release`].
const DIGEST: u64 = 0x86ef_b74a_0be7_d19f;

/// Log entries, and the chunks of a snapshot taken after them. Later releases must read both, so
/// this file never changes.
fn first_release() -> (Vec<Vec<u8>>, Vec<Vec<u8>>) {
    codec::decode(include_bytes!("../../../tests/fixtures/catalog-v1.bin")).unwrap()
}

fn replay(entries: &[Vec<u8>]) -> Result<State, CatalogError> {
    let mut state = State::new(Settings::default());
    entries.iter().try_for_each(|entry| state.apply(entry))?;
    Ok(state)
}

fn load(chunks: &[Vec<u8>]) -> Result<State, CatalogError> {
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
    let kinds: FixedSet<_> = records.map(|record| std::mem::discriminant(&record)).collect();
    assert_eq!(kinds.len(), 24, "every kind of record in the first release");
    for state in [replay(&entries).unwrap(), load(&chunks).unwrap()] {
        state.check_invariants().unwrap();
        assert_eq!((state.cluster(), state.digest()), (Some(CLUSTER), DIGEST));
    }
}

#[test]
fn a_snapshot_is_of_its_moment_however_late_it_is_read() {
    let mut run = RandomRun::new(1);
    (0..200).for_each(|_| run.step());
    let (snapshot, digest) = (run.cluster.leader.snapshot(), run.cluster.leader.digest());
    (0..200).for_each(|_| run.step());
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
        chunk.extend(XxHash3_64::oneshot_with_seed(0, &chunk).to_le_bytes());
        errors += usize::from(replay(&entries).is_err()) + usize::from(load(&[chunk]).is_err());
    }
    assert!(errors > 200, "{errors}");
}

#[test]
fn every_record_of_version_1_has_the_first_releases_bytes() {
    let stored = include_bytes!("../../../tests/fixtures/records-v1.bin");
    let samples = record_samples::version_1();
    assert_eq!(ENTRY.encode(&samples), stored);
    assert_eq!(
        format!("{:?}", ENTRY.decode::<Vec<Record>>(stored).unwrap()),
        format!("{samples:?}")
    );
    let kinds: FixedSet<_> = samples.iter().map(std::mem::discriminant).collect();
    assert_eq!(kinds.len(), 24);
    assert!(samples.iter().all(|record| record.min_version() == ClusterVersion::FIRST));
}

/// The log starts at version 1 and is raised halfway. This file never changes either.
#[test]
fn a_log_and_snapshot_of_version_2_still_mean_the_same() {
    let (entries, chunks, digest): (Vec<Vec<u8>>, Vec<Vec<u8>>, u64) =
        codec::decode(include_bytes!("../../../tests/fixtures/catalog-v2.bin")).unwrap();
    for state in [replay(&entries).unwrap(), load(&chunks).unwrap()] {
        state.check_invariants().unwrap();
        assert_eq!((state.version(), state.digest()), (ClusterVersion(2), digest));
    }
}

/// Stores go away and return in this log, and some are away at its end. It never changes either.
#[test]
fn a_log_and_snapshot_of_version_3_still_mean_the_same() {
    let (entries, chunks, digest): (Vec<Vec<u8>>, Vec<Vec<u8>>, u64) =
        codec::decode(include_bytes!("../../../tests/fixtures/catalog-v3.bin")).unwrap();
    for state in [replay(&entries).unwrap(), load(&chunks).unwrap()] {
        state.check_invariants().unwrap();
        assert_eq!((state.version(), state.digest()), (ClusterVersion(3), digest));
        assert!(state.catalog.away_stores().values().any(|it| !it.quarantines.is_empty()));
    }
    let latest = Format { version: 3, ..ENTRY };
    let records = entries.iter().filter_map(|entry| latest.decode::<Vec<Record>>(entry).ok());
    assert!(records.flatten().any(|record| matches!(record, Record::StoreReturned { .. })));
}

#[test]
fn undraining_and_replacing_a_store_keep_their_bytes() {
    let store = crate::catalog::types::StoreId(5);
    let records = vec![Record::StoreUndrained(store), Record::StoreReplaced(store)];
    assert_eq!(Format { version: 3, ..ENTRY }.encode(&records), [3, 0, 2, 27, 5, 28, 5]);
}

#[test]
fn entries_and_snapshots_have_the_first_format_until_the_version_is_raised() {
    let mut run = RandomRun::new(1);
    for version in [ClusterVersion::FIRST, ClusterVersion(2), ClusterVersion(3)] {
        if version > run.cluster.leader.version() {
            run.cluster.leader.raise_version(version, run.cluster.now);
        }
        (0..100).for_each(|_| run.step());
        run.cluster.check();
        let entries = std::mem::take(&mut run.cluster.log);
        assert!(entries.len() > 10);
        for bytes in entries.into_iter().chain(run.cluster.leader.snapshot()) {
            assert!(bytes.starts_with(&version.0.to_le_bytes()));
        }
        assert_eq!(reload(&mut run.cluster.leader).version(), version);
    }
}

#[test]
fn a_master_refuses_a_version_above_its_own_by_name() {
    let error = replay(&[vec![4, 0, 0]]).err().unwrap().to_string();
    assert!(error.contains("format version 4 and this release reads version 3"), "{error}");

    let mut cluster = Cluster::new();
    cluster.leader.raise_version(ClusterVersion(2), cluster.now);
    cluster.deliver();
    let capped = Settings { max_cluster_version: Some(NonZeroU16::MIN), ..Settings::default() };
    let mut state = State::new(capped.clone());
    let from_log = cluster.log.iter().try_for_each(|entry| state.apply(entry));
    let from_snapshot = Loader::new(capped).feed(&cluster.leader.snapshot().next().unwrap());
    for refused in [from_log, from_snapshot] {
        assert!(matches!(refused, Err(CatalogError::ClusterVersion { found: 2, supported: 1 })));
    }
}

#[test]
fn a_record_above_the_cluster_version_or_a_lower_version_is_refused() {
    let raise = |format, to| {
        Format { version: format, ..ENTRY }.encode(&vec![Record::VersionRaised(ClusterVersion(to))])
    };
    for (log, cause) in [
        (vec![raise(1, 1)], "newer than the cluster version"),
        (vec![raise(1, 2)], "format is not the cluster version"),
        (vec![raise(2, 2), raise(2, 1)], "lowered"),
    ] {
        let error = replay(&log).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
