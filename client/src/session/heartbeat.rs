//! The actor that keeps a client's epochs and holds alive at the leader, and reports its traffic
//! and its bad links.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use actix::{Actor, AsyncContext, Context, WrapFuture};
use kvmesh_protocol::{LinkFault, LinkReport, Refusal, Request, Response, StoreId};
use kvmesh_rpc::{MasterClient, RpcError};

use super::epoch::EpochPool;
use super::holds::Holds;
use super::links::Links;
use crate::metrics::Counters;

const HEARTBEAT: Duration = Duration::from_millis(500);

pub(crate) struct Heartbeat {
    master: MasterClient,
    epochs: Arc<EpochPool>,
    holds: Arc<Holds>,
    counters: Arc<Counters>,
    links: Arc<Links>,
    /// The faults in the last link report, and when the next is due although they are the same.
    reported: (Vec<(StoreId, LinkFault)>, Instant),
    /// Whether this leader has refused a request that release 0.1.0 does not have.
    is_leader_old: Arc<AtomicBool>,
}

impl Heartbeat {
    pub fn new(
        master: MasterClient,
        epochs: Arc<EpochPool>,
        holds: Arc<Holds>,
        counters: Arc<Counters>,
        links: Arc<Links>,
    ) -> Self {
        let (reported, is_leader_old) = ((Vec::new(), Instant::now()), Arc::default());
        Self { master, epochs, holds, counters, links, reported, is_leader_old }
    }

    fn beat(&mut self, _: &mut Context<Self>) {
        self.holds.forget_lapsed();
        let now = Instant::now();
        let deadline = now + 2 * HEARTBEAT;
        if let Some(report) = self.counters.report() {
            self.master.send(report, deadline, drop);
        }
        self.keep_epochs(deadline);
        self.links.health.lock().expire(now);
        self.links.start_probes();
        self.report_links(now, deadline);
    }

    fn keep_epochs(&self, deadline: Instant) {
        let (all, pool) = (self.epochs.keep_all(), self.epochs.clone());
        if all.len() > 1 && !self.is_leader_old.load(Ordering::Relaxed) {
            return self.ask_flags(Request::KeepEpochs(all.clone()), deadline, move |open| {
                let ended = all.iter().zip(open).filter(|(_, is_open)| !is_open);
                ended.for_each(|(keep, _)| pool.end(keep.epoch));
            });
        }
        for (keep, pool) in all.into_iter().zip(std::iter::repeat(pool)) {
            self.master.send(Request::KeepEpoch(keep), deadline, move |answer| {
                if let Err(RpcError::Refused(Refusal::EpochEnded) | RpcError::Forgotten) = answer {
                    pool.end(keep.epoch);
                }
            });
        }
    }

    /// An idle client with sound links sends nothing.
    fn report_links(&mut self, now: Instant, deadline: Instant) {
        let Some(leader) = *self.master.leader_term().borrow() else { return };
        let (report, links) = (self.links.report(leader.cluster), self.links.clone());
        let is_due = now >= self.reported.1 && (report.is_in_use || !report.faults.is_empty());
        let is_wanted = is_due || report.faults != self.reported.0;
        if !is_wanted || self.is_leader_old.load(Ordering::Relaxed) {
            return;
        }
        if is_due {
            links.is_in_use.store(false, Ordering::Relaxed);
        }
        let faults = report.faults.clone();
        self.reported = (faults.clone(), now + LinkReport::INTERVAL);
        self.ask_flags(Request::Links(report), deadline, move |members| {
            let mut health = links.health.lock();
            for ((store, _), is_member) in faults.into_iter().zip(members) {
                health.note_membership(store, is_member, now);
            }
        });
    }

    /// Sends a request that an older leader would refuse.
    fn ask_flags(
        &self,
        request: Request,
        deadline: Instant,
        done: impl FnOnce(Vec<bool>) + Send + 'static,
    ) {
        let is_leader_old = self.is_leader_old.clone();
        self.master.send(request, deadline, move |answer| match answer {
            Ok(Response::Flags(flags)) => done(flags),
            Err(RpcError::Refused(Refusal::Invalid(_))) => {
                is_leader_old.store(true, Ordering::Relaxed);
            }
            _ => {}
        });
    }
}

impl Actor for Heartbeat {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(HEARTBEAT, Self::beat);
        let (master, holds) = (self.master.clone(), self.holds.clone());
        let (links, is_leader_old) = (self.links.clone(), self.is_leader_old.clone());
        let follow_leaders = async move {
            let (mut term, mut cluster) = (master.leader_term(), None);
            while term.changed().await.is_ok() {
                is_leader_old.store(false, Ordering::Relaxed);
                let current = term.borrow().map(|leader| leader.cluster).or(cluster);
                // Another cluster gives the same ids to other stores.
                if std::mem::replace(&mut cluster, current).is_some_and(|it| Some(it) != current) {
                    *links.health.lock() = Default::default();
                }
                holds.reassert(&master).await;
            }
        };
        context.spawn(follow_leaders.into_actor(self));
    }
}
