//! Derives the catalog's totals again from scratch, and compares.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use super::Catalog;
use crate::catalog::free_space::footprint;
use crate::catalog::object::charge;
use crate::catalog::record::Replica;
use crate::catalog::stores::disk_footprint;
use crate::catalog::types::{Extent, MediumId, ReplicaId};
use crate::catalog::usage::{Sign, Usage};
use crate::catalog::writers::Write;
use crate::eviction::NamespaceId;

#[derive(Default)]
struct Recount {
    media: BTreeMap<MediumId, Usage>,
    namespaces: BTreeMap<NamespaceId, Usage>,
    extents: BTreeMap<MediumId, Vec<Extent>>,
    ids: BTreeSet<ReplicaId>,
}

impl Recount {
    /// Notes a replica's id and extents, and gives its medium's totals and its bytes there.
    fn replica(&mut self, replica: &Replica, size: u64) -> Result<(&mut Usage, u64), String> {
        if !self.ids.insert(replica.id()) {
            return Err(format!("replica {:?} exists twice", replica.id()));
        }
        self.extents.entry(replica.medium).or_default().extend(replica.place.extents(size));
        let bytes = if replica.on_disk() { disk_footprint(size) } else { footprint(size) };
        Ok((self.media.entry(replica.medium).or_default(), bytes))
    }
}

fn compare<T: PartialEq + Debug>(what: &str, kept: T, recounted: T) -> Result<(), String> {
    if kept == recounted {
        return Ok(());
    }
    Err(format!("{what}: the catalog has {kept:?} and a recount gives {recounted:?}"))
}

impl Catalog {
    pub fn audit(&self) -> Result<(), String> {
        let mut recount = Recount::default();
        self.recount_objects(&mut recount)?;
        self.recount_writes(&mut recount)?;
        for (medium, segment) in self.segments.iter().chain(&self.away_segments) {
            let usage = recount.media.remove(medium).unwrap_or_default();
            compare("a segment's usage", segment.usage, usage)?;
            let capacity = segment.space.capacity();
            compare("a segment's free bytes", segment.space.free(), capacity - usage.used())?;
            let mut extents = recount.extents.remove(medium).unwrap_or_default();
            extents.extend(segment.space.runs());
            extents.sort_unstable_by_key(|extent| extent.offset);
            let end = extents.iter().try_fold(0, |end, extent| match extent.offset == end {
                true => Ok(end + extent.length),
                false => Err(format!("segment {medium} has an overlap or a leak at {extent:?}")),
            })?;
            compare("a segment's end", capacity, end)?;
        }
        for (medium, disk) in &self.disks {
            compare(
                "a disk's usage",
                disk.usage,
                recount.media.remove(medium).unwrap_or_default(),
            )?;
            compare("a disk's index", disk.replicas.len() as u64, disk.usage.entries)?;
        }
        compare("orphans", self.orphans, recount.media.values().map(|gone| gone.entries).sum())?;
        self.namespaces.iter().try_for_each(|(id, namespace)| {
            let usage = recount.namespaces.remove(&id).unwrap_or_default();
            compare("a namespace's usage", namespace.usage, usage)
        })
    }

    fn recount_objects(&self, recount: &mut Recount) -> Result<(), String> {
        let (mut count, mut held_bytes) = (0, 0);
        let (mut under_replicated, mut expiries) = (BTreeSet::new(), BTreeSet::new());
        for slot in 0..self.objects.end() {
            let Some((key, object)) = self.objects.entry(slot) else { continue };
            let hash = self.namespaces[object.namespace].hasher.hash(key);
            compare("a key's slot", self.objects.find(object.namespace, hash, key), Some(slot))?;
            let (size, mark) = (object.size, self.mark(slot));
            for replica in object.replicas.iter() {
                let (usage, bytes) = recount.replica(&replica, size)?;
                usage.tally(Sign::Plus, bytes, object.pin, mark.protects());
            }
            let usage = recount.namespaces.entry(object.namespace).or_default();
            usage.tally(Sign::Plus, charge(size, object.wanted), object.pin, mark.protects());
            count += 1;
            held_bytes += u64::from(mark.holds > 0) * charge(footprint(size), object.wanted);
            let in_memory = object.replicas.in_memory().count();
            under_replicated.extend((1..object.wanted.into()).contains(&in_memory).then_some(slot));
            expiries.extend(object.expires.map(|at| (at, slot)));
        }
        compare("objects", self.objects.count(), count)?;
        compare("held bytes", self.held_bytes, held_bytes)?;
        compare("objects short of replicas", &self.under_replicated, &under_replicated)?;
        compare("expiries", &self.expiries, &expiries)
    }

    fn recount_writes(&self, recount: &mut Recount) -> Result<(), String> {
        let mut pending_objects = 0;
        for writer in self.writers.values() {
            let mut reserved_bytes = 0;
            for write in writer.writes.values() {
                let Write::Open(reservation) = write else { continue };
                let namespace = self.namespaces.id(&reservation.namespace);
                let namespace = namespace.ok_or("a reservation has no namespace")?;
                for pending in reservation.pending_objects() {
                    pending_objects += 1;
                    recount.namespaces.entry(namespace).or_default().reserved +=
                        charge(pending.size, reservation.replicas);
                    for replica in &pending.replicas {
                        let (usage, bytes) = recount.replica(replica, pending.size)?;
                        usage.reserved += bytes;
                        reserved_bytes += bytes;
                    }
                }
            }
            compare("a writer's reserved bytes", writer.reserved_bytes, reserved_bytes)?;
        }
        for store in self.stores.values() {
            for job in store.copies.values() {
                let (usage, bytes) = recount.replica(&job.target, job.size)?;
                usage.reserved += bytes;
            }
        }
        let present = self.stores.values().map(|store| &store.quarantines);
        let quarantines = present.chain(self.away_stores.values().map(|store| &store.quarantines));
        for &(medium, extent) in quarantines.flat_map(BTreeMap::values).flatten() {
            recount.media.entry(medium).or_default().quarantined += extent.length;
            recount.extents.entry(medium).or_default().push(extent);
        }
        let copies = self.stores.values().map(|store| store.copies.len()).sum();
        compare("sources of copies", self.copy_sources.len(), copies)?;
        compare("keys being written", self.being_written.len(), pending_objects)
    }
}
