//! These transports' messages against the bytes of the first release.

use kvmesh_fixtures::Fixtures;

use super::message::{GpuRequest, Layout};

#[test]
fn messages_keep_the_bytes_of_protocol_1() {
    Fixtures::read("protocol-1/nvlink.txt")
        .check::<GpuRequest>("GpuRequest")
        .check::<Layout>("Layout")
        .finish();
}
