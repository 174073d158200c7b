//! Gets: locate, copy, confirm.

use std::ops::Range;
use std::sync::Arc;

use dashmap::DashMap;
use kvmesh_protocol::wire::ClusterId;
use kvmesh_protocol::{
    Confirm, Found, Key, Locate, Located, Location, Purpose, Request, Route, Tier, limits,
};
use kvmesh_transfer::Transport;

use crate::call::{Call, Rounds, Sent, one_each, payload};
use crate::copy::{Direction, Plan, is_lasting};
use crate::{Client, Error, ErrorKind, Result, Target};

const CHUNK_KEYS: usize = 1024;
/// How often all of an object's replicas may fail before its get does. Waiting until the leader
/// gives the store up would take longer than computing the block again.
const MAX_FAILED_ROUNDS: u8 = 3;
const MAX_CACHED_LOCATIONS: usize = 65_536;

const ON_DISK: Error = Error::fixed(
    ErrorKind::TimedOut,
    "the object had not come back from disk by the deadline; retry, or allow a longer timeout",
);

/// One object to read.
pub struct Get<'a> {
    key: Key,
    target: Target<'a>,
    ranges: Option<Vec<Range<u64>>>,
}

impl<'a> Get<'a> {
    /// Reads all of `key` into `target`.
    pub fn new(key: impl AsRef<str>, target: impl Into<Target<'a>>) -> Self {
        Self { key: key.as_ref().into(), target: target.into(), ranges: None }
    }

    /// Reads only these byte ranges, which land in the target one after the other.
    pub fn ranges(self, ranges: impl IntoIterator<Item = Range<u64>>) -> Self {
        Self { ranges: Some(ranges.into_iter().collect()), ..self }
    }

    /// Gives the target back.
    pub fn into_target(self) -> Target<'a> {
        self.target
    }

    /// Readies the target for an object of `size` bytes, and returns the bytes to copy.
    fn prepare(&mut self, size: u64) -> Result<u64> {
        let mut bytes = if self.ranges.is_some() { 0 } else { size };
        for range in self.ranges.iter().flatten() {
            if range.start > range.end || range.end > size {
                let message = format!("bytes {range:?} are not within the object's {size}");
                return Err(Error::new(ErrorKind::Invalid, message));
            }
            bytes = bytes.saturating_add(range.end - range.start);
        }
        self.target.make_room(bytes).map(|()| bytes)
    }
}

/// A successful read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fetched {
    /// The bytes that are now at the start of the target.
    pub bytes: u64,
    /// The size of the whole object.
    pub size: u64,
    /// What carried them, if there were any.
    pub transport: Option<Transport>,
}

/// What the locations of one answer refer to.
pub(crate) struct Atlas {
    pub cluster: ClusterId,
    pub routes: Vec<Route>,
}

/// The locations that lookups found, each kept for the one get that follows. They may be stale,
/// which the confirm reveals.
#[derive(Default)]
pub(crate) struct LocationCache(DashMap<String, (Arc<Atlas>, Location)>);

impl LocationCache {
    pub fn extend<'k>(&self, atlas: Atlas, found: impl Iterator<Item = (&'k str, Location)>) {
        if self.0.len() >= MAX_CACHED_LOCATIONS {
            self.0.clear();
        }
        let atlas = Arc::new(atlas);
        for (key, location) in found {
            self.0.insert(key.to_owned(), (atlas.clone(), location));
        }
    }
}

pub(crate) fn get(client: &Client, gets: &mut [Get]) -> Vec<Result<Fetched>> {
    let pieces =
        |get: &Get| get.target.spans.runs.len().max(get.ranges.as_ref().map_or(0, Vec::len));
    let call = match Call::begin(client, gets.len(), gets.iter().map(pieces).sum()) {
        Ok(call) => call,
        Err(error) => return vec![Err(error); gets.len()],
    };
    let progress = gets.iter().map(|get| Progress {
        result: limits::check_key(&get.key).err().map(|refusal| Err(refusal.into())),
        ..Progress::default()
    });
    let mut getting = Getting { progress: progress.collect(), call, gets };
    let stopped = getting.rounds().err().unwrap_or(Error::TIMED_OUT);
    let results = getting.progress.into_iter().map(|progress| {
        progress.result.unwrap_or_else(|| Err(stopped.clone().or_cause(progress.setback)))
    });
    let results: Vec<_> = results.collect();
    client.session.counters.gets.record(getting.call.started, &results);
    results
}

