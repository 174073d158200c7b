use super::cluster::*;
use crate::state::WaitFor;

fn occupied(grant: Grant) -> Occupied {
    match grant {
        Grant::Refused(Shortage::Occupied(occupied)) => occupied,
        other => panic!("{other:?}"),
    }
}

#[test]
fn an_object_is_visible_only_after_its_commit() {
    let mut cluster = Cluster::of(&[MIB]);
    let id = cluster.new_writer();
    let grants = cluster.reserve(id, &terms(), objects(&["a".into(), "a".into()], 100)).grants;
    let [Grant::Write(placements), Grant::BeingWritten] = &grants[..] else { panic!("{grants:?}") };
    assert_eq!(cluster.stat("a"), Err(Absence::BeingWritten));
    assert_eq!(cluster.try_one(&terms(), "a", 100), Grant::BeingWritten);

    let flags = cluster.commit(id, &[Landing::Landed, Landing::Dropped]);
    assert_eq!(flags, Response::Flags(vec![true, false]));
    let Found::At(location) = cluster.get("a") else { panic!() };
    assert_eq!((location.size, &location.placements), (100, placements));
    assert_eq!(cluster.try_one(&terms(), "a", 5), Grant::AlreadyStored);
    cluster.check();
}

#[test]
fn retries_get_the_same_answers_across_failovers() {
    let mut cluster = Cluster::of(&[MIB]);
    let id = cluster.write_id();
    let reserve = Reserve { id, terms: terms(), objects: objects(&keys("k", 0..2), BLOCK) };
    let commit = Commit { id, landings: vec![Landing::Landed, Landing::Unknown] };
    let id = cluster.new_writer();
    let edit = EditKeys {
        id,
        namespace: NAMESPACE.into(),
        keys: keys("k", 0..2).iter().collect(),
        edit: Edit::Remove,
    };
    for request in [Request::Reserve(reserve), Request::Commit(commit), Request::Edit(edit)] {
        let first = cluster.answer(request.clone());
        assert_eq!(first.wait_for, WaitFor { committed: true, read_index: false });
        cluster.fail_over();
        let digest = cluster.leader.digest();
        let again = cluster.answer(request);
        assert_eq!(again.response, first.response);
        assert_eq!(again.wait_for, WaitFor { committed: true, read_index: true });
        assert_eq!(cluster.leader.digest(), digest);
    }
}

#[test]
fn settling_frees_a_reservation_and_refuses_its_late_duplicate() {
    let mut cluster = Cluster::of(&[MIB]);
    let id = cluster.write_id();
    let reserve =
        Request::Reserve(Reserve { id, terms: terms(), objects: objects(&keys("k", 0..1), MIB) });
    cluster.ask(reserve.clone());
    cluster.put(&keys("k", 0..1), MIB);
    assert!(matches!(cluster.ask(reserve), Response::Refused(Refusal::Invalid(_))));
    cluster.check();
}

#[test]
fn a_silent_writers_key_is_free_at_once_and_its_space_only_after_the_fence() {
    let mut cluster = Cluster::new();
    let store = cluster.add_store("a", MIB);
    cluster.model(store).stalled = true;
    let id = cluster.new_writer();
    cluster.reserve(id, &terms(), objects(&["k".into()], MIB / 2));
    cluster.advance(6 * SECOND);
    assert_eq!(cluster.commit(id, &[Landing::Landed]), Response::Refused(Refusal::EpochEnded));
    cluster.put(&["k".into()], BLOCK);

    cluster.fail_over();
    cluster.advance(60 * SECOND);
    assert_eq!(cluster.model(store).working, [Order::Fence(id.epoch)]);
    assert_eq!(occupied(cluster.try_one(&terms(), "all", MIB)).quarantined_bytes, MIB / 2);
    assert_eq!(cluster.present(&["k".into()]), 1, "a refused put evicts nothing");
    cluster.check();

    cluster.model(store).stalled = false;
    cluster.run_stores();
    cluster.put(&["all".into()], MIB);
}

