//! The [`Node`]: it feeds raft-rs, and connects the components that own the rest of its state.

mod elections;
pub mod health;
mod leading;
mod members;
mod ready;
mod recovery;

use std::collections::{BTreeSet, VecDeque};

use kvmesh_protocol::wire::ClusterId;
use kvmesh_protocol::{MasterId, View};
use raft::{RaftState, RawNode, StateRole};

use super::election::{self, Election};
use super::group::Group;
use super::io::{Effect, Input, Recovered};
use super::leader_state::LeaderState;
use super::log::Log;
use super::logger;
use super::membership::Membership;
use super::message::PeerMessage;
use super::snapshot_meta::LoadedSnapshot;
use super::snapshots::Snapshots;
use super::state_machine::{self, StateMachine};
use super::write_queue::WriteQueue;
use crate::catalog::ClusterVersion;
use crate::config::MasterConfig;
use crate::error::MasterError;
use crate::state::Now;

const MAX_APPEND_BYTES: u64 = 256 << 10;
const MAX_APPENDS_IN_FLIGHT: usize = 128;

/// The most log that may wait for the disk. Past it a leader refuses writes and a follower drops
/// appends.
const MAX_UNWRITTEN_BYTES: u64 = 64 << 20;

/// One member of the Raft group.
pub(crate) struct Node {
    id: MasterId,
    durable: bool,
    supported_version: ClusterVersion,
    retained_log_bytes: u64,

    raw: RawNode<Log>,
    ticks: u64,
    /// The last entry that is both committed and on our own disk. The group is as of this entry.
    applied: u64,
    machine: StateMachine,
    writes: WriteQueue,
    election: Election,
    membership: Membership,
    snapshots: Snapshots,
    leading: Option<LeaderState>,
    /// The tick until which a stopping master waits for its successor.
    leaving_until: Option<u64>,

    random: fastrand::Rng,
    effects: VecDeque<Effect>,
    failure: Option<MasterError>,
    /// A planted bug, for the simulator to find.
    #[cfg(test)]
    pub replies_before_commit: bool,
    /// How often this node has decided to raise the cluster version, for the simulator to check.
    #[cfg(test)]
    pub version_raises: u64,
}

impl Node {
    /// A follower that has replayed all that it knows to be committed.
    pub fn new(
        config: &MasterConfig,
        recovered: Recovered,
        seed: u64,
    ) -> Result<Self, MasterError> {
        let Recovered { snapshot: LoadedSnapshot { meta, state, bytes }, mut hard_state, entries } =
            recovered;
        hard_state.commit = hard_state.commit.max(meta.index);
        hard_state.term = hard_state.term.max(meta.term);
        if hard_state.commit > meta.index + entries.len() as u64 {
            return Err(MasterError::damaged("committed entries are missing from the log"));
        }
        let mut log = Log::new(RaftState::new(hard_state, meta.group.conf_state()), &meta);
        log.append(&entries);
        drop(entries);
        let raft_config = raft::Config {
            id: config.id,
            applied: meta.index,
            election_tick: election::LEASE_TICKS,
            heartbeat_tick: 1,
            pre_vote: true,
            check_quorum: true,
            // Followers learn of a commit with the next append or heartbeat.
            skip_bcast_commit: true,
            max_size_per_msg: MAX_APPEND_BYTES,
            max_inflight_msgs: MAX_APPENDS_IN_FLIGHT,
            max_committed_size_per_ready: state_machine::STEP_BYTES,
            ..raft::Config::default()
        };
        let raw =
            RawNode::new(&raft_config, log, &logger::to_tracing()).map_err(MasterError::damaged)?;
        let mut node = Self {
            id: config.id,
            raw,
            durable: config.data_dir.is_some(),
            ticks: 0,
            applied: meta.index,
            supported_version: config.settings.supported_version(),
            retained_log_bytes: config.retained_log_bytes,
            machine: StateMachine::new(state, &meta),
            writes: WriteQueue::default(),
            election: Election::new(config.id, &meta.group),
            membership: Membership::new(meta.group, config.peers.clone()),
            leading: None,
            snapshots: Snapshots::new(config, meta.index, bytes),
            leaving_until: None,
            random: fastrand::Rng::with_seed(seed),
            effects: VecDeque::new(),
            failure: None,
            #[cfg(test)]
            replies_before_commit: false,
            #[cfg(test)]
            version_raises: 0,
        };
        node.emit(Effect::GroupChanged);
        node.process_ready();
        while node.catch_up() {
            node.trim_log();
        }
        node.membership.dismiss_all();
        // The replay may have changed the group, and with it this member's turn.
        node.election = Election::new(node.id, node.group());
        node.failure.take().map_or(Ok(node), Err)
    }

