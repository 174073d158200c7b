//! Stores and clients in containers of their own, which share a folder or have a memory limit.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use kvmesh::{Client, ClientOptions, Token};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::run::{Commands, Server, assert_mentions, feed, run};
use crate::support::network::{self, Host};
use crate::support::{MIB, PATIENCE, Process, child_role, kvmesh, spawn_child, value, wait_until};

const NODE_FOLDER: &str = "/run/sockets";

/// The command that runs a program as `user`, with its own network, processes, host name, IPC and
/// mounts. The node's folder is mounted at another path, with `access`.
fn pod(host: &Host, user: u32, access: &str) -> Vec<String> {
    let set_up = format!(
        "hostname pod-{user} && mount -o bind,{access} {NODE_FOLDER} /run/mounted && \
         mount -t tmpfs hidden {NODE_FOLDER} && mount --bind \"$1\" /run/program && shift && \
         exec setpriv --reuid {user} --regid {user} --clear-groups --pdeathsig KILL \
         /run/program \"$@\""
    );
    let unshare = ["unshare", "--pid", "--kill-child", "--mount-proc", "--uts", "--ipc"];
    let shell = ["sh", "-c", &set_up, "sh"];
    let folder = ["KVMESH_SOCKET_DIR=/run/mounted"];
    [&folder[..], &host.wrapper(), &unshare, &shell].concat().into_iter().map(Into::into).collect()
}

fn kvmesh_in(pod: &[String], masters: &[Host]) -> Command {
    let mut command = Command::new("env");
    command.args(pod).arg(kvmesh().get_program()).current_dir("/");
    command.env("KVMESH_TOKEN", network::TOKEN);
    command.env("KVMESH_MASTER", network::master_addresses(masters));
    command
}

fn signal_in_pod(pod: &Process, signal: Signal) {
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", pod.id())).unwrap();
    kill_process(Pid::from_raw(children.trim().parse().unwrap()).unwrap(), signal).unwrap();
}

#[test]
#[ignore = "needs root, to run under other user ids: scripts/test runs it as root"]
fn an_engine_in_a_pod_of_its_own_shares_memory_with_the_store_of_its_node() {
    match child_role().as_deref() {
        None => {
            let mut node = spawn_child(&["unshare", "--net", "--mount"], "node");
            assert!(node.wait().success());
        }
        Some([_node]) => on_a_node(),
        Some(role) => write_forever(&role[1]),
    }
}

fn write_forever(masters: &str) {
    let mut options = ClientOptions::from_env().unwrap();
    (options.masters, options.transports) = (masters.parse().unwrap(), "shm".parse().unwrap());
    (options.trust.token, options.connect_timeout) = (Token::new(network::TOKEN), PATIENCE);
    let (client, bytes) = (Client::connect(&options).unwrap(), vec![7; 24 * MIB]);
    loop {
        if client.replace("large", &bytes).is_ok() {
            println!("stored");
        }
    }
}

fn on_a_node() {
    let set_up = format!(
        "mount -t tmpfs node /run && mkdir -m 1777 {NODE_FOLDER} /run/mounted && touch /run/program"
    );
    assert!(Command::new("sh").args(["-c", &set_up]).status().unwrap().success());
    let hosts = network::hosts(3);
    let masters = &hosts[..1];
    let flags = ["--writer-timeout", "500ms", "--suspect-after", "60s", "--lost-after", "90s"];
    let _master = hosts[0].start_master(masters, &flags);
    let store = "store --memory 96MiB --listen 0.0.0.0:7470 --host node-a";
    run(&mut kvmesh_in(&pod(&hosts[1], 7460, "ro"), masters), store)
        .fails(1, &["KVMESH_SOCKET_DIR", "/run/mounted", "Read-only", "user 7460"]);
    let _store = Server::start(&mut kvmesh_in(&pod(&hosts[1], 7460, "rw"), masters), store);
    // It has more room, so only its host keeps puts from it.
    let _far_store = hosts[0].start_store(masters, &["--memory", "192MiB"]);

    let engine = pod(&hosts[2], 1000, "ro");
    for key in ["a", "b", "c", "d", "e", "f"] {
        let (put, bytes) = (format!("put {key} - --transport shm"), value(key, 0, MIB));
        feed(&mut kvmesh_in(&engine, masters), &put, &bytes).text();
        let get = format!("get {key} --transport shm");
        assert!(run(&mut kvmesh_in(&engine, masters), &get).bytes() == bytes);
        let stat = run(&mut hosts[2].kvmesh(masters), &format!("stat {key} --json")).json();
        assert_eq!(stat["replicas"][0]["host"], "node-a");
    }
    run(&mut hosts[2].kvmesh(masters), "get a --transport shm").fails(1, &["KVMESH_SOCKET_DIR"]);

    // The store sees no process of the writer's pod, and must still tell paused from dead.
    let client = Client::connect(&network::client_options(masters)).unwrap();
    let total = |part: fn(&kvmesh::StoreStatus) -> u64| {
        client.admin().status().unwrap().stores.iter().map(part).sum::<u64>()
    };
    let wrapper: Vec<&str> = engine.iter().map(String::as_str).collect();
    let writer = spawn_child(&wrapper, &format!("writer {}", hosts[0].master_address()));
    wait_until("a writer that is paused in mid-copy", || {
        writer.line("stored");
        std::thread::sleep(Duration::from_micros(fastrand::u64(..5000)));
        signal_in_pod(&writer, Signal::STOP);
        wait_until("it to be given up", || total(|store| store.reserved_bytes) == 0);
        std::thread::sleep(Duration::from_millis(500));
        let is_caught = total(|store| store.quarantined_bytes) > 0;
        if !is_caught {
            writer.new_lines();
            signal_in_pod(&writer, Signal::CONT);
        }
        is_caught
    });
    signal_in_pod(&writer, Signal::KILL);
    wait_until("the fence", || total(|store| store.quarantined_bytes) == 0);
}