#[test]
fn an_unknown_landing_ends_the_epoch_and_quarantines_all_its_reservations() {
    let mut cluster = Cluster::new();
    let store = cluster.add_store("a", MIB);
    let first = cluster.new_writer();
    let second = WriteId { sequence: 1, ..first };
    cluster.reserve(first, &terms(), objects(&keys("a", 0..3), BLOCK));
    cluster.reserve(second, &terms(), objects(&keys("b", 0..1), BLOCK));
    let flags = cluster.commit(first, &[Landing::Landed, Landing::Unknown, Landing::Dropped]);
    assert_eq!(flags, Response::Flags(vec![true, false, false]));
    assert_eq!(cluster.commit(second, &[Landing::Landed]), Response::Refused(Refusal::EpochEnded));
    let usage = cluster.store(store);
    assert_eq!((usage.used_bytes, usage.quarantined_bytes), (3 * BLOCK, 2 * BLOCK));
    cluster.check();

    cluster.ask(Request::Leave(Joined { cluster: CLUSTER, store }));
    assert_eq!(cluster.stat("a0"), Err(Absence::Lost));
    cluster.check();
}

#[test]
fn a_replace_switches_the_key_at_its_commit() {
    let mut cluster = Cluster::of(&[MIB]);
    cluster.put(&["k".into()], 10);
    let (old, id) = (cluster.get("k"), cluster.write_id());
    cluster.reserve(id, &PutTerms { replace: true, ..terms() }, objects(&["k".into()], 20));
    assert!(cluster.confirm(&old));
    cluster.commit(id, &[Landing::Landed]);
    assert!(!cluster.confirm(&old));
    assert_eq!(cluster.stat("k").unwrap().size, 20);
    cluster.check();
}

#[test]
fn a_put_evicts_the_coldest_objects_and_no_more() {
    let mut cluster = Cluster::of(&[8 * BLOCK]);
    cluster.put(&keys("k", 0..8), BLOCK);
    cluster.get("k0");
    cluster.follower = reload(&mut cluster.leader);
    cluster.get("k1");
    cluster.fail_over();
    cluster.put(&["new".into()], 2 * BLOCK);
    assert_eq!(cluster.present(&keys("k", 0..8)), 6);
    assert_eq!(
        [cluster.stat("k2"), cluster.stat("k3")],
        [Err(Absence::Evicted), Err(Absence::Evicted)]
    );
}

#[test]
fn sizes_from_nothing_to_a_whole_segment_work() {
    let capacity = 6 << 30;
    let mut cluster = Cluster::of(&[capacity]);
    let Grant::Write(placements) = cluster.try_one(&terms(), "empty", 0) else { panic!() };
    assert!(placements[0].extents.is_empty());
    cluster.put(&["whole".into()], capacity);
    for size in [capacity + 1, u64::MAX] {
        let refusal = Grant::Refused(Shortage::TooLarge { size, largest: capacity });
        assert_eq!(cluster.try_one(&terms(), "more", size), refusal);
    }
    let refusal = Grant::Refused(Shortage::Stores { wanted: 2, available: 1 });
    assert_eq!(cluster.try_one(&PutTerms { replicas: 2, ..terms() }, "two", 1), refusal);
    assert_eq!(cluster.stat("whole").unwrap().size, capacity);
    cluster.check();
}

#[test]
fn one_writer_cannot_reserve_the_whole_pool() {
    let mut cluster = Cluster::of(&[16 * BLOCK]);
    let id = cluster.new_writer();
    let mut grants = cluster.reserve(id, &terms(), objects(&keys("k", 0..16), BLOCK)).grants;
    assert_eq!(occupied(grants.remove(15)).reserved_bytes, 9 * BLOCK);
    cluster.put(&["other".into()], 7 * BLOCK);
}

#[test]
fn pins_are_not_blamed_alone_while_eviction_is_unfinished() {
    let mut cluster = Cluster::of(&[41_000 * BLOCK]);
    cluster.put_on(&PutTerms { pin: Pin::Hard, ..terms() }, &keys("hard", 0..1), BLOCK);
    for first in (0..40_000).step_by(4000) {
        cluster.try_put(&terms(), objects(&keys("small", first..first + 4000), BLOCK));
    }
    assert!(occupied(cluster.try_one(&terms(), "large", 40_000 * BLOCK)).reserved_bytes > 0);
}

