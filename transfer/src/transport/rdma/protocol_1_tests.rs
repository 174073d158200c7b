//! This transport's messages against the bytes of the first release.

use kvmesh_fixtures::Fixtures;

use super::chain::Keys;
use super::message::{Accepted, KeysIfReady, RdmaRequest};
use super::topology::{Distance, Network};

#[test]
fn messages_keep_the_bytes_of_protocol_1() {
    Fixtures::read("protocol-1/rdma.txt")
        .check::<Network>("Network")
        .check::<RdmaRequest>("RdmaRequest")
        .check::<Accepted>("Accepted")
        .check::<Keys>("Keys")
        .check::<Distance>("Distance")
        .check::<KeysIfReady>("KeysIfReady")
        .finish();
}
