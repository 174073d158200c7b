//! Connecting to another engine, and shaking hands with it.

use std::time::{Duration, Instant};

use kvmesh_wire::handshake::{Callee, Greeted, HandshakeError, Role};
use kvmesh_wire::{Address, Incarnation};

use super::LocalEngine;
use crate::sys::peer_watch::PeerWatch;
use crate::sys::socket::FramedSocket;
use crate::types::{Deadline, POLL_INTERVAL};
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
) -> Result<(FramedSocket, Greeted)> {
    let (mut redials, callee) =
        (Redials::new(), Callee { address: Some(address), incarnation: expected });
    loop {
        let mut socket = FramedSocket::dial(address, deadline)?;
        if let Some(greeted) = greet(local, &mut socket, callee, &mut redials, deadline)? {
            return Ok((socket, greeted));
        }
    }
}

/// Connects over a Unix socket, if `incarnation` runs on this host.
pub(super) fn dial_host(
    local: &LocalEngine,
    incarnation: Incarnation,
    deadline: &Deadline,
) -> Result<Option<(FramedSocket, PeerWatch)>> {
    let (mut redials, callee) =
        (Redials::new(), Callee { address: None, incarnation: Some(incarnation) });
    while let Some(mut socket) = FramedSocket::dial_host(incarnation, deadline)? {
        let watch = socket.watch();
        if greet(local, &mut socket, callee, &mut redials, deadline)?.is_some() {
            return Ok(Some((socket, watch)));
        }
    }
    Ok(None)
}

/// Returns `None`, after a pause, if the peer is to be dialled again.
fn greet(
    local: &LocalEngine,
    socket: &mut FramedSocket,
    callee: Callee,
    redials: &mut Redials,
    deadline: &Deadline,
) -> Result<Option<Greeted>> {
    let outcome = local.greeter.connect_blocking(&mut socket.with_deadline(deadline), callee);
    let (tls, greeted) = match outcome {
        Ok(outcome) => outcome,
        Err(error) => return redials.pause_after(error, deadline).map(|()| None),
    };
    if greeted.role != Role::Engine {
        let text = "a master listens there, not a transfer engine; check the port";
        return Err(Error::new(ErrorKind::Unreachable, text));
    }
    socket.tls = tls;
    Ok(Some(greeted))
}

struct Redials {
    pauses: std::slice::Iter<'static, Duration>,
    began: Instant,
}

impl Redials {
    fn new() -> Self {
        Self { pauses: REDIAL_PAUSES.iter(), began: Instant::now() }
    }

    /// Pauses if another attempt may fare better, and otherwise returns the error.
    fn pause_after(&mut self, error: HandshakeError, deadline: &Deadline) -> Result<()> {
        let elapsed = self.began.elapsed();
        let pause = if error.may_pass() {
            let is_worthwhile = elapsed < HandshakeError::MAY_PASS_FOR && deadline.check().is_ok();
            is_worthwhile.then(|| elapsed.max(POLL_INTERVAL)).ok_or(error)?
        } else {
            let has_hung_up = matches!(error, HandshakeError::Io(_) | HandshakeError::Redial);
            let error = Error::from(error);
            let is_passing = has_hung_up && error.kind() == ErrorKind::Unreachable;
            *self.pauses.next().filter(|_| is_passing).ok_or(error)?
        };
        std::thread::sleep(pause);
        Ok(())
    }
}
