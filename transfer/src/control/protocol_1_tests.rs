//! Messages between engines against the bytes of the first release.

use kvmesh_fixtures::Fixtures;
use serde_bytes::ByteBuf;

use super::message::{Opening, Request, Welcome};
use crate::fence::{Permit, Refusal};
use crate::transport::tcp::{Header, Status};
use crate::types::{Direction, Place, Sharing};
use crate::{RegionInfo, Transport};

#[test]
fn messages_keep_the_bytes_of_protocol_1() {
    Fixtures::read("protocol-1/data.txt")
        .check::<Opening>("Opening")
        .check::<Welcome>("Welcome")
        .check::<Request>("Request")
        .check::<Refusal>("Refusal")
        .check::<Result<ByteBuf, Refusal>>("Reply")
        .check::<RegionInfo>("RegionInfo")
        .check::<Place>("Place")
        .check::<Sharing>("Sharing")
        .check::<Permit>("Permit")
        .check::<Header>("Header")
        .check::<Direction>("Direction")
        .check::<Status>("Status")
        .finish();
}

#[test]
fn transports_keep_their_numbers() {
    use Transport::*;
    assert_eq!([Shm, Tcp, Rdma, Nvlink, Mnnvl].map(|transport| transport as u8), [0, 1, 2, 3, 4]);
}
