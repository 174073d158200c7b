//! The async API, under the caller's runtime.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use kvmesh::{AsyncClient, ErrorKind, Get, Put, PutOptions, Source, Target};

use crate::support::*;

async fn connect(cluster: &Cluster, transports: &str) -> AsyncClient {
    AsyncClient::connect(&Cluster::options_for(&cluster.address(), transports)).await.unwrap()
}

#[tokio::test]
async fn many_tasks_share_one_client() {
    let cluster = Cluster::start(1, &["64MiB"]);
    let (client, mut tasks) = (connect(&cluster, "shm").await, tokio::task::JoinSet::new());
    for key in keys("task", 200) {
        let client = client.clone();
        tasks.spawn(async move {
            client.put(&key, value(&key, 0, 10_000)).await.unwrap();
            assert_eq!(client.lookup(vec![key.clone()]).await.unwrap().prefix(), 1);
            assert!(client.get(&key).await.unwrap() == value(&key, 0, 10_000));
        });
    }
    assert_eq!(tasks.join_all().await.len(), client.list("task/").await.unwrap().len());
}

#[tokio::test]
async fn a_batch_hands_its_buffers_back() {
    let cluster = Cluster::start(1, &["8MiB"]);
    let client = connect(&cluster, "tcp").await;
    let puts = vec![Put::new("key", b"0123456789".to_vec())];
    assert!(client.put_batch(puts, PutOptions::default()).await[0].is_ok());

    let gets =
        vec![Get::new("key", Target::vec()).ranges([7..9, 0..1]), Get::new("no", Vec::new())];
    let mut results = client.get_batch(gets).await.into_iter();
    let (_, get) = results.next().unwrap().unwrap();
    assert_eq!(get.into_target().into_vec().unwrap(), b"780");
    assert_eq!(results.next().unwrap().err().unwrap().kind(), ErrorKind::NotFound);
    assert_eq!(client.remove(vec!["key".to_owned()]).await, [Ok(true)]);

    client.blocking().close();
    assert_eq!(client.get("key").await.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn a_dropped_put_stops_and_lets_go_of_its_buffer() {
    let cluster = Cluster::start(1, &["64MiB"]);
    let client = connect(&cluster, "tcp").await;
    client.put("warm", b"up").await.unwrap();
    cluster.stores[0].pause();

    let owner = Arc::new(());
    let source = Source::from(value("slow", 0, 32 * MIB)).keep_alive(owner.clone());
    let put = client.put("slow", source);
    assert!(tokio::time::timeout(Duration::from_millis(200), put).await.is_err());
    wait_until("the buffer to be dropped", || Arc::strong_count(&owner) == 1);

    cluster.stores[0].resume();
    assert_eq!(client.exists(vec!["slow".to_owned()]).await, [Ok(false)]);
}

#[tokio::test]
async fn a_call_that_waits_for_a_worker_keeps_its_deadline() {
    let cluster = Cluster::start(1, &[]);
    let (client, mut busy) = (connect(&cluster, "tcp").await, tokio::task::JoinSet::new());
    let (gate, working) = (Arc::new(std::sync::Barrier::new(65)), Arc::new(AtomicUsize::new(0)));
    for _ in 0..64 {
        let (client, gate, working) = (client.clone(), gate.clone(), working.clone());
        let block = move |_: &_| {
            working.fetch_add(1, Ordering::Relaxed);
            gate.wait();
        };
        busy.spawn(async move { client.run(block).await });
    }
    while working.load(Ordering::Relaxed) < 64 {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    let hasty = AsyncClient::from(client.blocking().with_timeout(Duration::from_millis(100)));
    assert_eq!(hasty.get("key").await.unwrap_err().kind(), ErrorKind::TimedOut);
    gate.wait();
    assert!(busy.join_all().await.iter().all(Result::is_ok));
}
