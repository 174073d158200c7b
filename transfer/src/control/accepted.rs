//! The authenticated sockets that a server has open.

use std::collections::HashMap;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use kvmesh_wire::admission;
use parking_lot::Mutex;
use socket2::Socket;

use crate::sys::socket::FramedSocket;
use crate::{Error, ErrorKind, Result};

/// The most authenticated sockets that an engine serves. Further ones are closed at once.
const MAX_CONNECTIONS: usize = 65_536;

/// Each socket, and how to end it. `None` once the server has stopped.
type Sockets = Option<HashMap<RawFd, (Arc<Socket>, Shutdown)>>;

#[derive(Clone)]
pub(super) struct Connections(Arc<Mutex<Sockets>>);

/// One of the [`Connections`]. Dropping it closes it.
pub(super) struct Accepted {
    pub socket: FramedSocket,
    connections: Connections,
}

impl Connections {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Some(HashMap::new()))))
    }

    /// Returns `None` if the server has stopped.
    pub fn add(&self, socket: FramedSocket) -> Result<Option<Accepted>> {
        let refuse = |cause: &dyn std::fmt::Display| Error::exhausted("serve another peer", cause);
        admission::check_reserve(&socket.socket).map_err(|short| refuse(&short))?;
        // A Unix socket that is shut both ways would look as if its caller had died, and
        // a fence would stop waiting for its copies.
        let how = if socket.same_host { Shutdown::Read } else { Shutdown::Both };
        let mut sockets = self.0.lock();
        let Some(sockets) = sockets.as_mut() else { return Ok(None) };
        if sockets.len() >= MAX_CONNECTIONS {
            return Err(refuse(&"too many connections are open"));
        }
        sockets.insert(socket.socket.as_raw_fd(), (socket.socket.clone(), how));
        Ok(Some(Accepted { socket, connections: self.clone() }))
    }

    /// Shuts all down, and takes no more.
    pub fn close(&self) {
        for (socket, how) in self.0.lock().take().unwrap_or_default().into_values() {
            let _ = socket.shutdown(how);
        }
    }
}

impl Drop for Accepted {
    fn drop(&mut self) {
        let key = self.socket.socket.as_raw_fd();
        let open = self.connections.0.lock().as_mut().and_then(|sockets| sockets.remove(&key));
        // A fence or a forked child may hold the socket, so dropping it is not enough.
        open.into_iter().for_each(|(socket, how)| drop(socket.shutdown(how)));
    }
}

/// The caller sees only a closed connection, so a cause at this end has to show here.
pub(super) fn log_end(error: &Error) {
    match error.kind() {
        ErrorKind::Device | ErrorKind::Exhausted => {
            tracing::warn!(%error, "could not serve a peer")
        }
        _ => tracing::debug!(%error, "a connection ended"),
    }
}
