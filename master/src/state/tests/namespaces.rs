use super::cluster::*;

fn other() -> PutTerms {
    PutTerms { namespace: "other".into(), ..terms() }
}

fn set_quota(cluster: &mut Cluster, quota: u64) {
    cluster.ask(Request::ChangeNamespace(NAMESPACE.into(), NamespaceChange::Quota(Some(quota))));
}

fn usage(cluster: &Cluster) -> Vec<(u64, u64)> {
    cluster.leader.namespaces().iter().map(|it| (it.objects, it.used_bytes)).collect()
}

#[test]
fn a_clear_takes_effect_at_once_and_spares_other_namespaces() {
    let mut cluster = Cluster::of(&[10_010 * BLOCK]);
    cluster.put_on(&other(), &keys("k", 0..9), BLOCK);
    for batch in keys("k", 0..10_000).chunks(2000) {
        cluster.try_put(&terms(), objects(batch, BLOCK));
    }
    cluster.edit(&["k9999".into()], Edit::Pin(Pin::Hard));
    let (located, late) = (cluster.get("k9999"), cluster.new_writer());
    cluster.reserve(late, &terms(), objects(&["late".into()], BLOCK));

    let id = cluster.new_writer();
    let clear = Request::ChangeNamespace(NAMESPACE.into(), NamespaceChange::Clear(id));
    assert_eq!(cluster.ask(clear.clone()), Response::Count(10_000));
    assert!(cluster.status().stores[0].replicas > 5000, "the rest is left to the sweep");
    assert!(!cluster.confirm(&located));
    assert_eq!((cluster.get("k9998"), cluster.status().objects), (Found::Missing, 9));
    cluster.check();

    cluster.fail_over();
    assert_eq!(cluster.commit(late, &[Landing::Landed]), Response::Flags(vec![true]));
    cluster.put(&["k9998".into()], 4000 * BLOCK);
    assert_eq!(cluster.ask(clear), Response::Count(10_000));
    cluster.advance(SECOND);
    assert_eq!(usage(&cluster), [(9, 9 * BLOCK), (2, 4001 * BLOCK)]);
    assert_eq!(cluster.status().stores[0].used_bytes, 4010 * BLOCK);
    cluster.check();
}

#[test]
fn a_namespace_over_its_quota_evicts_its_own_objects() {
    let mut cluster = Cluster::of(&[8 * BLOCK, 8 * BLOCK]);
    cluster.put_on(&other(), &keys("k", 0..10), BLOCK);
    set_quota(&mut cluster, 6 * BLOCK);
    cluster.put(&keys("k", 0..40), BLOCK);
    assert_eq!(usage(&cluster), [(10, 10 * BLOCK), (6, 6 * BLOCK)]);
    set_quota(&mut cluster, 2 * BLOCK);
    assert_eq!((cluster.present(&keys("k", 0..38)), cluster.present(&keys("k", 38..40))), (0, 2));
    cluster.check();
}

#[test]
fn a_quota_refuses_what_cannot_fit_and_says_why() {
    let mut cluster = Cluster::of(&[MIB, MIB]);
    set_quota(&mut cluster, 3 * BLOCK);
    let refusal = Shortage::Quota { size: 4 * BLOCK, quota: 3 * BLOCK };
    let twice = PutTerms { replicas: 2, ..terms() };
    assert_eq!(cluster.try_one(&twice, "k", 2 * BLOCK), Grant::Refused(refusal));
    cluster.put_on(&PutTerms { pin: Pin::Hard, ..terms() }, &["pinned".into()], 2 * BLOCK);
    let grants = cluster.try_put(&terms(), objects(&keys("k", 0..2), BLOCK));
    let occupied =
        Occupied { pinned_bytes: 2 * BLOCK, reserved_bytes: BLOCK, ..Occupied::default() };
    assert_eq!(grants[1], Grant::Refused(Shortage::Occupied(occupied)));
}

#[test]
fn an_unused_namespace_is_forgotten() {
    let mut cluster = Cluster::of(&[MIB]);
    cluster.put(&["k".into()], 1);
    cluster.edit(&["k".into()], Edit::Remove);
    cluster.advance(SECOND);
    assert_eq!(cluster.follower.catalog.namespaces().iter().count(), 0);
}
