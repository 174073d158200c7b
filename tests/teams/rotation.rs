//! Changing tokens and certificates, and switching TLS on, in a cluster that is in use.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use kvmesh::{Client, ClientOptions, PutOptions, TlsOptions, Token};
use kvmesh_fixtures::Authority;
use kvmesh_wire::tls::Tls;

use crate::rig::{ROOT, Rig, assert_denied};
use crate::support::*;

/// Files are reread within a second. An operator waits this long between the steps of a rotation.
const STEP: Duration = Duration::from_secs(2);
const BYTES: usize = 64 * KIB;

/// Runs `work` while a lasting client and a series of new ones use the cluster, and fail no call.
fn under_load(options: &[ClientOptions], work: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_done = AtomicBool::new(false);
    let load = |options: &ClientOptions| {
        let (lasting, kept) = (Client::connect(options).unwrap(), keys("kept", 8));
        put_all(&lasting, &kept, BYTES, &PutOptions::default());
        for round in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
            for client in [&lasting, &Client::connect(options).unwrap()] {
                let passing = keys(&format!("round-{round}"), 1);
                put_all(client, &passing, BYTES, &PutOptions::default().replicas(2));
                assert_stored(client, &[&kept[..], &passing].concat(), BYTES);
                assert_eq!(client.remove(&passing), [Ok(true)]);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        assert_stored(&Client::connect(options).unwrap(), &kept, BYTES);
    };
    std::thread::scope(|scope| {
        let _stop = Stop(&is_done);
        options.iter().for_each(|options| drop(scope.spawn(|| load(options))));
        work();
    });
}

#[test]
fn tokens_and_certificates_rotate_under_load_with_no_failed_call_and_no_lost_object() {
    let mut rig = Rig::encrypted(3, &["--suspect-after=20s", "--lost-after=60s"]);
    let secret = rig.writer("a");
    for _ in 0..2 {
        rig.add_store(&[]);
        rig.add_teams_store(&secret, "a");
    }
    let mut root = rig.options(ROOT, "root", "tcp");
    root.trust.token = Some(Token::read(&rig.token_file()).unwrap());
    let mut root_on_teams_stores = root.clone();
    root_on_teams_stores.namespace = "a/root".into();
    let stale = rig.root();
    let (first, second) = (&rig.authority, &Authority::new("second"));
    let old_certificate = first.issue(&rig.files.path().join("old"), &[first, second]);

    under_load(&[root, root_on_teams_stores, rig.options(&secret, "a/m", "shm,tcp")], || {
        for (tokens, issuer, trusted) in [
            (format!("{ROOT}\r\nnew\r\n"), first, &[first, second][..]),
            (format!("new\n{ROOT}\n"), second, &[first, second]),
            ("new".into(), second, &[second]),
        ] {
            std::thread::sleep(STEP);
            let staged = rig.files.path().join("staged");
            std::fs::write(&staged, tokens).unwrap();
            std::fs::rename(&staged, rig.token_file()).unwrap();
            issuer.issue(rig.files.path(), trusted);
        }
        let error = wait_for("the old token's connection to end", || stale.admin().status().err());
        assert_denied(Err::<(), _>(error), &["tokens differ"]);
        std::thread::sleep(STEP);
    });
    let mut options = rig.options("new", "root", "tcp");
    options.tls = old_certificate;
    assert_denied(Client::connect(&options).map(drop), &["does not trust"]);
}

#[test]
fn a_process_that_starts_in_the_middle_of_a_change_waits_for_its_end() {
    let (authority, files) = (Authority::new("ours"), tempfile::tempdir().unwrap());
    let [tls, old] =
        ["own", "old"].map(|name| authority.issue(&files.path().join(name), &[&authority]));
    let token = files.path().join("token");
    std::fs::write(&token, ROOT).unwrap();
    let load_tls = || Tls::load(&tls).map(drop);
    let load_token = || Token::read(&token).map(drop);
    for (path, meanwhile, load) in [
        (tls.ca.as_ref().unwrap(), vec![], &load_tls as &dyn Fn() -> std::io::Result<()>),
        (tls.key.as_ref().unwrap(), std::fs::read(old.key.unwrap()).unwrap(), &load_tls),
        (&token, vec![], &load_token),
    ] {
        let finished = std::fs::read(path).unwrap();
        std::fs::write(path, meanwhile).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(50));
                std::fs::write(path, finished).unwrap();
            });
            load().unwrap();
        });
    }
}

#[test]
fn tls_is_switched_on_by_two_rolling_restarts_that_keep_the_cache() {
    let mut rig = Rig::plain(3, &[]);
    let memory = tempfile::tempdir_in("/dev/shm").unwrap();
    let kept = |n: usize| format!("--memory-dir={}", memory.path().join(n.to_string()).display());
    (0..2).for_each(|n| drop(rig.add_store(&[&kept(n)])));
    let keys = keys("block", 40);
    keys.chunks(1).for_each(|key| put_all(&rig.root(), key, BYTES, &PutOptions::default()));
    let assert_served = |rig: &Rig, tls: &TlsOptions| {
        let mut options = rig.options(ROOT, "default", "tcp");
        options.tls = tls.clone();
        let client = Client::connect(&options).unwrap();
        wait_until("a healthy cluster", || client.admin().status().is_ok_and(|it| it.healthy));
        assert_stored(&client, &keys, BYTES);
    };

    let required = rig.authority.issue(rig.files.path(), &[&rig.authority]);
    let mut optional = required.clone();
    optional.optional = true;
    // While servers change, so do the clients: these are the two kinds that are about in each round.
    for (servers, clients) in
        [(&optional, [&TlsOptions::default(), &optional]), (&required, [&optional, &required])]
    {
        for n in 0..3 {
            rig.cluster.masters[n].terminate();
            rig.cluster.masters[n] =
                Process::spawn(rig.cluster.master_command(n).args(tls_flags(servers)));
            rig.cluster.masters[n].ready();
            clients.iter().for_each(|tls| assert_served(&rig, tls));
        }
        rig.tls = servers.clone();
        for n in 0..2 {
            rig.cluster.stores[0].terminate();
            rig.cluster.stores.remove(0);
            rig.cluster.store_addresses.remove(0);
            rig.add_store(&[&kept(n)]);
            clients.iter().for_each(|tls| assert_served(&rig, tls));
        }
    }
    rig.tls = TlsOptions::default();
    assert_denied(
        Client::connect(&rig.options(ROOT, "default", "tcp")).map(drop),
        &["requires TLS"],
    );
}
