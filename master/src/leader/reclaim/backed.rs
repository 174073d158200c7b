//! The replicas in memory whose objects are on disk too, so that evicting them loses nothing.

use std::collections::{BTreeMap, BTreeSet};

use crate::catalog::types::{MediumId, Pin};
use crate::catalog::{Catalog, Object};
use crate::eviction::Slot;
use crate::leader::context::Context;

#[derive(Default)]
struct Segment {
    slots: BTreeSet<Slot>,
    /// Where the next search starts, so that all take turns.
    cursor: Slot,
}

/// Only a hint: an entry is checked when it is used, and a new leader starts with none.
#[derive(Default)]
pub struct Backed {
    segments: BTreeMap<MediumId, Segment>,
}

pub fn is_on_disk(catalog: &Catalog, object: &Object) -> bool {
    object.replicas.on_disk().is_some_and(|replica| catalog.has_medium(replica.medium))
}

impl Backed {
    /// Notes an object that is in memory and on disk.
    pub fn insert(&mut self, catalog: &Catalog, slot: Slot) {
        for replica in catalog.object(slot).replicas.in_memory() {
            if !self.segments.contains_key(&replica.medium) {
                self.segments.retain(|&medium, _| catalog.has_medium(medium));
            }
            self.segments.entry(replica.medium).or_default().slots.insert(slot);
        }
    }

    /// Forgets an object that is about to leave memory.
    pub fn remove(&mut self, catalog: &Catalog, slot: Slot) {
        if self.segments.is_empty() {
            return;
        }
        for medium in catalog.object(slot).replicas.media() {
            self.segments.get_mut(&medium).map(|segment| segment.slots.remove(&slot));
        }
    }

    /// One that may be evicted from `medium`. It looks at another only while `goes_on` allows it.
    pub fn victim(
        &mut self,
        cx: &Context,
        medium: MediumId,
        mut goes_on: impl FnMut() -> bool,
    ) -> Option<Slot> {
        let (Segment { slots, cursor }, catalog) = (self.segments.get_mut(&medium)?, &*cx.catalog);
        for _ in (0..slots.len()).take_while(|_| goes_on()) {
            let slot = *slots.range(*cursor..).next().or(slots.first())?;
            *cursor = slot + 1;
            let is_backed = |object: &&Object| {
                is_on_disk(catalog, object) && object.replicas.media().any(|at| at == medium)
            };
            let Some(object) = catalog.objects().get(slot).filter(is_backed) else {
                slots.remove(&slot);
                continue;
            };
            let is_in_use = catalog.mark(slot).protects() || catalog.is_being_copied(object);
            if object.pin == Pin::None && !is_in_use {
                return Some(slot);
            }
        }
        None
    }
}
