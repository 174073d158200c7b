//! What TLS hides, and whom it turns away.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use kvmesh::transfer::{Engine, EngineConfig};
use kvmesh::{Client, Put, PutOptions, TlsOptions, Token};
use kvmesh_fixtures::Authority;
use kvmesh_wire::Incarnation;
use kvmesh_wire::handshake::{Callee, Greeter, Role};
use kvmesh_wire::stream::Stream;
use kvmesh_wire::tls::Tls;

use crate::rig::{ROOT, Rig, assert_denied};
use crate::run::{Commands, Server, assert_mentions, run};
use crate::support::*;

/// Everything that has passed one way on one connection.
type Capture = Arc<Mutex<Vec<u8>>>;

/// Links that record what they carry.
#[derive(Clone, Default)]
struct Taps(Arc<Mutex<Vec<Capture>>>);

impl Taps {
    /// Returns an address that leads to `target`.
    fn to(&self, target: &str) -> String {
        let (listener, target, taps) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), target.to_owned(), self.clone());
        let address = listener.local_addr().unwrap().to_string();
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(&target) else { continue };
                taps.pump(near.try_clone().unwrap(), far.try_clone().unwrap());
                taps.pump(far, near);
            }
        });
        address
    }

    fn pump(&self, mut from: TcpStream, mut to: TcpStream) {
        let (capture, mut bytes) = (Capture::default(), vec![0; 1 << 16]);
        self.0.lock().unwrap().push(capture.clone());
        to.set_nodelay(true).unwrap();
        std::thread::spawn(move || {
            while let Ok(count @ 1..) = from.read(&mut bytes) {
                capture.lock().unwrap().extend(&bytes[..count]);
                if to.write_all(&bytes[..count]).is_err() {
                    break;
                }
            }
            to.shutdown(Shutdown::Both)
        });
    }

    fn saw(&self, text: &str) -> bool {
        let has =
            |capture: &Capture| String::from_utf8_lossy(&capture.lock().unwrap()).contains(text);
        self.0.lock().unwrap().iter().any(has)
    }
}

/// Runs a cluster all of whose links are tapped, through replication, repair and a snapshot.
/// Returns whether a key, a namespace and a value showed.
fn capture(has_tls: bool) -> [bool; 3] {
    let mut rig = if has_tls { Rig::encrypted(0, &[]) } else { Rig::plain(0, &[]) };
    let (taps, listens) = (Taps::default(), [(); 3].map(|()| free_address()));
    rig.cluster.master_addresses = listens.iter().map(|address| taps.to(address)).collect();
    let peers: Vec<_> =
        (1..).zip(&rig.cluster.master_addresses).map(|(id, at)| format!("{id}={at}")).collect();
    let (flags, directory) = (rig.flags(), rig.files.path().to_owned());
    let start_master = |n: usize| {
        let mut command = kvmesh();
        command.args([
            "master",
            "--snapshot-every=4KiB",
            "--listen",
            &listens[n],
            "--id",
            &(n + 1).to_string(),
        ]);
        command
            .args(["--peers", &peers.join(","), "--data-dir"])
            .arg(directory.join(n.to_string()));
        Process::spawn(command.args(&flags))
    };
    let mut masters = [0, 1, 2].map(start_master);
    let add_store = |rig: &mut Rig| {
        let listen = free_address();
        rig.add_store(&["--transport=tcp", "--listen", &listen, "--advertise", &taps.to(&listen)]);
    };
    (0..2).for_each(|_| add_store(&mut rig));
    let client = rig.client(ROOT, "a-secret-namespace");
    wait_until("a healthy cluster", || client.admin().status().is_ok_and(|it| it.healthy));

    masters[2].kill();
    let value = "a-secret-value ".repeat(100_000);
    let twice = PutOptions::default().replicas(2);
    client.put_batch(&[Put::new("a-secret-key", value.as_bytes())], &twice).remove(0).unwrap();
    assert!(client.get("a-secret-key").unwrap() == value.as_bytes());
    keys("filler", 200).chunks(1).for_each(|key| put_all(&client, key, 8, &twice));
    masters[2] = start_master(2);
    add_store(&mut rig);
    rig.cluster.stores[0].terminate();
    wait_until("the snapshot and the repair", || {
        let status = client.admin().status().unwrap();
        status.under_replicated == 0
            && status.masters.iter().all(|it| it.log_index == status.masters[2].log_index)
    });
    ["a-secret-key", "a-secret-namespace", "a-secret-value"].map(|text| taps.saw(text))
}

#[test]
fn a_capture_shows_no_key_and_no_value() {
    assert_eq!(capture(true), [false; 3]);
}

#[test]
fn the_same_capture_shows_them_all_without_tls() {
    assert_eq!(capture(false), [true; 3]);
}

