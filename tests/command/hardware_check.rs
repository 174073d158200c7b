//! `kvmesh doctor` between two processes.

use std::process::Command;
use std::time::Instant;

use kvmesh::transfer::{Batch, Engine, EngineConfig, Piece};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::run::{Commands, Ran, Server, assert_mentions, isolated, run};
use crate::support::{PATIENCE, free_address, kvmesh, wait_until};

const TOKEN: &str = "a-token-for-this-test";

/// The command, to which the GPUs and NICs of the machine that runs the tests do not matter.
fn doctor(transports: &str) -> Command {
    let mut command = kvmesh();
    command.env("CUDA_VISIBLE_DEVICES", "").env("KVMESH_TOKEN", TOKEN);
    command.args(["doctor", "--transport", transports, "--timeout", "60s"]);
    command
}

fn listen(command: &mut Command) -> Server {
    Server::start(command, "--listen 127.0.0.1:0 --wait 2m")
}

fn call(command: &mut Command, directory: &TempDir, address: &str) -> Ran {
    run(command.current_dir(directory), &format!("--peer {address} --buffer 2500000"))
}

fn saved(directory: &TempDir) -> String {
    std::fs::read_to_string(directory.path().join("kvmesh-doctor.json")).unwrap()
}

fn engine() -> Engine {
    let mut config = EngineConfig::default();
    config.trust.token = kvmesh::Token::new(TOKEN);
    Engine::start(config).unwrap()
}

#[test]
fn two_doctors_measure_their_paths_write_a_report_and_stop() {
    for transport in ["tcp", "shm"] {
        let directory = TempDir::new().unwrap();
        let mut listener = listen(doctor("shm,tcp").args(["--host", "far\x1b[2J"]));
        let text = call(&mut doctor(transport), &directory, listener.address()).text();
        assert_mentions(&text, &[transport, "bytes checked", "no faults", "kvmesh-doctor.json"]);
        assert!(text.contains("far\\u{1b}[2J") && !text.contains('\x1b'), "{text}");
        assert!(listener.process.wait().success());

        assert!(!saved(&directory).contains(TOKEN));
        let report: Value = serde_json::from_str(&saved(&directory)).unwrap();
        let path = &report["paths"][0];
        assert_eq!(json!([path["transport"], path["failure"]]), json!([transport, null]));
        for rate in ["write_bytes_per_second", "read_bytes_per_second"] {
            assert!(path[rate].as_u64().unwrap() > 0, "{path}");
        }
        assert_eq!(report["hosts"][1]["settings"], json!({"CUDA_VISIBLE_DEVICES": ""}));
    }
}

#[test]
fn a_path_that_does_not_work_is_a_fault_and_still_has_its_report() {
    let (directory, mut listener) = (TempDir::new().unwrap(), listen(&mut doctor("tcp")));
    let report = call(doctor("shm").arg("--json"), &directory, listener.address());
    let report = report.fails(1, &["fault"]);
    assert_mentions(report["paths"][0]["failure"].as_str().unwrap(), &["no allowed transport"]);
    assert_eq!(serde_json::from_str::<Value>(&saved(&directory)).unwrap(), report);
    assert!(listener.process.wait().success());
}

#[test]
fn bytes_that_change_on_the_way_are_a_fault() {
    let (directory, mut listener) = (TempDir::new().unwrap(), listen(&mut doctor("tcp")));
    let (address, engine) = (listener.address().to_owned(), engine());
    let (peer, noise) =
        (engine.peer(&address.parse().unwrap(), None), engine.allocate(64).unwrap());
    let ran = std::thread::scope(|scope| {
        let caller = scope.spawn(|| call(doctor("tcp").arg("--json"), &directory, &address));
        // A third engine keeps overwriting the start of the listener's buffer.
        while !caller.is_finished() {
            let deadline = Instant::now() + PATIENCE;
            for region in peer.regions(deadline).unwrap_or_default() {
                let pieces = [Piece { local: 0, remote: 0, length: 64 }];
                if region.length == 2_500_000 {
                    let _ =
                        peer.transfer_region(&noise, &Batch::write(region.id, &pieces, deadline));
                }
            }
        }
        caller.join().unwrap()
    });
    let report = ran.fails(1, &["fault"]);
    assert_mentions(report["paths"][0]["failure"].as_str().unwrap(), &["wrong bytes"]);
    assert!(listener.process.wait().success());
}

