//! Puts: reserve space at the leader, copy the bytes to the stores, and commit.

use std::collections::VecDeque;
use std::sync::Once;
use std::thread::Scope;
use std::time::{Duration, Instant};

use kvmesh_protocol::wire::Added;
use kvmesh_protocol::{
    Commit, Grant, Key, Landing, NewObject, Occupied, Parent, Pin, Placements, PutTerms, Request,
    Reserve, Reserved, Shortage, StoreState, limits,
};
use kvmesh_transfer::{self as transfer, Transport};
use tracing::debug_span;

use super::avoid::Avoided;
use super::call::{Call, Repeat, Retries, Sent, one_each, payload};
use super::copy::Outcomes;
use super::pack::{Encoding, PackedChunk, Packer};
use super::repeats::repeats;
use super::write::{Granted, Writing, Written};
use crate::session::{Handle, WriteSeq};
use crate::{Error, ErrorKind, Result, Source};

/// One reservation's worth: large enough to hide a round trip behind its copy, small enough to
/// leave the pool to others.
const CHUNK_BYTES: u64 = 128 << 20;
const CHUNK_KEYS: usize = 1024;
/// How long a put waits for missing stores, which may be rejoining a restarted master.
const JOIN_GRACE: Duration = Duration::from_secs(3);
/// The time allowed for giving back a reservation whose call has already ended.
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(5);

const BEING_WRITTEN: Error = Error::fixed(
    ErrorKind::TimedOut,
    "another writer had not finished this key by the deadline; retry, or allow a longer timeout",
);

/// One object to store.
pub struct Put<'a> {
    key: Key,
    source: Source<'a>,
    parent: Parent,
    group: Option<String>,
}

impl<'a> Put<'a> {
    /// Stores `source` under `key`. Its parent is the object before it in the batch.
    pub fn new(key: impl AsRef<str>, source: impl Into<Source<'a>>) -> Self {
        Self {
            key: key.as_ref().into(),
            source: source.into(),
            parent: Parent::Previous,
            group: None,
        }
    }

    /// Names the block before this one in its prompt, or says that there is none.
    pub fn parent(self, key: Option<&str>) -> Self {
        Self { parent: key.map_or(Parent::None, |key| Parent::Key(key.to_owned())), ..self }
    }

    /// Names the group of siblings, such as K and V, that are useless apart.
    pub fn group(self, name: impl Into<String>) -> Self {
        Self { group: Some(name.into()), ..self }
    }

    fn checked_size(&self) -> Result<u64> {
        limits::check_key(&self.key)?;
        if let Parent::Key(parent) = &self.parent {
            limits::check_key(parent)?;
        }
        limits::check_name("group", self.group.as_deref().unwrap_or_default())?;
        self.source.spans.length()
    }
}

/// What all objects of one put have in common.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PutOptions {
    /// The copies that each gets, on as many stores: 1 by default.
    pub replicas: u8,
    /// Switches a key that is in use to the new object. Otherwise the first put wins.
    pub replace: bool,
    /// How firmly the objects resist eviction.
    pub pin: Pin,
    /// How long until they expire.
    pub time_to_live: Option<Duration>,
    /// The host or store address for the first copy, in place of the client's own host.
    pub near: Option<String>,
    /// Whether a cluster with too few stores is given 3 s for more to join: true by default.
    pub wait_for_stores: bool,
    /// How the values are stored.
    pub encoding: Encoding,
}

impl Default for PutOptions {
    fn default() -> Self {
        Self {
            replicas: 1,
            replace: false,
            pin: Pin::None,
            time_to_live: None,
            near: None,
            wait_for_stores: true,
            encoding: Encoding::Plain,
        }
    }
}

impl PutOptions {
    /// Sets [`PutOptions::replicas`].
    pub fn replicas(self, replicas: u8) -> Self {
        Self { replicas, ..self }
    }

    /// Sets [`PutOptions::encoding`].
    pub fn encoding(self, encoding: Encoding) -> Self {
        Self { encoding, ..self }
    }

    /// Sets [`PutOptions::replace`].
    pub fn replace(self) -> Self {
        Self { replace: true, ..self }
    }
}

/// A key that is now readable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stored {
    /// False if the key was already in use, and kept its bytes.
    pub written: bool,
    /// What carried the first copy, if any bytes moved.
    pub transport: Option<Transport>,
}

