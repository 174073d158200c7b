//! A client's connection to the leader, whichever thread uses it.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use kvmesh::{Client, Trust};
use kvmesh_protocol::Request;
use kvmesh_rpc::{MasterClient, Options, SystemThread};
use kvmesh_wire::Incarnation;

use crate::support::relay::Relay;
use crate::support::*;

/// A client with each setting of direct calls and busy-polling.
fn each_client(address: &str) -> impl Iterator<Item = Client> {
    [(true, true), (true, false), (false, false)].into_iter().map(
        move |(direct_calls, busy_poll)| {
            let mut options = Cluster::options_for(address, "shm");
            (options.direct_calls, options.busy_poll) = (direct_calls, busy_poll);
            Client::connect(&options).unwrap()
        },
    )
}

#[test]
fn only_a_direct_call_is_answered_while_the_background_thread_is_blocked() {
    let cluster = Cluster::start(1, &[]);
    for direct_calls in [true, false] {
        let masters = cluster.address().parse().unwrap();
        let options = Options { direct_calls, ..Options::default() };
        let start =
            move || MasterClient::start(&masters, Trust::default(), Incarnation::mint(), options);
        let (thread, master) = SystemThread::spawn("background", 1, start).unwrap();
        let ask =
            || master.begin(Arc::new(Request::Status), Instant::now() + Duration::from_secs(60));
        ask().wait(Duration::from_secs(60)).unwrap().unwrap();

        let ((blocked, is_blocked), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
        thread.runtime().spawn(async move { blocked.send(()).map(|()| released.recv()) });
        is_blocked.recv().unwrap();
        let is_answered = || ask().wait(Duration::from_millis(500)).is_some_and(|it| it.is_ok());
        match direct_calls {
            true => wait_until("a call is answered", is_answered),
            false => assert!(!is_answered()),
        }
        drop(release);
    }
}

#[test]
fn a_write_whose_connection_falls_silent_is_answered_on_another_and_made_once() {
    let cluster = Cluster::start_with(1, &["8MiB"], &["--writer-timeout", "60s"]);
    let relay = Relay::to(&cluster.address());
    let client = Client::connect(&Cluster::options_for(&relay.address, "shm")).unwrap();
    client.put("key", b"value").unwrap();
    relay.mute(relay.connections() - 1);
    assert_eq!(client.remove(&["key"]), [Ok(true)]);
    assert!(client.put("key", b"again").unwrap().written);
}

#[test]
fn no_call_overtakes_the_release_of_a_hold_however_many_threads_call() {
    let cluster = Cluster::start_with(1, &["8MiB"], &["--busy-poll", "false"]);
    for client in each_client(&cluster.address()) {
        let hold_and_remove = |thread: usize| {
            for key in keys(&format!("held-{thread}"), 50) {
                client.put(&key, b"value").unwrap();
                assert_eq!(client.lookup(&[&key]).unwrap().prefix(), 1);
                assert_eq!(client.remove_unheld(&[&key]), [Ok(true)]);
            }
        };
        hold_and_remove(0);
        std::thread::scope(|scope| {
            (0..8).for_each(|n| drop(scope.spawn(move || hold_and_remove(n))))
        });
    }
}

#[test]
fn requests_and_answers_may_be_larger_than_a_socket_takes() {
    let cluster = Cluster::start(1, &["8MiB"]);
    let keys = keys(&"long".repeat(250), 10_000);
    for client in each_client(&cluster.address()) {
        put_all(&client, &keys, 64, &kvmesh::PutOptions::default());
        assert_eq!(client.lookup(&keys).unwrap().prefix(), keys.len());
        assert_stored(&client, &keys, 64);
        assert_eq!(client.clear(), Ok(keys.len() as u64));
    }
}
