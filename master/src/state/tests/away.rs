//! Stores that go away, and return with their memory.

use super::cluster::*;
use crate::catalog::ClusterVersion;

fn cluster_of<const N: usize>(sizes: [u64; N]) -> (Cluster, [StoreId; N]) {
    let mut cluster = Cluster::new();
    cluster.leader.raise_version(ClusterVersion::AWAY_STORES, cluster.now);
    let stores = std::array::from_fn(|at| cluster.add_store(&format!("host-{at}"), sizes[at]));
    (cluster, stores)
}

fn twice() -> PutTerms {
    PutTerms { replicas: 2, ..terms() }
}

fn silence(cluster: &mut Cluster, store: StoreId) {
    cluster.model(store).silent = true;
    cluster.advance(11 * SECOND);
}

fn suspend(cluster: &mut Cluster, store: StoreId) {
    cluster.ask(Request::Suspend(Joined { cluster: CLUSTER, store }));
}

#[test]
fn what_happened_to_a_key_meanwhile_wins_over_what_returns() {
    for restarted in [false, true] {
        let (mut cluster, [store]) = cluster_of([MIB]);
        let all = keys("k", 0..4);
        cluster.put(&all, BLOCK);
        cluster.put_on(&PutTerms::plain("cleared"), &all, BLOCK);
        cluster.edit(&all[2..3], Edit::Expire(Some(20 * SECOND)));
        let located = cluster.get("k3");
        silence(&mut cluster, store);
        assert_eq!((cluster.present(&all), cluster.status().objects), (0, 0));
        assert!(!cluster.confirm(&located));

        cluster.add_store("other", MIB);
        assert_eq!(cluster.edit(&all[..1], Edit::Remove), [Edited::Done]);
        cluster.put(&all[1..2], 7);
        let clear = NamespaceChange::Clear(cluster.write_id());
        cluster.ask(Request::ChangeNamespace("cleared".into(), clear));
        cluster.advance(10 * SECOND);
        cluster.check();
        cluster.follower = reload(&mut cluster.leader);
        cluster.fail_over();

        let store = cluster.bring_back(store, restarted).unwrap();
        let found = cluster.locate(&all, Purpose::Exists, None).found;
        let expected = [Found::Missing, Found::Present(7), Found::Missing, Found::Present(BLOCK)];
        assert_eq!(found, expected);
        assert_eq!((cluster.store(store).used_bytes, cluster.status().objects), (BLOCK, 2));
        cluster.check();
    }
}

#[test]
fn reserved_space_returns_reserved_or_quarantined_until_it_is_fenced() {
    let (mut cluster, [store]) = cluster_of([MIB]);
    let (silent, alive) = (cluster.new_writer(), cluster.write_id());
    cluster.reserve(silent, &terms(), objects(&keys("silent", 0..2), BLOCK));
    cluster.reserve(alive, &terms(), objects(&keys("alive", 0..1), BLOCK));
    suspend(&mut cluster, store);
    cluster.advance(20 * SECOND);
    cluster.check();

    let store = cluster.bring_back(store, true).unwrap();
    cluster.model(store).stalled = true;
    cluster.advance(SECOND);
    let status = cluster.store(store);
    assert_eq!((status.reserved_bytes, status.quarantined_bytes), (BLOCK, 2 * BLOCK));
    assert_eq!(cluster.model(store).working, [Order::Fence(silent.epoch)]);
    assert_eq!(cluster.commit(alive, &[Landing::Landed]), Response::Flags(vec![true]));
    cluster.model(store).stalled = false;
    cluster.advance(SECOND);
    assert_eq!(cluster.store(store).used_bytes, BLOCK);
    cluster.check();
}

#[test]
fn a_put_whose_only_store_went_away_is_not_acknowledged() {
    let (mut cluster, [store]) = cluster_of([MIB]);
    let id = cluster.write_id();
    cluster.reserve(id, &terms(), objects(&keys("k", 0..1), BLOCK));
    suspend(&mut cluster, store);
    assert_eq!(cluster.commit(id, &[Landing::Landed]), Response::Flags(vec![false]));
    cluster.check();
}

#[test]
fn repair_goes_ahead_and_a_return_leaves_no_replica_too_many() {
    for is_repaired_first in [true, false] {
        let (mut cluster, [first, _]) = cluster_of([MIB, MIB]);
        cluster.put_on(&twice(), &keys("k", 0..10), BLOCK);
        let third = cluster.add_store("c", MIB);
        cluster.model(third).stalled = !is_repaired_first;
        suspend(&mut cluster, first);
        assert_eq!(cluster.status().under_replicated, 10);
        cluster.advance(SECOND);
        assert_eq!(cluster.status().under_replicated, if is_repaired_first { 0 } else { 10 });
        cluster.bring_back(first, true).unwrap();
        cluster.model(third).stalled = false;
        cluster.advance(SECOND);
        let used = cluster.status().stores.into_iter().map(|store| store.used_bytes);
        assert_eq!(used.sum::<u64>(), 20 * BLOCK);
        cluster.check();
    }
}

