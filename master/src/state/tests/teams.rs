//! Quotas by prefix, dedicated stores, and what is stored of credentials.

use kvmesh_protocol::wire::codec::{self, Format};
use kvmesh_protocol::wire::credential::{CredentialId, SecretKey};

use super::cluster::*;
use crate::catalog::record::Record;
use crate::catalog::teams::{self, PrefixSettings};
use crate::catalog::types::WriterId;
use crate::eviction::Arrival;
use crate::state::{ClusterVersion, Origin};

fn current(mut cluster: Cluster) -> Cluster {
    cluster.leader.raise_version(ClusterVersion::TEAMS, cluster.now);
    cluster
}

fn change(cluster: &mut Cluster, prefix: &str, change: PrefixChange) -> Response {
    cluster.ask(Request::ChangePrefix(prefix.into(), change))
}

fn put(cluster: &mut Cluster, namespace: &str, count: u64) {
    cluster.put_on(&PutTerms::plain(namespace), &keys("k", 0..count), BLOCK);
}

fn counts(cluster: &Cluster) -> Vec<(String, u64)> {
    cluster.leader.namespaces().into_iter().map(|it| (it.name, it.objects)).collect()
}

#[track_caller]
fn assert_counts(cluster: &Cluster, expected: &[(&str, u64)]) {
    let expected: Vec<_> = expected.iter().map(|&(name, count)| (name.to_owned(), count)).collect();
    assert_eq!(counts(cluster), expected);
}

fn dedicated(cluster: &mut Cluster, host: &str, team: &str) -> StoreId {
    let mut join = cluster.offer(host, MIB);
    join.labels.insert(TEAM_LABEL.into(), team.into());
    cluster.join(join)
}

fn credential(id: u64) -> Credential {
    Credential {
        id: CredentialId(id),
        name: "n".into(),
        prefix: "a".into(),
        read_only: false,
        expires_ms: None,
        revoked: false,
        key: Some(SecretKey([7; 32])),
    }
}

#[test]
fn a_prefix_over_its_quota_evicts_its_coldest_objects_and_no_others() {
    let mut cluster = current(Cluster::of(&[MIB]));
    change(&mut cluster, "a", PrefixChange::Quota(Some(10 * BLOCK)));
    for namespace in ["ab", "a/old", "a0", "a/new"] {
        put(&mut cluster, namespace, 8);
    }
    assert_counts(&cluster, &[("a/new", 8), ("a/old", 2), ("a0", 8), ("ab", 8)]);
    cluster.fail_over();
    cluster.try_put(&PutTerms::plain("a"), objects(&keys("k", 0..5), BLOCK));
    assert_counts(&cluster, &[("a", 5), ("a/new", 5), ("a0", 8), ("ab", 8)]);
    change(&mut cluster, "a", PrefixChange::Quota(Some(3 * BLOCK)));
    assert_counts(&cluster, &[("a", 3), ("a0", 8), ("ab", 8)]);
    cluster.check();
}

#[test]
fn nested_and_exact_quotas_all_bind_and_evict_no_more_than_they_need() {
    let mut cluster = current(Cluster::of(&[MIB]));
    change(&mut cluster, "a", PrefixChange::Quota(Some(10 * BLOCK)));
    change(&mut cluster, "a/b", PrefixChange::Quota(Some(6 * BLOCK)));
    cluster.ask(Request::ChangeNamespace("a/b/c".into(), NamespaceChange::Quota(Some(2 * BLOCK))));
    for namespace in ["a/x", "a/b/d", "a/b/c"] {
        put(&mut cluster, namespace, 4);
    }
    assert_counts(&cluster, &[("a/b/c", 2), ("a/b/d", 4), ("a/x", 4)]);
    cluster.check();
}

