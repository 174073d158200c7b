//! The caller's end of the connection to the masters. It finds the leader, follows it, and sends
//! unanswered calls again after a failover.

mod actor;
mod conversation;
mod line;
mod open;
mod pulse;
mod search;
mod system;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use actix::prelude::SendError;
use actix::{Actor, Addr};
use kvmesh_wire::handshake::{Greeter, Role};
use kvmesh_wire::{Addresses, ClusterId, Incarnation, Trust};
use tokio::sync::{oneshot, watch};

use self::actor::LinkActor;
pub use self::conversation::{Asked, Conversation};
use self::line::Lines;
use self::open::OpenCall;
pub use self::system::SystemThread;
use crate::{Refusal, Request, Response, View};

/// The most calls that one link keeps unanswered.
const MAX_OPEN_CALLS: usize = 16_384;

/// Why a call has no answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LinkError {
    /// The leader said no.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// No leader was found before the deadline. The text says what each address did.
    #[error("no master is serving: {0}")]
    NoLeader(String),
    /// The leader did not answer before the deadline.
    #[error("the master did not answer in time; check `kvmesh status`, or allow a longer timeout")]
    TimedOut,
    /// The write was sent twice, and its epoch has ended. The leader may have carried out the first
    /// and since forgotten it.
    #[error(
        "contact with the master was lost for too long; the write may or may not have happened"
    )]
    Forgotten,
    /// The masters will not talk to us: another token, version or protocol.
    #[error("{0}")]
    Denied(String),
    /// The link's thread has stopped.
    #[error("the connection to the masters is closed")]
    Closed,
}

/// One leader's reign. What a leader keeps only in memory ends with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reign {
    /// The cluster that it leads.
    pub cluster: ClusterId,
    /// Its Raft term.
    pub term: u64,
}

impl Reign {
    fn of(view: &View) -> Option<Self> {
        view.cluster.map(|cluster| Self { cluster, term: view.term })
    }
}

/// The outcome of a call. A refusal is an error, never a [`Response`].
pub type Answer = Result<Response, LinkError>;

/// A handle on a link, usable from any thread.
///
/// It never delivers an answer from a leader older than one that it has already heard from.
#[derive(Clone)]
pub struct Link {
    actor: Addr<LinkActor>,
    reign: watch::Receiver<Option<Reign>>,
    lines: Arc<Lines>,
    /// How many requests of [`Link::send_ahead`] are unanswered.
    ahead: Arc<AtomicUsize>,
}

impl Link {
    /// Starts looking for the leader among `masters`. Call it on a [`SystemThread`].
    pub fn start(masters: &Addresses, trust: Trust, incarnation: Incarnation) -> Self {
        let (announce, reign) = watch::channel(None);
        let greeter = Greeter::new(trust, Role::Client, incarnation);
        let lines = Arc::<Lines>::default();
        let actor = LinkActor::new(masters, greeter, announce, lines.clone()).start();
        Self { actor, reign, lines, ahead: Arc::default() }
    }

    /// Changes whenever another leader is found.
    pub fn reign(&self) -> watch::Receiver<Option<Reign>> {
        self.reign.clone()
    }

    /// Sends `request`, and hands its answer to `done`, which must not block. If the link stops
    /// first, `done` is dropped.
    pub fn send(
        &self,
        request: impl Into<Arc<Request>>,
        deadline: Instant,
        done: impl FnOnce(Answer) + Send + 'static,
    ) {
        self.submit(OpenCall::new(request.into(), deadline, Box::new(done)));
    }

    /// Like [`Self::send`], and no conversation that begins later overtakes it.
    pub fn send_ahead(
        &self,
        request: Request,
        deadline: Instant,
        done: impl FnOnce(Answer) + Send + 'static,
    ) {
        let ahead = self.ahead.clone();
        ahead.fetch_add(1, Ordering::SeqCst);
        self.send(request, deadline, move |answer| {
            done(answer);
            ahead.fetch_sub(1, Ordering::SeqCst);
        });
    }

    fn submit(&self, call: OpenCall) {
        match self.actor.try_send(call) {
            Ok(()) => {}
            Err(SendError::Full(call)) => (call.done)(Err(too_many_calls())),
            Err(SendError::Closed(call)) => (call.done)(Err(LinkError::Closed)),
        }
    }

    /// Sends a caller's last requests, and blocks until they are answered or `patience` is spent.
    pub fn part_with(&self, requests: impl IntoIterator<Item = Request>, patience: Duration) {
        let (open, all_answered) = mpsc::channel::<()>();
        for (request, open) in requests.into_iter().zip(std::iter::repeat(open)) {
            self.send(request, Instant::now() + patience, |_| drop(open));
        }
        let _ = all_answered.recv_timeout(patience);
    }

    /// Sends `request` at once, and resolves to its answer.
    pub fn call(
        &self,
        request: Request,
        deadline: Instant,
    ) -> impl Future<Output = Answer> + use<> {
        let (answer, answered) = oneshot::channel();
        self.send(request, deadline, |outcome| drop(answer.send(outcome)));
        async { answered.await.unwrap_or(Err(LinkError::Closed)) }
    }
}

fn too_many_calls() -> LinkError {
    Refusal::Busy(format!("{MAX_OPEN_CALLS} calls are waiting for the master; make fewer at once"))
        .into()
}
