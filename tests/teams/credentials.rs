//! Credentials, quotas, backups and the audit trail, as teams and administrators meet them.

use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant, SystemTime};

use kvmesh::{Client, CredentialOptions, ErrorKind, PutOptions};
use serde_json::json;

use crate::rig::{ROOT, Rig, assert_denied};
use crate::run::{Commands, Server, assert_mentions, feed};
use crate::support::*;

#[test]
fn an_engines_credential_uses_its_own_namespaces_and_administers_nothing() {
    let mut rig = Rig::plain(3, &[]);
    rig.add_store(&[]);
    rig.client(ROOT, "team-b/vllm").put("theirs", b"kept").unwrap();
    let secret = rig.run("credential create --namespace team-a/").text().trim().to_owned();

    for transport in ["shm", "tcp"] {
        let client =
            Client::connect(&rig.options(&secret, "team-a/vllm/model", transport)).unwrap();
        let keys = keys(transport, 3);
        put_all(&client, &keys, MIB, &PutOptions::default());
        assert_stored(&client, &keys, MIB);
    }
    for (words, named) in [
        ("member remove 3 --yes", "masters"),
        ("namespace clear team-b --prefix --yes", "team-b"),
        ("namespace clear team-b/vllm --yes", "team-b/vllm"),
        ("namespace quota team-a none --prefix", "quota"),
        ("credential create --namespace team-a", "credentials"),
        ("backup export -", "credentials"),
        ("get theirs -n team-b/vllm", "outside its prefix \"team-a\""),
        ("ls -n team-ab", "team-ab"),
        ("store --memory 1MiB", "--team"),
        ("store --memory 1MiB --team team-b", "--team"),
    ] {
        rig.run_as(&secret, words).fails(1, &["denied", named]);
    }
    rig.run_as(&secret, "master --listen 127.0.0.1:0").fails(2, &["denied", "master"]);
    assert_eq!(rig.client(ROOT, "team-b/vllm").get("theirs").unwrap(), b"kept");
    assert_eq!(
        rig.run_as(&secret, "namespace clear team-a --prefix --yes --json").json()["removed"],
        6
    );
}

#[test]
fn a_team_learns_no_other_teams_names() {
    let mut rig = Rig::plain(1, &[]);
    rig.add_store(&[]);
    rig.add_store(&["--team=secret-team"]);
    rig.run("namespace quota secret-plans 1MiB --prefix").text();
    rig.client(ROOT, "secret-plans/x").put("secret-key", b"1").unwrap();
    rig.client(ROOT, "team-a/x").put("earlier", b"1").unwrap();
    let secret = rig.reader("team-a");

    let watch = Process::spawn(rig.command_as(&secret).args(["watch", "--existing"]));
    let mut seen = watch.line("");
    rig.client(ROOT, "secret-plans/x").put("secret-too", b"1").unwrap();
    rig.client(ROOT, "team-a/x").put("later", b"1").unwrap();
    while !seen.contains("later") {
        seen += &watch.line("");
    }
    seen += &rig.run_as(&secret, "namespace list --json").text();
    seen += &rig.run_as(&secret, "status --json").text();
    assert_mentions(&seen, &["earlier", "team-a/x"]);
    assert!(!seen.contains("secret"), "{seen}");
}

#[test]
fn a_read_only_credential_changes_nothing_over_any_transport() {
    let mut rig = Rig::plain(1, &[]);
    let store = rig.add_store(&[]).parse().unwrap();
    rig.client(ROOT, "a").put("key", b"value").unwrap();
    let secret = rig.reader("a");
    for transport in ["shm", "tcp"] {
        let client = Client::connect(&rig.options(&secret, "a", transport)).unwrap();
        assert_eq!(client.get("key").unwrap(), b"value");
        assert_denied(client.put("other", b"1"), &["read-only"]);
        assert_denied(client.remove(&["key"]).remove(0), &["read-only"]);

        let (engine, deadline) = (client.engine().unwrap(), Instant::now() + PATIENCE);
        let (peer, source) = (engine.peer(&store, None), engine.allocate(4096).unwrap());
        let segment = peer.regions(deadline).unwrap()[0].id;
        let pieces = [kvmesh::transfer::Piece { local: 0, remote: 0, length: 4096 }];
        let write = kvmesh::transfer::Batch::write(segment, &pieces, deadline);
        assert_denied(peer.transfer_region(&source, &write).map_err(Into::into), &["read-only"]);
    }
    assert_eq!(rig.client(ROOT, "a").get("key").unwrap(), b"value");
}

