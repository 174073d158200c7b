use super::cluster::*;
use crate::settings::Settings;

fn twice() -> PutTerms {
    PutTerms { replicas: 2, ..terms() }
}

fn poll(store: StoreId) -> Request {
    let member = Joined { cluster: CLUSTER, store };
    Request::Poll(Poll {
        member,
        working: Vec::new(),
        reports: Vec::new(),
        disk_faults: Default::default(),
    })
}

#[test]
fn a_silent_store_is_first_suspect_and_then_lost() {
    let mut cluster = Cluster::new();
    let store = cluster.add_store("a", MIB);
    cluster.put(&["k".into()], BLOCK);
    let located = cluster.get("k");
    cluster.model(store).silent = true;
    cluster.advance(9 * SECOND);
    assert_eq!(cluster.store(store).state, StoreState::Suspect);
    let refusal = Grant::Refused(Shortage::Stores { wanted: 1, available: 0 });
    assert_eq!(cluster.try_one(&terms(), "new", 1), refusal);

    cluster.fail_over();
    cluster.advance(9 * SECOND);
    assert!(cluster.confirm(&located), "a takeover restarts the clock");
    cluster.advance(2 * SECOND);
    assert!(!cluster.confirm(&located));
    assert_eq!(cluster.stat("k"), Err(Absence::Lost));
    let answer = cluster.answer(poll(store));
    assert_eq!(answer.response, Response::Refused(Refusal::UnknownStore));
    assert!(answer.wait_for.committed && answer.wait_for.read_index);
    cluster.check();
}

#[test]
fn a_stalled_master_times_nobody_out() {
    let mut cluster = Cluster::of(&[MIB]);
    cluster.now.monotonic += 600 * SECOND;
    cluster.leader.tick(cluster.now);
    assert!(cluster.status().healthy);
    cluster.put(&["k".into()], 1);
}

#[test]
fn an_idle_poll_is_answered_in_time_and_logs_nothing() {
    let mut cluster = Cluster::of(&[MIB]);
    let entries = cluster.log.len();
    cluster.leader.handle(0, &poll(StoreId(1)), cluster.now);
    let answered = (1..).find(|_| {
        cluster.now.monotonic += SECOND / 100;
        cluster.leader.tick(cluster.now);
        !cluster.deliver().is_empty()
    });
    assert!(answered.is_some_and(|steps| (10..=25).contains(&steps)), "{answered:?}");
    assert_eq!(cluster.log.len(), entries);
}

#[test]
fn a_closed_connection_makes_a_store_suspect_until_it_polls() {
    let mut cluster = Cluster::new();
    let store = cluster.add_store("a", MIB);
    cluster.leader.store_disconnected(store, cluster.now);
    assert_eq!(cluster.store(store).state, StoreState::Suspect);
    cluster.run_stores();
    assert_eq!(cluster.store(store).state, StoreState::Up);
}

#[test]
fn a_restart_at_the_same_address_replaces_the_store_and_a_late_join_does_not() {
    let mut cluster = Cluster::new();
    let first = cluster.offer("a", MIB);
    let old = cluster.join(first.clone());
    cluster.put(&["k".into()], BLOCK);
    assert_eq!(cluster.join(first.clone()), old);
    let new = cluster.join(Join { incarnation: Incarnation::from_bits(77), ..first.clone() });
    assert_eq!(cluster.stat("k"), Err(Absence::Lost));
    assert_eq!(cluster.join(first), old);
    assert_eq!(cluster.status().stores.iter().map(|store| store.id).collect::<Vec<_>>(), [new]);
    cluster.check();
}

#[test]
fn a_removed_store_may_not_rejoin() {
    let mut cluster = Cluster::new();
    let store = cluster.add_store("a", MIB);
    for _ in 0..2 {
        assert_eq!(cluster.ask(Request::ChangeStore(StoreChange::Remove(store))), Response::Done);
    }
    let mut again = cluster.model(store).join.clone();
    again.segments[0].region = RegionId(2);
    for request in [poll(store), Request::Join(again)] {
        assert_eq!(cluster.ask(request), Response::Refused(Refusal::StoreRemoved));
    }
}

