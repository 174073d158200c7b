//! The listener: one thread that accepts and authenticates, and one for each authenticated socket.

use std::collections::HashMap;
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvmesh_wire::{Address, Trust, admission};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use socket2::{SockAddr, Socket, Type};

use super::handshakes::{Authenticated, PendingHandshakes};
use super::{LocalEngine, session};
use crate::sys::socket::{FramedSocket, host_socket_name};
use crate::types::POLL_INTERVAL;
use crate::{Error, ErrorKind, Result};

/// The most authenticated sockets that an engine serves. Further ones are closed at once.
const MAX_CONNECTIONS: usize = 16_384;
/// Callers that are turned away try again, and would otherwise fill the log.
const WARNING_PAUSE: Duration = Duration::from_secs(10);

/// Open sockets, and how to end each.
type Connections = HashMap<RawFd, (Arc<Socket>, Shutdown)>;

pub(crate) struct Server {
    stop: OwnedFd,
    /// `None` once stopped.
    connections: Mutex<Option<Connections>>,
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
    socket.listen(MAX_CONNECTIONS as i32)?;
    Ok(socket)
}

impl Server {
    pub fn start(local: &Arc<LocalEngine>, tcp: Socket) -> Result<Arc<Self>> {
        let mut listeners = vec![tcp];
        if local.transports.any_mapped() {
            listeners.push(listen(&host_socket_name(local.greeter.incarnation)?)?);
        }
        let stop = rustix::event::eventfd(0, EventfdFlags::CLOEXEC).map_err(io::Error::from)?;
        let server = Arc::new(Self { stop, connections: Mutex::new(Some(HashMap::new())) });
        let (accepting, shared) = (server.clone(), local.clone());
        local.workers.threads.spawn("accept", move || accepting.accept(&shared, &listeners))?;
        Ok(server)
    }

    pub fn stop(&self) {
        let _ = rustix::io::write(&self.stop, &1u64.to_ne_bytes());
        for (socket, how) in self.connections.lock().take().unwrap_or_default().into_values() {
            let _ = socket.shutdown(how);
        }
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
                match listener.accept().and_then(|(it, peer)| FramedSocket::new(it, &peer)) {
                    Ok(socket) => handshakes.add(socket, &local.greeter),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Err(error) => {
                        warn(error.into());
                        // Without descriptors the listener stays readable, and this would spin.
                        std::thread::sleep(POLL_INTERVAL);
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

    fn spawn_session(
        self: &Arc<Self>,
        local: &Arc<LocalEngine>,
        peer: Authenticated,
    ) -> Result<()> {
        let Authenticated { socket: mut stream, watch, incarnation } = peer;
        admission::check_reserve(&stream.socket)
            .map_err(|short| Error::exhausted("serve another peer from this process", short))?;
        let key = stream.socket.as_raw_fd();
        // A Unix socket that is shut both ways would look as if its caller had died, and
        // a fence would stop waiting for its copies.
        let how = if stream.same_host { Shutdown::Read } else { Shutdown::Both };
        match self.connections.lock().as_mut() {
            None => return Ok(()),
            Some(all) if all.len() < MAX_CONNECTIONS => {
                all.insert(key, (stream.socket.clone(), how))
            }
            Some(_) => return Err(Error::exhausted("accept", "too many connections are open")),
        };
        let (server, shared) = (self.clone(), local.clone());
        let spawned = local.workers.threads.spawn("serve", move || {
            match session::serve(&shared, &mut stream, watch, incarnation) {
                // The caller sees only a closed connection, so the cause has to show here.
                Err(error) if matches!(error.kind(), ErrorKind::Device | ErrorKind::Exhausted) => {
                    tracing::warn!(%error, "could not serve a peer");
                }
                outcome => tracing::debug!(?outcome, "a connection ended"),
            }
            // A fence or a forked child may hold the socket, so dropping it is not enough.
            let _ = stream.socket.shutdown(how);
            server.forget(key);
        });
        spawned.inspect_err(|_| self.forget(key))
    }

    fn forget(&self, key: RawFd) {
        self.connections.lock().as_mut().map(|all| all.remove(&key));
    }
}
