//! The actor that keeps a store in its cluster and carries out the leader's orders.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorContext, ActorFutureExt, AsyncContext, Context, SpawnHandle, WrapFuture};
use kvmesh_protocol::wire::{Address, Epoch};
use kvmesh_protocol::{
    Copied, CopyOrder, CopyPath, DiskId, DiskOffer, Join, Joined, Order, OrderId, Poll, Refusal,
    ReplicaId, Report, Request, Response,
};
use kvmesh_rpc::{Answer, MasterClient, RpcError};
use kvmesh_transfer::Engine;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::disk::{self, Disk, Job};
use crate::segments::Segments;
use crate::status::{JoinState, StatusWatch};
use crate::{StoreConfig, StoreError};

/// The replicas that a store pulls at once.
pub(crate) const PULL_WORKERS: usize = 8;
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const REJOIN_PAUSE: Duration = Duration::from_secs(2);
const FENCE_CHECK: Duration = Duration::from_millis(20);

/// The state that lasts from a join until the leader gives the store up.
struct CurrentJoin {
    joined: Joined,
    segments: Arc<Segments>,
    working: BTreeSet<OrderId>,
    /// Kept until a poll that carried them is answered.
    reports: Vec<Report>,
    /// How many of `reports` the latest poll carries.
    reporting: usize,
    /// The audits of the disks, which end when the leader gives the store up.
    audits: Vec<SpawnHandle>,
}

pub(crate) struct Agent {
    config: Arc<StoreConfig>,
    engine: Engine,
    master: MasterClient,
    status: Arc<StatusWatch>,
    /// The memory for the first join, set aside before the agent starts.
    first_segments: Option<Segments>,
    /// Unlike memory, these are offered again at each join.
    disks: Vec<Arc<Disk>>,
    current: Option<CurrentJoin>,
    /// Counts polls, so that only the answer to the latest starts work.
    polls: u64,
    pull_permits: Arc<Semaphore>,
}

impl Agent {
    pub fn new(
        config: StoreConfig,
        engine: Engine,
        master: MasterClient,
        segments: Segments,
        disks: Vec<Arc<Disk>>,
        status: Arc<StatusWatch>,
    ) -> Self {
        let (config, first_segments) = (Arc::new(config), Some(segments));
        Self {
            config,
            engine,
            master,
            status,
            first_segments,
            disks,
            current: None,
            polls: 0,
            pull_permits: Arc::new(Semaphore::new(PULL_WORKERS)),
        }
    }

    fn join(&mut self, context: &mut Context<Self>) {
        let (config, engine, ready) =
            (self.config.clone(), self.engine.clone(), self.first_segments.take());
        let (master, status, first) = (self.master.clone(), self.status.clone(), ready.is_some());
        let disks: Vec<DiskOffer> = self.disks.iter().map(|disk| disk.offer()).collect();
        let joining = async move {
            let segments = match ready {
                Some(segments) => segments,
                None => {
                    let (config, engine) = (config.clone(), engine.clone());
                    let allocate = spawn_blocking(move || Segments::allocate(&engine, &config));
                    allocate.await.map_err(StoreError::new)??
                }
            };
            let (joined, address) =
                offer(&config, &engine, &master, &segments, &disks, &status).await?;
            Ok((joined, address, Arc::new(segments)))
        };
        context.spawn(joining.into_actor(self).map(move |outcome, agent, context| match outcome {
            Ok((joined, address, segments)) => {
                tracing::info!(%address, cluster = %joined.cluster, "joined");
                agent.status.set(JoinState::Joined(joined, address));
                let audit =
                    |disk| disk::keep_tidy(disk, agent.master.clone(), joined).into_actor(agent);
                let audits =
                    agent.disks.iter().map(|it| context.spawn(audit(it.clone()))).collect();
                let (working, reports) = Default::default();
                agent.current =
                    Some(CurrentJoin { joined, segments, working, reports, reporting: 0, audits });
                agent.poll(context);
            }
            Err(error) if first => agent.fail(error, context),
            // Its settings have worked before, so this may pass: the old memory may still be in use,
            // or the network still partitioned.
            Err(error) => {
                tracing::warn!("cannot rejoin yet: {error}");
                agent.status.set(JoinState::Joining(error));
                context.run_later(REJOIN_PAUSE, Self::join);
            }
        }));
    }

    fn fail(&mut self, error: StoreError, context: &mut Context<Self>) {
        self.status.set(JoinState::Failed(error));
        context.stop();
    }

