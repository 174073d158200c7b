//! Prefixes, groups, quotas, pins and expiry, through the Rust API.

use std::time::{Duration, Instant};

use kvmesh::{Absence, Client, ErrorKind, Pin, Put, PutOptions};

use crate::support::{Cluster, KIB, assert_stored, keys, put_all, value, wait_until};

/// A pool of 1 MiB holds 64 of these.
const BLOCK: usize = 16 * KIB;

fn pinned(pin: Pin) -> PutOptions {
    let mut options = PutOptions::default();
    options.pin = pin;
    options
}

/// Puts `count` blocks, eight to a prompt.
fn fill(client: &Client, prefix: &str, count: usize, options: &PutOptions) -> Vec<String> {
    let keys = keys(prefix, count);
    keys.chunks(8).for_each(|prompt| put_all(client, prompt, BLOCK, options));
    keys
}

fn present(client: &Client, keys: &[String]) -> Vec<bool> {
    client.exists(keys).into_iter().map(Result::unwrap).collect()
}

#[test]
fn a_prompt_loses_its_last_blocks_first_also_under_a_new_leader() {
    let mut cluster = Cluster::start(3, &["1MiB"]);
    let (client, prompt) = (cluster.client(), keys("prompt", 64));
    put_all(&client, &prompt, BLOCK, &PutOptions::default());
    let leader = cluster.leader();
    cluster.masters[leader].kill();
    fill(&client, "other", 24, &PutOptions::default());
    assert_eq!(present(&client, &prompt), [vec![true; 40], vec![false; 24]].concat());
}

#[test]
fn siblings_leave_together() {
    let cluster = Cluster::start(1, &["1MiB"]);
    let (client, halves) = (cluster.client(), [keys("k", 32), keys("v", 32)]);
    for half in &halves {
        let put = |(block, key): (usize, &String)| {
            Put::new(key, value(key, 0, BLOCK)).group(format!("block {block}"))
        };
        let puts: Vec<_> = half.iter().enumerate().map(put).collect();
        assert!(client.put_batch(&puts, &PutOptions::default()).iter().all(Result::is_ok));
    }
    fill(&client, "other", 16, &PutOptions::default());
    let left = present(&client, &halves[0]);
    assert_eq!(left, [vec![true; 24], vec![false; 8]].concat());
    assert_eq!(present(&client, &halves[1]), left);
}

#[test]
fn a_namespace_over_its_quota_evicts_only_its_own_objects() {
    let cluster = Cluster::start(1, &["1MiB", "1MiB"]);
    let (quiet, greedy) = (cluster.client(), cluster.client().with_namespace("greedy"));
    let bystanders = fill(&quiet, "old", 32, &PutOptions::default());
    quiet.admin().set_quota("greedy", Some(16 * BLOCK as u64)).unwrap();
    let written = fill(&greedy, "new", 256, &PutOptions::default());
    assert_stored(&quiet, &bystanders, BLOCK);
    assert_eq!(greedy.list("").count(), 16);
    assert_stored(&greedy, &written[248..], BLOCK);

    let error = greedy.put("huge", vec![0; 17 * BLOCK]).unwrap_err();
    assert!(error.kind() == ErrorKind::NoSpace && error.to_string().contains("quota"), "{error}");
    quiet.admin().set_quota("greedy", Some(4 * BLOCK as u64)).unwrap();
    wait_until("the namespace to shrink", || greedy.list("").count() == 4);
    assert_eq!(greedy.clear().unwrap(), 4);
    assert_stored(&quiet, &bystanders, BLOCK);
}

#[test]
fn soft_pins_give_way_last_and_hard_pins_never() {
    let cluster = Cluster::start(1, &["1MiB"]);
    let client = cluster.client();
    let soft = fill(&client, "soft", 16, &pinned(Pin::Soft));
    let hard = fill(&client, "hard", 16, &pinned(Pin::Hard));
    fill(&client, "plain", 256, &PutOptions::default());
    assert_stored(&client, &[&soft[..], &hard].concat(), BLOCK);

    fill(&client, "more", 48, &pinned(Pin::Hard));
    assert!(!present(&client, &soft).contains(&true));
    let (patience, started) = (Duration::from_secs(60), Instant::now());
    let error = client.with_timeout(patience).put("refused", vec![0; BLOCK]).unwrap_err();
    assert!(started.elapsed() < patience / 2, "it waited for pins");
    assert!(error.to_string().contains("1.0 MiB pinned"), "{error}");
    assert_stored(&client, &hard, BLOCK);

    assert!(client.pin(&hard[..1], Pin::None)[0].as_ref().unwrap());
    client.put("accepted", vec![0; BLOCK]).unwrap();
    assert_eq!(client.stat(&hard[..1]).remove(0).unwrap(), Err(Absence::Evicted));
}

#[test]
fn objects_expire_even_when_pinned_and_across_a_failover() {
    let mut cluster = Cluster::start(3, &["1MiB"]);
    let (client, mut options) = (cluster.client(), pinned(Pin::Hard));
    options.time_to_live = Some(Duration::from_secs(3600));
    let keys = fill(&client, "mortal", 3, &options);
    assert!(client.expire(&keys[..1], Some(Duration::from_secs(1)))[0].as_ref().unwrap());
    assert!(client.expire(&keys[1..2], None)[0].as_ref().unwrap());
    options.time_to_live = Some(Duration::from_secs(1));
    let brief = fill(&client, "brief", 1, &options);
    let leader = cluster.leader();
    cluster.masters[leader].kill();

    let doomed = [keys[0].clone(), brief[0].clone()];
    wait_until("the objects to expire", || present(&client, &doomed) == [false; 2]);
    assert_eq!(client.get(&brief[0]).unwrap_err().kind(), ErrorKind::NotFound);
    let left = |at: usize| client.stat(&keys[at..=at]).remove(0).unwrap().unwrap().expires_in;
    assert!(left(1).is_none() && left(2).unwrap() > Duration::from_secs(3000));
    cluster.wait_for_status("their space", |it| it.stores[0].used_bytes == 2 * BLOCK as u64);
}
