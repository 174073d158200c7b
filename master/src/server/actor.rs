//! The actor that owns the [`Node`], and connects it to the callers, the other masters and the disk.

use std::sync::Arc;

use actix::{
    Actor, ActorFutureExt, AsyncContext, Context, Handler, Message, MessageResult, WrapFuture,
};
use kvmesh_protocol::Response;
use tokio::sync::{OnceCell, oneshot};

use super::bootstrap::{self, Undecided};
use super::callers::Callers;
use super::introduction::{Introduction, Verdict};
use super::mailbox::{Event, Place, Shared};
use super::peers::Peers;
use super::report::{Ask, Report};
use super::{rejoin, snapshots};
use crate::metrics::Timings;
use crate::raft::{Driver, Effect, Input, LoadedSnapshot, Next, Node, Recovered, step};
use crate::state::{Now, State};
use crate::storage::{DiskWriter, Job};
use crate::{MasterConfig, MasterError};

pub(crate) struct Server {
    node: Node,
    disk: Option<DiskWriter>,
    callers: Callers,
    peers: Peers,
    timings: Timings,
    shared: Arc<Shared>,
    undecided: Option<Undecided>,
    is_scheduled: bool,
    ended: Option<oneshot::Sender<Result<(), MasterError>>>,
}

impl Actor for Server {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        self.schedule(context);
    }
}

impl Server {
    /// `ended` gets the outcome once the master has stopped or failed.
    pub(super) fn new(
        node: Node,
        disk: Option<DiskWriter>,
        callers: Callers,
        peers: Peers,
        timings: Timings,
        shared: Arc<Shared>,
        ended: oneshot::Sender<Result<(), MasterError>>,
    ) -> Self {
        Self {
            node,
            disk,
            callers,
            peers,
            timings,
            shared,
            undecided: None,
            is_scheduled: false,
            ended: Some(ended),
        }
    }

    /// Keeps this master out of Raft until its peers have told it its place.
    pub(super) fn bootstrap(&mut self, config: MasterConfig) {
        let wake = Arc::default();
        actix::spawn(bootstrap::run(config.clone(), Arc::clone(&wake), self.shared.clone()));
        self.undecided = Some(Undecided { config, wake });
    }

    /// Replaces the idle node of an undecided master. The disk does its jobs in order, so the new
    /// identity is stored before any vote or entry.
    fn take_place(&mut self, place: Place) -> Result<(), MasterError> {
        let Some(Undecided { mut config, .. }) = self.undecided.take() else { return Ok(()) };
        let (identity, snapshot) = match place {
            Place::Founder(identity) => {
                let LoadedSnapshot { meta, mut state, .. } = LoadedSnapshot::initial(&config);
                self.submit(Job::Initialise(identity.clone(), meta, state.snapshot()));
                (identity, LoadedSnapshot::initial(&config))
            }
            Place::Replacement(identity) => {
                tracing::warn!(
                    configured_id = config.id,
                    id = identity.id,
                    "the data directory is empty and the group is running; joining it under a new id"
                );
                self.submit(Job::SaveIdentity(identity.clone()));
                if let Some(own) = config.take_id(identity.id) {
                    actix::spawn(rejoin::run(own, config.peers.clone(), self.shared.clone()));
                }
                (identity, LoadedSnapshot::empty(&config))
            }
        };
        self.node = Node::new(&config, Recovered::new(snapshot), fastrand::u64(..))?;
        self.peers = Peers::new(self.shared.clone(), identity, config.listen);
        Ok(())
    }

    fn introduction(&self) -> Introduction {
        let mut ours = self.peers.introduction(&self.node);
        if let Some(Undecided { config, .. }) = &self.undecided {
            ours.founders = config.peers.iter().map(|peer| peer.id).collect();
        }
        ours
    }

    /// Runs [`Self::work`] once the mailbox is empty, so that requests which arrived together share
    /// one log entry, one ReadIndex round and one write to each socket.
    fn schedule(&mut self, context: &mut Context<Self>) {
        if !std::mem::replace(&mut self.is_scheduled, true) {
            context.spawn(actix::fut::ready(()).map(|(), it: &mut Self, context| it.work(context)));
        }
    }

    fn work(&mut self, context: &mut Context<Self>) {
        if self.ended.is_none() {
            return;
        }
        let is_busy = match step(self) {
            Ok(Next::Stop) => return self.end(Ok(())),
            Ok(next) => next == Next::Soon,
            Err(error) => return self.end(Err(error)),
        };
        self.callers.review(&mut self.node);
        self.is_scheduled = is_busy || self.callers.busy_polls();
        if self.is_scheduled {
            // Sockets and timers get their turn first.
            let turn = tokio::task::yield_now().into_actor(self);
            context.spawn(turn.map(|(), it, context| it.work(context)));
        }
    }