fn sockets(folder: &Path) -> Vec<std::path::PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|it| it == "sock")).collect()
}

#[test]
fn a_socket_folder_may_have_a_long_path_and_is_cleared_of_dead_stores_only() {
    let dir = TempDir::new().unwrap();
    let folder = dir.path().join("long".repeat(40));
    let master = Server::start(&mut kvmesh(), "master --listen 127.0.0.1:0");
    let start =
        || Server::start(master.command().env("KVMESH_SOCKET_DIR", &folder), "store --memory 1MiB");
    let mut living = start();
    let [own] = &sockets(&folder)[..] else { panic!("not one socket") };
    assert_eq!(fs::metadata(own).unwrap().permissions().mode() & 0o777, 0o666);
    start().process.kill();
    assert_eq!(sockets(&folder).len(), 2);

    assert!(start().process.terminate().success());
    assert_eq!(sockets(&folder), std::slice::from_ref(own));
    assert!(living.process.terminate().success());
    assert!(sockets(&folder).is_empty());
}

#[test]
fn the_socket_in_the_folder_asks_for_the_token() {
    use kvmesh_wire::handshake::{Greeter, Role};
    let folder = TempDir::new().unwrap();
    let mut up = kvmesh();
    up.env("KVMESH_SOCKET_DIR", folder.path()).env("KVMESH_TOKEN", "right");
    let _up = Server::start(&mut up, "up --listen 127.0.0.1:0 --memory 1MiB");
    let is_served = |token| {
        let trust = kvmesh::Trust { token: Token::new(token), insecure: false };
        let mut socket =
            std::os::unix::net::UnixStream::connect(&sockets(folder.path())[0]).unwrap();
        Greeter::new(trust, Role::Engine, kvmesh_wire::Incarnation::mint())
            .call(&mut socket)
            .is_ok()
    };
    assert_eq!(["right", "wrong", ""].map(is_served), [true, false, false]);
}

/// The command in a container whose cgroup has `file`, with a limit of 128 MiB.
fn limited_by(file: &str) -> Command {
    let (mut command, inner) = (Command::new("unshare"), kvmesh());
    inner.get_envs().for_each(|(name, _)| _ = command.env_remove(name));
    let set_up = format!(
        "mount -t tmpfs cgroup /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory && \
         echo {} > /sys/fs/cgroup/{file} && exec \"$@\"",
        128 * MIB
    );
    command.args(["--map-root-user", "--mount", "sh", "-c", &set_up, "sh"]);
    command.arg(inner.get_program());
    command
}

#[test]
fn memory_that_leaves_no_headroom_under_the_limit_of_the_cgroup_is_refused() {
    for file in ["memory.max", "memory/memory.limit_in_bytes"] {
        let up = |memory| format!("up --listen 127.0.0.1:0 --memory {memory}");
        run(&mut limited_by(file), &up("128MiB"))
            .fails(1, &["cgroup", "65.0 MiB of headroom", "at least 193MiB", "--memory to 63MiB"]);
        run(&mut limited_by(file), &up("100MiB")).fails(1, &["headroom"]);
        assert_mentions(&Server::start(&mut limited_by(file), &up("63MiB")).line, &["lends"]);
    }
}
