//! The right bytes arrive, and no others.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvmesh_transfer::{Batch, Cancel, ErrorKind, Incarnation, Piece, Submission};
use serde_bytes::ByteBuf;

use crate::actor::{Order, Remote};
use crate::memory::{Kind, assert_same, value};
use crate::rig::{Rig, Setup, soon, whole};

/// Pieces of these lengths that overlap on neither side, in shuffled places up to `gap` apart.
pub fn scatter(lengths: &[u64], gap: u64, seed: u64) -> (Vec<Piece>, u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut pieces: Vec<_> =
        lengths.iter().map(|&length| Piece { length, ..Piece::default() }).collect();
    for is_local in [true, false] {
        let mut end = 0;
        for piece in &mut pieces {
            let start = end + random.u64(..=gap);
            *(if is_local { &mut piece.local } else { &mut piece.remote }) = start;
            end = start + piece.length;
        }
        random.shuffle(&mut pieces);
    }
    (pieces, lengths.iter().map(|length| length + gap).sum())
}

/// What `remote` holds once `pieces` of `local` are written to it.
pub fn written(mut remote: Vec<u8>, local: &[u8], pieces: &[Piece]) -> Vec<u8> {
    for piece in pieces {
        let bytes = &local[piece.local as usize..][..piece.length as usize];
        remote[piece.remote as usize..][..bytes.len()].copy_from_slice(bytes);
    }
    remote
}

/// Writes `pieces`, reads them back into other memory, and checks every byte at both ends.
pub fn round_trip(rig: &mut Rig, (pieces, bytes): (Vec<Piece>, u64)) {
    let (source, remote) = rig.pair(bytes);
    rig.write(&source, remote, &pieces).unwrap();
    assert_same(&rig.far.contents(remote), &written(value(2, bytes), &value(1, bytes), &pieces));

    let target = rig.block(rig.setup.local, bytes, 3);
    rig.read(&target, remote, &pieces).unwrap();
    let in_place: Vec<_> = pieces.iter().map(|it| Piece { remote: it.local, ..*it }).collect();
    assert_same(&target.contents(), &written(value(3, bytes), &value(1, bytes), &in_place));
}

pub fn pieces_of_any_alignment_land_and_touch_nothing_else(setup: Setup) {
    let mut rig = Rig::new(setup);
    for (seed, count, longest) in [(1, 1, 1), (2, 300, 70), (3, 400, 5000), (4, 9, 300_000)] {
        let mut random = fastrand::Rng::with_seed(seed);
        let lengths: Vec<_> = (0..count).map(|_| random.u64(1..=longest)).collect();
        round_trip(&mut rig, scatter(&lengths, 37, seed));
    }
}

pub fn shuffled_pages_and_large_pieces_land(setup: Setup) {
    let mut rig = Rig::new(setup);
    round_trip(&mut rig, scatter(&[4096; 2500], 0, 1));
    round_trip(&mut rig, scatter(&[16; 70_000], 3, 2));
    round_trip(&mut rig, scatter(&[(9 << 20) + 5, 100], 11, 3));
}

pub fn empty_batches_and_pieces_succeed(setup: Setup) {
    let mut rig = Rig::new(setup);
    let (local, remote) = rig.pair(100);
    let nothing = Piece { local: 100, remote: 100, length: 0 };
    let some = Piece { local: 0, remote: 90, length: 10 };
    for pieces in [&[][..], &[nothing], &[nothing, some, nothing]] {
        rig.write(&local, remote, pieces).unwrap();
        rig.read(&local, remote, pieces).unwrap();
    }
    assert_same(&rig.far.contents(remote), &written(value(2, 100), &value(1, 100), &[some]));
}

pub fn a_write_outside_the_region_fails_whole_and_the_next_works(setup: Setup) {
    let mut rig = Rig::new(setup);
    let (local, remote) = rig.pair(5000);
    for offset in [4901, 5000, 1 << 40, u64::MAX - 50] {
        let pieces = [whole(100)[0], Piece { local: 0, remote: offset, length: 100 }];
        let error = rig.write(&local, remote, &pieces).unwrap_err();
        assert_eq!((error.kind(), error.may_still_land()), (ErrorKind::Invalid, false), "{error}");
    }
    assert_same(&rig.far.contents(remote), &value(2, 5000));
    rig.write(&local, remote, &whole(5000)).unwrap();
    assert_same(&rig.far.contents(remote), &value(1, 5000));
}

