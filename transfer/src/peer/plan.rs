//! Splitting a batch into jobs, one for each remote region and kind of local memory, and running
//! them.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use super::remote::{CallScope, RemoteEngine};
use crate::control::Connection;
use crate::fence::FencingToken;
use crate::transport::Job;
use crate::types::{Deadline, Direction, Place};
use crate::{Batch, Error, ErrorKind, Piece, RegionInfo, Result, Transport, gpu};

/// No process has memory at or above this address, so sums of addresses and lengths cannot wrap.
const ADDRESS_LIMIT: u64 = 1 << 60;

/// The pieces of a batch whose local memory is in one place.
struct Part {
    place: Place,
    /// `None` if that is all of them.
    pieces: Option<Vec<Piece>>,
    /// The caller's GPU work that comes first.
    after: Option<gpu::StreamEvent>,
}

/// Where a batch's local memory is, and which GPU work must finish first. It is made on the
/// caller's thread at the time of the call, even if the batch runs later.
pub(super) struct Plan {
    parts: SmallVec<[Part; 1]>,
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
        let parts = gpu::sort(batch.pieces, batch.memory)?.into_iter().map(|(place, pieces)| {
            if batch.has_waited {
                return Ok(Part { place, pieces, after: None });
            }
            // SAFETY: guaranteed by the caller.
            let after = unsafe { gpu::StreamEvent::on(place, batch.stream)? };
            Ok(Part { place, pieces, after })
        });
        Ok(Self { parts: parts.collect::<Result<_>>()? })
    }

    /// Waits on the host. A wait queued on our stream would count as a copy in flight, so a long
    /// kernel would delay the peer's fences.
    pub fn wait_for_stream(&self, deadline: &Deadline) -> Result<()> {
        self.parts.iter().flat_map(|part| &part.after).try_for_each(|it| it.wait(deadline))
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

struct Call<'a> {
    connection: &'a Connection,
    batch: &'a Batch<'a>,
    plan: &'a Plan,
    token: FencingToken,
    deadline: &'a Deadline<'a>,
}

impl<'a> Call<'a> {
    fn parts(&self) -> impl Iterator<Item = (Place, &'a [Piece])> {
        let all = self.batch.pieces;
        self.plan.parts.iter().map(move |part| (part.place, part.pieces.as_deref().unwrap_or(all)))
    }

    fn job(&self, region: &'a RegionInfo, place: Place, pieces: &'a [Piece]) -> Result<Job<'a>> {
        let outside =
            |piece: &&Piece| piece.length > 0 && piece.remote + piece.length > region.length;
        if let Some(piece) = pieces.iter().find(outside) {
            region.locate(piece.remote, piece.length)?;
        }
        let (direction, bytes) = (self.batch.direction, pieces.iter().map(|it| it.length).sum());
        Ok(Job {
            direction,
            region,
            pieces,
            bytes,
            place,
            token: self.token,
            deadline: self.deadline,
        })
    }

    /// # Safety
    /// As for `Peer::transfer`.
    unsafe fn in_region(&self, region: &RegionInfo) -> Result<Transport> {
        let jobs = self.parts().map(|(place, pieces)| self.job(region, place, pieces));
        // SAFETY: guaranteed by the caller.
        unsafe { self.transfer(&jobs.collect::<Result<SmallVec<[_; 1]>>>()?) }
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
        for (part, (place, pieces)) in self.parts().enumerate() {
            let mut rest = pieces;
            while let Some(first) = rest.iter().position(|piece| piece.length > 0) {
                let index = region_holding(regions, &rest[first])?;
                let region = &regions[index];
                let inside = rest[first..].iter().take_while(|piece| holds(region, piece));
                let group = &mut groups.entry((index, part)).or_insert((place, Vec::new())).1;
                let before = group.len();
                group.extend(inside.map(|it| Piece { remote: it.remote - region.address, ..*it }));
                rest = &rest[first + group.len() - before..];
            }
        }
        let jobs =
            groups.iter().map(|((at, _), (place, pieces))| self.job(&regions[*at], *place, pieces));
        // SAFETY: guaranteed by the caller.
        unsafe { self.transfer(&jobs.collect::<Result<Vec<_>>>()?) }
    }

    /// # Safety
    /// As for `Peer::transfer`.
    unsafe fn transfer(&self, jobs: &[Job]) -> Result<Transport> {
        let mut slowest = None;
        for job in jobs {
            let transport = match job.bytes {
                // With no local memory to go by, report what memory like the region's would take.
                0 => self
                    .connection
                    .try_channels(&Job { place: job.region.place, ..*job }, |_| Ok(()))?,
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
