//! Splitting a batch into jobs, one for each pair of kinds of memory, and running them.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::remote::{CallScope, RemoteEngine};
use crate::control::Connection;
use crate::fence::FencingToken;
use crate::transport::{Job, Part, Parts};
use crate::types::{Deadline, Direction, Place, Span};
use crate::{Batch, Error, ErrorKind, Piece, RegionInfo, Result, Transport, gpu};

/// No process has memory at or above this address, so sums of addresses and lengths cannot wrap.
const ADDRESS_LIMIT: u64 = 1 << 60;

/// The pieces of a batch whose local memory is in one place.
struct Local {
    place: Place,
    /// `None` if that is all of them.
    pieces: Option<Vec<Piece>>,
    /// The caller's GPU work that comes first.
    after: Option<gpu::StreamEvent>,
}

/// Where a batch's local memory is, and which GPU work must finish first. It is made on the
/// caller's thread at the time of the call, even if the batch runs later.
pub(super) struct Plan {
    locals: SmallVec<[Local; 1]>,
}

impl Plan {
    /// # Safety
    /// `batch.stream` is 0 or a live CUDA stream.
    pub unsafe fn new(batch: &Batch) -> Result<Self> {
        let (mut bytes, mut bits, mut null) = (0u64, 0, false);
        for piece in batch.pieces {
            bytes = bytes.saturating_add(piece.length);
            bits |= piece.local | piece.remote;
            null |= piece.local == 0 && piece.length > 0;
        }
        if null || (bytes | bits) >= ADDRESS_LIMIT {
            return Err(Error::invalid("a piece has a null address, or numbers beyond any memory"));
        }
        let locals = gpu::sort(batch.pieces, batch.memory)?.into_iter().map(|(place, pieces)| {
            if batch.has_waited {
                return Ok(Local { place, pieces, after: None });
            }
            // SAFETY: guaranteed by the caller.
            let after = unsafe { gpu::StreamEvent::on(place, batch.stream)? };
            Ok(Local { place, pieces, after })
        });
        Ok(Self { locals: locals.collect::<Result<_>>()? })
    }

    /// Waits on the host. A wait queued on our stream would count as a copy in flight, so a long
    /// kernel would delay the peer's fences.
    pub fn wait_for_stream(&self, deadline: &Deadline) -> Result<()> {
        self.locals.iter().flat_map(|local| &local.after).try_for_each(|it| it.wait(deadline))
    }

    /// # Safety
    /// As for `Peer::transfer`, with `self` made from `batch`.
    pub unsafe fn run(
        &self,
        remote: &RemoteEngine,
        batch: &Batch,
        scope: &CallScope,
        deadline: &Deadline,
    ) -> Result<Transport> {
        self.wait_for_stream(deadline)?;
        let epoch = batch.epoch.filter(|_| batch.direction == Direction::Write);
        remote.with_connection(deadline, |connection| {
            let token = FencingToken { epoch, ..scope.token_for(connection)? };
            let call = Call { connection, batch, plan: self, token, deadline };
            // SAFETY: guaranteed by the caller.
            unsafe {
                match batch.region {
                    Some(region) => call.in_region(&connection.region(region, deadline)?),
                    None => call.by_address(),
                }
            }
        })
    }
}

/// Each job's local place, and its parts.
type Jobs<'a> = SmallVec<[(Place, Parts<'a>); 1]>;

/// Adds `pieces`, which lie in `region`, to the job for such memory. Transports are chosen by the
/// kind of memory, so regions of one kind go together.
fn add<'a>(jobs: &mut Jobs<'a>, place: Place, region: &'a RegionInfo, pieces: &'a [Piece]) {
    let part = Part { region, span: Span::new(pieces, pieces.iter().map(|it| it.length).sum()) };
    let kind = |region: &RegionInfo| (region.place, region.sharing);
    match jobs.iter_mut().find(|(at, parts)| *at == place && kind(parts[0].region) == kind(region))
    {
        Some((_, parts)) => parts.push(part),
        None => jobs.push((place, smallvec![part])),
    }
}

struct Call<'a> {
    connection: &'a Connection,
    batch: &'a Batch<'a>,
    plan: &'a Plan,
    token: FencingToken,
    deadline: &'a Deadline<'a>,
}

impl<'a> Call<'a> {
    fn locals(&self) -> impl Iterator<Item = (Place, &'a [Piece])> {
        let all = self.batch.pieces;
        self.plan.locals.iter().map(move |it| (it.place, it.pieces.as_deref().unwrap_or(all)))
    }

