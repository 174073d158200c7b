//! What a data directory keeps, and what happens when it is damaged.

use std::fs;
use std::path::{Path, PathBuf};

use kvmesh_master::{Master, MasterConfig, MasterError};
use kvmesh_protocol::*;
use tempfile::TempDir;

use crate::support::*;

const KEYS: u64 = 200;

/// A stopped master's directory, with the first keys in a snapshot and the rest in the log.
fn filled() -> (TempDir, MasterConfig) {
    let dir = TempDir::new().unwrap();
    let config = config(Some(dir.path()));
    let mut eager = config.clone();
    eager.snapshot_after_bytes = 0;
    let master = Master::start(eager).unwrap();
    let mut caller = Caller::of(&master);
    caller.add_store();
    caller.put(0..KEYS / 2);
    eventually("one snapshot holds most of the puts", || {
        let [snapshot] = &files(dir.path(), "snapshot-")[..] else { return None };
        snapshot.to_str()?.rsplit('-').next()?.parse().ok().filter(|index: &u64| *index > 10)
    });
    master.stop();
    Caller::of(&Master::start(config.clone()).unwrap()).put(KEYS / 2..KEYS);
    (dir, config)
}

fn files(dir: &Path, part: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|file| file.unwrap().path());
    paths.filter(|path| path.file_name().unwrap().to_str().unwrap().contains(part)).collect()
}

fn log_file(dir: &Path) -> PathBuf {
    files(&dir.join("log"), ".raftlog").into_iter().max().unwrap()
}

fn edit(file: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(file).unwrap();
    change(&mut bytes);
    fs::write(file, bytes).unwrap();
}

fn copy(from: &Path) -> (TempDir, MasterConfig) {
    let to = TempDir::new().unwrap();
    fs::create_dir(to.path().join("log")).unwrap();
    for file in [files(from, ""), files(&from.join("log"), "")].concat() {
        if file.is_file() {
            fs::copy(&file, to.path().join(file.strip_prefix(from).unwrap())).unwrap();
        }
    }
    let config = config(Some(to.path()));
    (to, config)
}

fn assert_intact(config: MasterConfig) {
    let master = Master::start(config).unwrap();
    let mut caller = Caller::of(&master);
    caller.put(KEYS..KEYS + 10);
    caller.assert_has(0..KEYS + 10);
}

fn assert_damaged(config: &MasterConfig) {
    // The first attempt must not leave something behind that the second accepts.
    for _ in 0..2 {
        let error = Master::start(config.clone()).unwrap_err();
        assert!(matches!(error, MasterError::Damaged(_)), "{error}");
        assert!(error.to_string().contains("kvmesh member remove"));
    }
}

#[test]
fn a_restart_restores_the_snapshot_and_the_log() {
    let (_dir, config) = filled();
    assert_intact(config);
}

#[test]
fn old_log_files_are_deleted_and_the_rest_still_restores() {
    let (dir, mut config) = filled();
    config.snapshot_after_bytes = 20 << 20;
    let master = Master::start(config.clone()).unwrap();
    let mut caller = Caller::of(&master);
    let Response::Epoch(epoch) = caller.call(Request::OpenEpoch) else { panic!("no epoch") };
    let first_file = log_file(dir.path());
    // Replacing the same long keys grows the log by 1 MB a round, and the catalog not at all.
    for sequence in 1..=150 {
        let id = WriteId { epoch, sequence, settled_below: sequence };
        let Request::Reserve(mut put) = reserve(id, &Vec::from_iter(0..1000)) else { panic!() };
        put.terms.replace = true;
        put.objects
            .iter_mut()
            .for_each(|object| object.key = object.key.repeat(16).as_str().into());
        caller.call(Request::Reserve(put));
        caller.call(Request::Commit(Commit { id, landings: vec![Landing::Landed; 1000] }));
    }
    eventually("the first file is gone", || (!first_file.exists()).then_some(()));
    master.stop();
    assert_eq!(Caller::of(&Master::start(config.clone()).unwrap()).status().objects, KEYS + 1000);
    assert_intact(config);
}

