//! Asking one address, again and again, whether the leader is there.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use kvmesh_wire::frame::{self, Splitter};
use kvmesh_wire::handshake::{Greeter, HandshakeError, Role};
use kvmesh_wire::{Address, codec};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::{sleep, timeout};
use tokio_util::codec::FramedRead;

use super::Reign;
use crate::{Call, Reply, Request, Response, View};

/// The call id of every [`Request::View`] that a link sends for itself.
pub(super) const VIEW_CALL: u64 = 0;

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);
const READ_BUFFER_BYTES: usize = 64 << 10;

/// An election takes a fraction of a second, so ask often at first. After that, spare the masters.
const EAGER_ATTEMPTS: u32 = 60;
const EAGER_PAUSE: Duration = Duration::from_millis(20);
const PATIENT_PAUSE: Duration = Duration::from_millis(150);

/// An authenticated connection to a master.
pub(super) struct Connection {
    pub replies: FramedRead<OwnedReadHalf, Splitter>,
    pub calls: OwnedWriteHalf,
}

/// What one attempt found at an address.
pub(super) enum Sighting {
    Leader(View, Connection),
    Follower(View),
    Unreachable(String),
    Denied(String),
}

/// An endless series of attempts at `address`, at least `least_pause` apart.
pub(super) fn sightings(
    address: Address,
    greeter: Greeter,
    least_pause: Duration,
) -> impl Stream<Item = Sighting> {
    stream::unfold((None, 0u32), move |(open, attempts)| {
        let (address, greeter) = (address.clone(), greeter.clone());
        async move {
            if attempts > 0 {
                let pause = if attempts < EAGER_ATTEMPTS { EAGER_PAUSE } else { PATIENT_PAUSE };
                sleep(pause.max(least_pause)).await;
            }
            let asked = timeout(ATTEMPT_TIMEOUT, ask(&address, &greeter, open)).await;
            let (sighting, open) = match asked {
                Ok(Ok((view, connection))) if view.serving => {
                    (Sighting::Leader(view, connection), None)
                }
                Ok(Ok((view, connection))) => (Sighting::Follower(view), Some(connection)),
                Ok(Err(sighting)) => (sighting, None),
                Err(_) => (Sighting::Unreachable("no answer".to_owned()), None),
            };
            Some((sighting, (open, attempts.saturating_add(1))))
        }
    })
}

/// A non-blocking connection to `address`, if that serves under `reign`.
pub(super) async fn open_line(
    address: Address,
    greeter: Greeter,
    reign: Reign,
) -> Option<std::net::TcpStream> {
    let greeter = Greeter { role: Role::Line, ..greeter };
    let (view, Connection { replies, calls }) =
        timeout(ATTEMPT_TIMEOUT, ask(&address, &greeter, None)).await.ok()?.ok()?;
    let socket = replies.into_inner().reunite(calls).ok()?.into_std().ok();
    socket.filter(|_| view.serving && Reign::of(&view) == Some(reign))
}

async fn ask(
    address: &Address,
    greeter: &Greeter,
    open: Option<Connection>,
) -> Result<(View, Connection), Sighting> {
    let mut connection = match open {
        Some(connection) => connection,
        None => connect(address, greeter).await?,
    };
    let mut call = Vec::new();
    frame::append(&Call { id: VIEW_CALL, request: Arc::new(Request::View) }, &mut call)?;
    connection.calls.write_all(&call).await?;
    let reply = connection.replies.next().await.ok_or(io::Error::other("it hung up"))??;
    match codec::decode(&reply).map_err(io::Error::from)? {
        Reply { response: Response::View(view), .. } => Ok((view, connection)),
        _ => Err(io::Error::other("it did not say who leads").into()),
    }
}

async fn connect(address: &Address, greeter: &Greeter) -> Result<Connection, Sighting> {
    let mut socket = TcpStream::connect((address.host(), address.port())).await?;
    socket.set_nodelay(true)?;
    // Dialling a closed local port over and over ends, now and then, in a connection to ourselves.
    if socket.local_addr()? == socket.peer_addr()? {
        return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
    }
    match greeter.call_async(&mut socket).await {
        Ok(greeted) if greeted.role == Role::Master => {
            let (replies, calls) = socket.into_split();
            let replies = FramedRead::with_capacity(replies, Splitter, READ_BUFFER_BYTES);
            Ok(Connection { replies, calls })
        }
        Ok(_) => Err(Sighting::Denied("that is a store; give a master's address".to_owned())),
        Err(HandshakeError::Io(error)) => Err(error.into()),
        Err(error) => Err(Sighting::Denied(error.to_string())),
    }
}

impl From<io::Error> for Sighting {
    fn from(error: io::Error) -> Self {
        Self::Unreachable(error.to_string())
    }
}
