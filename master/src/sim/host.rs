//! A master's machine: the process around the node, and a disk that forgets what was not synced.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use kvmesh_protocol::{MasterId, Member, Response};
use raft::eraftpb::{Entry, HardState};

use super::Bug;
use super::world::{Caller, Event, Party, Wake, World, member};
use crate::raft::{
    Append, DiskWork, Effect, Input, LoadedSnapshot, Node, Recovered, RequestId, SnapshotMeta,
    TICK, apply_entry,
};
use crate::state::Snapshot;
use crate::storage::stream;
use crate::{EvictionPolicy, MasterConfig, MasterError};

pub const WRITER_TIMEOUT_MS: u64 = 500;
pub const LOST_AFTER_MS: u64 = 2000;

type File = Rc<[u8]>;

#[derive(Clone)]
pub enum Local {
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
    config: MasterConfig,
    disk: Disk,
    /// None while the process is down.
    pub node: Option<Box<Node>>,
    run: u64,
    pub paused_until_ms: u64,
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

    fn finish_oldest(&mut self) -> Option<Result<Input, Local>> {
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
                Some(Err(Local::Reloaded { attempt, file, entries }))
            }
        }
    }
}

impl Host {
    fn load(&self, file: &[u8]) -> LoadedSnapshot {
        stream::read(file, io::sink(), &self.config.settings).unwrap()
    }

    pub fn is_idle(&self) -> bool {
        self.disk.unsynced.is_empty()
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
        config.settings.writer_timeout = Duration::from_millis(WRITER_TIMEOUT_MS);
        // The default policy's model is most of a small snapshot, and of a run's time.
        if self.random.u8(..16) > 0 {
            config.settings.eviction = EvictionPolicy::Lru;
        }
        let LoadedSnapshot { meta, mut state, .. } = LoadedSnapshot::initial(&config);
        let files = [(meta.index, to_file(&meta, state.snapshot()))].into();
        let disk = Disk { snapshot: meta.index, files, ..Disk::default() };
        let open = BTreeMap::new();
        let host =
            Host { config, disk, node: None, run: 0, paused_until_ms: 0, open, last_request_id: 0 };
        self.hosts.insert(id, host);
        self.start(id);
    }

    pub fn start(&mut self, id: MasterId) {
        let Some(host) = self.hosts.get_mut(&id).filter(|host| host.node.is_none()) else { return };
        let recovered = Recovered {
            snapshot: host.load(&host.disk.files[&host.disk.snapshot]),
            hard_state: host.disk.hard_state.clone(),
            entries: host.disk.entries.clone(),
        };
        match Node::new(&host.config, recovered, self.random.u64(..)) {
            Ok(mut node) => {
                node.replies_before_commit = self.bug == Some(Bug::ReplyBeforeCommit);
                (host.node, host.paused_until_ms) = (Some(Box::new(node)), 0);
            }
            Err(error) => return self.ledger.broken(format!("master {id} cannot start: {error}")),
        }
        let ms = self.random.u64(..50);
        self.locally(id, ms, Local::Tick);
    }

    /// Ends the process. Some of its last writes may have reached the disk all the same.
    pub fn crash(&mut self, id: MasterId) {
        let Some(host) = self.hosts.get_mut(&id) else { return };
        for _ in 0..self.random.usize(..=host.disk.unsynced.len()) {
            host.disk.finish_oldest();
        }
        if !std::mem::take(&mut host.disk.unsynced).is_empty() {
            self.ledger.count("crashes that dropped writes");
        }
        (host.node, host.run) = (None, host.run + 1);
        host.open.clear();
        // A killed process closes its connections, and a machine that loses power does not.
        if self.random.bool() {
            for other in self.hosts.keys().copied().collect::<Vec<_>>() {
                let ms = self.delay_ms();
                self.locally(other, ms, Local::Disconnected(id));
            }
        }
    }

    pub fn deliver(&mut self, id: MasterId, event: Event) {
        let now = self.now();
        let Some(host) = self.hosts.get_mut(&id) else { return };
        let Some(node) = &mut host.node else { return };
        if let Some(ms) = host.paused_until_ms.checked_sub(self.now_ms + 1) {
            return self.after(ms + 1, event);
        }
        let input = match event {
            Event::Call(_, caller, request) => {
                host.last_request_id += 1;
                host.open.insert(host.last_request_id, caller);
                node.request(host.last_request_id, &request, now);
                None
            }
            Event::Message { from, .. } if node.dismissed().contains(&from) => {
                self.hosts.remove(&from);
                None
            }
            Event::Message { from, message, .. } => Some(Input::Message(from, message)),
            Event::Local { run, local, .. } if run == host.run => self.happen(id, local),
            _ => None,
        };
        if let Some(input) = input {
            self.node(id).input(input, now);
        }
        // The server, too, flushes only once its mailbox is empty.
        if !self.has_mishap() {
            while self.node(id).flush(now) {}
            self.perform_effects(id);
        }
    }

