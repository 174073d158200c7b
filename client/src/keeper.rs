//! The actor that keeps a client's epoch and holds alive at the leader, and reports its traffic.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, AsyncContext, Context, WrapFuture};
use kvmesh_protocol::link::{Link, LinkError};
use kvmesh_protocol::{Refusal, Request};

use crate::holds::Holds;
use crate::metrics::Counters;
use crate::writer::Writer;

const HEARTBEAT: Duration = Duration::from_millis(500);

pub(crate) struct Keeper {
    pub link: Link,
    pub writer: Arc<Writer>,
    pub holds: Arc<Holds>,
    pub counters: Arc<Counters>,
}

impl Keeper {
    fn beat(&mut self, _: &mut Context<Self>) {
        self.holds.forget_lapsed();
        let deadline = Instant::now() + 2 * HEARTBEAT;
        if let Some(report) = self.counters.report() {
            self.link.send(report, deadline, drop);
        }
        let Some(epoch) = self.writer.current() else { return };
        self.link.send(Request::KeepEpoch(epoch.keep()), deadline, move |answer| {
            if let Err(LinkError::Refused(Refusal::EpochEnded) | LinkError::Forgotten) = answer {
                epoch.end();
            }
        });
    }
}

impl Actor for Keeper {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(HEARTBEAT, Self::beat);
        let (link, holds) = (self.link.clone(), self.holds.clone());
        let reassert_holds = async move {
            let mut reign = link.reign();
            while reign.changed().await.is_ok() {
                holds.reassert(&link).await;
            }
        };
        context.spawn(reassert_holds.into_actor(self));
    }
}
