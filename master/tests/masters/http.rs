//! Metrics, health checks and the status page.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use kvmesh_master::{Master, MasterError};
use kvmesh_protocol::*;

use crate::support::*;

const AWKWARD_HOST: &str = "<img src=x onerror=alert(1)> \"a\\b\"\nc";

/// The status code and the body.
fn get(master: &Master, path: &str) -> (u16, String) {
    let mut stream = TcpStream::connect(master.http_address().unwrap().to_string()).unwrap();
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.into())
}

fn await_answer(master: &Master, path: &str, code: u16, part: &str) -> String {
    eventually(&format!("{path} answers {code} with {part:?}"), || {
        Some(get(master, path)).filter(|it| it.0 == code && it.1.contains(part)).map(|it| it.1)
    })
}

fn used(size: u64) -> (Group, Caller) {
    let group = Group::start(size);
    let (mut caller, engine) = (group.caller(), Engine::start());
    let joined = caller.call(Request::Join(Join { host: AWKWARD_HOST.into(), ..engine.join() }));
    assert!(matches!(joined, Response::Joined(_)), "{joined:?}");
    caller.put(0..30);
    caller.call(locate(0..40));
    caller.call(Request::Moved(vec![Traffic { transport: "shm".into(), read: 5, written: 7 }]));
    (group, caller)
}

#[test]
fn metrics_count_what_happened_and_keep_names_as_text() {
    let (group, _) = used(1);
    let text = await_answer(group.master(1), "/metrics", 200, "kvmesh_cluster_objects 30\n");
    for line in [
        "kvmesh_raft_is_leader 1\n",
        "kvmesh_cluster_version 3\n",
        "kvmesh_cluster_puts_total 30\n",
        "kvmesh_cluster_hits_total 30\n",
        "kvmesh_cluster_misses_total{reason=\"unknown\"} 10\n",
        "kvmesh_cluster_transport_bytes_total{transport=\"shm\",direction=\"written\"} 7\n",
        "kvmesh_cluster_stores{state=\"up\"} 1\n",
        "kvmesh_cluster_memory_bytes{state=\"stored\"} 1920\n",
        "kvmesh_cluster_namespace_objects{namespace=\"tests\"} 30\n",
        "kvmesh_master_request_seconds_count{operation=\"locate\"} 1\n",
        r#"host="<img src=x onerror=alert(1)> \"a\\b\"\nc",tier="dram"} 1073741824"#,
    ] {
        assert!(text.contains(line), "{line} is not in {text}");
    }
    assert!(text.lines().all(|line| line.starts_with("# ") || line.starts_with("kvmesh_")));
}

#[test]
fn any_master_shows_the_cluster_and_no_key() {
    let (group, _) = used(3);
    for id in 1..=3 {
        await_answer(group.master(id), "/status.json", 200, "\"objects\":30");
        for path in ["/", "/page.js", "/page.css", "/status.json", "/metrics"] {
            let (code, body) = get(group.master(id), path);
            assert!(code == 200 && !body.contains("key-0"), "{path}: {body}");
        }
    }
}

#[test]
fn a_master_is_healthy_alone_and_ready_only_with_a_leader() {
    let mut group = Group::start(3);
    let joiner = group.start_joiner().id;
    await_answer(group.master(1), "/readyz", 200, "ready");
    await_answer(group.master(joiner), "/readyz", 503, "kvmesh member add");
    (2..=3).for_each(|id| group.stop(id));
    await_answer(group.master(1), "/readyz", 503, "no leader");
    await_answer(group.master(1), "/status.json", 200, "\"cluster\":null");
    assert_eq!(get(group.master(1), "/healthz").0, 200);
}

#[test]
fn idle_connections_give_way() {
    let group = Group::start(1);
    let address = group.master(1).http_address().unwrap().to_string();
    let mut idle: Vec<_> = (0..200).map(|_| TcpStream::connect(&address).unwrap()).collect();
    assert_eq!(get(group.master(1), "/healthz").0, 200);
    idle[0].set_read_timeout(Some(DEADLINE)).unwrap();
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0);
}

#[test]
fn the_port_is_named_when_taken_and_freed_on_stopping() {
    let mut config = config(None);
    config.http = Some(fresh_address());
    let first = Master::start(config.clone()).unwrap();
    let error = Master::start(config.clone()).unwrap_err();
    assert!(
        matches!(error, MasterError::Listen { address, .. } if Some(&address) == config.http.as_ref())
    );
    first.stop();
    await_answer(&Master::start(config).unwrap(), "/readyz", 200, "ready");
}

#[test]
#[ignore = "needs Chromium"]
fn a_browser_draws_the_page_and_shows_names_as_text() {
    let ((group, _), profile) = (used(1), tempfile::TempDir::new().unwrap());
    let output = Command::new("chromium")
        .args(["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"])
        .arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        .args(["--virtual-time-budget=4000", "--dump-dom"])
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .arg(format!("http://{}/", group.master(1).http_address().unwrap()))
        .output()
        .expect("chromium is on the path");
    let page = String::from_utf8(output.stdout).unwrap();
    for part in ["<title>kvmesh: healthy", "<dd class=\"\">30</dd>", "<polyline", "&lt;img src=x"] {
        assert!(page.contains(part), "{part} is not in {page}");
    }
    assert!(!page.contains("<img"));
}
