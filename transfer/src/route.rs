//! From a batch to jobs, and from a job to a transport.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::batch::Direction;
use crate::keeper::Ticket;
use crate::link::Link;
use crate::message::Request;
use crate::patience::Patience;
use crate::peer::Terms;
use crate::region::Place;
use crate::seam::{Job, Path};
use crate::{Batch, Error, ErrorKind, Peer, Piece, RegionInfo, Result, Transport, gpu};

/// No process has memory at or above this address, so sums of addresses and lengths cannot wrap.
const ADDRESS_LIMIT: u64 = 1 << 60;

/// The pieces of a batch whose local memory is in one place.
struct Part {
    place: Place,
    /// `None` if that is all of them.
    pieces: Option<Vec<Piece>>,
    /// The caller's GPU work that comes first.
    after: Option<gpu::Marker>,
}

/// What is learned about a batch on the caller's thread, at the moment of the call.
pub(crate) struct Plan {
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
            // SAFETY: the caller's promise.
            let after = unsafe { gpu::Marker::on(place, batch.stream)? };
            Ok(Part { place, pieces, after })
        });
        Ok(Self { parts: parts.collect::<Result<_>>()? })
    }
}

impl Peer {
    /// # Safety
    /// As for [`Peer::transfer`], with `plan` made from `batch`.
    pub(crate) unsafe fn run(
        &self,
        batch: &Batch,
        plan: &Plan,
        terms: &Terms,
        patience: &Patience,
    ) -> Result<Transport> {
        // Waiting here and not on the GPU keeps a long kernel from holding up the peer's fences.
        plan.parts.iter().flat_map(|part| &part.after).try_for_each(|it| it.wait(patience))?;
        let epoch = batch.epoch.filter(|_| batch.direction == Direction::Write);
        self.with_link(patience, |link| {
            let ticket = Ticket { epoch, ..terms.ticket_for(link)? };
            let call = Call { link, batch, plan, ticket, patience };
            // SAFETY: the caller's promise.
            unsafe {
                match batch.region {
                    Some(region) => call.in_region(&link.region(region, patience)?),
                    None => call.by_address(),
                }
            }
        })
    }
}

struct Call<'a> {
    link: &'a Link,
    batch: &'a Batch<'a>,
    plan: &'a Plan,
    ticket: Ticket,
    patience: &'a Patience<'a>,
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
            ticket: self.ticket,
            patience: self.patience,
        })
    }

    /// # Safety
    /// As for [`Peer::transfer`].
    unsafe fn in_region(&self, region: &RegionInfo) -> Result<Transport> {
        let jobs = self.parts().map(|(place, pieces)| self.job(region, place, pieces));
        // SAFETY: the caller's promise.
        unsafe { self.carry(&jobs.collect::<Result<SmallVec<[_; 1]>>>()?) }
    }

    /// Addresses are looked up in a remembered list. That cannot reach old memory, since the jobs
    /// name region ids; a list that proves out of date is fetched again.
    ///
    /// # Safety
    /// As for [`Peer::transfer`].
    unsafe fn by_address(&self) -> Result<Transport> {
        let remembered = self.link.directory.lock().clone();
        // SAFETY: the caller's promise.
        match unsafe { self.in_directory(&remembered) } {
            Err(error)
                if !error.may_still_land()
                    && matches!(
                        error.kind(),
                        ErrorKind::Stale | ErrorKind::Invalid | ErrorKind::NoTransport
                    ) => {}
            outcome => return outcome,
        }
        let current: Arc<[RegionInfo]> = self.link.request(&Request::List, self.patience)?;
        *self.link.directory.lock() = current.clone();
        // SAFETY: the caller's promise.
        unsafe { self.in_directory(&current) }
    }

    /// # Safety
    /// As for [`Peer::transfer`].
    unsafe fn in_directory(&self, regions: &[RegionInfo]) -> Result<Transport> {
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
        // SAFETY: the caller's promise.
        unsafe { self.carry(&jobs.collect::<Result<Vec<_>>>()?) }
    }

    /// # Safety
    /// As for [`Peer::transfer`].
    unsafe fn carry(&self, jobs: &[Job]) -> Result<Transport> {
        let mut slowest = None;
        for job in jobs {
            let transport = match job.bytes {
                // With no local memory to go by, report what memory like the region's would take.
                0 => self.link.choose(&Job { place: job.region.place, ..*job }, |_| Ok(()))?,
                // SAFETY: the caller's promise.
                _ => self.link.choose(job, |path| unsafe { path.carry(self.link, job) })?,
            };
            slowest = Some(transport.slower(slowest.unwrap_or(transport)));
        }
        let best = self.link.paths.first().map(|(transport, _)| *transport);
        slowest.or(best).ok_or_else(|| self.link.no_transport())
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

impl Link {
    /// Offers `job` to each transport in turn, until `attempt` is not declined.
    pub fn choose(
        &self,
        job: &Job,
        attempt: impl Fn(&dyn Path) -> Result<()>,
    ) -> Result<Transport> {
        for (transport, path) in &self.paths {
            let reason: Cow<str> = match path
                .suits(job.region, job.place)
                .map(|()| attempt(&**path))
            {
                Err(unsuited) => unsuited.into(),
                Ok(Err(error)) if error.kind() == ErrorKind::NoTransport => {
                    let reason = error.to_string();
                    if self.reasons.lock().get(transport).is_none_or(|known| *known != reason) {
                        tracing::warn!(peer = %self.address, %transport, reason, "passing over");
                    }
                    reason.into()
                }
                Ok(outcome) => return outcome.map(|()| *transport),
            };
            self.reasons.lock().insert(*transport, reason);
        }
        Err(self.no_transport())
    }

    fn no_transport(&self) -> Error {
        let reasons = self.reasons.lock();
        let allowed = reasons.iter().filter(|(it, _)| self.core.transports.contains(**it));
        let reasons: Vec<_> = allowed.map(|(it, reason)| format!("{it}: {reason}")).collect();
        Error::declined(format_args!(
            "no allowed transport reaches that memory ({}); allow more transports at both ends",
            reasons.join("; ")
        ))
    }
}