    fn poll(&mut self, context: &mut Context<Self>) {
        let Some(current) = &mut self.current else { return };
        current.reporting = current.reports.len();
        let poll = Poll {
            member: current.joined,
            working: current.working.iter().copied().collect(),
            reports: current.reports.clone(),
        };
        let joined = poll.member;
        self.polls += 1;
        let (number, answer) =
            (self.polls, self.master.call(Request::Poll(poll), Instant::now() + CALL_TIMEOUT));
        context.spawn(answer.into_actor(self).map(move |answer, agent, context| {
            if agent.polls == number {
                agent.polled(answer, context);
            } else if let Ok(Response::Orders(orders)) = answer {
                agent.discard(joined, orders);
            }
        }));
    }

    fn polled(&mut self, answer: Answer, context: &mut Context<Self>) {
        let Some(current) = &mut self.current else { return };
        match answer {
            Ok(Response::Orders(orders)) => {
                current.reports.drain(..current.reporting);
                self.begin(orders, context);
                self.poll(context);
            }
            Err(RpcError::Refused(Refusal::UnknownStore)) => {
                // A store that is being dropped has left on purpose.
                if self.status.failure().is_some() {
                    return context.stop();
                }
                tracing::warn!("the cluster has given this store up; rejoining with fresh memory");
                self.status.set(JoinState::Joining(StoreError::new("the store is rejoining")));
                for audit in current.audits.drain(..) {
                    context.cancel_future(audit);
                }
                // Unmapping gigabytes takes too long for this thread.
                let old = self.current.take();
                let released = spawn_blocking(|| drop(old)).into_actor(self);
                context.spawn(released.map(|_, agent, context| agent.join(context)));
            }
            Err(error @ RpcError::Refused(Refusal::StoreRemoved)) => {
                self.fail(StoreError::new(error), context);
            }
            unanswered => {
                tracing::debug!(?unanswered, "a poll failed");
                context.run_later(RETRY_PAUSE, Self::poll);
            }
        }
    }

    fn begin(&mut self, orders: Vec<Order>, context: &mut Context<Self>) {
        let Some(current) = &mut self.current else { return };
        let (joined, segments) = (current.joined, current.segments.clone());
        let is_new = |order: &Order| match order {
            Order::Fence(epoch) => current.working.insert(OrderId::Fence(*epoch)),
            Order::Copy(order) => current.working.insert(OrderId::Copy(order.replica)),
            Order::Discard(..) => true,
        };
        let orders: Vec<Order> = orders.into_iter().filter(is_new).collect();
        let mut jobs: BTreeMap<DiskId, Vec<Job>> = BTreeMap::new();
        for order in orders {
            match order {
                Order::Fence(epoch) => {
                    self.carry_out(joined, fence(self.engine.clone(), epoch), context);
                }
                Order::Discard(..) => self.discard(joined, vec![order]),
                Order::Copy(CopyOrder { replica, size, path }) => {
                    let (disk, memory, source) = match path {
                        CopyPath::Demote { from, to } => (to, from, None),
                        CopyPath::Promote { disk, from, checksum, to } => {
                            (disk, to, Some((from, checksum)))
                        }
                        CopyPath::Pull { route, from, to } => {
                            let (engine, segments) = (self.engine.clone(), segments.clone());
                            let pull = move || segments.pull(&engine, size, (&route, &from), &to);
                            let copying = copy(replica, self.pull_permits.clone(), pull);
                            self.carry_out(joined, copying, context);
                            continue;
                        }
                    };
                    jobs.entry(disk).or_default().push(Job {
                        makes: replica,
                        size,
                        memory,
                        source,
                    });
                }
            }
        }
        for (id, jobs) in jobs {
            let Some(disk) = self.disk(id) else {
                let failed = jobs.iter().map(|job| Report::Copied(job.makes, Copied::Failed));
                self.carry_out(joined, std::future::ready(failed.collect()), context);
                continue;
            };
            for batch in disk.start(&segments, jobs) {
                self.carry_out(joined, batch, context);
            }
        }
    }

    /// Carries out only the discards among `orders`. The leader sends those once, so unlike other
    /// orders they are taken even from the answer to a superseded poll.
    fn discard(&self, joined: Joined, orders: Vec<Order>) {
        if self.current.as_ref().is_none_or(|now| now.joined != joined) {
            return;
        }
        for order in orders {
            if let Order::Discard(id, replicas) = order
                && let Some(disk) = self.disk(id)
            {
                disk.discard(replicas);
            }
        }
    }

