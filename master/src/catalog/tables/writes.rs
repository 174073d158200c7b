//! Epochs, and the writes under them that may still be retried.

use std::sync::Arc;

use super::{Catalog, Space};
use crate::catalog::error::{CatalogError, need, require};
use crate::catalog::free_space::footprint;
use crate::catalog::namespaces::KeyHasher;
use crate::catalog::object::{Object, charge};
use crate::catalog::record::{CommitOutcome, Item, PendingObject, Receipt, Reservation};
use crate::catalog::types::{Absence, Pin, UnixMs, WriterId};
use crate::catalog::usage::Sign;
use crate::catalog::writers::{NewObjects, Write, WriterState};
use crate::eviction::{Arrival, Evictor};

impl Catalog {
    pub(super) fn open_epoch(&mut self, writer: WriterId) -> Result<(), CatalogError> {
        self.last_ids.writer = self.last_ids.writer.max(writer.serial);
        require(
            self.writers.insert(writer, WriterState::default()).is_none(),
            "an epoch opens twice",
        )
    }

    pub(super) fn settle(&mut self, writer: WriterId, below: u64) -> Result<(), CatalogError> {
        self.writer_mut(writer)?.settled_below = below;
        while let Some(first) = self.writer_mut(writer)?.writes.first_entry()
            && *first.key() < below
        {
            if let Write::Open(reservation) = first.remove() {
                self.abandon(writer, &reservation, CommitOutcome::Freed)?;
            }
        }
        Ok(())
    }

    pub(super) fn end_epoch(&mut self, writer: WriterId) -> Result<(), CatalogError> {
        let writes = &mut self.writer_mut(writer)?.writes;
        let open: Vec<_> = writes.extract_if(.., |_, it| matches!(it, Write::Open(_))).collect();
        for (_, write) in open {
            if let Write::Open(reservation) = write {
                self.abandon(writer, &reservation, CommitOutcome::Quarantined)?;
            }
        }
        self.writer_mut(writer).map(|writer| writer.ended = true)
    }

    pub(super) fn add_write(
        &mut self,
        writer: WriterId,
        sequence: u64,
        write: Write,
    ) -> Result<(), CatalogError> {
        let known = self.writer_mut(writer)?.writes.insert(sequence, write);
        require(known.is_none(), "a write is decided twice")
    }

    pub(super) fn reserve(
        &mut self,
        writer: WriterId,
        sequence: u64,
        reservation: Arc<Reservation>,
        space: Space,
    ) -> Result<(), CatalogError> {
        let hasher = self.tally_reservation(writer, &reservation, Sign::Plus)?;
        for pending in reservation.pending_objects() {
            // The leader has already called `take_key`, to detect a key that a put names twice.
            if space == Space::Free {
                self.being_written.insert(hasher.hash(pending.key.as_bytes()));
            }
            for replica in &pending.replicas {
                require(!replica.on_disk(), "a put reserves a disk")?;
                self.begin_writing(replica, pending.size, space)?;
            }
        }
        self.add_write(writer, sequence, Write::Open(reservation))
    }

    pub(super) fn commit(
        &mut self,
        writer: WriterId,
        sequence: u64,
        expires: Option<UnixMs>,
        outcomes: &[CommitOutcome],
    ) -> Result<(), CatalogError> {
        let flags =
            outcomes.iter().map(|outcome| matches!(outcome, CommitOutcome::Stored(_))).collect();
        let receipt = Write::Done(Receipt::Committed(flags));
        let reservation = match self.writer_mut(writer)?.writes.insert(sequence, receipt) {
            Some(Write::Open(open)) if open.items.len() == outcomes.len() => open,
            _ => return Err(CatalogError::Inconsistent("a commit has no reservation")),
        };
        let hasher = self.tally_reservation(writer, &reservation, Sign::Minus)?;
        let namespace = need(self.namespaces.id(&reservation.namespace), "a namespace is unknown")?;
        let hash =
            |item: &Item| item.pending().map_or(0, |pending| hasher.hash(pending.key.as_bytes()));
        let hashes: Vec<u64> = reservation.items.iter().map(hash).collect();
        self.objects.prefetch(&hashes);
        let mut stored = Vec::with_capacity(outcomes.len());
        for (at, (item, &outcome)) in reservation.items.iter().zip(outcomes).enumerate() {
            let Some(pending) = item.pending() else { continue };
            let hash = hashes[at];
            self.close_pending(writer, pending, hash, outcome);
            let CommitOutcome::Stored(slot) = outcome else { continue };
            if self.objects.get(slot).is_some() {
                let previous = self.objects.find(namespace, hash, pending.key.as_bytes());
                require(previous == Some(slot), "a commit takes another key's slot")?;
                self.drop_object(slot, Absence::Unknown)?;
            }
            let (size, replicas) = (pending.size, pending.replicas.clone().into());
            let (wanted, pin) = (reservation.replicas, reservation.pin);
            let packed_from = item.packed_from();
            let object = Object { size, packed_from, replicas, expires, namespace, wanted, pin };
            self.add_object(slot, hash, pending.key.as_bytes(), object)?;
            stored.push((slot, hash, at));
        }
        self.deferred = Some(NewObjects { namespace, reservation, stored });
        Ok(())
    }

