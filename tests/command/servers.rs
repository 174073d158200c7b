//! Starting, reaching and stopping servers.

use std::fs;
use std::io::{self, Read};
use std::net::{TcpListener, TcpStream};
use std::thread;

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::run::{Commands, Server, assert_mentions, isolated_as, run};
use crate::support::{Process, free_address, kvmesh, wait_until};

#[test]
fn a_store_waits_for_its_master_and_both_stop_cleanly_on_a_signal() {
    let address = free_address();
    let store = ["store", "--memory", "8MiB", "--master", &address];
    let (mut store, mut impatient) =
        (Process::spawn(kvmesh().args(store)), Process::spawn(kvmesh().args(store)));
    wait_until("a word about waiting", || impatient.log().contains(&address));
    assert!(impatient.terminate().success() && store.new_lines().is_empty());

    let mut master = Server::start(&mut kvmesh(), &format!("master --listen {address}"));
    assert_mentions(&master.line, &["in memory"]);
    let joined = store.ready();
    assert_eq!(master.run("status --json").json()["stores"][0]["address"], joined);
    store.signal(Signal::INT);
    assert!(store.wait().success());
    assert_eq!(master.run("status --json").json()["stores"], json!([]));
    assert!(master.process.terminate().success());
}

#[test]
fn a_server_may_lock_as_much_memory_as_its_hard_limit_allows() {
    let mut command = std::process::Command::new("prlimit");
    command.arg("--memlock=4096:65536").arg(kvmesh().get_program());
    let up = Server::start(&mut command, "up --listen 127.0.0.1:0 --memory 1MiB");
    let limits = fs::read_to_string(format!("/proc/{}/limits", up.process.id())).unwrap();
    let locked = limits.lines().find_map(|line| line.strip_prefix("Max locked memory")).unwrap();
    assert_eq!(Vec::from_iter(locked.split_whitespace()), ["65536", "65536", "bytes"]);
}

#[test]
fn logs_are_quiet_when_all_is_well_and_json_when_asked() {
    let mut quiet = Server::up("--memory 8MiB --suspect-after 60s --lost-after 90s");
    quiet.put("k", b"value").text();
    assert!(quiet.process.terminate().success());
    assert_eq!(quiet.process.log(), "");

    let mut talkative = Server::up("--memory 8MiB --log info --log-format json");
    assert!(talkative.process.terminate().success());
    let log = talkative.process.log();
    let events: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(events.iter().any(|it| it["message"] == "joined" && it["level"] == "INFO"), "{log}");
    let failed = talkative.run("ls --timeout 100ms --log-format json --log off");
    assert_eq!(serde_json::from_str::<Value>(&failed.stderr).unwrap()["level"], "ERROR");
}

#[test]
fn up_keeps_its_cluster_in_a_data_directory() {
    let dir = TempDir::new().unwrap();
    let words = format!("up --memory 8MiB --data-dir data --listen {}", free_address());
    let mut up = Server::start(kvmesh().current_dir(&dir), &words);
    up.run("namespace quota team 1MiB").text();
    assert!(up.process.terminate().success());
    let up = Server::start(kvmesh().current_dir(&dir), &words);
    assert_eq!(up.run("namespace --json").json()["namespaces"][0]["quota_bytes"], 1 << 20);
    up.put("k", b"value").text();
}

fn serves_over_both_transports(host: &str) {
    let up = Server::start(&mut kvmesh(), &format!("up --memory 8MiB --listen {host}:0"));
    up.put("k --transport tcp", b"value").text();
    assert_eq!(up.run("get k --transport shm").text(), "value");
    let store = up.run("stat k --json").json()["replicas"][0]["address"].clone();
    assert!(up.address().starts_with(host) && store.as_str().unwrap().starts_with(host));
}

#[test]
fn a_host_name_serves_as_an_address() {
    serves_over_both_transports("localhost");
}

#[test]
fn an_ipv6_address_serves() {
    serves_over_both_transports("[::1]");
}

#[test]
fn up_on_every_interface_advertises_the_host_name_if_that_leads_here() {
    for (host, logged) in [("localhost", "address=localhost:"), ("gpu.invalid", "set --advertise")]
    {
        let words = "up --listen 0.0.0.0:7460 --insecure --memory 1MiB --log info";
        let mut up = Server::start(&mut isolated_as(host), words);
        assert!(up.process.terminate().success());
        assert_mentions(&up.process.log(), &[logged]);
    }
}

/// Relays connections to `target`, as address translation would, and returns its own address.
fn relay(target: String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for outer in listener.incoming().flatten() {
            let Ok(inner) = TcpStream::connect(&target) else { continue };
            for (from, to) in [(&outer, &inner), (&inner, &outer)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                thread::spawn(move || io::copy(&mut from.by_ref(), &mut to));
            }
        }
    });
    address
}

#[test]
fn a_store_is_reached_where_it_advertises() {
    let master = Server::start(&mut kvmesh(), "master --listen 127.0.0.1:0");
    let (bound, nobody) = (free_address(), free_address());
    let public = relay(bound.clone());
    let words = format!("store --memory 8MiB --listen {bound} --advertise {public}");
    let store = Server::start(&mut master.command(), &words);
    assert_eq!(store.address(), public);
    master.put("k --transport tcp", b"value").text();
    assert_eq!(master.run("stat k --json").json()["replicas"][0]["address"], public);
    assert_eq!(master.run("get k").text(), "value");
    master.run(&format!("store --memory 1MiB --advertise {nobody}")).fails(1, &[&nobody]);
}

#[test]
fn an_interrupted_or_killed_demo_takes_its_processes_along() {
    for signal in [Signal::INT, Signal::KILL] {
        let dir = TempDir::new().unwrap();
        let mut demo = Process::spawn(kvmesh().arg("demo").env("TMPDIR", dir.path()));
        demo.line("cluster");
        demo.signal(signal);
        // This waits for the end of the log too, which the children share.
        assert!(!demo.wait().success());
        assert!(signal == Signal::KILL || fs::read_dir(&dir).unwrap().count() == 0);
    }
}

#[test]
fn completions_offer_commands_and_flags() {
    let script = run(&mut kvmesh(), "completions bash").text();
    let complete = |typed: &str| {
        let ask = format!(
            "{script}\nCOMP_WORDS=(kvmesh {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))\n\
             _kvmesh kvmesh ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[@]}}"
        );
        crate::run::feed(&mut std::process::Command::new("bash"), "", ask.as_bytes()).text()
    };
    assert_eq!(complete("node dr"), "drain\n");
    assert_eq!(complete("store --mem"), "--memory --memory-dir\n");
}
