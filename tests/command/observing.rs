//! Finding out whether a cluster is healthy, and why not.

use serde_json::{Value, json};

use crate::run::{Commands, Server, assert_mentions, run, words};
use crate::support::{Cluster, MIB, Process, free_address, kvmesh, value, wait_for, wait_until};

/// Stores stay suspect, and become so only when a test silences them.
const PATIENT: [&str; 4] = ["--suspect-after", "3s", "--lost-after", "10m"];

#[test]
fn status_has_the_fields_that_scripts_rely_on() {
    let cluster = Cluster::start(3, &["8MiB"]);
    cluster.put("k", &value("k", 0, MIB)).text();
    let status = wait_for("health", || {
        Some(cluster.run("status --json").json()).filter(|status| status["healthy"] == true)
    });
    assert_eq!(status["objects"], 1);
    let mut roles = Vec::new();
    for (master, n) in status["masters"].as_array().unwrap().iter().zip(0..) {
        assert!(master["id"] == n + 1 && master["address"] == cluster.master_addresses[n]);
        roles.push(master["role"].as_str().unwrap());
    }
    roles.sort_unstable();
    assert_eq!(roles, ["follower", "follower", "leader"]);
    let fields = ["address", "host", "state", "capacity_bytes", "used_bytes", "quarantined_bytes"];
    let expected = json!([cluster.store_addresses[0], "host-0", "up", 8 * MIB, MIB, 0]);
    assert_eq!(json!(fields.map(|name| &status["stores"][0][name])), expected);
}

#[test]
fn status_names_the_trouble_and_the_next_command() {
    let mut cluster = Cluster::start_with(1, &[], &PATIENT);
    let flags = format!("status --master {}", cluster.address());
    let advice = format!("kvmesh store --memory 4GiB --master {}", cluster.address());
    assert_mentions(&run(&mut kvmesh(), &flags).text(), &["degraded: no store", &advice]);

    cluster.add_store(&["--memory", "8MiB"]);
    cluster.add_store(&["--memory", "8MiB"]);
    assert_mentions(&cluster.run("status --check").text(), &["healthy", "0.0/16.0 MiB (0%)"]);
    cluster.stores[1].pause();
    wait_until("a suspect", || cluster.run("status --json").json()["healthy"] == false);
    let advice = "If host-1 is gone for good: kvmesh node remove host-1 --yes\n";
    assert_mentions(&cluster.run("status").text(), &["degraded: 1 of 2 stores suspect", advice]);
    cluster.run("status --check").fails(1, &["not healthy"]);
    cluster.run("node remove host-1 --yes").text();
    cluster.run("status --check").text();
}

#[test]
fn top_measures_what_happens_while_it_watches() {
    let up = Server::up("--memory 4MiB");
    assert_mentions(&up.run("top --interval 10ms").text(), &["hit rate", "evictions/s", "leader"]);

    let mut top =
        Process::spawn(up.command().args("top --json --count 9999 --interval 50ms".split(' ')));
    let sample = || serde_json::from_str::<Value>(&top.line("")).unwrap();
    assert_eq!(sample()["per_second"]["puts"], 0);
    for key in ["first", "second"] {
        up.put(key, &value(key, 0, 3 * MIB)).text();
    }
    up.run("get second").bytes();
    up.run("get first").fails(1, &["evicted"]);
    let mut unseen = vec!["put_bytes", "puts", "evictions", "get_bytes", "hits", "misses"];
    wait_until("every rate to move", || {
        let rates = &sample()["per_second"];
        unseen.retain(|name| rates[name] == 0);
        unseen.is_empty()
    });
    assert!(top.terminate().success());
}

#[test]
fn a_store_is_alive_while_it_waits_and_ready_once_it_has_joined() {
    let (master, http) = (free_address(), free_address());
    let words = ["store", "--memory", "8MiB", "--master", &master];
    let mut store = Process::spawn(kvmesh().args(words).env("KVMESH_HTTP", &http));
    let health = |flags: &str| run(kvmesh().env("KVMESH_HTTP", &http), flags);
    wait_until("it to be alive", || health("health").code == Some(0));
    health("health --ready").fails(1, &["not serving", &master]);

    let up = Server::start(&mut kvmesh(), &format!("master --listen {master} --http 127.0.0.1:0"));
    store.ready();
    assert_eq!(health("health --ready").text(), "ok\n");
    assert_eq!(health(&format!("health --ready {}", up.http_address())).text(), "ok\n");
    health(&format!("health {master}")).fails(1, &["--http"]);
    assert!(store.terminate().success());
    health("health").fails(1, &[&http]);
}