#[test]
fn the_listener_follows_the_rules_of_trust_and_stops_if_nobody_comes() {
    run(&mut isolated(), "doctor --listen 0.0.0.0:0").fails(2, &["KVMESH_TOKEN", "--insecure"]);
    run(&mut doctor("tcp"), "--listen 127.0.0.1:0 --wait 200ms")
        .fails(1, &["no request", "--wait"]);

    let (directory, listener) = (TempDir::new().unwrap(), listen(&mut doctor("tcp")));
    call(doctor("tcp").env("KVMESH_TOKEN", "another"), &directory, listener.address())
        .fails(1, &["token"]);
    call(&mut doctor("tcp"), &directory, listener.address()).text();
}

#[test]
fn the_listener_survives_bad_requests_and_serves_one_caller() {
    let (directory, mut listener) = (TempDir::new().unwrap(), listen(&mut doctor("tcp")));
    let (engine, deadline) = (engine(), Instant::now() + PATIENCE);
    let peer = engine.peer(&listener.address().parse().unwrap(), None);
    let send = |request: Value| peer.notify(request.to_string().as_bytes(), deadline);
    for request in [
        json!("nonsense"),
        json!([1, "checksum"]),
        json!([2, {"allocate": ["memory", u64::MAX]}]),
        json!([3, {"allocate": [{"node": u32::MAX}, 1 << 20]}]),
        json!([4, {"allocate": [{"gpu": u32::MAX}, 1 << 20]}]),
        json!([5, {"allocate": ["memory", 1 << 20]}]),
    ] {
        send(request).unwrap();
    }
    wait_until("the last request", || peer.regions(deadline).unwrap().len() == 2);
    call(&mut doctor("tcp"), &directory, listener.address()).fails(1, &["another host"]);
    let _ = send(json!([6, "finish"]));
    assert!(listener.process.wait().success());
}

#[test]
fn a_store_is_not_taken_for_a_doctor() {
    let directory = TempDir::new().unwrap();
    // Its segment has the size of a doctor's mailbox.
    let mut up = kvmesh();
    let up =
        Server::start(up.env("KVMESH_TOKEN", TOKEN), "up --listen 127.0.0.1:0 --memory 256KiB");
    let status = run(up.command().env("KVMESH_TOKEN", TOKEN), "status --json").json();
    let store = status["stores"][0]["address"].as_str().unwrap();
    call(&mut doctor("tcp"), &directory, store).fails(1, &["not a doctor", "--listen"]);
    call(&mut doctor("tcp"), &directory, &free_address()).fails(1, &["--listen"]);
}

#[test]
fn wrong_usage_is_refused_and_a_stores_settings_do_not_make_it_listen() {
    let address = free_address();
    run(&mut doctor("tcp"), &format!("--peer {address} --buffer 1")).fails(2, &["1.0 MiB"]);
    run(&mut doctor("tcp"), &format!("--peer {address} --listen {address}")).fails(2, &["--peer"]);
    run(&mut doctor("tcp"), "--report file").fails(2, &["--peer"]);
    let patient = format!("doctor --peer {address} --timeout 18000000000000000000");
    run(&mut kvmesh(), &patient).fails(1, &["--listen"]);
    let alone = run(doctor("tcp").env("KVMESH_LISTEN", &address), "--host-only");
    assert_mentions(&String::from_utf8(alone.stdout).unwrap(), &["huge pages"]);
}
