//! The client's epoch, and the numbering of its writes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kvmesh_protocol::wire::Epoch;
use kvmesh_protocol::{KeepEpoch, WriteId};
use parking_lot::Mutex;

/// The epoch that new writes use, if one is open.
#[derive(Default)]
pub(crate) struct CurrentEpoch(Mutex<Option<Arc<OpenEpoch>>>);

impl CurrentEpoch {
    pub fn current(&self) -> Option<Arc<OpenEpoch>> {
        self.0.lock().clone().filter(|open| !open.has_ended())
    }

    /// Adopts `epoch`, unless another thread has opened one meanwhile. An unused epoch times out.
    pub fn adopt(&self, epoch: Epoch) -> Arc<OpenEpoch> {
        let mut current = self.0.lock();
        current.take_if(|open| open.has_ended());
        let open = || OpenEpoch { epoch, ended: false.into(), sequences: Mutex::default() };
        current.get_or_insert_with(|| Arc::new(open())).clone()
    }
}

pub(crate) struct OpenEpoch {
    epoch: Epoch,
    ended: AtomicBool,
    sequences: Mutex<Sequences>,
}

#[derive(Default)]
struct Sequences {
    next: u64,
    unsettled: BTreeSet<u64>,
}

impl OpenEpoch {
    pub fn next_seq(self: Arc<Self>) -> WriteSeq {
        let mut sequences = self.sequences.lock();
        let sequence = sequences.next;
        sequences.next += 1;
        sequences.unsettled.insert(sequence);
        drop(sequences);
        WriteSeq { open: self, sequence, may_still_land: false }
    }

    pub fn keep(&self) -> KeepEpoch {
        let sequences = self.sequences.lock();
        let settled_below = sequences.unsettled.first().copied().unwrap_or(sequences.next);
        KeepEpoch { epoch: self.epoch, settled_below }
    }

    /// Stops new writes and heartbeats, so that the leader ends it too if it has not yet.
    pub fn end(&self) {
        self.ended.store(true, Ordering::Release);
    }

    fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Acquire)
    }
}

/// One write's sequence number. Dropping it *settles* the write: a later request or heartbeat tells
/// the leader that no byte of it can still land, so that any space it still reserves may be reused.
pub(crate) struct WriteSeq {
    open: Arc<OpenEpoch>,
    sequence: u64,
    may_still_land: bool,
}

impl WriteSeq {
    pub fn id(&self) -> WriteId {
        let KeepEpoch { epoch, settled_below } = self.open.keep();
        WriteId { epoch, sequence: self.sequence, settled_below }
    }

    pub fn epoch(&self) -> Epoch {
        self.open.epoch
    }

    pub fn end_epoch(&self) {
        self.open.end();
    }

    /// For a write whose bytes may still land. It is never settled, so its space is freed only after
    /// the stores have fenced its epoch.
    pub fn keep_unsettled(&mut self) {
        self.may_still_land = true;
        self.end_epoch();
    }
}

impl Drop for WriteSeq {
    fn drop(&mut self) {
        if !self.may_still_land {
            self.open.sequences.lock().unsettled.remove(&self.sequence);
        }
    }
}

#[cfg(test)]
mod tests {
    use kvmesh_protocol::wire::ClusterId;

    use super::*;

    fn epoch(serial: u64) -> Epoch {
        Epoch { cluster: ClusterId::from_bits(1), shard: 0, term: 1, serial }
    }

    #[test]
    fn nothing_is_settled_past_an_open_write() {
        let open = CurrentEpoch::default().adopt(epoch(1));
        let [first, second, third] = [(); 3].map(|()| open.clone().next_seq());
        drop(second);
        assert_eq!(third.id().settled_below, 0);
        drop(first);
        assert_eq!(third.id().settled_below, 2);
    }

    #[test]
    fn a_write_that_may_still_land_is_never_settled_and_ends_its_epoch() {
        let current_epoch = CurrentEpoch::default();
        let open = current_epoch.adopt(epoch(1));
        open.clone().next_seq().keep_unsettled();
        assert_eq!(open.keep().settled_below, 0);
        assert!(current_epoch.current().is_none());
        assert_eq!(current_epoch.adopt(epoch(2)).next_seq().epoch(), epoch(2));
    }
}
