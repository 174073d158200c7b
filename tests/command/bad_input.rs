//! Mistakes get a clear error and harm nothing.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;

use tempfile::TempDir;

use crate::run::{Commands, Server, assert_mentions, feed, isolated, run};
use crate::support::{Cluster, MIB, Process, free_address, kvmesh, value};

#[test]
fn a_bad_key_is_wrong_usage() {
    let up = Server::up("--memory 8MiB");
    for command in ["get", "rm", "stat", "put"] {
        let file = if command == "put" { "-" } else { "" };
        run(up.command().args([command, ""]), file).fails(2, &["key is empty"]);
        run(up.command().args([command, &"k".repeat(1025)]), file).fails(2, &["1025", "1024"]);
    }
    up.put(&"k".repeat(1024), b"fits").text();
}

#[test]
fn a_value_larger_than_the_pool_evicts_nothing() {
    let (up, dir) = (Server::up("--memory 8MiB"), TempDir::new().unwrap());
    up.put("kept", b"value").text();
    up.put("big", &value("big", 0, 9 * MIB)).fails(1, &["9437184", "--memory"]);
    // Neither of these could be read into memory first.
    File::create(dir.path().join("sparse")).unwrap().set_len(1 << 40).unwrap();
    run(up.command().current_dir(&dir), "put big sparse").fails(1, &["1099511627776", "--memory"]);
    up.run("put big /dev/zero").fails(1, &["8.0 MiB", "--memory"]);
    up.put("two --replicas 2", b"value").fails(1, &["2 replica", "kvmesh store"]);
    assert_eq!(up.run("ls").text(), "kept\n");
}

#[test]
fn a_file_that_cannot_be_used_is_named_and_a_miss_leaves_the_output_alone() {
    let (up, dir) = (Server::up("--memory 8MiB"), TempDir::new().unwrap());
    let run = |words| run(up.command().current_dir(&dir), words);
    fs::write(dir.path().join("precious"), "as it was").unwrap();
    run("put k nowhere").fails(1, &["nowhere", "No such file"]);
    run("put k .").fails(1, &["directory"]);
    run("get k -o precious").fails(1, &["not found"]);
    assert_eq!(fs::read_to_string(dir.path().join("precious")).unwrap(), "as it was");
    run("put k precious").text();
    run("get k -o no/such/place").fails(1, &["no/such/place"]);
    run("get k -o /dev/full").fails(1, &["No space"]);
}

#[test]
fn an_unreachable_master_is_named() {
    let address = free_address();
    let report = run(&mut kvmesh(), &format!("status --json --timeout 1s --master {address}"))
        .fails(1, &[&address, "kvmesh up"]);
    assert_eq!(report["healthy"], false);
}

#[test]
fn a_wrong_token_is_refused_and_the_right_one_works_from_any_source() {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("token"), "\u{feff}right\r\n").unwrap();
    let up = Server::start(
        kvmesh().env("KVMESH_TOKEN", "right"),
        "up --listen 127.0.0.1:0 --memory 8MiB",
    );
    let with = |token: &str, words| {
        feed(up.command().current_dir(&dir).env("KVMESH_TOKEN", token), words, b"value")
    };
    with("right", "put k -").text();
    for token in ["wrong", ""] {
        with(token, "rm k").fails(1, &["token"]);
        with(token, "store --memory 1MiB").fails(1, &["token"]);
    }
    assert_eq!(with("wrong", "get k --token-file token").text(), "value");
    with("", "get k --token-file absent").fails(2, &["absent"]);
    assert!(!with("s3cr3t", "get --help").text().contains("s3cr3t"));
}