#[test]
fn soft_pins_leave_last_and_hard_pins_never() {
    let mut cluster = Cluster::of(&[4 * BLOCK, 4 * BLOCK]);
    let near = |pin| PutTerms { pin, near: "host-0".into(), ..terms() };
    cluster.put_on(&near(Pin::Soft), &keys("soft", 0..4), BLOCK);
    cluster.put_on(&near(Pin::None), &keys("plain", 0..50), BLOCK);
    assert_eq!(cluster.present(&keys("soft", 0..4)), 4);
    cluster.put_on(&near(Pin::Hard), &keys("hard", 0..4), BLOCK);
    assert_eq!(cluster.present(&keys("soft", 0..4)), 4);
    cluster.put_on(&near(Pin::Hard), &keys("hard", 4..8), BLOCK);
    assert_eq!(occupied(cluster.try_one(&terms(), "k", 1)).pinned_bytes, 8 * BLOCK);
    cluster.edit(&keys("hard", 0..1), Edit::Pin(Pin::None));
    cluster.put(&["k".into()], 1);
    assert_eq!(cluster.stat("hard0"), Err(Absence::Evicted));
    cluster.check();
}

#[test]
fn siblings_are_evicted_together() {
    let mut cluster = Cluster::of(&[8 * BLOCK]);
    let mut pair = objects(&keys("half", 0..2), BLOCK);
    pair.iter_mut().for_each(|object| object.group = Some("pair".into()));
    cluster.try_put(&terms(), pair);
    cluster.put(&keys("k", 0..6), BLOCK);
    cluster.get("half1");
    cluster.put(&["new".into()], BLOCK);
    assert_eq!((cluster.present(&keys("half", 0..2)), cluster.present(&keys("k", 0..6))), (0, 6));
}

#[test]
fn an_object_expires_on_time_even_under_a_hard_pin() {
    let mut cluster = Cluster::of(&[MIB]);
    let brief = PutTerms { time_to_live: Some(2 * SECOND), pin: Pin::Hard, ..terms() };
    cluster.put_on(&brief, &keys("k", 0..2), BLOCK);
    cluster.edit(&["k1".into()], Edit::Expire(None));
    cluster.advance(SECOND);
    cluster.fail_over();
    assert_eq!(cluster.stat("k0").unwrap().expires_in, Some(SECOND));
    let located = cluster.get("k0");
    cluster.now.unix += SECOND;
    assert!(!cluster.confirm(&located));
    cluster.advance(SECOND);
    assert_eq!((cluster.stat("k0"), cluster.status().objects), (Err(Absence::Expired), 1));
    cluster.check();
}

#[test]
fn bad_requests_are_refused_and_change_nothing() {
    let mut cluster = Cluster::of(&[MIB]);
    let (id, digest) = (cluster.write_id(), cluster.leader.digest());
    let put =
        |terms, keys: &[String]| Request::Reserve(Reserve { id, terms, objects: objects(keys, 1) });
    for (request, cause) in [
        (put(terms(), &[String::new()]), "key is empty"),
        (put(terms(), &["k".repeat(1025)]), "1025 bytes"),
        (put(terms(), &keys("k", 0..4097)), "4097 keys"),
        (put(PutTerms { replicas: 0, ..terms() }, &keys("k", 0..1)), "0 replicas"),
        (Request::Join(cluster.offer("a", 0)), "--memory"),
        (Request::Join(cluster.offer("a", u64::MAX)), "at most"),
        (Request::ChangeStore(StoreChange::Drain(StoreId(9))), "no store has the id 9"),
    ] {
        let Response::Refused(Refusal::Invalid(text)) = cluster.ask(request) else { panic!() };
        assert!(text.contains(cause), "{text}");
    }
    let foreign = WriteId { epoch: Epoch { cluster: ClusterId::from_bits(8), ..id.epoch }, ..id };
    assert_eq!(cluster.commit(foreign, &[]), Response::Refused(Refusal::EpochEnded));
    assert_eq!(cluster.leader.digest(), digest);
}
