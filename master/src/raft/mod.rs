//! One member of the Raft group, with no socket, disk or clock of its own.
//!
//! A [`Node`] is handed requests, [`Input`]s and ticks. After any number of them, [`Node::flush`]
//! does the work that they share and leaves [`Effect`]s to carry out, in order. The server and the
//! simulator both drive it this way.

mod election;
mod group;
mod health;
mod leading;
mod log;
mod logger;
mod membership;
mod message;
mod pending_replies;
#[cfg(test)]
mod protocol_1_tests;
mod ready;
mod snapshots;
mod state_machine;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use kvmesh_protocol::wire::ClusterId;
use kvmesh_protocol::{MasterId, Member, Response, StoreId, View};
use raft::eraftpb::{Entry, HardState};
use raft::{RaftState, RawNode, StateRole};

use self::election::Election;
pub(crate) use self::group::Group;
pub(crate) use self::health::Health;
use self::leading::Office;
use self::log::Log;
pub(crate) use self::message::PeerMessage;
use self::ready::Unwritten;
use self::snapshots::Snapshots;
pub(crate) use self::snapshots::{LoadedSnapshot, SnapshotMeta};
use self::state_machine::StateMachine;
pub(crate) use self::state_machine::apply_entry;
use crate::state::{Now, Snapshot, State};
use crate::{MasterConfig, MasterError};

/// The time between calls of [`Node::tick`], and so between a busy leader's heartbeats. Timeouts
/// count ticks, and missed ticks are not made up, so a master that was itself stalled blames nobody.
pub(crate) const TICK: Duration = Duration::from_millis(50);

const MAX_APPEND_BYTES: u64 = 256 << 10;
const MAX_APPENDS_IN_FLIGHT: usize = 128;

/// Names an open request.
pub(crate) type RequestId = u64;

/// What a master starts from.
pub(crate) struct Recovered {
    pub snapshot: LoadedSnapshot,
    pub hard_state: HardState,
    /// The log after the image.
    pub entries: Vec<Entry>,
}

impl Recovered {
    pub fn new(snapshot: LoadedSnapshot) -> Self {
        Self { snapshot, hard_state: HardState::default(), entries: Vec::new() }
    }
}

/// Something that happened outside.
pub(crate) enum Input {
    Message(MasterId, PeerMessage),
    /// The connection on which this master sent to us has closed.
    Disconnected(MasterId),
    /// A message to this master was dropped.
    Unreachable(MasterId),
    StoreDisconnected(StoreId),
    /// Every [`Append`] up to this number is synced.
    Written(u64),
    SnapshotSaved {
        index: u64,
        bytes: u64,
    },
    SnapshotSent {
        to: MasterId,
        term: u64,
        delivered: bool,
    },
    /// A leader's snapshot is on disk and loaded.
    SnapshotReceived {
        from: MasterId,
        term: u64,
        snapshot: Box<LoadedSnapshot>,
    },
    Reloaded {
        attempt: u64,
        state: Result<Box<State>, MasterError>,
    },
}

/// One atomic, synced write to the log.
pub(crate) struct Append {
    pub number: u64,
    /// The received snapshot at this index first replaces the whole log.
    pub installed: Option<u64>,
    /// They replace any that are at or after their first index.
    pub entries: Vec<Entry>,
    pub hard_state: HardState,
}

/// Work for the disk, to be begun in order.
pub(crate) enum DiskWork {
    Append(Append),
    /// The saved snapshot at this index replaces the log up to there.
    Compact(u64),
    /// Builds the state at `index` from the snapshot and the log.
    Reload {
        attempt: u64,
        index: u64,
    },
}

/// Something to do outside.
pub(crate) enum Effect {
    Send(MasterId, PeerMessage),
    Reply(RequestId, Response),
    /// Answers every open request with this view.
    Redirect(View),
    Disk(DiskWork),
    SaveSnapshot(SnapshotMeta, Snapshot),
    SendSnapshot {
        to: MasterId,
        term: u64,
        meta: SnapshotMeta,
        chunks: Snapshot,
    },
    /// Frees a state, which takes too long for the serving thread.
    Discard(Box<State>),
    /// [`Node::group`] or [`Node::dismissed`] has changed.
    GroupChanged,
}

/// See the module.
pub(crate) struct Node {
    id: MasterId,
    raw: RawNode<Log>,
    durable: bool,
    ticks: u64,
    /// The last entry that is committed and in our own log on disk. The group is as of this entry.
    applied: u64,
    group: Group,
    /// Addresses from the configuration, which outrank those in the log.
    addresses: Vec<Member>,
    regrouped_at: u64,
    dismissed: BTreeSet<MasterId>,
    replica: StateMachine,
    election: Election,
    office: Option<Office>,
    unwritten: VecDeque<Unwritten>,
    /// A commit index is written only along with something else, unless this is set.
    must_write_commit: bool,
    snapshots: Snapshots,
    /// The tick until which a stopping master waits for its successor.
    leaving_until: Option<u64>,
    random: fastrand::Rng,
    effects: VecDeque<Effect>,
    failure: Option<MasterError>,
    /// A planted bug, for the simulator to find.
    #[cfg(test)]
    pub replies_before_commit: bool,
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
            group: Group::default(),
            addresses: config.peers.clone(),
            regrouped_at: 0,
            dismissed: BTreeSet::new(),
            replica: StateMachine::new(state, &meta),
            election: Election::default(),
            office: None,
            unwritten: VecDeque::new(),
            must_write_commit: false,
            snapshots: Snapshots::new(config, meta.index, bytes),
            leaving_until: None,
            random: fastrand::Rng::with_seed(seed),
            effects: VecDeque::new(),
            failure: None,
            #[cfg(test)]
            replies_before_commit: false,
        };
        node.regroup(meta.group);
        node.process_ready();
        while node.catch_up() {
            node.trim_log();
        }
        node.dismissed = node.group.retired().clone();
        node.await_first_election();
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
            Input::Reloaded { attempt, state } => self.on_reloaded(attempt, state),
        }
    }

    pub fn tick(&mut self) {
        self.propose_decided();
        self.ticks += 1;
        self.dismiss_retired();
        if self.office.is_some() {
            self.tick_office();
        } else {
            self.tick_election();
        }
    }

    /// Emits the writes and messages that are ready, so that they need not wait for a flush to
    /// apply entries. A flush does this too.
    pub fn hand_out(&mut self) {
        self.process_ready();
    }

    /// Does a bounded amount of work, and says whether there is more to do at once.
    pub fn flush(&mut self, now: Now) -> bool {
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
        behind || deciding || self.has_follow_up()
    }

    /// Whether the last entries applied have made the next flush useful.
    fn has_follow_up(&self) -> bool {
        self.replica.is_behind(self.applied) || self.may_take_over() || self.may_change_group()
    }

    pub fn next_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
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
            members: self.group.members().collect(),
        }
    }

    pub fn leader(&self) -> Option<MasterId> {
        Some(self.raw.raft.leader_id).filter(|id| *id != raft::INVALID_ID)
    }

    /// The cluster's id, once that is committed.
    pub fn cluster(&self) -> Option<ClusterId> {
        self.replica.cluster
    }

    pub fn group(&self) -> &Group {
        &self.group
    }

    /// The removed members that may now be told to stop.
    pub fn dismissed(&self) -> &BTreeSet<MasterId> {
        &self.dismissed
    }

    /// Whether this master has known a leader since it started.
    pub fn has_been_led(&self) -> bool {
        self.election.last_leader.is_some()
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
