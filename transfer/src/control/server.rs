//! The listener: one thread that accepts and authenticates, and one for each authenticated socket
//! while there are few enough.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvmesh_wire::keyring::Keyring;
use kvmesh_wire::{Address, Trust};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use socket2::{SockAddr, Socket, Type};

use super::accepted::{Connections, log_end};
use super::handshakes::{Authenticated, PendingHandshakes};
use super::stream_pool::StreamPool;
use super::{LocalEngine, session};
use crate::sys::socket::{FramedSocket, host_socket_name};
use crate::types::POLL_INTERVAL;
use crate::{Error, ErrorKind, Result, SocketDir};

/// The most sockets with a thread of their own, which every control connection needs. Together with
/// the [`StreamPool`]'s, this stays below the threads that a process can have.
const MAX_SESSIONS: usize = 12_288;
/// While there are more than this, a new TCP stream goes to the [`StreamPool`].
const POOL_STREAMS_ABOVE: usize = 1024;
const LISTEN_BACKLOG: i32 = 16_384;
const ACCEPTS_PER_POLL: usize = 64;
/// Callers that are turned away try again, and would otherwise fill the log.
const WARNING_PAUSE: Duration = Duration::from_secs(10);

pub(crate) struct Server {
    stop: OwnedFd,
    connections: Connections,
    /// Each socket's own thread holds a clone, which counts them.
    sessions: Arc<()>,
    pool: Arc<StreamPool>,
}

/// Binds `address`, if `trust` allows listening there.
pub(crate) fn bind(address: &Address, trust: &Trust) -> Result<(Socket, SocketAddr)> {
    let failed = |error| {
        Error::invalid(format_args!(
            "cannot listen on {address}: {error}; choose an address of this host and a free port"
        ))
    };
    let target = address.resolve().map_err(failed)?[0];
    trust.check_listen(target).map_err(|error| Error::new(ErrorKind::Denied, error))?;
    let socket = listen(&target.into()).map_err(failed)?;
    let bound = socket.local_addr().map_err(failed)?.as_socket().unwrap_or(target);
    Ok((socket, bound))
}

fn listen(address: &SockAddr) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    socket.bind(address)?;
    socket.listen(LISTEN_BACKLOG)?;
    Ok(socket)
}

impl Server {
    pub fn start(local: &Arc<LocalEngine>, tcp: Socket) -> Result<Arc<Self>> {
        let (mut listeners, mut file) = (vec![tcp], None);
        if local.transports.any_mapped() {
            let incarnation = local.greeter.incarnation;
            listeners.push(listen(&host_socket_name(incarnation)?)?);
            let in_folder = SocketDir::from_env().and_then(|it| it.listen(incarnation, listen));
            let socket;
            (socket, file) = in_folder.unzip();
            listeners.extend(socket);
        }
        let stop = rustix::event::eventfd(0, EventfdFlags::CLOEXEC).map_err(io::Error::from)?;
        let pool = StreamPool::new(&stop, local.workers.threads.clone())?;
        let (connections, sessions) = (Connections::new(), Arc::default());
        let server = Arc::new(Self { stop, connections, sessions, pool });
        let (accepting, shared) = (server.clone(), local.clone());
        local.workers.threads.spawn("accept", move || {
            accepting.accept(&shared, &listeners);
            drop(file);
        })?;
        Ok(server)
    }

    pub fn stop(&self) {
        let _ = rustix::io::write(&self.stop, &1u64.to_ne_bytes());
        self.connections.close();
        self.pool.clear();
    }

    /// Ends the connections of credentials that `keyring` no longer admits.
    pub fn end_lapsed(&self, keyring: &Keyring) {
        self.connections.end(|credential| credential.is_some_and(|id| keyring.find(id).is_err()));
    }

    /// Ends all connections, so that callers learn anew what is offered.
    pub fn end_all(&self) {
        self.connections.end(|_| true);
    }

