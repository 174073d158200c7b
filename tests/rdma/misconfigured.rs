//! Hosts on which RDMA cannot work: each must say why, and fall back to tcp.

use crate::rig::run;
use crate::store::{far_store, near_command, put};
use crate::support::{Cluster, MIB, kvmesh, value, wait_until};

#[test]
fn the_command_does_not_need_the_verbs_library_to_start() {
    let libraries = String::from_utf8(run(kvmesh().env("LD_TRACE_LOADED_OBJECTS", "1"))).unwrap();
    assert!(libraries.contains("libc.so") && !libraries.contains("ibverbs"), "{libraries}");
}

/// Checks that a store started through `wrapper` warns in these words, that a put which requires
/// RDMA fails in them, and that other puts work.
fn assert_explained_and_survived(wrapper: &[&str], words: &[&str]) {
    let cluster = Cluster::start(1, &[]);
    let store = far_store(&cluster, wrapper);
    wait_until("a warning", || words.iter().all(|word| store.log().contains(word)));

    let bytes = value("key", 0, MIB);
    let refused = put(&cluster, "rdma", "key", &bytes).output().unwrap();
    let error = String::from_utf8_lossy(&refused.stderr);
    assert!(!refused.status.success() && words.iter().all(|word| error.contains(word)), "{error}");

    run(&mut put(&cluster, "rdma,tcp", "key", &bytes));
    assert!(run(near_command(&cluster, "rdma,tcp").args(["get", "key"])) == bytes);
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn a_low_locked_memory_limit_is_given_with_the_need_and_the_remedy() {
    let wrapper = ["prlimit", "--memlock=8388608", "setpriv", "--bounding-set=-ipc_lock"];
    assert_explained_and_survived(&wrapper, &["needs 64.0 MiB", "limit is 8.0 MiB", "ulimit -l"]);
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn a_verbs_library_that_cannot_be_loaded_is_named_with_its_package() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("libibverbs.so.1"), "").unwrap();
    let path = format!("LD_LIBRARY_PATH={}", directory.path().display());
    assert_explained_and_survived(&[&path], &["libibverbs.so.1", "install rdma-core"]);
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn a_misspelt_device_is_named_with_the_real_ones() {
    assert_explained_and_survived(&["KVMESH_RDMA_DEVICES=mlx5_0"], &["mlx5_0", "rxe3"]);
}
