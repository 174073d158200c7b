//! The stores that one put asks the leader not to choose.

use std::time::Instant;

use kvmesh_protocol::{Request, Route, StoreId, StoreState};
use kvmesh_transfer as transfer;

use super::call::{Call, payload};
use super::share::Failure;
use crate::Result;
use crate::session::{ANSWER_WITHIN, Endpoint, Flow, Standing};

/// The most stores that a survey probes, which is as many as the leader avoids.
const MAX_SURVEYED: usize = 256;

/// The leader still offers a store to avoid when it has no other.
pub(super) struct Avoided {
    /// Those that this call has failed to write to.
    failed: Vec<StoreId>,
    /// Those of them that would fail it again.
    hopeless: Vec<StoreId>,
    /// Those that this round began with.
    known: Vec<StoreId>,
    /// Whether some of those may work after all.
    has_hope: bool,
    /// Set once the leader has offered a store that cannot work, though some that may were avoided.
    /// From then on only stores that have failed are.
    is_narrowed: bool,
    survey: Survey,
}

#[derive(PartialEq)]
enum Survey {
    NotNeeded,
    Needed,
    Done,
}

impl Avoided {
    pub fn new() -> Self {
        let ((failed, hopeless, known), survey) = (Default::default(), Survey::NotNeeded);
        Self { failed, hopeless, known, has_hope: false, is_narrowed: false, survey }
    }

    pub fn begin_round(&mut self, call: &Call, replicas: u8) -> Result<()> {
        if self.survey == Survey::Needed {
            self.survey = Survey::Done;
            survey(call, replicas.into())?;
        }
        let health = call.session.links.health.lock();
        let may_work = |store: &StoreId| {
            health.standing(*store) != Standing::Unreachable && !self.hopeless.contains(store)
        };
        if self.is_narrowed && self.has_hope {
            self.failed.retain(|store| !may_work(store));
        }
        let troubled =
            health.troubled(if self.is_narrowed { Standing::Unreachable } else { Standing::Slow });
        let others = troubled.map(|it| it.store).filter(|it| !self.failed.contains(it));
        self.known = self.failed.iter().copied().chain(others).collect();
        self.has_hope = !self.is_narrowed && self.known.iter().any(may_work);
        Ok(())
    }

    pub fn list(&self) -> Vec<StoreId> {
        let new = self.failed.iter().filter(|store| !self.known.contains(store));
        new.chain(&self.known).copied().collect()
    }

    /// Whether the leader offered this store although it was asked not to.
    pub fn is_last_resort(&self, store: StoreId) -> bool {
        self.known.contains(&store)
    }

    /// Returns whether the objects that failed on this route have nowhere else to go.
    pub fn note_failure(&mut self, call: &Call, route: &Route, failure: &Failure) -> bool {
        if !self.failed.contains(&route.store) {
            self.failed.push(route.store);
        }
        if failure.is_permanent() && !self.hopeless.contains(&route.store) {
            self.hopeless.push(route.store);
        }
        if self.is_last_resort(route.store) {
            self.is_narrowed |= failure.is_permanent();
            return failure.is_permanent() && !self.has_hope;
        }
        let health = call.session.links.health.lock();
        // One store that falls silent is that store's trouble. One that never answered, or a second,
        // suggests a firewall, and finding each store behind it by a write would cost a stall each.
        let is_new =
            [Flow::Read, Flow::Write].iter().all(|&it| health.rate(route.store, it).is_none());
        if failure.error.kind() == transfer::ErrorKind::TimedOut
            && (is_new || health.troubled(Standing::Slow).nth(1).is_some())
            && self.survey == Survey::NotNeeded
        {
            self.survey = Survey::Needed;
        }
        false
    }
}

/// Probes the stores, all at once, and waits until enough of them have answered. The rest are
/// avoided until they answer too.
fn survey(call: &Call, wanted: usize) -> Result<()> {
    let (links, started) = (&call.session.links, Instant::now());
    let stores = payload!(call.ask(Request::Status)?, Status)?.stores;
    let mut asked = Vec::new();
    let mut health = links.health.lock();
    for store in stores.into_iter().filter(|it| it.state == StoreState::Up).take(MAX_SURVEYED) {
        asked.push(store.id);
        health
            .question(Endpoint { store: store.id, address: store.address, segment: None }, started);
    }
    drop(health);
    links.start_probes();
    for waits in 1.. {
        let health = links.health.lock();
        let count = |standing| asked.iter().filter(|&&it| health.standing(it) == standing).count();
        let is_settled = count(Standing::Good) >= wanted || count(Standing::Doubtful) == 0;
        drop(health);
        if is_settled || started.elapsed() >= ANSWER_WITHIN {
            break;
        }
        call.pause(waits)?;
    }
    Ok(())
}
