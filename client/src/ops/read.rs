//! Reading one replica each of some objects into their targets.
//!
//! Plain objects go straight there. Packed ones are fetched into staging memory a group at a time,
//! and on a GPU each group is unpacked while the next is fetched.

use std::ops::Range;

use kvmesh_protocol::{Placement, Route};
use kvmesh_transfer::Transport;
use kvmesh_transfer::codec::{Codec, Excerpt, STAGING_BYTES, Site, Staged, Staging, Unpacking};

use super::call::Call;
use super::copy::{CopyPlan, Missed};
use super::share::{Cause, Direction};
use crate::buffer::Spans;
use crate::{Error, Result};

/// Each replica's bytes, and where they go.
pub(super) struct Read<'r> {
    pub replica: &'r Placement,
    /// The size of the value.
    pub size: u64,
    /// What it takes in the store, if it is packed.
    pub packed_bytes: Option<u64>,
    /// All of it unless given.
    pub ranges: Option<&'r [Range<u64>]>,
    /// The sum of the ranges.
    pub bytes: u64,
    pub target: &'r Spans,
}

#[derive(Clone)]
pub(super) enum Outcome {
    Arrived(Option<Transport>),
    /// It cannot be unpacked. That is final only if the replica still exists, as bytes that were
    /// overwritten meanwhile look the same.
    Damaged,
    Failed {
        error: Error,
        cause: Cause,
        is_permanent: bool,
    },
}

impl From<Result<Option<Transport>, Missed<'_>>> for Outcome {
    fn from(outcome: Result<Option<Transport>, Missed>) -> Self {
        outcome.map_or_else(
            |Missed { failure, .. }| Self::Failed {
                error: failure.to_error(),
                cause: failure.cause,
                is_permanent: failure.is_permanent(),
            },
            Self::Arrived,
        )
    }
}

impl Outcome {
    /// A fault on this side, which no other replica would mend.
    fn refused(error: impl Into<Error>) -> Self {
        Self::Failed { error: error.into(), cause: Cause::Other, is_permanent: true }
    }
}

impl Read<'_> {
    fn with_ranges<T>(&self, work: impl FnOnce(&[Range<u64>]) -> T) -> T {
        work(self.ranges.unwrap_or(std::slice::from_ref(&(0..self.size))))
    }
}

/// Returns an outcome for each read. Nothing touches the targets after that.
pub(super) fn read(
    call: &Call,
    routes: &[Route],
    reads: &[Read],
    may_abandon: bool,
) -> Result<Vec<Outcome>> {
    let plain = || reads.iter().filter(|read| read.packed_bytes.is_none());
    let mut plan = CopyPlan::new(routes, plain().map(|read| read.target.runs.len()).sum());
    for read @ Read { replica, target, .. } in plain() {
        read.with_ranges(|ranges| plan.add(replica.route, &replica.extents, ranges, target))?;
    }
    let mut moved = plan.run(call, Direction::Read, |_| may_abandon);
    let outcome = |read: &Read| match read.packed_bytes {
        None => moved.next(read.replica.route, read.bytes).into(),
        Some(_) => Outcome::Arrived(None),
    };
    let mut outcomes: Vec<_> = reads.iter().map(outcome).collect();
    if plain().count() < reads.len() {
        let failures = vec![None; routes.len()];
        let (codec, outcomes, unpacking) = (call.codec(), &mut outcomes[..], None);
        PackedReads { call, routes, reads, may_abandon, codec, outcomes, failures, unpacking }
            .run()?;
    }
    Ok(outcomes)
}

/// Packed objects that share one staging buffer: each one's place among the reads, what to fetch,
/// and its offset in the buffer.
#[derive(Default)]
struct Group {
    members: Vec<(usize, Excerpt, u64)>,
    bytes: u64,
}

struct PackedReads<'r> {
    call: &'r Call<'r>,
    routes: &'r [Route],
    reads: &'r [Read<'r>],
    may_abandon: bool,
    codec: Codec<'r>,
    outcomes: &'r mut [Outcome],
    /// How each route has failed, so that later groups do not wait for it again.
    failures: Vec<Option<Outcome>>,
    /// The last group that arrived, with its members' places.
    unpacking: Option<(Site, Unpacking, Vec<usize>)>,
}

