//! The actor that owns the [`Node`], and connects it to the callers, the other masters and the disk.

use std::sync::Arc;

use actix::{
    Actor, ActorFutureExt, AsyncContext, Context, Handler, Message, MessageResult, WrapFuture,
};
use kvmesh_protocol::Response;
use tokio::sync::{OnceCell, oneshot};

use super::callers::Callers;
use super::introduction::{Introduction, Verdict};
use super::mailbox::{Event, Shared};
use super::peers::Peers;
use super::report::{Ask, Report};
use super::snapshots;
use crate::MasterError;
use crate::metrics::Timings;
use crate::raft::{Driver, Effect, Input, Next, Node, step};
use crate::state::Now;
use crate::storage::{DiskWriter, Job};

pub(crate) struct Server {
    node: Node,
    disk: Option<DiskWriter>,
    callers: Callers,
    peers: Peers,
    timings: Timings,
    shared: Arc<Shared>,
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
            is_scheduled: false,
            ended: Some(ended),
        }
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
        self.is_scheduled = is_busy || self.callers.busy_polls();
        if self.is_scheduled {
            // Sockets and timers get their turn first.
            let turn = tokio::task::yield_now().into_actor(self);
            context.spawn(turn.map(|(), it, context| it.work(context)));
        }
    }

    /// Checks the introduction of a master on a new connection, and remembers what it tells.
    fn meet(&mut self, theirs: &Introduction) -> Result<(), &'static str> {
        match self.peers.introduction(&self.node).judge(theirs) {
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
            Event::Introduce(answer) => _ = answer.send(self.peers.introduction(&self.node)),
            Event::Meet(theirs, answer) => _ = answer.send(self.meet(&theirs)),
            Event::Admit(theirs, answer) => _ = answer.send(self.peers.admit(theirs)),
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
        MessageResult(Report {
            view: self.node.view(),
            health: self.node.health(),
            connections,
            open_requests,
            timings: self.timings.clone(),
            catalog: self.node.describe(self.now()),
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
