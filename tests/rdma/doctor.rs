//! `kvmesh doctor` between the two ends of the rails.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::Process;

fn doctor(wrapper: &[&str], devices: &str) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper).arg(env!("CARGO_BIN_EXE_kvmesh")).env("KVMESH_RDMA_DEVICES", devices);
    command.args(["doctor", "--transport", "rdma,tcp", "--timeout", "60s"]);
    command
}

/// The report of a doctor on the device `near`, about one on `far` that runs under `wrapper`.
fn report(near: &str, far: &str, wrapper: &[&str]) -> Value {
    let mut listener = Process::spawn(doctor(wrapper, far).args(["--listen", "127.0.0.1:0"]));
    let (directory, mut caller) = (TempDir::new().unwrap(), doctor(&[], near));
    caller.current_dir(&directory).args([
        "--json",
        "--buffer",
        "2MiB",
        "--peer",
        &listener.ready(),
    ]);
    let output = caller.output().unwrap();
    let report = serde_json::from_slice(&output.stdout);
    let report = report.unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)));
    assert!(listener.wait().success());
    report
}

fn causes(path: &Value) -> Vec<&Value> {
    path["findings"].as_array().unwrap().iter().map(|finding| &finding["cause"]).collect()
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn each_node_is_measured_against_its_port_and_a_small_mtu_is_named() {
    let report = report("rxe1", "rxe3", &[]);
    let paths = report["paths"].as_array().unwrap();
    assert!(report["faults"] == 0 && paths.len() == 2, "{report:#}");
    for (node, path) in paths.iter().enumerate() {
        assert_eq!(path["places"], json!([{"node": node}, {"node": node}]));
        assert_eq!(
            json!([path["transport"], path["ports"]]),
            json!(["rdma", [["rxe1:1"], ["rxe3:1"]]])
        );
        // Emulated Soft-RoCE is far below the 10 Gb/s that a veth claims.
        assert_eq!(causes(path), ["mtu"], "{report:#}");
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn a_fall_back_to_tcp_is_traced_to_the_peers_locked_memory_limit() {
    let wrapper = ["prlimit", "--memlock=1048576", "setpriv", "--bounding-set=-ipc_lock"];
    let report = report("rxe0", "rxe2", &wrapper);
    assert_eq!(report["paths"][0]["transport"], "tcp", "{report:#}");
    assert_eq!(causes(&report["paths"][0]), ["memlock"], "{report:#}");
}
