//! A master's machine: the process around the node, and a disk that forgets what was not synced.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kvmesh_protocol::{MasterId, Member, Request, Response};
use raft::eraftpb::{Entry, HardState};

use super::Bug;
use super::world::{Caller, Endpoint, Event, Wake, World, member};
use crate::catalog::ClusterVersion;
use crate::raft::{
    Append, DiskWork, Driver, Effect, Input, LoadedSnapshot, Next, Node, Recovered, RequestId,
    SnapshotMeta, TICK, apply_entry, step,
};
use crate::state::{HostId, Now, Snapshot};
use crate::storage::stream::{self, StreamError};
use crate::{EvictionPolicy, MasterConfig, MasterError};

pub const WRITER_TIMEOUT_MS: u64 = 500;
pub const LOST_AFTER_MS: u64 = 2000;
const REQUESTS_PER_STEP: usize = 2;
/// A client's calls come from each of these hosts in turn, so that it can stand for a crowd. Some
/// of them have a store.
const CALLING_HOSTS: u64 = 7;

type File = Rc<[u8]>;

#[derive(Clone)]
pub enum HostEvent {
    Tick,
    /// The disk finishes its oldest piece of work.
    DiskDone,
    Saved(u64, File),
    Sent {
        to: MasterId,
        term: u64,
        delivered: bool,
    },
    Received {
        from: MasterId,
        term: u64,
        file: File,
    },
    Reloaded {
        attempt: u64,
        file: File,
        entries: Vec<Entry>,
    },
    Disconnected(MasterId),
    /// The last step left work to do.
    Step,
    VersionAsked {
        to: MasterId,
        asked_at: Duration,
    },
    VersionAnswered {
        from: MasterId,
        asked_at: Duration,
        version: Option<ClusterVersion>,
    },
}

#[derive(Default)]
struct Disk {
    hard_state: HardState,
    snapshot: u64,
    files: BTreeMap<u64, File>,
    /// They follow the snapshot.
    entries: Vec<Entry>,
    unsynced: VecDeque<DiskWork>,
}

pub struct Host {
    pub config: MasterConfig,
    disk: Disk,
    /// None while the process is down.
    pub node: Option<Box<Node>>,
    run: u64,
    pub paused_until_ms: u64,
    /// Requests that the node has not been given yet.
    waiting: VecDeque<(Caller, Arc<Request>)>,
    open: BTreeMap<RequestId, Caller>,
    last_request_id: RequestId,
}

fn to_file(meta: &SnapshotMeta, chunks: Snapshot) -> File {
    let mut bytes = Vec::new();
    stream::write(&mut bytes, meta, chunks, || false).unwrap();
    bytes.into()
}

impl Disk {
    fn append(&mut self, Append { installed, entries, hard_state, .. }: Append) {
        if let Some(index) = installed {
            self.entries.clear();
            self.switch_to(index);
        }
        if let Some(first) = entries.first() {
            self.entries.truncate((first.index - self.snapshot - 1) as usize);
        }
        self.entries.extend(entries);
        self.hard_state = hard_state;
    }

    fn switch_to(&mut self, snapshot: u64) {
        self.snapshot = snapshot;
        self.entries.retain(|entry| entry.index > snapshot);
        self.files.retain(|index, _| *index >= snapshot);
    }

    fn finish_oldest(&mut self) -> Option<Result<Input, HostEvent>> {
        match self.unsynced.pop_front()? {
            DiskWork::Append(append) => {
                let number = append.number;
                self.append(append);
                Some(Ok(Input::Written(number)))
            }
            DiskWork::Compact(index) => {
                self.switch_to(index);
                None
            }
            DiskWork::Reload { attempt, index } => {
                let entries = self.entries[..(index - self.snapshot) as usize].to_vec();
                let file = self.files[&self.snapshot].clone();
                Some(Err(HostEvent::Reloaded { attempt, file, entries }))
            }
        }
    }
}

impl Host {
    fn load(&self, file: &[u8]) -> Result<LoadedSnapshot, MasterError> {
        stream::read(file, io::sink(), &self.config.settings).map_err(|error| match error {
            StreamError::Content(error) => error,
            other => panic!("{other}"),
        })
    }

