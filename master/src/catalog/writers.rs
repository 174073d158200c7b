//! Epochs, and the writes under them that may still be retried.

use std::collections::BTreeMap;
use std::sync::Arc;

use kvmesh_protocol::{Absence, Pin};

use super::{Catalog, KeyHasher, Object, Sign, Space, charge, footprint, need, require, shelf};
use crate::catalog::record::{Draft, Item, Outcome, Receipt, Reservation, UnixMs, WriterId};
use crate::eviction::{Arrival, NamespaceId, Shelf, Slot};
use crate::state::StateError;

#[derive(Clone)]
pub enum Write {
    Open(Arc<Reservation>),
    Done(Receipt),
}

#[derive(Default)]
pub struct Writer {
    pub settled_below: u64,
    /// It has no reservations, and is kept only to answer retries.
    pub ended: bool,
    /// By sequence.
    pub writes: BTreeMap<u64, Write>,
    /// The footprints of all replicas that it has reserved.
    pub reserved_bytes: u64,
}

/// A commit's objects, of which the evictor does not know yet.
pub struct Unannounced {
    namespace: NamespaceId,
    reservation: Arc<Reservation>,
    /// Each with its slot, its key's hash and its position in the reservation.
    stored: Vec<(Slot, u64, usize)>,
}

impl Catalog {
    pub(super) fn open_epoch(&mut self, writer: WriterId) -> Result<(), StateError> {
        self.counters.writer = self.counters.writer.max(writer.serial);
        require(self.writers.insert(writer, Writer::default()).is_none(), "an epoch opens twice")
    }

    pub(super) fn settle(&mut self, writer: WriterId, below: u64) -> Result<(), StateError> {
        self.writer_mut(writer)?.settled_below = below;
        while let Some(first) = self.writer_mut(writer)?.writes.first_entry()
            && *first.key() < below
        {
            if let Write::Open(reservation) = first.remove() {
                self.abandon(writer, &reservation, Outcome::Freed)?;
            }
        }
        Ok(())
    }

    pub(super) fn end_epoch(&mut self, writer: WriterId) -> Result<(), StateError> {
        let writes = &mut self.writer_mut(writer)?.writes;
        let open: Vec<_> = writes.extract_if(.., |_, it| matches!(it, Write::Open(_))).collect();
        for (_, write) in open {
            if let Write::Open(reservation) = write {
                self.abandon(writer, &reservation, Outcome::Quarantined)?;
            }
        }
        self.writer_mut(writer).map(|writer| writer.ended = true)
    }

    pub(super) fn add_write(
        &mut self,
        writer: WriterId,
        sequence: u64,
        write: Write,
    ) -> Result<(), StateError> {
        let known = self.writer_mut(writer)?.writes.insert(sequence, write);
        require(known.is_none(), "a write is decided twice")
    }

    pub(super) fn reserve(
        &mut self,
        writer: WriterId,
        sequence: u64,
        reservation: Arc<Reservation>,
        space: Space,
    ) -> Result<(), StateError> {
        let hasher = self.tally_reservation(writer, &reservation, Sign::Plus)?;
        for draft in reservation.drafts() {
            // The leader has noted them as it chose, to notice a key that comes twice.
            if space == Space::Free {
                self.being_written.insert(hasher.hash(&*draft.key));
            }
            for replica in &draft.replicas {
                require(!replica.on_disk(), "a put reserves a disk")?;
                self.begin_writing(replica, draft.size, space)?;
            }
        }
        self.add_write(writer, sequence, Write::Open(reservation))
    }

