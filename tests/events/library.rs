//! Watches, and the prefix that each host has.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use kvmesh::{Cancel, Client, ErrorKind, Event, PutOptions, Tier, Watch, WatchOptions};

use crate::support::*;

/// Key, host and tier.
type Contents = BTreeSet<(String, String, Tier)>;

/// A watch, and what its events add up to.
struct Follower {
    watch: Watch,
    known: Contents,
    events: Vec<Event>,
}

impl Follower {
    fn start(client: &Client, options: WatchOptions) -> Self {
        Self { watch: client.watch(&options).unwrap(), known: Contents::new(), events: Vec::new() }
    }

    #[track_caller]
    fn until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        wait_until(what, || {
            for event in self.watch.poll(Duration::from_millis(20)).unwrap() {
                let replica =
                    event.change().map(|it| (it.key().into(), it.host().into(), it.tier()));
                match event {
                    Event::Stored(_) => _ = self.known.insert(replica.unwrap()),
                    Event::Removed(_) => _ = self.known.remove(&replica.unwrap()),
                    Event::Lagged => self.known.clear(),
                    _ => {}
                }
                self.events.push(event);
            }
            holds(self)
        });
    }

    /// Waits until it knows of these keys what `stat` does.
    #[track_caller]
    fn agree(&mut self, client: &Client, keys: &[String]) {
        self.until("the events to match the catalog", |it| it.known == contents(client, keys));
    }

    fn count(&self, name: &str) -> usize {
        self.events.iter().filter(|event| event.name() == name).count()
    }
}

fn contents(client: &Client, keys: &[String]) -> Contents {
    let objects = keys.iter().zip(client.stat(keys));
    let replicas = objects.flat_map(|(key, object)| {
        let replicas = object.unwrap().into_iter().flat_map(|object| object.replicas);
        replicas.map(|replica| (key.clone(), replica.host, replica.tier))
    });
    replicas.collect()
}

/// A cluster that suspects no store merely because the machine is busy.
pub fn start(masters: usize, stores: &[&str], flags: &[&str]) -> Cluster {
    let patient = ["--suspect-after=60s", "--lost-after=120s"];
    Cluster::start_with(masters, stores, &[&patient, flags].concat())
}

pub fn near(host: &str) -> PutOptions {
    let mut options = PutOptions::default();
    options.near = Some(host.into());
    options
}

#[test]
fn a_watch_has_every_change_once_and_in_order_across_failovers() {
    let mut cluster = start(3, &["16MiB"], &[]);
    let (client, keys) = (cluster.client(), keys("k", 300));
    let mut live = Follower::start(&cluster.client(), WatchOptions::default());
    // This one reads nothing until two leaders have come and gone.
    let mut late = Follower::start(&cluster.client(), WatchOptions::default());
    let (first, rest) = keys.split_at(100);
    put_all(&client, first, 64, &PutOptions::default());
    std::thread::scope(|scope| {
        scope.spawn(|| live.until("all keys", |it| it.known.len() == keys.len()));
        for keys in rest.chunks(100) {
            let leader = cluster.leader();
            std::thread::scope(|scope| {
                put_all(&client, &keys[..20], 64, &PutOptions::default());
                scope.spawn(|| cluster.masters[leader].kill());
                keys[20..]
                    .chunks(4)
                    .for_each(|it| put_all(&client, it, 64, &PutOptions::default()));
            });
            cluster.restart_master(leader);
            cluster.wait_until_healthy(1);
        }
    });
    late.until("all keys", |it| it.known.len() == keys.len());
    let [live, late] = [live, late].map(|follower| {
        assert_eq!(follower.count("stored"), follower.events.len());
        let changes = follower.events.iter().filter_map(Event::change);
        changes.map(|it| (it.index(), it.key().to_owned())).collect::<Vec<_>>()
    });
    assert!(live.is_sorted_by_key(|(index, _)| *index));
    assert!(live.iter().map(|(_, key)| key).eq(&keys));
    assert_eq!(live, late);
}

#[test]
fn a_change_that_never_commits_is_never_reported() {
    let mut cluster = start(3, &["16MiB"], &[]);
    let client = cluster.client();
    client.put("kept", b"x").unwrap();
    let mut follower = Follower::start(&cluster.client(), WatchOptions::default());
    let leader = cluster.leader();
    let others = [1, 2].map(|step| (leader + step) % 3);
    others.iter().for_each(|&n| cluster.masters[n].kill());
    let hasty = client.with_timeout(Duration::from_millis(300));
    assert!(hasty.remove(&["kept"])[0].is_err());
    assert!(follower.watch.poll(Duration::from_millis(300)).unwrap().is_empty());
    cluster.masters[leader].kill();
    others.iter().for_each(|&n| cluster.restart_master(n));
    client.put("next", b"x").unwrap();
    follower.until("the next put", |it| !it.events.is_empty());
    assert_eq!((follower.count("stored"), follower.events.len()), (1, 1));
}

#[test]
fn a_watch_that_falls_behind_is_told_and_lists_again() {
    let cluster = start(1, &["16MiB"], &["--event-backlog=4KiB"]);
    let (client, keys) = (cluster.client(), keys("k", 2000));
    put_all(&client, &keys[..10], 64, &PutOptions::default());
    let mut follower = Follower::start(&client, WatchOptions::default().existing());
    follower.until("the listing", |it| it.count("synced") == 1);
    assert_eq!(follower.known, contents(&client, &keys));
    client.remove(&keys[..5]);
    put_all(&client, &keys[10..], 64, &PutOptions::default());
    follower.agree(&client, &keys);
    assert!(follower.count("lagged") > 0);
    assert_eq!(follower.count("synced"), follower.count("lagged") + 1);
}

