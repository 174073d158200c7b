//! Memory is safe to reuse after a fence, whatever its writer does.

use std::time::{Duration, Instant};

use kvmesh_transfer::{Batch, ErrorKind, Transport};

use crate::actor::Order;
use crate::memory::{Block, assert_same, value};
use crate::rig::{self, Rig, Setup, TOKEN, epoch, eventually, soon, whole};

const BYTES: u64 = 2 << 20;

/// Reuses `target`, lets the writer run until it is refused, and checks that nothing of it landed.
fn assert_untouched(rig: &mut Rig, target: &Block, refusal: &str) {
    target.fill(9);
    rig.far.resume();
    assert_eq!(rig.failure(), refusal);
    assert_same(&target.contents(), &value(9, BYTES));
}

pub fn a_fence_refuses_its_epoch_and_no_other(setup: Setup) {
    let mut rig = Rig::new(setup);
    let ((local, remote), pieces) = (rig.pair(BYTES), whole(BYTES));
    let (used, unused, next) = (epoch(), epoch(), epoch());
    let under = |epoch| {
        let mut batch = Batch::write(remote.id, &pieces, soon());
        batch.epoch = Some(epoch);
        batch
    };
    rig.run(&local, &under(used)).unwrap();
    local.fill(3);
    for fenced in [used, unused] {
        eventually("an idle writer is fenced", || rig.far.ask(Order::Fence(fenced)));
        assert_eq!(rig.run(&local, &under(fenced)).unwrap_err().kind(), ErrorKind::Fenced);
    }
    assert_same(&rig.far.contents(remote), &value(1, BYTES));
    rig.run(&local, &under(next)).unwrap();
    assert_same(&rig.far.contents(remote), &value(3, BYTES));
}

pub fn a_paused_writer_lands_nothing_after_the_fence(setup: Setup) {
    let mut rig = Rig::new(setup);
    let target = rig.block(setup.remote, BYTES, 0);
    for epoch in [epoch(), epoch(), epoch(), epoch()] {
        rig.hammer(&target, Some(epoch));
        rig.far.pause();
        // Only a writer that is inside a mapping may hold a fence up.
        let can_be_cut = matches!(setup.transport, Transport::Tcp | Transport::Rdma);
        if !rig.engine.fence(epoch) && !can_be_cut {
            rig.far.resume();
        }
        eventually("the fence holds", || rig.engine.fence(epoch));
        assert_untouched(&mut rig, &target, "Fenced");
    }
}

pub fn a_killed_writer_is_fenced(setup: Setup) {
    let (mut rig, epoch) = (Rig::new(setup), epoch());
    let target = rig.block(setup.remote, BYTES, 0);
    rig.hammer(&target, Some(epoch));
    std::thread::scope(|scope| {
        scope.spawn(|| rig.far.kill());
        eventually("the fence holds", || rig.engine.fence(epoch));
        target.fill(9);
    });
    assert_same(&target.contents(), &value(9, BYTES));
}

pub fn a_revoked_peer_lands_nothing_until_it_resumes(setup: Setup) {
    let mut rig = Rig::new(setup);
    let target = rig.block(setup.remote, BYTES, 0);
    rig.hammer(&target, None);
    rig.far.pause();
    let shortly = Instant::now() + Duration::from_millis(50);
    if let Err(error) = rig.engine.revoke(rig.far.incarnation, shortly) {
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        rig.far.resume();
        rig.engine.revoke(rig.far.incarnation, soon()).unwrap();
    }
    assert_untouched(&mut rig, &target, "Revoked");

    // This one is revoked before it has even connected, and `resume` cannot run ahead of that.
    let sender = rig::start(setup.transport.name(), None, &TOKEN);
    let (peer, source) =
        (sender.peer(&rig.engine.address().unwrap(), None), rig.block(setup.local, BYTES, 4));
    let pieces = whole(BYTES);
    let push =
        || peer.transfer_region(&source.region, &Batch::write(target.region.id(), &pieces, soon()));
    for _ in 0..2 {
        rig.engine.revoke(sender.incarnation(), soon()).unwrap();
        target.fill(9);
        peer.resume();
        assert_eq!(push().unwrap_err().kind(), ErrorKind::Revoked);
        assert_eq!(peer.notify(b"late", soon()).unwrap_err().kind(), ErrorKind::Revoked);
        assert_same(&target.contents(), &value(9, BYTES));
        peer.resume();
        push().unwrap();
        assert_same(&target.contents(), &value(4, BYTES));
    }
    assert_eq!(rig.engine.next_notice(Instant::now()).unwrap(), None);
}

pub fn a_retired_region_is_left_alone(setup: Setup) {
    let mut rig = Rig::new(setup);
    let target = rig.block(setup.remote, BYTES, 0);
    rig.hammer(&target, None);
    target.region.retire(soon()).unwrap();
    assert_untouched(&mut rig, &target, "Stale");
}
