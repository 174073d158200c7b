//! Socket options and dialling, for connections in both directions.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use kvmesh_protocol::wire::handshake::{Callee, Greeted, Greeter, HandshakeError, Role};
use kvmesh_protocol::wire::stream::Stream;
use kvmesh_protocol::wire::{Address, Incarnation, codec, resolver};
use kvmesh_protocol::{Call, Reply, Request, Response};
use rustix::net::sockopt;
use tokio::net::TcpStream;

use super::framing::{Budget, Inbound, write_one};

pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// Just under the 2 s that most callers allow for a dial, so that their error names the resolver.
const RESOLVE_WITHIN: Duration = Duration::from_millis(1900);
/// TCP keepalive probes are this far apart, so that a connection to a vanished host ends.
const KEEPALIVE: Duration = Duration::from_secs(10);

/// Connects and shakes hands. The caller bounds the time.
pub(super) async fn dial(
    address: &Address,
    greeter: &Greeter,
) -> Result<(Stream<TcpStream>, Greeted), HandshakeError> {
    let attempt = || async {
        let socket = resolver::connect(address, RESOLVE_WITHIN).await?;
        set_options(&socket)?;
        greeter.connect(socket, Callee::at(address)).await
    };
    match attempt().await {
        Err(HandshakeError::Redial) => attempt().await,
        outcome => outcome,
    }
}

/// Asks another master as a client would, over a connection of its own.
pub(super) async fn call(
    address: &Address,
    greeter: &Greeter,
    request: Request,
) -> Option<Response> {
    let exchange = async {
        let greeter =
            Greeter { role: Role::Client, incarnation: Incarnation::mint(), ..greeter.clone() };
        let (mut stream, greeted) = dial(address, &greeter).await.ok()?;
        let call = Call { id: 0, request: Arc::new(request) };
        write_one(&mut stream, greeted.version, &call).await.ok()?;
        let mut frames = Default::default();
        Inbound::new(stream, &Budget::default()).receive(&mut frames).await.ok()?;
        codec::decode(frames.front()?).ok().map(|reply: Reply| reply.response)
    };
    tokio::time::timeout(CALL_TIMEOUT, exchange).await.ok()?
}

pub(super) fn set_options(stream: &TcpStream) -> io::Result<()> {
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(stream, KEEPALIVE)?;
    stream.set_nodelay(true)
}