#[test]
fn the_dashboard_and_the_manual_name_only_metrics_that_exist() {
    let up = Server::up("--memory 8MiB --http 127.0.0.1:0");
    let store = Server::start(&mut up.command(), "store --memory 4MiB --http 127.0.0.1:0");
    up.put("k", b"value").text();
    let reported = |metrics: &String| metrics.contains("transport=\"shm\"");
    let metrics = wait_for("the put's bytes", || Some(up.fetch("/metrics")).filter(reported));
    let metrics = metrics + &store.fetch("/metrics");
    assert_mentions(&metrics, &["kvmesh_store_joined 1", "lent_bytes{tier=\"dram\"} 4194304"]);

    let dashboard = include_str!("../../deploy/helm/kvmesh/files/grafana.json");
    let dashboard: Value = serde_json::from_str(dashboard).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    for query in panels.flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let expression = query["expr"].as_str().unwrap();
        let groups = expression.split("by (").skip(1).flat_map(|rest| rest.split(')').next());
        let labels: Vec<_> = groups.flat_map(|group| group.split(", ")).collect();
        let names = words(expression, "kvmesh_");
        assert!(!names.is_empty(), "{expression}");
        for name in names {
            let mut series =
                metrics.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
            let series = series.next().unwrap_or_else(|| panic!("nothing serves {name}"));
            // Prometheus adds the instance itself.
            let has =
                |label: &&str| *label == "instance" || series.contains(&format!("{label}=\""));
            assert!(labels.iter().all(has), "{series} lacks one of {labels:?}");
        }
    }
    let documented = words(include_str!("../../docs/operations.md"), "kvmesh_");
    assert_mentions(&metrics, &documented.into_iter().collect::<Vec<_>>());
}

/// The findings whose subject starts with `subject`.
fn findings<'a>(report: &'a Value, subject: &str) -> Vec<&'a Value> {
    let checks = report["checks"].as_array().unwrap().iter();
    checks.filter(|check| check["subject"].as_str().unwrap().starts_with(subject)).collect()
}

/// The doctor, to whom any GPU of the machine that runs the tests is absent.
fn doctor(cluster: &Cluster, flags: &str) -> crate::run::Ran {
    run(cluster.command().env("CUDA_VISIBLE_DEVICES", ""), &format!("doctor {flags}"))
}

#[test]
fn the_doctor_reports_each_stores_transport_and_why_it_was_not_faster() {
    let mut cluster = Cluster::start_with(1, &["8MiB"], &PATIENT);
    cluster.add_store(&["--memory", "8MiB", "--transport", "tcp"]);
    let report: Value = serde_json::from_slice(&doctor(&cluster, "--json").stdout).unwrap();
    assert_eq!(findings(&report, "CUDA")[0]["verdict"], "absent");
    let [near, far] = findings(&report, "store")[..] else { panic!("{report:#}") };
    assert_eq!(json!([near["transport"], far["transport"]]), json!(["shm", "tcp"]));
    assert!(far["bytes_per_second"].as_u64().unwrap() > 0);
    assert_mentions(far["passed_over"]["shm"].as_str().unwrap(), &["at the peer", "tcp"]);
    assert_mentions(&doctor(&cluster, "").text(), &["2 of 2 stores", "bytes checked", "no faults"]);
    assert_eq!(cluster.status().objects, 0);

    let report = doctor(&cluster, "--json --transport shm").fails(1, &["1 fault"]);
    assert_mentions(findings(&report, "store host-1")[0]["detail"].as_str().unwrap(), &["allow"]);
}

#[test]
fn the_doctor_fails_with_a_remedy_for_a_store_or_master_that_is_gone() {
    let mut cluster = Cluster::start_with(1, &["8MiB", "8MiB"], &PATIENT);
    cluster.stores[0].kill();
    let report = doctor(&cluster, "--json").fails(1, &["fault"]);
    let [dead, alive] = findings(&report, "store")[..] else { panic!("{report:#}") };
    assert_eq!(json!([dead["verdict"], alive["verdict"]]), json!(["fault", "ok"]));
    assert_mentions(dead["detail"].as_str().unwrap(), &["check that it runs"]);

    cluster.masters[0].kill();
    let report = doctor(&cluster, "--json --timeout 1s").fails(1, &["1 fault"]);
    assert_mentions(findings(&report, "cluster")[0]["detail"].as_str().unwrap(), &["kvmesh up"]);
    assert_eq!(doctor(&cluster, "--json --host-only").json()["faults"], 0);
}