    pub fn is_idle(&self) -> bool {
        self.disk.unsynced.is_empty()
    }
}

/// Drives one master's node, as the server does.
struct Process<'a> {
    world: &'a mut World,
    id: MasterId,
}

impl Driver for Process<'_> {
    fn node(&mut self) -> &mut Node {
        self.world.node(self.id)
    }

    fn now(&self) -> Now {
        self.world.now()
    }

    fn serve_requests(&mut self) -> bool {
        let now = self.now();
        let host = self.world.hosts.get_mut(&self.id).expect("it is running");
        let node = host.node.as_mut().expect("it is running");
        // The server serves for a slice of time, so it too may leave some for the next step.
        for (caller, request) in host.waiting.drain(..host.waiting.len().min(REQUESTS_PER_STEP)) {
            host.last_request_id += 1;
            host.open.insert(host.last_request_id, caller);
            let from = HostId::of(&format!("store-{}", caller.1 % CALLING_HOSTS));
            let origin = crate::state::Origin { host: Some(from), prefix: None };
            node.request_from(origin, host.last_request_id, &request, now);
        }
        !host.waiting.is_empty()
    }

    fn perform(&mut self, effect: Effect) {
        self.world.perform(self.id, effect);
    }
}

impl World {
    /// With no founders, it waits to join.
    pub fn add_host(&mut self, id: MasterId, founders: Vec<Member>) {
        let mut config = MasterConfig::new(member(id).address);
        (config.id, config.join, config.peers) = (id, founders.is_empty(), founders);
        config.data_dir = Some("simulated".into());
        config.snapshot_after_bytes = self.random.choice([4000, 20_000, 100_000]).unwrap();
        config.retained_log_bytes = self.random.choice([0, 4000, 100_000]).unwrap();
        config.settings.suspect_after = Duration::from_millis(LOST_AFTER_MS / 3);
        config.settings.lost_after = Duration::from_millis(LOST_AFTER_MS);
        config.settings.memory_kept_for = Duration::from_millis(2 * LOST_AFTER_MS);
        config.settings.writer_timeout = Duration::from_millis(WRITER_TIMEOUT_MS);
        config.settings.defer_bookkeeping = self.random.u8(..4) > 0;
        config.settings.max_cluster_version = self.any_release().cap();
        // The default policy's model is most of a small snapshot, and of a run's time.
        if self.random.u8(..16) > 0 {
            config.settings.eviction = EvictionPolicy::Lru;
        }
        let LoadedSnapshot { meta, mut state, .. } = LoadedSnapshot::initial(&config);
        let files = [(meta.index, to_file(&meta, state.snapshot()))].into();
        let disk = Disk { snapshot: meta.index, files, ..Disk::default() };
        let open = BTreeMap::new();
        let host = Host {
            config,
            disk,
            node: None,
            run: 0,
            paused_until_ms: 0,
            waiting: VecDeque::new(),
            open,
            last_request_id: 0,
        };
        self.hosts.insert(id, host);
        self.start(id);
    }

    pub fn start(&mut self, id: MasterId) {
        let Some(host) = self.hosts.get_mut(&id).filter(|host| host.node.is_none()) else { return };
        let node = host.load(&host.disk.files[&host.disk.snapshot]).and_then(|snapshot| {
            let (hard_state, entries) = (host.disk.hard_state.clone(), host.disk.entries.clone());
            Node::new(
                &host.config,
                Recovered { snapshot, hard_state, entries },
                self.random.u64(..),
            )
        });
        match node {
            Ok(mut node) => {
                node.replies_before_commit = self.bug == Some(Bug::ReplyBeforeCommit);
                (host.node, host.paused_until_ms) = (Some(Box::new(node)), 0);
            }
            Err(error) => return self.on_master_failed(id, &error),
        }
        let ms = self.random.u64(..50);
        self.schedule(id, ms, HostEvent::Tick);
    }

