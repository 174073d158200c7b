//! How masters open a connection, against the bytes of the first release.

use kvmesh_fixtures::Fixtures;

use super::introduction::{Introduction, Opening, Purpose};

#[test]
fn messages_keep_the_bytes_of_protocol_1() {
    Fixtures::read("protocol-1/master-connections.txt")
        .check::<Opening>("Opening")
        .check::<Introduction>("Introduction")
        .check::<Purpose>("Purpose")
        .finish();
}
