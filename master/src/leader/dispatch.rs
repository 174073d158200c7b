//! One term of leadership: its clock, and the routing of requests and ticks to the components.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use kvmesh_protocol::wire::ClusterId;
use kvmesh_protocol::{
    self as protocol, NamespaceStatus, PrefixStatus, Refusal, Request, Response, Status,
};

use super::components::Components;
use super::context::{Context, Dirty, Handled, TIMER_PERIOD, millis};
use super::liveness::StoreLiveness;
use super::output::{Answer, Consistency, Output, RequestId};
use super::placement::HostId;
use super::requests::{disk_faults, edits, links, polls, puts, reads, status, stores, teams};
use super::stats::Stats;
use super::writers::Writers;
use crate::catalog::record::Record;
use crate::catalog::{Catalog, ClusterVersion};
use crate::settings::Settings;

/// A longer gap between calls means that this process was stalled. The excess is not counted, so
/// that a stalled leader does not time out healthy stores and writers.
const LONGEST_GAP: Duration = Duration::from_millis(500);

/// The time, as the caller's clocks have it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    /// Since any fixed moment. It drives timeouts.
    pub monotonic: Duration,
    /// Since 1970. It drives only expiry, which has to outlast this process.
    pub unix: Duration,
}

/// What is known of the caller of a request.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    /// Its host. Only with this do its reads count towards making an object hot.
    pub host: Option<HostId>,
    /// The prefix of its credential, which has been checked to allow the request.
    pub prefix: Option<Arc<str>>,
}

pub struct Leader {
    settings: Settings,
    cluster: ClusterId,
    term: u64,
    rng: Rng,
    /// See [`Context::now`].
    elapsed: Duration,
    last_call: Duration,
    timers_due: Duration,
    liveness: StoreLiveness,
    stats: Stats,
    output: Output,
    parts: Components,
}

impl Leader {
    /// `fresh` becomes the cluster's id if the catalog has none yet.
    pub fn new(
        catalog: &mut Catalog,
        settings: Settings,
        term: u64,
        fresh: ClusterId,
        seed: u64,
        now: Now,
    ) -> Self {
        let mut leader = Self {
            cluster: catalog.cluster().map_or(fresh, Into::into),
            term,
            rng: Rng::with_seed(seed),
            elapsed: Duration::ZERO,
            last_call: now.monotonic,
            timers_due: Duration::ZERO,
            liveness: StoreLiveness::new(catalog, &settings),
            stats: Stats::default(),
            output: Output::default(),
            parts: Components { writers: Writers::new(catalog), ..Components::default() },
            settings,
        };
        if catalog.cluster().is_none() {
            // The other founders may run an older release, so every cluster starts at the first.
            let founded = Record::Founded { cluster: fresh.into(), version: ClusterVersion::FIRST };
            leader.call(catalog, now, |cx, _| cx.decide(founded));
        }
        leader
    }

    /// Undoes this leader's unlogged effects on the catalog.
    pub fn step_down(mut self, catalog: &mut Catalog) {
        self.parts.holds.release_all(catalog);
        self.parts.tiering.unprotect_all(catalog);
        self.parts.reclaimer.unskip_all(catalog);
    }

    pub fn handle(
        &mut self,
        catalog: &mut Catalog,
        id: RequestId,
        request: &Request,
        from: Origin,
        now: Now,
    ) {
        self.call(catalog, now, |cx, parts| {
            if let (Request::Confirm(confirm), Some(host)) = (request, from.host) {
                parts.spread.note_reads(cx, host, confirm);
            }
            let (response, needs) = match route(cx, parts, id, request, from.prefix) {
                Ok(Some(answer)) => answer,
                Ok(None) => return,
                Err(refusal @ (Refusal::Invalid(_) | Refusal::Busy(_))) => {
                    (Response::Refused(refusal), Consistency::Local)
                }
                // These make the caller give up its epoch or its memory, so they must be true.
                Err(refusal) => (Response::Refused(refusal), Consistency::Replicated),
            };
            cx.output.answer(id, response, needs);
        });
    }

