//! Masters that all run from one template, and lose their volumes.

use std::fs;
use std::process::Command;

use kvmesh::{Client, MasterId, MasterRole, PutOptions, Status};
use tempfile::TempDir;

use crate::run::{assert_mentions, run};
use crate::support::{
    Cluster, KIB, Process, assert_stored, free_address, keys, kvmesh, put_all, wait_for, wait_until,
};

/// Masters whose command lines differ only in their own address and volume.
struct Template {
    addresses: Vec<String>,
    volumes: TempDir,
}

impl Template {
    fn new(size: usize) -> Self {
        let addresses = (0..size).map(|_| free_address()).collect();
        Self { addresses, volumes: TempDir::new().unwrap() }
    }

    fn command(&self, n: usize) -> Command {
        let peers = self.addresses.iter().zip(1..).map(|(at, id)| format!("{id}={at}"));
        let mut command = kvmesh();
        command.args(["master", "--advertise", &self.addresses[n]]);
        command.args(["--peers", &peers.collect::<Vec<_>>().join(",")]);
        command.arg("--data-dir").arg(self.volumes.path().join(n.to_string()));
        command
    }

    fn start(&self, n: usize) -> Process {
        let master = Process::spawn(&mut self.command(n));
        master.ready();
        master
    }

    fn lose_volume(&self, n: usize, master: &mut Process) {
        master.kill();
        fs::remove_dir_all(self.volumes.path().join(n.to_string())).unwrap();
    }

    fn client(&self) -> Client {
        Client::connect(&Cluster::options_for(&self.addresses.join(","), "tcp")).unwrap()
    }

    fn assert_nobody_serves(&self) {
        let words = format!("status --timeout 1s --master {}", self.addresses.join(","));
        run(&mut kvmesh(), &words).fails(1, &["no master is serving"]);
    }

    /// Waits until there is one voter at each address, and none has an id in `gone`.
    fn wait_for_voters(&self, gone: &[MasterId]) -> Status {
        wait_for_voters(&self.client(), self.addresses.len(), gone)
    }

    fn id_at(&self, n: usize, status: &Status) -> MasterId {
        status.masters.iter().find(|it| it.address.to_string() == self.addresses[n]).unwrap().id
    }
}

fn wait_for_voters(client: &Client, count: usize, gone: &[MasterId]) -> Status {
    wait_for("a voter at each address", || {
        let status = client.admin().status().ok()?;
        let are_all_well = status.masters.iter().all(|it| {
            matches!(it.role, MasterRole::Leader | MasterRole::Follower) && !gone.contains(&it.id)
        });
        (are_all_well && status.masters.len() == count).then_some(status)
    })
}

#[test]
fn every_master_in_turn_loses_its_volume_and_the_cluster_keeps_its_catalog() {
    let template = Template::new(3);
    let mut masters = [0, 1, 2].map(|n| template.start(n));
    let mut status = template.wait_for_voters(&[]);
    assert_eq!([0, 1, 2].map(|n| template.id_at(n, &status)), [1, 2, 3]);
    let cluster = status.cluster;
    template.client().admin().set_quota("team", Some(4096)).unwrap();

    for n in [0, 1, 2, 0] {
        let old = template.id_at(n, &status);
        template.lose_volume(n, &mut masters[n]);
        masters[n] = template.start(n);
        status = template.wait_for_voters(&[old]);
        assert_eq!(status.cluster, cluster);
    }

    // The new ids are kept in the directories.
    let ids = [0, 1, 2].map(|n| template.id_at(n, &status));
    masters.iter_mut().for_each(Process::kill);
    let (volume, aside) =
        (template.volumes.path().join("0"), template.volumes.path().join("aside"));
    fs::rename(&volume, &aside).unwrap();
    std::os::unix::fs::symlink("1", &volume).unwrap();
    run(&mut template.command(0), "").fails(1, &[&format!("belongs to master {}", ids[1])]);
    fs::remove_file(&volume).unwrap();
    fs::rename(aside, volume).unwrap();
    let _masters = [0, 1, 2].map(|n| template.start(n));
    let status = template.wait_for_voters(&[]);
    assert_eq!([0, 1, 2].map(|n| template.id_at(n, &status)), ids);
    assert_eq!(template.client().admin().namespaces().unwrap()[0].quota_bytes, Some(4096));
}

