//! `kvmesh bench` measures and checks. How fast is not asserted here.

use serde_json::Value;

use crate::support::*;

fn bench(mut command: std::process::Command, flags: &[&str]) -> Value {
    let small = ["bench", "--json", "--working-set", "32MiB", "--rounds", "1"];
    let output = command.args(small).args(flags).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn each_transport_is_measured_beside_its_limit() {
    let report = bench(kvmesh(), &["--suite", "host,masters"]);
    let rows = report["results"].as_array().unwrap();
    for transport in ["shm", "tcp"] {
        let is_it = |row: &&Value| row["case"] == "1 MiB x 32" && row["transport"] == transport;
        let row = rows.iter().find(is_it).unwrap();
        let figures = [&row["put"], &row["get"], &row["limit"]["put"]];
        assert!(figures.iter().all(|figure| figure.as_f64().unwrap() > 0.0), "{row}");
    }
    assert!(report["observations"].to_string().contains("leader is paused"));
}

#[test]
fn a_running_cluster_is_left_as_it_was_found() {
    let cluster = Cluster::start(1, &["64MiB"]);
    cluster.client().put("mine", b"kept").unwrap();
    let report = bench(cluster.command(), &["--suite", "host", "--transport", "tcp"]);
    assert!(report["results"].as_array().unwrap().iter().all(|row| row["transport"] == "tcp"));
    let status = cluster.status();
    assert!(status.objects == 1 && status.counters["puts"] > 1000, "{status:?}");
}