    /// Checks timeouts, and runs one bounded step of each background task. Returns whether any has
    /// more to do at once.
    pub fn tick(&mut self, catalog: &mut Catalog, now: Now) -> bool {
        let mut timers_due = self.timers_due;
        let has_more = self.call(catalog, now, |cx, parts| {
            let is_due = cx.now >= timers_due;
            if is_due {
                timers_due = cx.now + TIMER_PERIOD;
                cx.liveness.review(cx.now);
                parts.placement.refresh(cx);
                parts.writers.expire(cx);
                stores::remove_lost(cx, parts);
                parts.orders.expire(cx);
                parts.gc.review_namespaces(cx);
                parts.watches.wake(cx);
                parts.tiering.expire(cx);
                parts.spread.cool_step(cx);
            }
            let has_more = parts.holds.expire_step(cx) | parts.gc.step(cx, &mut parts.reclaimer);
            let has_more = has_more | cx.stats.away.step(cx.catalog, cx.now, cx.unix_ms);
            let (repair, mut movers) = parts.repair();
            let is_repairing = repair.step(cx, &mut movers);
            if is_due && !is_repairing {
                let Components { spread, repair, placement, reclaimer, .. } = parts;
                spread.grow_step(cx, repair, placement, reclaimer);
            }
            has_more | is_repairing
        });
        self.timers_due = timers_due;
        has_more || self.parts.watches.has_due()
    }

    pub fn store_disconnected(
        &mut self,
        catalog: &mut Catalog,
        store: protocol::StoreId,
        now: Now,
    ) {
        self.call(catalog, now, |cx, parts| stores::on_disconnected(cx, parts, store.into()));
    }

    pub fn raise_version(&mut self, catalog: &mut Catalog, version: ClusterVersion, now: Now) {
        self.call(catalog, now, |cx, _| cx.decide(Record::VersionRaised(version)));
    }

    pub fn status(&mut self, catalog: &mut Catalog, now: Now) -> Status {
        self.call(catalog, now, |cx, _| status::cluster(cx))
    }

    pub fn namespaces(&self, catalog: &Catalog) -> Vec<NamespaceStatus> {
        status::namespaces(catalog, &self.stats)
    }

    pub fn prefixes(&self, catalog: &Catalog) -> Vec<PrefixStatus> {
        status::prefixes(catalog)
    }

    pub fn has_deferred(&self, catalog: &Catalog) -> bool {
        self.parts.deferred_lookup.is_some() || catalog.has_deferred()
    }

    pub fn run_deferred(&mut self, catalog: &mut Catalog, now: Now) {
        self.call(catalog, now, |_, _| {});
    }

    pub fn take_entry(&mut self, catalog: &mut Catalog) -> Option<Vec<u8>> {
        self.output.take_entry(catalog)
    }

    pub fn take_answers(&mut self, catalog: &Catalog) -> Vec<Answer> {
        // A cursor cannot point into an open entry, so its changes would be sent twice.
        if !self.output.has_open_entry() {
            self.parts.watches.answer(catalog, self.cluster, &mut self.output);
        }
        self.output.take_answers()
    }

    pub fn take_recency(&mut self) -> Option<Vec<u8>> {
        self.parts.recency.take()
    }

    /// The only way in to the components: advances the clock, finishes deferred bookkeeping, does
    /// `work`, and then revisits the stores that it marked dirty.
    fn call<T>(
        &mut self,
        catalog: &mut Catalog,
        now: Now,
        work: impl FnOnce(&mut Context, &mut Components) -> T,
    ) -> T {
        self.elapsed += now.monotonic.saturating_sub(self.last_call).min(LONGEST_GAP);
        self.last_call = self.last_call.max(now.monotonic);
        self.output.begin_call();
        let parts = &mut self.parts;
        let cx = &mut Context {
            catalog,
            settings: &self.settings,
            cluster: self.cluster,
            term: self.term,
            now: self.elapsed,
            unix_ms: millis(now.unix),
            rng: &mut self.rng,
            liveness: &mut self.liveness,
            stats: &mut self.stats,
            output: &mut self.output,
            dirty: Dirty::default(),
        };
        parts.run_deferred(cx);
        let result = work(cx, parts);
        if !cx.settings.defer_bookkeeping {
            parts.run_deferred(cx);
        }
        parts.tiering.rebalance(cx, &mut parts.reclaimer);
        parts.orders.send(cx);
        cx.output.end_call(cx.catalog);
        result
    }
}