/// The directory was written by the first release, and is never made again.
#[test]
fn a_directory_of_the_first_release_opens() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/data-dir-1");
    let (_dir, config) = copy(&fixture);
    let master = Master::start(config.clone()).unwrap();
    let mut caller = Caller::of(&master);
    let Response::Namespaces(namespaces) = caller.call(Request::Namespaces) else { panic!() };
    assert_eq!((namespaces[0].objects, namespaces[0].quota_bytes), (KEYS, Some(1 << 30)));
    let removed = MemberChange::Add(Member { id: 2, address: fresh_address() });
    assert!(caller.change(removed).unwrap_err().contains("id 2"));
    master.stop();
    assert_intact(config);
}

#[test]
fn a_directory_is_refused_to_a_second_master_and_to_another_id() {
    let (dir, mut config) = filled();
    let first = Master::start(config.clone()).unwrap();
    let error = Master::start(config.clone()).unwrap_err();
    assert!(matches!(&error, MasterError::DataDirInUse(path) if path == dir.path()), "{error}");
    first.stop();

    let mut other = config.clone();
    other.id = 2;
    assert!(matches!(Master::start(other), Err(MasterError::OtherMember { owner: 1, .. })));
    config.listen = fresh_address();
    let mut grouped = config.clone();
    let members = [(1, config.listen.clone()), (2, fresh_address())];
    grouped.peers = members.map(|(id, address)| Member { id, address }).into();
    assert!(Master::start(grouped).unwrap_err().to_string().contains("another cluster"));
    assert_intact(config);
}

#[test]
fn a_path_that_cannot_be_a_directory_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let error = Master::start(config(Some(file.path()))).unwrap_err();
    assert!(matches!(&error, MasterError::Disk { dir, .. } if dir == file.path()), "{error}");
}

#[test]
fn a_torn_tail_is_dropped() {
    let (original, _) = filled();
    let tears: [fn(&mut Vec<u8>); 3] = [
        |log| log.truncate(log.len() - 7),
        |log| log.extend([0; 4096]),
        |log| log.extend_from_within(log.len() - 90..log.len() - 20),
    ];
    for tear in tears {
        let (dir, config) = copy(original.path());
        edit(&log_file(dir.path()), tear);
        assert_intact(config);
    }
}

#[test]
fn a_changed_byte_is_harmless_or_reported() {
    let (original, _) = filled();
    let (mut random, mut reported) = (fastrand::Rng::with_seed(1), 0);
    for round in 0..40 {
        let (dir, config) = copy(original.path());
        let snapshot = files(dir.path(), "snapshot-").remove(0);
        edit(&if round % 4 == 0 { snapshot } else { log_file(dir.path()) }, |bytes| {
            let at = random.usize(..bytes.len());
            bytes[at] ^= 1 << random.u8(..8);
        });
        match Master::start(config.clone()) {
            // The byte was in entries that the snapshot replaces, or in the last write.
            Ok(master) => Caller::of(&master).assert_has(0..KEYS),
            Err(_) => {
                assert_damaged(&config);
                reported += 1;
            }
        }
    }
    assert!(reported >= 10);
}

#[test]
fn a_missing_or_shortened_file_is_reported() {
    let (original, _) = filled();
    let harms: [fn(&Path); 4] = [
        |dir| fs::remove_dir_all(dir.join("log")).unwrap(),
        |dir| edit(&log_file(dir), |log| log.truncate(log.len() / 2)),
        |dir| fs::remove_file(&files(dir, "snapshot-")[0]).unwrap(),
        |dir| edit(&files(dir, "snapshot-")[0], |snapshot| _ = snapshot.pop()),
    ];
    for harm in harms {
        let (dir, config) = copy(original.path());
        harm(dir.path());
        assert_damaged(&config);
    }
}

#[test]
fn a_full_disk_stops_the_master_and_loses_nothing() {
    let (dir, config) = filled();
    let mut eager = config.clone();
    eager.snapshot_after_bytes = 30_000;
    let master = Master::start(eager).unwrap();
    std::os::unix::fs::symlink("/dev/full", dir.path().join("snapshot-saving")).unwrap();
    let mut line = Connection::to(&master);
    while line.call(Request::OpenEpoch).is_ok() {}
    let error = failure_of(&master).to_string();
    assert!(error.contains("No space left") && error.contains("free space"), "{error}");
    assert_intact(config);
}
