//! Socket options and dialling, for connections in both directions.

use std::io;
use std::time::Duration;

use kvmesh_protocol::wire::Address;
use kvmesh_protocol::wire::handshake::{Greeted, Greeter, HandshakeError};
use rustix::net::sockopt;
use tokio::net::TcpStream;

pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// TCP keepalive probes are this far apart, so that a connection to a vanished host ends.
const KEEPALIVE: Duration = Duration::from_secs(10);

/// Connects and shakes hands. The caller bounds the time.
pub(super) async fn dial(
    address: &Address,
    greeter: &Greeter,
) -> Result<(TcpStream, Greeted), HandshakeError> {
    let mut stream = TcpStream::connect((address.host(), address.port())).await?;
    set_options(&stream)?;
    let greeted = greeter.call_async(&mut stream).await?;
    Ok((stream, greeted))
}

pub(super) fn set_options(stream: &TcpStream) -> io::Result<()> {
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(stream, KEEPALIVE)?;
    stream.set_nodelay(true)
}
