use super::cluster::*;

const LOOKUP: Purpose = Purpose::Lookup { prefix: true, placements: false };

#[test]
fn only_placements_are_given_without_proof_of_leadership() {
    let mut cluster = Cluster::of(&[MIB]);
    cluster.put(&keys("k", 0..2), BLOCK);
    let placed = Purpose::Lookup { prefix: true, placements: true };
    for (count, purpose, proved) in [
        (2, Purpose::Get, false),
        (2, placed, false),
        (3, Purpose::Get, true),
        (3, placed, true),
        (2, LOOKUP, true),
        (2, Purpose::Exists, true),
    ] {
        let (namespace, keys) = (NAMESPACE.into(), keys("k", 0..count).iter().collect());
        let wait_for = cluster
            .answer(Request::Locate(Locate {
                namespace,
                keys,
                purpose,
                hold: None,
                unpacks: true.into(),
            }))
            .wait_for;
        assert_eq!(
            (wait_for.read_index, wait_for.committed),
            (proved, false),
            "{count} {purpose:?}"
        );
    }
    let confirm = Confirm { cluster: CLUSTER, replicas: Vec::new() };
    assert!(cluster.answer(Request::Confirm(confirm)).wait_for.read_index);
}

#[test]
fn a_prefix_ends_at_its_first_miss_and_its_get_is_no_second_hit() {
    let mut cluster = Cluster::of(&[MIB]);
    cluster.put(&["k0".into(), "k2".into()], BLOCK);
    assert_eq!(cluster.locate(&keys("k", 0..4), LOOKUP, None).found, [Found::Present(BLOCK)]);
    cluster.get("k0");
    let namespace = &cluster.leader.namespaces()[0];
    assert_eq!((namespace.hits, namespace.misses), (1, 3));
}

#[test]
fn confirm_holds_across_failover_and_fails_once_the_space_may_be_reused() {
    let mut cluster = Cluster::of(&[BLOCK]);
    cluster.put(&["k".into()], BLOCK);
    let located = cluster.get("k");
    cluster.fail_over();
    assert!(cluster.confirm(&located));
    cluster.edit(&["k".into()], Edit::Remove);
    assert_eq!(cluster.stat("k"), Err(Absence::Removed));
    cluster.put(&["k".into()], BLOCK);
    assert!(!cluster.confirm(&located));
}

#[test]
fn a_hold_stops_eviction_until_it_is_released_or_lapses() {
    let mut cluster = Cluster::of(&[8 * BLOCK]);
    cluster.put(&keys("k", 0..3), BLOCK);
    cluster.locate(&["k0".into()], LOOKUP, Some(hold_for(0, 60 * SECOND)));
    cluster.locate(&keys("k", 1..3), LOOKUP, Some(hold_for(1, SECOND)));
    cluster.put(&keys("a", 0..20), BLOCK);
    assert_eq!(cluster.edit(&["k2".into()], Edit::RemoveUnheld), [Edited::Held]);
    assert_eq!(cluster.edit(&["k2".into()], Edit::Remove), [Edited::Done]);
    let refusal = Shortage::Occupied(Occupied { held_bytes: 2 * BLOCK, ..Occupied::default() });
    assert_eq!(cluster.try_one(&terms(), "all", 8 * BLOCK), Grant::Refused(refusal));
    cluster.check();

    cluster.advance(2 * SECOND);
    cluster.put(&keys("b", 0..20), BLOCK);
    assert_eq!(cluster.present(&keys("k", 0..2)), 1);
    cluster.ask(Request::Release(vec![hold_for(0, SECOND).id]));
    cluster.put(&["all".into()], 8 * BLOCK);
}

#[test]
fn a_hold_lapses_on_time_between_ticks() {
    let mut cluster = Cluster::of(&[8 * BLOCK]);
    let (key, duration) = (keys("k", 0..1), SECOND / 100);
    cluster.put(&key, BLOCK);
    cluster.locate(&key, LOOKUP, Some(hold_for(0, duration)));
    assert!(cluster.stat("k0").unwrap().held);
    cluster.now.monotonic += duration - SECOND / 1_000_000;
    assert_eq!(cluster.edit(&key, Edit::RemoveUnheld), [Edited::Held]);
    cluster.now.monotonic += SECOND / 1_000_000;
    assert_eq!(cluster.edit(&key, Edit::RemoveUnheld), [Edited::Done]);
}

#[test]
fn holds_cover_half_the_pool_and_the_oldest_gives_way() {
    let mut cluster = Cluster::of(&[8 * BLOCK]);
    let blocks = keys("k", 0..8);
    cluster.put(&blocks, BLOCK);
    let mut hold = |serial, range: std::ops::Range<usize>| {
        let (keys, hold) = (blocks[range].iter().collect(), hold_for(serial, SECOND));
        cluster.ask(Request::Rehold(Rehold { namespace: NAMESPACE.into(), keys, hold }));
        (0..8).filter(|&at| cluster.stat(&blocks[at]).unwrap().held).collect::<Vec<_>>()
    };
    assert_eq!(hold(0, 0..2), [0, 1]);
    assert_eq!(hold(1, 1..4), [0, 1, 2, 3]);
    assert_eq!(hold(2, 4..5), [1, 2, 3, 4]);
    assert_eq!(hold(3, 2..8), [2, 3, 4, 5]);
    cluster.check();
}

#[test]
fn a_listing_meets_each_lasting_key_once() {
    let mut cluster = Cluster::of(&[64 * MIB]);
    let lasting = keys("keep", 0..9000);
    for (number, batch) in lasting.chunks(3000).enumerate() {
        cluster.try_put(&terms(), objects(&keys(&format!("other{number}-"), 0..100), 1));
        cluster.try_put(&terms(), objects(batch, 1));
    }
    let (mut next, mut listed) = (Some(0), Vec::new());
    while let Some(cursor) = next {
        let list = List {
            namespace: NAMESPACE.into(),
            prefix: "keep".into(),
            cursor,
            with_away: Default::default(),
        };
        let Response::Page(page) = cluster.ask(Request::List(list)) else { panic!() };
        listed.extend(page.entries.into_iter().map(|entry| entry.key));
        next = page.next;
        cluster.edit(&keys("other0-", 0..100), Edit::Remove);
        cluster.try_put(&PutTerms { replace: true, ..terms() }, objects(&lasting[8000..], 2));
        cluster.fail_over();
    }
    assert_eq!(listed, lasting);
}

#[test]
fn reported_traffic_adds_up_under_a_bounded_set_of_plain_names() {
    let mut cluster = Cluster::new();
    let mut report = |transport: &str| {
        let traffic = Traffic { transport: transport.into(), read: 3, written: u64::MAX };
        cluster.ask(Request::Moved(vec![traffic]))
    };
    assert!(matches!(report("tcp\"}"), Response::Refused(Refusal::Invalid(_))));
    for transport in [keys("t", 0..40), keys("t", 0..1)].concat() {
        assert_eq!(report(&transport), Response::Done);
    }
    let counters = cluster.status().counters;
    assert_eq!((counters["read_bytes_t0"], counters["written_bytes_t0"]), (6, u64::MAX));
    assert_eq!(counters.keys().filter(|name| name.starts_with("read_bytes_")).count(), 16);
}
