//! `kvmesh replay` and `kvmesh simulate`.

use std::collections::HashSet;
use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::support::{Cluster, kvmesh};

/// A generated trace in a file: questions on documents, some far more popular than others.
pub struct Trace {
    file: NamedTempFile,
    blocks: usize,
    /// The hit rate of an unlimited pool.
    ceiling: f64,
}

impl Trace {
    pub fn generate(requests: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let prompt = |number: u64| {
            let document = 200_f64.powf(random.f64()) as u64;
            let question = (0..3).map(|block| (1000 + number) << 8 | block);
            (0..4 + document % 7).map(|block| document << 8 | block).chain(question).collect()
        };
        let prompts: Vec<Vec<u64>> = (0..requests).map(prompt).collect();
        let lines = prompts.iter().map(|prompt| format!("{}\r\n", json!({"hash_ids": prompt})));
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, format!("\u{feff}{}\r\n", lines.collect::<String>())).unwrap();
        let blocks = prompts.concat();
        let distinct = blocks.iter().collect::<HashSet<_>>().len();
        Self { file, blocks: blocks.len(), ceiling: 1.0 - distinct as f64 / blocks.len() as f64 }
    }

    /// The report of a replay in which nothing went wrong.
    #[track_caller]
    pub fn replay(&self, cluster: &Cluster, flags: &[&str]) -> Value {
        let report = json_of(cluster.command().arg("replay").arg(self.file.path()).args(flags));
        assert_eq!((&report["blocks"], &report["wrong_blocks"]), (&json!(self.blocks), &json!(0)));
        report
    }

    pub fn simulate(&self, flags: &[&str]) -> Value {
        json_of(kvmesh().arg("simulate").arg(self.file.path()).args(flags))["results"].take()
    }
}

pub fn hit_rate(report: &Value) -> f64 {
    report["hit_rate"].as_f64().unwrap()
}

#[track_caller]
fn json_of(command: &mut Command) -> Value {
    let output = command.arg("--json").output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The exit status and the error of a command.
fn failure(command: &mut Command) -> (Option<i32>, String) {
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn each_replay_starts_cold_unless_it_names_a_namespace() {
    let (cluster, trace) = (Cluster::start(3, &["16MiB", "16MiB"]), Trace::generate(100));
    for flags in [
        &[][..],
        &["--block-size", "1001"],
        &["--hosts", "host-0,host-1,other"],
        &["--namespace", "warm"],
    ] {
        let report = trace.replay(&cluster, flags);
        assert_eq!(report["requests"], 100);
        assert!((hit_rate(&report) - trace.ceiling).abs() < 1e-9, "{report}");
    }
    assert_eq!(hit_rate(&trace.replay(&cluster, &["--namespace", "warm"])), 1.0);
}

#[test]
fn replay_fails_on_a_block_with_other_bytes() {
    let (cluster, trace) = (Cluster::start(1, &["4MiB"]), Trace::generate(20));
    let client = cluster.client().with_namespace("tampered");
    trace.replay(&cluster, &["--namespace", "tampered"]);
    let key = client.list("").next().unwrap().unwrap().key;
    let mut bytes = client.get(&key).unwrap();
    bytes[4095] ^= 1;
    client.replace(&key, bytes).unwrap();
    let mut replay = cluster.command();
    let (status, error) = failure(replay.args(["replay", "-n", "tampered"]).arg(trace.file.path()));
    assert!(status == Some(1) && error.contains("other bytes"), "{error}");
}

#[test]
fn a_small_live_pool_refuses_no_put_and_agrees_with_the_simulation() {
    let trace = Trace::generate(1200);
    let mut rates = Vec::new();
    for policy in ["default", "lru"] {
        let cluster = Cluster::start_with(1, &["1200KiB"], &["--eviction", policy]);
        let live = hit_rate(&trace.replay(&cluster, &[]));
        let simulated =
            hit_rate(&trace.simulate(&["--capacity-blocks=300", "--policy", policy])[0]);
        assert!((live - simulated).abs() < 0.005, "{policy}: {live} live, {simulated} simulated");
        rates.push(live);
    }
    assert!(rates[0] > rates[1] + 0.03, "{rates:?}");
}

#[test]
fn simulate_reports_each_capacity_in_order_and_draws_the_curves() {
    let (trace, directory) = (Trace::generate(400), TempDir::new().unwrap());
    let plot = directory.path().join("curves.svg");
    let rows = trace.simulate(&["--capacity-blocks=9000,1,200", "--plot", plot.to_str().unwrap()]);
    for (row, capacity) in rows.as_array().unwrap().iter().zip([9000, 1, 200]) {
        assert_eq!(row["capacity_blocks"], capacity);
        let best = row["best_hit_rate"].as_f64().unwrap();
        assert!(hit_rate(row) <= best && row["lru_hit_rate"].as_f64().unwrap() <= best, "{row}");
    }
    assert!((hit_rate(&rows[0]) - trace.ceiling).abs() < 1e-9);
    let picture = fs::read_to_string(plot).unwrap();
    assert_eq!((picture.matches("<polyline").count(), picture.matches("<circle").count()), (3, 9));
}

#[test]
fn a_trace_may_be_compressed_or_come_on_standard_input() {
    let (trace, directory) = (Trace::generate(50), TempDir::new().unwrap());
    let (open, packed) = (|| fs::File::open(&trace.file).unwrap(), directory.path().join("t.gz"));
    let mut encoder = flate2::read::GzEncoder::new(open(), flate2::Compression::fast());
    std::io::copy(&mut encoder, &mut fs::File::create(&packed).unwrap()).unwrap();
    let flag = "--capacity-blocks=40";
    let plain = trace.simulate(&[flag]);
    assert_eq!(json_of(kvmesh().args(["simulate", flag]).arg(packed))["results"], plain);
    assert_eq!(json_of(kvmesh().args(["simulate", flag, "-"]).stdin(open()))["results"], plain);
}

#[test]
fn mistakes_are_named_before_any_cluster_is_reached() {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, "{\"hash_ids\": [1]}\n{\"hash_ids\": [1,}\n").unwrap();
    for (args, status, cause) in [
        (&["replay"][..], 1, "line 2"),
        (&["simulate", "--capacity-blocks=5"], 1, "line 2"),
        (&["replay", "--block-size=0"], 2, "--block-size"),
        (&["simulate", "--capacity-blocks=5,0"], 2, "from 1 up"),
    ] {
        let mut command = kvmesh();
        command.env("KVMESH_MASTER", crate::support::free_address());
        let (found, error) = failure(command.args(args).arg(file.path()));
        assert!(found == Some(status) && error.contains(cause), "{args:?}: {error}");
    }
}
