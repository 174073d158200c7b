use super::cluster::*;

const LOOKUP: Purpose = Purpose::Lookup { prefix: true, placements: false };

/// A store with memory for 64 blocks and a disk for 1,024, which was given `count` blocks.
fn filled(count: u64) -> (Cluster, StoreId) {
    let mut cluster = Cluster::new();
    let store = cluster.add_disk_store(1, 64 * BLOCK, 1024 * BLOCK);
    for batch in keys("k", 0..count).chunks(8) {
        cluster.try_put(&terms(), objects(batch, BLOCK));
        cluster.run_stores();
    }
    cluster.advance(SECOND);
    (cluster, store)
}

fn tiers(cluster: &mut Cluster, key: &str) -> Vec<Tier> {
    cluster.stat(key).unwrap().replicas.iter().map(|replica| replica.tier).collect()
}

#[test]
fn cold_objects_are_demoted_ahead_of_need_and_promoted_when_read() {
    let (mut cluster, _) = filled(1000);
    assert_eq!(cluster.present(&keys("k", 0..1000)), 1000);
    assert_eq!(tiers(&mut cluster, "k0"), [Tier::Disk]);
    assert_eq!(tiers(&mut cluster, "k999"), [Tier::Dram]);
    assert_eq!(cluster.status().counters["promotions"], 0, "asking what exists moves nothing");
    assert_eq!(cluster.get("k0"), Found::Present(BLOCK));
    cluster.run_stores();
    cluster.put(&keys("new", 0..200), BLOCK);
    let located = cluster.get("k0");
    assert!(cluster.confirm(&located), "it stays up until it is read");
    cluster.put(&keys("newer", 0..200), BLOCK);
    assert_eq!(tiers(&mut cluster, "k0"), [Tier::Disk]);
    cluster.check();
}

#[test]
fn a_read_larger_than_memory_streams_through_it() {
    let (mut cluster, store) = filled(600);
    let mut waiting = keys("k", 0..400);
    for _ in 0..20 {
        let mut found = cluster.locate(&waiting, Purpose::Get, None).found.into_iter();
        waiting.retain(|_| match found.next().unwrap() {
            Found::Present(_) => true,
            located => !cluster.confirm(&located),
        });
        assert!(cluster.store(store).reserved_bytes <= 32 * BLOCK);
        cluster.run_stores();
        cluster.run_stores();
    }
    assert_eq!(waiting, [""; 0]);
    cluster.check();
}

#[test]
fn a_full_disk_evicts_its_coldest_objects_and_tells_the_store() {
    let (mut cluster, store) = filled(3000);
    assert_eq!(cluster.present(&keys("k", 2000..3000)), 1000);
    assert_eq!(cluster.stat("k1900"), Err(Absence::Evicted));
    let evictions = cluster.status().counters["evictions"];
    assert_eq!(cluster.model(store).discarded.len() as u64, evictions);
    assert_eq!(cluster.store(store).tiers[1].used_bytes, 1024 * BLOCK);
    cluster.check();
}

#[test]
fn a_stuck_disk_refuses_no_put_and_a_slow_one_still_fills() {
    let (mut cluster, store) = filled(64);
    cluster.model(store).stalled = true;
    cluster.put(&keys("burst", 0..500), BLOCK);
    let before = cluster.status().counters["demotions"];
    cluster.model(store).stalled = false;
    for round in 0..10 {
        cluster.put(&keys(&format!("{round}-"), 0..200), BLOCK);
        cluster.run_stores();
    }
    assert!(cluster.status().counters["demotions"] >= before + 100);
    cluster.put(&["all".into()], 64 * BLOCK);
    cluster.check();
}

#[test]
fn a_disk_comes_back_without_what_was_removed_or_replaced_meanwhile() {
    let (mut cluster, store) = filled(200);
    let on_disk: Vec<_> = cluster
        .leader
        .catalog
        .disks()
        .values()
        .flat_map(|it| it.replicas.keys())
        .map(|&it| it.into())
        .collect();
    cluster.add_store("other", MIB);
    cluster.ask(Request::Leave(Joined { cluster: CLUSTER, store }));
    cluster.advance(20 * SECOND);
    assert_eq!((cluster.get("k0"), cluster.status().objects), (Found::Missing, 0));
    assert_eq!(cluster.edit(&["k0".into()], Edit::Remove), [Edited::Done]);
    cluster.put(&["k1".into()], 7);
    cluster.check();
    cluster.fail_over();

    let store = cluster.add_disk_store(1, 64 * BLOCK, 1024 * BLOCK);
    let (member, replicas) = (Joined { cluster: CLUSTER, store }, on_disk[..3].to_vec());
    let kept = cluster.ask(Request::CheckDisk(CheckDisk { member, disk: DiskId(1), replicas }));
    assert_eq!(kept, Response::Flags(vec![false, false, true]));
    let found = cluster.locate(&keys("k", 1..3), LOOKUP, None).found;
    assert_eq!(found, [Found::Present(7), Found::Present(BLOCK)]);
    assert_eq!(cluster.status().objects, on_disk.len() as u64 - 1);

    cluster.ask(Request::ChangeStore(StoreChange::Remove(store)));
    cluster.add_disk_store(1, 64 * BLOCK, 1024 * BLOCK);
    assert_eq!(cluster.status().objects, 1);
    cluster.check();
}

#[test]
fn damage_on_disk_is_a_miss() {
    let (mut cluster, store) = filled(200);
    cluster.model(store).fault = Some(Copied::SourceDamaged);
    cluster.get("k0");
    cluster.advance(SECOND);
    assert_eq!(cluster.stat("k0"), Err(Absence::Lost));
    cluster.check();
}

#[test]
fn what_no_longer_fits_a_restarted_stores_memory_is_evicted_unless_hard_pinned() {
    let (mut cluster, _) = filled(200);
    cluster.edit(&["k1".into()], Edit::Pin(Pin::Hard));
    cluster.add_disk_store(1, BLOCK / 2, 1024 * BLOCK);
    cluster.locate(&keys("k", 0..2), Purpose::Get, None);
    assert_eq!(cluster.stat("k0"), Err(Absence::Evicted));
    assert_eq!(tiers(&mut cluster, "k1"), [Tier::Disk]);
    cluster.check();
}
