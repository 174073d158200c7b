//! Asking one address repeatedly whether the leader is there.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::{Stream, stream};
use kvmesh_protocol::{Call, Reply, Request, Response, View};
use kvmesh_wire::frame::{self, Splitter};
use kvmesh_wire::handshake::{Greeter, HandshakeError, Role};
use kvmesh_wire::{Address, codec};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::calls::PING_ID;

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);

/// An election takes a fraction of a second, so the first attempts come quickly, and later ones
/// back off.
const QUICK_ATTEMPTS: u32 = 60;
const QUICK_PAUSE: Duration = Duration::from_millis(20);
const SLOW_PAUSE: Duration = Duration::from_millis(150);

/// A connection to a master, after the handshake.
pub(crate) struct Dialled {
    pub stream: TcpStream,
    /// The protocol version that was agreed.
    pub version: u16,
}

/// What one attempt found at an address.
pub(crate) enum ProbeResult {
    Leader(View, Dialled),
    Follower(View),
    Unreachable(String),
    Denied(String),
}

/// An endless series of attempts at `address`, at least `least_pause` apart.
pub(crate) fn probe(
    address: Address,
    greeter: Greeter,
    least_pause: Duration,
) -> impl Stream<Item = (Address, ProbeResult)> {
    stream::unfold((None, 0u32), move |(open, attempts)| {
        let (address, greeter) = (address.clone(), greeter.clone());
        async move {
            if attempts > 0 {
                let pause = if attempts < QUICK_ATTEMPTS { QUICK_PAUSE } else { SLOW_PAUSE };
                sleep(pause.max(least_pause)).await;
            }
            let asked = timeout(ATTEMPT_TIMEOUT, ask(&address, &greeter, open)).await;
            let (result, open) = match asked {
                Ok(Ok((view, dialled))) if view.serving => {
                    (ProbeResult::Leader(view, dialled), None)
                }
                Ok(Ok((view, dialled))) => (ProbeResult::Follower(view), Some(dialled)),
                Ok(Err(result)) => (result, None),
                Err(_) => (ProbeResult::Unreachable("no answer".to_owned()), None),
            };
            Some(((address, result), (open, attempts.saturating_add(1))))
        }
    })
}

async fn ask(
    address: &Address,
    greeter: &Greeter,
    open: Option<Dialled>,
) -> Result<(View, Dialled), ProbeResult> {
    let mut dialled = match open {
        Some(dialled) => dialled,
        None => dial(address, greeter).await?,
    };
    let (call, mut bytes) = (Call { id: PING_ID, request: Arc::new(Request::View) }, Vec::new());
    frame::append_for(dialled.version, &call, &mut bytes)?;
    dialled.stream.write_all(&bytes).await?;
    // A master sends nothing unasked, so no bytes follow this reply.
    let mut received = BytesMut::with_capacity(1024);
    let reply = loop {
        if let Some(reply) = Splitter.decode(&mut received)? {
            break reply;
        }
        if dialled.stream.read_buf(&mut received).await? == 0 {
            return Err(io::Error::other("it hung up").into());
        }
    };
    match codec::decode(&reply).map_err(io::Error::from)? {
        Reply { response: Response::View(view), .. } => Ok((view, dialled)),
        _ => Err(io::Error::other("it did not say who leads").into()),
    }
}

async fn dial(address: &Address, greeter: &Greeter) -> Result<Dialled, ProbeResult> {
    let mut stream = TcpStream::connect((address.host(), address.port())).await?;
    stream.set_nodelay(true)?;
    // TCP can connect a socket to itself when a closed local port is dialled over and over.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
    }
    match greeter.call_async(&mut stream).await {
        Ok(greeted) if greeted.role == Role::Master => {
            Ok(Dialled { stream, version: greeted.version })
        }
        Ok(_) => Err(ProbeResult::Denied("that is a store; give a master's address".to_owned())),
        Err(HandshakeError::Io(error)) => Err(error.into()),
        Err(error) => Err(ProbeResult::Denied(error.to_string())),
    }
}

impl From<io::Error> for ProbeResult {
    fn from(error: io::Error) -> Self {
        Self::Unreachable(error.to_string())
    }
}