pub(crate) fn put(handle: &Handle, puts: &[Put], options: &PutOptions) -> Vec<Result<Stored>> {
    let _span = debug_span!("put", keys = puts.len(), replicas = options.replicas).entered();
    let pieces = puts.iter().map(|put| put.source.spans.runs.len()).sum();
    let begun = Call::begin(handle, puts.len(), pieces).and_then(|call| {
        limits::check_replicas(options.replicas)?;
        Ok(call)
    });
    match begun {
        Ok(call) => PutCall::new(&call, puts, options).run(),
        Err(error) => vec![Err(error); puts.len()],
    }
}

/// Where one object stands. An unfinished one keeps the reason, to report if time runs out.
enum Progress {
    Unfinished {
        size: u64,
        last_error: Option<Error>,
    },
    Finished(Result<Stored>),
    /// A later object of the batch replaces it, so it is written only if that one fails.
    Superseded {
        size: u64,
    },
}

/// A reservation whose request or commit is on its way.
struct Chunk<'a> {
    objects: Vec<usize>,
    seq: WriteSeq,
    sent: Sent<'a>,
}

/// A chunk that was copied, with what carried each object.
type Committing<'a> = (Chunk<'a>, Vec<Option<Transport>>);

struct PutCall<'a> {
    call: &'a Call<'a>,
    puts: &'a [Put<'a>],
    options: &'a PutOptions,
    progress: Vec<Progress>,
    /// Each object that a later one replaces, and that one. The last comes first.
    repeats: Vec<(usize, usize)>,
    avoided: Avoided,
    /// Present while values are to be packed.
    packer: Option<Packer<'a>>,
    short_of_stores_since: Option<Instant>,
    /// The states of the cluster's stores, if the leader told them in this round.
    store_states: Option<Vec<StoreState>>,
}