#[test]
fn listening_beyond_loopback_needs_a_token() {
    for words in [
        "master --listen 0.0.0.0:0",
        "up --listen [::]:0",
        "store --memory 1MiB --listen 0.0.0.0:0",
        "store --memory 1MiB --http 0.0.0.0:0",
    ] {
        run(isolated().env("KVMESH_INSECURE", "false"), words)
            .fails(2, &["--token-file", "--insecure"]);
    }
    for (name, value) in [("KVMESH_INSECURE", "1"), ("KVMESH_TOKEN", "secret")] {
        let master = Server::start(isolated().env(name, value), "master --listen 0.0.0.0:7460");
        assert_eq!(master.address(), "0.0.0.0:7460");
    }
}

#[test]
fn garbage_on_any_port_disturbs_nobody() {
    let up = Server::up("--memory 8MiB --http 127.0.0.1:0");
    up.put("k", b"value").text();
    let status = up.run("status --json").json();
    for address in
        [up.address(), up.http_address(), status["stores"][0]["address"].as_str().unwrap()]
    {
        // The server may hang up before it has all of it.
        let _ = TcpStream::connect(address).unwrap().write_all(&value(address, 7, 4096));
    }
    assert_eq!(up.run("get k --transport tcp").text(), "value");
}

#[test]
fn a_port_or_data_directory_in_use_stays_with_its_owner() {
    let cluster = Cluster::start(1, &["8MiB"]);
    cluster.put("k", b"value").text();
    let mut second = kvmesh();
    second.arg("master").arg("--data-dir").arg(cluster.data_dir(0));
    run(&mut second, "--listen 127.0.0.1:0").fails(1, &["in use", "master-1"]);
    let taken = cluster.address();
    for words in ["master --listen", "store --memory 1MiB --listen", "store --memory 1MiB --http"] {
        cluster.run(&format!("{words} {taken}")).fails(1, &[&taken, "in use"]);
    }
    assert_eq!(cluster.run("get k").text(), "value");
}

#[test]
fn a_data_directory_of_another_cluster_is_refused() {
    let (mut ours, mut theirs) = (Cluster::start(3, &["8MiB"]), Cluster::start(3, &["1MiB"]));
    ours.put("k", b"value").text();
    theirs.wait_until_healthy(1);
    theirs.masters.iter_mut().chain([&mut ours.masters[2]]).for_each(Process::kill);
    fs::remove_dir_all(ours.data_dir(2)).unwrap();
    fs::rename(theirs.data_dir(2), ours.data_dir(2)).unwrap();

    let mut stranger = Process::spawn(&mut ours.master_command(2));
    assert!(!stranger.wait().success());
    assert_mentions(&stranger.log(), &["another cluster", "--data-dir"]);
    assert_eq!(ours.run("get k").text(), "value");
}

#[test]
fn wrong_usage_names_what_to_change() {
    let peers = format!("--peers 1={},2={},3={}", free_address(), free_address(), free_address());
    for (words, named) in [
        ("", "Usage"),
        ("stauts", "status"),
        ("put k", "<FILE>"),
        ("put k - --replicas 0", "--replicas"),
        ("put k - --ttl 0", "--ttl"),
        ("get k --master nowhere", "HOST:PORT"),
        ("get k --transport roce", "shm,tcp"),
        ("status --log loud", "--log"),
        ("store", "--memory"),
        ("store --memory 0", "--memory"),
        ("store --gpu 8GiB", "N=SIZE"),
        ("store --gpu 0=1GiB --gpu 0=2GiB", "twice"),
        ("store --memory 1MiB --label rack", "NAME=VALUE"),
        ("master --peers 127.0.0.1:1", "ID=HOST:PORT"),
        (&format!("master {peers}"), "--id"),
        (&format!("master --id 1 {peers}"), "--data-dir"),
        (&format!("master --id 4 {peers}"), "--join"),
    ] {
        run(&mut isolated(), words).fails(2, &[named]);
    }
}

#[test]
fn a_gpu_that_is_not_there_is_an_error() {
    let words = format!("store --gpu 63=1MiB --master {}", free_address());
    run(&mut kvmesh(), &words).fails(1, &["GPU 63"]);
}