    /// Whether the evictor has yet to be told of the last commit's objects.
    pub fn has_deferred(&self) -> bool {
        self.deferred.is_some()
    }

    /// The eviction order, which is advice: masters need not agree on it.
    ///
    /// A commit does not update it at once, so that its answer can be sent first. All access goes
    /// through here, which catches up.
    #[inline]
    pub fn evictor(&mut self) -> &mut Evictor {
        if let Some(new) = self.deferred.take() {
            self.notify_evictor(new);
        }
        &mut self.evictor
    }

    fn notify_evictor(&mut self, NewObjects { namespace, reservation, stored }: NewObjects) {
        let (hasher, pin) = (self.namespaces[namespace].hasher, reservation.pin);
        let pending =
            |at: usize| reservation.items[at].pending().expect("only granted items are stored");
        let replicas = stored.iter().flat_map(|&(.., at)| &pending(at).replicas);
        let media: Vec<_> = replicas.map(|replica| replica.medium.get()).collect();
        let mut remaining = &media[..];
        let mut arrivals: Vec<Arrival> = Vec::with_capacity(stored.len());
        for &(slot, key_hash, at) in &stored {
            let &PendingObject { size, parent, group, ref replicas, .. } = pending(at);
            let parent = parent.and_then(|hash| match arrivals.last() {
                Some(previous) if previous.key_hash == hash => Some(previous.slot),
                _ => self.objects.find_where(hash, |key, object| {
                    object.namespace == namespace && hasher.hash(key) == hash
                }),
            });
            let media = remaining.split_off(..replicas.len()).expect("one for each replica");
            arrivals.push(Arrival { slot, key_hash, size, namespace, parent, group, media });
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
        outcome: CommitOutcome,
    ) -> Result<(), CatalogError> {
        let hasher = self.tally_reservation(writer, reservation, Sign::Minus)?;
        for pending in reservation.pending_objects() {
            self.close_pending(writer, pending, hasher.hash(pending.key.as_bytes()), outcome);
        }
        Ok(())
    }

    /// Releases a pending object's key, and keeps, frees or quarantines its space.
    fn close_pending(
        &mut self,
        writer: WriterId,
        pending: &PendingObject,
        hash: u64,
        outcome: CommitOutcome,
    ) {
        self.being_written.remove(&hash);
        for replica in &pending.replicas {
            self.tally_reserved(replica.medium, pending.size, Sign::Minus);
            match outcome {
                CommitOutcome::Stored(_) => {}
                CommitOutcome::Freed => self.release(replica, pending.size),
                CommitOutcome::Quarantined => {
                    for extent in replica.place.extents(pending.size) {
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
    ) -> Result<KeyHasher, CatalogError> {
        let writer = need(self.writers.get_mut(&writer), "an epoch is unknown")?;
        let namespace = self.namespaces.named_mut(&reservation.namespace)?;
        sign.shift(&mut namespace.reservations, 1);
        for &PendingObject { size, .. } in reservation.pending_objects() {
            sign.shift(&mut namespace.usage.reserved, charge(size, reservation.replicas));
            sign.shift(&mut writer.reserved_bytes, charge(footprint(size), reservation.replicas));
        }
        Ok(namespace.hasher)
    }

    fn writer_mut(&mut self, writer: WriterId) -> Result<&mut WriterState, CatalogError> {
        need(self.writers.get_mut(&writer).filter(|it| !it.ended), "an epoch is not open")
    }
}