    /// Ends the process. Some of its last writes may have reached the disk all the same.
    pub fn crash(&mut self, id: MasterId) {
        self.note_release(id);
        let Some(host) = self.hosts.get_mut(&id) else { return };
        for _ in 0..self.random.usize(..=host.disk.unsynced.len()) {
            host.disk.finish_oldest();
        }
        if !std::mem::take(&mut host.disk.unsynced).is_empty() {
            self.oracle.count("crashes that dropped writes");
        }
        (host.node, host.run) = (None, host.run + 1);
        host.open.clear();
        host.waiting.clear();
        // A killed process closes its connections, and a machine that loses power does not.
        if self.random.bool() {
            for other in self.hosts.keys().copied().collect::<Vec<_>>() {
                let ms = self.delay_ms();
                self.schedule(other, ms, HostEvent::Disconnected(id));
            }
        }
    }

    pub fn deliver(&mut self, id: MasterId, event: Event) {
        let now = self.now();
        let Some(host) = self.hosts.get_mut(&id) else { return };
        let Some(node) = &host.node else { return };
        if let Some(ms) = host.paused_until_ms.checked_sub(self.now_ms + 1) {
            return self.after(ms + 1, event);
        }
        let input = match event {
            Event::Call(_, caller, request) => {
                host.waiting.push_back((caller, request));
                None
            }
            Event::Message { from, .. } if node.dismissed().contains(&from) => {
                self.note_release(from);
                self.hosts.remove(&from);
                None
            }
            Event::Message { from, message, .. } => Some(Input::Message(from, message)),
            Event::Host { run, local, .. } if run == host.run => self.handle_host_event(id, local),
            _ => None,
        };
        if let Some(input) = input {
            self.node(id).input(input, now);
        }
        // As in the server, several events may share one step.
        if !self.has_glitch() {
            self.step_master(id);
        }
    }

    fn step_master(&mut self, id: MasterId) {
        let raises = self.node(id).version_raises;
        let next = step(&mut Process { world: self, id });
        if self.node(id).version_raises > raises {
            let members = self.node(id).group().ids().collect();
            self.check_raise(members);
        }
        match next {
            Ok(Next::Soon) => self.schedule(id, 0, HostEvent::Step),
            Ok(Next::OnEvent | Next::Stop) => {}
            Err(error) => self.on_master_failed(id, &error),
        }
    }

    fn node(&mut self, id: MasterId) -> &mut Node {
        self.hosts.get_mut(&id).and_then(|host| host.node.as_mut()).expect("it is running")
    }

    fn schedule(&mut self, id: MasterId, ms: u64, local: HostEvent) {
        if let Some(host) = self.hosts.get(&id) {
            self.after(ms, Event::Host { id, run: host.run, local });
        }
    }

    fn handle_host_event(&mut self, id: MasterId, local: HostEvent) -> Option<Input> {
        let host = self.hosts.get_mut(&id)?;
        match local {
            HostEvent::Tick => {
                self.node(id).tick();
                self.schedule(id, TICK.as_millis() as u64, HostEvent::Tick);
                if self.random.u8(..32) == 0 {
                    self.audit(id);
                }
                None
            }
            HostEvent::DiskDone => match host.disk.finish_oldest()? {
                Ok(input) => Some(input),
                Err(reloaded) => {
                    let ms = self.random.u64(1..600);
                    self.schedule(id, ms, reloaded);
                    None
                }
            },
            HostEvent::Saved(index, file) => {
                self.oracle.count("snapshots saved");
                let bytes = file.len() as u64;
                host.disk.files.insert(index, file);
                Some(Input::SnapshotSaved { index, bytes })
            }
            HostEvent::Sent { to, term, delivered } => {
                Some(Input::SnapshotSent { to, term, delivered })
            }
            HostEvent::Received { from, term, file } => {
                let snapshot = match host.load(&file) {
                    Ok(snapshot) => Box::new(snapshot),
                    // The server, too, drops a snapshot that it is too old to read.
                    Err(MasterError::LaterRelease(_)) => return None,
                    Err(error) => panic!("{error}"),
                };
                self.oracle.count("snapshots received");
                host.disk.files.insert(snapshot.meta.index, file);
                Some(Input::SnapshotReceived { from, term, snapshot })
            }
            HostEvent::Reloaded { attempt, file, entries } => {
                self.oracle.count("reloads");
                let mut state = host.load(&file).expect("it is its own snapshot").state;
                let replayed: Result<(), MasterError> =
                    entries.iter().try_for_each(|entry| apply_entry(&mut state, entry));
                Some(Input::Reloaded { attempt, state: replayed.map(|()| state) })
            }
            HostEvent::Step => None,
            HostEvent::VersionAsked { to, asked_at } => {
                let (version, ms) = (self.ask_version(id, to), self.delay_ms());
                self.schedule(id, ms, HostEvent::VersionAnswered { from: to, asked_at, version });
                None
            }
            HostEvent::VersionAnswered { from, asked_at, version } => {
                Some(Input::VersionAnswered { from, asked_at, version })
            }
            HostEvent::Disconnected(peer) => Some(Input::Disconnected(peer)),
        }
    }

