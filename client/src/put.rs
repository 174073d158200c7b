//! Puts: reserve, write, commit.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kvmesh_protocol::{
    Commit, Grant, Key, Landing, NewObject, Parent, Pin, Placements, PutTerms, Request, Reserve,
    Reserved, Route, Shortage, StoreId, limits,
};
use kvmesh_transfer::{self as transfer, Transport};

use crate::call::{Call, Repeat, Rounds, Sent, one_each, payload};
use crate::copy::{Direction, Moved, Plan, is_lasting};
use crate::writer::Ticket;
use crate::{Client, Error, ErrorKind, Result, Source};

/// One reservation's worth: large enough to hide a round trip behind its copy, small enough to
/// leave the pool to others.
const CHUNK_BYTES: u64 = 128 << 20;
const CHUNK_KEYS: usize = 1024;
/// How long a put waits for missing stores, which may be rejoining a restarted master.
const JOIN_GRACE: Duration = Duration::from_secs(3);
/// The time allowed for giving back a reservation whose call has already ended.
const CLEAN_UP: Duration = Duration::from_secs(5);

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
}

impl Default for PutOptions {
    fn default() -> Self {
        Self { replicas: 1, replace: false, pin: Pin::None, time_to_live: None, near: None }
    }
}

impl PutOptions {
    /// Sets [`PutOptions::replicas`].
    pub fn replicas(self, replicas: u8) -> Self {
        Self { replicas, ..self }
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

pub(crate) fn put(client: &Client, puts: &[Put], options: &PutOptions) -> Vec<Result<Stored>> {
    let pieces = puts.iter().map(|put| put.source.spans.runs.len()).sum();
    let begun = Call::begin(client, puts.len(), pieces).and_then(|call| {
        limits::check_replicas(options.replicas)?;
        Ok(call)
    });
    match begun {
        Ok(call) => Putting::new(call, puts, options).run(),
        Err(error) => vec![Err(error); puts.len()],
    }
}

/// Where one object stands. An unfinished one keeps the reason, to report if time runs out.
enum Progress {
    Unfinished { size: u64, setback: Option<Error> },
    Finished(Result<Stored>),
}

/// A reservation whose request or commit is on its way.
struct Chunk {
    objects: Vec<usize>,
    ticket: Ticket,
    sent: Sent,
}

/// A chunk that was copied, with what carried each object.
type Committing = (Chunk, Vec<Option<Transport>>);

struct Putting<'a> {
    call: Call<'a>,
    puts: &'a [Put<'a>],
    options: &'a PutOptions,
    progress: Vec<Progress>,
    /// Stores to do without, unless there are no others.
    avoid: Vec<StoreId>,
    /// How many of those were known when this round began.
    avoided: usize,
    short_of_stores_since: Option<Instant>,
    /// Whether the cluster has enough stores at all, if that was asked in this round.
    enough_stores: Option<bool>,
}