    /// Checks the introduction of a master on a new connection, and remembers what it tells.
    fn meet(&mut self, theirs: &Introduction) -> Result<(), &'static str> {
        if let Some(undecided) = &self.undecided {
            undecided.wake.notify_one();
            return Err("this master does not know its place in the group yet");
        }
        match self.introduction().judge(theirs) {
            Verdict::Accept if self.disk.is_some() => {}
            Verdict::Accept => return Err("this master keeps no log"),
            Verdict::Refuse(reason) => return Err(reason),
            Verdict::Stop(error) => {
                self.end(Err(error));
                return Err("this master is stopping");
            }
        }
        if let Some(identity) = self.peers.learn_directories(theirs) {
            self.submit(Job::SaveIdentity(identity));
        }
        Ok(())
    }

    fn submit(&self, job: Job) {
        if let Some(disk) = &self.disk {
            disk.submit(job);
        }
    }

    fn input(&mut self, input: Input) {
        if self.node.failure().is_none() {
            self.node.input(input, self.now());
        }
    }

    fn end(&mut self, outcome: Result<(), MasterError>) {
        _ = self.ended.take().map(|ended| ended.send(outcome));
    }
}

impl Driver for Server {
    fn node(&mut self) -> &mut Node {
        &mut self.node
    }

    fn serve_requests(&mut self) -> bool {
        self.callers.serve_calls(&mut self.node)
    }

    fn perform(&mut self, effect: Effect) {
        match effect {
            Effect::Send(to, message) => {
                if !self.peers.send(to, &message) {
                    self.input(Input::Unreachable(to));
                }
            }
            Effect::Reply(request_id, response) => self.callers.reply(request_id, response),
            Effect::Redirect(view) => self.callers.reply_to_all(&Response::View(view)),
            Effect::Disk(work) => self.submit(Job::Log(work)),
            Effect::SaveSnapshot(meta, chunks) => self.submit(Job::Save(meta, chunks)),
            Effect::SendSnapshot { to, term, meta, chunks } => {
                let to = (to, self.node.group().address(to).cloned());
                let from = self.peers.introduction(&self.node);
                snapshots::start_sending(to, from, term, (meta, chunks), &self.shared);
            }
            // Freeing a large catalog is slow. If no thread can be started, it happens here.
            Effect::Discard(state) => _ = std::thread::Builder::new().spawn(|| drop(state)),
            Effect::AskVersion { to, asked_at } => self.peers.ask_version(to, asked_at, &self.node),
            Effect::GroupChanged => self.peers.update(&self.node),
        }
    }

    fn now(&self) -> Now {
        self.shared.now()
    }
}

impl Handler<Event> for Server {
    type Result = ();

    fn handle(&mut self, event: Event, context: &mut Context<Self>) {
        match event {
            Event::Tick => self.node.tick(),
            Event::Input(input) => self.input(input),
            Event::Caller(event) => {
                for store in self.callers.handle(event, &mut self.node) {
                    self.input(Input::StoreDisconnected(store));
                }
            }
            Event::Deliver(from, messages) => {
                messages.into_iter().for_each(|message| self.input(Input::Message(from, message)));
            }
            Event::Introduce(answer) => _ = answer.send(self.introduction()),
            Event::Meet(theirs, answer) => _ = answer.send(self.meet(&theirs)),
            Event::Admit(theirs, answer) => _ = answer.send(self.peers.admit(theirs)),
            Event::Placed(place) => {
                self.take_place(place).unwrap_or_else(|error| self.end(Err(error)));
            }
            Event::Disk(job) => self.submit(job),
            Event::Fail(error) => self.end(Err(error)),
        }
        self.schedule(context);
    }
}

impl Handler<Ask> for Server {
    type Result = MessageResult<Ask>;

    fn handle(&mut self, _: Ask, _: &mut Context<Self>) -> Self::Result {
        let (connections, open_requests) = self.callers.counts();
        let mut health = self.node.health();
        if self.undecided.is_some() {
            health.not_ready = Some("waiting for the other masters; the log says which\n");
        }
        MessageResult(Report {
            view: self.node.view(),
            health,
            connections,
            open_requests,
            timings: self.timings.clone(),
            catalog: self.node.describe(self.now()),
            prefixes: self.node.state().map(State::prefixes).unwrap_or_default(),
            credentials: self.node.state().map(|it| it.credentials().clone()).unwrap_or_default(),
            leaders_status: OnceCell::new(),
        })
    }
}

/// Asks the master to hand over and stop.
pub(crate) struct Stop;

impl Message for Stop {
    type Result = ();
}

impl Handler<Stop> for Server {
    type Result = ();

    fn handle(&mut self, _: Stop, context: &mut Context<Self>) {
        self.node.leave();
        self.schedule(context);
    }
}
