//! Changing a cluster's stores, masters and namespaces.

use kvmesh::PutOptions;
use serde_json::{Value, json};

use crate::run::{Commands, Server, assert_mentions};
use crate::support::{
    Cluster, KIB, MIB, assert_stored, free_address, keys, kvmesh, put_all, value, wait_until,
};

#[test]
fn a_drained_store_leaves_with_nothing_lost() {
    let mut cluster = Cluster::start(1, &["16MiB"]);
    let keys = keys("k", 40);
    put_all(&cluster.client(), &keys, 64 * KIB, &PutOptions::default());
    cluster.run("node remove host-0").fails(2, &["40 replicas", "node drain host-0", "--yes"]);
    cluster.run("node drain host-0 --timeout 2s").fails(1, &["stalled", "add a store"]);

    cluster.add_store(&["--memory", "16MiB"]);
    assert_eq!(cluster.run("node drain host-0 --json").json()["state"], "drained");
    assert_mentions(&cluster.run("status").text(), &["drained", "kvmesh node remove host-0"]);
    cluster.run("node remove host-0").text();
    assert_eq!(cluster.stores[0].wait().code(), Some(1));
    assert_mentions(&cluster.stores[0].log(), &["removed"]);
    assert_stored(&cluster.client(), &keys, 64 * KIB);
}

#[test]
fn a_store_is_named_by_host_or_else_by_address() {
    let mut cluster = Cluster::start(1, &["1MiB"]);
    cluster.add_store(&["--memory", "1MiB", "--host", "host-0"]);
    let [first, second] = [0, 1].map(|n| cluster.store_addresses[n].as_str());
    cluster.run("node drain host-9").fails(1, &["host-9", "kvmesh status"]);
    cluster.run("node remove host-0 --yes").fails(2, &[first, second]);
    cluster.run(&format!("node remove {first}")).text();
    assert_eq!(cluster.wait_until_healthy(1).stores[0].address.to_string(), second);
}

fn roles(masters: &Value) -> Vec<(u64, &str)> {
    let masters = masters["masters"].as_array().unwrap().iter();
    masters.map(|it| (it["id"].as_u64().unwrap(), it["role"].as_str().unwrap())).collect()
}

#[test]
fn a_dead_master_is_replaced_by_following_the_advice() {
    let mut cluster = Cluster::start(3, &["8MiB"]);
    cluster.put("k", b"value").text();
    cluster.masters[1].kill();
    wait_until("advice", || cluster.run("status").text().contains("kvmesh member remove 2 --yes"));
    cluster.run("member remove 2").fails(2, &["--yes"]);
    cluster.run("member remove 2 --yes").text();

    let address = free_address();
    let mut join = kvmesh();
    join.arg("master").arg("--data-dir").arg(cluster.data_dir(3));
    let newcomer = Server::start(&mut join, &format!("--id 4 --join --listen {address}"));
    assert_mentions(
        &cluster.run(&format!("member add 4={address}")).text(),
        &["master 4 is added"],
    );
    wait_until("its vote", || {
        roles(&cluster.run("status --json").json()).contains(&(4, "follower"))
    });
    let after = cluster.run("member transfer 4 --json").json();
    assert!(roles(&after).contains(&(4, "leader")) && roles(&after).len() == 3, "{after}");

    cluster.masters[0].kill();
    assert_eq!(newcomer.run("get k").text(), "value");
    newcomer.run("member transfer 7").fails(1, &["7"]);
}

#[test]
fn a_namespace_keeps_to_its_quota_and_is_cleared_alone() {
    let up = Server::up("--memory 32MiB");
    up.put("kept", b"value").text();
    up.run("namespace quota team 2MiB").text();
    for key in keys("k", 4) {
        up.put(&format!("{key} -n team"), &value(&key, 0, MIB)).text();
    }
    up.put("big -n team", &value("big", 0, 3 * MIB)).fails(1, &["quota"]);
    up.run("get k/3 -n team").bytes();
    up.run("get absent -n team").fails(1, &["not found"]);
    let team = &up.run("namespace list --json").json()["namespaces"][1];
    let fields =
        ["name", "objects", "used_bytes", "quota_bytes", "hit_rate"].map(|name| &team[name]);
    assert_eq!(json!(fields), json!(["team", 2, 2 * MIB, 2 * MIB, 0.5]));
    assert_mentions(&up.run("namespace").text(), &["default", "team", "2.0 MiB", "50.0%"]);

    up.run("namespace clear team").fails(2, &["2 objects", "--yes"]);
    assert_eq!(up.run("namespace clear team --yes --json").json()["removed"], 2);
    assert_eq!(up.run("ls -n team").text() + &up.run("ls").text(), "kept\n");
    up.run("namespace quota team none").text();
    up.put("big -n team", &value("big", 0, 3 * MIB)).text();
}
