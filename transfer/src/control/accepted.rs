//! The authenticated sockets that a server has open.

use std::collections::HashMap;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use kvmesh_wire::admission;
use kvmesh_wire::credential::CredentialId;
use parking_lot::Mutex;
use socket2::Socket;

use crate::sys::socket::FramedSocket;
use crate::{Error, ErrorKind, Result};

/// The most authenticated sockets that an engine serves. Further ones are closed at once.
const MAX_CONNECTIONS: usize = 65_536;

/// `None` once the server has stopped.
type Sockets = Option<HashMap<RawFd, Open>>;

struct Open {
    socket: Arc<Socket>,
    how: Shutdown,
    credential: Option<CredentialId>,
}

impl Open {
    fn end(&self) {
        let _ = self.socket.shutdown(self.how);
    }
}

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
    pub fn add(
        &self,
        socket: FramedSocket,
        credential: Option<CredentialId>,
    ) -> Result<Option<Accepted>> {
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
        sockets.insert(
            socket.socket.as_raw_fd(),
            Open { socket: socket.socket.clone(), how, credential },
        );
        Ok(Some(Accepted { socket, connections: self.clone() }))
    }

    /// Shuts all down, and takes no more.
    pub fn close(&self) {
        self.0.lock().take().unwrap_or_default().values().for_each(Open::end);
    }

    /// Shuts down those that are `chosen` by their caller's credential.
    pub fn end(&self, chosen: impl Fn(Option<CredentialId>) -> bool) {
        let sockets = self.0.lock();
        sockets
            .iter()
            .flat_map(HashMap::values)
            .filter(|it| chosen(it.credential))
            .for_each(Open::end);
    }
}

impl Drop for Accepted {
    fn drop(&mut self) {
        let key = self.socket.socket.as_raw_fd();
        let open = self.connections.0.lock().as_mut().and_then(|sockets| sockets.remove(&key));
        // A fence or a forked child may hold the socket, so dropping it is not enough.
        open.iter().for_each(Open::end);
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
