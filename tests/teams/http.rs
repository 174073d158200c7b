//! The status page and the metrics, behind TLS and a secret.

use std::io::{Read, Write};
use std::net::TcpStream;

use kvmesh_wire::stream::Stream;
use kvmesh_wire::tls::Tls;

use crate::rig::{ROOT, Rig};
use crate::run::{Commands, assert_mentions};
use crate::support::*;

/// The status code and the whole answer.
fn fetch(address: &str, tls: Option<&Tls>, path: &str, authorization: &str) -> (u16, String) {
    let mut stream = Stream::plain(TcpStream::connect(address).unwrap());
    stream.tls = tls.and_then(|tls| tls.connect(&address.parse().unwrap()).unwrap());
    if let Some(session) = &mut stream.tls {
        session.shake_hands(&mut stream.socket).unwrap();
    }
    write!(stream, "GET {path} HTTP/1.0\r\nAuthorization: {authorization}\r\n\r\n").unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    (answer.split(' ').nth(1).unwrap().parse().unwrap(), answer)
}

#[test]
fn pages_and_metrics_need_tls_and_a_secret_while_probes_stay_open() {
    let (master, store) = (free_address(), free_address());
    let mut rig = Rig::encrypted(1, &["--http-tls", "--http-auth", "--http", &master]);
    let team = format!("Bearer {}", rig.reader("team-a"));
    rig.add_store(&["--http-tls", "--http-auth", "--http", &store]);
    rig.add_store(&["--team=team-b"]);
    for namespace in ["team-a/m", "team-b/m"] {
        rig.client(ROOT, namespace).put("key", b"value").unwrap();
    }
    let (tls, root) = (Tls::load(&rig.tls).unwrap(), format!("Bearer {ROOT}"));
    // As a browser sends the user "any" with the token as the password.
    let browser = "Basic YW55OnRoZS1yb290LXRva2Vu";

    let pages = ["/", "/metrics", "/status.json", "/get_all_segments"];
    for (address, paths) in [(&master, &pages[..]), (&store, &pages[..2])] {
        rig.run(&format!("health --ready {address}")).text();
        assert_eq!(fetch(address, tls.as_ref(), "/healthz", "").0, 200);
        for path in paths {
            assert_eq!(fetch(address, None, path, &root).0, 403);
            let codes = ["", "Bearer wrong", &root, &team, browser]
                .map(|it| fetch(address, tls.as_ref(), path, it).0);
            assert_eq!(codes, [401, 401, 200, 200, 200], "{path}");
        }
    }
    let all =
        |secret: &str| pages.map(|path| fetch(&master, tls.as_ref(), path, secret).1).concat();
    wait_until("the token to see both teams", || all(&root).contains("team-b/m"));
    let seen = all(&team);
    assert_mentions(&seen, &["team-a/m", "kvmesh_prefix_used_bytes{prefix=\"team-a\"}"]);
    assert!(!seen.contains("team-b"), "{seen}");
}

#[test]
fn a_store_that_a_team_runs_takes_no_token_from_a_scraper() {
    let (rig, address) = (Rig::plain(1, &[]), free_address());
    let team = rig.writer("a");
    let flags = ["store", "--memory=1MiB", "--team=a", "--http-auth", "--http", &address];
    let store = Process::spawn(rig.command_as(&team).args(flags));
    store.ready();
    let code = |secret: &str| fetch(&address, None, "/metrics", &format!("Bearer {secret}")).0;
    wait_until("the store to admit its team", || code(&team) == 200);
    assert_eq!(code(ROOT), 401);
}
