//! The leader's decisions, and what it knows beside the log.

mod afterwork;
mod edits;
mod epochs;
mod holds;
mod members;
mod placement;
mod polls;
mod puts;
mod reads;
mod repair;
mod report;
mod room;
mod routes;
mod sweep;
mod targets;
mod tiering;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use kvmesh_protocol::wire::ClusterId;
use kvmesh_protocol::{Refusal, ReplicaId, Request, Response, StoreId};

use self::afterwork::AnsweredLookup;
use self::holds::Holds;
use self::members::Watch;
pub use self::reads::Use;
use self::reads::Uses;
use self::repair::Repair;
use self::report::Totals;
use self::targets::Targets;
use self::tiering::Shield;
use crate::catalog::Space;
use crate::catalog::record::{CLUSTER_VERSION, ENTRY, MediumId, Record, WriterId};
use crate::eviction::Slot;
use crate::state::{Answer, Gate, Now, State};

/// How often the clocks of all stores and writers are looked at.
const ROUND: Duration = Duration::from_millis(40);

/// A longer gap between calls means that this process stood still. It says nothing about others.
const LONGEST_GAP: Duration = Duration::from_millis(500);

/// What an answer must wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Proof {
    Nothing,
    /// That no other leader has changed what it says.
    Leadership,
    /// That, and that all it rests on is replicated.
    Replication,
}

type Outcome = Result<Response, Refusal>;

/// All of it is lost with the leadership, and none of it is needed for safety.
pub struct Leader {
    /// Set while this master leads.
    cluster: Option<ClusterId>,
    term: u64,
    rng: Rng,
    /// How long it has been leading and running. All timeouts are on this clock.
    now: Duration,
    last_call: Duration,
    unix_ms: u64,
    next_round: Duration,
    /// How many records the open entry had when this call began.
    decided_before: u64,

    writers_heard: BTreeMap<WriterId, Duration>,
    watches: BTreeMap<StoreId, Watch>,
    disks_away_since: BTreeMap<MediumId, Duration>,
    /// Built when needed, and dropped when out of date.
    targets: Option<Arc<Targets>>,
    /// Stores whose memory or disks were used in this call.
    pressed: BTreeSet<StoreId>,
    /// Stores that may have new orders since this call began.
    stirred: BTreeSet<StoreId>,

    answered_lookup: Option<AnsweredLookup>,
    holds: Holds,
    shields: BTreeMap<ReplicaId, Shield>,
    /// Objects that the evictor passes over because they are about to reach a disk.
    spared: BTreeSet<Slot>,
    sweep_at: Slot,
    may_exceed_quota: bool,
    repair: Repair,
    pub uses: Uses,
    totals: Totals,
}

impl Default for Leader {
    fn default() -> Self {
        Self {
            cluster: None,
            term: 0,
            rng: Rng::with_seed(0),
            now: Duration::ZERO,
            last_call: Duration::ZERO,
            unix_ms: 0,
            next_round: Duration::ZERO,
            decided_before: 0,
            writers_heard: BTreeMap::new(),
            watches: BTreeMap::new(),
            disks_away_since: BTreeMap::new(),
            targets: None,
            pressed: BTreeSet::new(),
            stirred: BTreeSet::new(),
            answered_lookup: None,
            holds: Holds::default(),
            shields: BTreeMap::new(),
            spared: BTreeSet::new(),
            sweep_at: 0,
            may_exceed_quota: false,
            repair: Repair::default(),
            uses: Uses::default(),
            totals: Totals::default(),
        }
    }
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

impl State {
    /// Starts deciding, once the whole inherited log is applied. `fresh` becomes the cluster's id
    /// if the log has none. Every store and writer counts as heard from now.
    pub fn take_over(&mut self, term: u64, fresh: ClusterId, seed: u64, now: Now) {
        self.step_down();
        if self.catalog.cluster.is_none() {
            self.decide(Record::Founded { cluster: fresh, version: CLUSTER_VERSION });
        }
        self.leader = Leader {
            cluster: self.catalog.cluster,
            term,
            rng: Rng::with_seed(seed),
            last_call: now.monotonic,
            writers_heard: self.catalog.writers.keys().map(|&id| (id, Duration::ZERO)).collect(),
            watches: self.catalog.stores.keys().map(|&id| (id, Watch::default())).collect(),
            ..Leader::default()
        };
    }

    /// Stops deciding. Holds end, and parked polls and whatever was not taken are dropped.
    ///
    /// If a record that it decided may never commit, this state must be replaced by a reloaded one.
    pub fn step_down(&mut self) {
        self.do_afterwork();
        self.release_all_holds();
        self.lower_shields(Duration::MAX);
        while let Some(&slot) = self.leader.spared.first() {
            self.stop_sparing(slot);
        }
        self.leader = Leader::default();
        self.decided = Default::default();
        self.entries.clear();
        self.answers.clear();
    }