#[derive(Default)]
struct Progress {
    result: Option<Result<Fetched>>,
    /// Why there is no result yet, to report if time runs out.
    setback: Option<Error>,
    failed_rounds: u8,
}

/// A located object. Its placements are those not tried yet, the best last.
struct Reading {
    at: usize,
    location: Location,
    bytes: u64,
}

/// Copies whose confirm is on its way.
struct Unconfirmed {
    copies: Vec<(usize, Fetched)>,
    sent: Sent,
}

/// Whether locations come straight from the leader, so that what they imply is final.
#[derive(Clone, Copy, PartialEq)]
enum Age {
    Fresh,
    Cached,
}

struct Getting<'a, 'b> {
    call: Call<'a>,
    gets: &'a mut [Get<'b>],
    progress: Vec<Progress>,
}

impl Getting<'_, '_> {
    fn rounds(&mut self) -> Result<()> {
        self.cached_round()?;
        let mut rounds = Rounds::new();
        loop {
            let unfinished = self.unfinished();
            if !rounds.go_on(&self.call, unfinished.len())? {
                return Ok(());
            }
            self.round(&unfinished)?;
        }
    }

    fn unfinished(&self) -> Vec<usize> {
        (0..self.gets.len()).filter(|&at| self.progress[at].result.is_none()).collect()
    }

    fn cached_round(&mut self) -> Result<()> {
        let cache = &self.call.client.locations.0;
        if cache.is_empty() {
            return Ok(());
        }
        let mut runs: Vec<(Arc<Atlas>, Vec<_>)> = Vec::new();
        for at in self.unfinished() {
            let Some((_, (atlas, location))) = cache.remove(&*self.gets[at].key) else { continue };
            match runs.last_mut() {
                Some((last, run)) if Arc::ptr_eq(last, &atlas) && run.len() < CHUNK_KEYS => {
                    run.push((at, location));
                }
                _ => runs.push((atlas, vec![(at, location)])),
            }
        }
        let mut unconfirmed = None;
        for (atlas, located) in runs {
            let copied = self.copy(&atlas, located, Age::Cached)?;
            self.confirm(std::mem::replace(&mut unconfirmed, copied))?;
        }
        self.confirm(unconfirmed)
    }

    /// Tries each object once. While a chunk is copied, the next is located and the last confirmed.
    fn round(&mut self, unfinished: &[usize]) -> Result<()> {
        let mut chunks = unfinished.chunks(CHUNK_KEYS);
        let mut next = chunks.next().map(|chunk| (chunk, self.locate(chunk)));
        let mut unconfirmed = None;
        while let Some((chunk, sent)) = next {
            next = chunks.next().map(|chunk| (chunk, self.locate(chunk)));
            let Located { cluster, found, routes } = payload!(self.call.wait(sent)?, Located)?;
            let mut located = Vec::with_capacity(chunk.len());
            for (&at, found) in chunk.iter().zip(one_each(found, chunk.len())?) {
                match found {
                    Found::At(location) => located.push((at, location)),
                    Found::Present(_) => self.progress[at].setback = Some(ON_DISK),
                    Found::Missing => self.progress[at].result = Some(Err(Error::NOT_FOUND)),
                }
            }
            let copied = self.copy(&Atlas { cluster, routes }, located, Age::Fresh)?;
            self.confirm(std::mem::replace(&mut unconfirmed, copied))?;
        }
        self.confirm(unconfirmed)
    }

    fn locate(&self, chunk: &[usize]) -> Sent {
        self.call.send(Request::Locate(Locate {
            namespace: self.call.namespace(),
            keys: chunk.iter().map(|&at| &*self.gets[at].key).collect(),
            purpose: Purpose::Get,
            hold: None,
        }))
    }

