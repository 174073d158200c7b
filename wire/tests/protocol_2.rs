//! The bytes of what protocol 2 adds to connections, which never change.

use kvmesh_wire::relay::{Relay, Relayed};
use kvmesh_wire::{Incarnation, codec};

#[test]
fn a_relay_is_asked_and_answers_in_these_bytes() {
    let probe = Relay::Probe("a:1".parse().unwrap(), Incarnation::from_bits(5));
    for (request, bytes) in
        [(Relay::ToLeader, "00"), (probe, "0103613a311000000000000000000000000000000005")]
    {
        assert_eq!(hex::encode(codec::encode(&request)), bytes);
    }
    for (answer, bytes) in [(Relayed::Ok(()), "00"), (Err("no".to_owned()), "01026e6f")] {
        assert_eq!(hex::encode(codec::encode(&answer)), bytes);
    }
}
