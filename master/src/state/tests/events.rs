//! Watches: replaying their events gives what the catalog holds.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::cluster::*;
use super::random::RandomRun;
use crate::catalog::ClusterVersion;
use crate::settings::Settings;

/// Namespace, key, host and tier.
type Contents = BTreeSet<(String, String, String, Tier)>;

struct Watcher {
    watch: Watch,
    known: Contents,
    lags: u32,
    removals: u32,
}

impl Watcher {
    fn start(cluster: &mut Cluster, namespace: Option<&str>, host: Option<&str>) -> Self {
        let (namespace, host) = (namespace.map(Into::into), host.map(Into::into));
        let watch = Watch { namespace, host, existing: true, cursor: None };
        let mut watcher = Self { watch, known: Contents::new(), lags: 0, removals: 0 };
        watcher.poll(cluster);
        watcher
    }

    /// Takes one answer, without waiting for news.
    fn poll(&mut self, cluster: &mut Cluster) -> Changes {
        self.watch.cursor.iter_mut().for_each(|cursor| cursor.more = true);
        let answer = cluster.answer(Request::Watch(self.watch.clone()));
        assert!(answer.wait_for.committed, "events must wait for their commit");
        let Response::Changes(changes) = answer.response else { panic!("{answer:?}") };
        assert!(changes.cursor.index <= cluster.log.len() as u64);
        if changes.lagged {
            self.known.clear();
            self.lags += 1;
        }
        for run in &changes.runs {
            let mut keys = &run.keys[..];
            for &length in &run.lengths {
                let key;
                (key, keys) = keys.split_at(length.into());
                let replica = (run.namespace.clone(), key.into(), run.host.clone(), run.tier);
                match run.stored {
                    true => _ = self.known.insert(replica),
                    false => self.removals += u32::from(self.known.remove(&replica)),
                }
            }
        }
        self.watch.cursor = Some(changes.cursor.clone());
        *changes
    }

    fn catch_up(&mut self, cluster: &mut Cluster) {
        while self.poll(cluster).cursor.more {}
    }

    fn assert_knows(&self, contents: &Contents) {
        let Watch { namespace, host, .. } = &self.watch;
        let wanted = contents.iter().filter(|replica| {
            namespace.as_ref().is_none_or(|it| *it == replica.0)
                && host.as_ref().is_none_or(|it| *it == replica.2)
        });
        let wanted: Contents = wanted.cloned().collect();
        let wrong: Vec<_> = self.known.symmetric_difference(&wanted).take(5).collect();
        assert!(wrong.is_empty(), "{namespace:?} on {host:?} is wrong about {wrong:?}");
    }
}

/// Every replica that can be read, once garbage is collected.
fn contents(cluster: &mut Cluster) -> Contents {
    while cluster.leader.tick(cluster.now) {
        cluster.deliver();
    }
    cluster.deliver();
    let (catalog, mut contents) = (&cluster.leader.catalog, Contents::new());
    for (key, object) in (0..catalog.objects().end()).filter_map(|it| catalog.objects().entry(it)) {
        let (namespace, key) = (&catalog.namespaces()[object.namespace], str::from_utf8(key));
        for medium in object.replicas.media().filter(|_| !namespace.cleared) {
            let segment = catalog.segments().get(&medium).map(|it| (it.store, it.tier.into()));
            let disk = catalog.disks().get(&medium).filter(|disk| disk.present);
            if let Some((store, tier)) = segment.or(disk.map(|it| (it.store, Tier::Disk))) {
                let host = catalog.stores()[&store].registration.offer.host.clone();
                contents.insert((namespace.name.clone(), key.unwrap().into(), host, tier));
            }
        }
    }
    contents
}

#[test]
fn replaying_events_gives_the_contents_of_the_catalog() {
    let (mut removals, mut lags) = (0, 0);
    for seed in 0..24 {
        println!("seed {seed}");
        let (mut run, mut rng) = (RandomRun::new(seed), Rng::with_seed(seed));
        run.cluster.leader.raise_version(ClusterVersion::LATEST, run.cluster.now);
        run.cluster.deliver();
        let filters = [(None, None), (Some("a"), None), (None, Some("host-1"))];
        let mut watchers = filters.map(|(name, host)| Watcher::start(&mut run.cluster, name, host));
        for _ in 0..20 {
            for _ in 0..25 {
                run.step();
                // Raft tells a state that was loaded from a snapshot where in the log it is.
                run.cluster.deliver();
                run.cluster.follower.reach(run.cluster.log.len() as u64);
                if rng.u8(..6) == 0 {
                    watchers[rng.usize(..filters.len())].poll(&mut run.cluster);
                }
            }
            let contents = contents(&mut run.cluster);
            for watcher in &mut watchers {
                watcher.catch_up(&mut run.cluster);
                watcher.assert_knows(&contents);
            }
        }
        removals += watchers.iter().map(|watcher| watcher.removals).sum::<u32>();
        lags += watchers.iter().map(|watcher| watcher.lags).sum::<u32>();
    }
    // A new listing would hide a wrong event, so it must be rare.
    assert!(removals > 5000 && lags < 30, "{removals} removals and {lags} lags");
}