pub fn concurrent_callers_share_a_peer(setup: Setup) {
    const SHARE: u64 = 1 << 20;
    let mut rig = Rig::new(setup);
    let remote = rig.far.allocate(setup.remote, 6 * SHARE, 0);
    std::thread::scope(|scope| {
        for caller in 0..6 {
            let rig = &rig;
            scope.spawn(move || {
                for length in [4096, SHARE, 200_000] {
                    let [source, target] =
                        [caller + length, 0].map(|it| rig.block(setup.local, length, it));
                    let pieces = [Piece { local: 0, remote: caller * SHARE, length }];
                    rig.write(&source, remote, &pieces).unwrap();
                    rig.read(&target, remote, &pieces).unwrap();
                    assert_same(&target.contents(), &source.contents());
                }
            });
        }
    });
}

pub fn an_engine_can_be_its_own_peer(setup: Setup) {
    let rig = Rig::new(setup);
    let (source, target) =
        (rig.block(setup.local, 300_000, 1), rig.block(setup.remote, 300_000, 2));
    let itself = rig.engine.peer(&rig.engine.address().unwrap(), None);
    assert_eq!(itself.warm(target.region.id(), soon()).unwrap(), setup.transport);
    let pieces = whole(300_000);
    itself
        .transfer_region(&source.region, &Batch::write(target.region.id(), &pieces, soon()))
        .unwrap();
    assert_same(&target.contents(), &value(1, 300_000));
}

pub fn raw_addresses_reach_several_regions(setup: Setup) {
    let mut rig = Rig::new(setup);
    let (local, first) = rig.pair(9000);
    let second = rig.far.allocate(setup.remote, 9000, 2);
    let listed = rig.peer.regions(soon()).unwrap();
    assert!(
        listed.iter().any(|it| (it.id, it.address, it.length) == (second.id, second.address, 9000))
    );

    let (pieces, _) = scatter(&[700; 10], 100, 1);
    let at = |base| move |piece: &Piece| Piece { remote: base + piece.remote, ..*piece };
    let both =
        pieces.iter().flat_map(|piece| [at(first.address)(piece), at(second.address)(piece)]);
    rig.run(&local, &Batch::write_at(&both.collect::<Vec<_>>(), soon())).unwrap();
    for remote in [first, second] {
        assert_same(&rig.far.contents(remote), &written(value(2, 9000), &value(1, 9000), &pieces));
    }
    let beyond = [Piece { local: 0, remote: first.address + 8999, length: 2 }];
    let error = rig.run(&local, &Batch::read_at(&beyond, soon())).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
}

/// [`round_trip`] in one shuffled batch to a region of each kind, with the same pieces in each.
/// Returns the regions and the batch's pieces.
pub fn round_trip_to_many(
    rig: &mut Rig,
    kinds: &[Kind],
    (within, bytes): (Vec<Piece>, u64),
) -> (Vec<Remote>, Vec<Piece>) {
    let remotes: Vec<_> = kinds.iter().map(|kind| rig.far.allocate(*kind, bytes, 2)).collect();
    let shifted = |index: u64, base: u64| {
        let shift = move |it: &Piece| Piece {
            local: index * bytes + it.local,
            remote: base + it.remote,
            ..*it
        };
        within.iter().map(shift)
    };
    let place = |(index, remote): (u64, &Remote)| shifted(index, remote.address);
    let mut pieces: Vec<_> = (0..).zip(&remotes).flat_map(place).collect();
    fastrand::Rng::with_seed(2).shuffle(&mut pieces);

    let all_bytes = kinds.len() as u64 * bytes;
    let [source, target] = [1, 3].map(|version| rig.block(rig.setup.local, all_bytes, version));
    let sent = value(1, all_bytes);
    rig.run(&source, &Batch::write_at(&pieces, soon())).unwrap();
    for (index, remote) in (0..).zip(&remotes) {
        let own: Vec<_> = shifted(index, 0).collect();
        assert_same(&rig.far.contents(*remote), &written(value(2, bytes), &sent, &own));
    }
    rig.run(&target, &Batch::read_at(&pieces, soon())).unwrap();
    let in_place: Vec<_> = pieces.iter().map(|it| Piece { remote: it.local, ..*it }).collect();
    assert_same(&target.contents(), &written(value(3, all_bytes), &sent, &in_place));
    (remotes, pieces)
}

