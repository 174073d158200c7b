//! An address is never an identity, and what dies is let go.

use kvmesh_transfer::{Batch, ErrorKind, Piece, Transport};

use crate::actor::{Order, Remote, Writes};
use crate::memory::{assert_same, value};
use crate::rig::{self, Far, Rig, Setup, eventually, soon, whole};

const BYTES: u64 = 100_000;

fn at(remote: Remote) -> [Piece; 1] {
    [Piece { local: 0, remote: remote.address, length: BYTES }]
}

pub fn a_replaced_region_is_never_reached(setup: Setup) {
    let mut rig = Rig::new(setup);
    let (local, mut old) = rig.pair(BYTES);
    rig.run(&local, &Batch::read_at(&at(old), soon())).unwrap();
    for version in 3..6 {
        let new: Remote = rig.far.ask(Order::Replace(old.id, setup.remote));
        rig.far.ask::<()>(Order::Fill(new.id, version));
        rig.run(&local, &Batch::read_at(&at(new), soon())).unwrap();
        assert_same(&local.contents(), &value(version, BYTES));
        local.fill(1);
        for attempt in [Rig::write, Rig::read] {
            assert_eq!(
                attempt(&rig, &local, old, &whole(BYTES)).unwrap_err().kind(),
                ErrorKind::Stale
            );
        }
        assert_same(&rig.far.contents(new), &value(version, BYTES));
        old = new;
    }
}

pub fn a_restarted_peer_is_never_mistaken_for_the_old_one(setup: Setup) {
    let mut rig = Rig::new(setup);
    let ((local, old), pieces) = (rig.pair(BYTES), whole(BYTES));
    let anyone = rig.engine.peer(&rig.far.address, None);
    rig.write(&local, old, &pieces).unwrap();
    anyone.transfer_region(&local.region, &Batch::read_at(&at(old), soon())).unwrap();

    rig.far.kill();
    rig.write(&local, old, &pieces).unwrap_err();
    rig.far = Far::start_at(setup.transport.name(), rig.far.address.clone());
    let new = rig.far.allocate(setup.remote, BYTES, 5);
    assert_eq!(rig.write(&local, new, &pieces).unwrap_err().kind(), ErrorKind::Stale);
    let by_old_id = anyone.transfer_region(&local.region, &Batch::write(old.id, &pieces, soon()));
    assert_eq!(by_old_id.unwrap_err().kind(), ErrorKind::Stale);
    anyone.transfer_region(&local.region, &Batch::read_at(&at(new), soon())).unwrap();
    assert_same(&local.contents(), &value(5, BYTES));
}

pub fn peers_that_die_leave_nothing_behind(setup: Setup) {
    // Emulated NICs and distant hosts take too long over a thousand.
    let engines =
        if setup.transport == Transport::Rdma || rig::is_between_hosts() { 5 } else { 250 };
    let transports = setup.transport.name();
    let mut survivor = Far::start(transports);
    let writes = |far: &mut Far| {
        let region = far.allocate(setup.remote, 4096, 0).id;
        Writes {
            from: setup.local,
            address: far.address.clone(),
            region,
            length: 4096,
            epoch: None,
            scattered_to: Vec::new(),
        }
    };
    let to_survivor = writes(&mut survivor);
    // It keeps what any process sets up once, such as a CUDA context.
    survivor.ask::<()>(Order::Swarm(to_survivor.clone(), 1));
    let before: [usize; 3] = survivor.ask(Order::Census);
    for _ in 0..4 {
        let mut mortal = Far::start(transports);
        mortal.ask::<()>(Order::Swarm(to_survivor.clone(), engines));
        assert!(survivor.ask::<bool>(Order::Hammer(writes(&mut mortal))));
        assert!(survivor.ask::<[usize; 3]>(Order::Census)[1] >= before[1] + engines);
        mortal.kill();
        survivor.ask::<String>(Order::AwaitFailure);
    }
    eventually("threads, descriptors and mappings are back where they were", || {
        survivor.ask::<[usize; 3]>(Order::Census).iter().zip(before).all(|(now, then)| *now <= then)
    });
    assert!(survivor.exit().success());
}
