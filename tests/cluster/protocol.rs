//! A master under callers of earlier and later releases.

use std::io::Write;
use std::net::TcpStream;

use kvmesh::Trust;
use kvmesh_protocol::{Found, Keys, Purpose, Refusal, Reply, Request, Response};
use kvmesh_wire::handshake::{Greeter, Role, Versions};
use kvmesh_wire::{Added, Incarnation, frame};
use serde::Serialize;

use crate::support::*;

/// A connection, with the protocol version that was agreed.
fn connect(cluster: &Cluster, role: Role, newest: u16) -> (TcpStream, u16) {
    let mut greeter = Greeter::new(Trust::default(), role, Incarnation::mint());
    greeter.versions = Versions { oldest: 1, newest };
    let mut stream = TcpStream::connect(cluster.address()).unwrap();
    let version = greeter.call(&mut stream).unwrap().version;
    (stream, version)
}

fn call((stream, version): &mut (TcpStream, u16), request: impl Serialize) -> Response {
    let mut bytes = Vec::new();
    frame::append_for(*version, &(7u64, request), &mut bytes).unwrap();
    stream.write_all(&bytes).unwrap();
    let Reply { id, response } = frame::read(stream).unwrap();
    assert_eq!(id, 7);
    response
}

#[test]
fn a_caller_of_protocol_1_is_served_in_both_of_its_roles_and_gets_no_added_fields() {
    let cluster = Cluster::start(1, &["8MiB"]);
    for role in [Role::Client, Role::Line] {
        let mut connection = connect(&cluster, role, 1);
        let Response::Status(status) = call(&mut connection, Request::Status) else { panic!() };
        assert_eq!((status.stores.len(), status.cluster_version.0), (1, None));
    }
}

#[test]
fn a_later_releases_fields_are_skipped_and_its_requests_refused_clearly() {
    /// `Request::Locate`, with two more fields.
    #[derive(Serialize)]
    struct LaterLocate {
        variant: u32,
        namespace: &'static str,
        team: Added<String, 900>,
        keys: Keys,
        purpose: Purpose,
        hold: Option<()>,
        weights: Added<Vec<u64>, 901>,
    }

    let cluster = Cluster::start(1, &["8MiB"]);
    cluster.client().put("key", b"value").unwrap();
    let mut connection = connect(&cluster, Role::Client, 9);
    assert_eq!(connection.1, 3);

    let refused = call(&mut connection, (200u32, "a request of a later release"));
    assert!(matches!(refused, Response::Refused(Refusal::Invalid(why)) if why.contains("upgrade")));

    let locate = LaterLocate {
        variant: 7,
        namespace: "default",
        team: "search".to_owned().into(),
        keys: ["key", "other"].into_iter().collect(),
        purpose: Purpose::Exists,
        hold: None,
        weights: vec![1, 1 << 40].into(),
    };
    let Response::Located(located) = call(&mut connection, locate) else { panic!() };
    assert_eq!(located.found, [Found::Present(5), Found::Missing]);
}