#[test]
fn pins_within_a_prefix_refuse_a_put_and_say_so() {
    let mut cluster = current(Cluster::of(&[MIB]));
    change(&mut cluster, "a", PrefixChange::Quota(Some(2 * BLOCK)));
    cluster.put_on(&PutTerms { pin: Pin::Hard, ..PutTerms::plain("a/x") }, &keys("k", 0..2), BLOCK);
    let occupied = Occupied { pinned_bytes: 2 * BLOCK, ..Occupied::default() };
    let terms = PutTerms::plain("a/y");
    assert_eq!(cluster.try_one(&terms, "k", BLOCK), Grant::Refused(Shortage::Occupied(occupied)));
    let too_large = Shortage::Quota { size: 3 * BLOCK, quota: 2 * BLOCK };
    assert_eq!(cluster.try_one(&terms, "k", 3 * BLOCK), Grant::Refused(too_large));
}

#[test]
fn clearing_a_prefix_happens_once_and_keeps_its_quota() {
    let mut cluster = current(Cluster::of(&[MIB]));
    change(&mut cluster, "a", PrefixChange::Quota(Some(10 * BLOCK)));
    ["a", "a/x/y", "ab"].iter().for_each(|namespace| put(&mut cluster, namespace, 3));
    let clear = PrefixChange::Clear(cluster.new_writer());
    assert_eq!(change(&mut cluster, "a", clear), Response::Count(6));
    put(&mut cluster, "a/z", 12);
    assert_eq!(change(&mut cluster, "a", clear), Response::Count(6));
    assert_counts(&cluster, &[("a/z", 10), ("ab", 3)]);
    cluster.check();
}

#[test]
fn a_teams_objects_stay_on_its_stores_through_repair_and_all_others_stay_away() {
    let mut cluster = current(Cluster::of(&[MIB, MIB]));
    let own = ["x", "y", "z"].map(|host| dedicated(&mut cluster, host, "a"));
    cluster.put_on(&PutTerms { replicas: 2, ..PutTerms::plain("a/m") }, &keys("k", 0..20), BLOCK);
    put(&mut cluster, "ab", 30);
    cluster.ask(Request::ChangeStore(StoreChange::Remove(own[0])));
    cluster.stores.remove(&own[0]);
    cluster.advance(5 * SECOND);
    let stores = cluster.status().stores;
    let replicas = |team| {
        stores.iter().filter(|it| team_of(&it.labels) == team).map(|it| it.replicas).sum::<u64>()
    };
    assert_eq!((replicas(Some("a")), replicas(None)), (40, 30));
    cluster.check();
}

#[test]
fn a_team_whose_stores_are_gone_waits_until_it_is_shared_again() {
    let mut cluster = current(Cluster::of(&[MIB]));
    let own = dedicated(&mut cluster, "x", "a");
    let share = PrefixChange::Dedicated(false);
    assert!(matches!(change(&mut cluster, "a", share), Response::Refused(Refusal::Invalid(_))));
    cluster.ask(Request::ChangeStore(StoreChange::Remove(own)));
    cluster.stores.remove(&own);
    let none = Shortage::Stores { wanted: 1, available: 0 };
    assert_eq!(cluster.try_one(&PutTerms::plain("a"), "k", BLOCK), Grant::Refused(none));
    assert_eq!(change(&mut cluster, "a", share), Response::Done);
    put(&mut cluster, "a", 1);
    cluster.check();
}

#[test]
fn memory_does_not_return_under_another_team() {
    let mut cluster = current(Cluster::new());
    let store = cluster.add_store("host", MIB);
    let mut request = cluster.return_of(store, true);
    request.join.labels.insert(TEAM_LABEL.into(), "a".into());
    assert_eq!(cluster.ask(Request::Return(request)), Response::Refused(Refusal::UnknownStore));
}

#[test]
fn a_revocation_is_final_and_a_snapshot_keeps_it_and_the_owners_of_epochs() {
    let mut cluster = current(Cluster::new());
    for request in [1, 2].map(credential).map(Request::SetCredential) {
        assert_eq!(cluster.ask(request), Response::Done);
    }
    cluster.ask(Request::RevokeCredential(CredentialId(2)));
    cluster.ask(Request::SetCredential(credential(2)));
    let origin = Origin { host: None, prefix: Some("a".into()) };
    cluster.leader.handle_from(origin, u64::MAX, &Request::OpenEpoch, cluster.now);
    let Response::Epoch(own) = cluster.deliver().remove(0).response else { panic!() };

    let (state, now) = (reload(&mut cluster.leader), cluster.now);
    let keep = |epoch| Request::KeepEpoch(KeepEpoch { epoch, settled_below: 0 });
    let allows = |id, epoch| state.authorize(CredentialId(id), &keep(epoch), now).is_ok();
    assert_eq!([allows(1, own), allows(1, cluster.epoch), allows(2, own)], [true, false, false]);
    cluster.check();
}