    pub fn input(&mut self, input: Input, now: Now) {
        // Whatever follows may end our term, and what the state has decided must be logged in it.
        self.propose_decided();
        match input {
            Input::Message(from, PeerMessage::Raft(message)) => self.receive(from, message),
            Input::Message(_, PeerMessage::Recency(uses)) => self.absorb_recency(&uses),
            Input::Disconnected(peer) => self.on_disconnected(peer),
            Input::Unreachable(peer) => self.raw.report_unreachable(peer),
            Input::StoreDisconnected(store) => self.on_store_disconnected(store, now),
            Input::Written(number) => self.on_written(number),
            Input::SnapshotSaved { index, bytes } => self.on_snapshot_saved(index, bytes),
            Input::SnapshotSent { to, term, delivered } => {
                self.on_snapshot_sent(to, term, delivered);
            }
            Input::SnapshotReceived { from, term, snapshot } => self.install(from, term, *snapshot),
            Input::VersionAnswered { from, asked_at, version } => {
                self.on_version_answered(from, asked_at, version)
            }
            Input::Reloaded { attempt, state } => self.on_reloaded(attempt, state),
        }
    }

    pub fn tick(&mut self) {
        self.propose_decided();
        self.ticks += 1;
        if self.membership.dismiss_if_due(self.ticks, self.writes.oldest_tick()) {
            self.emit(Effect::GroupChanged);
        }
        if self.leading.is_some() {
            self.tick_leader();
        } else {
            self.tick_election();
        }
    }

    /// Does a bounded amount of work, and says whether there is more to do at once.
    pub(super) fn advance(&mut self, now: Now) -> bool {
        if self.failure.is_some() {
            return false;
        }
        self.process_ready();
        let behind = self.catch_up();
        self.campaign_if_due();
        self.take_over(now);
        let deciding = self.decide(now);
        self.save_snapshot_if_due();
        self.process_ready();
        self.release_answers();
        self.trim_log();
        let deferred = self.machine.state().is_some_and(|state| state.has_deferred());
        behind || deciding || deferred || self.has_follow_up()
    }

    /// Whether the last entries applied have made the next step useful.
    fn has_follow_up(&self) -> bool {
        self.machine.is_behind(self.applied) || self.may_take_over() || self.may_change_group()
    }

    pub(super) fn next_effect(&mut self) -> Result<Option<Effect>, MasterError> {
        self.failure.clone().map_or_else(|| Ok(self.effects.pop_front()), Err)
    }

    /// The fault after which this node must not be driven any further.
    pub fn failure(&self) -> Option<&MasterError> {
        self.failure.as_ref()
    }

    pub fn view(&self) -> View {
        View {
            id: self.id,
            cluster: self.cluster(),
            term: self.raw.raft.term,
            serving: self.is_serving(),
            leader: self.leader(),
            members: self.group().members().collect(),
        }
    }

    pub fn leader(&self) -> Option<MasterId> {
        Some(self.raw.raft.leader_id).filter(|id| *id != raft::INVALID_ID)
    }

    /// The cluster's id, once that is committed.
    pub fn cluster(&self) -> Option<ClusterId> {
        self.machine.cluster()
    }

    pub fn group(&self) -> &Group {
        self.membership.group()
    }

    /// The removed members that may now be told to stop.
    pub fn dismissed(&self) -> &BTreeSet<MasterId> {
        self.membership.dismissed()
    }

    /// Whether this master has known a leader since it started.
    pub fn has_been_led(&self) -> bool {
        self.election.has_known_leader()
    }

    /// The highest cluster version that this master can run at.
    pub fn supported_version(&self) -> ClusterVersion {
        self.supported_version
    }

    fn is_leader(&self) -> bool {
        self.raw.raft.state == StateRole::Leader
    }

    fn log(&self) -> &Log {
        self.raw.store()
    }

    fn committed(&self) -> u64 {
        self.raw.raft.raft_log.committed
    }

    fn last_index(&self) -> u64 {
        self.raw.raft.raft_log.last_index()
    }

    fn term_at(&self, index: u64) -> u64 {
        self.raw.raft.raft_log.term(index).unwrap_or(0)
    }

    fn emit(&mut self, effect: Effect) {
        self.effects.push_back(effect);
    }

    fn fail(&mut self, error: MasterError) {
        self.failure.get_or_insert(error);
    }
}