impl<'a> Putting<'a> {
    fn new(call: Call<'a>, puts: &'a [Put<'a>], options: &'a PutOptions) -> Self {
        let progress = puts.iter().map(|put| match put.checked_size() {
            Ok(size) => Progress::Unfinished { size, setback: None },
            Err(error) => Progress::Finished(Err(error)),
        });
        let (progress, avoid) = (progress.collect(), call.session.sick_stores());
        Self {
            call,
            puts,
            options,
            progress,
            avoid,
            avoided: 0,
            short_of_stores_since: None,
            enough_stores: None,
        }
    }

    fn run(mut self) -> Vec<Result<Stored>> {
        let stopped = self.rounds().err().unwrap_or(Error::TIMED_OUT);
        let results = self.progress.into_iter().map(|progress| match progress {
            Progress::Finished(result) => result,
            Progress::Unfinished { setback, .. } => Err(stopped.clone().or_cause(setback)),
        });
        let results: Vec<_> = results.collect();
        self.call.session.counters.puts.record(self.call.started, &results);
        results
    }

    fn rounds(&mut self) -> Result<()> {
        let mut rounds = Rounds::new();
        loop {
            let unfinished: VecDeque<_> =
                (0..self.puts.len()).filter(|&at| self.unfinished_size(at).is_some()).collect();
            if !rounds.go_on(&self.call, unfinished.len())? {
                return Ok(());
            }
            self.round(unfinished)?;
        }
    }

    /// Tries each object once. While a chunk is copied, the next is reserved and the last committed.
    /// A round ends with nothing reserved, so writers never wait for space while keeping some.
    fn round(&mut self, mut queue: VecDeque<usize>) -> Result<()> {
        (self.avoided, self.enough_stores) = (self.avoid.len(), None);
        let mut committing = None;
        let copied = self.copy_chunks(&mut queue, &mut committing);
        // A commit that is on its way counts, whatever has become of the chunks after it.
        self.finish_commit(committing).and(copied)
    }

    fn copy_chunks(
        &mut self,
        queue: &mut VecDeque<usize>,
        committing: &mut Option<Committing>,
    ) -> Result<()> {
        let mut next = self.reserve(queue)?;
        while let Some(Chunk { objects, ticket, sent }) = next {
            let reserved = self.call.wait_for_write(&ticket, sent, Repeat::Harmless)?;
            next = self.reserve(queue)?;
            let Some(reserved) = reserved else { continue };
            let written = self.write(objects, ticket, payload!(reserved, Reserved)?)?;
            self.finish_commit(std::mem::replace(committing, written))?;
        }
        Ok(())
    }

    fn unfinished_size(&self, at: usize) -> Option<u64> {
        match self.progress[at] {
            Progress::Unfinished { size, .. } => Some(size),
            Progress::Finished(_) => None,
        }
    }

    fn set_back(&mut self, at: usize, error: Error, hopeless: bool) {
        match &mut self.progress[at] {
            Progress::Unfinished { setback, .. } if !hopeless => *setback = Some(error),
            Progress::Finished(_) => {}
            progress => *progress = Progress::Finished(Err(error)),
        }
    }

    fn reserve(&self, queue: &mut VecDeque<usize>) -> Result<Option<Chunk>> {
        let room = queue.len().min(CHUNK_KEYS);
        let (mut objects, mut wanted) = (Vec::with_capacity(room), Vec::with_capacity(room));
        let mut bytes = 0u64;
        while bytes < CHUNK_BYTES
            && objects.len() < CHUNK_KEYS
            && let Some(at) = queue.pop_front()
        {
            let size = self.unfinished_size(at).unwrap_or_default();
            wanted.push(self.describe(at, size, objects.last().copied()));
            objects.push(at);
            bytes = bytes.saturating_add(size);
        }
        if objects.is_empty() {
            return Ok(None);
        }
        let terms = PutTerms {
            namespace: self.call.namespace(),
            replicas: self.options.replicas,
            replace: self.options.replace,
            pin: self.options.pin,
            time_to_live: self.options.time_to_live,
            near: self.options.near.clone().unwrap_or_else(|| self.call.session.near()),
            avoid: self.avoid.clone(),
        };
        let ticket = self.call.ticket()?;
        let reserve = Reserve { id: ticket.id(), terms, objects: wanted };
        Ok(Some(Chunk { objects, ticket, sent: self.call.send(Request::Reserve(reserve)) }))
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

    /// Copies what was granted and sends the commit, if there is one to wait for.
    fn write(
        &mut self,
        objects: Vec<usize>,
        mut ticket: Ticket,
        Reserved { grants, routes }: Reserved,
    ) -> Result<Option<Committing>> {
        let grants = one_each(grants, objects.len())?;
        let pieces: usize = objects.iter().map(|&at| self.puts[at].source.spans.runs.len()).sum();
        let mut plan = Plan::new(&routes, pieces * usize::from(self.options.replicas));
        for (&at, grant) in objects.iter().zip(&grants) {
            match grant {
                Grant::Write(placements) => {
                    let whole = 0..self.unfinished_size(at).unwrap_or_default();
                    let whole = std::slice::from_ref(&whole);
                    for copy in placements {
                        plan.add(copy.route, &copy.extents, whole, &self.puts[at].source.spans)?;
                    }
                }
                Grant::AlreadyStored => {
                    let stored = Stored { written: false, transport: None };
                    self.progress[at] = Progress::Finished(Ok(stored));
                }
                Grant::BeingWritten => self.set_back(at, BEING_WRITTEN, false),
                Grant::Refused(shortage) => self.refused(at, shortage),
            }
        }
        if !grants.iter().any(|grant| matches!(grant, Grant::Write(_))) {
            return Ok(None);
        }

        let moved = plan.run(&self.call, Direction::Write(ticket.epoch()));
        for (route, moved) in routes.iter().zip(&moved) {
            if let Some(Err(error)) = moved {
                self.learn_from(route, error, &mut ticket);
            }
        }
        let landed = objects.iter().zip(&grants).map(|(&at, grant)| match grant {
            Grant::Write(placements) => self.landing(at, placements, &routes, &moved),
            _ => (Landing::Dropped, None),
        });
        let (landings, transports) = landed.unzip();
        let commit = Request::Commit(Commit { id: ticket.id(), landings });
        if let Err(stopped) = self.call.check() {
            self.call.session.link.send_ahead(commit, Instant::now() + CLEAN_UP, |_| drop(ticket));
            return Err(stopped);
        }
        Ok(Some((Chunk { objects, ticket, sent: self.call.send(commit) }, transports)))
    }

    fn learn_from(&mut self, route: &Route, error: &transfer::Error, ticket: &mut Ticket) {
        if error.may_still_land() {
            ticket.leave_to_fence();
        }
        match error.kind() {
            transfer::ErrorKind::Fenced => ticket.end_epoch(),
            _ if self.avoid.contains(&route.store) => {}
            _ => self.avoid.push(route.store),
        }
    }

    fn landing(
        &mut self,
        at: usize,
        placements: &Placements,
        routes: &[Route],
        moved: &[Option<Moved>],
    ) -> (Landing, Option<Transport>) {
        let (mut landing, mut first) = (Landing::Landed, None);
        for route in placements.iter().map(|copy| copy.route as usize) {
            match &moved[route] {
                Some(_) if self.unfinished_size(at) == Some(0) => {}
                None => {}
                Some(Ok(transport)) => first = first.or(Some(*transport)),
                Some(Err(error)) => {
                    let unknown = error.may_still_land() || landing == Landing::Unknown;
                    landing = if unknown { Landing::Unknown } else { Landing::Dropped };
                    // The leader offers a store that we asked to avoid only when it has no other.
                    let last_resort = self.avoid[..self.avoided].contains(&routes[route].store);
                    self.set_back(at, error.clone().into(), last_resort && is_lasting(error));
                }
            }
        }
        (landing, first)
    }

    fn finish_commit(&mut self, commit: Option<Committing>) -> Result<()> {
        let Some((Chunk { objects, ticket, sent }, transports)) = commit else { return Ok(()) };
        let repeat = if self.options.replace { Repeat::Harmful } else { Repeat::Harmless };
        let Some(response) = self.call.wait_for_write(&ticket, sent, repeat)? else {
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

    fn refused(&mut self, at: usize, shortage: &Shortage) {
        let hopeless = match shortage {
            Shortage::Occupied(_) => false,
            Shortage::Stores { .. } => {
                self.short_of_stores_since.get_or_insert_with(Instant::now).elapsed() >= JOIN_GRACE
                    && !self.has_enough_stores()
            }
            _ => true,
        };
        self.set_back(at, shortage.clone().into(), hopeless);
    }

    /// Suspect stores count, because they may recover before the deadline.
    fn has_enough_stores(&mut self) -> bool {
        use kvmesh_protocol::StoreState::{Suspect, Up};
        *self.enough_stores.get_or_insert_with(|| {
            let status = self.call.ask(Request::Status).and_then(|status| payload!(status, Status));
            status.ok().is_none_or(|status| {
                let stores =
                    status.stores.iter().filter(|store| matches!(store.state, Up | Suspect));
                stores.count() >= usize::from(self.options.replicas)
            })
        })
    }
}
