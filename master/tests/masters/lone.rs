//! One master: starting, serving and stopping.

use std::collections::BTreeSet;

use kvmesh_master::{Master, MasterConfig, MasterError};
use kvmesh_protocol::wire::handshake::{HandshakeError, Role};
use kvmesh_protocol::wire::{Incarnation, Token, Trust};
use kvmesh_protocol::*;

use crate::support::*;

#[test]
fn a_lone_master_serves_from_memory_and_frees_its_port() {
    let master = Master::start(config(None)).unwrap();
    let mut caller = Caller::of(&master);
    assert!(!caller.status().healthy, "it has no store yet");
    caller.add_store();
    caller.put(0..100);
    caller.assert_has(0..100);
    let status = caller.status();
    assert!(status.healthy && !status.durable);
    assert_eq!((status.objects, status.masters[0].role), (100, MasterRole::Leader));

    master.stop();
    assert!(master.failure().is_none());
    let again = Master::start(MasterConfig::new(master.address())).unwrap();
    assert_ne!(Caller::of(&again).status().cluster, status.cluster);
}

#[tokio::test]
async fn it_starts_and_stops_inside_a_runtime() {
    let master = Master::start(config(None)).unwrap();
    assert_eq!(Caller::of(&master).leader(), 1);
}

#[test]
fn pipelined_calls_are_each_answered_once() {
    let master = Master::start(config(None)).unwrap();
    let mut connection = Connection::to(&master);
    (0..500).for_each(|id| connection.send(id, locate(id..id + 1)).unwrap());
    let answered: BTreeSet<_> = (0..500).map(|_| connection.receive().unwrap().id).collect();
    assert_eq!(answered, (0..500).collect());
}

#[test]
fn a_wrong_token_is_refused() {
    let mut config = config(None);
    config.trust.token = Token::new("right");
    let master = Master::start(config.clone()).unwrap();
    let wrong = Trust { token: Token::new("wrong"), insecure: false };
    let refused = Connection::open(&master.address(), wrong, Role::Client);
    assert!(matches!(refused, Err(HandshakeError::WrongToken)));
    assert_eq!(
        Connection::open(&master.address(), config.trust, Role::Client).unwrap().view().id,
        1
    );
}

#[test]
fn a_port_in_use_is_named() {
    let first = Master::start(config(None)).unwrap();
    let error = Master::start(MasterConfig::new(first.address())).unwrap_err();
    assert!(matches!(error, MasterError::Listen { .. }) && !error.is_usage());
    assert!(error.to_string().contains(&first.address().to_string()), "{error}");
}

#[test]
fn contradictory_options_name_the_remedy() {
    let refusal = |id, peers: &[(u64, &str)]| {
        let mut config = MasterConfig::new(fresh_address());
        let member = |&(id, text): &(_, &str)| Member { id, address: text.parse().unwrap() };
        (config.id, config.peers) = (id, peers.iter().map(member).collect());
        let error = Master::start(config).unwrap_err();
        assert!(error.is_usage());
        error.to_string()
    };
    let addresses = [fresh_address().to_string(), fresh_address().to_string()];
    let [a, b] = addresses.each_ref().map(String::as_str);
    assert!(refusal(1, &[(1, a), (2, b)]).contains("--data-dir"));
    assert!(refusal(3, &[(1, a), (2, b)]).contains("--join"));
    assert!(refusal(1, &[(1, a), (1, b)]).contains("master 1 twice"));
    assert!(refusal(1, &[(1, a), (2, a)]).contains(&format!("{a} twice")));
    assert!(refusal(1, &[(1, a), (2, "127.0.0.1:0")]).contains("127.0.0.1:0"));
    assert!(refusal(0, &[]).contains("id 0"));
}

#[test]
fn a_store_that_cannot_be_reached_where_it_says_is_refused() {
    let master = Master::start(config(None)).unwrap();
    let (mut caller, engine) = (Caller::of(&master), Engine::start());
    let nobody = Join { address: fresh_address(), ..engine.join() };
    let another = Join { incarnation: Incarnation::mint(), ..engine.join() };
    for join in [nobody, another] {
        let response = caller.call(Request::Join(join.clone()));
        let Response::Refused(Refusal::Invalid(reason)) = response else { panic!("{response:?}") };
        assert!(reason.contains(&join.address.to_string()) && reason.contains("--advertise"));
    }
    assert!(caller.status().stores.is_empty());
}

#[test]
fn a_store_whose_connection_closes_is_suspect_at_once() {
    let master = Master::start(config(None)).unwrap();
    let mut caller = Caller::of(&master);
    let poll = Poll {
        member: caller.add_store(),
        working: Vec::new(),
        reports: Vec::new(),
        disk_faults: Default::default(),
    };
    let mut connection = Connection::to(&master);
    assert_eq!(connection.call(Request::Poll(poll)).unwrap(), Response::Orders(Vec::new()));
    assert_eq!(caller.status().stores[0].state, StoreState::Up);
    drop(connection);
    eventually("it is suspect", || {
        (caller.status().stores[0].state != StoreState::Up).then_some(())
    });
}