    fn perform(&mut self, id: MasterId, effect: Effect) {
        let host = self.hosts.get_mut(&id).expect("it is running");
        match effect {
            Effect::Send(to, message) => self.send(id, to, message),
            Effect::Reply(request_id, response) => match host.open.remove(&request_id) {
                Some(caller) => self.answer(id, caller, response),
                None => assert!(matches!(response, Response::View(_)), "answered twice"),
            },
            Effect::Redirect(view) => {
                let callers = std::mem::take(&mut host.open).into_values();
                callers.for_each(|it| self.answer(id, it, Response::View(view.clone())));
                self.oracle.count("deposed leaders");
            }
            Effect::Disk(work) => {
                host.disk.unsynced.push_back(work);
                let ms = self.delay_ms();
                self.schedule(id, ms, HostEvent::DiskDone);
            }
            Effect::SaveSnapshot(meta, chunks) => {
                let ms = self.random.u64(1..300);
                self.schedule(id, ms, HostEvent::Saved(meta.index, to_file(&meta, chunks)));
            }
            Effect::SendSnapshot { to, term, meta, chunks } => {
                let is_cut = self.cuts.contains(&(Endpoint::Master(id), Endpoint::Master(to)));
                let (delivered, ms) = (!is_cut && !self.has_glitch(), self.random.u64(1..300));
                if delivered {
                    let file = to_file(&meta, chunks);
                    self.schedule(to, ms, HostEvent::Received { from: id, term, file });
                }
                let ms = ms + self.delay_ms();
                self.schedule(id, ms, HostEvent::Sent { to, term, delivered });
            }
            Effect::AskVersion { to, asked_at } => {
                let ms = self.delay_ms();
                self.schedule(id, ms, HostEvent::VersionAsked { to: to.id, asked_at });
            }
            Effect::Discard(_) | Effect::GroupChanged => {}
        }
    }

    fn answer(&mut self, id: MasterId, (task, wait): Caller, response: Response) {
        let wake = Event::Wake(task, Wake { wait, response: Some(response) });
        self.transmit(Endpoint::Master(id), Endpoint::Task(task), wake);
    }

    /// Checks a master's catalog, and that it equals any other that was seen at the same entry.
    fn audit(&mut self, id: MasterId) -> Option<(u64, u64)> {
        let (entry, state) = self.hosts.get_mut(&id)?.node.as_mut()?.inspect()?;
        if let Err(cause) = state.check_invariants() {
            self.oracle.fail(format!("master {id}'s catalog is unsound: {cause}"));
        }
        let digest = state.digest();
        if *self.oracle.digests.entry(entry).or_insert(digest) != digest {
            self.oracle.fail(format!("master {id} differs from another at entry {entry:?}"));
        }
        Some(entry)
    }

    /// Whether all members of the leader's group have the same group and the same catalog.
    pub fn has_converged(&mut self) -> bool {
        let mut nodes = self.hosts.values().filter_map(|host| host.node.as_ref());
        let Some(group) = nodes.find(|it| it.is_serving()).map(|it| it.group().clone()) else {
            return false;
        };
        let entries: Vec<_> = group.ids().map(|id| self.audit(id)).collect();
        entries.iter().all(|entry| entry.is_some() && *entry == entries[0])
            && group.ids().all(|id| *self.node(id).group() == group && group.votes(id))
            && group.ids().all(|id| {
                self.node(id)
                    .inspect()
                    .is_some_and(|(_, state)| state.version() == ClusterVersion::LATEST)
            })
    }
}
