//! Batches: what a caller asks to transfer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use kvmesh_wire::{Epoch, RegionId};
use serde::{Deserialize, Serialize};

/// One contiguous run of bytes to move.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    /// Its address in this process, or its offset in the local region where a call takes one.
    pub local: u64,
    /// Its offset in the peer's region, or its address in the peer where a batch names no region.
    pub remote: u64,
    /// Its size in bytes.
    pub length: u64,
}

/// What kind of memory a batch's local addresses point to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// Host memory.
    Host,
    /// GPU memory, on any of this host's devices.
    Gpu,
    /// Either, piece by piece. The CUDA driver is asked only if this process has initialised it.
    #[default]
    Detect,
}

/// Which way bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Direction {
    /// From the peer.
    Read,
    /// To the peer.
    Write,
}

/// Stops the batches that name it, from any thread. Clones share one state.
#[derive(Clone, Default)]
pub struct Cancel(Arc<(AtomicBool, Option<Ask>)>);

type Ask = Box<dyn Fn() -> bool + Send + Sync>;

impl Cancel {
    /// A `Cancel` that also fires once `ask` returns true, for a signal that can only be polled,
    /// such as Ctrl-C in Python. Every thread that works on a call polls it often, so it must be
    /// quick. It is never polled while a peer's fence is waiting for this process.
    pub fn asking(ask: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new((AtomicBool::new(false), Some(Box::new(ask)))))
    }

    /// Starts cancellation. Each call returns once nothing can touch its local memory any more.
    pub fn cancel(&self) {
        self.0.0.store(true, Ordering::Release);
    }

    /// Whether [`Self::cancel`] has been called.
    pub fn is_cancelled(&self) -> bool {
        let (cancelled, ask) = &*self.0;
        if ask.as_ref().is_some_and(|ask| ask()) {
            self.cancel();
        }
        cancelled.load(Ordering::Acquire)
    }
}

impl std::fmt::Debug for Cancel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Cancel").field(&self.0.0).finish()
    }
}

/// See [`Batch::observe`].
#[derive(Clone, Copy)]
pub(crate) struct Observer<'a>(pub &'a (dyn Fn(u64) -> bool + Sync));

impl std::fmt::Debug for Observer<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Observer")
    }
}

/// Pieces to read from a peer or write to it. They move in no particular order.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    pub(crate) direction: Direction,
    pub(crate) region: Option<RegionId>,
    pub(crate) pieces: &'a [Piece],
    /// When the batch starts to be cancelled. The call returns once that is complete.
    pub deadline: Instant,
    /// The writer's epoch, which the peer can [fence](crate::Engine::fence). Reads ignore it.
    pub epoch: Option<Epoch>,
    /// What the local addresses point to.
    pub memory: Memory,
    /// The CUDA stream whose queued work must finish before the copy; 0 is the legacy default
    /// stream.
    pub stream: u64,
    /// Fails the batch early after this long without progress, connecting included.
    pub stall: Option<Duration>,
    /// Stops the batch on request.
    pub cancel: Option<&'a Cancel>,
    pub(crate) observer: Option<Observer<'a>>,
    /// Whether its memory is ready, so that the stream need not be waited for.
    pub(crate) has_waited: bool,
}

impl<'a> Batch<'a> {
    /// Reads `pieces` from the peer's `region`.
    pub fn read(region: RegionId, pieces: &'a [Piece], deadline: Instant) -> Self {
        Self::new(Direction::Read, Some(region), pieces, deadline)
    }

    /// Writes `pieces` to the peer's `region`.
    pub fn write(region: RegionId, pieces: &'a [Piece], deadline: Instant) -> Self {
        Self::new(Direction::Write, Some(region), pieces, deadline)
    }

    /// Reads from raw addresses in the peer. Each piece lies within one of its current regions.
    pub fn read_at(pieces: &'a [Piece], deadline: Instant) -> Self {
        Self::new(Direction::Read, None, pieces, deadline)
    }

    /// Writes to raw addresses in the peer. Each piece lies within one of its current regions.
    pub fn write_at(pieces: &'a [Piece], deadline: Instant) -> Self {
        Self::new(Direction::Write, None, pieces, deadline)
    }

    /// Lets kvmesh's client follow the batch on the network. Any of its threads calls `goes_on` with
    /// the bytes that have just moved, and with 0 every few milliseconds while it waits for the
    /// peer. Copies through a mapping are not counted. Returning false stops the batch.
    #[doc(hidden)]
    pub fn observe(&mut self, goes_on: &'a (dyn Fn(u64) -> bool + Sync)) {
        self.observer = Some(Observer(goes_on));
    }

    /// Skips the wait for the stream, which kvmesh's client has made or does not need.
    #[doc(hidden)]
    pub fn skip_stream(&mut self) {
        self.has_waited = true;
    }

    /// The same batch with only these of its pieces. It is for kvmesh's client.
    #[doc(hidden)]
    pub fn slice(&self, pieces: &'a [Piece]) -> Self {
        Self { pieces, ..*self }
    }

    /// The same batch with no pieces and no way to cancel it.
    pub(crate) fn without_borrows(&self) -> Batch<'static> {
        let Self { epoch, memory, stream, stall, .. } = *self;
        Batch {
            epoch,
            memory,
            stream,
            stall,
            ..Batch::new(self.direction, self.region, &[], self.deadline)
        }
    }

    fn new(
        direction: Direction,
        region: Option<RegionId>,
        pieces: &'a [Piece],
        deadline: Instant,
    ) -> Self {
        let (epoch, memory, stream, stall, cancel) = (None, Memory::Detect, 0, None, None);
        Self {
            direction,
            region,
            pieces,
            deadline,
            epoch,
            memory,
            stream,
            stall,
            cancel,
            observer: None,
            has_waited: false,
        }
    }
}