    fn accept(self: Arc<Self>, local: &Arc<LocalEngine>, listeners: &[Socket]) {
        let mut handshakes = PendingHandshakes::new();
        let mut warned_at: Option<Instant> = None;
        let mut warn = |error: Error| {
            if warned_at.is_none_or(|at| at.elapsed() >= WARNING_PAUSE) {
                warned_at = Some(Instant::now());
                tracing::warn!(%error, "turned a connection away");
            }
        };
        while !local.workers.closed.is_cancelled() {
            let (readable, incoming) = self.poll(&handshakes, listeners);
            for peer in handshakes.advance(&readable) {
                self.spawn_session(local, peer).unwrap_or_else(&mut warn);
            }
            for listener in incoming {
                if !handshakes.make_room() {
                    break;
                }
                // Each poll visits every pending socket, so a burst is accepted several at a time.
                for _ in 0..ACCEPTS_PER_POLL {
                    let framed = |(socket, from)| Ok((FramedSocket::new(socket, &from)?, from));
                    match listener.accept().and_then(framed) {
                        Ok((socket, from)) => handshakes.add(socket, &from, &local.greeter),
                        Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                        Err(error) => {
                            warn(error.into());
                            // Without descriptors the listener stays readable, and this would spin.
                            std::thread::sleep(POLL_INTERVAL);
                            break;
                        }
                    }
                    if handshakes.full_until().is_some() {
                        break;
                    }
                }
            }
        }
        // A forked child may hold these sockets too, and would keep the port taken.
        listeners.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }

    /// Waits for something to do. Returns which handshakes are readable, and the listeners that
    /// have a socket to accept, in random order so that a flood on one cannot starve the other.
    fn poll<'a>(
        &self,
        handshakes: &PendingHandshakes,
        listeners: &'a [Socket],
    ) -> (Vec<bool>, Vec<&'a Socket>) {
        let now = Instant::now();
        let full_until = handshakes.full_until().filter(|until| *until > now);
        let listeners = if full_until.is_some() { &[] } else { listeners };
        let mut polled = vec![PollFd::new(&self.stop, PollFlags::IN)];
        polled.extend(listeners.iter().map(|socket| PollFd::new(socket, PollFlags::IN)));
        polled.extend(handshakes.poll_fds());
        let wake = full_until.or(handshakes.next_timeout());
        let timeout = wake.and_then(|at| Timespec::try_from(at - now).ok());
        let _ = rustix::event::poll(&mut polled, timeout.as_ref());

        let mut ready = polled[1..].iter().map(|it| !it.revents().is_empty());
        let mut incoming: Vec<_> =
            listeners.iter().filter(|_| ready.next() == Some(true)).collect();
        fastrand::shuffle(&mut incoming);
        (ready.collect(), incoming)
    }

    fn spawn_session(&self, local: &Arc<LocalEngine>, peer: Authenticated) -> Result<()> {
        let Authenticated { socket, watch, incarnation, rights } = peer;
        let accepted = self.connections.add(socket, rights.principal.credential())?;
        let Some(mut accepted) = accepted else { return Ok(()) };
        if Arc::strong_count(&self.sessions) > MAX_SESSIONS {
            return Err(Error::exhausted("serve another peer", "too many are connected"));
        }
        let (shared, sessions, pool) = (local.clone(), self.sessions.clone(), self.pool.clone());
        let serve = move || {
            let opened = session::open(&shared, &mut accepted.socket, watch, incarnation, rights)?;
            let Some(mut stream) = opened else { return Ok(()) };
            if Arc::strong_count(&sessions) > POOL_STREAMS_ABOVE {
                return pool.add(accepted, stream);
            }
            loop {
                stream.serve_request(&mut accepted.socket)?;
            }
        };
        local
            .workers
            .threads
            .spawn("serve", move || serve().unwrap_or_else(|error| log_end(&error)))
    }
}
