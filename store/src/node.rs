//! The actor that keeps a store's membership and carries out the leader's orders.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorContext, ActorFutureExt, AsyncContext, Context, SpawnHandle, WrapFuture};
use kvmesh_protocol::link::{Answer, Link, LinkError};
use kvmesh_protocol::wire::{Address, Epoch};
use kvmesh_protocol::{
    Copied, CopyOrder, CopyPath, DiskId, DiskOffer, Join, Joined, Order, OrderId, Poll, Refusal,
    ReplicaId, Report, Request, Response,
};
use kvmesh_transfer::Engine;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::disk::{self, Disk, Job};
use crate::segments::Segments;
use crate::{Bulletin, PULL_WORKERS, Standing, StoreConfig, StoreError};

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const REJOIN_PAUSE: Duration = Duration::from_secs(2);
const FENCE_CHECK: Duration = Duration::from_millis(20);

/// The state of one membership.
struct Membership {
    member: Joined,
    segments: Arc<Segments>,
    working: BTreeSet<OrderId>,
    /// Kept until a poll that carried them is answered.
    reports: Vec<Report>,
    /// How many of `reports` the latest poll carries.
    reporting: usize,
    /// The audits of the disks, which end with the membership.
    audits: Vec<SpawnHandle>,
}

pub(crate) struct Node {
    config: Arc<StoreConfig>,
    engine: Engine,
    link: Link,
    bulletin: Arc<Bulletin>,
    /// The memory for the first membership, set aside before the node starts.
    first_segments: Option<Segments>,
    /// Unlike memory, these are offered again in each membership.
    disks: Vec<Arc<Disk>>,
    membership: Option<Membership>,
    /// Counts polls, so that only the answer to the latest starts work.
    polls: u64,
    pull_turns: Arc<Semaphore>,
}

impl Node {
    pub fn new(
        config: StoreConfig,
        engine: Engine,
        link: Link,
        segments: Segments,
        disks: Vec<Arc<Disk>>,
        bulletin: Arc<Bulletin>,
    ) -> Self {
        let (config, first_segments) = (Arc::new(config), Some(segments));
        Self {
            config,
            engine,
            link,
            bulletin,
            first_segments,
            disks,
            membership: None,
            polls: 0,
            pull_turns: Arc::new(Semaphore::new(PULL_WORKERS)),
        }
    }