/// Fills two hosts with more objects than one answer scans.
fn large_cluster() -> Cluster {
    let mut cluster = Cluster::of(&[64 * MIB, 64 * MIB]);
    for batch in keys("k", 0..16_000).chunks(4000) {
        cluster.try_put(&PutTerms { replicas: 2, ..terms() }, objects(batch, 1));
    }
    cluster
}

#[test]
fn a_listing_and_a_lost_store_come_in_pages_while_the_catalog_changes() {
    let mut cluster = large_cluster();
    let mut watcher = Watcher::start(&mut cluster, None, None);
    assert!((1..16_000).contains(&watcher.known.len()), "the listing came at once");
    cluster.edit(&["k1".into(), "k15999".into()], Edit::Remove);
    let store = *cluster.stores.keys().next().unwrap();
    cluster.ask(Request::ChangeStore(StoreChange::Remove(store)));
    let changes = watcher.poll(&mut cluster);
    assert!(!changes.synced && changes.cursor.scans.len() == 1);
    cluster.fail_over();
    cluster.put(&keys("late", 0..3), 1);
    cluster.leader.tick(cluster.now);
    // The watcher need not wait for garbage collection.
    watcher.catch_up(&mut cluster);
    assert_eq!((watcher.known.len(), watcher.lags), (16_001, 0));
    watcher.assert_knows(&contents(&mut cluster));
}

#[test]
fn every_master_numbers_the_changes_alike() {
    let mut cluster = Cluster::of(&[64 * MIB]);
    let mut watcher = Watcher::start(&mut cluster, None, None);
    let start = watcher.watch.clone();
    // With no delivery between them, these fill several log entries.
    for batch in keys(&"long".repeat(200), 0..3000).chunks(500) {
        let (id, objects) = (cluster.write_id(), objects(batch, 1));
        let commit = Commit { id, landings: vec![Landing::Landed; batch.len()] };
        let reserve = Reserve { id, terms: terms(), objects };
        for request in [Request::Reserve(reserve), Request::Commit(commit)] {
            let request_id = cluster.next_serial();
            cluster.leader.handle(request_id, &request, cluster.now);
        }
    }
    let mut read_all = |cluster: &mut Cluster| {
        watcher.watch = start.clone();
        let answers = std::iter::repeat_with(|| watcher.poll(cluster).runs);
        answers.take_while(|runs| !runs.is_empty()).flatten().collect::<Vec<_>>()
    };
    let from_leader = read_all(&mut cluster);
    assert!(from_leader.iter().map(|run| run.index).collect::<BTreeSet<_>>().len() > 1);
    cluster.fail_over();
    assert!(read_all(&mut cluster) == from_leader);
}

#[test]
fn a_cursor_that_the_backlog_does_not_cover_starts_again() {
    let mut cluster = Cluster::with(Settings { event_backlog_bytes: 4096, ..Settings::default() });
    cluster.add_store("host", MIB);
    let mut watcher = Watcher::start(&mut cluster, None, None);
    cluster.put(&keys("k", 0..100), 1);
    let spoilers: [fn(&mut Cursor); 3] =
        [|_| {}, |it| it.index = u64::MAX, |it| it.cluster = ClusterId::from_bits(8)];
    for spoil in spoilers {
        spoil(watcher.watch.cursor.as_mut().unwrap());
        let changes = watcher.poll(&mut cluster);
        assert!(changes.lagged && changes.synced && watcher.known.len() == 100);
        assert!(!watcher.poll(&mut cluster).lagged);
    }
}

#[test]
fn a_watch_waits_for_changes_that_it_wants() {
    let mut cluster = Cluster::of(&[MIB]);
    let watch = Watcher::start(&mut cluster, Some("wanted"), None).watch;
    let request_id = cluster.next_serial();
    cluster.leader.handle(request_id, &Request::Watch(watch), cluster.now);
    for (namespace, is_answered) in [("other", false), ("wanted", true)] {
        cluster.put_on(&PutTerms::plain(namespace), &keys("k", 0..1), 1);
        cluster.now.monotonic += SECOND / 20;
        cluster.leader.tick(cluster.now);
        assert_eq!(cluster.deliver().iter().any(|it| it.request_id == request_id), is_answered);
    }
}

#[test]
fn a_change_is_sent_once_even_if_answers_are_taken_before_its_entry() {
    let (mut cluster, key) = (Cluster::of(&[MIB]), keys("k", 0..1));
    cluster.put(&key, BLOCK);
    let mut watcher = Watcher::start(&mut cluster, None, None);
    watcher.catch_up(&mut cluster);
    watcher.watch.cursor.iter_mut().for_each(|cursor| cursor.more = true);
    let clear =
        Request::ChangeNamespace(NAMESPACE.into(), NamespaceChange::Clear(cluster.write_id()));
    let [clear_id, watch_id] = [(); 2].map(|()| cluster.next_serial());
    cluster.leader.handle(clear_id, &clear, cluster.now);
    cluster.leader.handle(watch_id, &Request::Watch(watcher.watch.clone()), cluster.now);
    assert!(cluster.leader.take_answers().iter().all(|it| it.request_id != watch_id));
    assert!(cluster.deliver().iter().any(|it| it.request_id == watch_id));
}
