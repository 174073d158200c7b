//! Writers' epochs: opening, keeping, ending, and telling a retry from a new write.

use kvmesh_protocol::wire::{Epoch, SHARD};
use kvmesh_protocol::{KeepEpoch, Refusal, Response, WriteId};

use super::Outcome;
use crate::catalog::Write;
use crate::catalog::record::{Record, WriterId};
use crate::state::State;

const MAX_EPOCHS: usize = 65_536;

/// The most writes that one writer may have begun since the oldest that it has not settled.
const MAX_UNSETTLED: usize = 131_072;

pub fn sequence_reused() -> Refusal {
    Refusal::Invalid("this write is already over; a new one needs a new sequence number".into())
}

impl State {
    pub(super) fn open_epoch(&mut self) -> Outcome {
        if self.catalog.writers.len() >= MAX_EPOCHS {
            let text = format!("{MAX_EPOCHS} writers are the limit; close some, or share clients");
            return Err(Refusal::Busy(text));
        }
        let writer = WriterId { term: self.leader.term, serial: self.catalog.counters.writer + 1 };
        self.decide(Record::EpochOpened(writer));
        self.leader.writers_heard.insert(writer, self.leader.now);
        Ok(Response::Epoch(self.epoch_of(writer)))
    }

    pub(super) fn keep_epoch(&mut self, epoch: Epoch, settled: u64) -> Result<WriterId, Refusal> {
        let id = self.writer_of(epoch).ok_or(Refusal::EpochEnded)?;
        let writer = self.catalog.writers.get(&id).filter(|writer| !writer.ended);
        if settled > writer.ok_or(Refusal::EpochEnded)?.settled_below {
            self.decide(Record::Settled(id, settled));
        }
        self.leader.writers_heard.insert(id, self.leader.now);
        Ok(id)
    }

    pub(super) fn close_epoch(&mut self, keep: &KeepEpoch) -> Response {
        if let Ok(writer) = self.keep_epoch(keep.epoch, keep.settled_below) {
            self.end_epoch(writer);
        }
        Response::Done
    }

    /// The write's writer, and what was decided for it if this is not its first request.
    pub(super) fn admit(&mut self, id: WriteId) -> Result<(WriterId, Option<Write>), Refusal> {
        let kept = self.keep_epoch(id.epoch, id.settled_below);
        let known = self.writer_of(id.epoch).and_then(|id| self.catalog.writers.get_key_value(&id));
        let (&writer, state) = known.ok_or(Refusal::EpochEnded)?;
        // An ended epoch still answers retries, so that a lost reply does not repeat a write.
        if let Some(earlier) = state.writes.get(&id.sequence) {
            return Ok((writer, Some(earlier.clone())));
        }
        kept?;
        if id.sequence < state.settled_below {
            return Err(sequence_reused());
        }
        if state.writes.len() >= MAX_UNSETTLED {
            let text = format!("{MAX_UNSETTLED} writes wait behind a slow one; let it finish");
            return Err(Refusal::Busy(text));
        }
        Ok((writer, None))
    }

    pub(super) fn end_epoch(&mut self, writer: WriterId) {
        self.decide(Record::EpochEnded(writer));
        self.leader.writers_heard.insert(writer, self.leader.now);
        let stores = self.catalog.stores.iter();
        let to_fence = stores.filter(|(_, store)| store.quarantines.contains_key(&writer));
        self.leader.stirred.extend(to_fence.map(|(&id, _)| id));
    }

    /// Gives up silent writers, and forgets those that ended as long ago.
    pub(super) fn watch_writers(&mut self) {
        let (now, timeout) = (self.leader.now, self.settings.writer_timeout);
        let silent = self.leader.writers_heard.extract_if(.., |_, heard| now - *heard >= timeout);
        for (writer, _) in silent.collect::<Vec<_>>() {
            if self.catalog.writers[&writer].ended {
                self.decide(Record::EpochForgotten(writer));
            } else {
                self.leader.totals.counters.writers_given_up += 1;
                self.end_epoch(writer);
            }
        }
    }

    pub(super) fn epoch_of(&self, WriterId { term, serial }: WriterId) -> Epoch {
        Epoch { cluster: self.own_cluster(), shard: SHARD, term, serial }
    }

    pub(super) fn writer_of(&self, epoch: Epoch) -> Option<WriterId> {
        let writer = WriterId { term: epoch.term, serial: epoch.serial };
        (self.epoch_of(writer) == epoch).then_some(writer)
    }
}