#[test]
fn repair_evicts_from_a_full_pool_only_once_the_store_is_overdue() {
    let (mut cluster, stores) = cluster_of([16 * BLOCK; 3]);
    cluster.put_on(&twice(), &keys("k", 0..40), BLOCK);
    let before = cluster.status();
    let stores = stores.map(|store| {
        suspend(&mut cluster, store);
        cluster.advance(70 * SECOND);
        cluster.bring_back(store, true).unwrap()
    });
    silence(&mut cluster, stores[0]);
    cluster.advance(50 * SECOND);
    let after = cluster.status();
    assert_eq!(after.counters["evictions"], before.counters["evictions"]);
    assert_eq!((after.objects, after.under_replicated > 0), (before.objects, true));
    cluster.advance(15 * SECOND);
    assert_eq!(cluster.status().under_replicated, 0);
    cluster.check();
}

#[test]
fn objects_whose_replicas_are_all_away_are_not_counted() {
    let (mut cluster, stores) = cluster_of([MIB, MIB]);
    cluster.put_on(&twice(), &keys("k", 0..10), BLOCK);
    stores.into_iter().for_each(|store| suspend(&mut cluster, store));
    cluster.advance(SECOND);
    let status = cluster.status();
    assert_eq!((status.objects, status.object_bytes, status.under_replicated), (0, 0, 0));
    cluster.bring_back(stores[0], true).unwrap();
    let status = cluster.status();
    assert_eq!((status.objects, status.under_replicated), (10, 10));
}

#[test]
fn a_late_copy_of_a_return_brings_nothing_back() {
    for restarted in [false, true] {
        let (mut cluster, [store]) = cluster_of([MIB]);
        cluster.put(&keys("k", 0..1), BLOCK);
        suspend(&mut cluster, store);
        let request = Request::Return(cluster.return_of(store, restarted));
        let Response::Joined(joined) = cluster.ask(request.clone()) else { panic!() };
        assert_eq!(cluster.ask(request.clone()), Response::Joined(joined));
        suspend(&mut cluster, joined.store);
        assert_eq!(cluster.ask(request), Response::Joined(joined));
        assert!(cluster.status().stores.is_empty());
    }
}

#[test]
fn only_the_memory_that_the_catalog_describes_may_return() {
    let (mut cluster, [store]) = cluster_of([MIB]);
    let [stale, mut resized] = [(); 2].map(|()| cluster.return_of(store, true));
    resized.join.segments[0].bytes *= 2;
    let unknown = Response::Refused(Refusal::UnknownStore);
    assert_eq!(cluster.ask(Request::Return(resized)), unknown);
    cluster.bring_back(store, true).unwrap();
    assert_eq!(cluster.ask(Request::Return(stale)), unknown);
}

#[test]
fn away_memory_is_forgotten_in_time_or_on_removal() {
    let (mut cluster, [first, second]) = cluster_of([MIB, MIB]);
    cluster.put_on(&twice(), &keys("k", 0..10), BLOCK);
    [first, second].into_iter().for_each(|store| suspend(&mut cluster, store));
    cluster.ask(Request::ChangeStore(StoreChange::Remove(first)));
    assert_eq!(cluster.bring_back(first, false), Err(Refusal::StoreRemoved));
    assert_eq!(cluster.bring_back(first, true), Err(Refusal::UnknownStore));
    cluster.fail_over();
    cluster.now.unix += 3600 * SECOND;
    cluster.advance(SECOND);
    assert_eq!(cluster.bring_back(second, false), Err(Refusal::UnknownStore));
    assert_eq!(cluster.leader.catalog.objects().count(), 0);
    cluster.check();
}

#[test]
fn below_version_3_a_store_that_stops_is_gone() {
    let mut cluster = Cluster::new();
    cluster.leader.raise_version(ClusterVersion(2), cluster.now);
    let store = cluster.add_store("a", MIB);
    assert_eq!(cluster.bring_back(store, true), Err(Refusal::UnknownStore));
    suspend(&mut cluster, store);
    assert!(!cluster.leader.catalog.knows_store(store.into()));
}

#[test]
fn going_away_and_returning_log_one_small_record_each() {
    let (mut cluster, [store]) = cluster_of([64 * MIB]);
    cluster.try_put(&terms(), objects(&keys("k", 0..4000), 1));
    cluster.log.clear();
    suspend(&mut cluster, store);
    cluster.bring_back(store, true).unwrap();
    assert!(cluster.log.len() == 2 && cluster.log.concat().len() < 200);
    assert_eq!(cluster.present(&keys("k", 0..4000)), 4000);
}
