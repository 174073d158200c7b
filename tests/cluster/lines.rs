//! A busy client's further connections to the leader change nothing but its speed.

use kvmesh::Client;

use crate::relay::Relay;
use crate::support::*;

/// Makes calls until the client has a line, which is the relay's second connection, and uses it.
fn client_with_a_line(relay: &Relay) -> Client {
    let client = Client::connect(&Cluster::options_for(&relay.address, "shm")).unwrap();
    wait_until("a line is opened", || client.ping().is_ok() && relay.connections() > 1);
    (0..100).for_each(|_| client.ping().unwrap());
    client
}

#[test]
fn a_write_whose_line_falls_silent_is_answered_through_the_link_and_made_once() {
    let cluster = Cluster::start_with(1, &["8MiB"], &["--writer-timeout", "60s"]);
    let relay = Relay::to(&cluster.address());
    let client = client_with_a_line(&relay);
    client.put("key", b"value").unwrap();
    relay.mute(1);
    assert_eq!(client.remove(&["key"]), [Ok(true)]);
    assert!(client.put("key", b"again").unwrap().written);
}

#[test]
fn no_call_overtakes_the_release_of_a_hold() {
    let cluster = Cluster::start(1, &["8MiB"]);
    let client = client_with_a_line(&Relay::to(&cluster.address()));
    for key in keys("held", 200) {
        client.put(&key, b"value").unwrap();
        assert_eq!(client.lookup(&[&key]).unwrap().prefix(), 1);
        assert_eq!(client.remove_unheld(&[&key]), [Ok(true)]);
    }
}

#[test]
fn requests_and_answers_larger_than_a_socket_takes_pass_on_a_line() {
    let cluster = Cluster::start(1, &["8MiB"]);
    let client = client_with_a_line(&Relay::to(&cluster.address()));
    let keys = keys(&"long".repeat(250), 10_000);
    put_all(&client, &keys, 64, &kvmesh::PutOptions::default());
    assert_eq!(client.lookup(&keys).unwrap().prefix(), keys.len());
    assert_stored(&client, &keys, 64);
}
