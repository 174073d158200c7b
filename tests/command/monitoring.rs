//! What health, logs and metrics say when something has happened.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use kvmesh::{ErrorKind, PutOptions};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::run::{Commands, assert_mentions, feed, isolated, run};
use crate::support::{
    Cluster, KIB, MIB, Process, free_address, keys, put_all, value, wait_for, wait_until,
};

const IMPATIENT: [&str; 4] = ["--suspect-after", "1s", "--lost-after", "2s"];

/// The metrics at `address`, as `curl` gets them.
fn scrape(address: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\nAccept: */*\r\n\r\n").unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    answer.split_once("\r\n\r\n").unwrap().1.to_owned()
}

fn sample(address: &str, series: &str) -> Option<u64> {
    scrape(address).lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
}

#[track_caller]
fn wait_for_sample(address: &str, series: &str, wanted: u64) {
    wait_until(&format!("{series} {wanted}"), || sample(address, series) == Some(wanted));
}

/// One master with these flags, and the address of its metrics.
fn watched(stores: &[&str], flags: &[&str]) -> (Cluster, String) {
    let http = free_address();
    let mut cluster = Cluster::start_with(1, &[], &[flags, &["--http", &http]].concat());
    // Before that, a store that falls silent is not remembered.
    wait_until("the cluster version", || sample(&http, "kvmesh_cluster_version") >= Some(3));
    stores.iter().for_each(|memory| _ = cluster.add_store(&["--memory", memory]));
    (cluster, http)
}

#[test]
fn killed_stores_keep_the_cluster_degraded_until_they_are_replaced_or_removed() {
    let (mut cluster, http) = watched(&["1MiB", "1MiB"], &IMPATIENT);
    // A neighbour that was there before does not stand in for a dead store.
    cluster.add_store(&["--memory", "1MiB", "--host", "host-0"]);
    cluster.stores[..2].iter_mut().for_each(Process::kill);
    wait_for_sample(&http, r#"kvmesh_cluster_stores{state="away"}"#, 2);
    cluster.restart_master(0);
    wait_for_sample(&http, r#"kvmesh_cluster_stores{state="up"}"#, 1);
    assert_eq!(sample(&http, "kvmesh_cluster_healthy"), Some(0));
    let dead = format!(r#"store_up{{store="{}",host="host-1"}} 0"#, cluster.store_addresses[1]);
    assert_mentions(&scrape(&http), &[&dead]);
    cluster.run("status --check").fails(1, &["not healthy"]);
    let advice = "kvmesh node remove host-1 --yes";
    assert_mentions(&cluster.run("status").text(), &["degraded: 2 of 3 stores away", advice]);

    cluster.run("node remove host-1").fails(2, &["--yes"]);
    cluster.run("node remove host-1 --yes").text();
    assert_eq!(cluster.run("status --json").json()["away_stores"][0]["host"], "host-0");
    cluster.add_store(&["--memory", "1MiB", "--host", "host-0"]);
    wait_for_sample(&http, "kvmesh_cluster_healthy", 1);

    // The same if the new store is there before the old one is missed, and after a failover.
    cluster.stores[3].kill();
    wait_for_sample(&http, r#"kvmesh_cluster_stores{state="up"}"#, 1);
    cluster.add_store(&["--memory", "1MiB", "--host", "host-0"]);
    cluster.restart_master(0);
    cluster.wait_until_healthy(2);
}

#[test]
fn a_cluster_whose_only_store_drains_is_degraded_until_it_is_undrained() {
    let (cluster, http) = watched(&["1MiB"], &[]);
    cluster.put("k", b"value").text();
    let drain = cluster.run("node drain host-0 --no-wait");
    assert_mentions(&drain.stderr, &["no other store", "node undrain host-0"]);
    wait_for_sample(&http, "kvmesh_cluster_healthy", 0);
    assert_mentions(&cluster.run("status").text(), &["no store takes writes", "node undrain"]);
    assert_eq!(cluster.run("node undrain host-0 --json").json()["state"], "up");
    wait_for_sample(&http, "kvmesh_cluster_healthy", 1);
    cluster.put("later", b"value").text();
}

#[test]
fn draining_a_full_pool_says_so_first_and_reports_what_it_dropped() {
    let (cluster, http) = watched(&["2MiB"; 3], &[]);
    put_all(&cluster.client(), &keys("k", 48), 128 * KIB, &PutOptions::default());
    let before = cluster.status().objects;
    let plan = cluster.run("node drain host-0 --dry-run --json").json();
    assert!(plan["shortfall_bytes"].as_u64().unwrap() > MIB as u64, "{plan}");
    assert_eq!(cluster.wait_until_healthy(3).objects, before);

    let drain = cluster.run("node drain host-0 --json");
    assert_mentions(&drain.stderr, &["will be evicted", "node undrain host-0"]);
    let (report, dropped) = (drain.json(), before - cluster.status().objects);
    assert!(dropped > 0);
    let fields = ["state", "dropped_objects", "dropped_bytes"].map(|name| &report[name]);
    assert_eq!(json!(fields), json!(["drained", dropped, dropped * 128 * KIB as u64]));
    wait_for_sample(&http, "kvmesh_cluster_drain_dropped_objects_total", dropped);
}

#[test]
fn the_leader_logs_one_line_for_each_change() {
    let (mut cluster, _) =
        watched(&["1MiB"; 2], &[&IMPATIENT[..], &["--log=info", "--log-format=json"]].concat());
    let logged = |cluster: &Cluster, message: &str| {
        wait_for(message, || {
            let log = cluster.masters[0].log();
            let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
            let found: Vec<_> = lines.filter(|line| line["message"] == message).collect();
            Some(found).filter(|found| !found.is_empty())
        })
    };
    cluster.stores[0].pause();
    logged(&cluster, "store away");
    cluster.stores[0].resume();
    logged(&cluster, "store returned");
    cluster.put("k -n team", b"value").text();
    for command in [
        "namespace quota team 1MiB",
        "namespace clear team --yes",
        "node drain host-0",
        "node undrain host-0",
        "node remove host-0 --yes",
    ] {
        cluster.run(command).text();
    }
    assert!(cluster.stores[1].terminate().success());
    cluster.client().admin().add_member(2, free_address().parse().unwrap()).unwrap();
    cluster.run("member remove 2 --yes").text();

    assert_eq!(logged(&cluster, "store joined").len(), 2);
    for (message, field, expected) in [
        ("elected leader", "id", json!(1)),
        ("store draining", "host", json!("host-0")),
        ("store undrained", "host", json!("host-0")),
        ("store removed", "host", json!("host-0")),
        ("store left", "host", json!("host-1")),
        ("quota set", "quota_bytes", json!(MIB)),
        ("namespace cleared", "objects", json!(1)),
        ("master added", "id", json!(2)),
        ("master removed", "id", json!(2)),
    ] {
        let [line] = &logged(&cluster, message)[..] else { panic!("{message} is repeated") };
        assert_eq!((&line["level"], &line[field]), (&json!("INFO"), &expected), "{line}");
    }
}

#[test]
fn a_name_that_does_not_resolve_is_blamed_on_dns() {
    let dir = TempDir::new().unwrap();
    let peers = "--peers 1=localhost:7460,2=two.invalid:7460,3=three.invalid:7460";
    let mut master = isolated();
    master.args(format!("master --advertise localhost:7460 {peers} --data-dir").split(' '));
    let master = Process::spawn(master.arg(dir.path()));
    let store = "store --memory 1MiB --listen 0.0.0.0:7470 --insecure --master two.invalid:7460";
    let store = Process::spawn(isolated().args(store.split(' ')));
    run(&mut isolated(), "ls --master two.invalid:7460")
        .fails(1, &["cannot resolve two.invalid", "DNS"]);
    for (process, name) in [(&master, "two"), (&master, "three"), (&store, "two")] {
        wait_until("a warning", || {
            process.log().contains(&format!("cannot resolve {name}.invalid"))
        });
    }
    assert!(!store.log().contains("route") && store.log().contains("DNS"), "{}", store.log());
}

#[test]
fn a_put_that_waits_for_space_is_counted_as_refused_once() {
    let (cluster, http) = watched(&["2MiB"], &["--hold-share", "1"]);
    let (client, held) = (cluster.client(), keys("held", 2));
    put_all(&client, &held, MIB, &PutOptions::default());
    let _lookup = client.lookup(&held).unwrap();
    let hasty = client.with_timeout(Duration::from_secs(1));
    assert_eq!(hasty.put("k", value("k", 0, MIB)).unwrap_err().kind(), ErrorKind::NoSpace);
    for _ in 0..2 {
        client.put("huge", value("huge", 0, 3 * MIB)).unwrap_err();
    }
    assert_eq!(cluster.status().counters["puts_refused"], 3);
    wait_for_sample(&http, "kvmesh_cluster_puts_refused_total", 3);
}

/// A cluster that has moved objects between stores and tiers, and where its metrics are.
fn used_cluster() -> (Cluster, [String; 2]) {
    let ((mut cluster, master), store) = (watched(&["2MiB"], &[]), free_address());
    cluster.run("namespace quota team 1GiB").text();
    cluster.put("pulled -n team", &value("pulled", 0, 64 * KIB)).text();
    let disk = format!("{}=16MiB", cluster.directory.path().join("a \"disk\"").display());
    cluster.add_store(&["--memory", "2MiB", "--disk", &disk, "--http", &store]);
    cluster.run("node drain host-0").text();
    cluster.run("get pulled -n team --transport tcp").bytes();
    put_all(&cluster.client_over("tcp"), &keys("k", 28), 64 * KIB, &PutOptions::default());
    (cluster, [master, store])
}

#[test]
fn stores_export_their_traffic_and_disks_and_namespaces_have_a_label_of_their_own() {
    let (_cluster, [master, store]) = used_cluster();
    let size = 64 * KIB as u64;
    wait_for_sample(&store, r#"kvmesh_store_copied_bytes_total{kind="pull"}"#, size);
    wait_for_sample(&store, r#"kvmesh_store_tcp_bytes_total{direction="read"}"#, size);
    wait_for_sample(&store, r#"kvmesh_store_tcp_bytes_total{direction="written"}"#, 28 * size);
    wait_for_sample(&store, r#"kvmesh_store_errors_total{kind="pull"}"#, 0);
    let demoted = r#"kvmesh_store_copied_bytes_total{kind="demote"}"#;
    wait_until("a demotion", || sample(&store, demoted) > Some(0));
    wait_for_sample(&master, r#"kvmesh_namespace_objects{kvmesh_namespace="team"}"#, 1);
    wait_for_sample(&master, r#"kvmesh_cluster_namespace_objects{namespace="team"}"#, 1);
}

#[test]
#[ignore = "needs promtool: scripts/test runs it where there is one"]
fn promtool_finds_no_fault_in_the_metrics() {
    let (_cluster, addresses) = used_cluster();
    for address in addresses {
        let metrics = scrape(&address);
        assert_mentions(&metrics, &["_total counter"]);
        feed(&mut Command::new("promtool"), "check metrics", metrics.as_bytes()).text();
    }
}
