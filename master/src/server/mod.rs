//! The actor that owns the [`Node`], and connects it to sockets, the disk and the clock.
//!
//! The actor and every connection share one thread. Only disk writes and snapshots use others.

mod busy_poll;
mod callers;
mod framing;
mod introduction;
mod listener;
mod peers;
#[cfg(test)]
mod protocol_1_tests;
pub(crate) mod report;
mod snapshots;
mod socket;
mod version;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, WrapFuture};
use kvmesh_protocol::wire::Incarnation;
use kvmesh_protocol::wire::handshake::{Greeter, Role};
use kvmesh_protocol::{Member, Response};
use tokio::sync::oneshot;
use tokio::time::MissedTickBehavior;

use self::callers::Callers;
use self::framing::Budget;
use self::peers::Peers;
pub(crate) use self::report::Report;
use crate::catalog::ClusterVersion;
use crate::metrics::Timings;
use crate::raft::{Driver, Effect, Input, LoadedSnapshot, Next, Node, Recovered, TICK, step};
use crate::state::Now;
use crate::storage::{DataDir, DiskWriter, Identity, Job};
use crate::{MasterConfig, MasterError};

/// Runs a master on this thread until it is stopped or fails.
pub(crate) fn run(
    mut config: MasterConfig,
    listener: TcpListener,
    on_start: impl FnOnce(Addr<Server>) -> Result<(), MasterError>,
) -> Result<(), MasterError> {
    let (dir, identity, node) = recover(&mut config)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(MasterError::internal)?;
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, async {
        let listener = listener.try_into().map_err(MasterError::internal)?;
        let context = Context::new();
        let shared = Arc::new(Shared {
            server: context.address(),
            greeter: Greeter::new(config.trust.clone(), Role::Master, Incarnation::mint()),
            caller_budget: Budget::default(),
            peer_budget: Budget::default(),
            supported_version: node.supported_version(),
        });
        let timings = Timings::default();
        let server = shared.server.clone();
        let report = move |outcome| match outcome {
            Ok(input) => server.do_send(input),
            Err(error) => server.do_send(Fail(error)),
        };
        let disk = dir.map(|dir| DiskWriter::start(dir, timings.sync_seconds.clone(), report));
        let (ended, end) = oneshot::channel();
        on_start(context.run(Server {
            node,
            disk: disk.transpose()?,
            callers: Callers::new(config.busy_poll),
            peers: Peers::new(identity, config.listen),
            started: Instant::now(),
            timings,
            shared: shared.clone(),
            is_scheduled: false,
            ended: Some(ended),
        }))?;
        actix::spawn(tick(shared.server.clone()));
        actix::spawn(listener::accept(listener, shared));
        end.await.unwrap_or_else(|_| Err(MasterError::internal("it panicked")))
    });
    // A name lookup that hangs must not hold up the stop.
    runtime.shutdown_background();
    outcome
}

fn recover(config: &mut MasterConfig) -> Result<(Option<DataDir>, Identity, Node), MasterError> {
    let is_alone = config.peers.is_empty() && !config.join;
    if is_alone {
        config.peers = vec![Member { id: config.id, address: config.listen.clone() }];
    }
    let (dir, identity, recovered) = match &config.data_dir {
        Some(path) => DataDir::open(path, config).map(|(dir, id, rest)| (Some(dir), id, rest))?,
        None => (None, Identity::mint(config.id), Recovered::new(LoadedSnapshot::initial(config))),
    };
    if is_alone && recovered.snapshot.meta.group.len() > 1 {
        // The stored group has our real address, which may differ from the one that we listen on.
        config.peers.clear();
    }
    let node = Node::new(config, recovered, fastrand::u64(..))?;
    let is_unknown = |peer: &Member| {
        node.group().address(peer.id).is_none() && !node.group().retired().contains(&peer.id)
    };
    if node.group().len() == 1 && config.peers.iter().any(is_unknown) {
        return Err(MasterError::Config(
            "the data directory belongs to a lone master of another cluster than --peers names; \
             pass an empty --data-dir, or drop --peers and grow it with `kvmesh member add`"
                .into(),
        ));
    }
    Ok((dir, identity, node))
}

async fn tick(server: Addr<Server>) {
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        server.do_send(Tick);
    }
}

/// What every connection needs.
struct Shared {
    server: Addr<Server>,
    greeter: Greeter,
    caller_budget: Budget,
    peer_budget: Budget,
    supported_version: ClusterVersion,
}

/// The master's actor. Its mailbox needs no limit: each connection has at most one batch in it, and
/// the disk one outcome for each job.
pub(crate) struct Server {
    node: Node,
    disk: Option<DiskWriter>,
    callers: Callers,
    peers: Peers,
    started: Instant,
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
        self.serve_calls()
    }

    fn perform(&mut self, effect: Effect) {
        match effect {
            Effect::Send(to, message) => self.send_to_peer(to, &message),
            Effect::Reply(request_id, response) => self.reply(request_id, response),
            Effect::Redirect(view) => self.reply_to_all(&Response::View(view)),
            Effect::Disk(work) => self.submit(Job::Log(work)),
            Effect::SaveSnapshot(meta, chunks) => self.submit(Job::Save(meta, chunks)),
            Effect::SendSnapshot { to, term, meta, chunks } => {
                self.send_snapshot(to, term, meta, chunks);
            }
            // Freeing a large catalog is slow. If no thread can be started, it happens here.
            Effect::Discard(state) => _ = std::thread::Builder::new().spawn(|| drop(state)),
            Effect::AskVersion { to, asked_at } => self.ask_version(to, asked_at),
            Effect::GroupChanged => self.update_peers(),
        }
    }

    fn now(&self) -> Now {
        let unix = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Now { monotonic: self.started.elapsed(), unix }
    }
}

impl Message for Input {
    type Result = ();
}

impl Handler<Input> for Server {
    type Result = ();

    fn handle(&mut self, input: Input, context: &mut Context<Self>) {
        self.input(input);
        self.schedule(context);
    }
}

struct Tick;

impl Message for Tick {
    type Result = ();
}

impl Handler<Tick> for Server {
    type Result = ();

    fn handle(&mut self, _: Tick, context: &mut Context<Self>) {
        self.node.tick();
        self.schedule(context);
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

struct Fail(MasterError);

impl Message for Fail {
    type Result = ();
}

impl Handler<Fail> for Server {
    type Result = ();

    fn handle(&mut self, Fail(error): Fail, _: &mut Context<Self>) {
        self.end(Err(error));
    }
}
