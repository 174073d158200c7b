//! What connections, timers and the disk send to the master's actor.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use actix::{Message, Recipient};
use bytes::Bytes;
use kvmesh_protocol::wire::Address;
use kvmesh_protocol::wire::handshake::{Greeted, Greeter};
use kvmesh_protocol::{MasterId, Refusal, Request, View};
use tokio::sync::{Notify, oneshot};

use super::framing::{Budget, Outbox};
use super::introduction::Introduction;
use crate::MasterError;
use crate::catalog::ClusterVersion;
use crate::raft::{Input, PeerMessage, RequestId};
use crate::state::Now;
use crate::storage::{Identity, Job};

pub(super) type CallerId = u64;

pub(super) enum Event {
    Tick,
    Input(Input),
    Caller(CallerEvent),
    /// Messages from another master.
    Deliver(MasterId, Vec<PeerMessage>),
    /// Asks for our introduction.
    Introduce(oneshot::Sender<Introduction>),
    /// Asks whether we will work with the master that has introduced itself.
    Meet(Introduction, oneshot::Sender<Result<(), &'static str>>),
    /// Registers a connection from a master that we have met, and asks for what will close it.
    Admit(Introduction, oneshot::Sender<Option<Arc<Notify>>>),
    /// A master that started with an empty directory has found its place.
    Placed(Place),
    Disk(Job),
    Fail(MasterError),
}

/// What a master with an empty directory becomes.
pub(super) enum Place {
    /// One of the founders, under its id in `--peers`.
    Founder(Identity),
    /// A new member of the running group, under an id that nobody has had.
    Replacement(Identity),
}

impl Message for Event {
    type Result = ();
}

/// The calls that one connection has read. It reads no more until they are served.
pub(super) struct Batch {
    pub caller: CallerId,
    pub frames: VecDeque<Bytes>,
    /// Returns to the connection the calls that must wait until the caller reads its replies.
    pub rest: oneshot::Sender<VecDeque<Bytes>>,
}

pub(super) struct NewCaller {
    pub outbox: Arc<Outbox>,
    /// Our end of its connection.
    pub local: Address,
    pub from: SocketAddr,
    pub greeted: Greeted,
    /// Dropping this closes the connection.
    pub hang_up: oneshot::Sender<()>,
}

pub(super) enum CallerEvent {
    Connected(CallerId, Box<NewCaller>),
    Calls(Batch),
    Closed(CallerId),
    View(oneshot::Sender<View>),
    Probed(RequestId, Arc<Request>, Result<(), Refusal>),
}

/// What every connection needs.
pub(super) struct Shared {
    /// It needs no limit: each connection has at most one batch in it, and the disk one outcome for
    /// each job.
    pub mailbox: Recipient<Event>,
    pub greeter: Greeter,
    pub caller_budget: Budget,
    pub peer_budget: Budget,
    pub supported_version: ClusterVersion,
    pub started: Instant,
}

impl Shared {
    pub fn now(&self) -> Now {
        let unix = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Now { monotonic: self.started.elapsed(), unix }
    }

    pub fn input(&self, input: Input) {
        self.mailbox.do_send(Event::Input(input));
    }

    pub fn caller_event(&self, event: CallerEvent) {
        self.mailbox.do_send(Event::Caller(event));
    }

    /// What this master knows of its group.
    pub async fn view(&self) -> io::Result<View> {
        self.ask(|answer| Event::Caller(CallerEvent::View(answer))).await
    }

    /// Sends an event that has an answer, and waits for it.
    pub async fn ask<T>(&self, event: impl FnOnce(oneshot::Sender<T>) -> Event) -> io::Result<T> {
        let (answer, answered) = oneshot::channel();
        self.mailbox.do_send(event(answer));
        answered.await.map_err(io::Error::other)
    }
}
