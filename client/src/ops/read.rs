//! Reading one replica each of some objects into their targets.
//!
//! Plain objects go straight there, and packed ones through staging memory. A large batch is cut
//! into groups, which two threads take in turn, so that the link stays busy while either plans or
//! unpacks.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use kvmesh_protocol::{Placement, Route};
use kvmesh_transfer::Transport;
use kvmesh_transfer::codec::{Codec, Excerpt, STAGING_BYTES, Site, Staged, Staging};
use parking_lot::Mutex;

use super::call::Call;
use super::copy::{CopyPlan, Missed};
use super::share::{Cause, Direction};
use crate::buffer::Spans;
use crate::session::Flow;
use crate::{Error, Result};

const THREADS: usize = 2;
/// The first group is small, as nothing moves while it is planned.
const FIRST_GROUP_BYTES: u64 = STAGING_BYTES / 4;
/// Fewer pieces than this are planned in less time than another group costs.
const MIN_GROUP_PIECES: usize = 1024;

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

    /// Finds the target's memory, and waits for the caller's stream unless `codec` has already.
    #[allow(unsafe_code)]
    fn locate(&self, codec: &mut Codec) -> Result<Site> {
        // SAFETY: the handle's stream is valid, as whoever named it has promised.
        Ok(unsafe { codec.locate(&self.target.runs, self.target.memory) }?)
    }
}

/// Returns an outcome for each read. Nothing touches the targets after that.
pub(super) fn read(
    call: &Call,
    routes: &[Route],
    reads: &[Read],
    may_abandon: bool,
) -> Result<Vec<Outcome>> {
    let (mut plain, mut packed) = (Vec::with_capacity(reads.len()), Vec::new());
    let mut outcomes = vec![Outcome::Arrived(None); reads.len()];
    for (at, read) in reads.iter().enumerate().filter(|(_, read)| read.bytes > 0) {
        match read.packed_bytes.map(|it| read.with_ranges(|all| Excerpt::new(read.size, it, all))) {
            None => plain.push(at),
            Some(None) => outcomes[at] = Outcome::Damaged,
            Some(Some(excerpt)) => packed.push((at, excerpt)),
        }
    }
    let bytes = reads.iter().fold(0, |sum, read| read.bytes.saturating_add(sum));
    let is_large = bytes > FIRST_GROUP_BYTES;
    // Where a store may be slow, plain objects stay in one group, so that no other waits for it.
    let cuts_plain =
        is_large && (may_abandon || routes.len() == 1) && call.are_mapped(routes, Flow::Read);
    let min_pieces = if cuts_plain { MIN_GROUP_PIECES } else { usize::MAX };
    let plain = cut(&plain, min_pieces, |&at| (reads[at].bytes, reads[at].target.runs.len()));
    let packed = cut(&packed, 0, |(_, excerpt)| (Staging::room_for(excerpt.bytes()), 0));
    let groups: Vec<_> = plain.map(Group::Plain).chain(packed.map(Group::Packed)).collect();

    let progress = Mutex::new(Progress { outcomes, failures: Vec::new(), error: None });
    let reader = Reader { call, routes, reads, may_abandon, progress };
    let (next, span) = (AtomicUsize::new(0), tracing::Span::current());
    let threads = if is_large { groups.len().clamp(1, THREADS) } else { 1 };
    call.run_parallel(threads, &|| {
        let (mut codec, _entered) = (call.codec(), (threads > 1).then(|| span.enter()));
        while let Some(group) = groups.get(next.fetch_add(1, Ordering::Relaxed)) {
            let read = match *group {
                Group::Plain(it) => reader.read_plain(it, (groups.len() > 1).then_some(&mut codec)),
                Group::Packed(it) => reader.read_packed(it, &mut codec),
            };
            if let Err(error) = read {
                reader.progress.lock().error = Some(error);
            }
        }
    });
    let Progress { outcomes, error, .. } = reader.progress.into_inner();
    error.map_or(Ok(outcomes), Err)
}

/// Objects by their places among the reads. A packed one comes with what to fetch of it.
enum Group<'a> {
    Plain(&'a [usize]),
    Packed(&'a [(usize, Excerpt)]),
}

/// Cuts `members` into groups of at most [`STAGING_BYTES`], but of at least one member and
/// `min_pieces`. `size` gives a member's bytes and pieces.
fn cut<T>(
    mut members: &[T],
    min_pieces: usize,
    size: impl Fn(&T) -> (u64, usize),
) -> impl Iterator<Item = &[T]> {
    let mut max_bytes = FIRST_GROUP_BYTES;
    std::iter::from_fn(move || {
        let (mut bytes, mut pieces) = (0u64, 0);
        let fits = |member: &&T| {
            let (is_short, more) = (pieces < min_pieces, size(member));
            (bytes, pieces) = (bytes.saturating_add(more.0), pieces + more.1);
            is_short || bytes <= max_bytes
        };
        let count = members.iter().take_while(fits).count().max(1);
        max_bytes = STAGING_BYTES;
        members.split_off(..count)
    })
}

struct Reader<'r> {
    call: &'r Call<'r>,
    routes: &'r [Route],
    reads: &'r [Read<'r>],
    may_abandon: bool,
    progress: Mutex<Progress>,
}