    pub(super) fn commit(
        &mut self,
        writer: WriterId,
        sequence: u64,
        expires: Option<UnixMs>,
        outcomes: &[Outcome],
    ) -> Result<(), StateError> {
        let flags = outcomes.iter().map(|outcome| matches!(outcome, Outcome::Stored(_))).collect();
        let receipt = Write::Done(Receipt::Committed(flags));
        let reservation = match self.writer_mut(writer)?.writes.insert(sequence, receipt) {
            Some(Write::Open(open)) if open.items.len() == outcomes.len() => open,
            _ => return Err(StateError::Inconsistent("a commit has no reservation")),
        };
        let hasher = self.tally_reservation(writer, &reservation, Sign::Minus)?;
        let namespace = need(self.namespaces.id(&reservation.namespace), "a namespace is unknown")?;
        let hash = |item: &Item| item.draft().map_or(0, |draft| hasher.hash(&*draft.key));
        let hashes: Vec<u64> = reservation.items.iter().map(hash).collect();
        self.objects.warm(&hashes);
        let mut stored = Vec::with_capacity(outcomes.len());
        for (at, (item, &outcome)) in reservation.items.iter().zip(outcomes).enumerate() {
            let Some(draft) = item.draft() else { continue };
            let hash = hashes[at];
            self.close_draft(writer, draft, hash, outcome);
            let Outcome::Stored(slot) = outcome else { continue };
            if self.objects.get(slot).is_some() {
                let previous = self.objects.find(namespace, hash, draft.key.as_bytes());
                require(previous == Some(slot), "a commit takes another key's slot")?;
                self.drop_object(slot, Absence::Unknown)?;
            }
            let (size, replicas) = (draft.size, draft.replicas.clone().into());
            let (wanted, pin) = (reservation.replicas, reservation.pin);
            let object = Object { size, replicas, expires, namespace, wanted, pin };
            self.add_object(slot, hash, draft.key.as_bytes(), object)?;
            stored.push((slot, hash, at));
        }
        self.unannounced = Some(Unannounced { namespace, reservation, stored });
        Ok(())
    }

    pub fn has_unannounced(&self) -> bool {
        self.unannounced.is_some()
    }

    /// Tells the evictor of the last commit's objects. It must come before any other use of that.
    pub fn announce(&mut self) {
        let Some(Unannounced { namespace, reservation, stored }) = self.unannounced.take() else {
            return;
        };
        let (hasher, pin) = (self.namespaces[namespace].hasher, reservation.pin);
        let draft = |at: usize| reservation.items[at].draft().expect("only drafts are stored");
        let replicas = stored.iter().flat_map(|&(.., at)| &draft(at).replicas);
        let shelves: Vec<Shelf> = replicas.map(|replica| shelf(replica.medium)).collect();
        let mut remaining = &shelves[..];
        let mut arrivals: Vec<Arrival> = Vec::with_capacity(stored.len());
        for &(slot, key_hash, at) in &stored {
            let &Draft { size, parent, group, ref replicas, .. } = draft(at);
            let parent = parent.and_then(|hash| match arrivals.last() {
                Some(previous) if previous.key_hash == hash => Some(previous.slot),
                _ => self.objects.find_where(hash, |key, object| {
                    object.namespace == namespace && hasher.hash(key) == hash
                }),
            });
            let shelves = remaining.split_off(..replicas.len()).expect("one for each replica");
            arrivals.push(Arrival { slot, key_hash, size, namespace, parent, group, shelves });
        }
        self.evictor.inserted(&arrivals);
        if pin != Pin::None {
            stored.iter().for_each(|&(slot, ..)| self.evictor.set_pin(slot, pin));
        }
    }

    fn abandon(
        &mut self,
        writer: WriterId,
        reservation: &Reservation,
        outcome: Outcome,
    ) -> Result<(), StateError> {
        let hasher = self.tally_reservation(writer, reservation, Sign::Minus)?;
        for draft in reservation.drafts() {
            self.close_draft(writer, draft, hasher.hash(&*draft.key), outcome);
        }
        Ok(())
    }

    /// Frees a draft's key, and passes its space on.
    fn close_draft(&mut self, writer: WriterId, draft: &Draft, hash: u64, outcome: Outcome) {
        self.being_written.remove(&hash);
        for replica in &draft.replicas {
            self.tally_reserved(replica.medium, draft.size, Sign::Minus);
            match outcome {
                Outcome::Stored(_) => {}
                Outcome::Freed => self.release(replica, draft.size),
                Outcome::Quarantined => {
                    for extent in replica.place.extents(draft.size) {
                        self.quarantine(writer, replica.medium, extent);
                    }
                }
            }
        }
    }

    fn tally_reservation(
        &mut self,
        writer: WriterId,
        reservation: &Reservation,
        sign: Sign,
    ) -> Result<KeyHasher, StateError> {
        let writer = need(self.writers.get_mut(&writer), "an epoch is unknown")?;
        let namespace = self.namespaces.named_mut(&reservation.namespace)?;
        sign.shift(&mut namespace.reservations, 1);
        for &Draft { size, .. } in reservation.drafts() {
            sign.shift(&mut namespace.usage.reserved, charge(size, reservation.replicas));
            sign.shift(&mut writer.reserved_bytes, charge(footprint(size), reservation.replicas));
        }
        Ok(namespace.hasher)
    }

    fn writer_mut(&mut self, writer: WriterId) -> Result<&mut Writer, StateError> {
        need(self.writers.get_mut(&writer).filter(|it| !it.ended), "an epoch is not open")
    }
}
