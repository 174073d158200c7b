//! Gets: ask the leader where the replicas are, copy one, and confirm that it still exists.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use kvmesh_protocol::{
    Confirm, Found, Key, Locate, Located, Location, Purpose, Request, Route, Tier, limits,
};
use kvmesh_transfer::Transport;
use tracing::debug_span;

use super::call::{Call, Retries, Sent, one_each, payload};
use super::copy::{CopyPlan, Direction, is_permanent};
use crate::session::{Handle, RouteTable};
use crate::{Error, ErrorKind, Result, Target};

const CHUNK_KEYS: usize = 1024;
/// How often all of an object's replicas may fail before its get does. Waiting until the leader
/// gives the store up would take longer than computing the block again.
const MAX_FAILED_ROUNDS: u8 = 3;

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
    bytes: u64,
}

/// Copies whose confirm is on its way.
struct Unconfirmed<'a> {
    copies: Vec<(usize, Fetched)>,
    sent: Sent<'a>,
}

/// Where locations came from. A failure with a cached one is not reported, as it may be stale.
#[derive(Clone, Copy, PartialEq)]
enum Freshness {
    Fresh,
    Cached,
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
            let copied = self.copy(&table, located, Freshness::Cached)?;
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
            let answer =
                debug_span!("locate", keys = chunk.len()).in_scope(|| self.call.wait(sent));
            let Located { cluster, found, routes } = payload!(answer?, Located)?;
            let mut located = Vec::with_capacity(chunk.len());
            for (&at, found) in chunk.iter().zip(one_each(found, chunk.len())?) {
                match found {
                    Found::At(location) => located.push((at, location)),
                    Found::Present(_) => self.progress[at].last_error = Some(ON_DISK),
                    Found::Missing => self.progress[at].result = Some(Err(Error::NOT_FOUND)),
                }
            }
            let copied = self.copy(&RouteTable { cluster, routes }, located, Freshness::Fresh)?;
            self.confirm(std::mem::replace(&mut unconfirmed, copied))?;
        }
        self.confirm(unconfirmed)
    }

    fn locate(&self, chunk: &[usize]) -> Sent<'a> {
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
        freshness: Freshness,
    ) -> Result<Vec<Reading>> {
        let (session, now) = (self.call.session, Instant::now());
        let rank = |route: &Route| {
            let healthy = (session.health.is_healthy(route.store, now), !route.doubtful);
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
            let first = spread.wrapping_add(at) % copies.len();
            copies.rotate_left(first);
            copies.sort_by_key(|copy| ranks[copy.route as usize]);
            match self.gets[at].prepare(location.size) {
                Ok(bytes) => readings.push(Reading { at, location, bytes }),
                Err(error) if freshness == Freshness::Fresh => {
                    self.progress[at].result = Some(Err(error))
                }
                Err(_) => {}
            }
        }
        Ok(readings)
    }

    /// Copies each object, whole, from the best replica that works, and sends the confirm.
    fn copy(
        &mut self,
        table: &RouteTable,
        located: Vec<(usize, Location)>,
        freshness: Freshness,
    ) -> Result<Option<Unconfirmed<'a>>> {
        let mut readings = self.readings(&table.routes, located, freshness)?;
        let mut copies = Vec::with_capacity(readings.len());
        let mut replicas = Vec::with_capacity(readings.len());
        while !readings.is_empty() {
            let pieces = readings.iter().map(|it| self.gets[it.at].target.spans.runs.len());
            let mut plan = CopyPlan::new(&table.routes, pieces.sum());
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
                progress.last_error = Some(error.clone().into());
                if location.placements.is_empty()
                    && freshness == Freshness::Fresh
                    && stopped.is_ok()
                {
                    progress.failed_rounds += 1;
                    if is_permanent(error) || progress.failed_rounds >= MAX_FAILED_ROUNDS {
                        progress.result = progress.last_error.take().map(Err);
                    }
                }
                !location.placements.is_empty()
            });
            stopped?;
        }
        let confirm = Request::Confirm(Confirm { cluster: table.cluster, replicas });
        Ok((!copies.is_empty()).then(|| Unconfirmed { copies, sent: self.call.send(confirm) }))
    }

    /// The only place where a get succeeds. A replica that is gone may have been overwritten while
    /// it was copied, so its object stays unfinished and is located again.
    fn confirm(&mut self, unconfirmed: Option<Unconfirmed>) -> Result<()> {
        let Some(Unconfirmed { copies, sent }) = unconfirmed else { return Ok(()) };
        let _span = debug_span!("confirm", keys = copies.len()).entered();
        let exists = one_each(payload!(self.call.wait(sent)?, Flags)?, copies.len())?;
        for ((at, fetched), exists) in copies.into_iter().zip(exists) {
            if exists {
                self.progress[at].result = Some(Ok(fetched));
            }
        }
        Ok(())
    }
}
