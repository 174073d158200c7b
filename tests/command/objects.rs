//! Commands that work with keys.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::process::Stdio;

use serde_json::json;
use tempfile::TempDir;

use crate::run::{Commands, Server, assert_mentions, feed, run};
use crate::support::{Cluster, MIB, value, wait_until};

#[test]
fn a_value_comes_back_exactly_from_files_and_pipes() {
    let (up, dir) = (Server::up("--memory 32MiB"), TempDir::new().unwrap());
    for (key, length) in [("empty", 0), ("one", 1), ("large", 3 * MIB + 7)] {
        let bytes = value(key, 0, length);
        fs::write(dir.path().join("in"), &bytes).unwrap();
        run(up.command().current_dir(&dir), &format!("put {key}/file in")).text();
        up.put(&format!("{key}/pipe"), &bytes).text();

        assert!(up.run(&format!("get {key}/file")).bytes() == bytes);
        let printed = run(up.command().current_dir(&dir), &format!("get {key}/pipe -o out")).text();
        assert!(printed.is_empty() && fs::read(dir.path().join("out")).unwrap() == bytes);
    }
}

#[test]
fn a_value_over_four_gibibytes_comes_back_exactly() {
    const LENGTH: u64 = (4 << 30) + 3 * MIB as u64;
    let (up, dir) = (Server::up("--memory 4104MiB --numa=false"), TempDir::new().unwrap());
    let file = File::create(dir.path().join("sparse")).unwrap();
    file.set_len(LENGTH).unwrap();
    let stamp = |offset: u64| value("huge", offset, 64);
    let offsets = || (0..LENGTH).step_by(MIB);
    offsets().for_each(|offset| file.write_all_at(&stamp(offset), offset).unwrap());

    let stored = run(up.command().current_dir(&dir), "put huge sparse --json").json();
    assert_eq!(stored["size"], LENGTH);
    let mut get = up.command().args(["get", "huge"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut output = get.stdout.take().unwrap();
    let (mut read, mut expected) = (vec![0; MIB], vec![0; MIB]);
    for offset in offsets() {
        output.read_exact(&mut read).unwrap();
        expected[..64].copy_from_slice(&stamp(offset));
        assert!(read == expected, "wrong bytes after {offset}");
    }
    assert!(output.read(&mut read).unwrap() == 0 && get.wait().unwrap().success());
}

#[test]
fn the_first_put_wins_unless_it_is_replaced() {
    let up = Server::up("--memory 8MiB");
    up.put("k", b"first").text();
    assert_mentions(&up.put("k", b"second").text(), &["already stored", "--replace"]);
    assert_eq!(up.run("get k").text(), "first");
    assert_eq!(up.put("k --replace --json", b"third").json()["written"], true);
    assert_eq!(up.run("get k").text(), "third");
}

#[test]
fn puts_and_gets_take_and_report_the_transport_asked_for() {
    let up = Server::up("--memory 8MiB");
    assert_mentions(&up.put("k", b"bytes").text(), &["over shm"]);
    assert_eq!(up.put("other --transport tcp --json", b"bytes").json()["transport"], "tcp");
    let got = run(up.command().env("KVMESH_TRANSPORT", "tcp"), "get k --verbose");
    assert_mentions(&got.stderr, &["over tcp"]);
    assert_eq!(got.text(), "bytes");
    up.run("get k --transport nvlink").fails(1, &["nvlink"]);
}

#[test]
fn keys_are_listed_in_order_and_removed() {
    let up = Server::up("--memory 8MiB");
    for key in ["b/2", "a", "b/1"] {
        up.put(key, key.as_bytes()).text();
    }
    up.put("b/3 --namespace other", b"").text();
    assert_eq!(up.run("ls").text(), "a\nb/1\nb/2\n");
    let listed = json!([{"key": "b/1", "size": 3}, {"key": "b/2", "size": 3}]);
    assert_eq!(up.run("ls b/ --json").json()["keys"], listed);

    let report = up.run("rm b/1 absent b/2 --json").fails(1, &["not found", "absent"]);
    assert_eq!(report, json!({"removed": ["b/1", "b/2"], "missing": ["absent"]}));
    assert_eq!(up.run("rm a a").text() + &up.run("ls").text(), "");
    assert_eq!(up.run("ls -n other").text(), "b/3\n");
}

#[test]
fn a_key_cannot_steer_the_terminal() {
    let (up, key) = (Server::up("--memory 8MiB"), "-two\nlines \x1b[2J é");
    feed(up.command().args(["put", "--", key, "-"]), "", b"").text();
    assert_eq!(up.run("ls").text(), "-two\\nlines \\u{1b}[2J é\n");
    assert_eq!(up.run("ls --json").json()["keys"][0]["key"], key);
    assert!(!run(up.command().args(["stat", "--", key]), "").text().contains('\x1b'));
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let up = Server::up("--memory 8MiB");
    up.put("k", &value("k", 0, MIB)).text();
    for words in ["get k", "ls", "status", "completions bash"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = up.command().args(words.split(' ')).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{words}: {output:?}");
    }
}

#[test]
fn stat_shows_replicas_pins_and_the_time_left() {
    let cluster = Cluster::start(1, &["8MiB", "8MiB"]);
    cluster.put("k --replicas 2 --pin soft --ttl 1h", b"12345").text();
    let stat = cluster.run("stat k --json").json();
    let replicas = stat["replicas"].as_array().unwrap();
    let mut hosts: Vec<_> = replicas.iter().map(|it| it["host"].as_str().unwrap()).collect();
    hosts.sort_unstable();
    assert_eq!(hosts, ["host-0", "host-1"]);
    assert_eq!(json!([stat["size"], stat["pin"], replicas[0]["tier"]]), json!([5, "soft", "dram"]));
    assert!((3000.0..=3600.0).contains(&stat["expires_in_seconds"].as_f64().unwrap()));

    cluster.run("pin hard k").text();
    cluster.run("expire never k").text();
    assert_mentions(&cluster.run("stat k").text(), &["hard", "never", "2 of 2", "host-1"]);
    cluster.run("pin hard absent").fails(1, &["not found"]);
}

#[test]
fn a_miss_says_why() {
    let cluster = Cluster::start(1, &["4MiB"]);
    let reason = |key: &str| {
        let ran = cluster.run(&format!("stat {key} --json"));
        serde_json::from_slice::<serde_json::Value>(&ran.stdout).unwrap()["reason"].clone()
    };
    for key in ["evicted", "lost"] {
        cluster.put(key, &value(key, 0, 3 * MIB)).text();
    }
    cluster.put("removed", b"x").text();
    cluster.run("rm removed").text();
    cluster.put("expired --ttl 1ms", b"x").text();
    wait_until("the object to expire", || reason("expired") == "expired");
    cluster.run("node remove host-0 --yes").text();
    wait_until("the object to be lost", || reason("lost") == "lost");

    assert_eq!(reason("never"), "unknown");
    for key in ["evicted", "removed", "expired", "lost"] {
        assert_eq!(reason(key), key);
        let why = format!("it {}{key}", if key == "expired" { "" } else { "was " });
        cluster.run(&format!("get {key}")).fails(1, &["not found", &why]);
    }
}

#[test]
fn a_hard_pin_refuses_a_put_until_it_is_lifted() {
    let up = Server::up("--memory 4MiB");
    up.put("pinned --pin hard", &value("pinned", 0, 3 * MIB)).text();
    up.put("next --timeout 2s", &value("next", 0, 3 * MIB)).fails(1, &["3.0 MiB pinned"]);
    up.run("pin none pinned").text();
    up.put("next", &value("next", 0, 3 * MIB)).text();
    assert_eq!(up.run("ls").text(), "next\n");
}

#[test]
fn the_demo_survives_its_failover_and_leaves_nothing_behind() {
    let dir = TempDir::new().unwrap();
    let mut demo = crate::support::kvmesh();
    // Settings that are meant for another cluster do not reach it.
    demo.env("TMPDIR", dir.path()).env("KVMESH_TOKEN", "theirs").env("KVMESH_ID", "9");
    let story = run(&mut demo, "demo").text();
    assert_mentions(
        &story,
        &["killing the leader", "96 blocks", "over shm", "0 blocks lost, 0 wrong"],
    );
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}
