//! The actor that keeps a store in its cluster and carries out the leader's orders.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use actix::{Actor, ActorContext, ActorFutureExt, AsyncContext, Context, SpawnHandle, WrapFuture};
use kvmesh_protocol::wire::Added;
use kvmesh_protocol::wire::Epoch;
use kvmesh_protocol::{
    Copied, CopyOrder, CopyPath, DiskId, Joined, Order, OrderId, Poll, Refusal, ReplicaId, Report,
    Request, Response,
};
use kvmesh_rpc::{Answer, MasterClient, RpcError};
use kvmesh_transfer::{Cancel, Engine};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::disk::{self, Disk, Job};
use crate::joining::{CALL_TIMEOUT, Joiner, RETRY_PAUSE};
use crate::metrics::Copying;
use crate::policy::PolicyClient;
use crate::segments::Segments;
use crate::status::{JoinState, StatusWatch};
use crate::{StoreConfig, StoreError};

/// The replicas that a store pulls at once.
pub(crate) const PULL_WORKERS: usize = 8;
const FENCE_CHECK: Duration = Duration::from_millis(20);

/// The state that lasts from a join until the leader gives the store up.
struct CurrentJoin {
    joined: Joined,
    segments: Arc<Segments>,
    /// The orders in progress, with what each copy will count for.
    working: BTreeMap<OrderId, Option<Copying>>,
    /// Kept until a poll that carried them is answered.
    reports: Vec<Report>,
    /// How many of `reports` the latest poll carries.
    reporting: usize,
    /// The audits of the disks and the long poll for the policy, which end when the leader gives the
    /// store up.
    tasks: Vec<SpawnHandle>,
    /// Stops the pulls at that moment too.
    given_up: Cancel,
}

pub(crate) struct Agent {
    config: Arc<StoreConfig>,
    engine: Engine,
    master: MasterClient,
    status: Arc<StatusWatch>,
    /// The memory for the first join, set aside before the agent starts.
    first_segments: Option<Segments>,
    /// These are offered again at each join.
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

    fn policy(&self) -> PolicyClient {
        let team = self.config.team.clone();
        PolicyClient { master: self.master.clone(), engine: self.engine.clone(), team }
    }

    /// `was` is the registration that this process has had with `segments`, if any.
    fn join(&mut self, segments: Arc<Segments>, was: Option<Joined>, context: &mut Context<Self>) {
        let joiner = Joiner {
            config: self.config.clone(),
            engine: self.engine.clone(),
            master: self.master.clone(),
            policy: self.policy(),
            status: self.status.clone(),
            disks: self.disks.iter().map(|disk| disk.offer()).collect(),
        };
        let joining = joiner.run(segments, was).into_actor(self);
        context.spawn(joining.map(move |outcome, agent, context| match outcome {
            Ok((joined, address, segments)) => {
                agent.status.set(JoinState::Joined(joined, address));
                let audit =
                    |disk| disk::keep_tidy(disk, agent.master.clone(), joined).into_actor(agent);
                let mut tasks: Vec<_> =
                    agent.disks.iter().map(|it| context.spawn(audit(it.clone()))).collect();
                tasks.push(context.spawn(agent.policy().follow().into_actor(agent)));
                let (working, reports, reporting, given_up) = Default::default();
                agent.current = Some(CurrentJoin {
                    joined,
                    segments,
                    working,
                    reports,
                    reporting,
                    tasks,
                    given_up,
                });
                agent.poll(context);
            }
            Err(error) => agent.fail(error, context),
        }));
    }

    fn rejoin(&mut self, context: &mut Context<Self>) {
        let Some(old) = self.current.take() else { return };
        tracing::warn!("the cluster has given this store up; asking to return");
        self.status.set(JoinState::Joining(StoreError::new("the store is rejoining")));
        old.given_up.cancel();
        for task in old.tasks {
            context.cancel_future(task);
        }
        self.join(old.segments, Some(old.joined), context);
    }

    fn fail(&mut self, error: StoreError, context: &mut Context<Self>) {
        self.status.set(JoinState::Failed(error));
        context.stop();
    }

    fn poll(&mut self, context: &mut Context<Self>) {
        let Some(current) = &mut self.current else { return };
        current.reporting = current.reports.len();
        let faults: Vec<_> = self.disks.iter().filter_map(|disk| disk.fault()).collect();
        let poll = Poll {
            member: current.joined,
            working: current.working.keys().copied().collect(),
            reports: current.reports.clone(),
            disk_faults: Added(Some(faults).filter(|faults| !faults.is_empty())),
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
        let denial = answer.as_ref().err().filter(|error| error.is_denial()).map(StoreError::new);
        if let (None, Some(denial)) =
            (std::mem::replace(&mut *self.status.denial.lock(), denial.clone()), denial)
        {
            tracing::warn!("the masters turn this store away: {denial}");
        }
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
                self.rejoin(context);
            }
            Err(error @ RpcError::Refused(Refusal::StoreRemoved)) => {
                self.fail(StoreError::new(error), context);
            }
            unanswered => {
                tracing::debug!(?unanswered, "a poll failed");
                self.status.counters.count_failed_poll();
                context.run_later(RETRY_PAUSE, Self::poll);
            }
        }
    }

    fn begin(&mut self, orders: Vec<Order>, context: &mut Context<Self>) {
        let Some(current) = &mut self.current else { return };
        let (joined, segments) = (current.joined, current.segments.clone());
        let given_up = current.given_up.clone();
        let is_new = |order: &Order| match order {
            Order::Fence(epoch) => current.working.insert(OrderId::Fence(*epoch), None).is_none(),
            Order::Copy(order) => {
                let copying = Copying::new(&order.path, order.size);
                current.working.insert(OrderId::Copy(order.replica), Some(copying)).is_none()
            }
            Order::Discard(..) => true,
        };
        let orders: Vec<Order> = orders.into_iter().filter(is_new).collect();
        let mut jobs: BTreeMap<DiskId, Vec<Job>> = BTreeMap::new();
        for order in orders {
            match order {
                Order::Fence(epoch) => {
                    let fencing = fence(self.engine.clone(), Arc::downgrade(&segments), epoch);
                    self.carry_out(joined, fencing, context);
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
                            let cancel = given_up.clone();
                            let pull =
                                move || segments.pull(&engine, size, (&route, &from), &to, &cancel);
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
            if let Some(Some(copying)) = current.working.remove(&report.order())
                && let Report::Copied(_, outcome) = &report
            {
                self.status.counters.count_copy(copying, outcome);
            }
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
        let segments = self.first_segments.take().expect("an actor starts once");
        self.join(Arc::new(segments), None, context);
    }
}

/// It holds `segments` weakly, because a return waits for those who hold them.
async fn fence(engine: Engine, segments: Weak<Segments>, epoch: Epoch) -> Vec<Report> {
    let is_fenced_from_earlier_runs =
        || segments.upgrade().is_none_or(|segments| segments.is_fenced_from_earlier_runs(epoch));
    while !(engine.fence(epoch) && is_fenced_from_earlier_runs()) {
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
