//! Peers in other processes that pause or die.

use kvmesh_transfer::{Batch, Engine, Epoch, RegionId, Token};
use kvmesh_wire::ClusterId;

use crate::rig::{
    NEAR, bytes_on_rail, config, contents, deadline, kernel_objects, listener, whole,
};
use crate::support::{MIB, PATIENCE, child_role, spawn_child, value, wait_until};

fn role(engine: &Engine, region: RegionId) -> String {
    format!("{} {}", engine.address().unwrap(), region.0)
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn a_paused_writer_is_fenced_without_its_help() {
    const BYTES: usize = 16 * MIB;
    let epoch = Epoch { cluster: ClusterId::from_bits(1), shard: 0, term: 1, serial: 1 };
    if let Some(role) = child_role() {
        let engine = Engine::start(config(NEAR, "rdma")).unwrap();
        let (peer, pieces) = (engine.peer(&role[0].parse().unwrap(), None), whole(BYTES));
        let source = engine.allocate(BYTES as u64).unwrap();
        source.write(0, &value("late", 0, BYTES)).unwrap();
        let mut batch = Batch::write(RegionId(role[1].parse().unwrap()), &pieces, deadline());
        batch.epoch = Some(epoch);
        let error =
            std::iter::repeat_with(|| peer.transfer_region(&source, &batch)).find_map(Result::err);
        return println!("ended: {:?}", error.unwrap().kind());
    }
    let engine = listener("rdma");
    let (region, marker) = (engine.allocate(BYTES as u64).unwrap(), value("marker", 0, BYTES));
    let before = bytes_on_rail(0);
    let writer = spawn_child(&[], &role(&engine, region.id()));
    wait_until("bytes to flow", || bytes_on_rail(0) > before + MIB);
    writer.pause();
    assert!(engine.fence(epoch));
    region.write(0, &marker).unwrap();
    writer.resume();
    assert_eq!(writer.line("ended: "), "Fenced");
    assert!(contents(&region) == marker);
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn a_thousand_peers_that_die_leave_nothing_behind() {
    const PROCESSES: u64 = 4;
    const PEERS_EACH: u64 = 250;
    if let Some(role) = child_role() {
        let mut config = config("rxe0", "rdma");
        config.trust.token = Token::new(&role[2]);
        let engine = Engine::start(config).unwrap();
        let (port, region) = (role[0].rsplit(':').next().unwrap(), role[1].parse().unwrap());
        // Each of the listener's addresses gets a connection of its own.
        let peers: Vec<_> = (1..=PEERS_EACH)
            .map(|host| engine.peer(&format!("127.0.0.{host}:{port}").parse().unwrap(), None))
            .collect();
        for peer in &peers {
            peer.warm(RegionId(region), deadline()).unwrap();
        }
        println!("connected");
        return std::thread::sleep(PATIENCE);
    }
    let mut config = config("rxe2", "rdma");
    config.listen = Some("0.0.0.0:0".parse().unwrap());
    config.advertise = Some("127.0.0.1:0".parse().unwrap());
    let token = ClusterId::mint().to_string();
    config.trust.token = Token::new(&token);
    let engine = Engine::start(config).unwrap();
    let region = engine.allocate(MIB as u64).unwrap();
    let held = || kernel_objects(["qp", "cq", "ctx"]);
    let before = held();
    for _ in 0..PROCESSES {
        let peers = spawn_child(&[], &format!("{} {token}", role(&engine, region.id())));
        peers.line("connected");
        assert!(held()[0] >= before[0] + 2 * PEERS_EACH);
    }
    wait_until("the queue pairs to be destroyed", || held() == before);
}