pub fn one_batch_reaches_many_regions_and_fails_if_one_is_gone(setup: Setup) {
    const REGIONS: usize = 40;
    let mut rig = Rig::new(setup);
    let (remotes, pieces) =
        round_trip_to_many(&mut rig, &[setup.remote; REGIONS], scatter(&[1500; 25], 100, 1));
    let local = rig.block(setup.local, REGIONS as u64 * remotes[0].length, 1);
    rig.far.ask::<()>(Order::Unregister(remotes[17].id));
    for batch in [Batch::read_at, Batch::write_at] {
        let error = rig.run(&local, &batch(&pieces, soon())).unwrap_err();
        assert_eq!((error.kind(), error.may_still_land()), (ErrorKind::Invalid, false), "{error}");
    }
}

/// The metadata is private host memory, which takes another transport than most payloads.
pub fn a_notice_follows_its_bytes(setup: Setup) {
    const BYTES: u64 = 2 << 20;
    let mut rig = Rig::allowing(setup, &format!("{},tcp", setup.transport));
    let kinds = [(setup.local, setup.remote, BYTES), (crate::Heap, crate::Heap, 64)];
    let remotes = kinds.map(|(_, kind, bytes)| rig.far.allocate(kind, bytes, 0));
    for version in 1..=4 {
        let (mut submission, mut owners) = (Submission::default(), Vec::new());
        for ((kind, _, bytes), remote) in kinds.into_iter().zip(remotes) {
            let (block, pieces) = (rig.block(kind, bytes, version), whole(bytes));
            let batch = Batch::write(remote.id, &pieces, soon());
            submission = submission.with_region(&Arc::new(block.region), &batch).unwrap();
            owners.push(block.owner);
        }
        let pending =
            rig.peer.submit(submission.with_notice(&[version as u8], soon()).unwrap()).unwrap();
        let (from, body, seen): (Incarnation, Vec<u8>, Vec<ByteBuf>) =
            rig.far.ask(Order::AwaitNotice(remotes.map(|remote| remote.id).into()));
        pending.wait().unwrap();
        assert!(pending.poll().is_some());
        assert_eq!((from, body), (rig.engine.incarnation(), vec![version as u8]));
        assert_same(&seen[0], &value(version, BYTES));
        assert_same(&seen[1], &value(version, 64));
    }
}

pub fn a_read_that_timed_out_leaves_the_buffer_alone(setup: Setup) {
    const BYTES: u64 = 4 << 20;
    let mut rig = Rig::new(setup);
    let ((local, remote), pieces) = (rig.pair(BYTES), whole(BYTES));
    let (probe, mut timeouts) = (rig.block(setup.local, BYTES, 0), 0);
    for (micros, paused) in [(0, false), (100, false), (1000, false), (30_000, true)] {
        rig.read(&probe, remote, &pieces).unwrap();
        if paused {
            rig.far.pause();
        }
        let deadline = Instant::now() + Duration::from_micros(micros);
        // One-sided transports need nothing of a paused peer, and fast ones may be in time.
        if let Err(error) = rig.run(&local, &Batch::read(remote.id, &pieces, deadline)) {
            assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
            timeouts += 1;
        }
        local.fill(7);
        rig.far.resume();
        rig.read(&probe, remote, &pieces).unwrap();
        assert_same(&local.contents(), &value(7, BYTES));
    }
    assert!(timeouts > 0);
}

pub fn a_cancelled_write_never_sends_later_contents(setup: Setup) {
    const BYTES: u64 = 4 << 20;
    let mut rig = Rig::new(setup);
    let ((local, remote), pieces) = (rig.pair(BYTES), whole(BYTES));
    rig.write(&local, remote, &pieces).unwrap();
    rig.far.pause();
    let cancel = Cancel::default();
    let mut batch = Batch::write(remote.id, &pieces, soon());
    batch.cancel = Some(&cancel);
    std::thread::scope(|scope| {
        let writer = scope
            .spawn(|| std::iter::repeat_with(|| rig.run(&local, &batch)).find_map(Result::err));
        std::thread::sleep(Duration::from_millis(50));
        cancel.cancel();
        assert_eq!(writer.join().unwrap().unwrap().kind(), ErrorKind::Cancelled);
    });
    local.fill(7);
    rig.far.resume();
    rig.read(&rig.block(setup.local, BYTES, 0), remote, &pieces).unwrap();
    assert_same(&rig.far.contents(remote), &value(1, BYTES));
}
