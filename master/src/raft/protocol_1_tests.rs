//! Messages between masters against the bytes of the first release.

use kvmesh_fixtures::Fixtures;
use kvmesh_protocol::wire::codec;
use raft::eraftpb::MessageType;

use super::group::Change;
use super::log::Label;
use super::{PeerMessage, SnapshotMeta};
use crate::leader::Use;

#[test]
fn messages_keep_the_bytes_of_protocol_1() {
    Fixtures::read("protocol-1/raft.txt")
        .check::<PeerMessage>("PeerMessage")
        .check::<Use>("Use")
        .check::<SnapshotMeta>("Point")
        .check::<Label>("Label")
        .check::<Change>("Change")
        .finish();
}

#[test]
fn raft_messages_keep_their_numbers() {
    use MessageType::*;
    let kinds = [
        MsgAppend,
        MsgAppendResponse,
        MsgHeartbeat,
        MsgHeartbeatResponse,
        MsgRequestPreVote,
        MsgRequestPreVoteResponse,
        MsgRequestVote,
        MsgRequestVoteResponse,
        MsgTimeoutNow,
    ];
    let mut bytes = Fixtures::read("protocol-1/raft.txt").bytes("PeerMessage").to_vec();
    for (number, kind) in (0..).zip(kinds) {
        bytes[1] = number;
        let Ok(PeerMessage::Raft(message)) = codec::decode(&bytes) else { panic!("{kind:?}") };
        assert_eq!(message.into_raft(1, 2).unwrap().msg_type, kind);
    }
}