#[test]
fn a_master_with_an_id_on_its_command_line_rejoins_too_and_no_object_is_lost() {
    let mut cluster = Cluster::start(3, &["8MiB"]);
    let (client, keys) = (cluster.client(), keys("k", 20));
    put_all(&client, &keys, KIB, &PutOptions::default());
    cluster.wait_until_healthy(1);
    let leader = cluster.leader();
    cluster.masters[leader].kill();
    fs::remove_dir_all(cluster.data_dir(leader)).unwrap();
    cluster.restart_master(leader);
    wait_for_voters(&client, 3, &[leader as MasterId + 1]);
    assert_mentions(&cluster.masters[leader].log(), &["under a new id"]);

    // The quorum now needs the replacement.
    cluster.masters[(leader + 1) % 3].kill();
    assert_stored(&client, &keys, KIB);
    client.put("later", b"value").unwrap();
}

#[test]
fn emptied_masters_neither_found_a_second_cluster_nor_lend_their_old_votes() {
    let template = Template::new(3);
    let mut masters = [0, 1, 2].map(|n| template.start(n));
    let cluster = template.wait_for_voters(&[]).cluster;
    masters[0].kill();
    for n in [1, 2] {
        template.lose_volume(n, &mut masters[n]);
    }
    (masters[1], masters[2]) = (template.start(1), template.start(2));
    wait_until("a word about the absent", || masters[1].log().contains(&template.addresses[0]));
    template.assert_nobody_serves();

    masters[0] = template.start(0);
    wait_until("a word about the leader", || masters[1].log().contains("has no leader"));
    template.assert_nobody_serves();

    template.lose_volume(0, &mut masters[0]);
    masters[0] = template.start(0);
    assert_ne!(template.wait_for_voters(&[]).cluster, cluster);
}

#[test]
fn a_longer_list_of_peers_grows_the_group_and_two_of_five_rejoin_at_once() {
    let mut template = Template::new(3);
    let mut masters = Vec::from([0, 1, 2].map(|n| template.start(n)));
    let cluster = template.wait_for_voters(&[]).cluster;
    template.addresses.extend([free_address(), free_address()]);
    masters.extend([3, 4].map(|n| template.start(n)));
    template.wait_for_voters(&[]);
    for n in [0, 1] {
        template.lose_volume(n, &mut masters[n]);
    }
    (masters[0], masters[1]) = (template.start(0), template.start(1));
    assert_eq!(template.wait_for_voters(&[1, 2]).cluster, cluster);
}

#[test]
fn a_second_master_with_the_settings_of_a_living_one_does_not_oust_it() {
    let template = Template::new(3);
    let mut masters = [0, 1, 2].map(|n| template.start(n));
    template.wait_for_voters(&[]);
    let elsewhere =
        Template { addresses: template.addresses.clone(), volumes: TempDir::new().unwrap() };
    let twin = Process::spawn(elsewhere.command(1).args(["--listen", &free_address()]));
    wait_until("its complaint", || twin.log().contains("master 2 still answers"));
    masters[1].kill();
    wait_until("its next complaint", || twin.log().contains("is not reached at"));
    masters[1] = template.start(1);
    assert_eq!(template.id_at(1, &template.wait_for_voters(&[])), 2);
}

#[test]
fn emptied_masters_that_have_seen_their_cluster_do_not_found_one_while_it_is_silent() {
    let mut cluster = Cluster::start(3, &[]);
    wait_for_voters(&cluster.client(), 3, &[]);
    cluster.masters[..2].iter_mut().for_each(Process::kill);
    for n in [0, 1] {
        fs::remove_dir_all(cluster.data_dir(n)).unwrap();
        cluster.restart_master(n);
        wait_until("a word about the leader", || cluster.masters[n].log().contains("no leader"));
    }
    cluster.masters[2].kill();
    wait_until("it to wait on", || cluster.masters[0].log().contains("waiting for all"));
    run(&mut cluster.command(), "status --timeout 1s").fails(1, &["no master is serving"]);
}

#[test]
fn one_address_of_another_cluster_among_the_peers_does_not_join_that() {
    let theirs = Template::new(3);
    let _masters = [0, 1, 2].map(|n| theirs.start(n));
    theirs.wait_for_voters(&[]);
    let mut ours = Template::new(3);
    ours.addresses[2].clone_from(&theirs.addresses[2]);
    let misled = ours.start(0);
    wait_until("its complaint", || misled.log().contains("no place for this master"));
    assert_eq!(theirs.client().admin().status().unwrap().masters.len(), 3);
}

#[test]
fn an_address_that_is_not_among_the_peers_is_refused() {
    let words = "master --advertise c:1 --peers 1=a:1,2=b:1 --data-dir unused";
    run(&mut kvmesh(), words).fails(2, &["--advertise c:1", "--peers"]);
}
