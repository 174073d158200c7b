//! `kvmesh watch`.

use kvmesh::PutOptions;
use serde_json::Value;

use crate::library::{near, start};
use crate::support::{Cluster, Process, keys, put_all, wait_until};

fn watch(cluster: &Cluster, flags: &str) -> Process {
    let watcher = Process::spawn(cluster.command().arg("watch").args(flags.split_whitespace()));
    wait_until("the watch to start", || watcher.log().contains("watching"));
    watcher
}

fn next(watcher: &Process) -> Value {
    serde_json::from_str(&watcher.line("")).unwrap()
}

#[test]
fn watch_prints_the_changes_of_all_namespaces_or_one_host() {
    let cluster = start(1, &["1MiB", "1MiB"], &[]);
    let (all, one) = (watch(&cluster, ""), watch(&cluster, "--host host-1"));
    let client = cluster.client();
    put_all(&client, &["first".into()], 64, &near("host-0"));
    put_all(&client.with_namespace("other"), &["\"second\"".into()], 64, &near("host-1"));
    client.remove(&["first"]);
    let fields =
        |line: Value| ["event", "namespace", "key", "host", "tier"].map(|it| line[it].clone());
    let second = ["stored", "other", "\"second\"", "host-1", "dram"];
    assert_eq!(fields(next(&all)), ["stored", "default", "first", "host-0", "dram"]);
    assert_eq!(fields(next(&all)), second);
    assert_eq!(fields(next(&all)), ["removed", "default", "first", "host-0", "dram"]);
    assert_eq!(fields(next(&one)), second);

    let listing = watch(&cluster, "-n other --existing");
    assert_eq!(fields(next(&listing)), second);
    assert_eq!(next(&listing)["event"], "synced");
    let refused = cluster.command().args(["watch", "--host", &"h".repeat(2000)]).output().unwrap();
    assert_eq!(refused.status.code(), Some(2));
}

#[test]
fn a_stopped_watcher_delays_no_put_and_learns_that_it_fell_behind() {
    let cluster = start(1, &["16MiB"], &["--event-backlog=16KiB"]);
    let (watcher, client) = (watch(&cluster, ""), cluster.client());
    watcher.pause();
    // Its one open request is answered with the first of these at most.
    put_all(&client, &keys("missed", 5000), 64, &PutOptions::default());
    watcher.resume();
    while next(&watcher)["event"] != "lagged" {}
    wait_until("it to carry on", || {
        client.replace("seen", b"x").unwrap();
        watcher.new_lines().iter().any(|line| line.contains("seen"))
    });
}
