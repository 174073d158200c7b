//! Accepting connections, and finding out who is on them.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kvmesh_protocol::wire::admission::{self, Listener, PendingStream, Policy};
use kvmesh_protocol::wire::audit::{self, Actor};
use kvmesh_protocol::wire::handshake::{Greeted, HandshakeError, Role};
use kvmesh_protocol::wire::stream::Stream;
use kvmesh_protocol::{Call, Refusal, Reply, Response};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::framing::{read_one, write_one};
use super::mailbox::{CallerId, Shared};
use super::socket::{HANDSHAKE_TIMEOUT, set_options};
use super::{caller, peers, relay};

/// The most connections of clients and stores. Other masters do not count against it.
const MAX_CALLERS: usize = 16_384;
/// The most connections with [`Role::Line`]. A client that is refused one works without it.
const MAX_EXTRA_CONNECTIONS: usize = 256;
const WARNING_PAUSE: Duration = Duration::from_secs(10);

/// What the tasks of all accepted connections share.
struct Acceptor {
    shared: Arc<Shared>,
    callers: Semaphore,
    extra_connections: Semaphore,
    quiet_until: Cell<Instant>,
}

pub(super) async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let mut listener = Listener::new(listener, Policy::HANDSHAKES);
    let acceptor = Rc::new(Acceptor {
        shared,
        callers: Semaphore::new(MAX_CALLERS),
        extra_connections: Semaphore::new(MAX_EXTRA_CONNECTIONS),
        quiet_until: Cell::new(Instant::now()),
    });
    for id in 0.. {
        let ((stream, from), acceptor) = (listener.accept().await, acceptor.clone());
        actix::spawn(async move {
            if let Err(error) = acceptor.serve(stream, from, id).await {
                tracing::debug!(%from, %error, "a connection ended");
            }
        });
    }
}

impl Acceptor {
    async fn serve(&self, socket: PendingStream, from: SocketAddr, id: CallerId) -> io::Result<()> {
        let shared = &self.shared;
        set_options(socket.socket())?;
        let admit = |stream: Stream<PendingStream>| stream.map(PendingStream::admit);
        let (stream, greeted) =
            match timeout(HANDSHAKE_TIMEOUT, shared.greeter.accept(socket)).await? {
                Ok(accepted) => accepted,
                Err(HandshakeError::Io(error)) => return Err(error),
                Err(error) if error.audit(&from.to_string()) => return Ok(()),
                Err(error) => return Err(self.refuse(from, error.to_string())),
            };
        let permit = match greeted.role {
            Role::Master if greeted.caller.credential().is_some() => {
                let (actor, reason) =
                    (Actor::Proved(greeted.caller), "that needs the cluster token");
                audit::denial(actor, &from.to_string(), "join as a master", reason);
                return Ok(());
            }
            Role::Master => return peers::serve(admit(stream), greeted.version, shared).await,
            Role::Probe | Role::Engine => return Ok(()),
            Role::Line => self.extra_connections.try_acquire().map_err(io::Error::other)?,
            Role::Client | Role::Relay => match self.callers.try_acquire() {
                Ok(permit) => permit,
                Err(_) => {
                    let cause = format!("{MAX_CALLERS} callers are connected");
                    return self.turn_away(stream, from, greeted, cause).await;
                }
            },
        };
        if let Err(short) = admission::check_reserve(stream.socket.socket()) {
            drop(permit);
            return self.turn_away(stream, from, greeted, short.to_string()).await;
        }
        match greeted.role {
            Role::Relay => relay::serve(admit(stream), greeted, shared).await,
            _ => caller::serve(admit(stream), from, id, greeted, shared).await,
        }
    }

    /// Tells a caller why there is no room for it, in answer to its first call. Until then it stays
    /// among the pending connections, whose number is bounded.
    async fn turn_away(
        &self,
        mut stream: Stream<PendingStream>,
        from: SocketAddr,
        greeted: Greeted,
        cause: String,
    ) -> io::Result<()> {
        let refusal = Refusal::Busy(format!("the master takes no more connections: {cause}"));
        let refused = self.refuse(from, cause);
        if greeted.role == Role::Client {
            let Call { id, .. } = timeout(HANDSHAKE_TIMEOUT, read_one(&mut stream)).await??;
            let reply = Reply { id, response: Response::Refused(refusal) };
            write_one(&mut stream, greeted.version, &reply).await?;
        }
        Err(refused)
    }

    /// Logs at a limited rate, because anyone who can reach the port could otherwise fill the log.
    fn refuse(&self, from: SocketAddr, cause: String) -> io::Error {
        if Instant::now() >= self.quiet_until.get() {
            self.quiet_until.set(Instant::now() + WARNING_PAUSE);
            tracing::warn!("refused {from}: {cause}");
        }
        io::Error::other(cause)
    }
}
