//! Adding, changing and dropping objects, with every running total kept in step.

use std::borrow::Cow;
use std::collections::BTreeSet;

use kvmesh_protocol::limits::MAX_KEY_BYTES;
use smallvec::SmallVec;

use super::Catalog;
use crate::catalog::error::{CatalogError, need, require};
use crate::catalog::free_space::footprint;
use crate::catalog::marks::Mark;
use crate::catalog::object::{Availability, Object, charge};
use crate::catalog::record::Replica;
use crate::catalog::stores::disk_footprint;
use crate::catalog::types::{Absence, MediumId, Pin, ReplicaId};
use crate::catalog::usage::{Sign, Usage};
use crate::eviction::{Arrival, Slot};

const VACANT: &str = "a slot is vacant";

fn update_set<T: Ord>(set: &mut BTreeSet<T>, sign: Sign, item: T) {
    match sign {
        Sign::Plus => set.insert(item),
        Sign::Minus => set.remove(&item),
    };
}

impl Catalog {
    pub fn availability(&self, object: &Object, unix_ms: u64) -> Availability {
        if self.namespaces.is_cleared(object.namespace) {
            return Availability::Gone(Absence::Removed);
        }
        if object.expires.is_some_and(|at| at.get() <= unix_ms) {
            return Availability::Gone(Absence::Expired);
        }
        if self.live_in_memory(object).next().is_some() {
            return Availability::InMemory;
        }
        match object.replicas.on_disk().and_then(|replica| self.disks.get(&replica.medium)) {
            Some(disk) if disk.present => Availability::OnDisk,
            _ if object.replicas.media().any(|at| self.remembers_medium(at)) => Availability::Away,
            _ => Availability::Gone(Absence::Lost),
        }
    }