    /// Sizes the targets and ranks the replicas: healthy first, then near, then spread evenly.
    fn readings(
        &mut self,
        routes: &[Route],
        located: Vec<(usize, Location)>,
        age: Age,
    ) -> Result<Vec<Reading>> {
        let session = self.call.session;
        let rank = |route: &Route| {
            let healthy = (!session.is_sick(route.store), !route.doubtful);
            (healthy, route.host == session.host, route.tier == Tier::Gpu)
        };
        let ranks: Vec<_> = routes.iter().map(rank).collect();
        let spread = session.engine.incarnation().to_bits() as usize;
        let mut readings = Vec::with_capacity(located.len());
        for (at, mut location) in located {
            let copies = &mut location.placements;
            if copies.is_empty() || copies.iter().any(|copy| copy.route as usize >= routes.len()) {
                return Err(Error::PROTOCOL);
            }
            let turn = spread.wrapping_add(at) % copies.len();
            copies.rotate_left(turn);
            copies.sort_by_key(|copy| ranks[copy.route as usize]);
            match self.gets[at].prepare(location.size) {
                Ok(bytes) => readings.push(Reading { at, location, bytes }),
                Err(error) if age == Age::Fresh => self.progress[at].result = Some(Err(error)),
                Err(_) => {}
            }
        }
        Ok(readings)
    }

    /// Copies each object, whole, from the best replica that works, and sends the confirm.
    fn copy(
        &mut self,
        atlas: &Atlas,
        located: Vec<(usize, Location)>,
        age: Age,
    ) -> Result<Option<Unconfirmed>> {
        let mut readings = self.readings(&atlas.routes, located, age)?;
        let mut copies = Vec::with_capacity(readings.len());
        let mut replicas = Vec::with_capacity(readings.len());
        while !readings.is_empty() {
            let pieces = readings.iter().map(|it| self.gets[it.at].target.spans.runs.len());
            let mut plan = Plan::new(&atlas.routes, pieces.sum());
            for Reading { at, location, .. } in &readings {
                let (get, whole) = (&self.gets[*at], 0..location.size);
                let best = location.placements.last().expect("exhausted readings are dropped");
                let ranges = get.ranges.as_deref().unwrap_or(std::slice::from_ref(&whole));
                plan.add(best.route, &best.extents, ranges, &get.target.spans)?;
            }
            let moved = plan.run(&self.call, Direction::Read);
            let stopped = self.call.check();
            readings.retain_mut(|&mut Reading { at, ref mut location, bytes }| {
                let tried = location.placements.pop().expect("it was just read");
                let moved = moved[tried.route as usize].as_ref().filter(|_| bytes > 0);
                let error = match moved.map(Result::as_ref).transpose() {
                    Ok(transport) => {
                        let transport = transport.copied();
                        copies.push((at, Fetched { bytes, size: location.size, transport }));
                        replicas.push((location.slot, tried.replica));
                        return false;
                    }
                    Err(error) => error,
                };
                let progress = &mut self.progress[at];
                progress.setback = Some(error.clone().into());
                if location.placements.is_empty() && age == Age::Fresh && stopped.is_ok() {
                    progress.failed_rounds += 1;
                    if is_lasting(error) || progress.failed_rounds >= MAX_FAILED_ROUNDS {
                        progress.result = progress.setback.take().map(Err);
                    }
                }
                !location.placements.is_empty()
            });
            stopped?;
        }
        let confirm = Request::Confirm(Confirm { cluster: atlas.cluster, replicas });
        Ok((!copies.is_empty()).then(|| Unconfirmed { copies, sent: self.call.send(confirm) }))
    }

    /// The only place where a get succeeds. A replica that is gone may have been overwritten while
    /// it was copied, so its object stays unfinished and is located again.
    fn confirm(&mut self, unconfirmed: Option<Unconfirmed>) -> Result<()> {
        let Some(Unconfirmed { copies, sent }) = unconfirmed else { return Ok(()) };
        let exists = one_each(payload!(self.call.wait(sent)?, Flags)?, copies.len())?;
        for ((at, fetched), exists) in copies.into_iter().zip(exists) {
            if exists {
                self.progress[at].result = Some(Ok(fetched));
            }
        }
        Ok(())
    }
}
