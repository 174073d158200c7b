//! Writing one chunk of a put to the places that the leader has granted.
//!
//! A mapped store takes a chunk in a few milliseconds, so the pauses between chunks would show.
//! There each is written by a thread of its own, which starts while those before it still copy.
//! Over a network that would only split the connections among them.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::thread::{Builder, Scope};

use kvmesh_protocol::{Grant, Route, StoreId};
use kvmesh_transfer as transfer;
use parking_lot::Mutex;

use super::call::{CANCEL_CHECK, Call};
use super::copy::{CopyPlan, Outcomes};
use super::pack::PackedChunk;
use super::share::Direction;
use crate::Result;
use crate::buffer::Spans;
use crate::session::{Flow, WriteSeq};

/// Two that share a link end together, and then leave it idle until the next has started.
const MAX_WRITING: usize = 3;
/// These keep staging buffers, of which a GPU has few.
const MAX_WRITING_PACKED: usize = 2;
/// A smaller chunk does not pay for a thread.
const MIN_THREAD_BYTES: u64 = 32 << 20;

/// A chunk with the leader's answer. Its lists of objects are all in one order.
pub(super) struct Granted<'a> {
    /// Their places in the put.
    pub objects: Vec<usize>,
    pub sources: Vec<&'a Spans>,
    pub packed: PackedChunk,
    /// What each takes in a store.
    pub sizes: Vec<u64>,
    pub grants: Vec<Grant>,
    pub routes: Vec<Route>,
    /// The stores that are waited for, however slow they are.
    pub last_resorts: Vec<StoreId>,
    pub seq: WriteSeq,
}

pub(super) type Written<'a> = (Granted<'a>, Outcomes);

impl<'a> Granted<'a> {
    pub fn may_overlap(&self, call: &Call) -> bool {
        call.may_use_threads() && call.are_mapped(&self.routes, Flow::Write)
    }

    /// How many chunks like it are written at once.
    pub fn max_writing(&self) -> usize {
        if self.packed.is_plain() { MAX_WRITING } else { MAX_WRITING_PACKED }
    }

    pub fn is_worth_a_thread(&self) -> bool {
        self.sizes.iter().fold(0, |sum, it| it.saturating_add(sum)) >= MIN_THREAD_BYTES
    }

    pub fn write(mut self, call: &Call) -> Result<Written<'a>> {
        let copies = self.grants.iter().enumerate().flat_map(|(place, grant)| {
            let placements =
                if let Grant::Write(placements) = grant { &placements[..] } else { &[] };
            let spans = self.packed.get(place).unwrap_or(self.sources[place]);
            placements.iter().map(move |copy| (copy, spans, place))
        });
        let mut plan = CopyPlan::new(&self.routes, copies.clone().map(|it| it.1.runs.len()).sum());
        for (copy, spans, place) in copies {
            let whole = 0..self.sizes[place];
            plan.add(copy.route, &copy.extents, std::slice::from_ref(&whole), spans)?;
        }
        let direction = Direction::Write(self.seq.epoch());
        let outcomes = plan.run(call, direction, |route| !self.last_resorts.contains(&route.store));
        // Noted here, so that it holds even if nobody takes the outcomes.
        for failure in outcomes.failures().flatten() {
            if failure.error.may_still_land() {
                self.seq.keep_unsettled();
            } else if failure.error.kind() == transfer::ErrorKind::Fenced {
                self.seq.end_epoch();
            }
        }
        self.packed = PackedChunk::default();
        Ok((self, outcomes))
    }

    /// [`Self::write`] on a new thread, or at once if there can be none.
    pub fn start<'scope>(self, call: &'a Call, scope: &'scope Scope<'scope, '_>) -> Writing<'a>
    where
        'a: 'scope,
    {
        let ((sender, receiver), span) = (sync_channel(1), tracing::Span::current());
        let job = Arc::new(Mutex::new(Some((self, sender))));
        let write = move || {
            let (chunk, sender) = job.lock().take().expect("one thread writes it");
            _ = sender.send(span.in_scope(|| chunk.write(call)));
        };
        if Builder::new().name("kvmesh-put".into()).spawn_scoped(scope, write.clone()).is_err() {
            write();
        }
        Writing(receiver)
    }
}

/// A chunk that another thread is writing.
pub(super) struct Writing<'a>(Receiver<Result<Written<'a>>>);

impl<'a> Writing<'a> {
    pub fn wait(self, call: &Call) -> Result<Written<'a>> {
        loop {
            match self.0.recv_timeout(CANCEL_CHECK) {
                Ok(written) => return written,
                // Ctrl-C in Python shows only on this thread. The writer sees it after that.
                Err(RecvTimeoutError::Timeout) => _ = call.check(),
                Err(RecvTimeoutError::Disconnected) => panic!("a put's thread has panicked"),
            }
        }
    }
}
