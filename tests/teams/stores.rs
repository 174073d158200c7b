//! Stores that are dedicated to one team.

use std::time::Instant;

use kvmesh::{Client, CredentialOptions, PutOptions, ReplicaInfo, Tier};

use crate::rig::{ROOT, Rig, assert_denied};
use crate::run::Commands;
use crate::support::relay::Relay;
use crate::support::*;

fn replicas(client: &Client, key: &str) -> Vec<ReplicaInfo> {
    client.stat(&[key]).remove(0).unwrap().map_or(Vec::new(), |object| object.replicas)
}

fn holders(client: &Client, keys: &[String]) -> Vec<String> {
    let replicas = keys.iter().flat_map(|key| replicas(client, key));
    let mut addresses: Vec<_> = replicas.map(|replica| replica.address.to_string()).collect();
    addresses.sort();
    addresses.dedup();
    addresses
}

#[test]
fn a_teams_objects_and_callers_are_alone_on_its_stores() {
    let mut rig = Rig::encrypted(1, &[]);
    let (team, other) = (rig.writer("a"), rig.writer("b"));
    let shared = rig.add_store(&[]);
    let mut own = [rig.add_store(&["--team=a"]), rig.add_teams_store(&team, "a")];
    own.sort();
    let (ours, theirs, keys) =
        (rig.client(&team, "a/m"), rig.client(&other, "b/m"), keys("block", 20));
    put_all(&ours, &keys, 64 * KIB, &PutOptions::default().replicas(2));
    put_all(&theirs, &keys, 64 * KIB, &PutOptions::default());
    assert_eq!((holders(&ours, &keys), holders(&theirs, &keys)), (own.to_vec(), vec![shared]));
    for address in &own {
        let peer = theirs.engine().unwrap().peer(&address.parse().unwrap(), None);
        assert_denied(
            peer.regions(Instant::now() + PATIENCE).map_err(Into::into),
            &["another team's"],
        );
    }

    let drain = rig.run(&format!("node drain {} --dry-run --json", rig.cluster.store_addresses[0]));
    assert_eq!(drain.json()["shortfall_bytes"], keys.len() * 64 * KIB);
    for secret in [ROOT, &team, &other] {
        rig.run_as(secret, "doctor").text();
    }

    // Only the store that has no token is left, and a new one is repaired from it.
    rig.cluster.stores[1].terminate();
    for secret in [ROOT, &rig.reader("a/m")] {
        assert_stored(&rig.client(secret, "a/m"), &keys, 64 * KIB);
    }
    rig.add_store(&["--team=a"]);
    wait_until("repair", || keys.iter().all(|key| replicas(&ours, key).len() == 2));
}

#[test]
fn a_store_whose_credential_is_revoked_is_not_ready_and_admits_nobody() {
    let rig = Rig::plain(1, &[]);
    let ((id, secret), other, http) =
        (rig.issue(&CredentialOptions::new("a")), rig.writer("a"), free_address());
    let store = Process::spawn(rig.command_as(&secret).args([
        "store",
        "--memory=1MiB",
        "--team=a",
        "--http",
        &http,
    ]));
    let (address, client) = (store.ready().parse().unwrap(), rig.client(&other, "a"));
    let peer = client.engine().unwrap().peer(&address, None);
    peer.regions(Instant::now() + PATIENCE).unwrap();

    rig.root().admin().revoke_credential(&id).unwrap();
    wait_until("the store to be unready", || {
        rig.run(&format!("health --ready {http}")).stderr.contains("revoked")
    });
    wait_until("the store to turn callers away", || {
        peer.regions(Instant::now() + PATIENCE).is_err()
    });
}

#[test]
fn a_store_admits_no_credential_before_it_has_joined() {
    let rig = Rig::plain(1, &[]);
    let (team, relay, address) =
        (rig.writer("a"), Relay::to(&rig.cluster.address()), free_address());
    // Only the request to join has the host's name.
    relay.drop_requests_with("unjoined");
    let flags = ["store", "--memory=1MiB", "--team=a", "--host=unjoined", "--listen", &address];
    let _store =
        Process::spawn(rig.command_as(&team).env("KVMESH_MASTER", &relay.address).args(flags));
    let regions = |secret| {
        let client = rig.client(secret, "a");
        let peer = client.engine().unwrap().peer(&address.parse().unwrap(), None);
        peer.regions(Instant::now() + PATIENCE).map_err(Into::into)
    };
    wait_until("the store to have the masters' keys", || regions(ROOT).is_ok());
    assert_denied(regions(&team), &[]);
}

#[test]
fn a_disk_brings_no_other_teams_objects_into_a_dedicated_store() {
    let mut rig = Rig::plain(1, &[]);
    let disk = format!("--disk={}=128MiB", rig.files.path().join("disk").display());
    rig.add_store(&[&disk]);
    let (client, keys) = (rig.client(ROOT, "b"), keys("block", 31));
    keys.chunks(1).for_each(|key| put_all(&client, key, MIB, &PutOptions::default()));
    let is_on_disk = |key: &&String| replicas(&client, key).iter().any(|it| it.tier == Tier::Disk);
    let demoted = wait_for("a demotion", || keys.iter().find(is_on_disk));

    rig.cluster.stores[0].terminate();
    rig.add_store(&[&disk, "--team=a"]);
    assert!(client.get(demoted).is_err());
}

#[test]
fn a_cluster_can_forbid_a_transport() {
    let mut rig = Rig::plain(1, &["--forbid-transport=shm,rdma"]);
    rig.add_store(&[]);
    let client = rig.root();
    client.put("key", b"value").unwrap();
    assert_eq!(client.get("key").unwrap(), b"value");
    rig.run("get key --transport shm").fails(1, &["the cluster forbids it"]);
}
