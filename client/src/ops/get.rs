//! Gets: ask the leader where the replicas are, copy one, and confirm that it still exists.
//!
//! A round reads from good stores first, and gives up any that proves slow. What only troubled
//! stores have comes last, when the rest is confirmed, so that they cost no other key.

use std::ops::Range;
use std::sync::Arc;

use kvmesh_protocol::{
    Confirm, Found, Key, Locate, Located, Location, Purpose, Request, Route, Tier, limits,
};
use kvmesh_transfer::Transport;
use tracing::debug_span;

use super::call::{Call, Retries, Sent, one_each, payload};
use super::read::{Outcome, Read, read};
use super::share::Cause;
use crate::session::{Handle, RouteTable, Standing, Whereabouts};
use crate::{Error, ErrorKind, Result, Target};

const CHUNK_KEYS: usize = 1024;
/// How often all of an object's replicas may fail before its get does. Waiting until the leader
/// gives the store up would take longer than computing the block again.
const MAX_FAILED_ROUNDS: u8 = 3;

const ON_DISK: Error = Error::fixed(
    ErrorKind::TimedOut,
    "the object had not come back from disk by the deadline; retry, or allow a longer timeout",
);

const DAMAGED: Error = Error::fixed(
    ErrorKind::Transfer,
    "the packed object is damaged in its store's memory; remove it, and store it again",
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

pub(crate) fn get(handle: &Handle, gets: &mut [Get]) -> Vec<Result<Fetched>> {
    let _span = debug_span!("get", keys = gets.len()).entered();
    let pieces =
        |get: &Get| get.target.spans.runs.len().max(get.ranges.as_ref().map_or(0, Vec::len));
    let call = match Call::begin(handle, gets.len(), gets.iter().map(pieces).sum()) {
        Ok(call) => call,
        Err(error) => return vec![Err(error); gets.len()],
    };
    let progress = gets.iter().map(|get| Progress {
        result: limits::check_key(&get.key).err().map(|refusal| Err(refusal.into())),
        ..Progress::default()
    });
    let mut get = GetCall { progress: progress.collect(), call, gets };
    let stopped = get.rounds().err().unwrap_or(Error::TIMED_OUT);
    let results = get.progress.into_iter().map(|progress| {
        progress.result.unwrap_or_else(|| Err(stopped.clone().or_cause(progress.last_error)))
    });
    let results: Vec<_> = results.collect();
    handle.session.counters.gets.record(get.call.started, &results);
    results
}

#[derive(Default)]
struct Progress {
    result: Option<Result<Fetched>>,
    /// Why there is no result yet, to report if time runs out.
    last_error: Option<Error>,
    failed_rounds: u8,
}

/// A located object. Its placements are those not tried yet, the best last.
struct Reading {
    at: usize,
    location: Location,
    /// The size of the value, if what is stored is packed.
    packed_from: Option<u64>,
    bytes: u64,
}

/// Readings of one chunk that only troubled stores can serve.
type Postponed = (RouteTable, Vec<Reading>);

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    /// From good stores, with locations that may be stale. Failures are not reported.
    Cached,
    /// From good stores.
    First,
    /// From any store, however slow.
    Last,
}

/// Copies whose confirm is on its way.
struct Unconfirmed<'a> {
    copies: Vec<(usize, Result<Fetched>)>,
    sent: Sent<'a>,
}

struct GetCall<'a, 'b> {
    call: Call<'a>,
    gets: &'a mut [Get<'b>],
    progress: Vec<Progress>,
}