#[test]
fn eviction_expiry_clearing_and_a_lost_store_remove_keys() {
    let mut cluster = start(1, &["1MiB", "1MiB"], &[]);
    let (client, keys) = (cluster.client(), keys("k", 60));
    let mut all = Follower::start(&client, WatchOptions::default());
    let mut one = Follower::start(&client, WatchOptions::default().host("host-1"));
    client.with_namespace("other").put("unseen", b"x").unwrap();
    keys.chunks(4).for_each(|keys| put_all(&client, keys, 64 * KIB, &PutOptions::default()));
    all.agree(&client, &keys);
    assert!(all.count("removed") >= 28 && all.count("stored") == 60);
    one.until("its host's keys", |it| {
        it.known.iter().eq(all.known.iter().filter(|r| r.1 == "host-1"))
    });
    assert!(!one.known.is_empty());

    client.expire(&keys[59..], Some(Duration::from_millis(1)));
    all.until("the expiry", |it| it.known.iter().all(|replica| replica.0 != keys[59]));
    cluster.stores[1].terminate();
    one.until("the store's keys to go", |it| it.known.is_empty());
    all.agree(&client, &keys);
    assert!(client.clear().unwrap() > 0);
    all.until("the cleared keys to go", |it| it.known.is_empty());
}

#[test]
fn keys_move_between_tiers_and_return_with_their_disk() {
    let mut cluster = start(1, &[], &[]);
    let disk = format!("--disk={}=64MiB", cluster.directory.path().join("disk").display());
    cluster.add_store(&["--memory=1MiB", &disk]);
    let (client, keys) = (cluster.client(), keys("k", 40));
    let mut follower = Follower::start(&client, WatchOptions::default());
    let tiers = |it: &Follower, key: &str| -> Vec<Tier> {
        it.known.iter().filter(|replica| replica.0 == key).map(|replica| replica.2).collect()
    };
    put_all(&client, &keys[..18], 50_000, &PutOptions::default());
    follower.until("a demotion", |it| it.known.iter().any(|replica| replica.2 == Tier::Disk));
    keys[18..].chunks(1).for_each(|key| put_all(&client, key, 50_000, &PutOptions::default()));
    follower.agree(&client, &keys);
    let cold = keys.iter().find(|key| tiers(&follower, key) == [Tier::Disk]).unwrap();

    cluster.stores[0].terminate();
    follower.until("the store's keys to go", |it| it.known.is_empty());
    cluster.add_store(&["--memory=1MiB", &disk]);
    follower.agree(&client, &keys);
    assert!(follower.known.contains(&(cold.clone(), "host-1".into(), Tier::Disk)));
    client.get(cold).unwrap();
    follower.until("a promotion", |it| tiers(it, cold).contains(&Tier::Dram));
}

#[test]
fn waiting_ends_with_its_timeout_a_cancel_a_close_or_the_masters() {
    let mut cluster = start(1, &["1MiB"], &[]);
    let (client, cancel, options) = (cluster.client(), Cancel::default(), WatchOptions::default());
    let (mut watch, started) = (client.watch(&options).unwrap(), Instant::now());
    assert!(watch.poll(Duration::from_millis(100)).unwrap().is_empty());
    assert!(started.elapsed() >= Duration::from_millis(100));
    let mut cancelled = client.with_cancel(cancel.clone()).watch(&options).unwrap();
    std::thread::scope(|scope| {
        let waits = [&mut cancelled, &mut watch]
            .map(|watch| scope.spawn(|| watch.poll(Duration::MAX).unwrap_err().kind()));
        let [cancelled, closed] = waits;
        cancel.cancel();
        assert_eq!(cancelled.join().unwrap(), ErrorKind::Cancelled);
        client.close();
        assert_eq!(closed.join().unwrap(), ErrorKind::Closed);
    });

    let client = cluster.client();
    let hasty = client.with_timeout(Duration::from_millis(300));
    let mut watch = wait_for("a watch", || hasty.watch(&options).ok());
    cluster.masters[0].kill();
    let error = watch.poll(PATIENCE).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::TimedOut), "{error}");
    cluster.restart_master(0);
    client.put("after", b"x").unwrap();
    let events = wait_for("the watch to carry on", || watch.poll(PATIENCE).ok());
    assert_eq!(events[0].change().unwrap().key(), "after");
}

#[test]
fn each_hosts_prefix_ends_at_its_first_gap_and_is_not_a_use() {
    let cluster = start(1, &["16MiB", "16MiB"], &[]);
    let (client, keys) = (cluster.client(), keys("k", 4200));
    put_all(&client, &keys[..3], 64, &PutOptions::default().replicas(2));
    put_all(&client, &keys[3..4100], 64, &near("host-1"));
    put_all(&client, &keys[4101..], 64, &near("host-0"));
    let prefixes = |pairs: &[(&str, usize)]| -> BTreeMap<_, _> {
        pairs.iter().map(|&(host, length)| (host.to_owned(), length)).collect()
    };
    assert_eq!(client.prefix_by_host(&keys), Ok(prefixes(&[("host-0", 3), ("host-1", 4100)])));
    assert_eq!(client.prefix_by_host(&keys[4100..]), Ok(prefixes(&[])));
    assert_eq!(client.prefix_by_host(&[""]).unwrap_err().kind(), ErrorKind::Invalid);
    let namespace = client.admin().namespaces().unwrap().remove(0);
    assert_eq!((namespace.hits, namespace.misses), (0, 0));
}