#[test]
fn a_wrong_expired_or_missing_certificate_is_refused_with_its_cause() {
    let mut rig = Rig::encrypted(1, &[]);
    let store = rig.add_store(&[]).parse().unwrap();
    let (ours, stranger, at) =
        (&rig.authority, &Authority::new("stranger"), |name| rig.files.path().join(name));
    let mut misnamed = rig.tls.clone();
    misnamed.name = Some("elsewhere.test".into());
    for (tls, cause) in [
        (stranger.issue(&at("strangers"), &[ours]), "does not trust the authority of this end's"),
        (ours.issue(&at("distrusting"), &[stranger]), "not from an authority in KVMESH_TLS_CA"),
        (ours.issue_until(2001, &at("expired"), &[ours]), "this end's certificate expired"),
        (misnamed, "elsewhere.test"),
        (TlsOptions::default(), "requires TLS"),
    ] {
        let mut options = rig.options(ROOT, "default", "tcp");
        options.tls = tls.clone();
        assert_denied(Client::connect(&options).map(drop), &[cause]);
        let mut config = EngineConfig::default();
        (config.trust.token, config.tls) = (Token::new(ROOT), tls);
        let engine = Engine::start(config).unwrap();
        assert_denied(
            engine.peer(&store, None).regions(Instant::now() + PATIENCE).map_err(Into::into),
            &[cause],
        );
    }
    for server in [&rig.cluster.masters[0], &rig.cluster.stores[0]] {
        let causes = ["unknown issuer", "has expired", "requires TLS"];
        wait_until("the causes to be logged", || {
            causes.iter().all(|cause| server.log().contains(cause))
        });
    }
}

#[test]
fn a_caller_with_certificates_verifies_the_server_and_never_falls_back_unasked() {
    let (authority, files) = (Authority::new("ours"), tempfile::tempdir().unwrap());
    let issue = |year, name| {
        let mut tls = authority.issue_until(year, &files.path().join(name), &[&authority]);
        tls.name = None;
        tls_flags(&tls).join(" ")
    };
    let (valid, expired) = (issue(4000, "valid"), issue(2001, "expired"));
    let master =
        |flags: &str| Server::start(&mut kvmesh(), &format!("master --listen 127.0.0.1:0 {flags}"));
    master(&valid).run(&format!("ls {valid}")).text();
    master(&expired).run(&format!("ls {valid}")).fails(1, &["other end's certificate has expired"]);
    let plain = master("");
    plain.run(&format!("ls {valid}")).fails(1, &["requires TLS"]);
    let allowed = plain.run(&format!("ls {valid} --tls-optional"));
    assert_mentions(&allowed.stderr, &["not encrypted"]);
    allowed.text();
}

#[test]
fn files_that_are_wrong_are_named_and_those_from_any_editor_work() {
    let (authority, files) = (Authority::new("ours"), tempfile::tempdir().unwrap());
    let [tls, other] =
        ["own", "other"].map(|name| authority.issue(&files.path().join(name), &[&authority]));
    let with = |change: &dyn Fn(&mut TlsOptions)| {
        let mut tls = tls.clone();
        change(&mut tls);
        run(kvmesh().args(["master", "--listen=127.0.0.1:0"]).args(tls_flags(&tls)), "")
    };
    with(&|tls| tls.ca = None).fails(2, &["KVMESH_TLS_CA"]);
    with(&|tls| tls.key.clone_from(&other.key)).fails(2, &["other/key.pem", "own/cert.pem"]);
    with(&|tls| tls.cert.clone_from(&other.key)).fails(2, &["no PEM certificate"]);
    with(&|tls| tls.key = Some("absent.pem".into())).fails(2, &["absent.pem"]);

    for path in [&tls.cert, &tls.key, &tls.ca].into_iter().flatten() {
        let text =
            std::fs::read_to_string(path).unwrap().replace("\r\n", "\n").replace('\n', "\r\n");
        std::fs::write(path, format!("\u{feff}{text}\r\n\r\n")).unwrap();
    }
    let flags = tls_flags(&tls).join(" ");
    Server::up(&format!("--memory 1MiB {flags}")).put(&format!("key {flags}"), b"value").text();
}

#[test]
fn large_batches_and_scattered_pieces_cross_tls_whole() {
    let mut rig = Rig::encrypted(1, &[]);
    rig.add_store(&[]);
    let client = Client::connect(&rig.options(ROOT, "default", "tcp")).unwrap();
    for (count, bytes) in [(20_000, 100), (3, 5 * MIB + 1), (50, 16 * KIB - 1), (2, 8)] {
        let keys = keys(&format!("{bytes:0>200}"), count);
        put_all(&client, &keys, bytes, &PutOptions::default());
        assert_stored(&client, &keys, bytes);
    }
}

#[test]
#[allow(unsafe_code)]
fn a_write_to_a_peer_that_is_gone_raises_no_signal() {
    if child_role().is_none() {
        return assert!(spawn_child(&[], "host").wait().success());
    }
    // SAFETY: this only restores what a program that is not written in Rust starts with.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let mut rig = Rig::encrypted(1, &[]);
    let (address, trust) = (rig.cluster.address(), rig.options(ROOT, "", "tcp").trust);
    let tls = Tls::load(&rig.tls).unwrap();
    let greeter = Greeter { tls, ..Greeter::new(trust, Role::Client, Incarnation::mint()) };
    let mut socket = TcpStream::connect(&address).unwrap();
    let (tls, _) =
        greeter.connect_blocking(&mut socket, Callee::at(&address.parse().unwrap())).unwrap();
    let mut stream = Stream { socket, tls };
    rig.cluster.masters[0].kill();
    wait_until("a broken pipe", || {
        stream.write(b"call").is_err_and(|it| it.kind() == ErrorKind::BrokenPipe)
    });
}