impl<'a> GetCall<'a, '_> {
    fn rounds(&mut self) -> Result<()> {
        self.cached_round()?;
        let mut rounds = Retries::new();
        loop {
            let unfinished = self.unfinished();
            if !rounds.next_round(&self.call, unfinished.len())? {
                return Ok(());
            }
            self.round(&unfinished)?;
        }
    }

    fn unfinished(&self) -> Vec<usize> {
        (0..self.gets.len()).filter(|&at| self.progress[at].result.is_none()).collect()
    }

    fn cached_round(&mut self) -> Result<()> {
        let cache = &self.call.handle.locations;
        if cache.is_empty() {
            return Ok(());
        }
        let mut runs: Vec<(Arc<RouteTable>, Vec<_>)> = Vec::new();
        for at in self.unfinished() {
            let Some((table, location)) = cache.take(&self.gets[at].key) else { continue };
            match runs.last_mut() {
                Some((last, run)) if Arc::ptr_eq(last, &table) && run.len() < CHUNK_KEYS => {
                    run.push((at, location));
                }
                _ => runs.push((table, vec![(at, location)])),
            }
        }
        let mut unconfirmed = None;
        for (table, located) in runs {
            let mut readings = self.readings(&table.routes, located, Pass::Cached)?;
            let copied = self.copy(&table, &mut readings, Pass::Cached)?;
            self.confirm(std::mem::replace(&mut unconfirmed, copied))?;
        }
        self.confirm(unconfirmed)
    }

    /// Tries each object once.
    fn round(&mut self, unfinished: &[usize]) -> Result<()> {
        let (mut unconfirmed, mut postponed) = (None, Vec::new());
        let copied = self.copy_chunks(unfinished, &mut unconfirmed, &mut postponed);
        self.confirm(unconfirmed).and(copied)?;
        let waiting: usize = postponed.iter().map(|(_, readings)| readings.len()).sum();
        // Objects that need another round, such as those on disk, go first for half of the time.
        let is_early = self.call.started.elapsed() < self.call.handle.timeout / 2;
        if waiting > 0 && is_early && self.unfinished().len() > waiting {
            return Ok(());
        }
        for (table, mut readings) in postponed {
            let copied = self.copy(&table, &mut readings, Pass::Last)?;
            self.confirm(copied)?;
        }
        Ok(())
    }

    /// While a chunk is copied, the next is located and the last confirmed.
    fn copy_chunks(
        &mut self,
        unfinished: &[usize],
        unconfirmed: &mut Option<Unconfirmed<'a>>,
        postponed: &mut Vec<Postponed>,
    ) -> Result<()> {
        let mut chunks = unfinished.chunks(CHUNK_KEYS);
        let mut next = chunks.next().map(|chunk| (chunk, self.locate(chunk)));
        while let Some((chunk, sent)) = next {
            next = chunks.next().map(|chunk| (chunk, self.locate(chunk)));
            let answer =
                debug_span!("locate", keys = chunk.len()).in_scope(|| self.call.wait(sent));
            let Located { cluster, found, routes } = payload!(answer?, Located)?;
            let mut located = Vec::with_capacity(chunk.len());
            for (&at, found) in chunk.iter().zip(one_each(found, chunk.len())?) {
                match found {
                    Found::At(location) => located.push((at, (location, None))),
                    Found::Packed(location, size) => located.push((at, (location, Some(size)))),
                    Found::Present(_) => self.progress[at].last_error = Some(ON_DISK),
                    Found::Missing => self.progress[at].result = Some(Err(Error::NOT_FOUND)),
                }
            }
            let mut readings = self.readings(&routes, located, Pass::First)?;
            let table = RouteTable { cluster, routes };
            let copied = self.copy(&table, &mut readings, Pass::First)?;
            if !readings.is_empty() {
                postponed.push((table, readings));
            }
            self.confirm(std::mem::replace(unconfirmed, copied))?;
            if next.is_some() {
                self.call.check_may_copy()?;
            }
        }
        Ok(())
    }

    fn locate(&self, chunk: &[usize]) -> Sent<'a> {
        self.call.send(Request::Locate(Locate {
            namespace: self.call.namespace(),
            keys: chunk.iter().map(|&at| &*self.gets[at].key).collect(),
            purpose: Purpose::Get,
            hold: None,
            unpacks: true.into(),
        }))
    }

    /// Sizes the targets, and spreads the reads evenly over replicas of equal rank.
    fn readings(
        &mut self,
        routes: &[Route],
        located: Vec<(usize, Whereabouts)>,
        pass: Pass,
    ) -> Result<Vec<Reading>> {
        let spread = self.call.session.engine.incarnation().to_bits() as usize;
        let mut readings = Vec::with_capacity(located.len());
        for (at, (mut location, packed_from)) in located {
            let copies = &mut location.placements;
            if copies.is_empty() || copies.iter().any(|copy| copy.route as usize >= routes.len()) {
                return Err(Error::PROTOCOL);
            }
            let first = spread.wrapping_add(at) % copies.len();
            copies.rotate_left(first);
            match self.gets[at].prepare(packed_from.unwrap_or(location.size)) {
                Ok(bytes) => readings.push(Reading { at, location, packed_from, bytes }),
                Err(_) if pass == Pass::Cached => {}
                Err(error) => self.progress[at].result = Some(Err(error)),
            }
        }
        Ok(readings)
    }

    /// Ranks the replicas: healthy first, then near. Unless this is the last pass, it takes out and
    /// returns the readings that no good store can serve.
    fn rank(&self, routes: &[Route], readings: &mut Vec<Reading>, pass: Pass) -> Vec<Reading> {
        let (session, health) = (self.call.session, self.call.session.links.health.lock());
        let rank = |route: &Route| {
            let leaders_view = if route.doubtful { Standing::Doubtful } else { Standing::Good };
            let standing = health.standing(route.store).min(leaders_view);
            (standing, route.host == session.host, route.tier == Tier::Gpu)
        };
        let ranks: Vec<_> = routes.iter().map(rank).collect();
        drop(health);
        let is_postponed = |Reading { location, .. }: &mut Reading| {
            location.placements.sort_by_key(|copy| ranks[copy.route as usize]);
            let best = location.placements.last().expect("exhausted readings are dropped");
            pass != Pass::Last && ranks[best.route as usize].0 != Standing::Good
        };
        readings.extract_if(.., is_postponed).collect()
    }

    /// Copies each object, whole, from the best replica that works, and sends the confirm. What
    /// this pass does not try stays in `readings`.
    fn copy(
        &mut self,
        RouteTable { cluster, routes }: &RouteTable,
        readings: &mut Vec<Reading>,
        pass: Pass,
    ) -> Result<Option<Unconfirmed<'a>>> {
        // Giving a store up helps only if the call has something else to turn to.
        let has_choice = routes.len() > 1 || readings.len() < self.gets.len();
        let mut copies = Vec::with_capacity(readings.len());
        let mut replicas = Vec::with_capacity(readings.len());
        let mut postponed = self.rank(routes, readings, pass);
        while !readings.is_empty() && self.call.check_may_copy().is_ok() {
            let reads =
                readings.iter().map(|&Reading { at, ref location, packed_from, bytes }| Read {
                    replica: location.placements.last().expect("exhausted readings are dropped"),
                    size: packed_from.unwrap_or(location.size),
                    packed_bytes: packed_from.map(|_| location.size),
                    ranges: self.gets[at].ranges.as_deref(),
                    bytes,
                    target: &self.gets[at].target.spans,
                });
            let may_abandon = has_choice && pass != Pass::Last;
            let mut outcomes =
                read(&self.call, routes, &Vec::from_iter(reads), may_abandon)?.into_iter();
            let failures_count = pass != Pass::Cached && self.call.check_may_copy().is_ok();
            readings.retain_mut(|&mut Reading { at, ref mut location, packed_from, bytes }| {
                let size = packed_from.unwrap_or(location.size);
                let result = match outcomes.next().expect("each read has an outcome") {
                    Outcome::Arrived(transport) => Ok(Fetched { bytes, size, transport }),
                    Outcome::Damaged if location.placements.len() > 1 => {
                        location.placements.pop();
                        return true;
                    }
                    Outcome::Damaged => Err(DAMAGED),
                    Outcome::Failed { error, cause, is_permanent } => {
                        let progress = &mut self.progress[at];
                        progress.last_error = Some(error);
                        // A slow store now ranks lower, but still serves if no other can.
                        if cause != Cause::Abandoned {
                            location.placements.pop();
                        }
                        if location.placements.is_empty() && failures_count {
                            progress.failed_rounds += 1;
                            if is_permanent || progress.failed_rounds >= MAX_FAILED_ROUNDS {
                                progress.result = progress.last_error.take().map(Err);
                            }
                        }
                        return !location.placements.is_empty();
                    }
                };
                let tried = location.placements.last().expect("it was just read");
                copies.push((at, result));
                replicas.push((location.slot, tried.replica));
                false
            });
            if !readings.is_empty() {
                postponed.extend(self.rank(routes, readings, pass));
            }
        }
        readings.append(&mut postponed);
        let confirm = Request::Confirm(Confirm { cluster: *cluster, replicas });
        Ok((!copies.is_empty()).then(|| Unconfirmed { copies, sent: self.call.send(confirm) }))
    }

    /// The only place where a get succeeds. A replica that is gone may have been overwritten while
    /// it was copied, so its object stays unfinished and is located again.
    fn confirm(&mut self, unconfirmed: Option<Unconfirmed>) -> Result<()> {
        let Some(Unconfirmed { copies, sent }) = unconfirmed else { return Ok(()) };
        let _span = debug_span!("confirm", keys = copies.len()).entered();
        let exists = one_each(payload!(self.call.wait(sent)?, Flags)?, copies.len())?;
        for ((at, result), exists) in copies.into_iter().zip(exists) {
            if exists {
                self.progress[at].result = Some(result);
            }
        }
        Ok(())
    }
}