impl<'a> PutCall<'a> {
    fn new(call: &'a Call<'a>, puts: &'a [Put<'a>], options: &'a PutOptions) -> Self {
        let progress = puts.iter().map(|put| match put.checked_size() {
            Ok(size) => Progress::Unfinished { size, last_error: None },
            Err(error) => Progress::Finished(Err(error)),
        });
        let progress = progress.collect();
        Self {
            packer: (options.encoding == Encoding::Bf16).then(|| Packer::new(call)),
            call,
            puts,
            options,
            progress,
            repeats: Vec::new(),
            avoided: Avoided::new(),
            short_of_stores_since: None,
            store_states: None,
        }
    }

    fn run(mut self) -> Vec<Result<Stored>> {
        self.supersede_repeats();
        let stopped = self.rounds().err().unwrap_or(Error::TIMED_OUT);
        self.settle_repeats();
        let results = self.progress.into_iter().map(|progress| match progress {
            Progress::Finished(result) => result,
            Progress::Unfinished { last_error, .. } => Err(stopped.clone().or_cause(last_error)),
            Progress::Superseded { .. } => Err(stopped.clone()),
        });
        let results: Vec<_> = results.collect();
        self.call.session.counters.puts.record(self.call.started, &results);
        results
    }

    fn rounds(&mut self) -> Result<()> {
        let mut rounds = Retries::new();
        loop {
            let unfinished: VecDeque<_> =
                (0..self.puts.len()).filter(|&at| self.unfinished_size(at).is_some()).collect();
            if !rounds.next_round(self.call, unfinished.len())? {
                return Ok(());
            }
            self.round(unfinished)?;
            self.settle_repeats();
        }
    }

    /// The leader grants a key to one object at a time, so writing every version of a repeated key
    /// would take a round for each. Only the last can be seen afterwards, so only it is written.
    fn supersede_repeats(&mut self) {
        if !self.options.replace || self.puts.len() < 2 {
            return;
        }
        let keys = self.puts.iter().map(|put| &*put.key).enumerate();
        self.repeats = repeats(keys.filter(|&(at, _)| self.unfinished_size(at).is_some()));
        for &(at, _) in &self.repeats {
            let size = self.unfinished_size(at).unwrap_or_default();
            self.progress[at] = Progress::Superseded { size };
        }
    }

    /// Gives superseded objects the outcome of their successors. One that is smaller than a
    /// successor that failed may still fit, and gets its own turn.
    fn settle_repeats(&mut self) {
        self.repeats.retain(|&(at, later)| {
            let (&Progress::Superseded { size }, Progress::Finished(outcome)) =
                (&self.progress[at], &self.progress[later])
            else {
                return true;
            };
            self.progress[at] = match outcome {
                Err(_) if self.puts[later].checked_size().is_ok_and(|failed| size < failed) => {
                    Progress::Unfinished { size, last_error: None }
                }
                _ => Progress::Finished(outcome.clone()),
            };
            false
        });
    }

    /// Tries each object once. While a chunk is copied, the next is reserved and the last committed.
    /// A round ends with nothing reserved, so writers that wait for space cannot deadlock.
    fn round(&mut self, mut queue: VecDeque<usize>) -> Result<()> {
        self.store_states = None;
        self.avoided.begin_round(self.call, self.options.replicas)?;
        std::thread::scope(|scope| {
            let (mut writing, mut committing) = (VecDeque::new(), None);
            let copied = self.copy_chunks(&mut queue, scope, &mut writing, &mut committing);
            // What was begun is ended even if a later chunk failed, as its keys may be stored.
            let committed = self.finish_writing(&mut writing, 0, &mut committing);
            self.finish_commit(committing).and(copied).and(committed)
        })
    }

    fn copy_chunks<'scope>(
        &mut self,
        queue: &mut VecDeque<usize>,
        scope: &'scope Scope<'scope, '_>,
        writing: &mut VecDeque<Writing<'a>>,
        committing: &mut Option<Committing<'a>>,
    ) -> Result<()>
    where
        'a: 'scope,
    {
        let (mut next, mut has_room) = (self.reserve(queue)?, true);
        while let Some((Chunk { objects, seq, mut sent }, packed)) = next {
            // A long wait must not keep what is written from being committed.
            if !writing.is_empty() && !sent.is_promptly_accepted() {
                self.finish_writing(writing, 0, committing)?;
            }
            let reserved = debug_span!("reserve", keys = objects.len())
                .in_scope(|| self.call.wait_for_write(&seq, sent, Repeat::Harmless));
            let reserved = match reserved {
                // Masters that are not all upgraded refuse packed objects, so they go plain.
                Err(error) if error.kind() == ErrorKind::Invalid && !packed.is_plain() => {
                    static WARNING: Once = Once::new();
                    WARNING.call_once(|| tracing::warn!("storing values unpacked: {error}"));
                    self.packer = None;
                    objects.iter().rev().for_each(|&at| queue.push_front(at));
                    None
                }
                reserved => reserved?,
            };
            self.call.check_may_copy()?;
            let mut refused = Vec::new();
            // If the chunk before has ended the epoch, this one could not be committed.
            let granted = match reserved.filter(|_| !seq.has_epoch_ended()) {
                Some(it) => {
                    self.granted(objects, packed, seq, payload!(it, Reserved)?, &mut refused)?
                }
                None => None,
            };
            has_room &= refused.is_empty();
            // This put's own chunks may be in the way. Asking again keeps a prompt in order.
            refused.retain(|&at| !writing.is_empty() && self.unfinished_size(at).is_some());
            refused.into_iter().rev().for_each(|at| queue.push_front(at));
            match granted {
                Some(chunk)
                    if has_room
                        && chunk.may_overlap(self.call)
                        && (!writing.is_empty()
                            || !queue.is_empty() && chunk.is_worth_a_thread()) =>
                {
                    let left = chunk.max_writing() - 1;
                    writing.push_back(chunk.start(self.call, scope));
                    next = self.reserve(queue)?;
                    self.finish_writing(writing, left, committing)?;
                }
                granted => {
                    self.finish_writing(writing, 0, committing)?;
                    next = self.reserve(queue)?;
                    if let Some(chunk) = granted {
                        self.commit(chunk.write(self.call)?, committing)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Commits chunks in order, until only `left` are being written. One that fails stops no other.
    fn finish_writing(
        &mut self,
        writing: &mut VecDeque<Writing<'a>>,
        left: usize,
        committing: &mut Option<Committing<'a>>,
    ) -> Result<()> {
        let ended = writing.drain(..writing.len().saturating_sub(left));
        ended.map(|it| self.commit(it.wait(self.call)?, committing)).fold(Ok(()), Result::and)
    }

    fn unfinished_size(&self, at: usize) -> Option<u64> {
        match self.progress[at] {
            Progress::Unfinished { size, .. } => Some(size),
            Progress::Finished(_) | Progress::Superseded { .. } => None,
        }
    }

    fn note_error(&mut self, at: usize, error: Error, is_fatal: bool) {
        match &mut self.progress[at] {
            Progress::Unfinished { last_error, .. } if !is_fatal => *last_error = Some(error),
            Progress::Finished(_) => {}
            progress => *progress = Progress::Finished(Err(error)),
        }
    }

    fn reserve(&mut self, queue: &mut VecDeque<usize>) -> Result<Option<(Chunk<'a>, PackedChunk)>> {
        let room = queue.len().min(CHUNK_KEYS);
        let (mut objects, mut wanted) = (Vec::with_capacity(room), Vec::with_capacity(room));
        let mut bytes = 0u64;
        while bytes < CHUNK_BYTES
            && objects.len() < CHUNK_KEYS
            && let Some(&at) = queue.front()
        {
            let size = self.unfinished_size(at).unwrap_or_default();
            if self.packer.as_mut().is_some_and(|it| !it.add(&self.puts[at].source.spans, size)) {
                break;
            }
            queue.pop_front();
            wanted.push(self.describe(at, size, objects.last().copied()));
            objects.push(at);
            bytes = bytes.saturating_add(size);
        }
        let Some(&first) = objects.first() else { return Ok(None) };
        let address = self.puts[first].source.spans.runs.first().map_or(0, |run| run.0);
        let terms = PutTerms {
            namespace: self.call.namespace(),
            replicas: self.options.replicas,
            replace: self.options.replace,
            pin: self.options.pin,
            time_to_live: self.options.time_to_live,
            near: self.options.near.clone().unwrap_or_else(|| self.call.session.near()),
            near_node: Added(transfer::numa::node_of_gpu_near(address)),
            avoid: self.avoided.list(),
        };
        let packed = self.packer.as_mut().map(Packer::pack).transpose()?.unwrap_or_default();
        let seq = self.call.next_seq()?;
        let mut reserve = Reserve { id: seq.id(), terms, objects: wanted };
        let request = if packed.is_plain() {
            Request::Reserve(reserve)
        } else {
            let sizes = reserve.objects.iter_mut().enumerate().map(|(place, object)| {
                let stored = packed.get(place).map_or(object.size, |spans| spans.runs[0].1);
                std::mem::replace(&mut object.size, stored)
            });
            let sizes = sizes.collect();
            Request::ReservePacked(reserve, sizes)
        };
        Ok(Some((Chunk { objects, seq, sent: self.call.send(request) }, packed)))
    }

    /// `before` is the object before this one in the request, which need not be so in the call.
    fn describe(&self, at: usize, size: u64, before: Option<usize>) -> NewObject {
        let put = &self.puts[at];
        let parent = match (&put.parent, at.checked_sub(1)) {
            (Parent::Previous, Some(previous)) if Some(previous) != before => {
                let key = &self.puts[previous].key;
                limits::check_key(key).map_or(Parent::None, |()| Parent::Key(key.to_string()))
            }
            (parent, _) => parent.clone(),
        };
        NewObject { key: put.key.clone(), size, parent, group: put.group.clone() }
    }

    /// Notes the objects that need no writing, and lists those that were `refused`. `None` if there is
    /// nothing to write.
    fn granted(
        &mut self,
        objects: Vec<usize>,
        packed: PackedChunk,
        seq: WriteSeq,
        Reserved { grants, routes }: Reserved,
        refused: &mut Vec<usize>,
    ) -> Result<Option<Granted<'a>>> {
        let grants = one_each(grants, objects.len())?;
        let stored_size = |(place, &at)| match packed.get(place) {
            Some(spans) => spans.runs[0].1,
            None => self.unfinished_size(at).unwrap_or_default(),
        };
        let sizes = objects.iter().enumerate().map(stored_size).collect();
        for (&at, grant) in objects.iter().zip(&grants) {
            match grant {
                Grant::Write(_) => {}
                Grant::AlreadyStored => {
                    let stored = Stored { written: false, transport: None };
                    self.progress[at] = Progress::Finished(Ok(stored));
                }
                Grant::BeingWritten => self.note_error(at, BEING_WRITTEN, false),
                Grant::Refused(shortage) => {
                    self.refused(at, shortage);
                    refused.push(at);
                }
            }
        }
        if !grants.iter().any(|grant| matches!(grant, Grant::Write(_))) {
            return Ok(None);
        }
        let sources = objects.iter().map(|&at| &self.puts[at].source.spans).collect();
        let stores = routes.iter().map(|route| route.store);
        let last_resorts = stores.filter(|&it| self.avoided.is_last_resort(it)).collect();
        Ok(Some(Granted { objects, sources, packed, sizes, grants, routes, last_resorts, seq }))
    }

    /// Sends a chunk's commit, and waits for that of the chunk before.
    fn commit(
        &mut self,
        (Granted { objects, sizes, grants, routes, seq, .. }, mut outcomes): Written,
        committing: &mut Option<Committing<'a>>,
    ) -> Result<()> {
        let is_hopeless = routes.iter().zip(outcomes.failures()).map(|(route, failure)| {
            let failure = failure.filter(|it| it.error.kind() != transfer::ErrorKind::Fenced);
            failure.is_some_and(|it| self.avoided.note_failure(self.call, route, it))
        });
        let is_hopeless: Vec<_> = is_hopeless.collect();
        let landed =
            objects.iter().zip(sizes).zip(&grants).map(|((&at, size), grant)| match grant {
                Grant::Write(placements) => {
                    self.landing(at, size, placements, &mut outcomes, &is_hopeless)
                }
                _ => (Landing::Dropped, None),
            });
        let (landings, transports) = landed.unzip();
        let commit = Request::Commit(Commit { id: seq.id(), landings });
        if let Err(stopped) = self.call.check() {
            self.call.session.master.send(commit, Instant::now() + CLEAN_UP_TIMEOUT, |_| drop(seq));
            return Err(stopped);
        }
        let chunk = Chunk { objects, seq, sent: self.call.send(commit) };
        self.finish_commit(committing.replace((chunk, transports)))
    }

    /// `is_hopeless` says for each route whether a failure there is final.
    fn landing(
        &mut self,
        at: usize,
        size: u64,
        placements: &Placements,
        outcomes: &mut Outcomes,
        is_hopeless: &[bool],
    ) -> (Landing, Option<Transport>) {
        let (mut landing, mut first) = (Landing::Landed, None);
        for copy in placements {
            match outcomes.next(copy.route, size) {
                Ok(transport) => first = first.or(transport),
                Err(missed) => {
                    let unknown = missed.may_still_land || landing == Landing::Unknown;
                    landing = if unknown { Landing::Unknown } else { Landing::Dropped };
                    self.note_error(
                        at,
                        missed.failure.to_error(),
                        is_hopeless[copy.route as usize],
                    );
                }
            }
        }
        (landing, first)
    }

    fn finish_commit(&mut self, commit: Option<Committing<'a>>) -> Result<()> {
        let Some((Chunk { objects, seq, sent }, transports)) = commit else { return Ok(()) };
        let _span = debug_span!("commit", keys = objects.len()).entered();
        let repeat = if self.options.replace { Repeat::Harmful } else { Repeat::Harmless };
        let Some(response) = self.call.wait_for_write(&seq, sent, repeat)? else {
            return Ok(());
        };
        let visible = one_each(payload!(response, Flags)?, objects.len())?;
        for ((at, transport), visible) in objects.into_iter().zip(transports).zip(visible) {
            if visible {
                self.progress[at] = Progress::Finished(Ok(Stored { written: true, transport }));
            }
        }
        Ok(())
    }

    /// A suspect store may recover before the deadline, so it counts as one that could help.
    fn refused(&mut self, at: usize, shortage: &Shortage) {
        use StoreState::{Suspect, Up};
        let is_fatal = match shortage {
            // Hard pins alone are in the way, and those do not pass by themselves.
            Shortage::Occupied(Occupied {
                pinned_bytes: 1..,
                held_bytes: 0,
                reserved_bytes: 0,
                quarantined_bytes: 0,
            }) => self.count_stores(&[Suspect]) == Some(0),
            Shortage::Occupied(_) => false,
            Shortage::Stores { wanted, .. } => {
                let waited = self.short_of_stores_since.get_or_insert_with(Instant::now).elapsed();
                (waited >= JOIN_GRACE || !self.options.wait_for_stores)
                    && self.count_stores(&[Up, Suspect]).is_some_and(|it| it < usize::from(*wanted))
            }
            _ => true,
        };
        self.note_error(at, shortage.clone().into(), is_fatal);
    }

    /// How many stores are in one of `states`. `None` if the leader does not say.
    fn count_stores(&mut self, states: &[StoreState]) -> Option<usize> {
        if self.store_states.is_none() {
            let status = self.call.ask(Request::Status).and_then(|status| payload!(status, Status));
            self.store_states = Some(status.ok()?.stores.iter().map(|it| it.state).collect());
        }
        Some(self.store_states.iter().flatten().filter(|state| states.contains(state)).count())
    }
}
