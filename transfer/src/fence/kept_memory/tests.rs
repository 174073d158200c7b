use kvmesh_wire::{ClusterId, codec};
use tempfile::TempDir;

use super::*;
use crate::sys::threads::{Threads, poll_until};

const BYTES: u64 = 4096;
const RUN: (Incarnation, RegionId) = (Incarnation::from_bits(1), RegionId(2));

fn epoch(serial: u64) -> Epoch {
    Epoch { cluster: ClusterId::from_bits(1), shard: 0, term: 1, serial }
}

/// Opens the memory as a new process would, and says whether it has its contents.
fn open(directory: &TempDir) -> (KeptMemory, bool) {
    let (directory, pool) =
        (MemoryDir::open(directory.path()).unwrap(), ThreadPool::new("test", 0, Threads::new()));
    let kept = KeptMemory::take_over(&directory, BYTES).unwrap().pop();
    let memory =
        kept.unwrap_or_else(|| KeptMemory::create(&directory, BYTES, None, &pool).unwrap());
    memory.write_label(RUN).unwrap();
    let has_contents = memory.earlier_runs.last() == Some(&RUN);
    (memory, has_contents)
}

fn map(memory: &KeptMemory) -> KeptMapping {
    let (export, file) = memory.export().unwrap();
    KeptMapping::new(file.as_fd(), export, BYTES).unwrap()
}

#[test]
fn a_takeover_stops_idle_peers_and_delays_only_the_epochs_in_mid_copy() {
    let directory = TempDir::new_in("/dev/shm").unwrap();
    let (first, _) = open(&directory);
    let (idle, busy, doomed) = (map(&first), map(&first), map(&first));
    let copy = busy.word(Some(epoch(1))).enter().unwrap();
    std::mem::forget(doomed.word(Some(epoch(2))).enter().unwrap());
    drop(first);

    let (second, has_contents) = open(&directory);
    assert!(has_contents);
    let later = map(&second);
    assert!(later.word(Some(epoch(3))).enter().is_some());
    assert!([None, Some(epoch(3))].iter().all(|&epoch| idle.word(epoch).enter().is_none()));
    let deadline = Instant::now() + Duration::from_secs(60);
    assert!(poll_until(Some(deadline), || second.is_fenced(epoch(3))));
    assert_eq!([1, 2].map(|serial| second.is_fenced(epoch(serial))), [false, false]);

    drop(doomed);
    assert!(poll_until(Some(deadline), || second.is_fenced(epoch(2))));
    assert!(!second.is_fenced(epoch(1)), "a mapping alone keeps its lock");
    drop(copy);
    assert!(second.is_fenced(epoch(1)));
}

#[test]
fn a_file_from_another_boot_or_another_inode_is_not_taken_over() {
    let directory = TempDir::new_in("/dev/shm").unwrap();
    let changes: [fn(&mut Identity); 2] = [|it| it.boot = "other".into(), |it| it.inode ^= 1];
    for change in changes {
        let (memory, _) = open(&directory);
        let mut identity = Identity::of(&memory.file).unwrap();
        change(&mut identity);
        let label = Label { identity, region_bytes: BYTES, runs: vec![RUN] };
        memory.file.write_all_at(&label.encode(), memory.length - TAIL_BYTES).unwrap();
        drop(memory);
        assert!(!open(&directory).1);
    }
    assert!(open(&directory).1);
}

#[test]
fn the_files_of_several_nodes_are_taken_over_all_or_none() {
    type Harm = fn(&std::path::Path);
    let harms: [(Harm, &[u32]); 3] = [
        (|_| {}, &[2, 10]),
        (|file| std::fs::remove_file(file).unwrap(), &[]),
        (|file| std::fs::write(file, "other").unwrap(), &[]),
    ];
    for (harm, expected) in harms {
        let folder = TempDir::new_in("/dev/shm").unwrap();
        let file = |suffix: &str| folder.path().join(format!("kvmesh-memory{suffix}"));
        let directory = MemoryDir::open(folder.path()).unwrap();
        let pool = ThreadPool::new("test", 0, Threads::new());
        // Only its name ties a file to a node, so this host need not have these.
        for suffix in ["-node10", "-node2"] {
            KeptMemory::create(&directory, BYTES, None, &pool).unwrap().write_label(RUN).unwrap();
            std::fs::rename(file(""), file(suffix)).unwrap();
        }
        harm(&file("-node10"));
        let kept = KeptMemory::take_over(&directory, 2 * BYTES).unwrap();
        assert_eq!(Vec::from_iter(kept.iter().filter_map(|memory| memory.node)), expected);
        assert_eq!(file("-node2").exists(), !expected.is_empty());
    }
}

#[test]
fn a_discarded_file_is_freed_under_idle_peers_but_not_under_a_copy() {
    for is_copying in [false, true] {
        let directory = TempDir::new_in("/dev/shm").unwrap();
        let (memory, _) = open(&directory);
        let (peer, file) = (map(&memory), memory.file.try_clone().unwrap());
        let _copy = is_copying.then(|| peer.word(None).enter());
        memory._directory.discard().unwrap();
        drop(memory);
        assert_eq!(file.metadata().unwrap().blocks() * 512 >= 2 * TAIL_BYTES, is_copying);
        assert!(peer.word(None).enter().is_none());
    }
}

#[test]
fn a_forked_child_does_not_keep_the_directory_locked() {
    let directory = TempDir::new_in("/dev/shm").unwrap();
    let (memory, _) = open(&directory);
    // SAFETY: the child makes only calls that are safe after a fork, and is killed below.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: as above.
        unsafe { libc::_exit(libc::sleep(60) as i32) };
    }
    assert!(child > 0);
    drop(memory);
    let reopened = std::panic::catch_unwind(|| open(&directory).1);
    // SAFETY: the process is our own child.
    unsafe {
        libc::kill(child, libc::SIGKILL);
        libc::waitpid(child, std::ptr::null_mut(), 0);
    }
    assert!(reopened.unwrap());
}

/// Later releases take these files over, and these peers meet later releases.
#[test]
fn format_1_never_changes() {
    let created = Some(SystemTime::UNIX_EPOCH + Duration::new(5, 6));
    let identity = Identity { boot: "b".into(), device: 3, inode: 4, created };
    let label = Label { identity, region_bytes: 7, runs: vec![RUN] };
    let head = [29, 0, 1, 0, 1, b'b', 3, 4, 1, 5, 6, 7, 1, 16];
    assert_eq!(label.encode(), [&head[..], &1u128.to_be_bytes(), &[2]].concat());
    assert_eq!(codec::encode(&Export { file_bytes: 8, slot: 9 }), [8, 9]);
    assert_eq!((TAIL_BYTES, LABEL_BYTES, SLOT_BYTES), (2 << 20, 4096, 1024));
    assert_eq!([None, Some(epoch(5)), Some(epoch(127))].map(word_index), [0, 6, 1]);
}
