//! The objects that may have more replicas than their puts asked for, and taking those away again.
//!
//! The log does not mark a replica as extra: it is any beyond the number wanted. So a new leader
//! finds them with a scan, in bounded steps.

use std::collections::BTreeMap;
use std::time::Duration;

use super::context::Context;
use super::heat::Heat;
use super::surplus::ranked;
use crate::catalog::record::Record;
use crate::catalog::types::{MediumId, Pin, ReplicaId};
use crate::catalog::{Catalog, Object, Segment, footprint};
use crate::eviction::Slot;

const MAX_OBJECTS: usize = 1 << 16;

/// The most objects that one step reviews, and the most slots that it scans.
const STEP_OBJECTS: usize = 512;
const STEP_SLOTS: Slot = 8192;

/// Extra replicas may displace other objects from 1/16 of the pool.
const SHARE_DIVISOR: u64 = 16;

/// Beyond that they only borrow free space, and give it back when a segment has under 1/16 left.
const CROWDED_DIVISOR: u64 = 16;

/// How long a new leader keeps the replicas that it finds, while it learns what is hot.
const GRACE: Duration = Duration::from_secs(12);

#[derive(Default)]
struct Entry {
    /// The memory of its extra replicas when it was last reviewed, and of any ordered since.
    bytes: u64,
    last_ordered: Option<ReplicaId>,
    kept_until: Duration,
}

#[derive(Default)]
pub struct Extras {
    objects: BTreeMap<Slot, Entry>,
    /// The sum of their `bytes`.
    bytes: u64,
    next_reviewed: Slot,
    /// The catalog's topology when the scan last began. A store that returns may bring replicas.
    scanned_for: Option<u64>,
    next_scanned: Slot,
    slots_to_scan: Slot,
}

/// Whether an object has more replicas in service than its put asked for.
pub fn has_extras(catalog: &Catalog, object: &Object) -> bool {
    let wanted = usize::from(object.wanted);
    // The first test needs no lookup, and settles nearly every object.
    object.replicas.media().nth(wanted).is_some()
        && catalog.live_in_memory(object).nth(wanted).is_some()
}

impl Extras {
    pub fn contains(&self, slot: Slot) -> bool {
        self.objects.contains_key(&slot)
    }

    pub fn has_room_for(&self, slot: Slot) -> bool {
        self.objects.len() < MAX_OBJECTS || self.contains(slot)
    }

    /// Whether this many `bytes` more are within the share for which objects may be evicted.
    pub fn may_displace(&self, catalog: &Catalog, bytes: u64) -> bool {
        self.bytes.saturating_add(bytes) <= catalog.memory_bytes() / SHARE_DIVISOR
    }

    pub fn on_ordered(&mut self, slot: Slot, replica: ReplicaId, bytes: u64) {
        let entry = self.objects.entry(slot).or_default();
        (entry.bytes, entry.last_ordered) = (entry.bytes + bytes, Some(replica));
        self.bytes += bytes;
    }

    pub fn was_ordered(&self, slot: Slot, replica: ReplicaId) -> bool {
        self.objects.get(&slot).is_some_and(|entry| entry.last_ordered == Some(replica))
    }

    /// Looks through some slots for extra replicas that this leader did not order.
    pub fn scan_step(&mut self, cx: &mut Context) {
        let (topology, end) = (cx.catalog.topology(), cx.catalog.objects().end());
        if self.scanned_for.replace(topology) != Some(topology) {
            // It goes on where it is, so that frequent changes cannot keep it from the last slots.
            self.slots_to_scan = end;
        }
        let mut found = 0;
        for _ in 0..self.slots_to_scan.min(STEP_SLOTS).min(end) {
            let slot = if self.next_scanned < end { self.next_scanned } else { 0 };
            (self.next_scanned, self.slots_to_scan) = (slot + 1, self.slots_to_scan - 1);
            let object = cx.catalog.objects().get(slot);
            if !object.is_some_and(|it| has_extras(cx.catalog, it)) || self.contains(slot) {
                continue;
            }
            if self.has_room_for(slot) {
                self.objects.insert(slot, Entry { kept_until: cx.now + GRACE, ..Entry::default() });
            } else {
                drop_replicas(cx, slot, &extra_media(cx, cx.catalog.object(slot)));
            }
            found += 1;
            if found == STEP_OBJECTS {
                break;
            }
        }
    }

    /// Drops the extra replicas of some objects that have cooled, or whose space is needed.
    pub fn review_step(&mut self, cx: &mut Context, heat: &Heat) {
        let next = self.objects.range(self.next_reviewed..).take(STEP_OBJECTS);
        let slots: Vec<Slot> = next.map(|(&slot, _)| slot).collect();
        self.next_reviewed = slots.get(STEP_OBJECTS - 1).map_or(0, |last| last + 1);
        for slot in slots {
            let bytes = self.review(cx, heat, slot);
            let entry = self.objects.get_mut(&slot).expect("it was just listed");
            self.bytes = self.bytes - std::mem::replace(&mut entry.bytes, bytes) + bytes;
            if bytes == 0 {
                self.objects.remove(&slot);
            }
        }
    }

    /// Returns the memory that the object's extra replicas take afterwards.
    fn review(&self, cx: &mut Context, heat: &Heat, slot: Slot) -> u64 {
        let Some(object) = cx.catalog.objects().get(slot) else { return 0 };
        let (entry, media) = (&self.objects[&slot], extra_media(cx, object));
        let is_wanted = cx.now < entry.kept_until || heat.hosts_reading(slot).is_some();
        let is_over_share = !self.may_displace(cx.catalog, 0);
        let is_in_the_way = |medium| {
            let segment @ Segment { space, .. } = &cx.catalog.segments()[medium];
            is_over_share && space.free() < space.capacity() / CROWDED_DIVISOR
                || segment.max_free() < space.capacity() / 4
        };
        if is_wanted && object.pin != Pin::Hard && !media.iter().any(is_in_the_way) {
            let coming = entry.last_ordered.is_some() && cx.catalog.is_being_copied(object);
            return (media.len() as u64 + u64::from(coming)) * footprint(object.size);
        }
        // Once the object is forgotten here, repair drops a copy that is still on its way.
        drop_replicas(cx, slot, &media);
        0
    }
}

fn extra_media(cx: &Context, object: &Object) -> Vec<MediumId> {
    let extras = ranked(cx, object).into_iter().skip(usize::from(object.wanted).max(1));
    extras.map(|(medium, _)| medium).collect()
}

fn drop_replicas(cx: &mut Context, slot: Slot, media: &[MediumId]) {
    media.iter().for_each(|&medium| cx.decide(Record::ReplicaDropped(slot, medium)));
    cx.stats.counters.hot_replicas_dropped += media.len() as u64;
}
