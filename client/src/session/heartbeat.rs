//! The actor that keeps a client's epoch and holds alive at the leader, and reports its traffic.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, AsyncContext, Context, WrapFuture};
use kvmesh_protocol::{Refusal, Request};
use kvmesh_rpc::{MasterClient, RpcError};

use super::epoch::CurrentEpoch;
use super::holds::Holds;
use crate::metrics::Counters;

const HEARTBEAT: Duration = Duration::from_millis(500);

pub(crate) struct Heartbeat {
    pub master: MasterClient,
    pub current_epoch: Arc<CurrentEpoch>,
    pub holds: Arc<Holds>,
    pub counters: Arc<Counters>,
}

impl Heartbeat {
    fn beat(&mut self, _: &mut Context<Self>) {
        self.holds.forget_lapsed();
        let deadline = Instant::now() + 2 * HEARTBEAT;
        if let Some(report) = self.counters.report() {
            self.master.send(report, deadline, drop);
        }
        let Some(epoch) = self.current_epoch.current() else { return };
        self.master.send(Request::KeepEpoch(epoch.keep()), deadline, move |answer| {
            if let Err(RpcError::Refused(Refusal::EpochEnded) | RpcError::Forgotten) = answer {
                epoch.end();
            }
        });
    }
}

impl Actor for Heartbeat {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(HEARTBEAT, Self::beat);
        let (master, holds) = (self.master.clone(), self.holds.clone());
        let reassert_holds = async move {
            let mut term = master.leader_term();
            while term.changed().await.is_ok() {
                holds.reassert(&master).await;
            }
        };
        context.spawn(reassert_holds.into_actor(self));
    }
}