    /// # Safety
    /// As for `Peer::transfer`.
    unsafe fn in_region(&self, region: &RegionInfo) -> Result<Transport> {
        let mut jobs = Jobs::new();
        for (place, pieces) in self.locals() {
            let outside =
                |piece: &&Piece| piece.length > 0 && piece.remote + piece.length > region.length;
            if let Some(piece) = pieces.iter().find(outside) {
                region.locate(piece.remote, piece.length)?;
            }
            add(&mut jobs, place, region, pieces);
        }
        // SAFETY: guaranteed by the caller.
        unsafe { self.transfer(&jobs) }
    }

    /// Resolves remote addresses with a cached list of regions, which is fetched again if it turns
    /// out to be stale. A stale list cannot reach the wrong memory, since jobs name regions by id.
    ///
    /// # Safety
    /// As for `Peer::transfer`.
    unsafe fn by_address(&self) -> Result<Transport> {
        let cached = self.connection.listed_regions.lock().clone();
        // SAFETY: guaranteed by the caller.
        match unsafe { self.in_regions(&cached) } {
            Err(error)
                if !error.may_still_land()
                    && matches!(
                        error.kind(),
                        ErrorKind::Stale | ErrorKind::Invalid | ErrorKind::NoTransport
                    ) => {}
            outcome => return outcome,
        }
        let current: Arc<[RegionInfo]> = self.connection.list_regions(self.deadline)?.into();
        *self.connection.listed_regions.lock() = current.clone();
        // SAFETY: guaranteed by the caller.
        unsafe { self.in_regions(&current) }
    }

    /// # Safety
    /// As for `Peer::transfer`.
    unsafe fn in_regions(&self, regions: &[RegionInfo]) -> Result<Transport> {
        let mut groups = BTreeMap::<_, (Place, Vec<Piece>)>::new();
        for (local, (place, pieces)) in self.locals().enumerate() {
            let mut rest = pieces;
            while let Some(first) = rest.iter().position(|piece| piece.length > 0) {
                let index = region_holding(regions, &rest[first])?;
                let region = &regions[index];
                // Counted first, so that each region's list is not grown step by step.
                let count = rest[first..].iter().take_while(|piece| holds(region, piece)).count();
                let inside = rest[first..first + count].iter();
                let group = &mut groups.entry((index, local)).or_insert((place, Vec::new())).1;
                group.extend(inside.map(|it| Piece { remote: it.remote - region.address, ..*it }));
                rest = &rest[first + count..];
            }
        }
        let mut jobs = Jobs::new();
        for ((index, _), (place, pieces)) in &groups {
            add(&mut jobs, *place, &regions[*index], pieces);
        }
        // SAFETY: guaranteed by the caller.
        unsafe { self.transfer(&jobs) }
    }

    /// # Safety
    /// As for `Peer::transfer`.
    unsafe fn transfer(&self, jobs: &Jobs) -> Result<Transport> {
        let (direction, token, deadline) = (self.batch.direction, self.token, self.deadline);
        let mut slowest = None;
        for (place, parts) in jobs {
            let bytes = parts.iter().map(|part| part.span.bytes).sum();
            let job = &Job { direction, parts, bytes, place: *place, token, deadline };
            let transport = match job.bytes {
                // With no local memory to go by, report what memory like the region's would take.
                0 => self
                    .connection
                    .try_channels(&Job { place: job.first_region().place, ..*job }, |_| Ok(()))?,
                // SAFETY: guaranteed by the caller.
                _ => self.connection.try_channels(job, |channel| unsafe {
                    channel.transfer(self.connection, job)
                })?,
            };
            slowest = Some(transport.slower(slowest.unwrap_or(transport)));
        }
        slowest.map_or_else(|| self.connection.preferred_transport(), Ok)
    }
}

fn holds(region: &RegionInfo, piece: &Piece) -> bool {
    piece.remote.checked_sub(region.address).is_some_and(|at| at + piece.length <= region.length)
}

fn region_holding(regions: &[RegionInfo], piece: &Piece) -> Result<usize> {
    let below = regions.partition_point(|region| region.address <= piece.remote).checked_sub(1);
    below.filter(|index| holds(&regions[*index], piece)).ok_or_else(|| {
        Error::invalid(format_args!(
            "the {} bytes at {:#x} are not within one of its regions; it must register them first",
            piece.length, piece.remote
        ))
    })
}