#[test]
fn revocation_and_expiry_end_open_connections_to_masters_and_stores() {
    let mut rig = Rig::plain(1, &[]);
    let store = rig.add_store(&[]).parse().unwrap();
    let open = |secret: &str, transport| {
        let client = Client::connect(&rig.options(secret, "a", transport))?;
        client.put(transport, b"value").map(|_| client)
    };
    let assert_cut_off = |client: &Client, cause| {
        let error = wait_for("the masters' denial", || client.get("tcp").err());
        assert_denied(Err::<(), _>(error), &[cause]);
        let peer = client.engine().unwrap().peer(&store, None);
        let list = || peer.regions(Instant::now() + PATIENCE).err().map(kvmesh::Error::from);
        wait_until("the store's denial", || {
            list().is_some_and(|it| it.kind() == ErrorKind::Denied)
        });
    };

    let (id, secret) = rig.issue(&CredentialOptions::new("a"));
    let clients = ["tcp", "shm"].map(|transport| open(&secret, transport).unwrap());
    for client in &clients {
        client.engine().unwrap().peer(&store, None).regions(Instant::now() + PATIENCE).unwrap();
    }
    rig.run(&format!("credential revoke {id}")).fails(2, &["--yes"]);
    rig.run(&format!("credential revoke {id} --yes")).text();
    clients.iter().for_each(|client| assert_cut_off(client, "revoked"));

    let mut life = Duration::from_secs(1);
    let client = wait_for("a credential that lasts until it is used", || {
        let mut options = CredentialOptions::new("a");
        life *= 2;
        options.expires = Some(SystemTime::now() + life);
        open(&rig.issue(&options).1, "tcp").ok()
    });
    assert_cut_off(&client, "expired");
    assert_mentions(&rig.run("credential list").text(), &[&id, "revoked", "expired"]);
}

#[test]
fn a_quota_on_a_prefix_binds_every_engine_of_the_team() {
    let mut rig = Rig::plain(1, &[]);
    rig.add_store(&[]);
    let secret = rig.writer("team-a");
    rig.run("namespace quota team-a 4MiB --prefix").text();
    for engine in ["team-a/vllm/before-upgrade", "team-a/sglang/m", "team-a/vllm/after-upgrade"] {
        put_all(&rig.client(&secret, engine), &keys("block", 3), MIB, &PutOptions::default());
    }
    let usage = rig.run("namespace list --prefix team-a --json").json();
    let expected = json!({"prefix": "team-a", "objects": 4, "used_bytes": 4 * MIB, "quota_bytes": 4 * MIB, "dedicated": false});
    assert_eq!((&usage["prefixes"][0], &usage["used_bytes"]), (&expected, &json!(4 * MIB)));

    let exact = rig.run("namespace quota team-a 1KiB");
    assert_mentions(&exact.stderr, &["--prefix"]);
    assert_stored(&rig.client(&secret, "team-a/vllm/after-upgrade"), &keys("block", 3), MIB);
    rig.run("namespace clear team-a --prefix").fails(2, &["4 objects", "--yes"]);
    rig.run("namespace quota / 1MiB --prefix").fails(2, &["not a prefix"]);
}