struct Progress {
    outcomes: Vec<Outcome>,
    /// The routes that have failed, and how, so that later groups do not wait for them again.
    failures: Vec<(u32, Outcome)>,
    error: Option<Error>,
}

#[allow(unsafe_code)]
impl Reader<'_> {
    /// With a codec, the caller's stream is waited for once on each thread, and not for each group.
    fn read_plain(&self, members: &[usize], codec: Option<&mut Codec>) -> Result<()> {
        let members = self.without_failed(members, |at| *at);
        let reads = || members.iter().map(|&&at| &self.reads[at]);
        let mut plan = CopyPlan::new(self.routes, reads().map(|it| it.target.runs.len()).sum());
        for read @ Read { replica, target, .. } in reads() {
            read.with_ranges(|ranges| plan.add(replica.route, &replica.extents, ranges, target))?;
        }
        // Memory that is at fault is left to the transfer, which looks only at what it fills.
        if codec.is_some_and(|codec| reads().all(|read| read.locate(codec).is_ok())) {
            plan.skip_stream();
        }
        self.run(&plan, members.iter().map(|&&at| (at, self.reads[at].bytes)));
        Ok(())
    }

    fn read_packed(&self, members: &[(usize, Excerpt)], codec: &mut Codec) -> Result<()> {
        let mut located = Vec::with_capacity(members.len());
        for (at, excerpt) in members {
            match self.reads[*at].locate(codec) {
                Ok(site) => located.push((*at, excerpt, site)),
                Err(error) => self.note([*at], &Outcome::refused(error)),
            }
        }
        located.chunk_by(|one, other| one.2 == other.2).try_for_each(|same| {
            let members = self.without_failed(same, |it| it.0);
            if members.is_empty() { Ok(()) } else { self.fetch_and_unpack(&members, codec) }
        })
    }

    /// The members' targets have one site.
    fn fetch_and_unpack(&self, members: &[&(usize, &Excerpt, Site)], codec: &Codec) -> Result<()> {
        let site = members[0].2;
        let bytes = members.iter().map(|it| Staging::room_for(it.1.bytes())).sum();
        let mut staging = match codec.stage(site, bytes) {
            Ok(staging) => staging,
            Err(error) => {
                self.note(members.iter().map(|it| it.0), &Outcome::refused(error));
                return Ok(());
            }
        };
        let wholes: Vec<_> = members.iter().map(|it| 0..self.reads[it.0].size).collect();
        let (mut address, memory) = staging.start();
        let (mut plan, mut staged) = (CopyPlan::new(self.routes, members.len()), Vec::new());
        for (&&(at, excerpt, _), whole) in members.iter().zip(&wholes) {
            let Read { replica, ranges, target, .. } = self.reads[at];
            let spans = Spans::staged((address, excerpt.bytes()), memory);
            plan.add(replica.route, &replica.extents, &excerpt.stored_ranges(), &spans)?;
            let ranges = ranges.unwrap_or(std::slice::from_ref(whole));
            staged.push((at, Staged { excerpt, address, ranges, target: &target.runs }));
            address += Staging::room_for(excerpt.bytes());
        }
        self.run(&plan, members.iter().map(|it| (it.0, it.1.bytes())));

        let progress = self.progress.lock();
        staged.retain(|(at, _)| matches!(progress.outcomes[*at], Outcome::Arrived(_)));
        drop(progress);
        let (places, staged): (Vec<_>, Vec<_>) = staged.into_iter().unzip();
        // SAFETY: the excerpts have arrived in the staging. The runs are those of targets that the
        // get borrows, and were located at `site`.
        match unsafe { codec.unpack(site, &staging, &staged) } {
            Ok(flags) => {
                let damaged = places.into_iter().zip(flags).filter(|(_, is_damaged)| *is_damaged);
                self.note(damaged.map(|(at, _)| at), &Outcome::Damaged);
            }
            Err(error) => self.note(places, &Outcome::refused(error)),
        }
        Ok(())
    }

    fn note(&self, places: impl IntoIterator<Item = usize>, outcome: &Outcome) {
        let mut progress = self.progress.lock();
        places.into_iter().for_each(|at| progress.outcomes[at] = outcome.clone());
    }

    /// The members whose routes have not failed. The others get that failure as their outcome.
    fn without_failed<'m, T>(&self, members: &'m [T], place: impl Fn(&T) -> usize) -> Vec<&'m T> {
        let Progress { outcomes, failures, .. } = &mut *self.progress.lock();
        let mut members = Vec::from_iter(members);
        members.retain(|member| {
            let at = place(member);
            let failure = failures.iter().find(|it| it.0 == self.reads[at].replica.route);
            failure.map(|(_, failure)| outcomes[at] = failure.clone()).is_none()
        });
        members
    }

    /// `members` are the places and bytes of what was added to the plan, in that order.
    fn run(&self, plan: &CopyPlan, members: impl Iterator<Item = (usize, u64)>) {
        let mut moved = plan.run(self.call, Direction::Read, |_| self.may_abandon);
        let Progress { outcomes, failures, .. } = &mut *self.progress.lock();
        for (at, bytes) in members {
            let route = self.reads[at].replica.route;
            outcomes[at] = moved.next(route, bytes).into();
            if matches!(outcomes[at], Outcome::Failed { .. })
                && failures.iter().all(|it| it.0 != route)
            {
                failures.push((route, outcomes[at].clone()));
            }
        }
    }
}
