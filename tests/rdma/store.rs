//! The store over RDMA, through the real command.

use std::process::Command;

use crate::rig::{FAR, NEAR, bytes_on_rail, run};
use crate::support::{Cluster, MIB, Process, value};

/// A store on the far ends of the rails, started through `wrapper`.
pub fn far_store(cluster: &Cluster, wrapper: &[&str]) -> Process {
    let mut command = Command::new("env");
    command.args(wrapper).arg(env!("CARGO_BIN_EXE_kvmesh"));
    command.args(["store", "--memory", "64MiB", "--master", &cluster.address()]);
    let store = Process::spawn(command.env("KVMESH_RDMA_DEVICES", FAR));
    store.ready();
    store
}

/// The command, on the near ends of the rails.
pub fn near_command(cluster: &Cluster, transports: &str) -> Command {
    let mut command = cluster.command();
    command.env("KVMESH_RDMA_DEVICES", NEAR).env("KVMESH_TRANSPORT", transports);
    command.env("KVMESH_TIMEOUT", "60s");
    command
}

/// The command that stores `bytes` under `key`.
pub fn put(cluster: &Cluster, transports: &str, key: &str, bytes: &[u8]) -> Command {
    let file = cluster.directory.path().join(key);
    std::fs::write(&file, bytes).unwrap();
    let mut command = near_command(cluster, transports);
    command.args(["put", key]).arg(file);
    command
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn puts_and_gets_cross_the_rails() {
    let cluster = Cluster::start(1, &[]);
    let _stores = [far_store(&cluster, &[]), far_store(&cluster, &[])];
    for (key, length) in [("small", 1), ("large", 6 * MIB + 1)] {
        let (bytes, before) = (value(key, 0, length), bytes_on_rail(0) + bytes_on_rail(1));
        run(put(&cluster, "rdma", key, &bytes).args(["--replicas", "2"]));
        assert!(run(near_command(&cluster, "rdma").args(["get", key])) == bytes, "{key}");
        assert!(bytes_on_rail(0) + bytes_on_rail(1) > before + 3 * length);
    }
}