#[allow(unsafe_code)]
impl PackedReads<'_> {
    fn run(mut self) -> Result<()> {
        let (mut group, mut group_site) = (Group::default(), None);
        for (at, read) in self.reads.iter().enumerate() {
            let Some(stored) = read.packed_bytes.filter(|_| read.bytes > 0) else { continue };
            let Some(excerpt) = read.with_ranges(|it| Excerpt::new(read.size, stored, it)) else {
                self.outcomes[at] = Outcome::Damaged;
                continue;
            };
            // SAFETY: the handle's stream is valid, as whoever named it has promised.
            let site = match unsafe { self.codec.locate(&read.target.runs, read.target.memory) } {
                Ok(site) => site,
                Err(error) => {
                    self.outcomes[at] = Outcome::refused(error);
                    continue;
                }
            };
            let room = Staging::room_for(excerpt.bytes());
            if let Some(full) =
                group_site.take_if(|it| *it != site || group.bytes + room > STAGING_BYTES)
            {
                self.fetch(full, std::mem::take(&mut group))?;
            }
            group.members.push((at, excerpt, group.bytes));
            (group.bytes, group_site) = (group.bytes + room, Some(site));
        }
        group_site.into_iter().try_for_each(|site| self.fetch(site, std::mem::take(&mut group)))?;
        self.finish_unpacking();
        Ok(())
    }

    fn fetch(&mut self, site: Site, Group { mut members, bytes }: Group) -> Result<()> {
        members.retain(|&(at, ..)| {
            let failure = &self.failures[self.reads[at].replica.route as usize];
            failure.clone().map(|failure| self.outcomes[at] = failure).is_none()
        });
        if members.is_empty() {
            return Ok(());
        }
        let mut staging = match self.stage(site, bytes) {
            Ok(staging) => staging,
            Err(error) => {
                self.refuse(members.iter().map(|it| it.0).collect(), error);
                return Ok(());
            }
        };
        let (start, memory) = staging.start();
        let mut plan = CopyPlan::new(self.routes, members.len());
        for (at, excerpt, offset) in &members {
            let (replica, run) = (self.reads[*at].replica, (start + offset, excerpt.bytes()));
            let (ranges, spans) = (excerpt.stored_ranges(), Spans::staged(run, memory));
            plan.add(replica.route, &replica.extents, &ranges, &spans)?;
        }
        let may_abandon = self.may_abandon;
        let mut moved = plan.run(self.call, Direction::Read, |_| may_abandon);
        members.retain(|&(at, ref excerpt, _)| {
            let route = self.reads[at].replica.route;
            self.outcomes[at] = moved.next(route, excerpt.bytes()).into();
            let has_arrived = matches!(self.outcomes[at], Outcome::Arrived(_));
            if !has_arrived {
                self.failures[route as usize] = Some(self.outcomes[at].clone());
            }
            has_arrived
        });

        self.finish_unpacking();
        let wholes: Vec<_> = members.iter().map(|&(at, ..)| 0..self.reads[at].size).collect();
        let staged = members.iter().zip(&wholes).map(|((at, excerpt, offset), whole)| {
            let Read { ranges, target, .. } = self.reads[*at];
            let ranges = ranges.unwrap_or(std::slice::from_ref(whole));
            Staged { excerpt, address: start + offset, ranges, target: &target.runs }
        });
        // SAFETY: the excerpts have arrived in the staging. The runs are those of targets that the
        // get borrows for longer than `self` lives, and were located at `site`.
        let unpacking = unsafe { self.codec.unpack(site, staging, &Vec::from_iter(staged)) };
        let places = members.iter().map(|it| it.0).collect();
        match unpacking {
            Ok(unpacking) => self.unpacking = Some((site, unpacking, places)),
            Err(error) => self.refuse(places, error.into()),
        }
        Ok(())
    }

    fn refuse(&mut self, places: Vec<usize>, error: Error) {
        places.into_iter().for_each(|at| self.outcomes[at] = Outcome::refused(error.clone()));
    }

    /// Leaves the last group's unpacking running, if it is on the same GPU and memory allows.
    fn stage(&mut self, site: Site, bytes: u64) -> Result<Staging> {
        if self.unpacking.as_ref().is_some_and(|(last, ..)| *last != site) {
            self.finish_unpacking();
        }
        if let Some(staging) = self.codec.try_stage(site, bytes)? {
            return Ok(staging);
        }
        self.finish_unpacking();
        Ok(self.codec.stage(site, bytes)?)
    }

    fn finish_unpacking(&mut self) {
        let Some((_, unpacking, places)) = self.unpacking.take() else { return };
        match unpacking.finish() {
            Ok(damaged) => places
                .into_iter()
                .zip(damaged)
                .filter(|(_, is_damaged)| *is_damaged)
                .for_each(|(at, _)| self.outcomes[at] = Outcome::Damaged),
            Err(error) => self.refuse(places, error.into()),
        }
    }
}
