//! A name server that does not answer.

use std::fs;
use std::net::UdpSocket;
use std::process::Command;
use std::time::{Duration, Instant};

use kvmesh::{Cancel, Client, ErrorKind, PutOptions};

use crate::support::network::in_sandbox;
use crate::support::*;

/// Far less than the 30 s that the resolver below takes to give up.
const PROMPTLY: Duration = Duration::from_secs(10);

/// Makes the sandbox ask a name server that never answers, for all but the names in `/run/hosts`.
fn silent_name_server(hosts: &str) -> UdpSocket {
    let resolver = "nameserver 127.0.0.1\noptions timeout:30 attempts:1\n";
    for (name, text) in [("resolv.conf", resolver), ("hosts", hosts)] {
        let (own, system) = (format!("/run/{name}"), format!("/etc/{name}"));
        fs::write(&own, text).unwrap();
        assert!(Command::new("mount").args(["--bind", &own, &system]).status().unwrap().success());
    }
    UdpSocket::bind("127.0.0.1:53").unwrap()
}

fn promptly<T>(work: impl FnOnce() -> T) -> T {
    let (began, result) = (Instant::now(), work());
    assert!(began.elapsed() < PROMPTLY, "it took {:?}", began.elapsed());
    result
}

fn resolver_threads() -> usize {
    let name = |task: fs::DirEntry| fs::read_to_string(task.path().join("comm")).ok();
    let names = fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(name);
    names.filter(|name| name.starts_with("kvmesh-resolve")).count()
}

#[test]
#[ignore = "needs user and network namespaces"]
fn no_deadline_or_signal_waits_for_the_names_of_masters() {
    in_sandbox(|| {
        let _server = silent_name_server("");
        let cluster = Cluster::start(1, &["8MiB"]);
        let names: Vec<_> = (0..40).map(|n| format!("master-{n}.test:7460")).collect();
        let mut options = Cluster::options_for(&names.join(","), "tcp");
        options.connect_timeout = Duration::from_secs(2);
        let error = promptly(|| Client::connect(&options)).err().unwrap().to_string();
        assert!(error.contains("cannot resolve master-0.test: the resolver does not"), "{error}");
        assert!((1..=16).contains(&resolver_threads()));

        options.masters = format!("{},{}", names.join(","), cluster.address()).parse().unwrap();
        options.connect_timeout = PATIENCE;
        promptly(|| Client::connect(&options).unwrap().put("key", b"value").unwrap());

        let mut store = kvmesh();
        store.args(["store", "--memory=1MiB", "--insecure", "--listen=0.0.0.0:0"]);
        let mut store = Process::spawn(store.args(["--master", &names[0]]));
        promptly(|| wait_until("a warning", || store.log().contains("cannot resolve master-0")));
        assert!(promptly(|| store.terminate()).success());
    });
}

#[test]
#[ignore = "needs user and network namespaces"]
fn a_store_whose_name_does_not_resolve_costs_only_what_no_other_has() {
    in_sandbox(|| {
        let _server = silent_name_server("127.0.0.1 named.test\n");
        let mut cluster = Cluster::start(1, &[]);
        cluster.add_store(&[
            "--memory=8MiB",
            "--listen=127.0.0.1:7470",
            "--advertise=named.test:7470",
        ]);
        let (writer, replicated) = (cluster.client_over("tcp"), keys("replicated", 16));
        writer.put("alone", b"value").unwrap();
        cluster.add_store(&["--memory=8MiB"]);
        put_all(&writer, &replicated, KIB, &PutOptions::default().replicas(2));
        let [hurried, cancelled, patient] = [(); 3].map(|()| cluster.client_over("tcp"));
        fs::write("/run/hosts", "").unwrap();
        // Until the last answer for the name is no longer reused.
        std::thread::sleep(Duration::from_millis(1100));

        let cancel = Cancel::default();
        std::thread::scope(|scope| {
            let get = scope.spawn(|| cancelled.with_cancel(cancel.clone()).get("alone"));
            wait_until("a lookup", || resolver_threads() == 1);
            cancel.cancel();
            assert_eq!(promptly(|| get.join()).unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
        });
        promptly(|| hurried.with_timeout(Duration::from_secs(1)).get("alone")).unwrap_err();
        promptly(|| assert_stored(&patient, &replicated, KIB));
    });
}