/// Runs a request's handler, and says what its answer must wait for. A long poll is answered later.
fn route(
    cx: &mut Context,
    parts: &mut Components,
    id: RequestId,
    request: &Request,
    prefix: Option<Arc<str>>,
) -> Result<Option<(Response, Consistency)>, Refusal> {
    use Consistency::{Leadership, Local, Replicated};
    // These answers depend on holds, and must not wait for a tick to see that one has lapsed.
    if matches!(
        request,
        Request::Edit(_) | Request::Reserve(_) | Request::ReservePacked(..) | Request::Stat { .. }
    ) {
        parts.holds.expire_step(cx);
    }
    let (handled, needs): (Handled, _) = match request {
        Request::OpenEpoch => (parts.writers.open(cx, prefix).map(Response::Epoch), Replicated),
        Request::KeepEpoch(keep) => (parts.writers.keep(cx, keep).map(|_| Response::Done), Local),
        Request::KeepEpochs(epochs) => (parts.writers.keep_all(cx, epochs), Local),
        Request::EndEpoch(keep) => {
            parts.writers.close(cx, keep);
            (Ok(Response::Done), Replicated)
        }
        Request::Reserve(reserve) => (puts::reserve(cx, parts, reserve, &[]), Replicated),
        Request::ReservePacked(reserve, sizes) => {
            (puts::reserve_packed(cx, parts, reserve, sizes), Replicated)
        }
        Request::Commit(commit) => (puts::commit(cx, parts, commit), Replicated),
        Request::Edit(edit) => (edits::edit(cx, parts, edit), Replicated),
        Request::Locate(locate) => return reads::locate(cx, parts, locate).map(Some),
        Request::Confirm(confirm) => (reads::confirm(cx, parts, confirm), Leadership),
        Request::Rehold(rehold) => (reads::rehold(cx, parts, rehold), Local),
        Request::Release(holds) => (reads::release(cx, parts, holds), Local),
        Request::List(list) => (Ok(Response::Page(reads::list(cx, list))), Leadership),
        Request::Stat { namespace, keys } => (reads::stat(cx, namespace, keys), Leadership),
        Request::Unreachable(..) => (Ok(Response::Done), Local),
        Request::Links(report) => (links::report(cx, report), Local),
        Request::Status => (Ok(Response::Status(Box::new(status::cluster(cx)))), Leadership),
        Request::Namespaces => {
            (Ok(Response::Namespaces(status::namespaces(cx.catalog, cx.stats))), Leadership)
        }
        Request::ChangeNamespace(name, change) => {
            (edits::change_namespace(cx, parts, name, *change), Replicated)
        }
        Request::Prefixes => (Ok(Response::Prefixes(status::prefixes(cx.catalog))), Leadership),
        Request::ChangePrefix(prefix, change) => {
            (edits::change_prefix(cx, parts, prefix, *change), Replicated)
        }
        Request::SetCredential(credential) => (teams::set_credential(cx, credential), Replicated),
        Request::RevokeCredential(id) => (teams::revoke_credential(cx, *id), Replicated),
        Request::Credentials { with_keys } => (Ok(teams::credentials(cx, *with_keys)), Leadership),
        Request::ChangeStore(change) => (stores::change(cx, parts, *change), Replicated),
        Request::Join(join) => (stores::join(cx, parts, join), Replicated),
        Request::Poll(poll) => {
            polls::poll(cx, parts, id, poll)?;
            disk_faults::note(cx, poll);
            return Ok(None);
        }
        Request::Watch(watch) => return parts.watches.add(cx, id, watch, prefix).map(|()| None),
        Request::CheckDisk(check) => (polls::check_disk(cx, check), Replicated),
        Request::Leave(store) => (stores::leave(cx, parts, *store), Replicated),
        Request::Return(request) => (stores::come_back(cx, parts, request), Replicated),
        Request::Suspend(store) => (stores::suspend(cx, parts, *store), Replicated),
        Request::Moved(traffic) => {
            (cx.stats.count_traffic(traffic).map(|()| Response::Done), Local)
        }
        Request::View | Request::ChangeMember(_) | Request::Policy(_) => {
            return Err(Refusal::Invalid("the catalog does not answer this request".into()));
        }
    };
    Ok(Some((handled?, needs)))
}
