//! Detecting that the other end of a connection has hung up or died.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags};
use socket2::Socket;

/// Non-blocking checks on the process at the other end of a socket.
pub(crate) struct PeerWatch {
    socket: Arc<Socket>,
    /// Its `pidfd`. A forked child can keep a dead process's socket open, so the socket is not
    /// enough.
    process: Option<OwnedFd>,
}

impl PeerWatch {
    pub(super) fn new(socket: &Arc<Socket>, same_host: bool) -> Self {
        Self { socket: socket.clone(), process: same_host.then(|| peer_process(socket)).flatten() }
    }

    /// Falls back on a `pidfd` that the peer sent, if it could not be looked up from here.
    pub fn or(self, process: Option<OwnedFd>) -> Self {
        Self { process: self.process.or(process), ..self }
    }

    /// Whether it has closed the connection or died.
    pub fn has_hung_up(&self) -> bool {
        let socket = PollFd::new(&self.socket, PollFlags::RDHUP);
        match &self.process {
            Some(process) => any_ready(&mut [socket, PollFd::new(process, PollFlags::IN)]),
            None => any_ready(&mut [socket]),
        }
    }

    /// Whether the peer can no longer be copying. A `pidfd` becomes readable only after the kernel
    /// has released the process's devices, which ends its GPU work. Without one, a closed socket is
    /// taken as the sign.
    pub fn has_ended(&self) -> bool {
        any_ready(&mut [match &self.process {
            Some(process) => PollFd::new(process, PollFlags::IN),
            None => PollFd::new(&self.socket, PollFlags::empty()),
        }])
    }
}

fn any_ready(watched: &mut [PollFd]) -> bool {
    rustix::event::poll(watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

/// `None` for a process in another PID namespace, and on kernels before 5.3.
fn peer_process(socket: &Socket) -> Option<OwnedFd> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut size = size_of_val(&peer) as libc::socklen_t;
    let (socket, out) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `out` has the size given. On failure the id stays 0, which is no process.
    unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut size) };
    open_process(peer.pid)
}

pub(crate) fn open_process(id: i32) -> Option<OwnedFd> {
    rustix::process::pidfd_open(Pid::from_raw(id)?, PidfdFlags::empty()).ok()
}