    fn join(&mut self, context: &mut Context<Self>) {
        let (config, engine, ready) =
            (self.config.clone(), self.engine.clone(), self.first_segments.take());
        let (link, bulletin, first) = (self.link.clone(), self.bulletin.clone(), ready.is_some());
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
            let (member, address) =
                offer(&config, &engine, &link, &segments, &disks, &bulletin).await?;
            Ok((member, address, Arc::new(segments)))
        };
        context.spawn(joining.into_actor(self).map(move |joined, node, context| match joined {
            Ok((member, address, segments)) => {
                tracing::info!(%address, cluster = %member.cluster, "joined");
                node.bulletin.post(Standing::Member(member, address));
                let audit =
                    |disk| disk::keep_tidy(disk, node.link.clone(), member).into_actor(node);
                let audits = node.disks.iter().map(|it| context.spawn(audit(it.clone()))).collect();
                let (working, reports) = Default::default();
                node.membership =
                    Some(Membership { member, segments, working, reports, reporting: 0, audits });
                node.poll(context);
            }
            Err(error) if first => node.fail(error, context),
            // Its settings have worked before. The old memory may still be in use, or the network
            // not yet whole.
            Err(error) => {
                tracing::warn!("cannot rejoin yet: {error}");
                node.bulletin.post(Standing::Joining(error));
                context.run_later(REJOIN_PAUSE, Self::join);
            }
        }));
    }

    fn fail(&mut self, error: StoreError, context: &mut Context<Self>) {
        self.bulletin.post(Standing::Failed(error));
        context.stop();
    }

    fn poll(&mut self, context: &mut Context<Self>) {
        let Some(membership) = &mut self.membership else { return };
        membership.reporting = membership.reports.len();
        let poll = Poll {
            member: membership.member,
            working: membership.working.iter().copied().collect(),
            reports: membership.reports.clone(),
        };
        let member = poll.member;
        self.polls += 1;
        let (number, answer) =
            (self.polls, self.link.call(Request::Poll(poll), Instant::now() + CALL_TIMEOUT));
        context.spawn(answer.into_actor(self).map(move |answer, node, context| {
            if node.polls == number {
                node.polled(answer, context);
            } else if let Ok(Response::Orders(orders)) = answer {
                node.discard(member, orders);
            }
        }));
    }

    fn polled(&mut self, answer: Answer, context: &mut Context<Self>) {
        let Some(membership) = &mut self.membership else { return };
        match answer {
            Ok(Response::Orders(orders)) => {
                membership.reports.drain(..membership.reporting);
                self.begin(orders, context);
                self.poll(context);
            }
            Err(LinkError::Refused(Refusal::UnknownStore)) => {
                // A store that is being dropped has left on purpose.
                if matches!(*self.bulletin.standing.lock(), Standing::Failed(_)) {
                    return context.stop();
                }
                tracing::warn!("the cluster has given this store up; rejoining with fresh memory");
                self.bulletin.post(Standing::Joining(StoreError::new("the store is rejoining")));
                for audit in membership.audits.drain(..) {
                    context.cancel_future(audit);
                }
                // Unmapping gigabytes takes too long for this thread.
                let old = self.membership.take();
                let released = spawn_blocking(|| drop(old)).into_actor(self);
                context.spawn(released.map(|_, node, context| node.join(context)));
            }
            Err(error @ LinkError::Refused(Refusal::StoreRemoved)) => {
                self.fail(StoreError::new(error), context);
            }
            unanswered => {
                tracing::debug!(?unanswered, "a poll failed");
                context.run_later(RETRY_PAUSE, Self::poll);
            }
        }
    }

    fn begin(&mut self, orders: Vec<Order>, context: &mut Context<Self>) {
        let Some(membership) = &mut self.membership else { return };
        let (member, segments) = (membership.member, membership.segments.clone());
        let is_new = |order: &Order| match order {
            Order::Fence(epoch) => membership.working.insert(OrderId::Fence(*epoch)),
            Order::Copy(order) => membership.working.insert(OrderId::Copy(order.replica)),
            Order::Discard(..) => true,
        };
        let orders: Vec<Order> = orders.into_iter().filter(is_new).collect();
        let mut jobs: BTreeMap<DiskId, Vec<Job>> = BTreeMap::new();
        for order in orders {
            match order {
                Order::Fence(epoch) => {
                    self.carry_out(member, fence(self.engine.clone(), epoch), context);
                }
                Order::Discard(..) => self.discard(member, vec![order]),
                Order::Copy(CopyOrder { replica, size, path }) => {
                    let (disk, memory, source) = match path {
                        CopyPath::Demote { from, to } => (to, from, None),
                        CopyPath::Promote { disk, from, checksum, to } => {
                            (disk, to, Some((from, checksum)))
                        }
                        CopyPath::Pull { route, from, to } => {
                            let (engine, segments) = (self.engine.clone(), segments.clone());
                            let pull = move || segments.pull(&engine, size, (&route, &from), &to);
                            let copying = copy(replica, self.pull_turns.clone(), pull);
                            self.carry_out(member, copying, context);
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
                self.carry_out(member, std::future::ready(failed.collect()), context);
                continue;
            };
            for batch in disk.start(&segments, jobs) {
                self.carry_out(member, batch, context);
            }
        }
    }

    /// Carries out only the discards of an answer that came too late. Unlike other orders they are
    /// sent once, and stay true for as long as the membership lasts.
    fn discard(&self, member: Joined, orders: Vec<Order>) {
        if self.membership.as_ref().is_none_or(|now| now.member != member) {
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
        member: Joined,
        work: impl Future<Output = Vec<Report>> + 'static,
        context: &mut Context<Self>,
    ) {
        let work = work.into_actor(self);
        context
            .spawn(work.map(move |reports, node, context| node.finish(member, reports, context)));
    }

    fn finish(&mut self, member: Joined, reports: Vec<Report>, context: &mut Context<Self>) {
        let Some(membership) = self.membership.as_mut().filter(|now| now.member == member) else {
            return;
        };
        for report in reports {
            membership.working.remove(&report.order());
            membership.reports.push(report);
        }
        // A poll with reports is answered soon. One without may be kept waiting, so replace it.
        if membership.reporting == 0 {
            self.poll(context);
        }
    }
}

impl Actor for Node {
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
    turns: Arc<Semaphore>,
    pull: impl FnOnce() -> Result<(), StoreError> + Send + 'static,
) -> Vec<Report> {
    let _turn = turns.acquire().await;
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
    link: &Link,
    segments: &Segments,
    disks: &[DiskOffer],
    bulletin: &Bulletin,
) -> Result<(Joined, Address), StoreError> {
    let mut complained = false;
    loop {
        let obstacle = match advertised(config, engine).await {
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
                match link.call(Request::Join(join), Instant::now() + CALL_TIMEOUT).await {
                    Ok(Response::Joined(member)) => return Ok((member, address)),
                    Ok(_) => return Err(StoreError::new("the master did not answer the join")),
                    Err(
                        error @ (LinkError::NoLeader(_)
                        | LinkError::TimedOut
                        | LinkError::Refused(Refusal::Busy(_))),
                    ) => StoreError::new(error),
                    Err(error) => return Err(StoreError::new(error)),
                }
            }
        };
        if !std::mem::replace(&mut complained, true) {
            tracing::warn!("waiting to join: {obstacle}");
        }
        bulletin.post(Standing::Joining(obstacle));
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
        StoreError(format!("there is no route to {}; check it, or set --advertise", config.masters))
    })?;
    Ok(SocketAddr::new(local.ip().to_canonical(), listening.port()).into())
}
