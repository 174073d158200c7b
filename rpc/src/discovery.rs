//! Asking one address whether the leader is there, or a follower to relay to it.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use futures_util::stream;
use kvmesh_protocol::{Call, Reply, Request, Response, View};
use kvmesh_wire::frame::{self, Splitter};
use kvmesh_wire::handshake::{Callee, Greeter, HandshakeError, Role};
use kvmesh_wire::relay::{RELAY_VERSION, Relay, Relayed};
use kvmesh_wire::stream::Stream;
use kvmesh_wire::{Address, codec, resolver};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::calls::PING_ID;

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);
/// Short, so that a call's error can name the resolver. The lookup goes on for the next attempt.
const RESOLVE_WITHIN: Duration = Duration::from_millis(400);

/// An election takes a fraction of a second, so the first attempts come quickly, and later ones
/// back off.
const QUICK_ATTEMPTS: u32 = 60;
const QUICK_PAUSE: Duration = Duration::from_millis(20);
const SLOW_PAUSE: Duration = Duration::from_millis(150);
const SLOWEST_PAUSE: Duration = Duration::from_secs(1);

/// A connection to a master, after the handshake.
pub(crate) struct Dialled {
    pub stream: Stream<TcpStream>,
    /// The protocol version that was agreed.
    pub version: u16,
}

/// What one attempt found at an address.
pub(crate) enum ProbeResult {
    Leader(View, Box<Dialled>),
    /// With whether it can relay.
    Follower(View, bool),
    Unreachable(String),
    Denied(String),
    /// The master does not have our credential, which it may yet hear of.
    UnknownCredential(String),
}

/// The pause before the next attempt. It grows with the outage, so that it adds little to it, and is
/// jittered, so that thousands of callers do not all return at once.
fn pause(attempts: u32, searched_for: Duration) -> Duration {
    if attempts < QUICK_ATTEMPTS {
        return QUICK_PAUSE;
    }
    (searched_for / 10).clamp(SLOW_PAUSE, SLOWEST_PAUSE).mul_f32(0.5 + fastrand::f32() / 2.0)
}

/// An endless series of attempts at `address`, at least `least_pause` apart.
pub(crate) fn probe(
    address: Address,
    greeter: Greeter,
    least_pause: Duration,
) -> impl stream::Stream<Item = (Address, ProbeResult)> {
    let began = Instant::now();
    stream::unfold((None, 0u32), move |(open, attempts)| {
        let (address, greeter) = (address.clone(), greeter.clone());
        async move {
            if attempts > 0 {
                sleep(pause(attempts, began.elapsed()).max(least_pause)).await;
            }
            let asked = attempt(async {
                match open {
                    Some(dialled) => ask(dialled).await,
                    None => ask(greet(connect(&address).await?, &address, &greeter).await?).await,
                }
            });
            let (result, open) = match asked.await {
                Ok((view, dialled)) if view.serving => {
                    (ProbeResult::Leader(view, dialled.into()), None)
                }
                Ok((view, dialled)) => {
                    (ProbeResult::Follower(view, dialled.version >= RELAY_VERSION), Some(dialled))
                }
                Err(ProbeResult::UnknownCredential(why))
                    if began.elapsed() >= HandshakeError::MAY_PASS_FOR =>
                {
                    (ProbeResult::Denied(why), None)
                }
                Err(result) => (result, None),
            };
            Some(((address, result), (open, attempts.saturating_add(1))))
        }
    })
}

/// One attempt to reach `leader` through `follower`. The follower only copies bytes, so we shake
/// hands with the leader itself.
pub(crate) async fn through(
    follower: &Address,
    leader: &Address,
    greeter: &Greeter,
) -> Option<(View, Dialled)> {
    let relayed = attempt(async {
        let relay = Greeter { role: Role::Relay, ..greeter.clone() };
        let mut dialled = greet(connect(follower).await?, follower, &relay).await?;
        let answer: Relayed = exchange(&mut dialled, &Relay::ToLeader).await?;
        answer.map_err(ProbeResult::Unreachable)?;
        ask(greet(dialled.stream.socket, leader, greeter).await?).await
    });
    relayed.await.ok().filter(|(view, _)| view.serving)
}

async fn attempt<T>(work: impl Future<Output = Result<T, ProbeResult>>) -> Result<T, ProbeResult> {
    let outcome = timeout(ATTEMPT_TIMEOUT, work).await;
    outcome.unwrap_or_else(|_| Err(ProbeResult::Unreachable("no answer".to_owned())))
}

async fn ask(mut dialled: Dialled) -> Result<(View, Dialled), ProbeResult> {
    let call = Call { id: PING_ID, request: Arc::new(Request::View) };
    match exchange(&mut dialled, &call).await? {
        Reply { response: Response::View(view), .. } => Ok((view, dialled)),
        Reply { response: Response::Refused(why), .. } => Err(io::Error::other(why).into()),
        _ => Err(io::Error::other("it did not say who leads").into()),
    }
}

/// Sends one frame and receives one. A master sends nothing unasked, so no bytes follow it.
async fn exchange<T: DeserializeOwned>(
    Dialled { stream, version }: &mut Dialled,
    message: &impl Serialize,
) -> io::Result<T> {
    let (mut bytes, mut received) = (Vec::new(), BytesMut::with_capacity(1024));
    frame::append_for(*version, message, &mut bytes)?;
    stream.write_all(&bytes).await?;
    loop {
        if let Some(reply) = Splitter.decode(&mut received)? {
            return Ok(codec::decode(&reply)?);
        }
        if stream.read_buf(&mut received).await? == 0 {
            return Err(io::Error::other("it hung up"));
        }
    }
}

async fn connect(address: &Address) -> io::Result<TcpStream> {
    let stream = resolver::connect(address, RESOLVE_WITHIN).await?;
    stream.set_nodelay(true)?;
    // TCP can connect a socket to itself when a closed local port is dialled over and over.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(stream)
}

async fn greet(
    socket: TcpStream,
    address: &Address,
    greeter: &Greeter,
) -> Result<Dialled, ProbeResult> {
    match greeter.connect(socket, Callee::at(address)).await {
        Ok((stream, greeted)) if greeted.role == Role::Master => {
            Ok(Dialled { stream, version: greeted.version })
        }
        Ok(_) => Err(ProbeResult::Denied("that is a store; give a master's address".to_owned())),
        Err(HandshakeError::Io(error)) => Err(error.into()),
        Err(error @ HandshakeError::Redial) => Err(ProbeResult::Unreachable(error.to_string())),
        Err(error) if error.may_pass() => Err(ProbeResult::UnknownCredential(error.to_string())),
        Err(error) => Err(ProbeResult::Denied(error.to_string())),
    }
}

impl From<io::Error> for ProbeResult {
    fn from(error: io::Error) -> Self {
        Self::Unreachable(error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attempts_slow_down_through_a_long_outage() {
        let (mut attempts, mut elapsed, mut in_last_minute) = (1, Duration::ZERO, 0);
        while elapsed < Duration::from_secs(120) {
            let next = pause(attempts, elapsed);
            assert!(next <= SLOWEST_PAUSE && (elapsed.as_secs() > 0 || next == QUICK_PAUSE));
            (attempts, elapsed) = (attempts + 1, elapsed + next);
            in_last_minute += u32::from(elapsed.as_secs() >= 60);
        }
        assert!(in_last_minute <= 121, "{in_last_minute}");
    }
}