#[test]
fn an_export_restores_quotas_and_credentials_on_a_new_cluster() {
    let old = Rig::plain(1, &[]);
    let secret = old.run("credential create -n a --expires 90d --name engines").text();
    let (revoked_id, revoked) = old.issue(&CredentialOptions::new("b"));
    let early = old.run("backup export -").bytes();
    old.run(&format!("credential revoke {revoked_id} --yes")).text();
    old.run("namespace quota a 2MiB --prefix").text();
    old.run("namespace quota a/x 1MiB").text();
    let file = old.files.path().join("backup.json");
    old.run(&format!("backup export {}", file.display())).text();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);

    let mut new = Rig::plain(1, &[]);
    new.add_store(&[]);
    new.run(&format!("backup apply {}", file.display())).text();
    feed(&mut new.command(), "backup apply -", &early).text();
    assert_eq!(new.run("backup export -").bytes(), std::fs::read(&file).unwrap());
    new.client(&secret, "a/x").put("key", b"value").unwrap();
    new.run_as(&revoked, "ls -n b").fails(1, &["revoked"]);

    new.cluster.restart_master(0);
    assert_eq!(new.client(&secret, "a/x").get("key").unwrap(), b"value");
}

#[test]
fn the_first_export_format_applies_as_editors_save_it_and_a_damaged_one_changes_nothing() {
    let (rig, fixture) = (Rig::plain(1, &[]), include_str!("backup-v1.json"));
    let apply = |text: &str| feed(&mut rig.command(), "backup apply -", text.as_bytes());
    let empty = rig.run("backup export -").text();
    for (from, to, cause) in [
        ("\"version\": 1", "\"version\": 2", "format version 2"),
        ("0101\"", "01\"", "credential number 1"),
        ("\"read_only\"", "\"readonly\"", "readonly"),
        ("2126-", "soon-", "expires"),
        ("]\n}", "", "JSON"),
    ] {
        apply(&fixture.replace(from, to)).fails(2, &[cause]);
    }
    assert_eq!(rig.run("backup export -").text(), empty);
    apply(&format!("\u{feff}{}\r\n", fixture.replace('\n', "\r\n"))).text();
    assert_eq!(rig.run("backup export -").text(), fixture);
}

#[test]
fn each_act_and_denial_is_one_line_without_a_secret_and_a_flood_is_cut() {
    let rig = Rig::plain(1, &[]);
    let (id, secret) = rig.issue(&CredentialOptions::new("a"));
    let (flooder_id, flooder) = rig.issue(&CredentialOptions::new("f"));
    let flood = rig.client(&flooder, "other");
    (0..2000).for_each(|_| assert_denied(flood.get("key"), &["read"]));
    assert_denied(rig.client(&secret, "b\n{\"forged\": 1}").get("key"), &["read"]);
    rig.run("namespace quota a 1MiB --prefix").text();
    rig.run("backup export -").text();
    rig.run_as("a-wrong-token", "status").fails(1, &["tokens differ"]);

    let lines = |credential: &str| {
        let all = rig.audit().into_iter().filter(|line| line["credential"] == credential);
        all.map(|line| format!("{} {}", line["action"], line["outcome"]).replace('"', ""))
            .collect::<Vec<_>>()
    };
    wait_until("the last line", || lines("none").contains(&"connect denied".to_owned()));
    let acts = [
        format!("create credential {id} for prefix a done"),
        format!("create credential {flooder_id} for prefix f done"),
        "set the quota of prefix a to 1048576 bytes done".into(),
        "export credentials done".into(),
    ];
    assert_eq!((lines("root"), lines(&id)), (acts.to_vec(), vec!["read denied".to_owned()]));
    assert!((100..400).contains(&lines(&flooder_id).len()));
    let log = rig.cluster.masters[0].log();
    for hidden in [ROOT, "a-wrong-token", secret.rsplit('-').next().unwrap()] {
        assert!(!log.contains(hidden), "{hidden}");
    }
}

#[test]
fn a_cluster_without_a_token_issues_no_credential() {
    Server::up("--memory 1MiB").run("credential create -n a").fails(1, &["no token"]);
}
