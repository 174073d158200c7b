//! Connecting to another engine, and shaking hands with it.

use std::time::Duration;

use kvmesh_wire::handshake::{HandshakeError, Role};
use kvmesh_wire::{Address, Incarnation};

use super::LocalEngine;
use crate::sys::peer_watch::PeerWatch;
use crate::sys::socket::FramedSocket;
use crate::types::Deadline;
use crate::{Error, ErrorKind, Result};

/// A flooded listener drops handshakes that are slow, honest ones too. So a connection that ends in
/// mid-handshake is made again, after each of these pauses. They are short, because a proxy in front
/// of a dead peer hangs up in the same way.
const REDIAL_PAUSES: [Duration; 3] =
    [Duration::ZERO, Duration::from_millis(10), Duration::from_millis(20)];

/// Connects over TCP, and returns who answered.
pub(super) fn dial(
    local: &LocalEngine,
    address: &Address,
    expected: Option<Incarnation>,
    deadline: &Deadline,
) -> Result<(FramedSocket, Incarnation)> {
    let mut pauses = REDIAL_PAUSES.iter();
    loop {
        let mut socket = FramedSocket::dial(address, deadline)?;
        if let Some(incarnation) = greet(local, &mut socket, expected, &mut pauses, deadline)? {
            return Ok((socket, incarnation));
        }
    }
}

/// Connects over a Unix socket, if `incarnation` runs on this host.
pub(super) fn dial_host(
    local: &LocalEngine,
    incarnation: Incarnation,
    deadline: &Deadline,
) -> Result<Option<(FramedSocket, PeerWatch)>> {
    let mut pauses = REDIAL_PAUSES.iter();
    while let Some(mut socket) = FramedSocket::dial_host(incarnation, deadline)? {
        let watch = socket.watch();
        if greet(local, &mut socket, Some(incarnation), &mut pauses, deadline)?.is_some() {
            return Ok(Some((socket, watch)));
        }
    }
    Ok(None)
}

/// Returns `None`, after the next of `pauses`, if the peer hung up and is to be dialled again.
fn greet(
    local: &LocalEngine,
    socket: &mut FramedSocket,
    expected: Option<Incarnation>,
    pauses: &mut std::slice::Iter<Duration>,
    deadline: &Deadline,
) -> Result<Option<Incarnation>> {
    let greeted = match local.greeter.call(&mut socket.with_deadline(deadline)) {
        Err(HandshakeError::Io(error)) => {
            let error = Error::from(error);
            let pause = pauses.next().filter(|_| error.kind() == ErrorKind::Unreachable);
            std::thread::sleep(*pause.ok_or(error)?);
            return Ok(None);
        }
        greeted => greeted?,
    };
    if greeted.role != Role::Engine {
        let text = "a master listens there, not a transfer engine; check the port";
        return Err(Error::new(ErrorKind::Unreachable, text));
    }
    if expected.is_some_and(|expected| expected != greeted.incarnation) {
        let text = "another process listens there now, and the memory asked for is gone";
        return Err(Error::new(ErrorKind::Stale, text));
    }
    Ok(Some(greeted.incarnation))
}
