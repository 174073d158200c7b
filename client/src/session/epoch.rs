//! The client's epochs, and the numbering of their writes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kvmesh_protocol::wire::Epoch;
use kvmesh_protocol::{KeepEpoch, WriteId};
use parking_lot::Mutex;

/// Further calls at once share these. Each epoch has queue pairs of its own on RDMA, and a rail
/// keeps 16 for reads and writes together.
const MAX_EPOCHS: usize = 8;

/// The open epochs. A write that is interrupted ends its epoch, and so fails every other write
/// under it. Hence each call takes one that no other is using.
///
/// They are kept for reuse, because a new one costs a round trip to the leader and, on most
/// transports, one to each store. An epoch is in use while anything but the pool refers to it.
#[derive(Default)]
pub(crate) struct EpochPool(Mutex<Vec<Arc<OpenEpoch>>>);

impl EpochPool {
    /// An epoch for one call, or `None` if the call should open one.
    pub fn take(&self) -> Option<Arc<OpenEpoch>> {
        let mut pool = self.0.lock();
        pool.retain(|open| !open.has_ended());
        let least_used = pool.iter().min_by_key(|open| Arc::strong_count(open))?;
        (Arc::strong_count(least_used) == 1 || pool.len() >= MAX_EPOCHS).then(|| least_used.clone())
    }

    /// Adds a new epoch and takes it, unless other calls have filled the pool meanwhile.
    pub fn add(&self, epoch: Epoch) -> Option<Arc<OpenEpoch>> {
        let mut pool = self.0.lock();
        let open = Arc::new(OpenEpoch { epoch, ended: false.into(), sequences: Mutex::default() });
        (pool.len() < MAX_EPOCHS).then(|| {
            pool.push(open.clone());
            open
        })
    }

    /// A heartbeat for each.
    pub fn keep_all(&self) -> Vec<KeepEpoch> {
        self.0.lock().iter().filter(|open| !open.has_ended()).map(|open| open.keep()).collect()
    }

    /// Forgets an epoch that the leader has ended.
    pub fn end(&self, epoch: Epoch) {
        self.0.lock().iter().filter(|open| open.epoch == epoch).for_each(|open| open.end());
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

    fn keep(&self) -> KeepEpoch {
        let sequences = self.sequences.lock();
        let settled_below = sequences.unsettled.first().copied().unwrap_or(sequences.next);
        KeepEpoch { epoch: self.epoch, settled_below }
    }

    /// Stops new writes and heartbeats, so that the leader ends it too if it has not yet.
    fn end(&self) {
        self.ended.store(true, Ordering::Release);
    }

    pub fn has_ended(&self) -> bool {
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

    pub fn has_epoch_ended(&self) -> bool {
        self.open.has_ended()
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
        let open = EpochPool::default().add(epoch(1)).unwrap();
        let [first, second, third] = [(); 3].map(|()| open.clone().next_seq());
        drop(second);
        assert_eq!(third.id().settled_below, 0);
        drop(first);
        assert_eq!(third.id().settled_below, 2);
    }

    #[test]
    fn a_write_that_may_still_land_is_never_settled_and_ends_its_epoch_alone() {
        let pool = EpochPool::default();
        let [interrupted, other] = [1, 2].map(|serial| pool.add(epoch(serial)).unwrap());
        interrupted.clone().next_seq().keep_unsettled();
        assert_eq!(interrupted.keep().settled_below, 0);
        assert_eq!(pool.keep_all(), [other.keep()]);
    }

    #[test]
    fn calls_share_an_epoch_only_when_the_pool_is_full() {
        let (pool, mut taken) = (EpochPool::default(), Vec::new());
        for serial in 0..MAX_EPOCHS as u64 {
            assert!(pool.take().is_none());
            taken.extend(pool.add(epoch(serial)));
        }
        assert!(pool.add(epoch(99)).is_none() && pool.take().is_some());
        let returned = taken.remove(3).epoch;
        assert_eq!(pool.take().unwrap().epoch, returned);
    }
}