    fn disk(&self, id: DiskId) -> Option<&Arc<Disk>> {
        self.disks.iter().find(|disk| disk.id() == id)
    }

    fn carry_out(
        &self,
        joined: Joined,
        work: impl Future<Output = Vec<Report>> + 'static,
        context: &mut Context<Self>,
    ) {
        let work = work.into_actor(self);
        context
            .spawn(work.map(move |reports, agent, context| agent.finish(joined, reports, context)));
    }

    fn finish(&mut self, joined: Joined, reports: Vec<Report>, context: &mut Context<Self>) {
        let Some(current) = self.current.as_mut().filter(|now| now.joined == joined) else {
            return;
        };
        for report in reports {
            current.working.remove(&report.order());
            current.reports.push(report);
        }
        // An open poll with reports is answered soon, and the next carries these. One without is a
        // long poll, so supersede it.
        if current.reporting == 0 {
            self.poll(context);
        }
    }
}

impl Actor for Agent {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        self.join(context);
    }
}

async fn fence(engine: Engine, epoch: Epoch) -> Vec<Report> {
    while !engine.fence(epoch) {
        tokio::time::sleep(FENCE_CHECK).await;
    }
    vec![Report::Fenced(epoch)]
}

async fn copy(
    replica: ReplicaId,
    permits: Arc<Semaphore>,
    pull: impl FnOnce() -> Result<(), StoreError> + Send + 'static,
) -> Vec<Report> {
    let _permit = permits.acquire().await;
    let outcome = match spawn_blocking(pull).await.map_err(StoreError::new).flatten() {
        Ok(()) => Copied::InMemory,
        Err(error) => {
            tracing::debug!(%replica, %error, "a copy failed");
            Copied::Failed
        }
    };
    vec![Report::Copied(replica, outcome)]
}

/// Offers `segments` until a leader takes or refuses them.
async fn offer(
    config: &StoreConfig,
    engine: &Engine,
    master: &MasterClient,
    segments: &Segments,
    disks: &[DiskOffer],
    status: &StatusWatch,
) -> Result<(Joined, Address), StoreError> {
    let mut has_warned = false;
    loop {
        let cause = match advertised(config, engine).await {
            Err(error) => error,
            Ok(address) => {
                let join = Join {
                    address: address.clone(),
                    incarnation: engine.incarnation(),
                    host: config.host.clone(),
                    labels: config.labels.clone(),
                    segments: segments.offers(),
                    disks: disks.to_vec(),
                };
                match master.call(Request::Join(join), Instant::now() + CALL_TIMEOUT).await {
                    Ok(Response::Joined(joined)) => return Ok((joined, address)),
                    Ok(_) => return Err(StoreError::new("the master did not answer the join")),
                    Err(
                        error @ (RpcError::NoLeader(_)
                        | RpcError::TimedOut
                        | RpcError::Refused(Refusal::Busy(_))),
                    ) => StoreError::new(error),
                    Err(error) => return Err(StoreError::new(error)),
                }
            }
        };
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!("waiting to join: {cause}");
        }
        status.set(JoinState::Joining(cause));
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

/// The engine's address or, if it listens on every interface, the one that leads to the masters.
async fn advertised(config: &StoreConfig, engine: &Engine) -> Result<Address, StoreError> {
    let listening = engine.address().ok_or_else(|| StoreError::new("the store has stopped"))?;
    let anywhere = config.listen.host().parse().ok().filter(IpAddr::is_unspecified);
    let Some(anywhere) = anywhere.filter(|_| config.advertise.is_none()) else {
        return Ok(listening);
    };
    let masters = config.masters.clone();
    let route = spawn_blocking(move || {
        masters.as_slice().iter().find_map(|master| {
            // Connecting a datagram socket picks the route and sends nothing.
            let socket = UdpSocket::bind((anywhere, 0)).ok()?;
            socket.connect((master.host(), master.port())).ok()?;
            socket.local_addr().ok()
        })
    });
    let local = route.await.ok().flatten().ok_or_else(|| {
        StoreError::new(format!(
            "there is no route to {}; check it, or set --advertise",
            config.masters
        ))
    })?;
    Ok(SocketAddr::new(local.ip().to_canonical(), listening.port()).into())
}
