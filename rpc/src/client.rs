//! The handle through which calls are made.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use kvmesh_protocol::Request;
use kvmesh_wire::handshake::{Greeter, Role};
use kvmesh_wire::{Addresses, Incarnation, Trust};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{oneshot, watch};

use crate::calls::RequestId;
use crate::connection::{Connection, Options};
use crate::driver::{Driver, LeaderTerm};
use crate::error::{Answer, RpcError};

/// Makes calls to whichever master leads, from any thread.
///
/// Requests reach the leader in the order in which they were made. Once a leader has been heard
/// from, no answer from an earlier one is accepted.
#[derive(Clone)]
pub struct MasterClient {
    connection: Arc<Connection>,
    term: watch::Receiver<Option<LeaderTerm>>,
}

impl MasterClient {
    /// Starts looking for the leader among `masters`. Call it on a
    /// [`SystemThread`](crate::SystemThread).
    pub fn start(
        masters: &Addresses,
        trust: Trust,
        incarnation: Incarnation,
        options: Options,
    ) -> io::Result<Self> {
        let tls = options.tls.clone();
        let connection = Arc::new(Connection::new(options)?);
        #[allow(
            deprecated,
            reason = "it is unsound only if the descriptor can close, and we own it"
        )]
        let epoll = AsyncFd::with_interest(connection.epoll.clone(), Interest::READABLE)?;
        let (publish_term, term) = watch::channel(None);
        let greeter = Greeter { tls, ..Greeter::new(trust, Role::Client, incarnation) };
        actix::spawn(Driver::new(connection.clone(), masters, greeter, publish_term).run(epoll));
        Ok(Self { connection, term })
    }

    /// Changes whenever another leader is found.
    pub fn leader_term(&self) -> watch::Receiver<Option<LeaderTerm>> {
        self.term.clone()
    }

    /// Sends `request` without blocking, and hands its answer to `done`. That may run on any thread
    /// that uses this client, this one included, and must not block.
    pub fn send(
        &self,
        request: Request,
        deadline: Instant,
        done: impl FnOnce(Answer) + Send + 'static,
    ) {
        self.connection.post(Arc::new(request), deadline, Box::new(done));
    }

    /// Sends `request` at once, and resolves to its answer.
    pub fn call(
        &self,
        request: Request,
        deadline: Instant,
    ) -> impl Future<Output = Answer> + use<> {
        let (answer, answered) = oneshot::channel();
        self.send(request, deadline, |outcome| drop(answer.send(outcome)));
        async { answered.await.unwrap_or(Err(RpcError::Closed)) }
    }

    /// Sends `request` at once, for a caller that will block on its answer.
    pub fn begin(&self, request: Arc<Request>, deadline: Instant) -> PendingCall<'_> {
        let (answer, answered) = mpsc::sync_channel(1);
        let done = Box::new(move |outcome| drop(answer.send(outcome)));
        let id = self.connection.send(request, deadline, done);
        PendingCall { connection: &self.connection, unread: Some(id), answered }
    }

    /// Sends a caller's last requests, and blocks until they are answered or `timeout` has passed.
    pub fn flush_on_close(&self, requests: impl IntoIterator<Item = Request>, timeout: Duration) {
        let (open, all_answered) = mpsc::channel::<()>();
        for (request, open) in requests.into_iter().zip(std::iter::repeat(open)) {
            self.send(request, Instant::now() + timeout, |_| drop(open));
        }
        let _ = all_answered.recv_timeout(timeout);
    }
}

/// A request that [`MasterClient::begin`] has sent. It is answered by its deadline.
pub struct PendingCall<'a> {
    connection: &'a Connection,
    /// Its id, until this thread has had its turn at reading the socket.
    unread: Option<RequestId>,
    answered: Receiver<Answer>,
}

impl PendingCall<'_> {
    /// The answer, if it comes within about `timeout`. It is given only once.
    pub fn wait(&mut self, timeout: Duration) -> Option<Answer> {
        let until = Instant::now() + timeout;
        if let Some(id) = self.unread.take() {
            self.connection.read_answer(id);
        }
        match self.answered.recv_timeout(until.saturating_duration_since(Instant::now())) {
            Ok(answer) => Some(answer),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Err(RpcError::Closed)),
        }
    }
}