    /// Decides one request. Its answer comes from [`State::take_answers`]: at once, or for a poll
    /// perhaps after a later call.
    pub fn handle(&mut self, request_id: u64, request: &Request, now: Now) {
        if !self.begin_call(now) {
            let refusal = Refusal::Busy("this master is not leading; ask the leader".into());
            return self.answer(request_id, Response::Refused(refusal), Proof::Nothing);
        }
        let mut proof = Proof::Replication;
        let mut under = |needed| proof = needed;
        let outcome = match request {
            Request::OpenEpoch => self.open_epoch(),
            Request::KeepEpoch(keep) => {
                under(Proof::Nothing);
                self.keep_epoch(keep.epoch, keep.settled_below).map(|_| Response::Done)
            }
            Request::EndEpoch(keep) => Ok(self.close_epoch(keep)),
            Request::Reserve(reserve) => self.reserve(reserve),
            Request::Commit(commit) => self.commit(commit),
            Request::Edit(edit) => self.edit(edit),
            Request::Locate(locate) => self.locate(locate).map(|(located, needed)| {
                under(needed);
                Response::Located(located)
            }),
            Request::Confirm(confirm) => {
                under(Proof::Leadership);
                self.confirm(confirm)
            }
            Request::Rehold(rehold) => {
                under(Proof::Nothing);
                self.rehold(rehold)
            }
            Request::Release(holds) => {
                under(Proof::Nothing);
                self.release(holds)
            }
            Request::List(list) => {
                under(Proof::Leadership);
                Ok(Response::Page(self.list(list)))
            }
            Request::Stat { namespace, keys } => {
                under(Proof::Leadership);
                self.stat(namespace, keys)
            }
            &Request::Unreachable(cluster, store) => {
                under(Proof::Nothing);
                Ok(self.doubt(cluster, store))
            }
            Request::Status => {
                under(Proof::Leadership);
                Ok(Response::Status(Box::new(self.describe())))
            }
            Request::Namespaces => {
                under(Proof::Leadership);
                Ok(Response::Namespaces(self.namespaces()))
            }
            Request::ChangeNamespace(name, change) => self.change_namespace(name, *change),
            Request::ChangeStore(change) => self.change_store(*change),
            Request::Join(join) => self.join(join),
            Request::Poll(poll) => match self.poll(request_id, poll) {
                Ok(()) => return self.end_call(),
                Err(refusal) => Err(refusal),
            },
            Request::CheckDisk(check) => self.check_disk(check),
            Request::Leave(member) => Ok(self.leave(*member)),
            Request::Moved(traffic) => {
                under(Proof::Nothing);
                self.count_traffic(traffic)
            }
            Request::View | Request::ChangeMember(_) => {
                Err(Refusal::Invalid("the catalog does not know the Raft group".into()))
            }
        };
        match outcome {
            Ok(response) => self.answer(request_id, response, proof),
            Err(refusal @ (Refusal::Invalid(_) | Refusal::Busy(_))) => {
                self.answer(request_id, Response::Refused(refusal), Proof::Nothing);
            }
            // The caller gives up its epoch or its memory on the strength of these.
            Err(refusal) => self.answer(request_id, Response::Refused(refusal), Proof::Replication),
        }
        self.end_call();
    }

    /// Runs the timers, and one bounded step of each background task. Call it at least every
    /// 50 ms, and again soon if it returns true.
    pub fn tick(&mut self, now: Now) -> bool {
        if !self.begin_call(now) {
            return false;
        }
        if self.leader.now >= self.leader.next_round {
            self.leader.next_round = self.leader.now + ROUND;
            self.leader.targets = None;
            self.watch_writers();
            self.watch_stores();
            self.end_long_polls();
            self.watch_namespaces();
            self.lower_shields(self.leader.now);
        }
        let more = self.lapse_holds()
            | self.expire_step()
            | self.sweep_step()
            | self.trim_step()
            | self.repair_step()
            | self.drain_step();
        self.end_call();
        more
    }

    /// A store's connection closed. It is suspect until it polls again.
    pub fn store_disconnected(&mut self, store: StoreId, now: Now) {
        if self.begin_call(now) {
            self.lose_touch(store);
            self.end_call();
        }
    }

    /// Advances the clock, if this master leads.
    fn begin_call(&mut self, now: Now) -> bool {
        self.do_afterwork();
        let leader = &mut self.leader;
        leader.now += now.monotonic.saturating_sub(leader.last_call).min(LONGEST_GAP);
        leader.last_call = leader.last_call.max(now.monotonic);
        leader.unix_ms = millis(now.unix);
        leader.decided_before = self.decided.len();
        leader.cluster.is_some()
    }

    fn end_call(&mut self) {
        while let Some(store) = self.leader.pressed.pop_first() {
            self.do_afterwork();
            self.move_between_tiers(store);
        }
        self.send_orders();
        // Only between calls, so that the records of one request commit together.
        if self.decided.is_full() {
            self.entries.push_back(self.decided.take(ENTRY));
        }
    }

    fn decide(&mut self, record: Record) {
        self.decided.push(&record);
        self.catalog.apply(record, Space::Taken).expect("a leader's records fit its own catalog");
    }

    fn answer(&mut self, request_id: u64, response: Response, proof: Proof) {
        // The commit of a record decided in this call proves what a ReadIndex round would.
        let logged = self.decided.len() > self.leader.decided_before;
        let gate = match proof {
            Proof::Nothing => Gate::default(),
            Proof::Leadership => Gate { committed: false, read_index: true },
            Proof::Replication => Gate { committed: true, read_index: !logged },
        };
        self.answers.push(Answer { request_id, response, gate });
    }

    fn own_cluster(&self) -> ClusterId {
        self.leader.cluster.expect("only a leader decides")
    }
}