#[test]
fn nothing_of_teams_is_logged_below_its_cluster_version() {
    let mut cluster = Cluster::new();
    let mut join = cluster.offer("host", MIB);
    join.labels.insert(TEAM_LABEL.into(), "a".into());
    let quota = Request::ChangePrefix("a".into(), PrefixChange::Quota(Some(1)));
    for request in [Request::SetCredential(credential(1)), quota, Request::Join(join)] {
        let answer = cluster.ask(request);
        assert!(
            matches!(&answer, Response::Refused(why) if why.to_string().contains("cluster version 3"))
        );
    }
}

#[test]
fn the_records_of_teams_keep_their_bytes() {
    let (name, prefix, key) = ("n".into(), "p".into(), Some([4; 32]));
    let credential = teams::Credential { name, prefix, read_only: true, expires_ms: Some(3), key };
    let records = vec![
        Record::CredentialSet(2, Some(credential.into())),
        Record::PrefixSet("p".into(), PrefixSettings { quota: Some(5), dedicated: true }),
        Record::EpochOwned(WriterId { term: 6, serial: 7 }, "p".into()),
    ];
    let head = [3, 0, 3, 29, 2, 1, 1, b'n', 1, b'p', 1, 1, 3, 1];
    let bytes = [&head[..], &[4; 32], &[30, 1, b'p', 1, 5, 1, 31, 6, 7, 1, b'p']].concat();
    assert_eq!(Format { name: "a log entry", version: 3 }.encode(&records), bytes);
    assert_eq!(
        format!("{:?}", codec::decode::<Vec<Record>>(&bytes[2..]).unwrap()),
        format!("{records:?}")
    );
}

#[test]
fn a_teams_store_displaces_no_other_teams_by_address_or_disk() {
    let mut cluster = current(Cluster::new());
    let shared = cluster.add_disk_store(1, MIB, MIB);
    cluster.ask(Request::SetCredential(credential(1)));
    let mut join = cluster.model(shared).join.clone();
    join.labels.insert(TEAM_LABEL.into(), "a".into());
    join.incarnation = Incarnation::from_bits(99);
    assert!(
        cluster
            .leader
            .authorize(CredentialId(1), &Request::Join(join.clone()), cluster.now)
            .is_err()
    );
    join.disks.clear();
    cluster.join(join);
    assert_eq!(cluster.status().stores.len(), 2);
}

#[test]
fn clearing_many_namespaces_leaves_none_behind_for_the_search_for_garbage() {
    let mut cluster = current(Cluster::of(&[MIB]));
    for number in 0..100 {
        put(&mut cluster, &format!("a/{number}"), 1);
    }
    let clear = PrefixChange::Clear(cluster.new_writer());
    assert_eq!(change(&mut cluster, "a", clear), Response::Count(100));
    assert!(cluster.leader.catalog.namespaces().iter().all(|(_, it)| !it.cleared));
    cluster.check();
}

#[test]
fn a_group_whose_hash_collides_evicts_nothing_of_another_namespace() {
    let mut cluster = current(Cluster::of(&[MIB]));
    put(&mut cluster, "a", 1);
    put(&mut cluster, "b", 1);
    let catalog = &mut cluster.leader.catalog;
    for slot in 0..2 {
        let object = catalog.object(slot);
        let (namespace, media) =
            (object.namespace, &Vec::from_iter(object.replicas.media().map(Into::into)));
        let (parent, group) = (None, Some(7));
        let arrival = Arrival { slot, key_hash: 0, size: BLOCK, namespace, parent, group, media };
        catalog.evictor().inserted(&[arrival]);
    }
    change(&mut cluster, "a", PrefixChange::Quota(Some(1)));
    assert_counts(&cluster, &[("b", 1)]);
}