    fn node(&mut self, id: MasterId) -> &mut Node {
        self.hosts.get_mut(&id).and_then(|host| host.node.as_mut()).expect("it is running")
    }

    fn locally(&mut self, id: MasterId, ms: u64, local: Local) {
        if let Some(host) = self.hosts.get(&id) {
            self.after(ms, Event::Local { id, run: host.run, local });
        }
    }

    fn happen(&mut self, id: MasterId, local: Local) -> Option<Input> {
        let host = self.hosts.get_mut(&id)?;
        match local {
            Local::Tick => {
                self.node(id).tick();
                self.locally(id, TICK.as_millis() as u64, Local::Tick);
                if self.random.u8(..32) == 0 {
                    self.audit(id);
                }
                None
            }
            Local::DiskDone => match host.disk.finish_oldest()? {
                Ok(input) => Some(input),
                Err(reloaded) => {
                    let ms = self.random.u64(1..600);
                    self.locally(id, ms, reloaded);
                    None
                }
            },
            Local::Saved(index, file) => {
                self.ledger.count("snapshots saved");
                let bytes = file.len() as u64;
                host.disk.files.insert(index, file);
                Some(Input::SnapshotSaved { index, bytes })
            }
            Local::Sent { to, term, delivered } => {
                Some(Input::SnapshotSent { to, term, delivered })
            }
            Local::Received { from, term, file } => {
                self.ledger.count("snapshots received");
                let snapshot = Box::new(host.load(&file));
                host.disk.files.insert(snapshot.meta.index, file);
                Some(Input::SnapshotReceived { from, term, snapshot })
            }
            Local::Reloaded { attempt, file, entries } => {
                self.ledger.count("reloads");
                let mut state = host.load(&file).state;
                let replayed: Result<(), MasterError> =
                    entries.iter().try_for_each(|entry| apply_entry(&mut state, entry));
                Some(Input::Reloaded { attempt, state: replayed.map(|()| state) })
            }
            Local::Disconnected(peer) => Some(Input::Disconnected(peer)),
        }
    }

    fn perform_effects(&mut self, id: MasterId) {
        if let Some(error) = self.node(id).failure().cloned() {
            return self.ledger.broken(format!("master {id} stopped: {error}"));
        }
        while let Some(effect) = self.node(id).next_effect() {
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
                    self.ledger.count("deposed leaders");
                }
                Effect::Disk(work) => {
                    host.disk.unsynced.push_back(work);
                    let ms = self.delay_ms();
                    self.locally(id, ms, Local::DiskDone);
                }
                Effect::SaveSnapshot(meta, chunks) => {
                    let ms = self.random.u64(1..300);
                    self.locally(id, ms, Local::Saved(meta.index, to_file(&meta, chunks)));
                }
                Effect::SendSnapshot { to, term, meta, chunks } => {
                    let is_cut = self.cuts.contains(&(Party::Master(id), Party::Master(to)));
                    let (delivered, ms) = (!is_cut && !self.has_mishap(), self.random.u64(1..300));
                    if delivered {
                        let file = to_file(&meta, chunks);
                        self.locally(to, ms, Local::Received { from: id, term, file });
                    }
                    let ms = ms + self.delay_ms();
                    self.locally(id, ms, Local::Sent { to, term, delivered });
                }
                Effect::Discard(_) | Effect::GroupChanged => {}
            }
        }
    }

    fn answer(&mut self, id: MasterId, (task, wait): Caller, response: Response) {
        let wake = Event::Wake(task, Wake { wait, response: Some(response) });
        self.transmit(Party::Master(id), Party::Task(task), wake);
    }

    /// Checks a master's catalog, and that it equals any other that was seen at the same entry.
    fn audit(&mut self, id: MasterId) -> Option<(u64, u64)> {
        let (entry, state) = self.hosts.get_mut(&id)?.node.as_mut()?.inspect()?;
        if let Err(cause) = state.check_invariants() {
            self.ledger.broken(format!("master {id}'s catalog is unsound: {cause}"));
        }
        let digest = state.digest();
        if *self.ledger.digests.entry(entry).or_insert(digest) != digest {
            self.ledger.broken(format!("master {id} differs from another at entry {entry:?}"));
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
    }
}