#[test]
fn losing_a_store_is_one_record_and_gc_in_small_steps() {
    let mut cluster = Cluster::new();
    let store = cluster.add_store("a", 64 * MIB);
    for batch in keys("k", 0..20_000).chunks(4000) {
        cluster.try_put(&terms(), objects(batch, 1));
    }
    cluster.ask(Request::Leave(Joined { cluster: CLUSTER, store }));
    assert_eq!(cluster.get("k19999"), Found::Missing);
    cluster.check();
    cluster.fail_over();
    let steps =
        std::iter::repeat_with(|| cluster.leader.tick(cluster.now)).take_while(|&more| more);
    assert!(steps.count() >= 5);
    assert_eq!(cluster.status().objects, 0);
    cluster.check();
}

#[test]
fn lost_replicas_are_rebuilt_at_the_set_rate_across_a_failover() {
    let mut cluster =
        Cluster::with(Settings { repair_bytes_per_second: 10 * MIB, ..Settings::default() });
    let [doomed, _] = ["a", "b"].map(|host| cluster.add_store(host, 256 * MIB));
    cluster.put_on(&twice(), &keys("k", 0..100), MIB);
    cluster.add_store("c", 256 * MIB);
    cluster.ask(Request::ChangeStore(StoreChange::Remove(doomed)));
    cluster.advance(5 * SECOND);
    let left = cluster.status().under_replicated;
    assert!((45..=55).contains(&left), "{left}");
    cluster.check();
    cluster.fail_over();
    cluster.advance(6 * SECOND);
    assert_eq!(cluster.status().under_replicated, 0);
    assert!(cluster.status().stores.iter().all(|store| store.used_bytes == 100 * MIB));
    cluster.check();
}

#[test]
fn a_copy_counts_only_if_it_worked_and_its_source_still_exists() {
    let mut cluster = Cluster::of(&[MIB, MIB]);
    cluster.put_on(&twice(), &keys("k", 0..2), BLOCK);
    let puller = cluster.add_store("c", MIB);
    cluster.model(puller).stalled = true;
    cluster.ask(Request::ChangeStore(StoreChange::Remove(StoreId(1))));
    cluster.advance(SECOND);
    cluster.put_on(
        &PutTerms { replace: true, avoid: vec![puller], ..terms() },
        &["k0".into()],
        BLOCK,
    );
    cluster.edit(&["k1".into()], Edit::Pin(Pin::Soft));
    assert_eq!(cluster.store(puller).reserved_bytes, 2 * BLOCK, "the store may still write there");
    cluster.model(puller).stalled = false;
    cluster.run_stores();
    assert_eq!(["k0", "k1"].map(|key| cluster.stat(key).unwrap().replicas.len()), [1, 2]);

    let failing = cluster.add_store("d", MIB);
    cluster.model(failing).fault = Some(Copied::Failed);
    cluster.ask(Request::ChangeStore(StoreChange::Remove(puller)));
    cluster.advance(SECOND);
    assert_eq!(cluster.status().under_replicated, 1);
    cluster.model(failing).fault = None;
    cluster.advance(SECOND);
    assert_eq!(cluster.status().under_replicated, 0);
    cluster.check();
}

#[test]
fn a_drain_loses_nothing_and_waits_for_a_place() {
    let mut cluster = Cluster::new();
    let leaving = cluster.add_disk_store(1, 64 * BLOCK, 16 * MIB);
    for key in keys("k", 0..500) {
        cluster.put(&[key], BLOCK);
        cluster.run_stores();
    }
    cluster.add_store("b", 16 * MIB);
    cluster.put_on(&PutTerms { pin: Pin::Hard, ..twice() }, &["both".into()], BLOCK);
    cluster.ask(Request::ChangeStore(StoreChange::Drain(leaving)));
    cluster.advance(5 * SECOND);
    let status = cluster.store(leaving);
    assert_eq!((status.state, status.replicas), (StoreState::Draining, 1));
    cluster.add_store("c", 16 * MIB);
    cluster.advance(SECOND);
    assert_eq!(cluster.store(leaving).state, StoreState::Drained);
    cluster.ask(Request::ChangeStore(StoreChange::Remove(leaving)));
    assert_eq!((cluster.status().objects, cluster.status().under_replicated), (501, 0));
    cluster.check();
}
