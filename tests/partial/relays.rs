//! Clients and stores that reach the followers, but not the leader.

use std::process::Command;

use kvmesh::{Client, CredentialOptions, MasterRole, PutOptions, StoreState, Token};
use kvmesh_fixtures::Authority;

use crate::support::network::{self, Host, client_options, in_sandbox};
use crate::support::*;

/// The masters' hosts, each with its process, and the index of the leader.
fn start_masters(masters: &[Host]) -> (Vec<Process>, Client, usize) {
    let processes = masters.iter().map(|host| host.start_master(masters, &[])).collect();
    let observer = Client::connect(&client_options(masters)).unwrap();
    let status = observer.admin().status().unwrap();
    let leader = status.masters.iter().position(|it| it.role == MasterRole::Leader).unwrap();
    (processes, observer, leader)
}

fn is_connected(host: &Host, master: &Host) -> bool {
    let mut ss = Command::new("env");
    ss.args(host.wrapper()).args(["ss", "-Htn", "state", "established"]);
    !ss.args(["dst", &master.master_address()]).output().unwrap().stdout.is_empty()
}

#[test]
#[ignore = "needs user and network namespaces"]
fn a_client_that_is_cut_from_the_leader_goes_through_a_follower_until_the_cut_heals() {
    in_sandbox(|| {
        let hosts = network::hosts(5);
        let (masters, [store, engine]) = hosts.split_at(3) else { unreachable!() };
        let (_masters, observer, leader) = start_masters(masters);
        let _store = store.start_store(masters, &["--memory=8MiB"]);
        let connect = || engine.enter(|| Client::connect(&client_options(masters)).unwrap());
        let (early, before, after) = (connect(), keys("before", 8), keys("after", 8));
        put_all(&early, &before, KIB, &PutOptions::default());

        engine.cut_from(&masters[leader]);
        put_all(&early, &after, KIB, &PutOptions::default());
        let late = connect();
        assert_stored(&late, &before, KIB);
        assert_stored(&observer, &after, KIB);

        engine.reconnect_to(&masters[leader]);
        wait_until("the direct path", || {
            assert_stored(&early, &after, KIB);
            masters.iter().filter(|master| is_connected(engine, master)).count() == 1
        });
        assert_stored(&late, &after, KIB);
    });
}

#[test]
#[ignore = "needs user and network namespaces"]
fn stores_that_are_cut_from_the_leader_stay_or_join_and_outlive_their_relay() {
    in_sandbox(|| {
        let hosts = network::hosts(5);
        let (masters, stores) = hosts.split_at(3);
        let (mut processes, client, leader) = start_masters(masters);
        let early = stores[0].start_store(masters, &["--memory=8MiB"]);
        let keys = keys("kept", 8);
        put_all(&client, &keys, KIB, &PutOptions::default());

        stores.iter().for_each(|store| store.cut_from(&masters[leader]));
        let _late = stores[1].start_store(masters, &["--memory=8MiB"]);
        let relays = || -> Vec<String> {
            let log = early.log();
            let named = log.split("calls go through ").skip(1);
            named.map(|rest| rest.split(';').next().unwrap().to_owned()).collect()
        };
        let first = wait_for("a relay", || relays().pop());
        let relay = masters.iter().position(|host| host.master_address() == first).unwrap();
        processes[relay].kill();
        wait_until("another relay", || relays().last() != Some(&first));
        wait_until("both stores are up", || {
            let stores = client.admin().status().unwrap().stores;
            stores.iter().filter(|store| store.state == StoreState::Up).count() == 2
        });
        assert_stored(&client, &keys, KIB);
        put_all(&client, &["both".to_owned()], KIB, &PutOptions::default().replicas(2));
    });
}

#[test]
#[ignore = "needs user and network namespaces"]
fn a_follower_relays_tls_and_a_teams_credential() {
    in_sandbox(|| {
        let (hosts, authority) = (network::hosts(5), Authority::new("ours"));
        let (masters, [store, engine]) = hosts.split_at(3) else { unreachable!() };
        let mut options = client_options(masters);
        options.tls = authority.issue("/run/tls".as_ref(), &[&authority]);
        let flags = tls_flags(&options.tls);
        let flags: Vec<_> = flags.iter().map(String::as_str).collect();
        let _masters: Vec<_> =
            masters.iter().map(|host| host.start_master(masters, &flags)).collect();
        let _store = store.start_store(masters, &[&flags[..], &["--memory=8MiB"]].concat());
        let root = Client::connect(&options).unwrap();
        let issued = root.admin().create_credential(&CredentialOptions::new("default")).unwrap();
        options.trust.token = Token::new(&issued.secret.unwrap());

        let status = root.admin().status().unwrap();
        let leader = status.masters.iter().position(|it| it.role == MasterRole::Leader).unwrap();
        engine.cut_from(&masters[leader]);
        let (client, keys) =
            (engine.enter(|| Client::connect(&options).unwrap()), keys("relayed", 8));
        put_all(&client, &keys, KIB, &PutOptions::default());
        assert_stored(&root, &keys, KIB);
    });
}
