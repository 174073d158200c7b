//! Writers' epochs: opening them, timing them out, and telling a retry from a new write.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kvmesh_protocol::limits::{MAX_KEYS_PER_REQUEST, check_count};
use kvmesh_protocol::wire::Epoch;
use kvmesh_protocol::{KeepEpoch, Refusal, Response, WriteId};

use super::context::{Context, Handled};
use crate::catalog::record::Record;
use crate::catalog::types::WriterId;
use crate::catalog::{Catalog, Write};

/// A client keeps up to eight, and 16,384 may be connected.
const MAX_EPOCHS: usize = 131_072;

/// The most writes that one writer may have begun since the oldest that it has not settled.
const MAX_UNSETTLED: usize = 131_072;

pub fn sequence_reused() -> Refusal {
    Refusal::Invalid("this write is already over; a new one needs a new sequence number".into())
}

#[derive(Default)]
pub struct Writers {
    /// When each open epoch last sent a request, or when each ended one ended.
    last_heard: BTreeMap<WriterId, Duration>,
}

impl Writers {
    /// Every writer counts as heard from at the takeover.
    pub fn new(catalog: &Catalog) -> Self {
        Self { last_heard: catalog.writers().keys().map(|&id| (id, Duration::ZERO)).collect() }
    }

    pub fn open(&mut self, cx: &mut Context, owner: Option<Arc<str>>) -> Result<Epoch, Refusal> {
        if cx.catalog.writers().len() >= MAX_EPOCHS {
            let text = format!("{MAX_EPOCHS} writers are the limit; close some, or share clients");
            return Err(Refusal::Busy(text));
        }
        let writer = WriterId { term: cx.term, serial: cx.catalog.last_ids().writer + 1 };
        cx.decide(Record::EpochOpened(writer));
        owner.into_iter().for_each(|prefix| cx.decide(Record::EpochOwned(writer, prefix)));
        self.last_heard.insert(writer, cx.now);
        Ok(cx.epoch_of(writer))
    }

    /// Takes a writer's heartbeat, and forgets the writes that it is done with.
    pub fn keep(&mut self, cx: &mut Context, keep: &KeepEpoch) -> Result<WriterId, Refusal> {
        let id = cx.writer_of(keep.epoch).ok_or(Refusal::EpochEnded)?;
        let writer = cx.catalog.writers().get(&id).filter(|writer| !writer.ended);
        if keep.settled_below > writer.ok_or(Refusal::EpochEnded)?.settled_below {
            cx.decide(Record::Settled(id, keep.settled_below));
        }
        self.last_heard.insert(id, cx.now);
        Ok(id)
    }

    /// [`Self::keep`] for each, with a flag for those that are still open.
    pub fn keep_all(&mut self, cx: &mut Context, epochs: &[KeepEpoch]) -> Handled {
        check_count("epochs", epochs.len(), MAX_KEYS_PER_REQUEST)?;
        Ok(Response::Flags(epochs.iter().map(|keep| self.keep(cx, keep).is_ok()).collect()))
    }

    pub fn close(&mut self, cx: &mut Context, keep: &KeepEpoch) {
        if let Ok(writer) = self.keep(cx, keep) {
            self.end(cx, writer);
        }
    }

    /// Checks a write's id. Returns its writer and, for a retry, what was decided the first time.
    pub fn admit(
        &mut self,
        cx: &mut Context,
        id: WriteId,
    ) -> Result<(WriterId, Option<Write>), Refusal> {
        let kept = self.keep(cx, &KeepEpoch { epoch: id.epoch, settled_below: id.settled_below });
        let known = cx.writer_of(id.epoch).and_then(|id| cx.catalog.writers().get_key_value(&id));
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

    /// Ends an epoch. Its reservations are quarantined, and their stores are ordered to fence it.
    pub fn end(&mut self, cx: &mut Context, writer: WriterId) {
        cx.decide(Record::EpochEnded(writer));
        self.last_heard.insert(writer, cx.now);
        let stores = cx.catalog.stores().iter();
        let to_fence = stores.filter(|(_, store)| store.quarantines.contains_key(&writer));
        cx.dirty.orders.extend(to_fence.map(|(&id, _)| id));
    }

    /// Ends the epochs of silent writers, and forgets those that ended a timeout ago.
    pub fn expire(&mut self, cx: &mut Context) {
        let (now, timeout) = (cx.now, cx.settings.writer_timeout);
        let silent = self.last_heard.extract_if(.., |_, heard| now - *heard >= timeout);
        for (writer, _) in silent.collect::<Vec<_>>() {
            if cx.catalog.writers()[&writer].ended {
                cx.decide(Record::EpochForgotten(writer));
            } else {
                cx.stats.counters.writers_given_up += 1;
                self.end(cx, writer);
            }
        }
    }
}