    /// An object's replicas in segments that are neither gone nor away.
    pub fn live_in_memory<'a>(&self, object: &'a Object) -> impl Iterator<Item = Cow<'a, Replica>> {
        object.replicas.in_memory().filter(|replica| self.segments.contains_key(&replica.medium))
    }

    pub fn has_medium(&self, medium: MediumId) -> bool {
        self.segments.contains_key(&medium) || self.disks.contains_key(&medium)
    }

    /// Like [`Self::has_medium`], and also true for a segment that is away.
    pub fn remembers_medium(&self, medium: MediumId) -> bool {
        self.has_medium(medium) || self.away_segments.contains_key(&medium)
    }

    /// The object in `slot`, if it has this replica on a medium that still exists.
    pub fn owner(&self, slot: Slot, replica: ReplicaId) -> Option<&Object> {
        let object = self.objects.get(slot)?;
        self.has_medium(object.replicas.medium_of(replica)?).then_some(object)
    }

    pub fn is_being_copied(&self, object: &Object) -> bool {
        !self.copy_sources.is_empty()
            && object.replicas.iter().any(|replica| self.copy_sources.contains(&replica.id()))
    }

    pub fn mark(&self, slot: Slot) -> Mark {
        self.marks[slot]
    }

    /// Changes the mark of an object, if the slot has one.
    pub fn set_mark(&mut self, slot: Slot, mark: Mark) {
        let old = self.marks[slot];
        if old == mark || self.objects.get(slot).is_none() {
            return;
        }
        if (old.holds > 0, old.promoted) == (mark.holds > 0, mark.promoted) {
            self.marks[slot] = mark;
            return;
        }
        self.marks[slot] = mark;
        self.tally_protection(slot, old, mark);
        self.evictor().set_protected(slot, mark.protects());
    }

    /// Makes visible an object whose space is claimed. The caller tells the evictor.
    pub(super) fn add_object(
        &mut self,
        slot: Slot,
        hash: u64,
        key: &[u8],
        object: Object,
    ) -> Result<(), CatalogError> {
        require((1..=MAX_KEY_BYTES).contains(&key.len()), "a key has an impossible length")?;
        require(object.replicas.iter().next().is_some(), "an object has no replica")?;
        self.objects.insert(slot, hash, key, object)?;
        self.tally(slot, Sign::Plus);
        self.note_stored(slot, None);
        Ok(())
    }

    pub(super) fn restore_object(
        &mut self,
        slot: Slot,
        key: &[u8],
        object: Object,
    ) -> Result<(), CatalogError> {
        let &Object { size, namespace, pin, .. } = &object;
        let key_hash = self.namespaces.get(namespace)?.hasher.hash(key);
        for replica in object.replicas.iter() {
            self.claim(&replica, size)?;
            self.index_on_disk(&replica, slot);
        }
        let media: SmallVec<[_; 4]> = object.replicas.media().map(MediumId::get).collect();
        self.add_object(slot, key_hash, key, object)?;
        let (parent, group, media) = (None, None, &media[..]);
        self.evictor().restored(&Arrival { slot, key_hash, size, namespace, parent, group, media });
        if pin != Pin::None {
            self.evictor().set_pin(slot, pin);
        }
        Ok(())
    }

    pub(super) fn drop_object(&mut self, slot: Slot, why: Absence) -> Result<(), CatalogError> {
        let (key, object) = need(self.objects.entry(slot), VACANT)?;
        let hash = self.namespaces[object.namespace].hasher.hash(key);
        self.note_removed(slot, None);
        self.tally(slot, Sign::Minus);
        let object = self.objects.remove(slot, hash);
        for replica in object.replicas.iter() {
            self.release(&replica, object.size);
        }
        let mark = self.marks[slot];
        if mark.protects() || mark.looked_up {
            let generation = mark.generation.wrapping_add(1);
            self.marks[slot] = Mark { generation, ..Mark::default() };
        }
        match why {
            Absence::Evicted => self.evictor().evicted(slot),
            _ => self.evictor().removed(slot),
        }
        self.absences.note(hash, why);
        Ok(())
    }

    pub(super) fn add_replica(&mut self, slot: Slot, replica: Replica) -> Result<(), CatalogError> {
        let object = need(self.objects.get(slot), VACANT)?;
        let mut replicas = object.replicas.to_list();
        let clashes =
            |it: &Replica| it.medium == replica.medium || it.on_disk() && replica.on_disk();
        require(!replicas.iter().any(clashes), "an object has two replicas in one place")?;
        let namespace = object.namespace;
        self.evictor().placed(slot, namespace, replica.medium.get());
        self.index_on_disk(&replica, slot);
        let medium = replica.medium;
        replicas.push(replica);
        self.change(slot, |object| object.replicas = replicas.into())?;
        self.note_stored(slot, Some(medium));
        Ok(())
    }

    pub(super) fn drop_replica(
        &mut self,
        slot: Slot,
        medium: MediumId,
    ) -> Result<(), CatalogError> {
        let object = need(self.objects.get(slot), VACANT)?;
        let (size, mut replicas) = (object.size, object.replicas.to_list());
        let at = replicas.iter().position(|replica| replica.medium == medium);
        let replica = replicas.remove(need(at, "a replica is unknown")?);
        require(!replicas.is_empty(), "an object has no replica")?;
        self.note_removed(slot, Some(medium));
        self.release(&replica, size);
        self.evictor().unplaced(slot, medium.get());
        self.change(slot, |object| object.replicas = replicas.into())
    }

    pub(super) fn change(
        &mut self,
        slot: Slot,
        change: impl FnOnce(&mut Object),
    ) -> Result<(), CatalogError> {
        need(self.objects.get(slot), VACANT)?;
        self.tally(slot, Sign::Minus);
        change(need(self.objects.get_mut(slot), VACANT)?);
        self.tally(slot, Sign::Plus);
        Ok(())
    }

    fn index_on_disk(&mut self, replica: &Replica, slot: Slot) {
        if let Some(disk) = self.disks.get_mut(&replica.medium) {
            disk.replicas.insert(replica.id(), slot);
        }
    }

    /// Moves an object between the totals that depend on its mark.
    fn tally_protection(&mut self, slot: Slot, old: Mark, new: Mark) {
        let object = self.objects.get(slot).expect("only objects are marked");
        let &Object { size, wanted, pin, .. } = object;
        let shift = |usage: &mut Usage, bytes| {
            usage.tally(Sign::Minus, bytes, pin, old.protects());
            usage.tally(Sign::Plus, bytes, pin, new.protects());
        };
        for medium in object.replicas.media() {
            let present = self.segments.get_mut(&medium);
            if let Some(segment) = present.or_else(|| self.away_segments.get_mut(&medium)) {
                shift(&mut segment.usage, footprint(size));
            } else if let Some(disk) = self.disks.get_mut(&medium) {
                shift(&mut disk.usage, disk_footprint(size));
            }
        }
        let namespace = self.namespaces.get_mut(object.namespace).expect("it has objects");
        shift(&mut namespace.usage, charge(size, wanted));
        let held = |mark: Mark| if mark.holds > 0 { charge(footprint(size), wanted) } else { 0 };
        Sign::Minus.shift(&mut self.held_bytes, held(old));
        Sign::Plus.shift(&mut self.held_bytes, held(new));
    }

    /// Adds an object to all running totals and indexes, or subtracts it from them.
    fn tally(&mut self, slot: Slot, sign: Sign) {
        let object = self.objects.get(slot).expect("only objects are tallied");
        let (&Object { size, wanted, pin, .. }, mark) = (object, self.marks[slot]);
        let in_memory = object.replicas.in_memory().count();
        let is_sole = object.replicas.media().nth(1).is_none();
        for medium in object.replicas.media() {
            let present = self.segments.get_mut(&medium);
            if let Some(segment) = present.or_else(|| self.away_segments.get_mut(&medium)) {
                segment.usage.tally(sign, footprint(size), pin, mark.protects());
                if is_sole {
                    sign.shift(&mut segment.sole_objects, 1);
                    sign.shift(&mut segment.sole_bytes, size);
                }
            } else if let Some(disk) = self.disks.get_mut(&medium) {
                disk.usage.tally(sign, disk_footprint(size), pin, mark.protects());
                if in_memory == 0 {
                    sign.shift(&mut disk.sole_objects, 1);
                    sign.shift(&mut disk.sole_bytes, size);
                }
            } else {
                sign.shift(&mut self.orphans, 1);
            }
        }
        let namespace = self.namespaces.get_mut(object.namespace).expect("it has objects");
        namespace.usage.tally(sign, charge(size, wanted), pin, mark.protects());
        sign.shift(&mut namespace.object_bytes, size);
        if mark.holds > 0 {
            sign.shift(&mut self.held_bytes, charge(footprint(size), wanted));
        }
        if (1..wanted.into()).contains(&in_memory) {
            update_set(&mut self.under_replicated, sign, slot);
        }
        if let Some(at) = object.expires {
            update_set(&mut self.expiries, sign, (at, slot));
        }
    }
}
