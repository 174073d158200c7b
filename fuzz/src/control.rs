//! Frames of calls and replies, in protocols 1 and 2. A leader's core decides each call, and a
//! follower must reach the same catalog from its log. No socket is opened.

use std::fmt::Debug;
use std::time::Duration;

use bytes::BytesMut;
use kvmesh_fixtures::Fixtures;
use kvmesh_master::Settings;
use kvmesh_master::state::{Now, State};
use kvmesh_protocol::{Call, Reply, Request, Response};
use kvmesh_wire::frame::Splitter;
use kvmesh_wire::{ClusterId, Epoch, codec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::target::{Target, framed, replaced};

pub const TARGET: Target = Target { run, seeds };

/// The one in the fixtures.
const CLUSTER: ClusterId = ClusterId::from_bits(0x00112233_4455_6677_8899_aabbccddeeff);
const TERM: u64 = 301;

/// The time of a step. A dozen of them outlast a writer's timeout.
fn now(step: u64) -> Now {
    let monotonic = Duration::from_millis(450 * step);
    Now { monotonic, unix: Duration::from_secs(1 << 30) + monotonic }
}

fn lead(state: &mut State) {
    state.take_over(TERM, CLUSTER, 0, now(0));
}

/// Decodes a message, which must then survive being encoded again.
fn decode<T: Serialize + DeserializeOwned + PartialEq + Debug>(body: &[u8]) -> Option<T> {
    let message = codec::decode(body).ok()?;
    assert_eq!(codec::decode::<T>(&codec::encode_for(2, &message)).unwrap(), message);
    codec::decode::<T>(&codec::encode_for(1, &message)).unwrap();
    Some(message)
}

fn run(input: &[u8]) {
    let [mut leader, mut follower] = [(); 2].map(|()| State::new(Settings::default()));
    lead(&mut leader);
    let (mut stream, mut step) = (BytesMut::from(input), 0);
    while let Ok(Some(body)) = Splitter.decode(&mut stream) {
        decode::<Reply>(&body);
        if let Some(call) = decode::<Call>(&body) {
            step += 1;
            leader.handle(step, &call.request, now(step));
            leader.tick(now(step));
        }
    }
    while let Some(entry) = leader.take_entry() {
        follower.apply(&entry).unwrap();
    }
    leader.check_invariants().unwrap();
    assert_eq!(leader.digest(), follower.digest());
}

/// The epoch that a new leader opens first.
fn first_epoch() -> Epoch {
    let mut leader = State::new(Settings::default());
    lead(&mut leader);
    leader.handle(0, &Request::OpenEpoch, now(0));
    match leader.take_answers().remove(0).response {
        Response::Epoch(epoch) => epoch,
        other => panic!("{other:?}"),
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let fixtures = Fixtures::read("protocol-1/control.txt");
    let with_id = |body: &[u8]| [&[1], body].concat();
    // The fixtures' writes go under an epoch that is open, and ask for one replica.
    let Ok(Response::Epoch(recorded)) = codec::decode(fixtures.all("Response").nth(3).unwrap())
    else {
        panic!("the fourth response is an epoch");
    };
    let epochs = [recorded, first_epoch()].map(|epoch| codec::encode(&epoch));
    let live = |body| replaced(&replaced(body, &epochs[0], &epochs[1]), b"ns\xfc", b"ns\x01");
    let calls: Vec<_> = fixtures.all("Request").map(|body| with_id(&live(body))).collect();
    let replies = fixtures.all("Response").map(with_id);

    // A store joins, and a writer opens an epoch, reserves and commits.
    let opening = framed([19, 1, 4, 5].map(|variant| &calls[variant]));
    let mut seeds = Vec::new();
    for body in calls.iter().cloned().chain(replies) {
        // Protocol 2's trailer, with the first tag set to 2.
        let with_trailer = [&body[..], &[0xff, 1, 0, 1, 2]].concat();
        seeds.extend([[opening.clone(), framed([body])].concat(), framed([with_trailer])]);
    }
    seeds
}
